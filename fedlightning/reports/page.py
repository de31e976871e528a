"""`report`: one page that needs no other file, with its tables and plots as files beside it."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import jinja2

from fedlightning.display import SCORES, number, printable
from fedlightning.errors import require
from fedlightning.reports import figures, formats, lead, tables
from fedlightning.reports.audit import audit_tables, audit_warnings
from fedlightning.reports.comparison import read_comparison
from fedlightning.reports.details import class_tables, client_table
from fedlightning.reports.figures import Plot
from fedlightning.reports.formats import Table
from fedlightning.reports.paths import without_paths
from fedlightning.reports.results import Results, read_results
from fedlightning.reports.verdicts import verdicts
from fedlightning.runs.folder import require_no_links, write_whole

log = logging.getLogger(__name__)

# Every name that a report gives a file. Others in its folders are the user's.
_OUR_FILES = re.compile(
    r"tables/((search|changes|global|alone|thresholds|privacy|joining|differences|weakest|clients|by_client|personal|recall"
    r"|rounds|copies|shortcuts)(_quoted_\d+)?|(classes|labels|confusion|client_scores)_\d+)\.(md|csv|tex)"
    r"|figures/(scores|privacy|uploads|convergence|loss|weights|curves)_\d+\.svg"
)


class Section(NamedTuple):
    """Its plots come first, and then its tables. `folded` ones open on a click, by title."""

    title: str
    tables: Sequence[Table] = ()
    plots: Sequence[Plot] = ()
    folded: Sequence[tuple[str, Sequence[Table]]] = ()

    @property
    def plots_by_group(self) -> dict[str, list[Plot]]:
        return {plot.group: [other for other in self.plots if other.group == plot.group] for plot in self.plots}

    @property
    def all_tables(self) -> list[Table]:
        return [*self.tables, *(table for _, inner in self.folded for table in inner)]


def report(
    folder: str | PathLike[str] | Sequence[str | PathLike[str]],
    target: float | None = None,
    *,
    out: str | Path | None = None,
) -> Path:
    """Write `report.html`, `tables/` and `figures/` for a run, a study, or runs to compare. Gives the page's path.

    Args:
        folder: What `fit`, `serve`, `join` or `sweep` wrote, or a list of run folders. A study need not have finished.
        target: The validation accuracy to which rounds are counted, in place of the study's, or 0.9.
        out: Where to write, in place of the folder itself: a new or empty folder, or an earlier report's.
            Several runs need it.
    """
    require(not isinstance(target, str | PathLike), "To compare runs, give them as a list: report([a, b], out=folder).")
    require(target is None or 0 < target <= 1, f"target is {target}; it must be an accuracy above 0, up to 1.")
    folders = [Path(folder)] if isinstance(folder, str | PathLike) else list(map(Path, folder))
    require(bool(folders), "Name a run folder or a study folder.")
    require(len(folders) == 1 or out is not None, "A comparison of several runs needs a folder of its own. Give --out.")
    results = read_results(folders[0]) if len(folders) == 1 else read_comparison(folders)
    destination = folders[0] if out is None else Path(out)
    if len(folders) > 1 or destination.resolve() != folders[0].resolve():
        _make_report_folder(destination)
    require_no_links(destination)
    results = without_paths(replace(results, target=target or results.target))
    untold = [] if results.kind == "run" else lead.time_warnings(results)  # `fit` has told a single run's
    for warning in [*results.mismatches, *untold, *lead.identical_warnings(results)]:
        log.warning("%s", warning)

    sections = _run_sections(results) if results.kind == "run" else _study_sections(results)
    sections = [section for section in sections if section.all_tables or section.plots]
    files = dict(_files(results, sections)) | {"report.html": _page(results, sections).encode()}
    for earlier in [*destination.glob("tables/*"), *destination.glob("figures/*")]:
        name = earlier.relative_to(destination).as_posix()
        if name not in files and _OUR_FILES.fullmatch(name):  # it would show what is no longer so
            earlier.unlink()
    for name, content in files.items():
        write_whole(destination / name, content, durable=False)
    return destination / "report.html"


def _make_report_folder(out: Path) -> None:
    if out.exists():
        names = {path.name for path in out.iterdir() if not path.name.startswith(".")} if out.is_dir() else {out.name}
        require(
            out.is_dir() and (not names or {"report.html"} <= names <= {"report.html", "tables", "figures"}),
            f"{out} already exists, and holds more than a report. Give an --out that is new or empty.",
        )
    out.mkdir(parents=True, exist_ok=True)


def _run_sections(results: Results) -> list[Section]:
    (row,), scores = results.rows, {table.name: table for table in tables.score_tables(results)}

    def taken(*names: str) -> list[Table]:
        return [scores.pop(name) for name in names if name in scores]

    clients = [*taken("alone"), client_table(results, row, 1), *taken("personal")]
    return [
        Section("Training", plots=list(figures.training_plots(results))),
        Section("Classes", class_tables(results, row, 1)),
        Section("Clients", [table for table in clients if table.rows]),
        Section("Thresholds", taken("thresholds"), list(figures.curve_plots(results))),
        Section("Audit", audit_tables(results)),
        Section("Summary tables", folded=[(table.title, [table]) for table in scores.values()]),
    ]


def _study_sections(results: Results) -> list[Section]:
    details = [
        (row.label, [table for table in (*class_tables(results, row, n), client_table(results, row, n)) if table.rows])
        for n, row in enumerate((row for row in results.rows if row.runs), 1)
    ]
    plots = [*figures.score_plots(results), *figures.training_plots(results), *figures.curve_plots(results)]
    return [
        Section("Scores", tables.score_tables(results)),
        Section("Plots", plots=plots),
        Section("Classes and clients", folded=[(label, inner) for label, inner in details if inner]),
        Section("Audit", audit_tables(results)),
    ]


def _files(results: Results, sections: list[Section]) -> Iterator[tuple[str, bytes]]:
    for section in sections:
        for plot in section.plots:
            yield f"figures/{plot.name}.svg", plot.file(results)
        for table in section.all_tables:
            yield f"tables/{table.name}.md", formats.as_markdown(table).encode()
            yield f"tables/{table.name}.tex", formats.as_latex(table).encode()
            yield f"tables/{table.name}.csv", formats.as_csv(table, results.simulated and not table.quoted).encode()


def _page(results: Results, sections: list[Section]) -> str:
    if results.kind == "run":
        test, (answer, *remarks) = (
            results.rows[0].all_runs[0]["test"],
            lead.result_sentences(results.rows[0], results.config),
        )
        means = {key: "macro " for key in ("precision", "recall", "f1", "auc") if "weighted" in test}
        tiles = {
            means.get(key, "") + name: number(test[key]) for key, name in SCORES.items() if test.get(key) is not None
        }
        answers = [("", answer)]
    else:
        answers, remarks, tiles = verdicts(results), [], {}
    return _template().render(
        results=results,
        heading=lead.heading(results),
        answers=answers,
        remarks=remarks,
        tiles=tiles,
        facts=lead.facts(results),
        grave=[*audit_warnings(results), *lead.identical_warnings(results)],
        notices=[*lead.time_warnings(results), *lead.privacy_warnings(results)],
        sections=sections,
    )


def _shades(table: Table) -> list[list[str]]:
    """A confusion matrix's cells, by their share of the true class: blue where right, red where wrong."""

    def shade(count: int, samples: int, right: bool) -> str:
        opacity = 0.08 + 0.62 * math.sqrt(count / samples) if count else 0  # the root lets a few errors show
        return (
            f"background: rgb({'52 132 214' if right else '226 74 60'} / {opacity:.2f})" if count else "color: #767d86"
        )

    lines = [[count for count in row.values() if isinstance(count, int)] for row in table.rows]
    return [[shade(n, sum(line), down == across) for across, n in enumerate(line)] for down, line in enumerate(lines)]


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"printable": printable, "shades": _shades}
    return environment.get_template("page.html")
