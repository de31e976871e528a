"""Several files' cells as one table, with columns matched by name."""

import os
from collections.abc import Collection, Sequence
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


@dataclass(frozen=True)
class FileRows:
    """One file, with its cells read. Columns go by their `name_key`.

    Attributes:
        names: the spelling of every column, read or not.
        columns: those that may become features.
        label: the label column's texts.
        client: the client column's texts, or "all".
    """

    path: Path
    names: dict[str, str]
    columns: dict[str, Column]
    label: Names
    client: Names
    categorical: frozenset[str]
    warnings: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.label.codes)


def interpret(
    path: Path, sheet: Sheet, schema: Schema, client: str | None, unwanted: Collection[str], mark: DecimalMark | None
) -> FileRows:
    """Read the cells of all columns but the label, the client and those whose key is `unwanted`."""
    names = column_names([schema.renamed(name) for name in sheet.columns], str(path))
    cells = dict(zip(names, sheet.columns.values(), strict=True))
    label = next((_texts(cells.pop(name)) for name in names if schema.is_label(name)), None)
    if label is None:
        raise schema.no_label(str(path), names)
    if not len(label.codes):
        raise UserError(f"{path} has a header but no rows. Export or download it again.")
    clients = Names.repeat("all", len(label.codes))
    if client:
        clients = _texts(cells.pop(*find_columns([client], cells, f"{path}: data.client_column")))
    cells = {name: texts for name, texts in cells.items() if name_key(name) not in unwanted}
    columns, warnings = read_columns(cells, sheet, mark, path)
    categorical = frozenset(name_key(schema.renamed(name)) for name in sheet.categorical)
    return FileRows(path, {name_key(name): name for name in names}, columns, label, clients, categorical, warnings)


def read_columns(
    cells: dict[str, pa.DictionaryArray], sheet: Sheet, mark: DecimalMark | None, path: Path
) -> tuple[dict[str, Column], tuple[str, ...]]:
    """Some of the sheet's columns by key, and all its warnings."""
    warnings, decimal = sheet.warnings, mark or decimal_mark(cells, sheet.separator, str(path))
    if decimal == "," and not mark:
        warnings += (f"{path}: read numbers with a decimal comma; data.decimal overrules that",)
    return {name_key(name): Column.read(texts, decimal) for name, texts in cells.items()}, warnings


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
