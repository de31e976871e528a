"""One file's cells as text, whatever its format."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from fedlightning.errors import UserError
from fedlightning.tables.cells import DecimalMark
from fedlightning.tables.names import clean, name_key

MAX_COLUMNS = 2_000


@dataclass(frozen=True)
class Sheet:
    """Named columns of equal length.

    Attributes:
        columns: dictionary-encoded strings, without nulls.
        separator: what divides the file's fields, which hints at its decimal mark.
        decimal: the decimal mark, if the format fixes it.
        categorical: the columns that the file itself declares to be categories.
        warnings: what was skipped, and why.
    """

    columns: dict[str, pa.DictionaryArray]
    separator: str = ","
    decimal: DecimalMark | None = None
    categorical: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def check_width(columns: int, file: str) -> None:
    if columns > MAX_COLUMNS:
        raise UserError(f"{file} has {columns:,} columns; the limit is {MAX_COLUMNS:,}. Save it with fewer.")


def column_names(header: Sequence[str], file: str) -> list[str]:
    """A distinct name for each column. Blank and repeated names become `Unnamed: 0` and `name.1`, as in pandas."""
    check_width(len(header), file)
    names: dict[str, str] = {}
    for position, text in enumerate(header):
        name = first = clean(text) or f"Unnamed: {position}"
        copies = 0
        while name_key(name) in names:
            copies += 1
            name = f"{first}.{copies}"
        names[name_key(name)] = name
    return list(names.values())
