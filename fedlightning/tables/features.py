"""From a table's columns to a dataset's features."""

from collections.abc import Collection, Mapping

import numpy as np

from fedlightning.dataset import Feature, Names
from fedlightning.errors import UserError
from fedlightning.tables.cells import Column
from fedlightning.tables.guesses import MAX_CATEGORIES, looks_like_numbers, named_like_label, reason_to_leave_out
from fedlightning.tables.names import listed, name_key


def after_guesses(
    columns: Mapping[str, Column], protected: Collection[str], label: Names, training: np.ndarray, warnings: list[str]
) -> dict[str, Column]:
    """The columns that are `protected` (by key) or look like features in the `training` rows, which `label` is of."""
    kept, guessed = {}, []
    for name, column in columns.items():
        if name_key(name) in protected:
            kept[name] = column
        elif reason := reason_to_leave_out(name, column[training], label):
            guessed.append(f"{name!r} ({reason})")
        elif column.distinct or not name.startswith("Unnamed: "):  # otherwise a separator ends each line
            kept[name] = column
    explanation = f"Left out what looks like no feature: {', '.join(guessed)}. Name a column in data.keep to use it"
    if not kept:
        raise UserError(f"The table has no feature column left. {explanation if guessed else 'Check data.drop'}.")
    if guessed:
        warnings.append(explanation)
    return kept


def without_label_names(
    columns: Mapping[str, Column], protected: Collection[str], warnings: list[str]
) -> dict[str, Column]:
    """In rows of one class, only its name can give a copy of the label away."""
    copies = [name for name in columns if named_like_label(name) and name_key(name) not in protected]
    if copies:
        warnings.append(f"Left out what is named like a label: {listed(copies)}. Name a column in data.keep to use it")
    return {name: column for name, column in columns.items() if name not in copies}


def as_features(
    columns: Mapping[str, Column], numeric: Mapping[str, bool], training: np.ndarray, warnings: list[str]
) -> tuple[tuple[Feature, ...], np.ndarray]:
    """The features, and float64 [rows, features]. Where `numeric` (by key) is silent, the `training` rows decide."""
    features, cells = [], np.empty((len(columns), len(training)))
    for position, (name, column) in enumerate(columns.items()):
        is_numeric = numeric.get(name_key(name), column[training].numeric)
        feature, cells[position] = _numbers(name, column, warnings) if is_numeric else _categories(name, column)
        features.append(feature)
        if not is_numeric and name_key(name) not in numeric and looks_like_numbers(column):
            warnings.append(
                f"Column {name!r} is read as categories ({listed(column.words, 3)}). If these are numbers, "
                "remove their units or set data.decimal; if not, name the column in data.categorical"
            )
    return tuple(features), np.ascontiguousarray(cells.T)


def _numbers(name: str, column: Column, warnings: list[str]) -> tuple[Feature, np.ndarray]:
    if column.words:
        warnings.append(
            f"Column {name!r}: {np.count_nonzero(column.codes >= len(column.numbers)):,} cell(s) that are no number "
            f"count as missing ({listed(column.words, 3)}); data.categorical reads the column as categories"
        )
    return Feature(name, "log"), column.as_numbers()


def _categories(name: str, column: Column) -> tuple[Feature, np.ndarray]:
    if column.distinct > MAX_CATEGORIES:
        raise UserError(
            f"Column {name!r} has {column.distinct:,} categories; the limit is {MAX_CATEGORIES:,}. "
            "Leave it out with data.drop."
        )
    return Feature(name, "category", column.names()), np.where(column.codes < 0, np.nan, column.codes)
