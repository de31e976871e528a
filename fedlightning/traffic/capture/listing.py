"""Packets and windows as rows of a CSV file."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fedlightning.display import printable
from fedlightning.errors import UserError
from fedlightning.traffic.capture.packets import NO_PORT, SECOND_NS, address_text
from fedlightning.traffic.capture.reader import first_time_ns

ENDS = ("time", "src", "dst", "protocol", "src_port", "dst_port")


@contextmanager
def csv_rows(path: Path, columns: Sequence[str], inputs: Sequence[Path], flag: str) -> Iterator[Callable[[Any], None]]:
    """A function that writes rows to the file that `flag` names. No input and no capture is overwritten."""
    if path.is_file() and (any(file.exists() and path.samefile(file) for file in inputs) or first_time_ns(path)):
        raise UserError(f"{printable(path)} is a capture or an input, and is not overwritten. Change {flag}.")

    def write(rows: Iterable[Iterable[object]]) -> None:
        csv.writer(file, lineterminator="\n").writerows(rows)
        file.flush()

    try:
        file = path.open("w", encoding="utf-8", newline="")
    except OSError as error:
        raise UserError(f"Cannot write {printable(path)}: {error.strerror}. Give {flag} another path.") from None
    with file:
        write([columns])
        yield write


def end_columns(records: np.ndarray, time_field: str) -> list[Iterable[object]]:
    """The `ENDS` of records with a packet's fields."""
    address, versions = cache(address_text), records["ip_version"].tolist()
    return [
        (f"{time_ns // SECOND_NS}.{time_ns % SECOND_NS:09}" for time_ns in records[time_field].tolist()),
        map(address, versions, records["src_high"].tolist(), records["src_low"].tolist()),
        map(address, versions, records["dst_high"].tolist(), records["dst_low"].tolist()),
        records["protocol"].tolist(),
        ("" if port == NO_PORT else port for port in records["src_port"].tolist()),
        ("" if port == NO_PORT else port for port in records["dst_port"].tolist()),
    ]


def as_cell(name: str) -> str:
    """A name that no spreadsheet takes for a formula."""
    return f"./{printable(name)}" if name.startswith(("=", "+", "-", "@")) and len(name) > 1 else printable(name)
