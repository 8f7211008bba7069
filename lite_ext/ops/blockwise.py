"""The Laplacian penalty in plain PyTorch, for devices without a kernel.

It pairs one block of rows at a time with all rows, so memory is linear in b, and it never
synchronises with the device. The gradients are those derived in csrc/cpu/penalty.h. All terms are
computed from differences of rows: Gram products would cancel for rows that are close together.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from lite_ext.ops.buffers import PenaltyOutputs, allocate_outputs

# Differences held at once: 32 MB in float32, enough to amortise the launch overhead on a GPU.
MAX_BLOCK_ELEMENTS = 1 << 23
_PAIR_AXES = (-2, -1)


def compute_penalty(
    z: Tensor,
    h: Tensor,
    bandwidth: float | Tensor,
    relative: bool,
    gradients: bool,
    mask: Tensor | None = None,
) -> PenaltyOutputs:
    """The outputs that csrc/penalty_args.h defines."""
    batch_shape = z.shape[:-2]
    if not isinstance(bandwidth, Tensor):
        bandwidth = z.new_full(batch_shape, bandwidth)
    if mask is None:
        mask = z.new_ones(z.shape[:-1], dtype=torch.bool)
    pairs = _Pairs(z, h, mask)
    b = mask.sum(-1).to(z.dtype).clamp(min=1)
    distance, energy, moment = (z.new_zeros(batch_shape) for _ in range(3))
    _, dz, dh, dbandwidth = allocate_outputs(z, h, gradients)

    sigma = bandwidth / pairs.z_scale
    if relative:
        for _, pair_mask, _, squared in pairs.iterate_blocks():
            distance = distance + (squared.sqrt() * pair_mask).sum(_PAIR_AXES)
        sigma = torch.where(distance > 0, bandwidth * distance / (b * (b - 1)), 1)
    precision = sigma.square().reciprocal().clamp(max=torch.finfo(z.dtype).max)

    # dz has a term through sigma whose factor is known only after the last block.
    directions = torch.zeros_like(dz)
    for rows, pair_mask, z_deltas, squared in pairs.iterate_blocks():
        h_deltas = _subtract_rows(pairs.h, rows)
        adjacency = torch.exp(squared * _as_matrix(-precision / 2)) * pair_mask
        terms = adjacency * h_deltas.square().sum(-1)
        energy = energy + terms.sum(_PAIR_AXES)
        if not gradients:
            continue
        moment = moment + (terms * squared).sum(_PAIR_AXES)
        dh[..., rows, :] = _sum_weighted(adjacency, h_deltas)
        dz[..., rows, :] = _sum_weighted(-terms, z_deltas)
        if relative:
            inverse_distances = torch.where(pair_mask & (squared > 0), squared.rsqrt(), 0)
            directions[..., rows, :] = _sum_weighted(inverse_distances, z_deltas)

    is_valid = pairs.is_finite & bandwidth.isfinite() & (bandwidth > 0)
    factor = torch.where(is_valid, 1 / b.square(), math.nan)
    if gradients:
        dz = dz + directions * _as_matrix(torch.where(distance > 0, moment / distance, 0))
        dz = dz * _as_matrix(precision * factor) / _as_matrix(pairs.z_scale)
        dh = dh * _as_matrix(2 * factor)
        dz, dh = (torch.where(mask[..., None], gradient, 0) for gradient in (dz, dh))
        dbandwidth = moment * precision * factor / (2 * bandwidth)
    return energy * factor / 2, dz, dh, dbandwidth


class _Pairs:
    """The pairs of unmasked rows, with differences divided by `z_scale` to avoid overflow."""

    def __init__(self, z: Tensor, h: Tensor, mask: Tensor) -> None:
        self.mask = mask
        self.z, self.h = (torch.where(mask[..., None], rows, 0) for rows in (z, h))
        self.is_finite = self.z.isfinite().flatten(-2).all(-1) & self.h.isfinite().flatten(-2).all(
            -1
        )
        magnitudes = functional.pad(self.z.abs().flatten(-2), (0, 1))  # z may have no columns.
        self.z_scale = torch.where(magnitudes.amax(-1) > 0, magnitudes.amax(-1), 1)

    def iterate_blocks(self) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Yield each block's rows i and, for all j, the pair mask, z_i - z_j and d_ij^2."""
        block_rows = max(
            1, MAX_BLOCK_ELEMENTS // (self.z.numel() + self.h.numel() + self.mask.numel())
        )
        for first in range(0, self.z.shape[-2], block_rows):
            rows = slice(first, first + block_rows)
            pair_mask = self.mask[..., rows, None] & self.mask[..., None, :]
            deltas = _subtract_rows(self.z, rows).div_(self.z_scale[..., None, None, None])
            yield rows, pair_mask, deltas, deltas.square().sum(-1)


def _subtract_rows(x: Tensor, rows: slice) -> Tensor:
    return x[..., rows, None, :] - x[..., None, :, :]


def _sum_weighted(weights: Tensor, deltas: Tensor) -> Tensor:
    # Not a matrix product, which autocast or TF32 would round.
    return (weights[..., None] * deltas).sum(-2)


def _as_matrix(per_member: Tensor) -> Tensor:
    return per_member[..., None, None]
