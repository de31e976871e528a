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
from fedlightning.tables.names import find_columns, name_key
from fedlightning.tables.rows import read_columns
from fedlightning.tables.schema import Schema
from fedlightning.tables.sheet import column_names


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
    features, x = as_features({name: columns[name_key(name)] for name in found}, numeric, np.ones(rows, bool), notes)
    same, numbers = Names.repeat(path.name, rows), np.arange(rows)
    split = np.full(rows, Split.TEST, np.int8)
    return Dataset(x, features, same, same, same, np.ones(rows, np.int16), numbers, split, warnings=tuple(notes))
