"""FedDynST's detector (equations 4 to 21): APPNP on a static and a dynamic graph of features, then a 1-D CNN."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from fedlightning.errors import require
from fedlightning.models import graphs
from fedlightning.models.classifier import (
    Batch,
    Classifier,
    cross_entropies,
    drop_out,
    masked_mean,
    packet_spans,
    with_zero_logit,
)


class GraphLayer(nn.Module):
    """Equations 4 to 17 on windows [batch, packets, features]."""

    information: Tensor
    propagation: Tensor
    identity: Tensor

    def __init__(self, shape: Sequence[int], embedding: int, layers: int, alpha: float, straight_through: bool) -> None:
        super().__init__()
        packets, features = shape
        self.layers, self.alpha, self.straight_through = layers, alpha, straight_through
        bound = packets**-0.5
        self.theta = nn.Parameter(torch.empty(packets, 2 * embedding).uniform_(-bound, bound))
        self.critic = nn.Parameter(torch.empty(packets, packets).uniform_(-bound, bound) / features)
        self.register_buffer("information", torch.zeros(features, features))
        self.register_buffer("propagation", torch.eye(features))
        self.register_buffer("identity", torch.eye(features), persistent=False)

    def set_static_graph(self, pair_counts: Tensor) -> None:
        information = graphs.mutual_information(pair_counts)
        self.information.copy_(information)
        self.propagation.copy_(self.static_matrix(graphs.static_graph(information)))

    def static_matrix(self, graph: Tensor) -> Tensor:
        """What `propagation` holds for this static graph."""
        return graphs.static_propagation(graph, self.layers, self.alpha)

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """The static and the dynamic branch's outputs, each shaped like the windows."""
        graph = graphs.dynamic_graph(windows, self.theta, self.identity, self.straight_through)
        return windows @ self.propagation, graphs.propagate(windows, graph, self.layers, self.alpha)

    def information_loss(self, static: Tensor, dynamic: Tensor, mask: Tensor) -> Tensor:
        """Equations 16 and 17. A window's negative partner is the unmasked window before it, cyclically."""
        count = mask.sum().long()
        previous = (torch.arange(len(mask), device=mask.device) - 1) % count
        # The critic weighs each pair of packets. Multiplying by it first would transpose the whole batch.
        products = dynamic @ torch.cat([static, static[previous]], 1).mT
        joint, shuffled = torch.sigmoid((products.unflatten(2, (2, -1)) * self.critic[:, None]).sum((1, 3))).unbind(1)
        return (masked_mean(shuffled.exp(), mask).log() - masked_mean(joint, mask)) * (count > 1)


class LearnedGraphLayer(GraphLayer):
    """The same two graphs, each under a stack of torch-geometric's GCN or GAT layers in place of APPNP."""

    def __init__(
        self, shape: Sequence[int], embedding: int, layers: int, alpha: float, straight_through: bool, kind: str
    ) -> None:
        super().__init__(shape, embedding, layers, alpha, straight_through)
        self.static, self.dynamic = (
            graphs.LearnedPropagation(f"Dense{kind.upper()}Conv", shape[0], layers, alpha) for _ in range(2)
        )

    def static_matrix(self, graph: Tensor) -> Tensor:
        return graph

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        graph = graphs.dynamic_graph(windows, self.theta, self.identity, self.straight_through)
        return self.static(windows, self.propagation), self.dynamic(windows, graph)


class TemporalHead(nn.Module):
    """Equations 18 and 19: convolution over packets, maximum over time, two linear layers.

    Gives a logit for each class but the first.
    """

    def __init__(
        self, features: int, channels: int, kernel: int, hidden: int, dropout: float, outputs: int = 1
    ) -> None:
        super().__init__()
        self.kernel, self.dropout = kernel, dropout
        self.convolution = nn.Linear(kernel * features, channels)
        self.hidden = nn.Linear(channels, hidden)
        self.output = nn.Linear(hidden, outputs)

    def forward(self, z: Tensor, noise: Tensor | None) -> Tensor:
        pooled = self.convolution(packet_spans(z, self.kernel)).amax(1).relu()
        return self.output(drop_out(self.hidden(pooled).relu(), noise, self.dropout))


class FedDynST(Classifier):
    """FedDynST's DDoS detector for flow windows.

    Args:
        shape: Packets and features of a window.
        classes: `benign`, then `attack` or the attack types.
        eta: The dynamic branch's share of the graph output, η in equation 14.
        mu: The weight of the mutual-information loss, μ in equation 21.
        alpha: APPNP's share of the input in each layer, α in equations 11 and 13.
        layers: APPNP's layers.
        embedding: The width f of equations 6 and 7.
        straight_through: Let gradients pass equation 9's threshold. As printed, Θ never learns.
        graphs: Use the graph layer. Without it there is no mutual-information loss either.
        channels: The convolution's output channels.
        kernel: The packets that the convolution spans.
        hidden: The width of the hidden linear layer.
        dropout: The dropout rate after that layer.
        propagation: The paper's `appnp`, or torch-geometric's `gcn` or `gat` layers in place of its averaging steps.
    """

    loss_names = ("total", "cross_entropy", "mutual_information")
    eta: Tensor
    mu: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        classes: Sequence[str],
        eta: float = 0.3,
        mu: float = 0.1,
        alpha: float = 0.3,
        layers: int = 3,
        embedding: int = 16,
        straight_through: bool = True,
        graphs: bool = True,
        channels: int = 64,
        kernel: int = 3,
        hidden: int = 64,
        dropout: float = 0.5,
        propagation: Literal["appnp", "gcn", "gat"] = "appnp",
    ) -> None:
        super().__init__(shape, classes)
        self.save_hyperparameters()
        self.require_windows(kernel)
        self.require_sizes("layers", "embedding", "channels", "hidden")
        for name, share in {"eta": eta, "mu": mu, "alpha": alpha}.items():
            require(0 <= share <= 1, f"model.{name} is {share}; it must lie between 0 and 1.")
        require(0 <= dropout < 1, f"model.dropout is {dropout}; it must be at least 0 and below 1.")
        require(propagation in ("appnp", "gcn", "gat"), f"model.propagation is {propagation}; give appnp, gcn or gat.")
        self.noise_width = hidden
        self.head = TemporalHead(shape[1], channels, kernel, hidden, dropout, len(classes) - 1)
        self.graph_layer: GraphLayer | None = None
        if graphs and propagation == "appnp":
            self.graph_layer = GraphLayer(shape, embedding, layers, alpha, straight_through)
        elif graphs:
            self.graph_layer = LearnedGraphLayer(shape, embedding, layers, alpha, straight_through, propagation)
        # As tensors, new values need no new compiled step.
        self.register_buffer("eta", torch.tensor(eta), persistent=False)
        self.register_buffer("mu", torch.tensor(mu), persistent=False)

    def forward(self, windows: Tensor) -> Tensor:
        z = windows if self.graph_layer is None else self._mix(*self.graph_layer(windows))
        return with_zero_logit(self.head(z, None))

    def loss(self, batch: Batch) -> tuple[Tensor, ...]:
        z, information = batch.x, batch.x.new_zeros(())
        if self.graph_layer is not None:
            static, dynamic = self.graph_layer(batch.x)
            z, information = self._mix(static, dynamic), self.graph_layer.information_loss(static, dynamic, batch.mask)
        errors = cross_entropies(self.head(z, batch.noise), batch.y)
        weighted, cross_entropy = self.mean_errors(errors, batch)  # equation 20
        return weighted + self.mu * information, cross_entropy, information  # equation 21

    def summarise(self, x: Tensor, y: Tensor) -> Tensor:
        return super().summarise(x, y) if self.graph_layer is None else graphs.count_pairs(x)

    def absorb(self, counts: Tensor) -> None:
        if self.graph_layer is not None:
            self.graph_layer.set_static_graph(counts)

    def heat_maps(self) -> dict[str, Tensor]:
        if self.graph_layer is None:
            return {}
        information = self.graph_layer.information
        return {"mutual information (nats)": information, "static graph": graphs.static_graph(information).float()}

    def _mix(self, static: Tensor, dynamic: Tensor) -> Tensor:
        return (1 - self.eta) * static + self.eta * dynamic  # equation 14
