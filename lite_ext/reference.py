"""Reference implementations of the fused ops in plain PyTorch."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

Activation = Literal["linear", "elu", "unit"]


def laplacian_penalty(
    z: Tensor,
    h: Tensor,
    scale: float | Tensor = 1.0,
    *,
    sigma: float | Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Compute `lite_ext.laplacian_penalty` with memory quadratic in b, and no input validation.

    Args:
        z: (..., b, r) representations.
        h: (..., b, m) predictions.
        scale: The ratio of sigma to the mean distance between different rows.
        sigma: A fixed kernel bandwidth, which overrides `scale`.
        mask: Booleans that broadcast to (..., b). Rows marked False are excluded.

    Returns:
        (...) penalties.
    """
    row_mask = (
        z.new_ones(z.shape[:-1], dtype=torch.bool) if mask is None else mask.expand(z.shape[:-1])
    )
    z, h = (torch.where(row_mask[..., None], rows, 0) for rows in (z, h))
    pair_mask = row_mask[..., :, None] & row_mask[..., None, :]
    b = row_mask.sum(-1)
    d = _compute_distances(z) * pair_mask
    if sigma is None:
        sigma = scale * d.sum((-2, -1)) / (b * (b - 1)).clamp(min=1)
    sigma = torch.as_tensor(sigma, dtype=z.dtype, device=z.device)
    sigma = torch.where(sigma == 0, 1, sigma)  # All rows coincide, and any sigma gives A = 1.
    adjacency = torch.exp(-0.5 * (d / sigma[..., None, None]) ** 2) * pair_mask
    return (adjacency * _compute_distances(h) ** 2).sum((-2, -1)) / (2 * b * b).clamp(min=1)


class _Distances(torch.autograd.Function):
    """`torch.cdist` of the rows. Its own backward pass is wrong under `torch.func.jacrev`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rows: Tensor) -> Tensor:
        # Gram products suffer from cancellation for rows that are close together.
        return torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        rows, distances = ctx.saved_tensors
        weights = (upstream + upstream.mT) / torch.where(distances > 0, distances, torch.inf)
        # One row at a time, so that the differences take no more memory than `rows`.
        pairs = zip(weights.split(1, -2), rows.split(1, -2), strict=True)
        return torch.cat([weight @ (row - rows) for weight, row in pairs], -2)


_compute_distances: Callable[[Tensor], Tensor] = _Distances.apply


def apply_dense_stack(
    x: Tensor, weights: Tensor, widths: Sequence[int], activation: Activation
) -> Tensor:
    """Apply dense layers with ELU between them.

    Args:
        x: (..., b, widths[0]) inputs.
        weights: (..., size), each layer's flattened (inputs + 1, outputs) matrix with the bias
            last.
        widths: The input width, then each layer's output width.
        activation: Applied after the last layer: "linear" for none, "elu", or "unit" for ELU and L2
            normalisation.

    Returns:
        (..., b, widths[-1]) outputs.
    """
    shapes = [(inputs + 1, outputs) for inputs, outputs in pairwise(widths)]
    layers = weights.split([rows * columns for rows, columns in shapes], -1)
    for number, (layer, shape) in enumerate(zip(layers, shapes, strict=True), 1):
        matrix = layer.unflatten(-1, shape)
        x = x @ matrix[..., :-1, :] + matrix[..., -1:, :]
        if number < len(layers) or activation != "linear":
            x = functional.elu(x)
    return functional.normalize(x, dim=-1) if activation == "unit" else x
