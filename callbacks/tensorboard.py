"""Curves by round, and pictures of the data, for TensorBoard."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from fedlightning.federation.evaluation import CLIENTS_IN_DETAIL
from fedlightning.federation.records import Callback, Plan, Progress, RoundReport

from .pictures import heat_map


class TensorBoard(Callback):
    """The step is the round. With simulated data, every tag starts with `simulated-`.

    With simulated samples `added` to real ones, those of the validation start with `partly-simulated-`.

    `label_counts` is clients × labels. It and `matrices`, by title, are drawn once; with None, nothing is drawn.
    """

    def __init__(
        self,
        folder: Path,
        simulated: bool,
        label_counts: pd.DataFrame,
        matrices: Mapping[str, pd.DataFrame] | None,
        added: bool = False,
    ) -> None:
        self.folder, self.simulated, self.added = folder, simulated, added
        self.label_counts = label_counts.head(CLIENTS_IN_DETAIL)
        self.matrices = {} if matrices is None else {"samples by client and class": self.label_counts, **matrices}

    def on_fit_start(self, plan: Plan, progress: Progress) -> None:
        # `purge_step` hides what a killed run logged after its last checkpoint.
        self.writer = SummaryWriter(str(self.folder), purge_step=progress.round + 1 if progress.round else 0)
        self.scalars = Summary()
        if progress.round == 0:
            for title, matrix in self.matrices.items():
                self._draw("data", title, matrix, 0)

    def on_round_end(self, progress: Progress, report: RoundReport) -> None:
        self._add("validation", report.validation.pooled)
        self._add("loss", report.losses)
        self._add("updates", {"left_out": float(len(report.left_out))})
        for rank, use in enumerate(report.devices):
            seconds = {"busy": use.busy_seconds, "idle": use.idle_seconds}
            self._add("device_seconds", seconds, f"rank {rank}")
        shown = self.label_counts.index
        for client in shown:
            self._add("client_validation", report.validation.clients[client], client)
            if client in report.updates:
                self._add("client_loss", report.updates[client].losses, client)
                figures = {figure: values[client] for figure, values in report.figures.items()}
                self._add("client_weight", figures, client)
        self._write(progress.round)

    def on_fit_end(self, metrics: dict[str, Any]) -> None:
        scores, last_round = metrics["test"], metrics["rounds"]
        self._add("test", scores)
        self._write(last_round)
        if scores["samples"] and self.matrices:
            classes = list(scores["classes"])
            confusion = pd.DataFrame(scores["confusion"], classes, classes)
            self._draw("test", "confusion matrix", confusion.rename_axis(index="true", columns="predicted"), last_round)
        self.writer.close()

    def _add(self, group: str, values: Mapping[str, Any], client: str | None = None) -> None:
        for name, value in values.items():
            if isinstance(value, float):
                tag = self._tag(group, name if client is None else f"{name}/{client}")
                self.scalars.value.add(tag=tag, simple_value=value)

    def _write(self, round_number: int) -> None:
        """A round's values as one event: an event for each would take longer than a round of small clients."""
        self.writer._get_file_writer().add_summary(self.scalars, round_number)
        self.writer.flush()
        self.scalars = Summary()

    def _draw(self, group: str, title: str, matrix: pd.DataFrame, round_number: int) -> None:
        picture = heat_map(matrix, f"{title}, simulated data" if self.simulated else title)
        self.writer.add_image(self._tag(group, title), picture, round_number, dataformats="HWC")

    def _tag(self, group: str, name: str) -> str:
        partly = "partly-simulated-" * (self.added and group.endswith("validation"))
        return f"{'simulated-' if self.simulated else partly}{group}/{name}"
