"""One pfl-research worker for `benchmarks.rounds`. It runs in an environment of its own, with pfl and torch."""

import itertools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest import mock

import torch

from tests.models.plain_feddynst import PlainFedDynST


class CountingModel(PlainFedDynST):
    steps = 0

    def loss(self, *batch: torch.Tensor) -> torch.Tensor:
        self.steps += 1
        return super().loss(*batch)

    def metrics(self, *batch: torch.Tensor) -> dict[str, Any]:
        return {}  # pfl evaluates in its first round whatever the frequency; the rounds' time holds no evaluation


def main(folder: Path, rank: int, workers: int) -> None:
    torch.set_num_threads(1)
    # pfl would meet on a TCP port that listens on every interface. A group that already exists keeps it on loopback.
    torch.distributed.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=workers)
    os.environ.update(TORCHELASTIC_RUN_ID="benchmark", RANK=str(rank), WORLD_SIZE=str(workers))
    with mock.patch("torch.distributed.init_process_group"):
        from pfl.aggregate.simulate import SimulatedBackend
        from pfl.aggregate.weighting import WeightByDatapoints
        from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
        from pfl.data import FederatedDataset
        from pfl.data.dataset import Dataset
        from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
        from pfl.model.pytorch import PyTorchModel

    class Shuffled(Dataset):
        def iter(self, batch_size: int) -> Iterator[tuple[torch.Tensor, ...]]:
            order = torch.randperm(len(self))
            return zip(*(part[order].split(batch_size) for part in self.raw_data), strict=True)

    work = torch.load(folder / "work.pt")
    torch.manual_seed(0)
    network = CountingModel(work["static_graph"])
    model = PyTorchModel(
        network,
        local_optimizer_create=lambda parameters, lr: torch.optim.Adam(parameters, lr, fused=True),
        central_optimizer=torch.optim.SGD(network.parameters(), 1.0),
    )
    draws = itertools.cycle(itertools.chain(*work["draws"]))
    clients = FederatedDataset(lambda client: Shuffled(work["samples"][client]), lambda: next(draws))
    rounds, local = len(work["draws"]), work["local"]

    torch.distributed.barrier()
    started = perf_counter()
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, rounds + 1, train_cohort_size=len(work["draws"][0]), val_cohort_size=None),
        SimulatedBackend(clients, None, [WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=local["epochs"],
            local_learning_rate=local["learning_rate"],
            local_batch_size=local["batch_size"],
        ),
        NNEvalHyperParams(local_batch_size=10**6),
        send_metrics_to_platform=False,
    )
    seconds = perf_counter() - started

    x, y = work["test"]
    accuracy = ((network.eval()(x)[0] > 0) == y).double().mean().item()
    (folder / f"{rank}.json").write_text(json.dumps({"seconds": seconds, "steps": network.steps, "accuracy": accuracy}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
