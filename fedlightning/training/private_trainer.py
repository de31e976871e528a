"""Local training by DP-SGD: the batches that `clipped_gradient` takes, and the models that can be trained so."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedlightning.errors import UserError, require
from fedlightning.models import Batch, Classifier
from fedlightning.models.classifier import batch_norm_layers
from fedlightning.strategies import Update
from fedlightning.training import secret
from fedlightning.training.clipping import PrivateBatch, clipped_gradient
from fedlightning.training.modes import Steps
from fedlightning.training.placement import Group
from fedlightning.training.probe import Needs, close, example_batch
from fedlightning.training.resident import ResidentShards
from fedlightning.training.step import Carry, Rates, mean_gradient, read_state
from fedlightning.training.tasks import PrivateSteps, Task, mark_training, training_samples

log = logging.getLogger(__name__)

_GROUPS, _LEAST_GROUP_SIZE = 4, 4


@dataclass(frozen=True)
class PrivateTrainer:
    """Trains one client after another."""

    model: Classifier
    steps: Steps
    data: ResidentShards

    @torch.no_grad()
    def train(self, groups: Sequence[Group], tasks: Mapping[int, Task], rate: float) -> dict[int, Update]:
        self.model.train()
        return {client: self._train_client(client, tasks[client], rate) for group in groups for client in group}

    def _train_client(self, client: int, task: Task, rate: float) -> Update:
        assert task.private
        x, y = training_samples(self.data, (client,), [task], len(self.model.classes))
        carry = Carry.start(task.start.to(self.data.device), len(self.model.loss_names), task.extras)
        rate *= task.private.step_scale
        rates = Rates(*(carry.steps.new_full((), value) for value in (rate, task.settings.weight_decay)))
        width, weights = self.steps.width if self.steps.fast else 1, len(task.start.weights)
        for _ in range(task.steps):
            batch = poisson_batch(x, y, task.private, width, self.model.noise_width, weights)
            # A sample that is too large for the compiled step is never cut.
            runner = self.steps.fast[0] if self.steps.fast and len(batch.y) == width else self.steps.eager
            carry = runner(carry, PrivateBatch(*(part[None] for part in batch)), rates)
            mark_training(self.data, (client,))
        return Update(
            carry.state.to("cpu"), task.samples, {}, task.steps, client, mean_gradient(carry.extras, task.steps)
        )


def poisson_batch(
    x: Tensor, y: Tensor, steps: PrivateSteps, least_size: int, noise_width: int, weights: int
) -> PrivateBatch:
    """One step's secret sample and noise. An empty sample is all padding, and still gets its noise."""
    taken = secret.chosen(len(y), 1 / steps.per_epoch)
    rows = nn.functional.pad(taken, (0, max(0, least_size - len(taken)))).to(x.device)
    is_real = rows < len(y) - steps.public_samples
    mask = torch.where(is_real, 1 / steps.mean_size, steps.public_weight / steps.mean_size).to(x.dtype)
    mask[len(taken) :] = 0
    clip_norm = torch.where(is_real, steps.clip_norm, math.inf).to(x.dtype)
    gradient_noise = secret.normal(weights).to(x) * (steps.noise_multiplier * steps.clip_norm / steps.mean_size)
    noise = secret.uniform(len(rows), noise_width).to(x)
    return PrivateBatch(x.index_select(0, rows), y[rows], mask, noise, clip_norm, gradient_noise)


def padded_width(batch_size: int) -> int:
    """A size that about one Poisson sample in 200 exceeds."""
    return math.ceil((batch_size + 2.5 * math.sqrt(batch_size)) / 8) * 8


class _GroupNorm(nn.GroupNorm):
    """In plain operations, as torch's own fails under `vmap` for maps whose channels lie last."""

    def forward(self, x: Tensor) -> Tensor:
        groups, within = x.unflatten(1, (self.num_groups, -1)), list(range(2, x.ndim + 1))
        centred = groups - groups.mean(within, keepdim=True)
        x = (centred * (centred.square().mean(within, keepdim=True) + self.eps).rsqrt()).flatten(1, 2)
        each_channel = (-1, *[1] * (x.ndim - 2))
        return x * self.weight.view(each_channel) + self.bias.view(each_channel) if self.affine else x


def replace_batch_norm(model: nn.Module) -> None:
    """By group norm. Batch norm mixes the samples of a batch, and keeps their means."""
    layers = set(map(id, batch_norm_layers(model)))
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if id(layer) in layers:
                channels, affine = vars(layer)["num_features"], vars(layer)["affine"]
                groups = _GROUPS if channels % _GROUPS == 0 and channels >= _GROUPS * _LEAST_GROUP_SIZE else 1
                setattr(parent, name, _GroupNorm(groups, channels, affine=affine))


def require_suitable(model: Classifier, needs: Needs) -> None:
    """Refuses a model that cannot be trained sample by sample, and says so if that changes its loss."""
    require(
        not batch_norm_layers(model),
        "The model has batch norm, which tells of the samples. Give privacy.epsilon in the federation's own settings "
        "too, so that all clients use group norm in its place.",
    )
    require(
        not needs.eager,
        f"Privacy needs each sample's own gradient, which cannot be had, as the model {needs.eager}. "
        "Write it as a Classifier whose loss is a pure function of its batch (docs/privacy.md).",
    )
    batch, before = example_batch(model.train(), 4, seed=0), [value.clone() for value in model.buffers()]
    with torch.no_grad():
        together = model.loss(batch)[0]
        require(
            all(map(torch.equal, before, model.buffers())),
            "The model changes its buffers in training, and they would tell of the samples. Remove them for privacy.",
        )
        apart = torch.stack([model.loss(Batch(*(part[None] for part in row)))[0] for row in zip(*batch, strict=True)])
    try:
        state = read_state(model)
        with torch.no_grad():
            clipped_gradient(model)(state, PrivateBatch(*batch, batch.mask, state.weights))
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Privacy needs each sample's own gradient, but the model fails under vmap: {reason}"
        ) from error
    if not close([apart.mean()], [together], 1e-5):
        log.warning(
            "The model's loss compares the samples of a batch, as FedDynST's mutual information does. "
            "Under privacy each sample is a batch of its own, so such terms drop out."
        )
