"""FL-RBTNet's classifier (section 3.2): a ResNet, a BiLSTM and a Transformer encoder layer over a table row."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedlightning.errors import require
from fedlightning.models.classifier import Batch, Classifier, as_squares, drop_out, square_side


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, convolutions: int) -> None:
        super().__init__()
        layers = [layer for _ in range(convolutions) for layer in _convolution(channels, channels)]
        self.body = nn.Sequential(*layers[:-1])  # the last ReLU follows the sum

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.body(x))


class ResNet(nn.Module):
    """Squares [batch, side, side] → the rows of the pooled map [batch, ⌈side/2⌉, ⌈side/2⌉ · channels]."""

    def __init__(self, channels: int, blocks: int, convolutions: int) -> None:
        super().__init__()
        self.stem, *after_stem = _convolution(1, channels)
        residual = [ResidualBlock(channels, convolutions) for _ in range(blocks)]
        self.body = nn.Sequential(*after_stem, *residual, nn.MaxPool2d(2, ceil_mode=True))

    def forward(self, squares: Tensor) -> Tensor:
        # Channels last in memory is the layout that oneDNN and cuDNN convolve without copying.
        maps = self.stem(squares[:, None]).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        return self.body(maps).permute(0, 2, 3, 1).flatten(2)


class BiLSTM(nn.Module):
    """[batch, steps, width] → [batch, steps, 2 · hidden], as `nn.LSTM` computes it.

    `nn.LSTM` itself neither compiles nor goes through `torch.func` on a GPU.
    """

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.from_input = nn.ModuleList(nn.Linear(width, 4 * hidden) for _ in range(2))
        self.from_state = nn.ModuleList(nn.Linear(hidden, 4 * hidden, bias=False) for _ in range(2))
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(hidden**-0.5), hidden**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        forwards = self._run(self.from_input[0](x).unbind(1), self.from_state[0])
        backwards = self._run(self.from_input[1](x).unbind(1)[::-1], self.from_state[1])[::-1]
        return torch.cat([torch.stack(forwards, 1), torch.stack(backwards, 1)], -1)

    @staticmethod
    def _run(steps: Sequence[Tensor], from_state: nn.Module) -> list[Tensor]:
        states: list[Tensor] = []
        cell: Tensor | float = 0.0
        for gates in steps:
            admit, keep, candidate, emit = (gates + from_state(states[-1]) if states else gates).chunk(4, -1)
            remembered = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
            states.append(emit.sigmoid() * remembered.tanh())
            cell = remembered
        return states


class RBTNet(Classifier):
    """FL-RBTNet's classifier of attack types. A sample is zero-padded to a square, whose rows are the steps.

    Args:
        shape: The shape of an encoded sample.
        classes: The names of the classes.
        resnet: Use the residual convolutions.
        bilstm: Use the bidirectional LSTM.
        transformer: Use the Transformer encoder layer.
        channels: The ResNet's channels.
        blocks: Its residual blocks.
        convolutions: The convolutions in each block.
        hidden: The LSTM's hidden size in each direction.
        heads: The attention heads; they must divide `width`.
        width: The Transformer's width.
        dropout: The dropout rate before the output layer.
        class_balance: Weigh a class's loss by its share of all training samples to the power of minus this:
            0 weighs samples equally, 1 weighs classes equally.
    """

    def __init__(
        self,
        shape: Sequence[int],
        classes: Sequence[str],
        resnet: bool = True,
        bilstm: bool = True,
        transformer: bool = True,
        channels: int = 16,
        blocks: int = 4,
        convolutions: int = 2,
        hidden: int = 128,
        heads: int = 6,
        width: int = 96,
        dropout: float = 0.5,
        class_balance: float = 0.0,
    ) -> None:
        super().__init__(shape, classes)
        self.save_hyperparameters()
        self.require_sizes("channels", "blocks", "convolutions", "hidden", "heads", "width")
        require(width % heads == 0, f"model.heads is {heads}; it must divide model.width, which is {width}.")
        require(0 <= dropout < 1, f"model.dropout is {dropout}; it must be at least 0 and below 1.")
        require(0 <= class_balance <= 1, f"model.class_balance is {class_balance}; it must lie between 0 and 1.")
        self.dropout, self.class_balance = dropout, class_balance
        self.side = steps = step_width = square_side(shape)
        self.body = nn.Sequential()
        if resnet:
            self.body.add_module("resnet", ResNet(channels, blocks, convolutions))
            steps = math.ceil(steps / 2)
            step_width = steps * channels
        if bilstm:
            self.body.add_module("bilstm", BiLSTM(step_width, hidden))
            step_width = 2 * hidden
        if transformer:
            self.body.add_module("projection", nn.Linear(step_width, width))
            layer = nn.TransformerEncoderLayer(width, heads, 2 * width, dropout=0.0, batch_first=True, norm_first=True)
            self.body.add_module("transformer", layer)
            step_width = width
        self.noise_width = steps * step_width
        self.output = nn.Linear(self.noise_width, len(classes))
        self.register_buffer("class_weights", torch.ones(len(classes)))

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        return self.output(drop_out(self.body(as_squares(x, self.side)).flatten(1), noise, self.dropout))

    def loss(self, batch: Batch) -> tuple[Tensor, ...]:
        errors = nn.functional.cross_entropy(self(batch.x, batch.noise), batch.y, reduction="none")
        return self.mean_errors(errors, batch)


def _convolution(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
