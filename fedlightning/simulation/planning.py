"""What a run will do, and which path suits that work. Nothing here looks at a clock, so a run repeats."""

from collections.abc import Sequence

import torch
from torch.utils.flop_counter import FlopCounterMode

from fedlightning.dataset import Split
from fedlightning.federation.records import Plan
from fedlightning.models import Classifier
from fedlightning.seeds import Purpose, generator
from fedlightning.strategies import Strategy
from fedlightning.training.placement import group, group_costs
from fedlightning.training.resident import Shard
from fedlightning.training.settings import LocalSettings

STEPS_WORTH_COMPILING = 2000
_STACKS = {"cpu": 10, "cuda": 32}
_LEAST_CLIENTS = 32  # in a round: fewer would leave too few stacks to share among the ranks
_LEAST_FILL = {"cpu": 0.75, "cuda": 0.25}  # the share of a stack's steps that are not padding
_MOST_OPERATIONS = {"cpu": 4e6, "cuda": 1e8}  # in a batch's forward pass: a larger one keeps the device busy alone


def make_plan(
    shards: Sequence[Shard],
    strategy: Strategy,
    local: LocalSettings,
    rounds: int,
    participation: float,
    seed: int,
    patience: int | None = None,
) -> Plan:
    """Draw every round's clients, from those that have training samples."""
    sizes = [shard.size(Split.TRAIN) for shard in shards]
    able = [client for client, size in enumerate(sizes) if size]
    draws = [generator(seed, Purpose.CLIENT_DRAW, number) for number in range(1, rounds + 1)]
    clients = [strategy.choose(able, participation, rng) for rng in draws]
    workloads = [strategy.assign(chosen, {}) for chosen in clients]
    steps = [sum(local.under(work, sizes[c]).steps(sizes[c]) for c, work in each.items()) for each in workloads]
    set_sizes = [local.under(work, sizes[client]).batch_size for client, work in workloads[0].items() if work]
    # Rounded up, the size is the same for runs with slightly other clients, which then share a compiled step.
    return Plan(clients, steps, -(-max(set_sizes) // 8) * 8 if set_sizes else local.batch_size, patience)


def can_stack(model: Classifier, strategy: Strategy, plan: Plan) -> bool:
    """A stack pads short batches to one width, which a strategy's own batch sizes might exceed."""
    return model.ignores_padding and not any(strategy.assign(plan.clients[0], {}).values())


def stack_that_pays(model: Classifier, shards: Sequence[Shard], local: LocalSettings, plan: Plan, kind: str) -> int:
    """Clients to a stack, or 1. Stacks pay for many clients of similar size whose steps are mostly overhead."""
    steps = {client: local.steps(shards[client].size(Split.TRAIN)) for client in plan.clients[0]}
    if len(steps) < _LEAST_CLIENTS:
        return 1
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(plan.batch_size, *model.shape))
    stack = _STACKS[kind]
    fill = sum(steps.values()) / (stack * sum(group_costs(group(steps, stack), steps).values()))
    return stack if fill >= _LEAST_FILL[kind] and counter.get_total_flops() <= _MOST_OPERATIONS[kind] else 1
