"""A checkpoint each round."""

import json
from collections.abc import Sequence
from typing import Any

from fedlightning.federation.client import Client
from fedlightning.federation.plan import Plan
from fedlightning.federation.progress import Callback, Progress, RoundReport
from fedlightning.models import Classifier
from fedlightning.runs.checkpoint import pack_progress, save_checkpoint
from fedlightning.runs.folder import RunFolder


class Checkpoints(Callback):
    """Writes `last.ckpt`, from which a run resumes, and `best.ckpt`."""

    def __init__(self, run: RunFolder, model: Classifier, metadata: dict[str, Any], clients: Sequence[Client]) -> None:
        self.run, self.model, self.metadata, self.clients = run, model, metadata, clients
        self.history: list[str] = []  # as JSON, made once: pickling every round's entry anew slows a long run down

    def on_fit_start(self, plan: Plan, progress: Progress) -> None:
        if progress.best_round:  # a kill may have come between the two files
            self._save_best(progress)

    def on_round_end(self, progress: Progress, report: RoundReport) -> None:
        self.history += map(json.dumps, progress.history[len(self.history) :])
        ours = {"round": progress.round, "progress": pack_progress(progress, self.clients) | {"history": self.history}}
        save_checkpoint(self.run.checkpoint("last"), self.model, progress.state.current, self.metadata | ours)
        if progress.best_round == progress.round > 0:
            self._save_best(progress)

    def _save_best(self, progress: Progress) -> None:
        ours = {"round": progress.best_round}
        save_checkpoint(self.run.checkpoint("best"), self.model, progress.state.best, self.metadata | ours)
