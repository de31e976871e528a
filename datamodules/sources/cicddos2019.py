"""The CICDDoS2019 captures, labelled by their timetable, as the thirteen clients of FedDynST's Table 1."""

import re
from dataclasses import dataclass, field, replace
from datetime import datetime
from ipaddress import IPv4Network
from pathlib import Path
from typing import NamedTuple

from fedlightning.dataset import BENIGN, Dataset, Source
from fedlightning.errors import UserError
from fedlightning.traffic.windows.extract import Capture, WindowSettings
from fedlightning.traffic.windows.rules import IGNORE, Rule

from .folders import files_within
from .paper_clients import PaperClient, PaperTable, read_clients

_ATTACKER = IPv4Network("172.16.0.5")


class Day(NamedTuple):
    """One day's rotated capture, and its timetable of (type, start, end) in local time."""

    prefix: str
    last_chunk: int
    date: str
    utc_offset: str
    victim: IPv4Network
    timetable: tuple[tuple[str, str, str], ...]

    def rules(self) -> tuple[Rule, ...]:
        """The timetable is approximate, so what the two hosts exchange outside it is neither attack nor benign."""
        hosts = (_ATTACKER, self.victim)
        attacks = [Rule(kind, between=hosts, start=self._at(a), end=self._at(b)) for kind, a, b in self.timetable]
        return (*attacks, Rule(IGNORE, between=hosts))

    def chunk_name(self, number: int) -> str:
        return f"{self.prefix}_0{number or ''}"

    def chunk_names(self) -> str:
        return f"{self.chunk_name(0)}, {self.chunk_name(1)} ... {self.chunk_name(self.last_chunk)}"

    def _at(self, clock: str) -> datetime:
        return datetime.fromisoformat(f"{self.date}T{clock}{self.utc_offset}")


DAYS = (
    Day(
        prefix="SAT-03-11-2018",
        last_chunk=145,
        date="2018-11-03",
        utc_offset="-03:00",
        victim=IPv4Network("192.168.50.4"),
        timetable=(
            ("Portmap", "09:43", "09:51"),
            ("NetBIOS", "10:00", "10:09"),
            ("LDAP", "10:21", "10:30"),
            ("MSSQL", "10:33", "10:42"),
            ("UDP", "10:53", "11:03"),
            ("UDP-Lag", "11:14", "11:24"),
            ("SYN", "11:28", "17:35"),
        ),
    ),
    Day(
        prefix="SAT-01-12-2018",
        last_chunk=818,
        date="2018-12-01",
        utc_offset="-04:00",
        victim=IPv4Network("192.168.50.1"),
        # Without the published minutes that the CSV release gives to another file. Its LDAP starts at 11:22:40,
        # UDP at 12:36:57, UDP-Lag at 13:04:45 and SYN at 13:30:30.
        timetable=(
            ("NTP", "10:35", "10:45"),
            ("DNS", "10:52", "11:05"),
            ("LDAP", "11:23", "11:32"),
            ("MSSQL", "11:36", "11:45"),
            ("NetBIOS", "11:50", "12:00"),
            ("SNMP", "12:12", "12:23"),
            ("SSDP", "12:27", "12:36"),
            ("UDP", "12:45", "13:04"),
            ("UDP-Lag", "13:11", "13:15"),
            ("WebDDoS", "13:18", "13:29"),
            ("SYN", "13:31", "13:34"),
            ("TFTP", "13:35", "17:15"),
        ),
    ),
)
_ALL_TYPES = tuple(sorted({kind for day in DAYS for kind, _, _ in day.timetable}))

TABLE_1 = PaperTable(
    "FedDynST's Table 1",
    (
        PaperClient(("DNS", "MSSQL"), 3824),
        PaperClient(("LDAP", "NetBIOS"), 5522),
        PaperClient(("MSSQL",), 143_510),
        PaperClient(("NetBIOS",), 143_325),
        PaperClient(("NTP", "SSDP"), 872),
        PaperClient(_ALL_TYPES, 4730),
        PaperClient(("SNMP",), 10_998),
        PaperClient(("SSDP",), 20_481),
        PaperClient(("SYN",), 18_032),
        PaperClient(("TFTP",), 33_266),
        PaperClient(("UDP",), 24_044),
        PaperClient(("UDP-Lag", "MSSQL", "TFTP", "UDP"), 5065),
        PaperClient(("WebDDoS", "MSSQL", "TFTP", "UDP"), 8705),
    ),
)


@dataclass
class CICDDoS2019(Source):
    """The CICDDoS2019 captures, cut into the thirteen clients of FedDynST's Table 1.

    Args:
        path: The folder that holds the unpacked chunks of both days, itself or up to three folders down.
        window: How packets are cut into windows.
        attack_types: Give each attack type a class of its own, in place of the one class `attack`.
    """

    path: str | None = None
    window: WindowSettings = field(default_factory=WindowSettings)
    attack_types: bool = False

    def load(self, seed: int) -> Dataset:
        files = files_within(self.path or "", levels=4)
        chunks = {day: _chunks(day, files) for day in DAYS}
        if missing := [day for day in DAYS if not chunks[day]]:
            given = f"'{self.path}' is not a whole CICDDoS2019 folder" if self.path else "is not set"
            raise UserError(
                f"--data.path {given}. These files are wanted:\n"
                + "".join(f"  {day.chunk_names()}\n" for day in missing)
                + "Download the data set's PCAP archives, unpack them, and give the folder that holds both days."
            )
        captures = [Capture(tuple(chunks[day].values()), BENIGN, day.rules(), day.prefix) for day in DAYS]
        dealt = read_clients(captures, TABLE_1, self.window, seed)
        gaps = tuple(warning for day in DAYS for warning in _gap_warnings(day, chunks[day]))
        dealt = replace(dealt, warnings=gaps + dealt.warnings)
        return dealt.with_attack_types() if self.attack_types else dealt


def _chunks(day: Day, files: list[Path]) -> dict[int, Path]:
    """The day's files by number, in the order of their numbers."""
    chunks: dict[int, Path] = {}
    for file in files:
        name = re.fullmatch(rf"{day.prefix}_(\d+)(\.pcap)?", file.name, re.IGNORECASE)
        if name and (first := chunks.setdefault(int(name[1]), file)) != file:
            raise UserError(f"{first} and {file} name the same chunk. Keep only one of them under --data.path.")
    return dict(sorted(chunks.items()))


def _gap_warnings(day: Day, chunks: dict[int, Path]) -> list[str]:
    gaps = [number for number in range(day.last_chunk + 1) if number not in chunks]
    if not gaps:
        return []
    return [
        f"{len(gaps)} of the chunks {day.chunk_names()} are missing, first {day.chunk_name(gaps[0])}. "
        "Unpack every archive to use the whole day."
    ]
