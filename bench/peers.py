"""Baseline implementations in idiomatic PyTorch and KeOps, without lite_ext."""

from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:  # The GPU check imports this module before the native ones are built.
    from lite_ext.estimators.candidates import NetworkConfig

PRODUCT_SIZE = 2048  # of the square matrices whose product measures the machine's rate
SIZES = [(100, 25), (500, 150), (1350, 150), (4096, 32), (8192, 64)]


def compute_eager_penalty(z: Tensor, h: Tensor, scale: float = 1.0) -> Tensor:
    """The penalty from Gram products: fast, though inexact for rows that nearly coincide."""
    b = z.shape[-2]
    norms = z.square().sum(-1)
    squared = (norms[..., :, None] + norms[..., None, :] - 2 * z @ z.mT).clamp_min(1e-12)
    sigma = scale * squared.sqrt().sum((-2, -1), keepdim=True) / (b * (b - 1))
    adjacency = torch.exp(squared * (-0.5 / sigma**2))
    return (h * (adjacency.sum(-1, keepdim=True) * h - adjacency @ h)).sum((-2, -1)) / b**2


def compute_keops_penalty(z: Tensor, h: Tensor, scale: float) -> Tensor:
    from pykeops.torch import LazyTensor

    b = len(z)
    squared = LazyTensor(z[:, None]).sqdist(LazyTensor(z[None]))
    sigma = scale * squared.sqrt().sum(1).sum() / (b * (b - 1))
    adjacency = (squared * LazyTensor((-0.5 / sigma**2).view(1, 1, 1))).exp()
    differences = LazyTensor(h[:, None]).sqdist(LazyTensor(h[None]))
    rows: Tensor = (adjacency * differences).sum(1)
    return rows.sum() / (2 * b * b)


def _build_stack(widths: list[int], member_count: int | None) -> nn.Sequential:
    layers: list[nn.Module] = []
    for n_in, n_out in pairwise(widths):
        layers += [
            _BatchedLinear(member_count, n_in, n_out) if member_count else nn.Linear(n_in, n_out),
            nn.ELU(),
        ]
    return nn.Sequential(*layers)


class _BatchedLinear(nn.Module):
    def __init__(self, member_count: int, n_in: int, n_out: int) -> None:
        super().__init__()
        bound = n_in**-0.5
        self.weight = nn.Parameter(torch.empty(member_count, n_in, n_out).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(member_count, 1, n_out).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


def train_in_pytorch(
    x: Tensor,
    y: Tensor,
    arm: Tensor,
    config: "NetworkConfig",
    step_count: int,
    member_count: int | None = None,
) -> None:
    """The paper's training steps, with fused Adam and no validation; batched if `member_count`."""
    trunk = _build_stack([x.shape[1], *config.trunk], member_count)
    heads = nn.ModuleList(
        _build_stack([config.trunk[-1], *config.head, 1], member_count)[:-1] for _ in range(2)
    )
    parameters = [*trunk.parameters(), *heads.parameters()]
    optimizer = torch.optim.Adam(parameters, config.learning_rate, fused=True)
    shape = (member_count, config.batch_size) if member_count else (config.batch_size,)
    for _ in range(step_count):
        rows = torch.randint(len(x), shape)
        z = nn.functional.normalize(trunk(x[rows]), dim=-1)
        h = torch.cat([head(z) for head in heads], -1)
        factual = (h.gather(-1, arm[rows, None])[..., 0] - y[rows]).square().mean(-1)
        optimizer.zero_grad()
        (factual + config.alpha * compute_eager_penalty(z, h, config.scale)).sum().backward()
        optimizer.step()
