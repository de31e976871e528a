"""Whether torchrun or SLURM's srun started this process as one of a run's ranks."""

import os
from typing import Literal, NamedTuple

from fedlightning.errors import require


class Launch(NamedTuple):
    launcher: Literal["torchrun", "srun"]
    rank: int
    ranks: int
    local_ranks: int


def outside_launch() -> Launch | None:
    """None for a lone process, which starts its own ranks. Only srun, and no batch script, has a step's variables."""
    number = {name: int(value) for name, value in os.environ.items() if value.isdecimal()}
    if "TORCHELASTIC_RUN_ID" in os.environ:
        launch = Launch("torchrun", number["RANK"], number["WORLD_SIZE"], number["LOCAL_WORLD_SIZE"])
        machines = number.get("GROUP_WORLD_SIZE", 1)
    elif "SLURM_STEP_NUM_TASKS" in number:
        ranks, machines = number["SLURM_STEP_NUM_TASKS"], number["SLURM_STEP_NUM_NODES"]
        launch = Launch("srun", number["SLURM_PROCID"], ranks, ranks // machines)
        require(
            ranks == 1 or "SLURM_NTASKS_PER_NODE" in os.environ, "Give srun --ntasks-per-node, in place of --ntasks."
        )
    else:
        return None
    require(launch.local_ranks * machines == launch.ranks, "Start the same number of processes on every machine.")
    return launch if launch.ranks > 1 else None


def leads() -> bool:
    """Whether this process speaks for the run, and writes its folder."""
    launch = outside_launch()
    return launch is None or launch.rank == 0
