"""Starting a process for each device with Fabric, and sharing work between them."""

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor

from fedlightning.errors import require
from fedlightning.federation.messages import from_bytes, to_bytes
from fedlightning.simulation.launchers import Launch, outside_launch
from fedlightning.simulation.processes import run_tasks
from fedlightning.simulation.watchdog import watched
from fedlightning.training import heartbeat
from fedlightning.training.placement import place

Accelerator = Literal["auto", "cpu", "cuda", "gpu"]
Result = TypeVar("Result")
_WAIT = timedelta(days=7)  # for a slow rank on this machine; the watchdog ends one that hangs


def choose_devices(accelerator: Accelerator, wanted: int | Literal["auto"], useful: int) -> tuple[str, int]:
    """The kind of device and how many: those wanted, or all there are, up to the number that a round can use."""
    gpus, on_cpu = torch.cuda.device_count(), accelerator == "cpu"
    on_cpu |= accelerator == "auto" and not gpus
    require(on_cpu or gpus > 0, f"accelerator is {accelerator}, but torch finds no CUDA device. Use --accelerator cpu.")
    if started := outside_launch():  # each process has one device, and may see no other
        require(
            wanted in ("auto", started.local_ranks),
            f"devices is {wanted}, but {started.launcher} starts {started.local_ranks} on a machine. Leave it out.",
        )
        return "cpu" if on_cpu else "cuda", started.local_ranks
    if on_cpu:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        return "cpu", min(cores, useful) if wanted == "auto" else wanted
    require(wanted == "auto" or wanted <= gpus, f"devices is {wanted}, but there are {gpus} GPUs. Lower --devices.")
    return "cuda", min(gpus, useful) if wanted == "auto" else wanted


def single_rank(kind: str) -> Fabric:
    return Fabric(accelerator=kind, devices=1, plugins=[LightningEnvironment()])


def launch(
    function: Callable[[Fabric], None], kind: str, devices: int, threads: int = 1, timeout_seconds: float | None = None
) -> None:
    """Run the function on every rank, and wait for them. A lone rank, or one that a launcher started, runs here."""
    if started := outside_launch():
        _meet_launched_ranks(started)  # unwatched, as machines may join at any time
        try:
            with watched(started.rank, timeout_seconds):
                function(_fabric_of_rank(kind, started.local_rank))
        finally:
            torch.distributed.destroy_process_group()
    elif devices == 1:
        with watched(0, timeout_seconds):
            function(single_rank(kind))
    else:
        with tempfile.TemporaryDirectory(prefix="fedlightning-") as folder:
            task = partial(_run_local_rank, function, Path(folder, "store"), kind, devices)
            tasks = {f"Rank {rank}": task for rank in range(devices)}
            with closing(run_tasks(tasks, devices, threads, timeout_seconds)) as outcomes:
                for _, failure in outcomes:
                    if failure:
                        raise failure


def gather(fabric: Fabric, value: Result) -> list[Result]:
    """Every rank's value, in rank order. It travels as a message does, so no rank can make another run code."""
    if fabric.world_size == 1:
        return [value]
    mine = torch.frombuffer(bytearray(to_bytes(value)), dtype=torch.uint8)
    sizes = _all_gather(fabric, torch.tensor([len(mine)]))
    messages = _all_gather(fabric, torch.nn.functional.pad(mine, (0, int(max(sizes)) - len(mine))))
    return [value if rank == fabric.global_rank else from_bytes(m.numpy().data) for rank, m in enumerate(messages)]


def spread(fabric: Fabric, costs: Mapping[int, int], work: Callable[[int], Result]) -> dict[int, Result]:
    """Do each task on one rank. Every rank gets all results, in task order."""
    mine = {task: work(task) for task in place(costs, fabric.world_size)[fabric.global_rank]}
    results = {task: result for part in gather(fabric, mine) for task, result in part.items()}
    return {task: results[task] for task in sorted(costs)}


@contextmanager
def pinned_threads(threads: int) -> Iterator[None]:
    """Sums depend on the thread count, which would otherwise follow from the machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _all_gather(fabric: Fabric, tensor: Tensor) -> list[Tensor]:
    tensors = [torch.empty_like(tensor) for _ in range(fabric.world_size)]
    with heartbeat.waiting():
        torch.distributed.all_gather(tensors, tensor)
    return tensors


def _run_local_rank(function: Callable[[Fabric], None], store: Path, kind: str, ranks: int, rank: int) -> None:
    """The ranks of one machine meet through a private file, and talk over loopback alone."""
    os.environ |= {"LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    meeting = torch.distributed.FileStore(str(store), ranks)
    torch.distributed.init_process_group("gloo", timeout=_WAIT, store=meeting, rank=rank, world_size=ranks)
    if rank:
        logging.getLogger("fedlightning").setLevel(logging.ERROR)
    function(_fabric_of_rank(kind, rank))


def _meet_launched_ranks(started: Launch) -> None:
    """What ranks exchange is aggregated on the CPU, so gloo serves GPUs too."""
    if started.launcher == "srun":
        machines = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "localhost")
        os.environ.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(machines))
        os.environ.setdefault("MASTER_PORT", str(15_000 + int(os.environ.get("SLURM_JOB_ID", 0)) % 10_000))
    torch.distributed.init_process_group("gloo", rank=started.rank, world_size=started.ranks)


def _fabric_of_rank(kind: str, local_rank: int) -> Fabric:
    """It joins the process group that is there. It must set up no module: DDP would average the clients' gradients."""
    devices = [local_rank % torch.cuda.device_count()] if kind == "cuda" else 1
    strategy = DDPStrategy(cluster_environment=_JoinedRank(), process_group_backend="gloo")
    fabric = Fabric(accelerator=kind, devices=devices, num_nodes=torch.distributed.get_world_size(), strategy=strategy)
    with pinned_threads(torch.get_num_threads()):  # Fabric would change them, and a forked rank must keep to one
        fabric.launch()
    return fabric


class _JoinedRank(LightningEnvironment):
    """Every rank counts as a machine with one device, so it does not matter which GPUs the others see."""

    @property
    def creates_processes_externally(self) -> Any:
        return True

    def node_rank(self) -> int:
        return torch.distributed.get_rank()

    def local_rank(self) -> int:
        return 0
