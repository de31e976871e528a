"""A line per round on stderr and, on a terminal, a bar beneath them."""

import logging
import sys
from time import perf_counter
from typing import Any

from tqdm import tqdm

from fedlightning.display import number, shown_loss
from fedlightning.federation.plan import Plan
from fedlightning.federation.progress import Callback, Progress, RoundReport

log = logging.getLogger(__name__)


class ProgressLines(Callback):
    """The time left follows from the steps that the remaining rounds hold, as rounds differ in size."""

    def __init__(self, kind_of_data: str) -> None:
        self.validation = f"{kind_of_data}validation"

    def on_fit_start(self, plan: Plan, progress: Progress) -> None:
        self.plan, self.started, self.first_round = plan, perf_counter(), progress.round
        done = sum(plan.steps[: progress.round])
        self.bar = tqdm(total=sum(plan.steps), initial=done, unit="step", file=sys.stderr, disable=None, leave=False)

    def on_round_end(self, progress: Progress, report: RoundReport) -> None:
        scores, done = report.validation.pooled, sum(self.plan.steps[self.first_round : progress.round])
        parts = [
            f"round {progress.round:>{len(str(self.plan.rounds))}}/{self.plan.rounds}",
            f"loss {number(shown_loss(report.losses)):>6}",
            f"{self.validation}: accuracy {number(scores['accuracy'])}  F1 {number(scores['f1']):>6}",
            "best" if progress.best_round == progress.round > 0 else "    ",
        ]
        if done and progress.round < self.plan.rounds:
            left_seconds = (perf_counter() - self.started) / done * sum(self.plan.steps[progress.round :])
            parts.append(f"{tqdm.format_interval(left_seconds)} left")
        faults = {"dropped out": report.dropped, "straggled": report.stragglers}
        parts += [f"{len(names)} {fault} (simulated)" for fault, names in faults.items() if names]
        self.bar.clear()
        log.info("  ".join(parts).rstrip())
        for name in report.left_out:
            log.warning("Round %d leaves out the update of %r, which is not finite.", progress.round, name)
        self.bar.update(sum(self.plan.steps[: progress.round]) - self.bar.n)
        self.bar.refresh()

    def on_fit_end(self, metrics: dict[str, Any]) -> None:
        self.bar.close()
