"""Zeek's text logs, whose `#fields` line names the columns."""

import re
from dataclasses import replace

from fedlightning.errors import UserError
from fedlightning.tables.delimited import Layout, split_rows
from fedlightning.tables.sheet import Sheet

_START = re.compile(r"\s*#(?:separator |fields\t)")
_DIRECTIVE = re.compile(r"\n#(separator|set_separator|empty_field|unset_field|path|open|close|fields|types)\b(.*)")
_IOT23_SEPARATOR = "   "  # IoT-23 appends its two label columns with three blanks


def is_zeek(text: str) -> bool:
    return bool(_START.match(text))


def read_zeek(text: str, file: str) -> Sheet:
    """Logs of one kind may follow each other in a file. Fields of the types `string` and `enum` are categories."""
    text = "\n" + text
    directives = _DIRECTIVE.findall(text)
    values = {name: value[1:].rstrip() for name, value in directives}
    if len({value for name, value in directives if name == "fields"}) != 1:
        raise UserError(f"{file} needs one #fields line, or several that are equal. Give one kind of Zeek log.")
    separator = re.sub(r"\\x(\w\w)", lambda code: chr(int(code[1], 16)), values.get("separator", "\t"))
    if len(separator) != 1:
        raise UserError(f"{file} divides its fields by {separator!r}. Have Zeek write it with tabs.")
    rows = _DIRECTIVE.sub("\n", text)[1:]  # lines keep their numbers
    fields, types = values["fields"], values.get("types", "")
    if _IOT23_SEPARATOR in fields:
        rows, fields, types = (part.replace(_IOT23_SEPARATOR, separator) for part in (rows, fields, types))
    if (unset := values.get("unset_field", "-")) not in ("-", ""):
        edge = f"[^\n{re.escape(separator)}]"
        rows = re.sub(f"(?<!{edge}){re.escape(unset)}(?!{edge})", "-", rows)
    sheet = split_rows(rows, Layout(fields.split(separator), separator=separator, quote=None), file)
    typed = zip(sheet.columns, types.split(separator), strict=False)
    return replace(sheet, decimal=".", categorical=tuple(name for name, kind in typed if kind in ("string", "enum")))
