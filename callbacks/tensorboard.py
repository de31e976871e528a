"""Curves by round, and pictures of the data, for TensorBoard.

TensorBoard sorts tags with capitals first, and has room for two charts on its first screen. So `Convergence/Five
scores` and `Convergence/Loss` lead. A chart draws a line for each folder of events, so each of the five has a folder,
and so has each of a few clients.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.custom_scalar import layout_pb2, metadata

from fedlightning.display import SCORES, shown_loss
from fedlightning.federation.plan import Plan
from fedlightning.federation.progress import Progress, RoundReport
from fedlightning.runs.folder import RunFolder
from fedlightning.runs.weights import CLIENTS_BY_NAME, read_weights

from .events import EventFile, folder_names
from .pictures import heat_map
from .scalars import Scalars, Tags

_FIVE_SCORES = ("accuracy", "precision", "recall", "f1", "auc")
_ROUNDS_DRAWN = 500
_CLIENTS_WITH_FOLDERS = 12
_FIGURE_TITLES = {"share": "Share of the mean", "A": "A: agreement", "L": "L: low loss", "Q": "Q: quality"}


class TensorBoard(Scalars):
    """The step is the round. `matrices`, by title, are drawn once.

    Without any, as in a study's many runs, nothing is drawn and scores and clients get no folders.
    """

    def __init__(self, tags: Tags, folder: Path, matrices: Mapping[str, pd.DataFrame]) -> None:
        super().__init__(tags)
        self.run, self.matrices = RunFolder(folder), matrices
        self.figures: list[str] = []  # the strategy's, which have their charts

    def on_fit_start(self, plan: Plan, progress: Progress) -> None:
        self.resumed_after, first_round = progress.round, progress.round + 1 if progress.round else 0
        self.events, self.crowd = EventFile(self.run.path, first_round), len(plan.samples) > CLIENTS_BY_NAME
        self.score_events = {
            key: EventFile(self.run.path / "scores" / SCORES[key], first_round) for key in _FIVE_SCORES if self.matrices
        }
        few = self.tags.clients if self.matrices and len(plan.samples) <= _CLIENTS_WITH_FOLDERS else ()
        self.client_events = {  # listed after the scores' folders, which are the first screen's legend
            client: EventFile(self.run.path / "single_clients" / name, first_round)
            for client, name in zip(few, folder_names(few), strict=True)
        }
        if progress.round == 0:
            for title, matrix in self.matrices.items():
                self._draw("data", title, matrix, 0)

    def write(self, values: dict[str, float], round_number: int) -> None:
        self.events.scalars(values, round_number)

    def on_round_end(self, progress: Progress, report: RoundReport) -> None:
        super().on_round_end(progress, report)
        scores = {key: value for key in _FIVE_SCORES if (value := report.validation.pooled.get(key)) is not None}
        losses = {"Loss": shown_loss(report.losses), "validation loss": report.validation.pooled.get("loss")}
        leading = {self.tags.leading(name): value for name, value in (scores | losses).items() if value is not None}
        self.write(leading, progress.round)
        for key in scores.keys() & self.score_events.keys():
            self.score_events[key].scalars({self.tags.leading("Five scores"): scores[key]}, progress.round)
        for client, events in self.client_events.items():
            events.scalars(self._of_client(client, report), progress.round)
        if self.tags.weights and report.figures:
            self._chart_weights(report.figures, progress.round)

    def on_fit_end(self, metrics: dict[str, Any]) -> None:
        scores, best = metrics["test"], metrics["best_round"]
        if best > self.resumed_after or not self._tested(best):
            super().on_fit_end(metrics)
            if scores["samples"] and self.matrices:
                classes = pd.Index(list(scores["classes"]))
                confusion = pd.DataFrame(scores["confusion"], classes.rename("true"), classes.rename("predicted"))
                self._draw("test", "confusion matrix", confusion, best)
        lines = read_weights(self.run) if self.matrices else []
        drawn = lines[:: 1 + len(lines) // _ROUNDS_DRAWN]
        if shares := {line["round"]: line["shares"] for line in drawn if "shares" in line}:
            by_round = pd.DataFrame(shares).sort_index().rename_axis(index="client", columns="round")
            self._draw("Weights", "shares by round", by_round, metrics["rounds"])

    def _of_client(self, client: str, report: RoundReport) -> dict[str, float]:
        """Under tags that all clients share, so that a chart has a line of its own colour for each."""
        validation = report.validation.clients.get(client, {})
        values = {self.tags.of("Each client", key): validation.get(key) for key in _FIVE_SCORES}
        if client in report.updates:
            values[self.tags.of("Each client", "loss")] = shown_loss(report.updates[client].losses)
            figures = report.figures if self.tags.weights else {}
            values |= {self.tags.of("Weights", name): by_client[client] for name, by_client in figures.items()}
        return {tag: value for tag, value in values.items() if value is not None}

    def _chart_weights(self, figures: dict[str, dict[str, float]], round_number: int) -> None:
        """Under Custom Scalars, a chart for each figure with a line for each client. A crowd also gets a histogram."""
        if list(figures) != self.figures:
            self.figures = list(figures)
            self.events.write(self._layout())
        for name, by_client in figures.items() if self.crowd else ():
            values = np.fromiter(by_client.values(), float)
            if len(values := values[np.abs(values) < np.finfo(np.float32).max]):
                self.events.histogram(self.tags.of("Weights", name), values, round_number)

    def _layout(self) -> Event:
        def chart(title: str, *starts: str) -> layout_pb2.Chart:
            lines = layout_pb2.MultilineChartContent(tag=[f"^{re.escape(start)}" for start in starts])
            return layout_pb2.Chart(title=title, multiline=lines)

        figures = sorted(self.figures, key=lambda name: name != "share")
        charts = [chart(_FIGURE_TITLES.get(name, name), self.tags.of("client_weight", f"{name}/")) for name in figures]
        title = "Aggregation weights, simulated data" if self.tags.simulated else "Aggregation weights"
        layout = layout_pb2.Layout(category=[layout_pb2.Category(title=title, chart=charts)])
        event, tensor = Event(), {"dtype": "DT_STRING", "string_val": [layout.SerializeToString()], "tensor_shape": {}}
        event.summary.value.add(
            tag=metadata.CONFIG_SUMMARY_TAG, metadata=metadata.create_summary_metadata(), tensor=tensor
        )
        return event

    def _tested(self, round_number: int) -> bool:
        """Whether the run that is resumed got as far as logging this round's test."""
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # few runs need it

        events, tag = EventAccumulator(str(self.run.path)).Reload(), self.tags.of("test", "accuracy")
        return tag in events.Tags()["scalars"] and any(event.step == round_number for event in events.Scalars(tag))

    def _draw(self, group: str, title: str, matrix: pd.DataFrame, round_number: int) -> None:
        picture = heat_map(matrix, f"{title}, simulated data" if self.tags.simulated else title)
        self.events.picture(self.tags.of(group, title), picture, round_number)
