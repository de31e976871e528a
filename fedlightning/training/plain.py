"""Local training of a LightningModule that is not ours, by its own `training_step` and `configure_optimizers`."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.core.optimizer import _configure_optimizers, _configure_schedulers_automatic_opt
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor, nn

from fedlightning.errors import require
from fedlightning.models.foreign import Foreign
from fedlightning.strategies import Update
from fedlightning.training.placement import Group
from fedlightning.training.resident import ResidentShards
from fedlightning.training.step import mean_gradient, read_state, state_dict_of, with_extras
from fedlightning.training.tasks import Task, begin, mark_training


@dataclass(frozen=True)
class PlainTrainer:
    model: Foreign
    data: ResidentShards

    def train(self, groups: Sequence[Group], tasks: Mapping[int, Task], rate: float) -> dict[int, Update]:
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.filterwarnings("ignore", r"You are trying to `self\.log\(\)`")  # there is no Trainer to log to
            return {client: self._train(client, tasks[client], rate) for (client,) in groups}

    def _train(self, client: int, task: Task, rate: float) -> Update:
        module, local, device = self.model.train().module, task.settings, self.data.device
        x, y = begin(self.data, (client,), [task], len(self.model.classes))
        module.load_state_dict(state_dict_of(module, task.start))
        optimizer, schedulers = self._optimizer(rate / local.learning_rate)
        extras = {name: value.to(device) for name, value in task.extras.items()}
        rng, count, steps = torch.Generator(device).manual_seed(task.seed), local.epoch_size(len(y)), 0
        arguments = min(2, len(inspect.signature(module.training_step).parameters))

        for epoch in range(local.epochs):
            total = x.new_zeros(())
            for index, rows in enumerate(
                torch.randperm(len(y), generator=rng, device=device)[:count].split(local.batch_size)
            ):
                mark_training(self.data, (client,))
                with torch.autocast(device.type, torch.bfloat16, enabled=local.precision == "bfloat16"):
                    found: Any = module.training_step(*([x[rows], y[rows]], index)[:arguments])
                if found is None:  # Lightning's way to skip a batch
                    continue
                loss = found["loss"] if isinstance(found, Mapping) else found
                module.zero_grad()
                loss.backward()
                extras = _adjust_gradients(module, extras)
                optimizer.step()
                total, steps = total + loss.detach() * len(rows), steps + 1
                _advance(schedulers, "step", steps)
            _advance(schedulers, "epoch", epoch + 1)
        losses = dict.fromkeys(self.model.loss_names, float(total) / count)
        return Update(read_state(module).to("cpu"), len(y), losses, steps, client, mean_gradient(extras, steps))

    def _optimizer(self, factor: float) -> tuple[torch.optim.Optimizer, list[LRSchedulerConfig]]:
        """The module's own, with its learning rates times the schedule's factor."""
        configured: Any = self.model.module.configure_optimizers()
        optimizers, schedulers, _ = _configure_optimizers(configured)
        require(len(optimizers) == 1, f"configure_optimizers gives {len(optimizers)} optimisers; it must give one.")
        configs = _configure_schedulers_automatic_opt(schedulers, monitor="loss")
        for group in optimizers[0].param_groups:
            group["lr"] *= factor
        for scheduler in (config.scheduler for config in configs if hasattr(config.scheduler, "base_lrs")):
            scheduler.base_lrs = [rate * factor for rate in scheduler.base_lrs]
        return optimizers[0], [config for config in configs if not config.reduce_on_plateau]


def _advance(schedulers: list[LRSchedulerConfig], interval: str, count: int) -> None:
    for config in schedulers:
        if config.interval == interval and count % config.frequency == 0:
            config.scheduler.step()  # type: ignore[call-arg]


@torch.no_grad()
def _adjust_gradients(module: nn.Module, extras: dict[str, Tensor]) -> dict[str, Tensor]:
    if not extras:
        return extras
    parameters = list(module.parameters())
    flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
    flat, extras = with_extras(flat, nn.utils.parameters_to_vector(parameters), extras)
    for parameter, gradient in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        if parameter.grad is not None:
            parameter.grad.copy_(gradient.view_as(parameter))
    return extras
