"""Which clients train together, and where."""

import heapq
from collections.abc import Mapping, Sequence
from typing import TypeVar

Group = tuple[int, ...]
Work = TypeVar("Work", int, Group)


def group(steps: Mapping[int, int], stack: int) -> list[Group]:
    """Clients of similar steps, `stack` to a group. The groups follow from the clients alone, not from the ranks."""
    order = sorted(steps, key=lambda client: (-steps[client], client))
    return [tuple(order[start : start + stack]) for start in range(0, len(order), stack)]


def group_costs(groups: Sequence[Group], steps: Mapping[int, int]) -> dict[Group, int]:
    """A group takes as long as its longest client."""
    return {clients: max(steps[client] for client in clients) for clients in groups}


def place(costs: Mapping[Work, int], ranks: int) -> list[list[Work]]:
    """Each rank's tasks: the costliest first, each on the rank with the least work so far.

    The first rank gets the lightest share, as it also logs.
    """
    placed: list[list[Work]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for task in sorted(costs, key=lambda task: (-costs[task], task)):
        load, rank = loads[0]
        placed[rank].append(task)
        heapq.heapreplace(loads, (load + costs[task], rank))
    return [placed[rank] for _, rank in sorted(loads)]
