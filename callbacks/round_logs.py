"""Which client trained on which device."""

import json

from fedlightning.federation.plan import Plan
from fedlightning.federation.progress import Callback, Progress, RoundReport
from fedlightning.runs.folder import RunFolder, write_whole


class DeviceLog(Callback):
    """Writes `devices.jsonl`: a line for each round, with each rank's device, clients, and busy and idle time."""

    def __init__(self, run: RunFolder) -> None:
        self.path = run.devices

    def on_fit_start(self, plan: Plan, progress: Progress) -> None:
        # A killed run may have logged, in whole or in part, a round that its checkpoint lacks.
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        kept = [line for line in lines if line.endswith(b"\n") and json.loads(line)["round"] <= progress.round]
        write_whole(self.path, b"".join(kept), durable=False)

    def on_round_end(self, progress: Progress, report: RoundReport) -> None:
        if report.devices:
            with self.path.open("a", encoding="utf-8") as file:
                print(
                    json.dumps({"round": progress.round, "ranks": [use._asdict() for use in report.devices]}), file=file
                )
