"""Columns that would let a model score without learning: identifiers, timestamps and copies of the label."""

import re
from collections.abc import Callable

import numpy as np

from fedlightning.dataset import Names, benign_class
from fedlightning.tables.cells import IPV4, Column

MAX_CATEGORIES = 100_000

_ENOUGH_ROWS = 20  # below this, chance makes a column unique, ordered or equal to the label
_ADDRESS = re.compile(
    rf"{IPV4.pattern}(?:[:/]\d+)?|(?:[0-9a-f]{{2}}[:-]){{5}}[0-9a-f]{{2}}"
    r"|(?:[0-9a-f]{1,4}:){7}[0-9a-f]{1,4}|(?=.*\d)[0-9a-f:]*::[0-9a-f:]*"
)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_MOMENT = re.compile(
    r"^(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/])\d\d?\2\d\d(?:\d\d)?|\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d)(?:$|[ t,])"
    rf"|(?:^| )\d\d?:\d\d(?:$|[:. ])|\b\d\d?[-/ ]{_MONTH}[-/ ,]+\d\d|\b{_MONTH} \d\d?,? \d{{4}}"
)
_QUANTITY = re.compile(r"[-$€£¥<>~ ]{0,3}\d[\d.,' ]*[^\d\s]{0,6}")
_ID_WORDS = {"id", "uid", "uuid", "guid", "idx", "ip", "addr", "mac"}
_ROW_WORDS = {"unnamed", "index", "row", "no", "nr", "number", "record", "serial"}
_STAMP_WORDS = {"timestamp", "stamp", "datetime", "date", "ts", "epoch"}
_TIME_WORDS = {"time", "day", "when", "stime", "ltime", "created", "updated"}
# Features are seldom named by the first of these, but often by the second, as in `protocol_type`.
_LABEL_NAME = re.compile(
    r"label|categor|attack|anomal|malicious|malware|threat|tactic|technique|^(sub)?(class|cat|family)$"
)
_VAGUE_LABEL_WORDS = {"type", "subtype", "target", "result", "outcome", "y"}
_ENOUGH_CLASS_ROWS = 5


def reason_to_leave_out(name: str, column: Column, label: Names) -> str | None:
    """What the column looks like, if that is no feature."""
    words = _words(name)
    if _mostly(_ADDRESS.fullmatch, column):
        return "an address"
    if holds_times(name, column):
        return "a timestamp"
    if _identifies(words, column):
        return "an identifier"
    if _copies_label(words, column, label):
        return "a copy of the label"
    return None


def holds_times(name: str, column: Column) -> bool:
    return _mostly(_MOMENT.search, column) or _counts_time(_words(name), column)


def named_like_label(name: str) -> bool:
    return any(map(_LABEL_NAME.search, _words(name)))


def looks_like_numbers(column: Column) -> bool:
    """Whether a column's words are mostly numbers with a unit, a currency or the other decimal mark."""
    return len(column.words) > 2 and _mostly(_QUANTITY.fullmatch, column)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()) or [""]


def _mostly(matches: Callable[[str], object], column: Column) -> bool:
    sample = column.words[:: len(column.words) // 200 + 1]
    share = sum(bool(matches(word)) for word in sample) / max(len(sample), 1)
    return share > 0.5 and 2 * len(column.words) >= len(column.numbers)


def _counts_time(words: list[str], column: Column) -> bool:
    if not column.numeric or len(column.numbers) < 2:
        return False
    if _STAMP_WORDS.intersection(words) and column.numbers[-1] > 1_000:
        return True
    low, high = column.numbers[int(column.numbers[0] == 0)], column.numbers[-1]  # 0 may stand for "absent"
    # 1998 to 2039 in seconds, or finer units, since 1970; 1995 to 2050 in a spreadsheet's days.
    since_1970 = any(low >= 9e8 * unit and high <= 2.2e9 * unit for unit in (1, 1e3, 1e6, 1e9))
    if not (_TIME_WORDS | _STAMP_WORDS).intersection(words):
        return since_1970 and len(column.numbers) >= _ENOUGH_ROWS
    rising = len(column.numbers) >= _ENOUGH_ROWS and np.mean(np.diff(column.codes) < 0) < 0.01
    return bool(since_1970 or (low >= 35_000 and high <= 55_000) or rising)


def _identifies(words: list[str], column: Column) -> bool:
    rows = len(column.codes)
    mostly_unique = column.distinct > max(rows / 2, 1)
    whole = not column.numeric or np.array_equal(column.numbers, np.round(column.numbers))
    if whole and words[-1] in _ID_WORDS and (mostly_unique or column.distinct > _ENOUGH_ROWS):
        return True
    if whole and mostly_unique and (words[0] == "unnamed" or _ROW_WORDS.issuperset(set(words) - {"level"})):
        return True
    if rows < _ENOUGH_ROWS:
        return False
    if not column.numeric:
        return mostly_unique or column.distinct > MAX_CATEGORIES
    return whole and mostly_unique and bool(np.mean(np.diff(column.as_numbers().clip(-1e18, 1e18)) == 1) > 0.9)


def _copies_label(words: list[str], column: Column, label: Names) -> bool:
    """The label in other words, or a finer, coarser or overlapping one.

    An honest feature may single out an attack too, so the less a column's name is like a label's, the more it takes.
    """
    rows, values, classes = len(column.codes), column.distinct + 1, len(label.names)
    clearly_named = any(map(_LABEL_NAME.search, words))
    named = clearly_named or bool(_VAGUE_LABEL_WORDS.intersection(words))
    if (rows < _ENOUGH_ROWS and not named) or column.distinct > min(max(rows / 4, classes), 1_000):
        return False
    counts = np.bincount((column.codes + 1) * classes + label.codes, minlength=values * classes).reshape(values, -1)
    gives_class, follows_class = _predicts(counts), _predicts(counts.T)
    if gives_class:
        return named or follows_class or not column.numeric
    if named and follows_class:
        return True
    sizeable = np.flatnonzero(counts.sum(0) >= _ENOUGH_CLASS_ROWS).tolist()
    if clearly_named and any(_predicts(_one_against_rest(counts, code)) for code in sizeable):
        return True
    benign = benign_class(label.names)
    if benign is None:
        return False
    binary = _one_against_rest(counts, label.names.index(benign))
    usual_when_benign = ("-", *column.names())[binary[:, 0].argmax()]  # the first row of counts is for missing cells
    says_benign = not column.numeric and benign_class([usual_when_benign]) is not None
    return _predicts(binary) and (named or says_benign or _predicts(binary.T))


def _one_against_rest(counts: np.ndarray, code: int) -> np.ndarray:
    return np.stack([counts[:, code], counts.sum(1) - counts[:, code]], 1)


def _predicts(counts: np.ndarray) -> bool:
    """Whether knowing the row of a table of counts removes 99% of the errors in guessing its column."""
    blind_errors = counts.sum() - counts.sum(0).max()
    return bool(blind_errors > 0 and counts.sum() - counts.max(1).sum() <= 0.01 * blind_errors)
