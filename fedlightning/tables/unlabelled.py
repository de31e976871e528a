"""Reading a table for a trained model. Every row counts, and the label column may be absent."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedlightning.dataset import Dataset, Names, Split
from fedlightning.errors import UserError, require
from fedlightning.tables.cells import DecimalMark
from fedlightning.tables.encoding import TableEncoder
from fedlightning.tables.features import as_features
from fedlightning.tables.files import read_sheet
from fedlightning.tables.names import find_columns, listed, name_key
from fedlightning.tables.rows import read_columns
from fedlightning.tables.schema import Schema
from fedlightning.tables.sheet import column_names

_ENOUGH_ROWS = 10  # for an empty column to be no chance


def read_inputs(
    path: Path, schema: Schema, encoder: TableEncoder, decimal: DecimalMark | None, text_encoding: str
) -> Dataset:
    """The columns that the encoder takes."""
    # One of the model's columns finds the header, as the label does in training.
    marked = replace(schema, label=encoder.columns[0])
    inputs = next((schema.columns[:at] for at, name in enumerate(schema.columns) if schema.is_label(name)), [])
    try:
        sheet = read_sheet(path, marked, text_encoding)
    except UserError as error:
        if not inputs:
            raise UserError(
                f"{str(error).partition(' Set data.')[0]} The model takes {', '.join(encoder.columns)}."
            ) from None
        sheet = read_sheet(path, replace(marked, columns=inputs), text_encoding)  # no header, and no label either
    names = column_names([schema.renamed(name) for name in sheet.columns], str(path))
    cells = dict(zip(names, sheet.columns.values(), strict=True))
    found = find_columns(encoder.columns, cells, f"{path}: the model")
    rows = len(cells[found[0]])
    require(rows > 0, f"{path} has a header but no rows. Export or download it again.")
    columns, warnings = read_columns({name: cells[name] for name in found}, sheet, decimal, path)
    numeric, notes = {name_key(name): name not in encoder.categorical for name in encoder.columns}, list(warnings)
    firsts = [(column.codes[0], len(column.numbers)) for key, column in columns.items() if numeric[key]]
    if rows > 1 and any(code >= count for code, count in firsts) and not any(0 <= code < n for code, n in firsts):
        columns, rows = {key: column[np.arange(rows) > 0] for key, column in columns.items()}, rows - 1
        notes.append(f"{path}: skipped the line below the header, which has words in place of numbers, such as units")
    empty = [name for name in encoder.always_filled if rows >= _ENOUGH_ROWS and not columns[name_key(name)].distinct]
    require(not empty, f"{path}: the column {listed(empty)} is empty, and never was in training. Export it again.")
    features, x = as_features({name: columns[name_key(name)] for name in found}, numeric, np.ones(rows, bool), notes)
    same, numbers = Names.repeat(path.name, rows), np.arange(rows)
    split = np.full(rows, Split.TEST, np.int8)
    return Dataset(x, features, same, same, same, np.ones(rows, np.int16), numbers, split, warnings=tuple(notes))
