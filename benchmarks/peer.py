"""One worker of a peer, for `benchmarks.rounds`. It runs in an environment of its own, with pfl and lightning."""

import itertools
import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from unittest import mock

import torch
import torch.distributed as ranks
from torch import Tensor, nn

from benchmarks import networks


class Shuffled:
    """A client's batches, cut from tensors that lie on the device. It counts the steps."""

    steps = 0

    def __init__(self, samples: list[Tensor], size: int) -> None:
        self.samples, self.size = samples, size

    def __len__(self) -> int:
        return -(-len(self.samples[1]) // self.size)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        order = torch.randperm(len(self.samples[1]), device=self.samples[1].device)
        for batch in zip(*(part.index_select(0, order).split(self.size) for part in self.samples), strict=True):
            Shuffled.steps += 1
            yield batch


def adam(parameters: Iterator[Tensor], local: dict) -> torch.optim.Optimizer:
    return torch.optim.Adam(parameters, local["learning_rate"], weight_decay=local["weight_decay"], fused=True)


def with_pfl(network: nn.Module, work: dict) -> Callable[[], object]:
    # pfl would meet on a TCP port that listens on every interface. A group that already exists keeps it on loopback.
    os.environ.update(TORCHELASTIC_RUN_ID="benchmark", RANK=str(ranks.get_rank()), LOCAL_RANK="0")
    os.environ.update(WORLD_SIZE=str(ranks.get_world_size()), PFL_PYTORCH_DEVICE=work["device"])
    with mock.patch("torch.distributed.init_process_group"):
        from pfl.aggregate.simulate import SimulatedBackend
        from pfl.aggregate.weighting import WeightByDatapoints
        from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
        from pfl.data import FederatedDataset
        from pfl.data.dataset import Dataset
        from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
        from pfl.model.pytorch import PyTorchModel

    samples, local, rounds, cohort = work["samples"], work["local"], len(work["draws"]), len(work["draws"][0])

    class Client(Dataset):
        def iter(self, batch_size: int) -> Iterator[tuple[Tensor, ...]]:
            # pfl evaluates in its first round whatever the frequency; the rounds' time holds no evaluation.
            return iter(Shuffled(self.raw_data, batch_size) if batch_size == local["batch_size"] else [self.raw_data])

    network.metrics = lambda *batch: {}
    model = PyTorchModel(network, lambda values, lr: adam(values, local), torch.optim.SGD(network.parameters(), 1.0))
    draws = itertools.cycle(itertools.chain(*work["draws"]))
    sizes = {client: len(y) for client, (_, y) in samples.items()} if cohort > ranks.get_world_size() else None
    clients = FederatedDataset(lambda client: Client(samples[client]), lambda: next(draws), user_id_to_weight=sizes)
    return lambda: FederatedAveraging().run(
        NNAlgorithmParams(rounds, rounds + 1, train_cohort_size=cohort, val_cohort_size=None),
        SimulatedBackend(clients, None, [WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=local["epochs"],
            local_learning_rate=local["learning_rate"],
            local_batch_size=local["batch_size"],
        ),
        NNEvalHyperParams(local_batch_size=10**9),
        send_metrics_to_platform=False,
    )


def with_trainer(network: nn.Module, work: dict) -> Callable[[], object]:
    """A stock `Trainer` for each client, with all its extras off, and FedAvg by hand."""
    from lightning import LightningModule, Trainer

    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    samples, local = work["samples"], work["local"]

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def training_step(self, batch: list[Tensor]) -> Tensor:
            return self.network.loss(*batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return adam(self.parameters(), local)

    def values() -> Tensor:
        return nn.utils.parameters_to_vector(network.parameters()).detach().cpu()

    def run() -> None:
        module, shared = Module(), values()
        for clients in work["draws"]:
            sizes = {client: len(samples[client][1]) for client in clients}
            total, loads = torch.zeros_like(shared), [0] * ranks.get_world_size()
            for client in sorted(clients, key=sizes.get, reverse=True):
                rank = loads.index(min(loads))
                loads[rank] += sizes[client]
                if rank == ranks.get_rank():
                    nn.utils.vector_to_parameters(shared.clone(), network.parameters())
                    trainer = Trainer(accelerator=work["device"], devices=1, max_epochs=local["epochs"], barebones=True)
                    trainer.fit(module, Shuffled(samples[client], local["batch_size"]))
                    total += values() * sizes[client] / sum(sizes.values())
            ranks.all_reduce(total)
            shared = total
        nn.utils.vector_to_parameters(shared, network.parameters())

    return run


def main(folder: Path, peer: str, rank: int, workers: int, precision: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    ranks.init_process_group(
        "gloo", init_method=(folder / f"{peer}.{precision}.store").as_uri(), rank=rank, world_size=workers
    )
    work = torch.load(folder / "work.pt", mmap=True)
    device = work["device"]
    work["samples"] = {client: [part.to(device) for part in parts] for client, parts in work["samples"].items()}
    network = (
        networks.Ours(work["model"], work["settings"], work["state"]) if peer == "pfl-ours" else networks.plain(work)
    )
    network.to(device)
    if precision == "bfloat16":
        network.loss = torch.autocast(device, torch.bfloat16)(network.loss)
    run = (with_trainer if peer == "trainer" else with_pfl)(network, work)
    # A first pass loads the libraries' kernels, as the check of our first step does outside our rounds.
    network.loss(*(part[: work["local"]["batch_size"]] for part in next(iter(work["samples"].values())))).backward()
    network.zero_grad()

    ranks.barrier()
    started = perf_counter()
    run()
    next(network.parameters()).cpu()  # waits for a GPU
    seconds = perf_counter() - started

    x, y = (part.to(device) for part in work["test"])
    with torch.no_grad():
        logits = torch.cat([network.to(device).eval()(part) for part in x.split(512)]) if rank == 0 else y[:, None]
    accuracy = ((logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(1)) == y).double().mean().item()
    result = {"seconds": seconds, "steps": Shuffled.steps, "accuracy": accuracy}
    (folder / f"{peer}.{rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), sys.argv[5])
