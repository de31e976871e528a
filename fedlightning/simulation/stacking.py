"""Whether stacking clients pays. Nothing here looks at a clock, so a run repeats."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from fedlightning.federation.plan import Plan
from fedlightning.models import Classifier
from fedlightning.training.placement import group, group_costs
from fedlightning.training.settings import LocalSettings

_STACKS = {"cpu": 10, "cuda": 32}
_LEAST_CLIENTS = 32  # in a round: fewer would leave too few stacks to share among the ranks
_LEAST_FILL = {"cpu": 0.75, "cuda": 0.25}  # the share of a stack's steps that are not padding
_MOST_OPERATIONS = {"cpu": 4e6, "cuda": 1e8}  # in a batch's forward pass: a larger one keeps the device busy alone


def stack_that_pays(model: Classifier, local: LocalSettings, plan: Plan, kind: str) -> int:
    """Clients to a stack, or 1. Stacks pay for many clients of similar size whose steps are mostly overhead."""
    steps = {client: local.steps(plan.samples[client]) for client in plan.clients[0]}
    if len(steps) < _LEAST_CLIENTS:
        return 1
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(plan.batch_size, *model.shape))
    stack = _STACKS[kind]
    fill = sum(steps.values()) / (stack * sum(group_costs(group(steps, stack), steps).values()))
    return stack if fill >= _LEAST_FILL[kind] and counter.get_total_flops() <= _MOST_OPERATIONS[kind] else 1
