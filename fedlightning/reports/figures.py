"""A report's plots."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np

from fedlightning.display import SCORES, shown_loss
from fedlightning.reports.charts import GREY, Chart, Series, dot_chart, line_chart, svg_file
from fedlightning.reports.results import Measure, Metrics, Results, Row, at, megabytes

_CLIENTS_IN_COLOUR = 10
_OVER_SEEDS = "the mean over the seeds, in a band of one standard deviation. A ring marks each run's chosen round."


class Plot(NamedTuple):
    name: str
    caption: str
    charts: list[Chart]
    group: str = ""  # of the rows that it shows

    def file(self, results: Results) -> bytes:
        partly = "trained and validated on partly simulated data, tested on real data"
        data = "simulated data" if results.simulated else partly if results.partly_simulated else ""
        return svg_file(self.charts, ", ".join(filter(None, (self.group, data))))


def score_plots(results: Results) -> Iterator[Plot]:
    for number, (factor, rows) in enumerate(results.factors.items(), 1):
        if len(rows) > 1 and any(row.runs for row in rows):
            yield Plot(f"scores_{number}", "Global test set: each seed, and their mean.", _scores(rows), factor)
        if len({_budget(row) for row in rows} - {None}) > 1:
            caption = "Accuracy against ε: each seed, and their mean. A dashed line is the same without privacy."
            yield Plot(f"privacy_{number}", caption, [_against_epsilon(rows)], factor)
        if len(rows) > 1 and any("upload" in metrics for row in rows for metrics in row.all_runs):
            caption = "Accuracy against all that the clients sent up: each seed, and their mean."
            yield Plot(f"uploads_{number}", caption, [_against_uploads(rows)], factor)


def training_plots(results: Results) -> Iterator[Plot]:
    if results.kind == "run":
        yield from _training_of_run(results.rows[0].all_runs[0], results.weights)
        return
    for number, (name, rows) in enumerate(results.groups.items(), 1):
        validation = {f"Validation {SCORES[key]}": at("validation", key) for key in ("accuracy", "f1")}
        lines = {title: _by_round(rows, measure, 1) for title, measure in validation.items()}
        if charts := [line_chart(title, "round", series) for title, series in lines.items() if series]:
            yield Plot(f"convergence_{number}", f"By round: {_OVER_SEEDS}", charts, name)
        if losses := _by_round(rows, _training_loss, math.inf):
            chart = line_chart("Training loss", "round", losses, log_y=_spans_decades(losses))
            yield Plot(f"loss_{number}", "The clients' mean, by samples.", [chart], name)


def curve_plots(results: Results) -> Iterator[Plot]:
    for number, (name, rows) in enumerate(results.groups.items(), 1):
        if roc := _curves(rows, "roc"):
            charts = [
                line_chart("Recall against false positives (ROC)", "false-positive rate", roc, log_x=True),
                line_chart("Precision against recall", "recall", _curves(rows, "precision_recall")),
            ]
            caption = "Global test set: the curves of the attack class, or the mean of each class's against the rest."
            yield Plot(f"curves_{number}", caption, charts, name)


def _training_of_run(metrics: Metrics, weights: list[Metrics]) -> Iterator[Plot]:
    history, best = metrics["history"], metrics["best_round"]

    def lines(measures: dict[str, Measure]) -> list[Series]:
        points = {name: [(entry["round"], measure(entry)) for entry in history] for name, measure in measures.items()}
        found = [Series(name, index, line) for index, (name, line) in enumerate(points.items())]
        return [series for series in found if any(value is not None for _, value in series.points)]

    if scores := lines({SCORES[key]: at("validation", key) for key in list(SCORES)[:5]}):
        chart = line_chart("Validation scores", "round", scores, chosen_round=best)
        yield Plot("convergence_1", "On the clients' validation samples pooled.", [chart])
    if losses := lines({"training": _training_loss, "validation": at("validation", "loss")}):
        chart = line_chart("Loss", "round", losses, log_y=_spans_decades(losses), chosen_round=best)
        caption = "In training, the clients' mean by samples; in validation, the cross-entropy after the round."
        yield Plot("loss_1", caption, [chart])
    if weights:
        chart = line_chart("Aggregation weights", "round", _shares(weights), from_zero=True, chosen_round=best)
        yield Plot("weights_1", "Each client's share in the mean, in the rounds in which it trained.", [chart])


def _training_loss(entry: Metrics) -> float | None:
    return shown_loss(entry["losses"])


def _shares(weights: list[Metrics]) -> list[Series]:
    names = sorted({name for line in weights for name in line.get("shares", ())})
    if not names:
        band = [(line["round"], line["least"], line["most"]) for line in weights]
        return [
            Series("the median, between the least and the most", 0, [(w["round"], w["median"]) for w in weights], band)
        ]
    points = {name: [(line["round"], at("shares", name)(line)) for line in weights] for name in names}
    if len(names) <= _CLIENTS_IN_COLOUR:
        return [Series(name, index, points[name]) for index, name in enumerate(names)]
    least, *others, most = sorted(names, key=lambda name: fmean(y for _, y in points[name] if y is not None))
    named = [Series(f"most: {most}", 0, points[most]), Series(f"least: {least}", 1, points[least])]
    return named + [Series("" if n else f"{len(others)} others", GREY, points[name]) for n, name in enumerate(others)]


def _scores(rows: list[Row]) -> list[Chart]:
    values = {
        key: [(row.label, list(row.by_seed(at("test", key)).values())) for row in rows]
        for key in ("accuracy", "recall", "f1", "false_positive_rate")
    }
    shown = [key for key, by_row in values.items() if any(seeds for _, seeds in by_row)] or ["accuracy"]
    return [dot_chart(f"Test {SCORES[key]}", values[key]) for key in shown]


def _against_epsilon(rows: list[Row]) -> Chart:
    budgets, series = sorted({budget for row in rows if (budget := _budget(row))}), []
    for index, method in enumerate(dict.fromkeys(row.method for row in rows)):
        found = [(_budget(row), row.by_seed(at("test", "accuracy")).values()) for row in rows if row.method == method]
        if means := sorted((budget, fmean(seeds)) for budget, seeds in found if budget and seeds):
            each = [(budget, score) for budget, seeds in found if budget for score in seeds]
            series.append(Series(method, index, means, faint=each))
        for level in (fmean(seeds) for budget, seeds in found if seeds and not budget):
            series.append(Series(f"{method}, without privacy", index, [(b, level) for b in budgets], dashed=True))
    return line_chart("Test accuracy", "ε", series, log_x=True, x_ticks=budgets)


def _against_uploads(rows: list[Row]) -> Chart:
    series = []
    for index, row in enumerate(rows):
        sizes, scores = row.by_seed(megabytes("up")), row.by_seed(at("test", "accuracy"))
        if points := [(sizes[seed], scores[seed]) for seed in sizes if seed in scores]:
            size, score = map(fmean, zip(*points, strict=True))
            series.append(Series(row.label, index, [(size, score)], faint=points, rings=[size]))
    return line_chart("Test accuracy", "MB up", series, log_x=True)


def _budget(row: Row) -> float | None:
    return next((metrics["privacy"]["budget"] for metrics in row.all_runs if "privacy" in metrics), None)


def _by_round(rows: list[Row], measure: Measure, most: float) -> list[Series]:
    """Each row's mean over its runs, in the rounds that all of them have. A band stays between 0 and `most`."""
    series = []
    for index, row in enumerate(rows):
        runs = [list(map(measure, metrics["history"])) for metrics in row.all_runs]
        rounds = min(map(len, runs), default=0)
        values = np.array([run[:rounds] for run in runs], float)
        if np.isfinite(values).any():
            with np.errstate(all="ignore"):  # a run may have diverged
                mean, deviation = values.mean(0), values.std(0, ddof=min(len(runs) - 1, 1))
                lows = np.maximum(mean - deviation, values.min(0) if most > 1 else 0)  # a loss may get a log scale
                highs = np.minimum(mean + deviation, most)
            numbers, chosen = range(1, rounds + 1), [metrics["best_round"] for metrics in row.all_runs]
            band = list(zip(numbers, lows.tolist(), highs.tolist(), strict=True)) if len(runs) > 1 else []
            series.append(Series(row.label, index, list(zip(numbers, mean.tolist(), strict=True)), band, rings=chosen))
    return series


def _spans_decades(series: list[Series]) -> bool:
    values = [y for each in series for _, y in each.points if y is not None and math.isfinite(y)]
    return 0 < 30 * min(values, default=0) < max(values, default=0)


def _curves(rows: list[Row], key: str) -> list[Series]:
    found = [[metrics["curves"][key] for metrics in row.all_runs if metrics["curves"]] for row in rows]
    return [
        Series(row.label if len(rows) > 1 else "", index, np.mean(curves, 0).T.tolist())
        for index, (row, curves) in enumerate(zip(rows, found, strict=True))
        if curves
    ]
