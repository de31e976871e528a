"""Curves by round, and pictures of the data, for TensorBoard."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from fedlightning.federation.plan import Plan
from fedlightning.federation.progress import Progress

from .pictures import heat_map
from .scalars import Scalars, Tags


class TensorBoard(Scalars):
    """The step is the round. `matrices`, by title, are drawn once; without any, nothing is drawn."""

    def __init__(self, tags: Tags, folder: Path, matrices: Mapping[str, pd.DataFrame]) -> None:
        super().__init__(tags)
        self.folder, self.matrices = folder, matrices

    def on_fit_start(self, plan: Plan, progress: Progress) -> None:
        # `purge_step` hides what a killed run logged after its last checkpoint.
        self.writer = SummaryWriter(str(self.folder), purge_step=progress.round + 1 if progress.round else 0)
        self.first_round = progress.round
        if progress.round == 0:
            for title, matrix in self.matrices.items():
                self._draw("data", title, matrix, 0)

    def write(self, values: dict[str, float], round_number: int) -> None:
        """A round's values as one event: an event for each would take longer than a round of small clients."""
        summary = Summary()
        for tag, value in values.items():
            summary.value.add(tag=tag, simple_value=value)
        assert self.writer.file_writer
        self.writer.file_writer.add_summary(summary, round_number)
        self.writer.flush()

    def on_fit_end(self, metrics: dict[str, Any]) -> None:
        scores, fresh = metrics["test"], metrics["rounds"] > self.first_round or not self._tested(metrics["rounds"])
        if fresh:
            super().on_fit_end(metrics)
        if fresh and scores["samples"] and self.matrices:
            classes = list(scores["classes"])
            confusion = pd.DataFrame(scores["confusion"], classes, classes).rename_axis(
                index="true", columns="predicted"
            )
            self._draw("test", "confusion matrix", confusion, metrics["rounds"])
        self.writer.close()

    def _tested(self, round_number: int) -> bool:
        """Whether the run that is resumed got as far as logging its test."""
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # few runs need it

        events, tag = EventAccumulator(str(self.folder)).Reload(), self.tags.of("test", "accuracy")
        return tag in events.Tags()["scalars"] and any(event.step == round_number for event in events.Scalars(tag))

    def _draw(self, group: str, title: str, matrix: pd.DataFrame, round_number: int) -> None:
        picture = heat_map(matrix, f"{title}, simulated data" if self.tags.simulated else title)
        self.writer.add_image(self.tags.of(group, title), picture, round_number, dataformats="HWC")
