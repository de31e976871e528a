"""Reading a table for a trained model. Every row counts, and the label column may be absent."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedlightning.dataset import Dataset, Names, Split
from fedlightning.errors import UserError, require
from fedlightning.tables.cells import Column, DecimalMark
from fedlightning.tables.encoding import TableEncoder
from fedlightning.tables.features import as_features
from fedlightning.tables.files import TableFile
from fedlightning.tables.names import find_columns, listed, name_key
from fedlightning.tables.recognition import recognise
from fedlightning.tables.rows import read_columns, renamed_cells
from fedlightning.tables.schema import Schema
from fedlightning.tables.sheet import Sheet
from fedlightning.tables.units import skipped_warning, unit_rows_by_categories

_ENOUGH_ROWS = 10  # for an empty column to be no chance


def read_inputs(
    path: Path, schema: Schema, encoder: TableEncoder, decimal: DecimalMark | None, text_encoding: str
) -> Dataset:
    """The columns that the encoder takes. `group` counts the rows from 0, at the first one that is not skipped."""
    file = TableFile.read(path, text_encoding)
    known = None if schema.columns or schema.rename else recognise(file.first_rows())
    if known and known[1].spells(encoder.columns):
        schema = known[1]
    sheet = _split(file, schema, encoder)
    cells = renamed_cells(sheet, schema, path)
    names = find_columns(encoder.columns, cells, f"{path}: the model")
    require(len(cells[names[0]]) > 0, f"{path} has a header but no rows. Export or download it again.")
    numeric = {name_key(name): name not in encoder.categorical for name in encoder.columns}
    columns, warnings = read_columns({name: cells[name] for name in names}, sheet, numeric, decimal, path)

    skipped = _unit_rows(columns, encoder)
    require(not skipped.all(), f"No row of {path} has a value that the model can use. Export it again.")
    if skipped.any():
        columns = {key: column[~skipped] for key, column in columns.items()}
        warnings.append(skipped_warning(path, skipped))
    positions = np.flatnonzero(~skipped)
    rows = len(positions)
    empty = [name for name in encoder.always_filled if rows >= _ENOUGH_ROWS and not columns[name_key(name)].distinct]
    require(not empty, f"{path}: the column {listed(empty)} is empty, and never was in training. Export it again.")

    features, x = as_features({name: columns[name_key(name)] for name in names}, numeric, np.ones(rows, bool), warnings)
    origin, split = Names.repeat(path.name, rows), np.full(rows, Split.TEST, np.int8)
    dataset = Dataset(x, features, origin, origin, origin, np.ones(rows, np.int16), positions - positions[0], split)
    return replace(dataset, warnings=(*warnings, *(f"{path}: {line}" for line in encoder.unseen_warnings(dataset))))


def _split(file: TableFile, schema: Schema, encoder: TableEncoder) -> Sheet:
    # One of the model's columns finds the header, as the label does in training.
    marked = replace(schema, label=encoder.columns[0])
    before_label = next((schema.columns[:at] for at, name in enumerate(schema.columns) if schema.is_label(name)), [])
    try:
        return file.sheet(marked)
    except UserError as error:
        if before_label:  # the file may lack both a header and the label
            return file.sheet(replace(marked, columns=before_label))
        cause = str(error).partition(" Set data.")[0]
        raise UserError(f"{cause} The model takes {', '.join(encoder.columns)}.") from None


def _unit_rows(columns: dict[str, Column], encoder: TableEncoder) -> np.ndarray:
    numeric = [columns[name_key(name)] for name in encoder.columns if name not in encoder.categorical]
    has_known_category = np.zeros(len(next(iter(columns.values())).codes), bool)
    for name in encoder.categorical:
        column = columns[name_key(name)]
        # Without columns of numbers, only a row's being empty shows that it is no sample.
        known = [not numeric or encoder.has_seen(name, category) for category in column.names()]
        has_known_category |= np.array([*known, False])[column.codes]
    return unit_rows_by_categories(numeric, has_known_category)
