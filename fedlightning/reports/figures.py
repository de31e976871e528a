"""A report's plots, as SVG."""

import io
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullLocator

from fedlightning.display import SCORES, printable, shortened
from fedlightning.reports.results import Results, Row, at, megabytes

_STYLE: Any = {
    "text.parse_math": False,  # names come from users' files
    "svg.fonttype": "none",
    "svg.hashsalt": "fedlightning",
    "font.size": 9,
    "axes.grid": True,
    "grid.alpha": 0.3,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}
_LABEL_LENGTH = 56
_LEGEND_COLUMNS = 3


class Plot(NamedTuple):
    name: str
    caption: str
    svg: bytes


def plots(results: Results) -> list[Plot]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        return [Plot(name, caption, _svg(figure, results)) for name, caption, figure in _figures(results)]


def _figures(results: Results) -> Iterator[tuple[str, str, Figure]]:
    for number, (factor, rows) in enumerate(results.factors.items(), 1):
        if len(rows) > 1:
            yield f"scores_{number}", _caption(factor, "Global test set: each seed, and their mean."), _scores(rows)
        if len({_budget(row) for row in rows} - {None}) > 1:
            caption = "Accuracy against ε: each seed, and their mean. A dashed line is the same without privacy."
            yield f"privacy_{number}", _caption(factor, caption), _against_epsilon(rows)
        if len(rows) > 1 and any("upload" in metrics for row in rows for metrics in row.all_runs):
            caption = "Accuracy against all that the clients sent up: each seed, and their mean."
            yield f"uploads_{number}", _caption(factor, caption), _against_uploads(rows)
    for number, (name, rows) in enumerate(results.groups.items(), 1):
        if any(metrics["history"] for row in rows for metrics in row.all_runs):
            caption = "Validation by round: the mean over the seeds, in a band of one standard deviation."
            yield f"convergence_{number}", _caption(name, caption), _convergence(rows)
        if any(metrics["curves"] for row in rows for metrics in row.all_runs):
            caption = "Global test set: mean curves, of the attack class or of each class against the rest."
            yield f"curves_{number}", _caption(name, caption), _curves(rows)


def _scores(rows: list[Row]) -> Figure:
    keys = ("accuracy", "recall", "f1", "false_positive_rate")
    shown = [key for key in keys if any(row.by_seed(at("test", key)) for row in rows)] or ["accuracy"]
    figure = Figure((11, 1 + 0.26 * len(rows)))
    panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for axes, key in zip(panels, shown, strict=True):
        values = {place: [*found.values()] for place, row in enumerate(rows) if (found := row.by_seed(at("test", key)))}
        places = [place for place, seeds in values.items() for _ in seeds]
        axes.plot([value for seeds in values.values() for value in seeds], places, "o", ms=4, alpha=0.4)
        axes.plot([np.mean(seeds) for seeds in values.values()], list(values), "k|", ms=11, mew=2)
        axes.set(xlabel=SCORES[key], ylim=(len(rows) - 0.5, -0.5))
        axes.xaxis.set_major_locator(MaxNLocator(4))
    panels[0].set_yticks(range(len(rows)), [_label(row) for row in rows])
    return figure


def _against_epsilon(rows: list[Row]) -> Figure:
    figure = Figure((7, 4))
    axes, accuracy = figure.subplots(), at("test", "accuracy")
    for index, method in enumerate(dict.fromkeys(row.method for row in rows)):
        color, means = f"C{index % 10}", dict[float, float]()
        for row in rows:
            if row.method != method or not (seeds := list(row.by_seed(accuracy).values())):
                continue
            if budget := _budget(row):
                means[budget] = float(np.mean(seeds))
                axes.plot([budget] * len(seeds), seeds, "o", color=color, ms=4, alpha=0.3)
            else:
                axes.axhline(float(np.mean(seeds)), color=color, linestyle="--", linewidth=1)
        if means:
            label = shortened(printable(method), _LABEL_LENGTH)
            axes.plot(*zip(*sorted(means.items()), strict=True), marker="_", color=color, label=label)
    budgets = sorted({budget for row in rows if (budget := _budget(row))})
    axes.set(xscale="log", xlabel="ε", ylabel="test accuracy")
    axes.set_xticks(budgets, [f"{budget:g}" for budget in budgets])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.legend(frameon=False)
    return figure


def _against_uploads(rows: list[Row]) -> Figure:
    figure = Figure((7, 4 + 0.1 * len(rows)))
    axes = figure.subplots()
    for index, row in enumerate(rows):
        sizes, scores = row.by_seed(megabytes("up")), row.by_seed(at("test", "accuracy"))
        if points := [(sizes[seed], scores[seed]) for seed in sizes if seed in scores]:
            color = f"C{index % 10}"
            axes.plot(*np.transpose(points), "o", color=color, ms=4, alpha=0.3)
            axes.plot(*np.mean(points, 0), "D", color=color, label=_label(row))
    axes.set(xscale="log", xlabel="MB up", ylabel="test accuracy")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_locator(NullLocator())
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _budget(row: Row) -> float | None:
    return next((metrics["privacy"]["budget"] for metrics in row.all_runs if "privacy" in metrics), None)


def _convergence(rows: list[Row]) -> Figure:
    figure, panels = _pair(rows)
    for axes, key in zip(panels, ("accuracy", "f1"), strict=True):
        for index, row in enumerate(rows):
            runs = [[entry["validation"].get(key, np.nan) for entry in m["history"]] for m in row.all_runs]
            if rounds := min(map(len, runs), default=0):
                values, numbers = np.array([run[:rounds] for run in runs]), np.arange(1, rounds + 1)
                mean, deviation = values.mean(0), values.std(0, ddof=min(len(runs) - 1, 1))
                (line,) = axes.plot(numbers, mean, marker=".", markersize=3, **_line(index, row))
                low, high = (mean - deviation).clip(0), (mean + deviation).clip(max=1)
                axes.fill_between(numbers, low, high, color=line.get_color(), alpha=0.08, linewidth=0)
        axes.set(xlabel="round", ylabel=f"validation {SCORES[key]}")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _with_legend(figure, panels[0])


def _curves(rows: list[Row]) -> Figure:
    figure, (roc, precision_recall) = _pair(rows)
    for axes, key in ((roc, "roc"), (precision_recall, "precision_recall")):
        for index, row in enumerate(rows):
            if found := [metrics["curves"][key] for metrics in row.all_runs if metrics["curves"]]:
                axes.plot(*np.mean(found, 0), **_line(index, row))
    roc.set(xscale="log", xlabel="false-positive rate", ylabel="recall")
    roc.set_xticks([0.001, 0.01, 0.1, 1], ["0.001", "0.01", "0.1", "1"])
    precision_recall.set(xlabel="recall", ylabel="precision")
    return _with_legend(figure, roc)


def _pair(rows: list[Row]) -> tuple[Figure, Any]:
    figure = Figure((11, 3.8 + 0.2 * len(rows) / _LEGEND_COLUMNS))
    return figure, figure.subplots(1, 2)


def _line(index: int, row: Row) -> dict[str, Any]:
    style = ("-", "--", ":", "-.")[index // 10 % 4]
    return {"color": f"C{index % 10}", "linestyle": style, "linewidth": 1.3 if index else 2.2, "label": _label(row)}


def _with_legend(figure: Figure, axes: Axes) -> Figure:
    if len(axes.lines) > 1:
        labels = [str(line.get_label()) for line in axes.lines]
        figure.legend(axes.lines, labels, loc="outside lower center", ncols=_LEGEND_COLUMNS, frameon=False)
    return figure


def _label(row: Row) -> str:
    return shortened(printable(row.label), _LABEL_LENGTH)


def _caption(group: str, text: str) -> str:
    return f"{group}. {text}" if group else text


def _svg(figure: Figure, results: Results) -> bytes:
    if results.simulated:
        figure.suptitle("simulated data")
    elif results.partly_simulated:
        figure.suptitle("trained and validated on partly simulated data, tested on real data")
    content = io.BytesIO()
    figure.savefig(content, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return content.getvalue()
