"""What trains a run's model: the step, in the fastest mode that suits it, or a Lightning `Trainer`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from lightning import LightningModule
from lightning.pytorch.callbacks import Callback
from torch import Tensor

from fedlightning.models import Classifier
from fedlightning.models.lightning_module import unwrapped
from fedlightning.training import heartbeat
from fedlightning.training.lightning_trainer import UNCALLED_HOOKS, LightningTrainer
from fedlightning.training.modes import ExecutionMode, build_steps
from fedlightning.training.private_trainer import PrivateTrainer, padded_width, require_suitable
from fedlightning.training.probe import Needs, needs_of, overridden
from fedlightning.training.products import Products
from fedlightning.training.resident import ResidentShards
from fedlightning.training.settings import LocalSettings
from fedlightning.training.tasks import Trainer
from fedlightning.training.trainer import LocalTrainer

log = logging.getLogger(__name__)

Outcome = tuple[int, bool, Products | None, Sequence[str]]  # a process's mode, but for its replays, and its refusals


@dataclass(frozen=True)
class TrainerChoice:
    """`width` is the batch size that the step is built for, and `callbacks` are a Trainer's. `private` is DP-SGD."""

    needs: Needs
    local: LocalSettings
    width: int
    callbacks: Sequence[Callback] = ()
    private: bool = False

    @classmethod
    def of(
        cls,
        model: Classifier,
        local: LocalSettings,
        width: int,
        callbacks: Sequence[Callback] = (),
        private: bool = False,
    ) -> "TrainerChoice":
        needs = Needs(*["is given a Trainer's callbacks"] * 3) if callbacks else needs_of(model)
        if private:
            require_suitable(model, needs)
            return cls(needs, local, padded_width(width), private=True)
        module = unwrapped(model)
        base = Classifier if module is model else LightningModule
        if needs.trainer:
            log.info("A Lightning Trainer trains each client, as the model %s.", needs.trainer)
        if overridden(module, base, "configure_optimizers"):
            log.info("The model's optimiser takes the place of local.optimizer, learning_rate and weight_decay.")
        if uncalled := overridden(module, base, *UNCALLED_HOOKS):
            log.warning(
                "The model's %s will not be called: the federation brings the data, writes the checkpoints, and "
                "tests what forward gives.",
                ", ".join(uncalled),
            )
        return cls(needs, local, width, callbacks)

    def build(
        self,
        model: Classifier,
        data: ResidentShards,
        wanted: ExecutionMode,
        extras: Mapping[str, Tensor],
        gather: Callable[[Outcome], list[Outcome]] = lambda outcome: [outcome],
    ) -> tuple[Trainer, ExecutionMode]:
        """`gather` gives all processes' outcomes. They take one mode, so that no result depends on which
        one trains a client. Only a GPU replays, which changes no result.
        """
        if self.needs.trainer:
            return LightningTrainer(model, data, self.callbacks), ExecutionMode()
        if self.private:
            wanted = wanted._replace(stack=1, replays=0)
        refusals: dict[str, None] = {}
        while True:
            heartbeat.mark("compiling the training step")
            steps = build_steps(model, self.needs, self.local, wanted, self.width, extras, self.private)
            mine = steps.mode.stack, steps.mode.compiled, steps.mode.products, steps.refusals
            stacks, compiled, products, reasons = zip(*gather(mine), strict=True)
            refusals |= dict.fromkeys(reason for each in reasons for reason in each)
            if len(set(stacks)) == len(set(compiled)) == len(set(products)) == 1:
                break
            fewest = min(products, key=[None, *get_args(Products)].index)
            wanted = wanted._replace(stack=min(stacks), compiled=all(compiled), products=fewest)
        for reason in refusals:
            log.warning("%s", reason)
        log.info("The step is %s.", steps.mode)
        return (PrivateTrainer if self.private else LocalTrainer)(model, steps, data), steps.mode
