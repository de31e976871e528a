"""A run's or a study's stored metrics, as rows of runs. A lone run is a study of one row and one seed."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal, NamedTuple

from fedlightning.config.files import flatten, read_yaml
from fedlightning.display import best_validation
from fedlightning.errors import require
from fedlightning.reports.alarms import Alarms
from fedlightning.reports.search import Search
from fedlightning.reports.settings import Settings, changes, class_name, in_words, model_name
from fedlightning.runs.folder import RunFolder
from fedlightning.runs.formats import STUDY_FORMAT, read_stored
from fedlightning.runs.weights import read_weights

Metrics = dict[str, Any]
Measure = Callable[[Metrics], Any]  # a number, or None where it is undefined
MEAN_OVER_ALL = "mean over all"
TABLES_QUOTED = ("global", "clients", "by_client", "rounds")


class Spread(NamedTuple):
    """A figure over the seeds in which it is defined, of `runs` seeds in all. One seed gives no deviation."""

    mean: float
    deviation: float | None
    seeds: int
    runs: int


class Difference(NamedTuple):
    """A mean of paired differences, and its 95% interval if there are two pairs or more."""

    mean: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Row:
    """A method at one setting. A seed has one run, or several whose figures are averaged, as for each client alone."""

    label: str
    method: str
    runs: dict[int, list[Metrics]]
    factor: str = ""
    value: str = ""
    base: bool = False  # the value is the base config's own
    arms: tuple[str, ...] = ()  # the folders of its runs; rows with the same settings share them
    folders: tuple[str, ...] = ()  # of the runs that were given for a comparison
    changes: str | None = None  # its settings that differ from the base's, in words; None before its first run

    @property
    def all_runs(self) -> list[Metrics]:
        return [metrics for parts in self.runs.values() for metrics in parts]

    @property
    def federated(self) -> bool:
        """Unlike a reference model, or a control that pools the clients or trains one alone."""
        return any(len({name for e in metrics["history"] for name in e["clients"]}) > 1 for metrics in self.all_runs)

    @cached_property
    def client_tests(self) -> dict[str, list[Metrics]]:
        """Each client's scores, for each seed in which it has test samples."""
        tests: dict[str, list[Metrics]] = {}
        for parts in self.runs.values():
            for name, scores in parts[0]["clients"].items():  # a seed's runs share them
                if scores.get("accuracy") is not None:
                    tests.setdefault(name, []).append(scores)
        return tests

    @cached_property
    def client_alarms(self) -> dict[str, Alarms]:
        return {name: Alarms.of(tests) for name, tests in self.client_tests.items()}

    def by_seed(self, measure: Measure) -> dict[int, float]:
        means = {seed: defined_mean(map(measure, parts)) for seed, parts in self.runs.items()}
        return {seed: mean for seed, mean in means.items() if mean is not None}

    def spread(self, measure: Measure) -> Spread | None:
        values = list(self.by_seed(measure).values())
        if not values:
            return None
        return Spread(fmean(values), stdev(values) if len(values) > 1 else None, len(values), len(self.runs))

    def spreads(self, measures: Mapping[str, Measure]) -> dict[str, Any]:
        return {name: self.spread(measure) for name, measure in measures.items()}


@dataclass(frozen=True)
class Quote:
    """A table that a paper printed, shown beside ours of the name `beside`. Its first column is the accuracy.

    `config` names the base config that reads the paper's data set, and `samples` that set's size, if it is known.
    """

    source: str
    data: str
    config: str
    beside: str
    columns: list[str]
    rows: dict[str, list[float | None]]
    samples: int | None = None

    def __post_init__(self) -> None:
        if self.beside not in TABLES_QUOTED:
            raise ValueError(f"beside must be one of {', '.join(TABLES_QUOTED)}")
        for label, values in self.rows.items():
            if not 0 < len(values) == len(self.columns) or not all(isinstance(v, int | float | None) for v in values):
                raise ValueError(f"{label!r} needs a number or null for each column")


@dataclass(frozen=True)
class Results:
    """What a report shows.

    Attributes:
        settings: The resolved config, as YAML.
        missing: Why a run has no metrics, by its name.
        quotes: Each table from a paper, and whether it was measured on the same data set.
        config: The settings of the run, of the study's base or of the first run compared, by dotted key.
        weights: The lines of a single run's `weights.jsonl`.
        mismatches: Why some of the runs compared do not compare with others.
    """

    title: str
    simulated: bool
    settings: str
    rows: list[Row]
    target: float = 0.9
    missing: dict[str, str] = field(default_factory=dict)
    quotes: list[tuple[Quote, bool]] = field(default_factory=list)
    search: Search | None = None
    kind: Literal["run", "study", "comparison"] = "study"
    config: Settings = field(default_factory=dict)
    weights: list[Metrics] = field(default_factory=list)
    mismatches: list[str] = field(default_factory=list)

    @property
    def partly_simulated(self) -> bool:
        return any(metrics.get("simulated_added") for row in self.rows for metrics in row.all_runs)

    @property
    def privacy(self) -> list[Metrics]:
        """For each unit of privacy, the `privacy` of the run that spent most."""
        found = [metrics["privacy"] for row in self.rows for metrics in row.all_runs if "privacy" in metrics]
        return list({each["unit"]: each for each in sorted(found, key=lambda each: each["epsilon"])}.values())

    @property
    def identical_rows(self) -> list[list[str]]:
        """The labels of rows that have different settings, and yet the same results on every seed."""
        labels: dict[str, dict[tuple[str, ...], str]] = defaultdict(dict)
        for row in self.rows:
            if row.arms and row.runs and len(self.rows) > 1:
                outcomes = {seed: list(map(_outcome, parts)) for seed, parts in row.runs.items()}
                labels[json.dumps(outcomes)].setdefault(row.arms, row.label)
        return [list(by_arms.values()) for by_arms in labels.values() if len(by_arms) > 1]

    @property
    def factors(self) -> dict[str, list[Row]]:
        return {factor: list(rows) for factor, rows in groupby(self.rows, lambda row: row.factor)}

    @property
    def groups(self) -> dict[str, list[Row]]:
        """Rows that compare with each other: the methods at one setting, or a lone method's values of one factor."""
        if self.kind == "comparison" or len({row.method for row in self.rows}) == 1:
            return self.factors
        return {name: list(rows) for name, rows in groupby(self.rows, lambda row: _setting(row.factor, row.value))}


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @property
    def manifest(self) -> Path:
        return self.path / "study.json"

    @property
    def base(self) -> Path:
        return self.path / "base.yaml"

    def run(self, arm: str, seed: int) -> RunFolder:
        return RunFolder(self.path / "runs" / arm / f"seed_{seed}")

    def name_of(self, run: RunFolder) -> str:
        """As the console, `study.json` and the report call the run."""
        return run.path.relative_to(self.path).as_posix()


def defined_mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None


def at(*keys: str) -> Measure:
    """The figure under these keys of a run's metrics."""

    def measure(metrics: Any) -> Any:
        for key in keys:
            metrics = None if metrics is None else metrics.get(key)
        return metrics

    return measure


def client_mean(key: str, clients: str = "clients") -> Measure:
    return lambda metrics: defined_mean(scores.get(key) for scores in metrics.get(clients, {}).values())


def validation_f1(metrics: Metrics) -> float | None:
    return best_validation(metrics).get("f1")


def tested_alike(runs: Sequence[Metrics]) -> bool:
    """Whether runs have the same test samples: by their digests or, if one has none, by the classes' sizes."""
    digests = {at("dataset", "test_digest")(metrics) for metrics in runs}
    sizes = {frozenset((n, c["support"]) for n, c in m["test"].get("classes", {}).items()) for m in runs}
    return len(sizes) == 1 and len(digests - {None}) <= 1


def megabytes(direction: str) -> Measure:
    """What all rounds sent `up` to the server, or `down` to the clients."""
    return lambda metrics: sum(entry.get("bytes", {}).get(direction, 0) for entry in metrics["history"]) / 1e6 or None


def paired_difference(row: Row, reference: Row, measure: Measure) -> Difference | None:
    """Over the seeds that both have, with Student's t interval."""
    ours, theirs = row.by_seed(measure), reference.by_seed(measure)
    gaps = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
    if len(gaps) < 2:
        return Difference(gaps[0], None, None) if gaps else None
    from scipy.special import stdtrit  # a single run's page needs none of scipy

    reach = float(stdtrit(len(gaps) - 1, 0.975)) * stdev(gaps) / math.sqrt(len(gaps))
    return Difference(fmean(gaps), fmean(gaps) - reach, fmean(gaps) + reach)


def count_pairs(row: Row, reference: Row) -> int:
    return len(row.runs.keys() & reference.runs.keys())


def read_results(path: Path) -> Results:
    if StudyFolder(path).manifest.is_file():
        return _read_study(StudyFolder(path))
    run = RunFolder(path)
    require(
        run.config.is_file(), f"{path} is neither a run folder nor a study folder. Give one that fit or sweep wrote."
    )
    require(run.metrics.is_file(), f"The run in {path} has not finished. Repeat its command with --resume.")
    metrics, config = run.read_metrics(), flatten(read_yaml(run.config))
    require("seed" in config, f"{run.config} is damaged, or was not written by fedlightning. Restore it from a copy.")
    if metrics.get("model", named := class_name(config, "model")) != named:  # a function made the model
        config["model"] = metrics["model"]
    label = model_name(config) if config.get("reference") else metrics["name"]
    rows, settings = [Row(label, label, {config["seed"]: [metrics]})], run.config.read_text("utf-8")
    results = Results(metrics["name"], metrics["simulated"], settings, rows, kind="run", config=config)
    return replace(results, weights=read_weights(run))


def _read_study(folder: StudyFolder) -> Results:
    study, rows = read_stored(folder.manifest, STUDY_FORMAT), []
    base, missing = flatten(read_yaml(folder.base)), dict[str, str]()
    one_method = len({row["method"] for row in study["rows"]}) == 1
    for row in study["rows"]:
        runs = {}
        for seed in study["seeds"]:
            parts = [(folder.run(part["folder"], seed), part["alone"]) for part in row["parts"]]
            absent = [folder.name_of(run) for run, _ in parts if not run.metrics.exists()]
            missing |= {name: study["failed"].get(name, "not finished") for name in absent}
            if not absent:
                runs[seed] = _joined([(run.read_metrics(), alone) for run, alone in parts])
        setting = _setting(row["factor"], row["value"])
        label = setting if one_method and setting else ", ".join(filter(None, (setting, row["method"])))
        arms = tuple(part["folder"] for part in row["parts"])
        described = _changes(folder, base, row["parts"][0], study["seeds"])
        rows.append(Row(label, row["method"], runs, row["factor"], row["value"], row["base"], arms, changes=described))
    search = Search.of(study, [row.runs for row in rows]) if "search" in study else None
    if search:  # the other trials' test scores go no further
        rows = [
            Row(label, method, {})
            if place is None
            else replace(rows[place], label=label, factor="", value="", base=False)
            for method, label, place in search.winners
        ]

    quotes = [Quote(**quote) for quote in study["quoted"]]
    shown = [quote for quote in quotes if quote.config == study["base"]] or quotes
    same = [
        q.config == study["base"] and not study["simulated"] and q.samples in (None, study["samples"]) for q in shown
    ]
    settings = folder.base.read_text("utf-8")
    results = Results(
        study["title"], study["simulated"], settings, rows, study["target"], missing, search=search, config=base
    )
    rows = [row for group in results.factors.values() for row in [*group, *_means_over_unseen(group)]]
    return replace(results, rows=rows, quotes=list(zip(shown, same, strict=True)))


def _changes(folder: StudyFolder, base: Settings, part: dict[str, Any], seeds: list[int]) -> str | None:
    """A row's settings are stored with its runs alone."""
    for config in (folder.run(part["folder"], seed).config for seed in seeds):
        if config.is_file():
            each_client = {"control.alone": "each client in turn"} if part["alone"] else {}
            return in_words(changes(base, flatten(read_yaml(config))) | each_client)
    return None


def _joined(parts: list[tuple[Metrics, str | None]]) -> list[Metrics]:
    """Runs in which each client trained alone: each client is scored by its run, and the row has no history."""
    clients = {alone: metrics["clients"][alone] for metrics, alone in parts if alone in metrics["clients"]}
    return [
        metrics | ({"clients": clients, "history": [], "alone": alone} if clients else {}) for metrics, alone in parts
    ]


def _outcome(metrics: Metrics) -> list[Any]:
    """A run's scores and losses, which any change of its weights would move."""
    return [metrics["test"], metrics["clients"], [entry["validation"] for entry in metrics["history"]]]


def _means_over_unseen(rows: list[Row]) -> list[Row]:
    """For a leave-one-out factor, a row for each method in which everything left out counts equally."""
    means, factor = [], rows[0].factor
    unshared: Metrics = {"clients": {}, "history": []}
    for method in dict.fromkeys(row.method for row in rows if factor.startswith("control.unseen")):
        folds = [row.runs for row in rows if row.method == method]
        seeds = [seed for seed in folds[0] if all(seed in fold for fold in folds)]
        runs = {s: [m | unshared for fold in folds for m in fold[s]] for s in seeds}
        means.append(Row(f"{MEAN_OVER_ALL}, {method}", method, runs, factor, MEAN_OVER_ALL))
    return means


def _setting(factor: str, value: str) -> str:
    return f"{factor.removeprefix('control.')} = {value}" if factor else ""
