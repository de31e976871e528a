"""FedDynST's equations 6 to 21 as the paper prints them, with our choices for its gaps. It needs torch alone.

The tests prove the shipped model equal to this one, and the benchmark hands it to the peer.
"""

import torch
from torch import nn


def normalise(adjacency):
    identity = torch.eye(adjacency.shape[-1], dtype=adjacency.dtype, device=adjacency.device)
    adjacency = adjacency * (1 - identity) + identity
    scale = adjacency.sum(-1).pow(-0.5)
    return scale.unsqueeze(-1) * adjacency * scale.unsqueeze(-2)


class PlainFedDynST(nn.Module):
    def __init__(self, static_graph, packets=10, f=16, eta=0.3, mu=0.1, alpha=0.3, k=3, straight_through=True):
        super().__init__()
        self.f, self.eta, self.mu, self.alpha, self.k, self.straight_through = f, eta, mu, alpha, k, straight_through
        self.register_buffer("a_s", normalise(static_graph), persistent=False)
        self.theta1 = nn.Parameter(torch.randn(packets, f) / packets**0.5)
        self.theta2 = nn.Parameter(torch.randn(packets, f) / packets**0.5)
        self.w = nn.Parameter(torch.randn(packets, packets) / 100)
        self.convolution = nn.Conv1d(len(static_graph), 64, 3)
        self.hidden = nn.Linear(64, 64)
        self.output = nn.Linear(64, 1)

    def appnp(self, a_hat, z0):
        z = z0
        for _ in range(self.k):
            z = (1 - self.alpha) * a_hat @ z + self.alpha * z0
        return z

    def forward(self, y, keep=None):
        """`y` is [batch, packets, features], and `keep` a dropout mask. Gives the logits, Z_d and Z_s."""
        z = y.transpose(1, 2)
        m1 = torch.sigmoid(z @ self.theta1)  # 6
        m2 = torch.sigmoid(z @ self.theta2)  # 7
        soft = torch.sigmoid((m1 @ m2.transpose(1, 2) + m2 @ m1.transpose(1, 2)) / self.f)  # 8
        a_d = (soft >= soft.mean((1, 2), keepdim=True)).to(y.dtype)  # 9
        if self.straight_through:
            a_d = a_d + soft - soft.detach()
        z_s = self.appnp(self.a_s, z)  # 10, 11
        z_d = self.appnp(normalise(a_d), z)  # 12, 13
        mixed = (1 - self.eta) * z_s + self.eta * z_d  # 14
        pooled = torch.relu(self.convolution(mixed)).max(-1).values  # 18
        hidden = torch.relu(self.hidden(pooled))  # 19
        hidden = nn.functional.dropout(hidden, 0.5, self.training) if keep is None else hidden * keep * 2
        return self.output(hidden).squeeze(-1), z_d, z_s

    def critic(self, d, s):
        return torch.sigmoid(((d @ self.w) * s).sum((1, 2)))  # 16

    def loss(self, y, labels, keep=None):
        logits, z_d, z_s = self(y, keep)
        l_p = -self.critic(z_d, z_s).mean() + self.critic(z_d, z_s.roll(1, 0)).exp().mean().log()  # 17
        l_s = nn.functional.binary_cross_entropy_with_logits(logits, labels.to(y.dtype))  # 20
        return l_s + self.mu * l_p  # 21
