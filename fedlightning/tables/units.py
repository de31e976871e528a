"""Rows that describe the columns, such as a row of units below the header, and are no samples."""

from collections.abc import Sequence

import numpy as np

from fedlightning.dataset import Names
from fedlightning.tables.cells import MISSING, Column
from fedlightning.tables.names import cell_key


def unit_rows_by_label(numeric: Sequence[Column], label: Names | None, rows: int) -> np.ndarray:
    """A mask of the rows that have words, or in the first row nothing, in the `numeric` columns, and no class.

    A label that other rows have too is a class. `label` is None where no column holds it.
    """
    if not numeric:
        return np.zeros(rows, bool)
    found, no_number = _lack_numbers(numeric, rows)
    found[0] |= no_number[0]
    if label is not None and found.any():
        is_class = np.bincount(label.codes[~found], minlength=len(label.names)) > 0
        is_class &= np.array([cell_key(name) not in MISSING - {"-"} for name in label.names])
        found &= ~is_class[label.codes]
    return found


def unit_rows_by_categories(numeric: Sequence[Column], has_known_category: np.ndarray) -> np.ndarray:
    """A mask of the rows that have words or nothing in the `numeric` columns, and no category that a model knows."""
    mostly_words, no_number = _lack_numbers(numeric, len(has_known_category))
    found = (mostly_words | no_number) & ~has_known_category
    found[0] |= mostly_words[0] and no_number[0] and len(found) > 1
    return found


def skipped_warning(file: object, unit_rows: np.ndarray) -> str:
    return (
        f"{file}: skipped {unit_rows.sum():,} row(s) with units, words or nothing in place of numbers, "
        f"first row {unit_rows.argmax() + 1:,} below the header"
    )


def _lack_numbers(columns: Sequence[Column], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the rows with more words than numbers (a unit may be `1`), and of those without any number."""
    numbers, words = np.zeros(rows, np.int16), np.zeros(rows, np.int16)
    for column in columns:
        numbers += (column.codes >= 0) & (column.codes < len(column.numbers))
        if column.words:
            words += column.codes >= len(column.numbers)
    return words > numbers, numbers == 0
