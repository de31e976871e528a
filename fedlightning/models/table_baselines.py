"""The recurrent networks that FL-RBTNet is compared with. Its paper gives no sizes, so these are reconstructions."""

from collections.abc import Sequence

from torch import Tensor, nn

from fedlightning.models.classifier import Classifier, as_squares, square_side


class _Recurrent(Classifier):
    """Reads the rows of a sample's square in turn, as `RBTNet` does, and classifies the last state."""

    def build(self, cell: type[nn.RNNCell | nn.LSTMCell | nn.GRUCell], hidden: int, channels: int = 0) -> None:
        self.side = square_side(self.shape)
        self.front: nn.Module = nn.Identity()
        if channels:
            self.front = nn.Sequential(nn.Conv2d(1, channels, 3, padding=1), nn.ReLU())
        # Cells compile; torch's whole-sequence layers do not.
        self.cell, self.output = cell(self.side * (channels or 1), hidden), nn.Linear(hidden, len(self.classes))

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = self.front(as_squares(x, self.side)[:, None]).transpose(1, 2).flatten(2).unbind(1)
        zeros = first.new_zeros(len(first), self.cell.hidden_size)  # the cell's own zeros do not go through vmap
        state = self.cell(first, (zeros, zeros) if isinstance(self.cell, nn.LSTMCell) else zeros)
        for row in rest:
            state = self.cell(row, state)
        return self.output(state[0] if isinstance(state, tuple) else state)


class RNN(_Recurrent):
    """A plain recurrent network.

    Args:
        shape: The shape of a sample.
        classes: The names of the classes.
        hidden: The size of its state.
    """

    cell_type: type[nn.RNNCell | nn.LSTMCell] = nn.RNNCell

    def __init__(self, shape: Sequence[int], classes: Sequence[str], hidden: int = 128) -> None:
        super().__init__(shape, classes)
        self.save_hyperparameters()
        self.require_sizes("hidden")
        self.build(self.cell_type, hidden)


class LSTM(RNN):
    """An LSTM in one direction, with the settings of `RNN`."""

    cell_type = nn.LSTMCell


class CNNGRU(_Recurrent):
    """One 3×3 convolution, then a GRU.

    Args:
        shape: The shape of a sample.
        classes: The names of the classes.
        hidden: The size of the GRU's state.
        channels: The convolution's channels.
    """

    def __init__(self, shape: Sequence[int], classes: Sequence[str], hidden: int = 128, channels: int = 16) -> None:
        super().__init__(shape, classes)
        self.save_hyperparameters()
        self.require_sizes("hidden", "channels")
        self.build(nn.GRUCell, hidden, channels)
