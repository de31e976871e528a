"""A rank's part in a run: the rounds, the test and, on rank 0, the results."""

from dataclasses import dataclass
from time import time
from typing import Any

import torch
from lightning.fabric import Fabric

from fedlightning.datamodules.shard import ClientShard
from fedlightning.dataset import Split
from fedlightning.errors import UserError
from fedlightning.federation.evaluation import final_scores
from fedlightning.federation.records import Progress
from fedlightning.federation.rounds import Federation, announce
from fedlightning.runs.checkpoint import pack_progress, save_checkpoint, unpack_progress
from fedlightning.runs.folder import RunFolder
from fedlightning.simulation import watchdog
from fedlightning.simulation.exchange import gather
from fedlightning.simulation.launchers import leads, outside_launch
from fedlightning.simulation.ranks import pinned_threads
from fedlightning.training.resident import ResidentShards


@dataclass(frozen=True)
class Rank:
    """What each rank does. It can be pickled, as a spawned rank needs."""

    federation: Federation
    shards: list[ClientShard]
    progress: Progress
    threads: int
    test_split: Split
    about: dict[str, Any]
    same: dict[str, Any]
    run: RunFolder
    launched: float

    def __call__(self, fabric: Fabric) -> None:
        progress = self._join(fabric) if outside_launch() else self.progress
        data = ResidentShards(self.shards, fabric.device)
        earlier_seconds = sum(progress.seconds.values())
        gpus = [fabric.device] * (fabric.device.type == "cuda")
        with pinned_threads(self.threads), torch.random.fork_rng(gpus):
            own = self.federation.run(fabric, data, progress)
            with progress.timing("evaluate"):
                scores = final_scores(fabric, self.federation.model, data, self.test_split, own)
        if fabric.is_global_zero:
            watchdog.mark("storing the results")
            if own:
                states = {self.shards[client].name: state._asdict() for client, state in own.items()}
                save_checkpoint(
                    self.run.checkpoint("clients"), self.federation.model, progress.best, {"clients": states}
                )
            metrics = {
                **self.about,
                "rounds": progress.round,
                "best_round": progress.best_round,
                "steps": progress.steps,
                "compiled": progress.compiled,
                "stack": progress.stack,
                "seconds": progress.seconds,
                **scores,
                "history": progress.history,
            }
            announce(fabric, progress, "on_fit_end", metrics)
            total = earlier_seconds + time() - self.launched
            metrics["seconds"] = progress.seconds | {"logging": progress.logging_seconds, "total": total}
            self.run.write_metrics(metrics)

    def _join(self, fabric: Fabric) -> Progress:
        """Ranks on other machines have read their own config and data. They go on from where rank 0 stands."""
        (first, packed), *others = gather(fabric, (self.same, pack_progress(self.progress) if leads() else {}))
        for rank, (same, _) in enumerate(others, 1):
            for key in (key for key in first | same if first.get(key) != same.get(key)):
                raise UserError(
                    f"On rank {rank}, {key} is {same.get(key)}, but on rank 0 it is {first.get(key)}. "
                    "Give every machine the same settings and data."
                )
        return unpack_progress(packed)
