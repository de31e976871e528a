"""`report`: one page that needs no other file, with its tables and plots as files beside it."""

import logging
from base64 import b64encode
from dataclasses import replace
from pathlib import Path

import jinja2

from fedlightning.display import printable
from fedlightning.errors import require
from fedlightning.reports import formats, tables
from fedlightning.reports.figures import plots
from fedlightning.reports.paths import without_paths
from fedlightning.reports.results import read_results
from fedlightning.runs.folder import require_no_links, write_whole

log = logging.getLogger(__name__)


def report(folder: str | Path, target: float | None = None) -> Path:
    """Write `report.html`, `tables/` and `figures/` into a run folder or a study folder. Gives the page's path.

    Args:
        folder: What `fit` or `sweep` wrote. A study need not have finished.
        target: The validation accuracy to which rounds are counted, in place of the study's, or 0.9.
    """
    require(target is None or 0 < target <= 1, f"target is {target}; it must be an accuracy above 0, up to 1.")
    folder, results = Path(folder), read_results(Path(folder))
    require_no_links(folder)
    results = without_paths(replace(results, target=target or results.target))
    identical = tables.identical_warnings(results)
    for warning in identical:
        log.warning("%s", warning)
    scores, audit = tables.score_tables(results), tables.audit_tables(results)
    confusions, figures = tables.confusion_tables(results), plots(results)

    files = {f"figures/{plot.name}.svg": plot.svg for plot in figures}
    for table in [*scores, *audit, *confusions]:
        files[f"tables/{table.name}.md"] = formats.as_markdown(table).encode()
        files[f"tables/{table.name}.tex"] = formats.as_latex(table).encode()
        measured = "_quoted_" not in table.name
        files[f"tables/{table.name}.csv"] = formats.as_csv(table, results.simulated and measured).encode()
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"base64": lambda content: b64encode(content).decode(), "printable": printable}
    page = environment.get_template("page.html").render(
        results=results,
        warnings=[
            *([results.search.sentence] if results.search else []),
            *tables.privacy_warnings(results),
            *identical,
            *tables.audit_warnings(results),
        ],
        scores=scores,
        figures=figures,
        audit=audit,
        confusions=confusions,
    )
    for earlier in folder.glob("tables/confusion_[0-9]*.*"):  # a study may have fewer rows now
        earlier.unlink()
    for name, content in (files | {"report.html": page.encode()}).items():
        write_whole(folder / name, content, durable=False)
    return folder / "report.html"
