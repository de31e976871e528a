"""The networks as a user of torch would write them from the papers. They need torch alone."""

import math

import torch
from torch import Tensor, nn

from tests.models.plain_feddynst import PlainFedDynST


class Lucid(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.convolution, self.output = nn.Conv1d(features, 64, 3), nn.Linear(64, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.convolution(x.mT).amax(-1).relu())

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(self(x)[:, 0], y.float())


class RBTNet(nn.Module):
    def __init__(self, columns: int, classes: int) -> None:
        super().__init__()
        self.side = math.ceil(math.sqrt(columns))
        steps = math.ceil(self.side / 2)
        self.stem = _convolution(1)
        self.blocks = nn.ModuleList(nn.Sequential(_convolution(16), nn.ReLU(), _convolution(16)) for _ in range(4))
        self.lstm = nn.LSTM(16 * steps, 128, batch_first=True, bidirectional=True)
        encoder = nn.TransformerEncoderLayer(96, 6, 192, dropout=0.0, batch_first=True, norm_first=True)
        self.head = nn.Sequential(
            nn.Linear(256, 96), encoder, nn.Flatten(), nn.Dropout(0.5), nn.Linear(96 * steps, classes)
        )

    def forward(self, x: Tensor) -> Tensor:
        maps = self.stem(nn.functional.pad(x, (0, self.side**2 - x.shape[1])).view(-1, 1, self.side, self.side))
        maps = maps.contiguous(memory_format=torch.channels_last).relu()
        for block in self.blocks:
            maps = (maps + block(maps)).relu()
        rows = nn.functional.max_pool2d(maps, 2, ceil_mode=True).permute(0, 2, 3, 1).flatten(2)
        return self.head(self.lstm(rows)[0])

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self(x), y)


class FedDynST(nn.Module):
    def __init__(self, static_graph: Tensor) -> None:
        super().__init__()
        self.network = PlainFedDynST(static_graph)
        self.loss = self.network.loss

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)[0][:, None]


class Ours(nn.Module):
    """One of fedlightning's own models behind the same two methods."""

    def __init__(self, name: str, settings: dict, state: dict) -> None:
        from fedlightning import models

        super().__init__()
        self.network, self.batch = getattr(models, name)(**settings), models.Batch
        self.network.load_state_dict(state)

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        noise = torch.rand(len(x), self.network.noise_width, device=x.device)
        return self.network.loss(self.batch(x, y, x.new_ones(len(x)), noise))[0]


def plain(work: dict) -> nn.Module:
    settings = work["settings"]
    if work["model"] == "FedDynST":
        return FedDynST(work["static_graph"])
    if work["model"] == "LucidCNN":
        return Lucid(settings["shape"][1])
    return RBTNet(settings["shape"][0], len(settings["classes"]))


def _convolution(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16))
