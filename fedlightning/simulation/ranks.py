"""Starting a process per device with Fabric, and sharing work between them."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.fabric.strategies import DDPStrategy

from fedlightning.errors import require
from fedlightning.simulation.exchange import gather
from fedlightning.simulation.launchers import outside_launch
from fedlightning.simulation.processes import supervise
from fedlightning.simulation.watchdog import watched
from fedlightning.training.placement import place

Accelerator = Literal["auto", "cpu", "cuda", "gpu"]
Result = TypeVar("Result")
_WAIT = timedelta(days=7)  # for a slow rank; the supervisor ends one that hangs


def choose_devices(accelerator: Accelerator, wanted: int | Literal["auto"], useful: int) -> tuple[str, int]:
    """The kind of device and how many: those wanted, or all there are, up to the number that a round can use."""
    gpus = torch.cuda.device_count()
    if started := outside_launch():
        require(
            wanted in ("auto", started.local_ranks),
            f"devices is {wanted}, but {started.launcher} starts {started.local_ranks} on a machine. Leave it out.",
        )
        wanted = started.local_ranks
    if accelerator == "cpu" or (accelerator == "auto" and not gpus):
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        return "cpu", min(cores, useful) if wanted == "auto" else wanted
    require(gpus > 0, f"accelerator is {accelerator}, but torch finds no CUDA device. Use --accelerator cpu.")
    require(wanted == "auto" or wanted <= gpus, f"devices is {wanted}, but there are {gpus} GPUs. Lower --devices.")
    return "cuda", min(gpus, useful) if wanted == "auto" else wanted


def single_rank(kind: str, callbacks: Sequence[object] = ()) -> Fabric:
    return Fabric(accelerator=kind, devices=1, callbacks=list(callbacks), plugins=[LightningEnvironment()])


def launch(
    function: Callable[[Fabric], None],
    kind: str,
    devices: int,
    callbacks: Sequence[object],
    threads: int = 1,
    timeout_seconds: float | None = None,
) -> None:
    """Run the function on every rank, and wait for them. A lone rank, or one that a launcher started, runs here."""
    options: dict[str, Any] = {"accelerator": kind, "devices": devices, "callbacks": list(callbacks)}
    if started := outside_launch():
        cluster = SLURMEnvironment(auto_requeue=False) if started.launcher == "srun" else TorchElasticEnvironment()
        joined = _SeparateModels(cluster_environment=cluster, process_group_backend="gloo")

        def watched_function(fabric: Fabric) -> None:  # machines may join at any time
            with watched(started.rank, timeout_seconds):
                function(fabric)

        Fabric(strategy=joined, num_nodes=started.ranks // started.local_ranks, **options).launch(watched_function)
    elif devices == 1:
        with watched(0, timeout_seconds):
            function(single_rank(kind, callbacks))
    else:
        with tempfile.TemporaryDirectory(prefix="fedlightning-") as folder:
            supervise(partial(_join, function, Path(folder, "store"), options), devices, threads, timeout_seconds)


def _join(function: Callable[[Fabric], None], store: Path, options: dict[str, Any], rank: int) -> None:
    os.environ |= {"LOCAL_RANK": str(rank), "NODE_RANK": "0"}
    Fabric(strategy=_OneMachine(store), **options).launch(function)


@contextmanager
def pinned_threads(threads: int) -> Iterator[None]:
    """Sums depend on the thread count, which Fabric would otherwise derive from the number of ranks."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def spread(fabric: Fabric, costs: Mapping[int, int], work: Callable[[int], Result]) -> dict[int, Result]:
    """Do each task on one rank. Every rank gets all results, in task order."""
    mine = {task: work(task) for task in place(costs, fabric.world_size)[fabric.global_rank]}
    results = {task: result for part in gather(fabric, mine) for task, result in part.items()}
    return {task: results[task] for task in sorted(costs)}


class _SeparateModels(DDPStrategy):
    """Each rank trains other clients, so no module is wrapped: DDP would average their gradients.

    What ranks exchange is aggregated on the CPU, so gloo serves GPUs too.
    """

    def setup_module(self, module: Any) -> Any:
        return module


class _OneMachine(_SeparateModels):
    """Ranks that meet through a private file and talk over loopback alone."""

    def __init__(self, store: Path) -> None:
        super().__init__(cluster_environment=LightningEnvironment())
        self.store = store

    def _configure_launcher(self) -> None:
        """`supervise` has started the processes."""

    def _setup_distributed(self) -> None:
        self._set_world_ranks()
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        store = torch.distributed.FileStore(str(self.store), self.world_size)
        torch.distributed.init_process_group(
            "gloo", timeout=_WAIT, store=store, rank=self.global_rank, world_size=self.world_size
        )
