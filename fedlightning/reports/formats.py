"""A table, and its forms as text, Markdown, CSV and LaTeX. Names come from users' files, and stay text in each."""

import csv
import io
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fedlightning import display
from fedlightning.reports.results import Difference, Results, Spread

Cell = str | int | float | Spread | Difference | None
_CSV_PARTS = {Spread: ("", " deviation"), Difference: ("", " low", " high")}
_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$"},
    **{"η": r"$\eta$", "μ": r"$\mu$", "α": r"$\alpha$", "−": "$-$", "ε": r"$\varepsilon$", "δ": r"$\delta$"},
}
_TO_LATEX = str.maketrans(_LATEX)
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


@dataclass(frozen=True)
class Table:
    """`name` is its files' name. A column has four decimals unless `decimals` gives it another number."""

    name: str
    title: str
    note: str
    rows: list[dict[str, Cell]]
    decimals: dict[str, int] = field(default_factory=dict)

    @property
    def quoted(self) -> bool:
        return "_quoted_" in self.name

    @cached_property
    def columns(self) -> list[str]:
        """Those that have a value in some row."""
        columns = dict.fromkeys(column for row in self.rows for column in row)
        return [column for column in columns if any(row.get(column) is not None for row in self.rows)]

    def cells(self) -> list[list[str]]:
        """The header and the rows, in words."""
        return self._cells

    @cached_property
    def _cells(self) -> list[list[str]]:
        columns = self.columns
        body = [[_words(row.get(column), self.decimals.get(column, 4)) for column in columns] for row in self.rows]
        return [list(map(display.printable, columns)), *body]


def make_table(
    results: Results, name: str, title: str, note: str, rows: Iterable[Any], decimals: dict[str, int] | None = None
) -> Table:
    return Table(name, f"{title}, simulated data" if results.simulated else title, note, list(rows), decimals or {})


def percent(share: float) -> str:
    """With as many decimals as keep it from rounding to all or none."""
    distance = min(abs(share), abs(1 - share))
    return f"{share:.{max(1, -2 - math.floor(math.log10(distance))) if distance else 0}%}"


def as_text(table: Table) -> str:
    return f"{display.printable(table.title)}:\n{display.table(table.cells())}"


def as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return _MARKUP.sub(r"\\\g<0>", text)

    header, *body = ([*map(escaped, line)] for line in table.cells())
    lines = [f"| {' | '.join(line)} |" for line in [header, ["---", *["--:"] * (len(header) - 1)], *body]]
    title, note = (escaped(display.printable(text)) for text in (table.title, table.note))
    return "\n".join([f"**{title}**", "", *lines, "", note, ""])


def as_latex(table: Table) -> str:
    """A table for the booktabs package."""

    def escaped(text: str) -> str:
        return text.translate(_TO_LATEX)

    header, *body = (" & ".join(map(escaped, line)) + r" \\" for line in table.cells())
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escaped(display.printable(f'{table.title}. {table.note}'))}}}",
    ]
    lines += [rf"\begin{{tabular}}{{l{'r' * (len(table.columns) - 1)}}}", r"\toprule", header, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def as_csv(table: Table, simulated: bool) -> str:
    """Numbers in full, with a column for each part of a cell. A spreadsheet takes no name for a formula."""
    parts = {
        column: max((_CSV_PARTS.get(type(row.get(column)), ("",)) for row in table.rows), key=len)
        for column in table.columns
    }
    lines: list[list[object]] = [[column + part for column in parts for part in parts[column]]]
    for row in table.rows:
        cells = {column: cell if isinstance(cell := row.get(column), tuple) else (cell,) for column in parts}
        lines.append([value for c in parts for value in (*cells[c], None, None)[: len(parts[c])]])
    if simulated:
        lines = [[*line, "simulated" if index else "data"] for index, line in enumerate(lines)]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_inert(value) for value in line] for line in lines)
    return text.getvalue()


def _inert(value: object) -> object:
    return re.sub(r"^(?=\s*[=+\-@])", "'", display.printable(value)) if isinstance(value, str) else value


def _words(cell: Cell, decimals: int) -> str:
    if isinstance(cell, Spread):
        deviation = "" if cell.deviation is None else f" ± {cell.deviation:,.{decimals}f}"
        return f"{cell.mean:,.{decimals}f}{deviation}" + (
            f" ({cell.seeds} of {cell.runs})" if cell.seeds < cell.runs else ""
        )
    if isinstance(cell, Difference):
        interval = "" if cell.low is None else f" ({cell.low:+.{decimals}f} to {cell.high:+.{decimals}f})"
        return f"{cell.mean:+.{decimals}f}{interval}"
    if isinstance(cell, float):
        return f"{cell:,.{decimals}f}"
    return "-" if cell is None else f"{cell:,}" if isinstance(cell, int) else display.printable(cell)
