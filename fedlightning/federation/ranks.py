"""Starting a process per device with Fabric, and sharing work between them."""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.fabric.strategies import DDPStrategy

from fedlightning.errors import UserError, require
from fedlightning.federation.exchange import gather
from fedlightning.federation.placement import place
from fedlightning.launchers import outside_launch

Accelerator = Literal["auto", "cpu", "cuda", "gpu"]
Result = TypeVar("Result")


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


def start_method(threads: int) -> Literal["fork", "spawn"]:
    """Forking saves each process seconds of imports, but is not safe beside CUDA or on macOS.

    A forked process must also keep to one thread: OpenMP would wait for ever for its parent's.
    """
    return "fork" if sys.platform == "linux" and threads == 1 and not torch.cuda.device_count() else "spawn"


def single_rank(kind: str, callbacks: Sequence[object] = ()) -> Fabric:
    return Fabric(accelerator=kind, devices=1, callbacks=list(callbacks), plugins=[LightningEnvironment()])


def launch(
    function: Callable[[Fabric], None], kind: str, devices: int, callbacks: Sequence[object], threads: int = 1
) -> None:
    """Run the function on every rank, and wait for them. A lone rank, or one that a launcher started, runs here."""
    if started := outside_launch():
        cluster = SLURMEnvironment(auto_requeue=False) if started.launcher == "srun" else TorchElasticEnvironment()
        joined = _SeparateModels(cluster_environment=cluster, process_group_backend="gloo")
        machines = started.ranks // started.local_ranks
        Fabric(
            accelerator=kind, strategy=joined, devices=devices, num_nodes=machines, callbacks=list(callbacks)
        ).launch(function)
        return
    if devices == 1:
        function(single_rank(kind, callbacks))
        return
    with tempfile.TemporaryDirectory(prefix="fedlightning-") as folder:
        strategy = _OneMachine(Path(folder, "store"), start_method(threads))
        others = set(multiprocessing.active_children())
        try:
            Fabric(accelerator=kind, strategy=strategy, devices=devices, callbacks=list(callbacks)).launch(function)
        except torch.multiprocessing.ProcessRaisedException as error:
            # Only the text of a rank's traceback reaches this process.
            _, found, message = str(error).rpartition(f"\n{UserError.__module__}.{UserError.__name__}: ")
            if found:
                raise UserError(message.strip()) from None
            raise
        finally:
            for rank in set(multiprocessing.active_children()) - others:  # left running by an interrupt
                rank.kill()
                rank.join()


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

    def __init__(self, store: Path, start_method: Literal["fork", "spawn"]) -> None:
        super().__init__(cluster_environment=LightningEnvironment(), start_method=start_method)
        self.store = store

    def _setup_distributed(self) -> None:
        self._set_world_ranks()
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        store = torch.distributed.FileStore(str(self.store), self.world_size)
        torch.distributed.init_process_group("gloo", store=store, rank=self.global_rank, world_size=self.world_size)


def _by_file(array: np.memmap) -> Any:
    """A spawned rank maps the cache's files again, in place of receiving a copy of them."""
    whole = array.filename is not None and not isinstance(array.base, np.ndarray)
    return (np.load, (array.filename, "r")) if whole else np.asarray(array).__reduce__()


ForkingPickler.register(np.memmap, _by_file)
