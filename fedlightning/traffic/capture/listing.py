"""Packets and windows as rows of a CSV file."""

import csv
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fedlightning.display import printable
from fedlightning.errors import UserError

ENDS = ("time", "src", "dst", "protocol", "src_port", "dst_port")
# How the files start that `--packets`, `--scores`, `predict` and `importance` write.
_HEADERS = (
    f"frame,{','.join(ENDS)},".encode(),
    f"{','.join(ENDS)},score,attack,".encode(),
    b"row,score,attack,",
    b"client,label,predicted,",
    b"feature,importance,",
)
_STDIN = 0


@contextmanager
def csv_rows(path: Path, columns: Sequence[str], inputs: Sequence[Path], flag: str) -> Iterator[Callable[[Any], None]]:
    """A function that writes rows, or their text in UTF-8, to the file that `flag` names."""
    _require_replaceable(path, inputs, flag)

    def write(rows: Iterable[Iterable[object]] | bytes) -> None:
        if isinstance(rows, bytes):
            file.buffer.write(rows)
        else:
            csv.writer(file, lineterminator="\n").writerows(rows)
        file.flush()

    try:
        file = path.open("w", encoding="utf-8", newline="")
    except OSError as error:
        raise UserError(f"Cannot write {printable(path)}: {error.strerror}. Give {flag} another path.") from None
    with file:
        write([columns])
        yield write


def _require_replaceable(path: Path, inputs: Sequence[Path], flag: str) -> None:
    """Only an empty file or an earlier listing is replaced. `--scores *.csv` must not take the first table for one."""
    if not path.exists() or stat.S_ISCHR((target := path.stat()).st_mode):  # such as a terminal, or /dev/null
        return
    sources = [file.stat() for file in inputs if file.exists()]
    with suppress(OSError):  # standard input may be closed
        sources.append(os.fstat(_STDIN))
    if any(os.path.samestat(target, source) for source in sources):
        raise UserError(f"{printable(path)} is an input, and is not overwritten. Change {flag}.")
    if path.is_file() and target.st_size:
        with path.open("rb") as file:
            if not file.read(max(map(len, _HEADERS))).startswith(_HEADERS):
                raise UserError(f"{printable(path)} holds other data, and is not overwritten. Change {flag}.")


def as_cell(name: str) -> str:
    """A name that no spreadsheet takes for a formula."""
    return f"./{printable(name)}" if name.startswith(("=", "+", "-", "@")) and len(name) > 1 else printable(name)
