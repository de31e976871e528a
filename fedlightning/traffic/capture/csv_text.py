"""Columns → the text of CSV rows. The `csv` module would take ten times as long as reading the packets does."""

import csv
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fedlightning.traffic.capture.compiled import kernel, mix
from fedlightning.traffic.capture.groups import Groups
from fedlightning.traffic.capture.packets import SECOND_NS, address_text, timestamps_ns

_MAX_DIGITS, _TEXT, _ZERO = 19, -1, ord("0")


class Part(NamedTuple):
    """A cell of each row, or a piece of one.

    Attributes:
        values: integers, of which a negative one is left out; or places in `texts`.
        digits: the least number of digits, which zeros fill.
        then: the character after it, unless it ends the row.
    """

    values: np.ndarray | int
    texts: Sequence[str] | None = None
    digits: int = 1
    then: str = ","


def quoted(text: str) -> str:
    """As a cell of a CSV row."""
    written = io.StringIO()
    csv.writer(written).writerow([text])
    return written.getvalue().removesuffix("\r\n")


def end_parts(records: Any, time_field: str) -> list[Part]:
    """A listing's `ENDS`, of records with a packet's fields."""
    seconds, fraction = np.divmod(timestamps_ns(records, time_field), SECOND_NS)
    parts, versions = [Part(seconds, then="."), Part(fraction, digits=9)], records["ip_version"]
    for end in ("src", "dst"):
        high, low = records[f"{end}_high"], np.ascontiguousarray(records[f"{end}_low"])
        if (versions == 4).all():
            parts += [Part(low >> shift & 255, then="." if shift else ",") for shift in (24, 16, 8, 0)]
        else:
            hosts = Groups(mix(mix(high, versions), low))
            texts = map(address_text, *(each[hosts.first].tolist() for each in (versions, high, low)))
            parts.append(Part(hosts.which, list(texts)))
    return parts + [Part(records[name]) for name in ("protocol", "src_port", "dst_port")]


def csv_text(parts: Sequence[Part], rows: int) -> bytes:
    values, texts, longest_row = np.empty((len(parts), rows), np.int64), list[bytes](), 0
    for part, filled in zip(parts, values, strict=True):
        own = [text.encode() for text in part.texts or ()]
        filled[:] = part.values
        filled += len(texts) if own else 0
        texts += own
        longest_row += max(map(len, own), default=_MAX_DIGITS) + 1
    digits = np.array([_TEXT if part.texts else part.digits for part in parts])
    marks = np.frombuffer("".join(part.then for part in parts[:-1]).encode() + b"\n", np.uint8)
    starts, out = np.cumsum([0, *map(len, texts)]), np.empty(rows * longest_row, np.uint8)
    return out[: _write(values, digits, marks, np.frombuffer(b"".join(texts), np.uint8), starts, out)].tobytes()


@kernel
def _write(
    values: np.ndarray, digits: np.ndarray, marks: np.ndarray, texts: np.ndarray, starts: np.ndarray, out: np.ndarray
) -> int:
    at, ten = 0, np.uint64(10)
    for row in range(values.shape[1]):
        for part in range(len(values)):
            value = values[part, row]
            if digits[part] == _TEXT:
                for place in range(starts[value], starts[value + 1]):
                    out[at] = texts[place]
                    at += 1
            elif value >= 0:
                length, rest = 1, np.uint64(value) // ten
                while rest:
                    length, rest = length + 1, rest // ten
                length, rest = max(length, digits[part]), np.uint64(value)
                for place in range(at + length - 1, at - 1, -1):
                    out[place], rest = _ZERO + np.int64(rest % ten), rest // ten
                at += length
            out[at] = marks[part]
            at += 1
    return at
