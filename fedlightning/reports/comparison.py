"""Any runs, side by side. Those that differ in the seed alone are one row, as in a study."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedlightning.errors import require
from fedlightning.reports.paths import endings
from fedlightning.reports.results import Metrics, Results, Row, StudyFolder, read_results, tested_alike
from fedlightning.reports.settings import SPLIT_KEYS, Settings, changes, class_name, in_words, model_name

_SPLIT = (*SPLIT_KEYS, "control.unseen")


class _Run(NamedTuple):
    folder: str  # as much of its path's end as tells it from the others
    settings: Settings
    metrics: Metrics


def read_comparison(folders: Sequence[Path]) -> Results:
    for folder in folders:
        require(
            not StudyFolder(folder).manifest.is_file(),
            f"{folder} is a study. Give it alone, or name runs in it, such as {Path(folder, 'runs/*/seed_*')}.",
        )
    paths = [str(folder.resolve()) for folder in folders]
    for folder, path in zip(folders, paths, strict=True):
        require(paths.count(path) == 1, f"{folder} is given twice. Name each run once.")
    each, names = list(map(read_results, folders)), endings(paths)
    runs = [_Run(names[path], one.config, one.rows[0].all_runs[0]) for path, one in zip(paths, each, strict=True)]

    cohorts = _grouped(runs, lambda run, other: not _mismatch(run, other))
    rows = []
    for number, cohort in enumerate(cohorts, 1):
        for seeds in _grouped(cohort, _another_seed):
            label, by_seed = _label(seeds, runs), {run.settings["seed"]: [run.metrics] for run in seeds}
            base = runs[0] if seeds[0] is cohort[0] else cohort[0]
            row = Row(label, label, by_seed, f"Group {number}" if len(cohorts) > 1 else "")
            described = in_words(changes(base.settings, seeds[0].settings))
            rows.append(replace(row, folders=tuple(run.folder for run in seeds), changes=described))
    mismatches = [
        next(
            f"{run.folder} is not comparable with {other.folder}: {reason}."
            for run in cohort
            for other in runs[: runs.index(run)]
            if (reason := _mismatch(other, run))
        )
        for cohort in cohorts[1:]
    ]
    simulated, title = all(one.simulated for one in each), f"{len(runs)} runs compared"
    return Results(
        title, simulated, each[0].settings, rows, kind="comparison", config=each[0].config, mismatches=mismatches
    )


def _grouped(runs: list[_Run], together: Callable[[_Run, _Run], bool]) -> list[list[_Run]]:
    """Each run joins the first group with all of whose runs it goes together."""
    groups: list[list[_Run]] = []
    for run in runs:
        if group := next((group for group in groups if all(together(other, run) for other in group)), None):
            group.append(run)
        else:
            groups.append([run])
    return groups


def _another_seed(first: _Run, second: _Run) -> bool:
    same_kind = all(first.metrics.get(key) == second.metrics.get(key) for key in ("name", "site", "sites"))
    differing = changes(first.settings, second.settings).keys() - {"data.path", "data.test_path"}
    return same_kind and not differing and first.settings["seed"] != second.settings["seed"]


def _mismatch(first: _Run, second: _Run) -> str | None:
    """Why the second's scores do not compare with the first's."""
    classes, other_classes = (set(run.metrics["test"].get("classes", ())) for run in (first, second))
    changed = changes(first.settings, second.settings)
    one_seed = first.settings["seed"] == second.settings["seed"]
    of_data = {key: value for key, value in changed.items() if key.partition(".")[0] in ("data", "site")}
    how = f" ({in_words({'data': of_data['data']} if 'data' in of_data else of_data)})" if of_data else ""
    if classes and other_classes and classes != other_classes:
        return f"it has other {'data and ' if of_data else ''}classes{how}"

    digests = [run.metrics.get("dataset", {}).get("digest") for run in (first, second)]
    if None in digests:  # from a coordinator, or an earlier release
        if of_data or first.metrics["simulated"] != second.metrics["simulated"]:
            return f"it names other data{how}, and there is no digest to show that they are the same"
    # Windows are drawn from the captures by the seed. A table is read whole.
    elif digests[0] != digests[1] and (of_data or one_seed or class_name(first.settings, "data") == "Table"):
        return f"it has other data{how}"

    of_split = {key: value for key, value in changed.items() if key.startswith(_SPLIT)}
    if one_seed:
        other_split = not tested_alike([first.metrics, second.metrics]) or (None in digests and bool(of_split))
    else:
        other_split = bool(of_split)
    if other_split:
        return "it has another split, and so other test samples" + (f" ({in_words(of_split)})" if of_split else "")
    return None


def _label(seeds: list[_Run], runs: list[_Run]) -> str:
    """The folder, with the model and the strategy if the runs differ in them."""
    settings, remarks = seeds[0].settings, []
    if len({model_name(run.settings) for run in runs}) > 1:
        remarks.append(model_name(settings))
    strategies = {run.settings["strategy"] for run in runs if not run.settings.get("reference")}
    if len(strategies) > 1 and not settings.get("reference"):
        remarks.append(class_name(settings, "strategy"))
    if seeds[0].metrics["simulated"] and not all(run.metrics["simulated"] for run in runs):
        remarks.append("simulated data")
    if len(seeds) > 1:
        remarks.append(f"{len(seeds)} seeds")
    return f"{seeds[0].folder} ({', '.join(remarks)})" if remarks else seeds[0].folder
