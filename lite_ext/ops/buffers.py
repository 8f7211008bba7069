"""The tensors that the native kernels write to."""

import torch
from torch import Tensor

PenaltyOutputs = tuple[Tensor, Tensor, Tensor, Tensor]


def allocate_outputs(z: Tensor, h: Tensor, gradients: bool) -> PenaltyOutputs:
    """Uninitialised value, dz, dh and dbandwidth; the last three are empty without `gradients`."""
    value = z.new_empty(size=z.shape[:-2])  # A positional empty shape is slower to parse.
    if gradients:
        dz = torch.empty_like(z, memory_format=torch.contiguous_format)
        dh = torch.empty_like(h, memory_format=torch.contiguous_format)
        return value, dz, dh, torch.empty_like(value)
    return value, z.new_empty(0), z.new_empty(0), z.new_empty(0)
