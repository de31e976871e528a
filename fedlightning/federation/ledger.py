"""What a client's samples have paid for. Opacus's PRV accountant (Gopi et al. 2021) sets the noise.

A run's noisy counts and its steps add their ε, and so do several runs, which share δ evenly. Unlike the accountant's
tighter sum, that holds also where what came before has decided what follows.
"""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any
from unittest import mock

import numpy as np

from fedlightning.errors import UserError, require
from fedlightning.training import secret

LEAST_EPSILON = 0.1
_COUNTS_SHARE = 0.025  # of a run's ε
_ACCOUNTANT_ERROR = 0.005  # as a share of ε. It is added to the accountant's estimate.


@dataclass
class Account:
    """One run's part of a ledger. Other runs count all its `planned` steps, as it may yet be resumed.

    Attributes:
        counts: The noisy number of training samples of each class, which is drawn once.
        rate: The chance that a step takes a sample.
    """

    counts: list[int]
    counts_epsilon: float
    rate: float = 1.0
    noise_multiplier: float = 0.0
    planned: int = 0
    taken: int = 0


@dataclass
class Ledger:
    """A client's budget, its accounts by run, and the run that it takes part in now."""

    epsilon: float
    delta: float
    run: str = "run"
    accounts: dict[str, Account] = field(default_factory=dict)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Around each change. A ledger on a disk reads itself before, and is stored after."""
        yield

    def noisy_counts(self, counts: np.ndarray) -> np.ndarray:
        """By Laplace's mechanism. A run that asks again gets the same answer."""
        with self.changing():
            if self.run not in self.accounts:
                cost = _COUNTS_SHARE * self.require_room()
                noisy = np.rint(counts + secret.laplace(len(counts)) / cost).clip(0).astype(np.int64)
                self.accounts[self.run] = Account(noisy.tolist(), cost)
        return np.array(self.account.counts)

    def plan(self, rate: float, steps: int) -> None:
        """Set the noise at which these steps use all that is left. A run's first plan stands."""
        with self.changing():
            account = self.accounts.setdefault(self.run, Account([], 0.0))
            if not account.planned:
                room = self.require_room() - account.counts_epsilon
                account.noise_multiplier = noise_multiplier(room, self._delta_each(), rate, steps, self.epsilon)
                account.rate, account.planned = rate, steps

    def take(self, steps: int) -> int:
        """Pay for as many of these steps as the plan has left, and say how many that is."""
        with self.changing():
            steps = min(steps, self.account.planned - self.account.taken)
            self.account.taken += steps
        return steps

    @property
    def account(self) -> Account:
        return self.accounts[self.run]

    def require_room(self) -> float:
        """The ε that the other runs leave to this one."""
        others = sum(self._cost(each, each.planned) for run, each in self.accounts.items() if run != self.run)
        account = self.accounts.get(self.run)
        needed = self._cost(account, account.planned) if account and account.planned else LEAST_EPSILON
        require(
            others + needed <= self.epsilon,
            f"The privacy budget is spent: other runs on these data have taken ε = {others:.3f}, and this one needs "
            f"{needed:.3f}, of privacy.epsilon {self.epsilon:g}. That is the total over all runs. Raise it to go on.",
        )
        return self.epsilon - others

    @property
    def is_spent(self) -> bool:
        account = self.accounts.get(self.run)
        return account is not None and 0 < account.planned == account.taken

    def spent(self) -> float:
        """The ε so far, at `delta`."""
        return sum(
            self._cost(each, each.taken if run == self.run else each.planned) for run, each in self.accounts.items()
        )

    def state_dict(self) -> dict[str, Any]:
        return {run: asdict(account) for run, account in self.accounts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.accounts = {run: Account(**account) for run, account in state.items()}

    def _delta_each(self) -> float:
        return self.delta / (1 + sum(bool(each.planned) for run, each in self.accounts.items() if run != self.run))

    def _cost(self, account: Account, steps: int) -> float:
        noise, rate = account.noise_multiplier, account.rate
        return account.counts_epsilon + epsilon_of(noise, rate, steps, self._delta_each(), self.epsilon)


def sample_unit(kind: str) -> str:
    """What one sample of this kind is called."""
    return {"windows": "window", "rows": "row"}.get(kind, "sample")


@lru_cache(4096)
def epsilon_of(noise: float, rate: float, steps: int, delta: float, budget: float) -> float:
    """An upper bound for so many Gaussian steps on Poisson samples. It is precise to a share of `budget`."""
    if not steps:
        return 0.0
    with mock.patch.object(logging, "basicConfig"):  # on import, Opacus would give the root logger a handler
        from opacus.accountants import PRVAccountant  # runs without privacy need not load it

    accountant = PRVAccountant()
    accountant.history = [(noise, rate, steps)]
    try:
        with warnings.catch_warnings(action="ignore"):  # of logarithms that it does not use, and of its domain's size
            found = float(accountant.get_epsilon(delta, eps_error=min(_ACCOUNTANT_ERROR * budget, 0.1)))
    except (ValueError, RuntimeError) as error:
        raise UserError(f"The privacy accountant cannot work out ε for these settings: {error}") from error
    require(math.isfinite(found), "The privacy accountant cannot work out so large an ε. Lower privacy.epsilon.")
    return max(found, 0.0)


@lru_cache(4096)
def noise_multiplier(epsilon: float, delta: float, rate: float, steps: int, budget: float) -> float:
    """Within 0.5% of the least that keeps these steps to `epsilon`."""

    def suffices(noise: float) -> bool:
        return epsilon_of(noise, rate, steps, delta, budget) <= epsilon * (1 - 1e-9)  # sums of ε round

    require(
        epsilon > 2 * _ACCOUNTANT_ERROR * budget, "Too little of the privacy budget is left. Raise privacy.epsilon."
    )
    high = max(1.0, 4 * rate * math.sqrt(steps) / epsilon)
    while not suffices(high):
        high *= 1.25
    low = high / 1.25
    while suffices(low):  # in small strides, as the accountant needs much memory for too little noise
        high, low = low, low / 1.25
    while high > 1.005 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high
