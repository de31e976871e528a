"""The networks that FedDynST is compared with."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedlightning.errors import require
from fedlightning.models.classifier import Classifier, packet_spans, perceptron, with_zero_logit


class LucidCNN(Classifier):
    """LUCID's network: filters over a few packets and all features, ReLU, the maximum over time, one logit.

    Args:
        shape: Packets and features of a window.
        classes: `benign`, then `attack` or the attack types.
        filters: 64 in LUCID, 256 in FLAD.
        kernel: The packets that a filter spans.
    """

    def __init__(self, shape: Sequence[int], classes: Sequence[str], filters: int = 64, kernel: int = 3) -> None:
        super().__init__(shape, classes)
        self.save_hyperparameters()
        self.require_windows(kernel)
        self.require_sizes("filters")
        self.kernel = kernel
        self.convolution, self.output = nn.Linear(kernel * shape[1], filters), nn.Linear(filters, len(classes) - 1)

    def forward(self, windows: Tensor) -> Tensor:
        spans, filters = packet_spans(windows, self.kernel), self.convolution.weight
        strongest = _Strongest.apply(spans, filters)[0] if self.training else (spans @ filters.T).amax(1)
        return with_zero_logit(self.output((strongest + self.convolution.bias).relu()))


class _Strongest(torch.autograd.Function):
    """Each filter's maximum over spans [batch, steps, width], and the row of the span that gave it.

    A filter's gradient comes from that span alone. Autograd would multiply all the others by zero.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(spans: Tensor, filters: Tensor) -> tuple[Tensor, Tensor]:
        responses = spans @ filters.T
        strongest = responses.amax(1)
        rows = torch.arange(spans.shape[0] * spans.shape[1], dtype=torch.int32, device=spans.device)
        return strongest, torch.where(responses == strongest[:, None], rows.view(spans.shape[0], -1, 1), 0).amax(1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs, output[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, Tensor]:
        spans, filters, rows = ctx.saved_tensors
        flat, weighted, to_spans = spans.flatten(0, 1), gradient[..., None], None
        if ctx.needs_input_grad[0]:
            to_spans = torch.zeros_like(flat).index_add(0, rows.flatten(), (weighted * filters).flatten(0, 1))
            to_spans = to_spans.view_as(spans)
        return to_spans, (nn.functional.embedding(rows, flat) * weighted).sum(0)


class MLP(Classifier):
    """FLAD's perceptron: two hidden layers on a flattened window or a table row.

    Args:
        shape: The shape of a sample.
        classes: The names of the classes.
        hidden: The width of both hidden layers.
    """

    def __init__(self, shape: Sequence[int], classes: Sequence[str], hidden: int = 32) -> None:
        super().__init__(shape, classes)
        self.save_hyperparameters()
        self.require_sizes("hidden")
        self.layers = perceptron(math.prod(shape), hidden, len(classes) - 1)

    def forward(self, x: Tensor) -> Tensor:
        return with_zero_logit(self.layers(x.flatten(1)))


class FedDDoS(Classifier):
    """A reconstruction of FedDDoS (Zainudin et al. 2022): Pearson feature selection, a residual CNN, a perceptron.

    Args:
        shape: Packets and features of a window.
        classes: `benign`, then `attack` or the attack types.
        keep: The share of the features that stays: those most correlated with the label, over all training packets.
        channels: The convolutions' channels.
        hidden: The width of the perceptron's two hidden layers.
    """

    selected: Tensor

    def __init__(
        self, shape: Sequence[int], classes: Sequence[str], keep: float = 0.5, channels: int = 32, hidden: int = 32
    ) -> None:
        super().__init__(shape, classes)
        self.save_hyperparameters()
        self.require_windows(kernel=1)
        self.require_sizes("channels", "hidden")
        require(0 < keep <= 1, f"model.keep is {keep}; it must be above 0, up to 1.")
        kept = math.ceil(keep * shape[1])
        self.register_buffer("selected", torch.arange(kept))
        self.convolutions = nn.ModuleList(nn.Linear(3 * width, channels) for width in (kept, channels, channels))
        self.layers = perceptron(channels, hidden, len(classes) - 1)

    def forward(self, windows: Tensor) -> Tensor:
        def convolve(index: int, z: Tensor) -> Tensor:
            return self.convolutions[index](packet_spans(nn.functional.pad(z, (0, 0, 1, 1)), 3))

        z = convolve(0, windows.index_select(2, self.selected)).relu()
        z = (z + convolve(2, convolve(1, z).relu())).relu()
        return with_zero_logit(self.layers(z.amax(1)))

    def summarise(self, x: Tensor, y: Tensor) -> Tensor:
        """For each feature, the sums of 1, x, y, x² and xy over the real packets. y is 1 for any attack, so y² is y."""
        real = x.any(2)
        values = x[real].double()
        labels = (y > 0)[:, None].expand_as(real)[real].double()[:, None].expand_as(values)
        return torch.stack([torch.ones_like(values), values, labels, values.square(), values * labels]).sum(1)

    def absorb(self, counts: Tensor) -> None:
        _, x, y, xx, xy = counts / counts[0]
        correlation = ((xy - x * y) / ((xx - x * x) * (y - y * y)).sqrt()).nan_to_num(0, 0, 0)
        strongest = correlation.abs().argsort(descending=True, stable=True)
        self.selected.copy_(strongest[: len(self.selected)].sort().values)
