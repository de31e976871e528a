"""A checkpoint each round."""

import json
from typing import Any

from fedlightning.federation.records import Callback, Plan, Progress, RoundReport
from fedlightning.models import Classifier
from fedlightning.runs.checkpoint import pack_progress, save_checkpoint
from fedlightning.runs.folder import RunFolder


class Checkpoints(Callback):
    """Writes `last.ckpt`, from which a run resumes, and `best.ckpt`. Both hold `facts` about the data."""

    def __init__(self, run: RunFolder, model: Classifier, facts: dict[str, Any]) -> None:
        self.run, self.model, self.facts = run, model, facts
        self.history: list[str] = []  # as JSON, made once: pickling every round's entry anew slows a long run down

    def on_fit_start(self, plan: Plan, progress: Progress) -> None:
        if progress.best_round:  # a kill may have come between the two files
            self._save_best(progress)

    def on_round_end(self, progress: Progress, report: RoundReport) -> None:
        self.history += map(json.dumps, progress.history[len(self.history) :])
        ours = {"round": progress.round, "progress": pack_progress(progress) | {"history": self.history}}
        save_checkpoint(self.run.checkpoint("last"), self.model, progress.current, self.facts | ours)
        if progress.best_round == progress.round > 0:
            self._save_best(progress)

    def _save_best(self, progress: Progress) -> None:
        ours = {"round": progress.best_round}
        save_checkpoint(self.run.checkpoint("best"), self.model, progress.best, self.facts | ours)
