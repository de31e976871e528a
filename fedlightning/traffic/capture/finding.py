"""Which files a path stands for: the captures within a folder, and the later files of a rotation."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fedlightning.display import listed, printable
from fedlightning.errors import UserError, require
from fedlightning.traffic.capture.reader import first_time_ns

log = logging.getLogger(__name__)

# `tcpdump -C -w cap.pcap` goes on with cap.pcap1, cap.pcap2 and so on, and with -z it packs each.
_ROTATION_NAME = re.compile(r"(?P<base>.*?)(?P<number>[0-9]*)(\.(gz|bz2|xz|zst|lz4))?", re.DOTALL)
_CAPTURE_ENDINGS = (".pcap", ".pcapng", ".cap")


class CaptureFiles(NamedTuple):
    name: str
    files: tuple[Path, ...]


def find_captures(inputs: Sequence[str | Path], rotated: bool) -> list[CaptureFiles]:
    """A capture for each file and for each folder or, if `rotated`, one for all. What is left out is logged."""
    require(bool(inputs), "No capture is given. Name pcap or pcapng files, or a folder of them.")
    paths, captures = list(map(Path, inputs)), []
    for path in paths:
        require(path.exists(), f"Cannot read {printable(path)}: it does not exist. Check the path.")
        files = captures_within(path) if path.is_dir() else [path]
        require(bool(files), f"{printable(path)} holds no pcap or pcapng file.")
        captures.append(CaptureFiles(str(path), tuple(files)))
    named = {file.resolve(): file for capture in captures for file in capture.files}
    later = later_files(filter(Path.is_file, paths), named)
    if not rotated:
        warn_of_later_files(later, "Add --rotated")
        return captures
    if later:
        log.info("Also reading the rest of the rotation: %s", listed(later))
    files = [*named.values(), *later]
    alone = len(captures) == 1 and not later
    return captures if alone else [CaptureFiles(rotation_name(captures[0].name, len(files)), tuple(files))]


def rotation_name(first: str, files: int) -> str:
    return first if files == 1 else f"{first} and {files - 1} more"


def captures_within(folder: Path) -> list[Path]:
    """The captures in a folder and its subfolders, each once. Other files are logged."""
    captures: dict[Path, Path] = {}
    others = []
    for file in files_within(folder):
        if not is_hidden(file, folder) and is_capture(file):
            captures.setdefault(file.resolve(), file)
        else:
            others.append(file)
    if others:
        log.warning("Left out as hidden, empty or no capture: %s", listed(others))
    return list(captures.values())


def is_hidden(file: Path, folder: Path) -> bool:
    """As a copy in progress is."""
    return any(part.startswith(".") for part in file.relative_to(folder).parts)


def named_as_capture(file: Path) -> bool:
    return _split_name(file)[0].lower().endswith(_CAPTURE_ENDINGS)


def is_capture(file: Path) -> bool:
    """Whether the file holds packets, or its name says so. A damaged one must be read, and found damaged."""
    if file.is_file() and file.stat().st_size == 0:
        return False
    if named_as_capture(file):
        return True
    with suppress(UserError):
        return file.is_file() and first_time_ns(file) is not None
    return True  # it cannot be opened


def later_files(files: Iterable[Path], named: Collection[Path]) -> list[Path]:
    """The numbered files that continue these, except those that are `named` already, by their resolved paths."""
    bases: dict[Path, set[str]] = {}
    for file in files:
        base, number = _split_name(file)
        if not number:  # whoever names cap.pcap3 has chosen a part
            bases.setdefault(file.parent, set()).add(base)
    found = []
    for folder, starts in bases.items():
        with suppress(PermissionError):  # a file may be readable in a folder that cannot be listed
            for file in sorted(folder.iterdir()):
                base, number = _split_name(file)
                if number and base in starts and file.resolve() not in named and is_capture(file):
                    found.append(file)
    return found


def warn_of_later_files(files: Sequence[Path], remedy: str) -> None:
    if files:
        log.warning("These files continue a capture, and are not read: %s. %s to read them.", listed(files), remedy)


def _split_name(file: Path) -> tuple[str, str]:
    """Such as ("cap.pcap", "2") for cap.pcap2.gz."""
    parts = _ROTATION_NAME.fullmatch(file.name)
    assert parts
    return parts["base"], parts["number"]


def files_within(top: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        if Path(error.filename).name != "lost+found":  # at the top of any disk, and closed to all but root
            raise UserError(f"Cannot read {printable(error.filename)}: {error.strerror}. Check its permissions.")

    visited = set()
    for name, subfolders, files in os.walk(top, onerror=refuse, followlinks=True):
        folder = Path(name)
        if folder.resolve() in visited:  # links may form a loop
            subfolders.clear()
            continue
        visited.add(folder.resolve())
        subfolders.sort()
        yield from (folder / file for file in sorted(files))
