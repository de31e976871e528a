"""Files with a line of JSON for each round."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from fedlightning.federation.plan import Plan
from fedlightning.federation.progress import Callback, Progress, RoundReport
from fedlightning.runs.folder import RunFolder, write_whole
from fedlightning.runs.weights import CLIENTS_BY_NAME, WEIGHTS_FILE, summary_of_shares


class RoundLog(Callback, ABC):
    path: Path

    @abstractmethod
    def line(self, report: RoundReport) -> dict[str, Any]:
        """Empty for a round that has nothing to log."""

    def on_fit_start(self, plan: Plan, progress: Progress) -> None:
        # A killed run may have logged, in whole or in part, a round that its checkpoint lacks.
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        kept = [line for line in lines if line.endswith(b"\n") and json.loads(line)["round"] <= progress.round]
        write_whole(self.path, b"".join(kept), durable=False)

    def on_round_end(self, progress: Progress, report: RoundReport) -> None:
        if line := self.line(report):
            with self.path.open("a", encoding="utf-8") as file:
                print(json.dumps({"round": progress.round} | line), file=file)


class DeviceLog(RoundLog):
    """Writes `devices.jsonl`, with each rank's device, clients, and busy and idle time."""

    def __init__(self, run: RunFolder) -> None:
        self.path = run.devices

    def line(self, report: RoundReport) -> dict[str, Any]:
        return {"ranks": [use._asdict() for use in report.devices]} if report.devices else {}


class WeightLog(RoundLog):
    """Writes `weights.jsonl`, with each client's share in the mean or, for a crowd, the least, median and most."""

    def __init__(self, run: RunFolder) -> None:
        self.path = run.path / WEIGHTS_FILE

    def on_fit_start(self, plan: Plan, progress: Progress) -> None:
        super().on_fit_start(plan, progress)
        self.by_name = len(plan.samples) <= CLIENTS_BY_NAME

    def line(self, report: RoundReport) -> dict[str, Any]:
        if not (shares := report.figures.get("share")):
            return {}
        return summary_of_shares(shares) | ({"shares": shares} if self.by_name else {})
