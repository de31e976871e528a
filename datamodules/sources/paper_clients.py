"""Dealing windows out to the clients of a paper's table, each with as many benign windows as attack windows."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedlightning.dataset import BENIGN, Dataset, Names
from fedlightning.errors import UserError
from fedlightning.traffic.windows.extract import Caps, Capture, WindowSettings, extract

WINDOWS_PER_FLOW = 50

Quotas = list[Counter[str]]  # for each client, its windows by label


class PaperClient(NamedTuple):
    """A client's attack types, which share its attack windows evenly."""

    attacks: tuple[str, ...]
    attack_windows: int


class PaperTable(NamedTuple):
    """A row for each of `client-1`, `client-2` and so on."""

    name: str
    rows: tuple[PaperClient, ...]


def read_clients(captures: Sequence[Capture], table: PaperTable, window: WindowSettings, seed: int) -> Dataset:
    """Sample enough windows from the captures, and deal them out."""
    wanted = _totals(quotas(table))
    spare = len(table.rows) * WINDOWS_PER_FLOW  # each client may leave the rest of its last flow unused
    benign = wanted.pop(BENIGN)
    caps = Caps(attack=max(wanted.values()) + spare, benign=benign + spare, flow=WINDOWS_PER_FLOW)
    return deal([extract(capture, window, caps, seed) for capture in captures], table, seed)


def quotas(table: PaperTable) -> Quotas:
    """The printed counts. Where a count does not divide evenly, the first types get one window more."""
    return [
        _with_benign({attack: len(range(i, windows, len(attacks))) for i, attack in enumerate(attacks)})
        for attacks, windows in table.rows
    ]


def scale_down(wanted: Quotas, supply: Mapping[str, int]) -> Quotas:
    """Quotas that the supply can fill.

    A scarce attack type shrinks alone, in every client that has it. Scarce benign windows shrink all types by one
    factor, except those that have already shrunk by more.
    """
    demand = _totals(wanted)

    def scaled(benign: int) -> Quotas:
        def fit(attack: str, windows: int) -> int:
            return min(windows * benign // demand[BENIGN], windows * supply.get(attack, 0) // demand[attack])

        return [_with_benign({a: fit(a, n) for a, n in quota.items() if a != BENIGN and n}) for quota in wanted]

    fitting = bisect_right(range(demand[BENIGN] + 1), supply.get(BENIGN, 0), key=lambda n: _totals(scaled(n))[BENIGN])
    return scaled(fitting - 1)


def deal(pools: Sequence[Dataset], table: PaperTable, seed: int) -> Dataset:
    """The windows of the table's clients, drawn from the pools. No window is used twice."""
    index = Dataset.concatenate([replace(pool, x=pool.x[:, :0]) for pool in pools])  # all but the bulky values
    supply = dict(zip(index.label.names, np.bincount(index.label.codes).tolist(), strict=False))
    wanted = quotas(table)
    granted = scale_down(wanted, supply)
    if not _totals(granted):
        raise UserError(
            f"The captures cannot fill any client of {table.name}: {_shortages(wanted, supply)}. "
            "Check that --data.path holds the whole, unaltered captures."
        )
    client = _assign(index, granted, np.random.default_rng(seed))
    by_pool = np.split(client, np.cumsum([len(pool) for pool in pools])[:-1])
    dealt = Dataset.concatenate([pool[np.flatnonzero(c >= 0)] for pool, c in zip(pools, by_pool, strict=True)])
    present, codes = np.unique(client[client >= 0], return_inverse=True)
    dealt = replace(dealt, client=Names(codes.astype(np.int32), tuple(_name(number) for number in present)))
    warnings = _scaling_warnings(table, granted, supply) + _shared_flow_warnings(dealt)
    return replace(dealt, warnings=dealt.warnings + warnings)


def _assign(index: Dataset, granted: Quotas, rng: np.random.Generator) -> np.ndarray:
    """Each window's client, or -1. A client draws on the flows it holds, then on free ones, then on another's."""
    flows, flow = np.unique(index.group, return_inverse=True)
    order = np.argsort(rng.permutation(len(flows))[flow], kind="stable")
    client, owner = np.full(len(index), -1), np.full(len(flows), -1)
    for code, label in enumerate(index.label.names):
        labelled = order[index.label.codes[order] == code]
        for number, quota in enumerate(granted):
            free = labelled[client[labelled] < 0]
            preference = np.select([owner[flow[free]] == number, owner[flow[free]] < 0], [0, 1], 2)
            taken = free[np.argsort(preference, kind="stable")[: quota[label]]]
            client[taken] = owner[flow[taken]] = number
    return client


def _scaling_warnings(table: PaperTable, granted: Quotas, supply: Mapping[str, int]) -> tuple[str, ...]:
    wanted = quotas(table)
    if granted == wanted:
        return ()
    warning = (
        f"The clients of {table.name} are scaled down from {_totals(wanted).total():,} to "
        f"{_totals(granted).total():,} windows, as no window is used twice: {_shortages(wanted, supply)}."
    )
    empty = [_name(number) for number, quota in enumerate(granted) if not quota.total()]
    return (warning, f"Left out, as they got no window: {', '.join(empty)}.") if empty else (warning,)


def _shared_flow_warnings(dealt: Dataset) -> tuple[str, ...]:
    flows = np.unique(np.stack([dealt.group, dealt.client.codes]), axis=1)[0]
    shared = np.count_nonzero(np.unique(flows, return_counts=True)[1] > 1)
    return (f"Flows with windows in more than one client, as no other flows were left: {shared:,}.",) if shared else ()


def _shortages(wanted: Quotas, supply: Mapping[str, int]) -> str:
    counts = [(label, supply.get(label, 0), windows) for label, windows in _totals(wanted).items()]
    return ", ".join(f"{label} has {held:,} of {windows:,}" for label, held, windows in counts if held < windows)


def _with_benign(attacks: dict[str, int]) -> Counter[str]:
    return Counter({**attacks, BENIGN: sum(attacks.values())})


def _totals(clients: Quotas) -> Counter[str]:
    return sum(clients, Counter())


def _name(number: int) -> str:
    return f"client-{number + 1}"
