"""Weka's ARFF: attribute declarations, then comma-separated rows."""

import re
from dataclasses import replace

from fedlightning.errors import UserError
from fedlightning.tables.delimited import Layout, split_rows
from fedlightning.tables.sheet import Sheet

_START = re.compile(r"(?:\s*%.*\n)*\s*@relation\b", re.IGNORECASE)
_DATA = re.compile(r"^[ \t]*@data\b.*$", re.IGNORECASE | re.MULTILINE)
_ATTRIBUTE = re.compile(
    r"""^[ \t]*@attribute\s+('(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*"|[^\s{]+)\s*(\{|\w*)""",
    re.IGNORECASE | re.MULTILINE,
)


def is_arff(text: str) -> bool:
    """Judged by content, since these files also circulate as `.arff.txt`."""
    return bool(_START.match(text))


def read_arff(text: str, file: str) -> Sheet:
    """Nominal attributes are categories, even where their values are numbers."""
    data = _DATA.search(text)
    attributes = _ATTRIBUTE.findall(text, 0, data.start()) if data else []
    if not data or not attributes:
        raise UserError(f"{file} lacks the @attribute or @data lines of an ARFF file. Check that it is whole.")
    rows = re.sub(r"\n[ \t]*%.*", "\n", text[data.end() :])
    if re.search(r"\n[ \t]*\{", rows) or any(kind.lower() == "relational" for _, kind in attributes):
        raise UserError(f"{file} is a sparse or relational ARFF file. Save it as plain ARFF or as CSV.")
    quote = '"' if rows.count('"') > rows.count("'") else "'"
    rows = re.sub(rf",[ \t]+(?={quote})", ",", rows)  # Arrow sees a quote only at the very start of a field
    separator = "," if "," in rows else "\t"
    layout = Layout([re.sub(r"\\(.)", r"\1", name) for name, _ in attributes], 0, separator, quote, "\\")
    sheet = split_rows("\n" * text.count("\n", 0, data.end()) + rows, layout, file)  # lines keep their numbers
    nominal = (name for name, (_, kind) in zip(sheet.columns, attributes, strict=True) if kind == "{")
    return replace(sheet, separator=",", categorical=tuple(nominal))
