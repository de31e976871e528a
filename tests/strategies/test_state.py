"""A strategy's state across a checkpoint, which holds no code."""

import io
import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fedlightning.errors import UserError
from fedlightning.strategies import FedAvg, FedAvgM
from fedlightning.strategies.state import restore_state, stored_state
from tests.strategies.test_strategies import state, update


@dataclass(frozen=True)
class Record:
    seen: Counter


class Holder(FedAvgM):
    def __init__(self, **attributes):
        vars(self).update(attributes)


def resumed(before, after):
    torch.save(stored_state(before), content := io.BytesIO())
    restore_state(after, torch.load(io.BytesIO(content.getvalue()), weights_only=True))
    return after


def test_the_attributes_of_a_strategy_without_a_state_dict_survive():
    values = {"a": {3: [state(1, mean=2.0), None]}, "b": np.arange(3.0), "c": (np.float64(0.5), "text"), "d": {1}}
    values |= {
        "e": Record(Counter("aab")),
        "f": deque([update([1])], 3),
        "g": defaultdict(list, x=[1]),
        "momentum": 2.0,
    }
    settings = {"function": print, "other": lambda: 1, "path": Path("a")}
    after = resumed(Holder(**values, **settings), Holder(**settings))
    assert repr({name: getattr(after, name) for name in values}) == repr(values)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, lambda rng: rng.random()),
        (random.Random, lambda rng: rng.random()),
        (lambda seed: torch.Generator().manual_seed(seed), lambda rng: torch.rand((), generator=rng)),
    ],
)
def test_a_generator_goes_on_where_it_was(make, draw):
    before = Holder(rng=make(1))
    draw(before.rng)
    after = resumed(before, Holder(rng=make(1)))
    assert draw(after.rng) == draw(before.rng)


def test_an_optimiser_stays_tied_to_its_parameter():
    def new():
        weights = torch.zeros(1, requires_grad=True)
        return Holder(weights=weights, optimizer=torch.optim.SGD([weights], 1, momentum=0.5))

    def step(holder):
        holder.weights.grad = torch.ones(1)
        holder.optimizer.step()
        return holder

    assert step(resumed(step(new()), new())).weights.item() == -2.5


def test_state_that_no_checkpoint_can_hold_refuses_the_resume_by_name():
    with pytest.raises(UserError, match=r"Holder\.tally has changed.*state_dict"):
        resumed(Holder(tally=SimpleNamespace(count=3)), Holder(tally=SimpleNamespace(count=0)))


def test_a_strategys_own_state_dict_is_all_that_is_stored():
    class Explicit(FedAvg):
        def __init__(self, count):
            self.tally = SimpleNamespace(count=count)

        def state_dict(self):
            return {"count": self.tally.count}

        def load_state_dict(self, state):
            self.tally.count = state["count"]

    assert stored_state(Explicit(3)) == {"count": 3}
    assert resumed(Explicit(3), Explicit(0)).tally.count == 3
