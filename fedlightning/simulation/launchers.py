"""Whether torchrun or SLURM's srun started this process as one of a run's ranks."""

import os
import sys
from typing import Literal, NamedTuple

from fedlightning.errors import require


class Launch(NamedTuple):
    launcher: Literal["torchrun", "srun"]
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int


def outside_launch() -> Launch | None:
    """None for a lone process, which starts its own ranks. Only srun, and no batch script, has a step's variables."""
    number = {name: int(value) for name, value in os.environ.items() if value.isdecimal()}
    if "TORCHELASTIC_RUN_ID" in os.environ:
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        launch = Launch("torchrun", *(number[name] for name in names))
    elif "SLURM_STEP_NUM_TASKS" in number:
        rank, ranks = number.get("SLURM_PROCID", 0), number["SLURM_STEP_NUM_TASKS"]
        if "SLURM_PTY_PORT" in os.environ:  # `srun --pty bash`: only its first task has the shell
            require(
                rank == 0,
                "To start ranks with srun, leave out --pty and, in an interactive shell, unset SLURM_PTY_PORT.",
            )
            return None
        machines = number.get("SLURM_STEP_NUM_NODES", 1)
        launch = Launch("srun", rank, ranks, number.get("SLURM_LOCALID", 0), -(-ranks // machines))
    else:
        return None
    return launch if launch.ranks > 1 else None


def leads() -> bool:
    """Whether this process speaks for the run, and writes its folder."""
    launch = outside_launch()
    return launch is None or launch.rank == 0


def require_system_that_trains() -> None:
    require(sys.platform != "win32", "Training needs Linux or macOS. On Windows, run this command in WSL.")
