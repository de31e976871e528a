"""FedDynST's graphs over features, and APPNP on them (equations 4 to 13)."""

from importlib import import_module
from types import ModuleType
from unittest import mock

import torch
from torch import Tensor, nn

BINS = 16
_BIN_RANGE = 4.0  # the bins span this many standard deviations to each side; the outer two take what lies beyond


def count_pairs(windows: Tensor) -> Tensor:
    """Joint bin counts [features, bins, features, bins] of the real packets of scaled windows."""
    features = windows.shape[-1]
    packets = windows.flatten(0, 1)
    bins = ((packets[packets.any(1)] / _BIN_RANGE + 1) * BINS / 2).clamp(0, BINS - 1).int()
    counts = torch.zeros(features, BINS, features, BINS, dtype=torch.int64)
    columns = bins + BINS * torch.arange(features, dtype=torch.int32)
    for i in range(features):  # each pair once
        pairs = bins[:, i, None] * features * BINS + columns[:, i:]
        counts[i] = pairs.flatten().bincount(minlength=counts[i].numel()).view_as(counts[i])
        counts[i, :, :i] = counts[:i, :, i].permute(2, 0, 1)
    return counts


def mutual_information(counts: Tensor) -> Tensor:
    """Equation 5, in nats: [features, features] from joint bin counts."""
    joint = counts.double() / counts.sum((1, 3), keepdim=True).clamp(min=1)
    independent = joint.sum(3, keepdim=True) * joint.sum(1, keepdim=True)
    information = (torch.xlogy(joint, joint) - torch.xlogy(joint, independent)).sum((1, 3))
    return (information + information.T) / 2  # rounding must not give an edge one direction only


def static_graph(information: Tensor) -> Tensor:
    """Equation 4, with the mean over distinct pairs as the threshold. Every feature is joined to itself."""
    diagonal = torch.eye(len(information), dtype=torch.bool)
    return (information >= information[~diagonal].mean()) | diagonal


def static_propagation(graph: Tensor, layers: int, alpha: float) -> Tensor:
    """Equations 10 and 11 as one matrix P, for `windows @ P`: APPNP is linear, so this is APPNP of the identity."""
    appnp = geometric_layers().APPNP(K=layers, alpha=alpha)
    return appnp(torch.eye(len(graph), dtype=torch.float64), graph.nonzero().T).T


def geometric_layers() -> ModuleType:
    """`torch_geometric.nn`. It takes a second to import, which a trained APPNP model never needs to spend."""
    # torch-geometric 2.8 scripts a few classes on import, which torch 2.13 warns of and 2.16 cannot do.
    with mock.patch.object(torch.jit, "script", lambda unscripted: unscripted, create=True):
        return import_module("torch_geometric.nn")


def dynamic_graph(windows: Tensor, theta: Tensor, identity: Tensor, straight_through: bool) -> Tensor:
    """Equations 6 to 9: a 0/1 graph [batch, features, features] for each window. `theta` is [packets, 2f]: Θ1, Θ2.

    The `identity` matrix is an input: compiled, `torch.eye` would be worked out again for every element.
    """
    m1, m2 = torch.sigmoid(windows.mT @ theta).chunk(2, -1)  # equations 6 and 7
    scores = m1 @ m2.mT
    similarity = torch.sigmoid((scores + scores.mT) / m1.shape[-1])  # equation 8, scaled so as not to saturate
    graph = (similarity >= similarity.mean((1, 2), keepdim=True)).to(windows.dtype)  # equation 9
    if straight_through:
        graph = graph + (similarity - similarity.detach())
    return graph * (1 - identity) + identity


def propagate(windows: Tensor, graph: Tensor, layers: int, alpha: float) -> Tensor:
    """Equations 12 and 13 on [batch, packets, features]. The graph is symmetric, so it multiplies from the right."""
    scale = graph.sum(-1).rsqrt()
    damped = graph * ((1 - alpha) * scale[:, :, None] * scale[:, None, :])
    z = windows
    for _ in range(layers):
        z = z @ damped + alpha * windows
    return z


class LearnedPropagation(nn.Module):
    """APPNP with one of torch-geometric's dense layers, such as `DenseGCNConv`, in place of each averaging step."""

    def __init__(self, layer_name: str, packets: int, layers: int, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha
        self.layers = nn.ModuleList(getattr(geometric_layers(), layer_name)(packets, packets) for _ in range(layers))

    def forward(self, windows: Tensor, graph: Tensor) -> Tensor:
        """On [batch, packets, features]. The graph has its self-loops, and is one for all windows or one for each."""
        z = nodes = windows.mT
        for depth, layer in enumerate(self.layers):
            z = (1 - self.alpha) * layer(z.relu() if depth else z, graph, add_loop=False) + self.alpha * nodes
        return z.mT
