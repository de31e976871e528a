"""What a cell's text means: a number, a word, or nothing. Each distinct text of a column is read once."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedlightning.errors import UserError
from fedlightning.tables.names import cell_key

DecimalMark = Literal[".", ","]

MISSING = frozenset(
    {"", "?", "-", "na", "n/a", "nan", "-nan", "null", "<na>", "\\n"}
    | {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
IPV4 = re.compile(r"(?:(?:25[0-5]|2[0-4]\d|1?\d?\d)\.){3}(?:25[0-5]|2[0-4]\d|1?\d?\d)")

_NAMED = {"true": 1.0, "false": 0.0, "inf": math.inf, "infinity": math.inf, "∞": math.inf}
_HEX = re.compile(r"0x[0-9a-f]{1,255}")  # 256 digits would pass the largest float64
_THOUSANDS = {".": ", '’", ",": ". '’"}
_UNSIGNED = {
    mark: re.compile(rf"(?:(?:\d+|[1-9]\d{{0,2}}(?:[{groups}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d+)?")
    for mark, groups in _THOUSANDS.items()
}
_TO_PYTHON = {mark: str.maketrans(mark, ".", groups) for mark, groups in _THOUSANDS.items()}
_VOTERS_PER_COLUMN = 300
# Letter case counts here, as `m` is no `M`.
_SCALED = re.compile(
    r"(?P<number>-?\d[\d.,]*)(?P<blank>\s*)(?:(?P<prefix>[kKMGT])(?P<binary>i)?|(?<=\s)(?=\S))(?:B|B/s|bit/s|[bp]ps)?"
)
_POWERS = {None: 0, "k": 1, "K": 1, "M": 2, "G": 3, "T": 4}


def read_number(word: str, decimal: DecimalMark = ".") -> float:
    """The number that a `cell_key` spells, or NaN."""
    word, sign = word.replace("\N{MINUS SIGN}", "-"), 1.0
    if word.startswith("(") and word.endswith(")"):
        word, sign = word[1:-1], -1.0
    elif word.startswith(("-", "+")):
        word, sign = word[1:], -1.0 if word[0] == "-" else 1.0
    elif word.endswith("-"):
        word, sign = word[:-1], -1.0
    if word.endswith("%"):
        word, sign = word[:-1].rstrip(), sign / 100
    if _UNSIGNED[decimal].fullmatch(word) and not IPV4.fullmatch(word):
        return sign * float(word.translate(_TO_PYTHON[decimal]))
    return sign * (int(word, 16) if _HEX.fullmatch(word) else _NAMED.get(word, math.nan))


def _read_scaled(cell: re.Match[str], decimal: DecimalMark) -> float:
    """The number of a cell such as `9.5 M` or `2 KiB`, or NaN."""
    factor = (1024 if cell["binary"] else 1000) ** _POWERS[cell["prefix"]]
    return float(Decimal(repr(read_number(cell["number"], decimal))) * factor)


def number_name(number: float) -> str:
    """The one spelling of a number that serves as a category or a class: `0`, `0.0` and `-0` are all `0`."""
    return repr(float(number) + 0.0).removesuffix(".0")


def decimal_mark(columns: Mapping[str, pa.DictionaryArray], separator: str, file: str) -> DecimalMark:
    """The mark under which more of a file's cells are numbers. Cells such as 1,234 alone cannot tell."""
    votes: Counter[str] = Counter()
    doubtful = None
    for name, cells in columns.items():
        marked = cells.dictionary.filter(pc.match_substring_regex(cells.dictionary, "[.,]"))
        for text in marked[:_VOTERS_PER_COLUMN].to_pylist():
            scaled = _SCALED.fullmatch(text.strip())
            word = scaled["number"] if scaled else cell_key(text)
            point, comma = read_number(word, "."), read_number(word, ",")
            if math.isnan(point) != math.isnan(comma):
                votes["," if math.isnan(point) else "."] += 1
            elif abs(point - comma) > 0 and ("," in text or separator != ","):
                doubtful = doubtful or f"{text.strip()!r} in column {name!r} is {point:g} or {comma:g}"
    if doubtful and votes["."] == votes[","]:
        raise UserError(f"{file}: {doubtful}, depending on the decimal mark. Set data.decimal to '.' or ','.")
    return "," if votes[","] > votes["."] else "."


@dataclass(frozen=True)
class Column:
    """A column's cells, as `codes` [rows] into its distinct `numbers` followed by its distinct `words`; -1 is missing.

    Both are sorted, and every one of them occurs.
    """

    codes: np.ndarray
    numbers: np.ndarray
    words: tuple[str, ...]

    @classmethod
    def read(cls, cells: pa.DictionaryArray, decimal: DecimalMark, numeric: bool | None = None) -> "Column":
        """`numeric` says whether the column holds numbers, if that is known. In others, `4 G` is a word."""
        texts = pc.utf8_trim_whitespace(cells.dictionary)
        # Arrow converts the plain numbers, which are nearly all; `read_number` would give the same.
        plain = pc.match_substring_regex(texts, rf"^-?[0-9]+([{decimal}][0-9]+)?([eE][+-]?[0-9]+)?$")
        digits = pc.replace_substring(pc.if_else(plain, texts, "nan"), ",", ".")
        numbers = digits.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
        words = np.full(len(texts), None, object)
        others = np.flatnonzero(np.isnan(numbers))
        scaled = {}
        for position, text in zip(others, texts.take(others).to_pylist(), strict=True):
            word = cell_key(text)
            numbers[position] = number = read_number(word, decimal)
            if math.isnan(number) and word not in MISSING:
                words[position] = word
                if match := _SCALED.fullmatch(text):
                    scaled[position] = match
        if numeric is None:  # 3G, 4G and 5G alone are names
            numeric = len(others) < len(texts) or any(m["blank"] or decimal in m["number"] for m in scaled.values())
        for position, match in scaled.items() if numeric else ():
            if not math.isnan(number := _read_scaled(match, decimal)):
                numbers[position], words[position] = number, None
        return cls._distinct(cells.indices.to_numpy(), numbers, words)

    @classmethod
    def missing(cls, rows: int) -> "Column":
        return cls(np.full(rows, -1, np.int32), np.empty(0), ())

    @classmethod
    def concatenate(cls, parts: Sequence["Column"]) -> "Column":
        if len(parts) == 1:
            return parts[0]
        numbers, words = zip(*(part._values() for part in parts), strict=True)
        starts = np.cumsum([0, *map(len, numbers)])
        codes = [part.codes % (part.distinct + 1) + start for part, start in zip(parts, starts, strict=False)]
        return cls._distinct(np.concatenate(codes), np.concatenate(numbers), np.concatenate(words))

    def __getitem__(self, chosen: np.ndarray) -> "Column":
        """The rows where the mask `chosen` is true."""
        return self if chosen.all() else self._distinct(self.codes[chosen], *self._values())

    @property
    def distinct(self) -> int:
        return len(self.numbers) + len(self.words)

    @property
    def numeric(self) -> bool:
        """Whether any words are strays among numbers. Distinct values count, as 0 may fill most of a text column."""
        return not self.words or len(self.numbers) > len(self.words)

    def as_numbers(self) -> np.ndarray:
        """float64 [rows]; NaN for a word or a missing cell."""
        return self._values()[0][self.codes]

    def names(self) -> tuple[str, ...]:
        """What each code stands for."""
        return (*map(number_name, self.numbers), *self.words)

    def _values(self) -> tuple[np.ndarray, np.ndarray]:
        """Each code's number (or NaN) and word (or None). The last entry is for a missing cell."""
        numbers, words = np.full(self.distinct + 1, np.nan), np.full(self.distinct + 1, None, object)
        numbers[: len(self.numbers)], words[len(self.numbers) : -1] = self.numbers, self.words
        return numbers, words

    @classmethod
    def _distinct(cls, codes: np.ndarray, numbers: np.ndarray, words: np.ndarray) -> "Column":
        used = np.zeros(len(numbers), bool)
        used[codes] = True
        is_number, is_word = used & ~np.isnan(numbers), used & pd.notna(words)
        recode = np.full(len(numbers), -1, np.int32)
        kept_numbers, recode[is_number] = np.unique(numbers[is_number] + 0.0, return_inverse=True)
        word_codes, kept_words = pd.factorize(words[is_word], sort=True)
        recode[is_word] = len(kept_numbers) + word_codes
        return cls(recode[codes], kept_numbers, tuple(kept_words))
