"""Local training by a real Lightning `Trainer`, for a module with its own training step, optimiser or hooks."""

import logging
import signal
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import lightning
import torch
from lightning import LightningModule
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.callbacks import Callback, Checkpoint, ModelSummary, ProgressBar
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor, nn
from torchmetrics import Metric

from fedlightning.dataset import Split
from fedlightning.errors import require
from fedlightning.models import Classifier
from fedlightning.models.lightning_module import unwrapped
from fedlightning.strategies import Update
from fedlightning.training.placement import Group
from fedlightning.training.probe import overridden
from fedlightning.training.resident import ResidentShards
from fedlightning.training.step import mean_gradient, read_state, state_dict_of, with_extras
from fedlightning.training.tasks import Task, mark_training, seed_global_generator, training_samples

# The federation has its own data, checkpoints and test, which calls `forward` alone.
UNCALLED_HOOKS: tuple[str, ...] = ("test_step", "predict_step", "on_save_checkpoint", "on_load_checkpoint")
UNCALLED_HOOKS += tuple(f"{stage}_dataloader" for stage in ("train", "val", "test"))


class LightningTrainer:
    """Each client and round gets a new `Trainer`, with these callbacks in the state that they were given in."""

    def __init__(self, model: Classifier, data: ResidentShards, callbacks: Sequence[Callback] = ()) -> None:
        self.model, self.module, self.data = model, unwrapped(model), data
        self.callbacks = [(callback, deepcopy(callback.state_dict())) for callback in callbacks]
        for metric in (module for module in model.modules() if isinstance(module, Metric)):
            metric.distributed_available_fn = bool  # always false: the other ranks hold other clients

    def train(self, groups: Sequence[Group], tasks: Mapping[int, Task], rate: float) -> dict[int, Update]:
        with _without_advice(), torch.enable_grad():
            return {client: self._train(client, tasks[client], rate) for (client,) in groups}

    def _train(self, client: int, task: Task, rate: float) -> Update:
        local, device = task.settings, self.data.device
        x, y = training_samples(self.data, (client,), [task], len(self.model.classes))
        rng = torch.Generator(device).manual_seed(task.seed)
        loaders = [_Batches(x, y, local.epoch_size(len(y)), local.batch_size, rng)]
        if self.data.sizes[Split.VALIDATION][client] and self._validates():
            x, y = self.data.get([client], Split.VALIDATION)
            loaders.append(_Batches(x, y, len(y), local.batch_size))
        self.model.optimizer_settings = local.optimizer, local.learning_rate, local.weight_decay
        for callback, given in self.callbacks:
            callback.load_state_dict(deepcopy(given))

        terms = GradientTerms({name: value.to(device) for name, value in task.extras.items()})
        ours = _ClientRound(self.data, client, task, rate / local.learning_rate, self.model.loss_names)
        theirs = [callback for callback, _ in self.callbacks]
        trainer = lightning.Trainer(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            precision="bf16-mixed" if local.precision == "bfloat16" else None,
            plugins=[LightningEnvironment()],  # or it would take torchrun's or SLURM's ranks for its own
            max_epochs=local.epochs,
            num_sanity_val_steps=0,
            callbacks=[ours, terms, *theirs],
            logger=DummyLogger(),
            log_every_n_steps=len(loaders[0]),
            enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in theirs),
            enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in theirs),
            enable_model_summary=any(isinstance(callback, ModelSummary) for callback in theirs),
        )
        _fit(trainer, self.module.train(), loaders)
        require(
            ours.samples > 0,
            f"{type(self.module).__name__}.training_step gave no loss in a whole epoch. "
            "Return it, or pass it to manual_backward.",
        )
        losses = dict(zip(self.model.loss_names, (ours.loss_sums / ours.samples).tolist(), strict=True))
        logged = {
            name: float(value)
            for name, value in trainer.callback_metrics.items()
            if name.removeprefix("loss/") not in losses or name in losses
        }
        state, gradient = read_state(self.module).to("cpu"), mean_gradient(terms.extras, terms.steps)
        self.module.to(device)  # a Trainer leaves its module on the CPU
        self.module.trainer = None
        return Update(state, task.samples, losses, terms.steps, client, gradient, logged)

    def _validates(self) -> bool:
        """A `Classifier` always could, but need not unless something may watch its scores."""
        if not isinstance(self.module, Classifier):
            return bool(overridden(self.module, LightningModule, "validation_step"))
        hooks = [name for name in dir(LightningModule) if "validation" in name or name.startswith("configure_")]
        return bool(self.callbacks or overridden(self.module, Classifier, *hooks))


class GradientTerms(Callback):
    """FedProx's term, clipping and SCAFFOLD's correction, just before the module's `on_before_optimizer_step`."""

    def __init__(self, extras: dict[str, Tensor]) -> None:
        self.extras, self.steps = extras, 0
        self._stepped, self._left = False, torch.zeros(0)

    def on_train_start(self, trainer: lightning.Trainer, pl_module: LightningModule) -> None:
        if "gradient_sum" in self.extras:
            for optimizer in trainer.optimizers:
                optimizer.register_step_post_hook(lambda stepped, *_: self._add_later_changes(pl_module, stepped))

    @torch.no_grad()
    def on_before_optimizer_step(
        self, trainer: lightning.Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        gradients = _gradients(pl_module, optimizer)
        self._stepped |= any(gradient is not None for gradient in gradients.values())
        if self.extras:
            weights = nn.utils.parameters_to_vector(pl_module.parameters())
            flat, extras = with_extras(_flattened(gradients), weights, self.extras)
            for gradient, part in zip(gradients.values(), flat.split([p.numel() for p in gradients]), strict=True):
                if gradient is not None:
                    gradient.copy_(part.view_as(gradient))
            self.extras, self._left = extras, _flattened(gradients)

    def on_train_batch_end(self, *_: Any) -> None:
        self.steps, self._stepped = self.steps + self._stepped, False

    def _add_later_changes(self, module: LightningModule, optimizer: torch.optim.Optimizer) -> None:
        """The mean gradient leaves the client, so it must have the noise that the module's hook has added."""
        self.extras["gradient_sum"] = self.extras["gradient_sum"] + (
            _flattened(_gradients(module, optimizer)) - self._left
        )


class _ClientRound(Callback):
    """Starts the module from the task's model and seed, scales its learning rates, and sums an epoch's losses."""

    def __init__(self, data: ResidentShards, client: int, task: Task, rate_factor: float, names: Sequence[str]) -> None:
        self.data, self.client, self.task, self.rate_factor, self.names = data, client, task, rate_factor, names
        self.samples, self.loss_sums, self.backward_losses = 0, torch.zeros(0), list[Tensor]()

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: LightningModule) -> None:
        pl_module.load_state_dict(state_dict_of(pl_module, self.task.start))
        pl_module.zero_grad()
        seed_global_generator(self.data.device, self.task.seed)  # a Trainer would repeat `seed_everything`'s seed

    def on_train_start(self, trainer: lightning.Trainer, pl_module: LightningModule) -> None:
        for group in (group for optimizer in trainer.optimizers for group in optimizer.param_groups):
            group["lr"] *= self.rate_factor
        for scheduler in (config.scheduler for config in trainer.lr_scheduler_configs):
            if hasattr(scheduler, "base_lrs"):
                scheduler.base_lrs = [rate * self.rate_factor for rate in scheduler.base_lrs]

    def on_train_batch_start(self, trainer: lightning.Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        mark_training(self.data, (self.client,))
        self.backward_losses = []
        if batch_idx == 0:
            self.samples, self.loss_sums = 0, torch.zeros(len(self.names), device=self.data.device)

    def on_validation_batch_start(self, *_: Any) -> None:
        mark_training(self.data, (self.client,))

    def on_before_backward(self, trainer: lightning.Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self.backward_losses.append(loss.detach())

    def on_train_batch_end(
        self, trainer: lightning.Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = (outputs or {}).get("loss", sum(self.backward_losses) if self.backward_losses else None)
        if loss is not None:
            local = self.task.settings
            size = min(local.batch_size, local.epoch_size(self.task.samples) - batch_idx * local.batch_size)
            # `Classifier.training_step` logs the parts of its loss.
            others = [trainer.callback_metrics.get(f"loss/{name}", loss) for name in self.names[1:]]
            self.loss_sums += (
                torch.stack([value.detach().reshape(()).to(self.loss_sums) for value in (loss, *others)]) * size
            )
            self.samples += size


@dataclass(frozen=True)
class _Batches:
    """An epoch takes `count` of the samples, in the step's order for the same generator."""

    x: Tensor
    y: Tensor
    count: int
    batch_size: int
    rng: torch.Generator | None = None

    def __len__(self) -> int:
        return -(-self.count // self.batch_size)

    def __iter__(self) -> Iterator[list[Tensor]]:
        size, device = len(self.y), self.y.device
        order = (
            torch.randperm(size, generator=self.rng, device=device) if self.rng else torch.arange(size, device=device)
        )
        for rows in order[: self.count].split(self.batch_size):
            yield [self.x[rows], self.y[rows]]


def _fit(trainer: lightning.Trainer, module: LightningModule, loaders: Sequence[_Batches]) -> None:
    """A Trainer answers Ctrl-C by exiting, and by ignoring the next one."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        trainer.fit(module, loaders[0], loaders[1] if len(loaders) > 1 else None)
    except SystemExit as error:
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, handler)
        raise KeyboardInterrupt from None


def _gradients(module: nn.Module, optimizer: torch.optim.Optimizer) -> dict[Tensor, Tensor | None]:
    """Of each parameter; None for those of another optimiser."""
    stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    return {parameter: parameter.grad if parameter in stepped else None for parameter in module.parameters()}


def _flattened(gradients: Mapping[Tensor, Tensor | None]) -> Tensor:
    return torch.cat([(torch.zeros_like(p) if found is None else found).flatten() for p, found in gradients.items()])


@contextmanager
def _without_advice() -> Iterator[None]:
    """Lightning would describe the machine, and the loaders that we chose, for every client and round."""
    logger = logging.getLogger("lightning.pytorch")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "GPU available but not used|You defined a `validation_step`|The `srun`")
            warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)")
            yield
    finally:
        logger.setLevel(level)
