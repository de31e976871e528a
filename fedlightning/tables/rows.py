"""Several files' cells as one table, with columns matched by name."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedlightning.dataset import Names
from fedlightning.errors import UserError
from fedlightning.tables.cells import Column, DecimalMark, decimal_mark
from fedlightning.tables.names import find_columns, listed, name_key
from fedlightning.tables.schema import Schema
from fedlightning.tables.sheet import Sheet, column_names
from fedlightning.tables.units import skipped_warning, unit_rows_by_label


@dataclass(frozen=True)
class FileRows:
    """One file, with its cells read. Columns go by their `name_key`.

    Attributes:
        names: the spelling of every column, read or not.
        columns: those that may become features.
        label: the label column's texts, if there is one.
        client: the client column's texts, if there is one.
        time: the time column's texts, if they are asked for.
    """

    path: Path
    names: dict[str, str]
    columns: dict[str, Column]
    rows: int
    label: Names | None
    client: Names | None
    categorical: frozenset[str]
    warnings: tuple[str, ...]
    time: Names | None = None

    def __len__(self) -> int:
        return self.rows


def interpret(
    path: Path,
    sheet: Sheet,
    schema: Schema,
    client_column: str | None,
    unwanted: Collection[str],
    numeric: Mapping[str, bool],
    mark: DecimalMark | None,
    time_column: str | None = None,
) -> FileRows:
    """Read the cells of all columns but the label, the client and those whose key is `unwanted`."""
    cells = renamed_cells(sheet, schema, path)
    names = {name_key(name): name for name in cells}
    rows = max(map(len, cells.values()), default=0)
    label = next((_texts(cells.pop(name)) for name in names.values() if schema.is_label(name)), None)
    if label is None and schema.label:
        raise schema.no_label(str(path), names.values())
    if not rows:
        raise UserError(f"{path} has a header but no rows. Export or download it again.")
    client = None
    if client_column:
        client = _texts(cells.pop(*find_columns([client_column], cells, f"{path}: data.client_column")))
    time = _texts(cells[find_columns([time_column], cells, f"{path}: data.time_column")[0]]) if time_column else None
    categorical = frozenset(schema.keys(sheet.categorical))
    numeric = {**dict.fromkeys(categorical, False), **numeric}
    cells = {name: texts for name, texts in cells.items() if name_key(name) not in unwanted}
    columns, warnings = read_columns(cells, sheet, numeric, mark, path)

    of_numbers = [column for key, column in columns.items() if numeric.get(key, column.numeric) and len(column.numbers)]
    skipped = unit_rows_by_label(of_numbers, label, rows)
    if skipped.any():
        columns = {key: column[~skipped] for key, column in columns.items()}
        rows, label, client = rows - int(skipped.sum()), label and label[~skipped], client and client[~skipped]
        time = time and time[~skipped]
        warnings.append(skipped_warning(path, skipped))
    return FileRows(path, names, columns, rows, label, client, categorical, tuple(warnings), time)


def renamed_cells(sheet: Sheet, schema: Schema, path: Path) -> dict[str, pa.DictionaryArray]:
    """The sheet's columns under the schema's names."""
    names = column_names([schema.renamed(name) for name in sheet.columns], str(path))
    return dict(zip(names, sheet.columns.values(), strict=True))


def read_columns(
    cells: Mapping[str, pa.DictionaryArray],
    sheet: Sheet,
    numeric: Mapping[str, bool],
    mark: DecimalMark | None,
    path: Path,
) -> tuple[dict[str, Column], list[str]]:
    """Some of the sheet's columns by key, and all its warnings. `numeric` says which are known to hold numbers."""
    warnings, decimal = list(sheet.warnings), sheet.decimal or mark or decimal_mark(cells, sheet.separator, str(path))
    if decimal == "," and not mark:
        warnings.append(f"{path}: read numbers with a decimal comma; data.decimal overrules that")
    keyed = {name_key(name): texts for name, texts in cells.items()}
    return {key: Column.read(texts, decimal, numeric.get(key)) for key, texts in keyed.items()}, warnings


def joined_column(files: Sequence[FileRows], key: str) -> Column:
    """The column over all files; missing in those that lack it."""
    return Column.concatenate([file.columns.get(key) or Column.missing(len(file)) for file in files])


def check_every_file_has(names: Collection[str], files: Sequence[FileRows]) -> None:
    for file in files:
        if absent := [name for name in names if name_key(name) not in file.columns]:
            raise UserError(
                f"{file.path} lacks the column {listed(absent)}, which other files have. "
                "Add it there, or leave it out with data.drop."
            )


def origins(files: Sequence[FileRows]) -> Names:
    """Each row's file, named from the folder that the files share."""
    paths = [Path(os.path.abspath(file.path)) for file in files]  # noqa: PTH100 (a link keeps its own name)
    shared = os.path.commonpath([path.parent for path in paths])
    codes = np.repeat(np.arange(len(files), dtype=np.int32), [len(file) for file in files])
    return Names(codes, tuple(path.relative_to(shared).as_posix() for path in paths))


def _texts(cells: pa.DictionaryArray) -> Names:
    return Names(cells.indices.to_numpy(), tuple(cells.dictionary.to_pylist()))
