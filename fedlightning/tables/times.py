"""A table's time column: finding it, and reading it as numbers that put the rows in order."""

import re
import warnings
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from fedlightning.dataset import Names
from fedlightning.errors import UserError, require
from fedlightning.tables.cells import Column, DecimalMark, read_number
from fedlightning.tables.guesses import holds_times
from fedlightning.tables.names import listed

_ROWS_LOOKED_AT, _TEXTS_TRIED = 2000, 20
_MOST_UNREADABLE = 0.1
_FRACTION = r"(?<=:\d\d)[.,]\d+"
_ZONE_NAME = r"(:\d\d(?: [AP]M)?) (?![AP]M$)(\D+)$"  # after the clock, as in Wireshark's frame.time
_BEFORE_CLOCK = r"\s+|(?<=\d)[:-](?=\d\d:\d\d:\d\d)"  # a colon in web servers' logs, and a dash in Snort's
_SHORT_YEARS = ("%d", "%m", "%y"), ("%m", "%d", "%y"), ("%d", "%b", "%y")  # for which pandas guesses no layout
_CLOCKS = "", " %H", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"
_EPOCH = pd.Timestamp(0, tz="UTC")


def time_columns(cells: Mapping[str, pa.DictionaryArray], decimal: DecimalMark) -> list[str]:
    """The columns whose first rows look like times."""
    heads = {name: texts[:_ROWS_LOOKED_AT].dictionary_decode().dictionary_encode() for name, texts in cells.items()}
    return [name for name, head in heads.items() if holds_times(name, Column.read(head, decimal))]


def read_times(cells: Names, column: str) -> np.ndarray:
    """float64 [rows], NaN where a cell is no time. Numbers stay as they are, and dates become seconds since 1970."""
    texts = pd.Series(cells.names, dtype=object).str.strip()
    rows = np.bincount(cells.codes, minlength=len(texts))

    def suffices(times: np.ndarray) -> bool:
        return bool(rows[~np.isfinite(times)].sum() <= _MOST_UNREADABLE * len(cells.codes))

    times = _numbers(texts)
    if not suffices(times):
        times = _dates(texts, rows, column)
    require(
        suffices(times),
        f"The time column {column!r} holds {listed(texts[~np.isfinite(times)][:3])}, which is neither a number nor a "
        "date with year, month and day in a known layout. Write times as in 2024-05-01 14:30:00, or name another "
        "column in data.time_column.",
    )
    return np.where(np.isfinite(times), times, np.nan)[cells.codes]


def _numbers(texts: pd.Series) -> np.ndarray:
    """With either decimal mark: a time has no thousands."""
    numbers = pd.to_numeric(texts.str.replace(",", ".", n=1), errors="coerce").to_numpy(np.float64, copy=True)
    grouped = np.isnan(numbers) & texts.str.fullmatch(r"\d{1,3}(,\d{3})+(\.\d+)?").to_numpy(bool)
    numbers[grouped] = list(map(read_number, texts[grouped]))
    return numbers


def _dates(texts: pd.Series, rows: np.ndarray, column: str) -> np.ndarray:
    """By the one layout that reads the most rows. Whether the day or the month stands first must not matter."""
    fractions = texts.str.extract(f"({_FRACTION})")[0].str.replace(",", ".").astype(float).fillna(0).to_numpy()
    texts = texts.str.replace(_FRACTION, "", regex=True)  # many programs leave out a fraction of zero
    texts = texts.str.replace(_BEFORE_CLOCK, " ", regex=True)
    if texts.str.extract(_ZONE_NAME)[1].nunique() == 1:  # one zone changes no order, and few names tell their offset
        texts = texts.str.replace(_ZONE_NAME, r"\1", regex=True)
    readings = [_seconds(texts, layout) + fractions for layout in _layouts(texts)]
    counts = [rows[np.isfinite(times)].sum() for times in readings]
    best, *rivals = (times for times, count in zip(readings, counts, strict=True) if count == max(counts))
    for rival in rivals:
        if not np.array_equal(np.argsort(best, kind="stable"), np.argsort(rival, kind="stable")):
            raise UserError(
                f"The time column {column!r} holds dates such as {texts[np.argmax(np.abs(best - rival) > 0)]!r}, whose "
                "order depends on whether the day or the month stands first. Write them as in 2024-05-01 14:30:00."
            )
    return best


def _layouts(texts: pd.Series) -> list[str]:
    """ISO 8601, and the whole dates that some of the texts suggest, day first and month first."""
    tried = [text for text in texts[:: len(texts) // _TEXTS_TRIED + 1] if not re.match(r"\d{4}-\d\d-\d\d", text)]
    with warnings.catch_warnings(action="ignore"):  # that a date has its day first although that was not asked for
        guesses = {guess_datetime_format(text, dayfirst=first) or "" for text in tried for first in (False, True)}
    whole = (layout for layout in guesses if all(re.search(f"%[{part}]", layout) for part in ("Yy", "mbB", "d")))
    marks = {found[1] for text in tried if (found := re.match(r"\d\d?([-/.])\w{1,3}\1\d\d(?!\d)", text))}
    short_years = (mark.join(order) + clock for mark in marks for order in _SHORT_YEARS for clock in _CLOCKS)
    return ["ISO8601", *sorted({*short_years, *(layout for layout in whole if not re.match("%Y.?%d", layout))})]


def _seconds(texts: pd.Series, layout: str) -> np.ndarray:
    """A time without a zone counts as UTC."""
    instants = pd.to_datetime(texts, format=layout, errors="coerce", utc=True)
    return (instants - _EPOCH).dt.total_seconds().to_numpy(np.float64)
