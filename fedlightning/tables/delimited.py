"""CSV and its relatives: find the separator and the header, then let Arrow split the rows."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedlightning.errors import UserError
from fedlightning.tables.cells import read_number
from fedlightning.tables.names import cell_key, offer
from fedlightning.tables.schema import Schema
from fedlightning.tables.sheet import Sheet, check_width, column_names

_SEPARATORS = "\t;|,"  # a comma loses ties, as it may be a decimal mark
_HEAD_LINES = 100
_MALFORMED_LINES, _MALFORMED_SHARE = 3, 0.01  # more than both of these means that the layout is misunderstood


@dataclass(frozen=True)
class Layout:
    """How to split a text into cells. The rows begin after `skip` lines."""

    header: Sequence[str]
    skip: int = 0
    separator: str = ","
    quote: str | None = '"'
    escape: str | None = None


def read_delimited(text: str, schema: Schema, file: str) -> Sheet:
    """The header is the first full line that names the label; without one, the schema or numbers name the columns."""
    readings = _head_by_separator(text)
    check_width(max(map(_usual_width, readings.values())), file)
    headed = [found for separator, rows in readings.items() if (found := _find_header(rows, separator, schema))]
    if headed:
        layout, titles = max(headed, key=lambda found: len(found[0].header))
    else:
        separator = max(readings, key=lambda separator: _usual_width(readings[separator]))
        layout, titles = _without_header(readings[separator], separator, schema, file)
    sheet = split_rows(text, layout, file)
    if titles:
        return replace(sheet, warnings=(f"{file}: skipped {titles} line(s) above the table", *sheet.warnings))
    return sheet


def first_rows(text: str) -> list[list[str]]:
    """The first lines' cells, under the separator that gives the most columns."""
    return list(max(_head_by_separator(text).values(), key=_usual_width).values())


def split_rows(text: str, layout: Layout, file: str) -> Sheet:
    """The rows of `text`. A few with the wrong number of fields are dropped and counted; many are an error."""
    names = column_names(layout.header, file)
    misfits: list[str] = []

    def skip_misfit(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.replace(layout.separator, "").strip():
            misfits.append(row.text)
        return "skip"

    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text.encode() + b"\n"),
            pyarrow.csv.ReadOptions(column_names=names, skip_rows=layout.skip, use_threads=False, block_size=1 << 24),
            pyarrow.csv.ParseOptions(
                delimiter=layout.separator,
                quote_char=layout.quote or False,
                escape_char=layout.escape or False,
                newlines_in_values=True,
                invalid_row_handler=skip_misfit,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.dictionary(pa.int32(), pa.string()))),
        )
    except pa.ArrowInvalid as error:
        raise UserError(f"{file} cannot be split into rows ({error}). Look for a quote that never closes.") from error
    columns = {name: table[name].combine_chunks() for name in names}
    _refuse_swallowed_rows(columns, layout, file)
    warnings = [_misfits_warning(misfits, table.num_rows, text, layout, file)] if misfits else []
    blank = _rows_equal_to(columns, [""] * len(names))
    repeated = _rows_equal_to(columns, layout.header) & ~blank
    if repeated.any():
        warnings.append(f"{file}: dropped {repeated.sum():,} row(s) that repeat the header")
    if (blank | repeated).any():
        columns = {name: cells.filter(~(blank | repeated)) for name, cells in columns.items()}
    return Sheet(columns, layout.separator, warnings=tuple(warnings))


def _head_by_separator(text: str) -> dict[str, dict[int, list[str]]]:
    head = [match[0] for match in islice(re.finditer(r".*\n?", text), _HEAD_LINES)]
    return {separator: _split_head(head, separator) for separator in _SEPARATORS}


def _split_head(lines: list[str], separator: str) -> dict[int, list[str]]:
    """The rows that hold something, by the number of the line on which they end."""
    reader = csv.reader(io.StringIO("".join(lines)), delimiter=separator, skipinitialspace=True)
    rows = {}
    with suppress(csv.Error):  # a huge field, as under the wrong separator, ends the head early
        for row in filter(_filled, reader):
            rows[reader.line_num] = row
    return rows


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _usual_width(rows: dict[int, list[str]]) -> int:
    return Counter(map(len, rows.values())).most_common(1)[0][0] if rows else 0


def _find_header(rows: dict[int, list[str]], separator: str, schema: Schema) -> tuple[Layout, int] | None:
    """The layout, and the number of rows above the header. Without a label column, a header is all words."""
    fullest = max(map(_filled, rows.values()), default=0)
    for titles, (line, header) in enumerate(rows.items()):
        if _filled(header) <= max(1, fullest // 2):
            continue
        if not schema.label and _has_number(header):
            break
        if not schema.label or any(map(schema.is_label, header)):
            below = {number: row for number, row in rows.items() if number > line}
            width = _usual_width(below)
            # A separator may end the header alone, or every line but the header.
            if not _filled(header[width:]) and not any(_filled(row[len(header) : width]) for row in below.values()):
                header = (header + [""] * width)[:width]
            return Layout(header, line, separator), titles
    return None


def _without_header(rows: dict[int, list[str]], separator: str, schema: Schema, file: str) -> tuple[Layout, int]:
    """As `_find_header`, for a file in which no line names the label."""
    width = _usual_width(rows)
    if width < 2:
        raise UserError(f"{file} has no columns divided by commas, semicolons, tabs or '|'. Save it as CSV.")
    lines, fullest = list(rows), max(map(_filled, rows.values()))
    titles = next(n for n, row in enumerate(rows.values()) if _filled(row) > fullest // 2 or _has_number(row))
    first = rows[lines[titles]]
    numbered = [f"column_{position + 1}" for position in range(width)]
    listed = (schema.columns + [""] * width)[:width]  # a separator may end each line
    fits = len(schema.columns) <= width and not any(_filled(row[len(schema.columns) :]) for row in rows.values())
    for names in (listed if fits and _has_number(first) else [], numbered):
        if names and (not schema.label or any(map(schema.is_label, names))):
            return Layout(names, lines[titles - 1] if titles else 0, separator), titles
    if not _has_number(first):
        raise schema.no_label(file, first)
    if schema.columns:
        raise UserError(
            f"{file} has {width} columns and no header, but the schema lists {len(schema.columns)} columns. "
            "Check data.path and data.schema."
        )
    raise UserError(
        f"{file} has no column {schema.label!r}. Its first row is {offer(schema.label, first)}. "
        f"If that is no header, set data.label to one of column_1 to column_{width}."
    )


def _has_number(row: list[str]) -> bool:
    return any(not math.isnan(read_number(cell_key(cell))) for cell in row)


def _refuse_swallowed_rows(columns: dict[str, pa.DictionaryArray], layout: Layout, file: str) -> None:
    """A stray quote makes one cell of all the lines up to the next quote."""
    for name, cells in columns.items():
        for cell in cells.dictionary.filter(pc.match_substring(cells.dictionary, "\n")).to_pylist():
            if cell.count(layout.separator) >= cell.count("\n") * (len(columns) - 1):
                raise UserError(
                    f"{file}: the cell {cell[:60]!r} of column {name!r} runs over whole rows. "
                    "Close or remove the quote before it."
                )


def _misfits_warning(misfits: list[str], rows: int, text: str, layout: Layout, file: str) -> str:
    lines = sum(misfit.rstrip().count("\n") + 1 for misfit in misfits)
    line = text.count("\n", 0, f"\n{text}\n".find(f"\n{misfits[0].rstrip(chr(10))}\n")) + 1
    found = f"{lines:,} line(s) without {len(layout.header)} fields, first line {line}: {misfits[0][:60]!r}"
    if not rows or lines > max(_MALFORMED_LINES, _MALFORMED_SHARE * rows):
        raise UserError(
            f"{file} has {found}. Give every row a field for each column, and put quotes around cells "
            f"that hold {layout.separator!r}."
        )
    return f"{file}: dropped {found}"


def _rows_equal_to(columns: dict[str, pa.DictionaryArray], row: Sequence[str]) -> np.ndarray:
    equal = np.ones(len(next(iter(columns.values()))), bool)
    for cells, text in zip(columns.values(), row, strict=True):
        matches = pc.equal(pc.utf8_trim(cells.dictionary, " \t\ufeff"), text.strip())
        equal &= matches.to_numpy(zero_copy_only=False)[cells.indices.to_numpy()]
        if not equal.any():
            break
    return equal
