"""Selects the penalty's kernel for a device, and calls it on tensors that own their memory."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from lite_ext.ops import blockwise, cpu, cuda
from lite_ext.ops.buffers import PenaltyOutputs, allocate_outputs

type Kernel = Callable[[Tensor, Tensor, float | Tensor, bool, bool, Tensor | None], PenaltyOutputs]


def evaluate_penalty(
    z: Tensor,
    h: Tensor,
    bandwidth: float | Tensor,
    relative: bool,
    gradients: bool,
    mask: Tensor | None,
) -> PenaltyOutputs:
    """The value, dz, dh and dbandwidth of validated inputs, outside autograd."""
    if 0 in z.shape[:-2]:
        return allocate_outputs(z, h, gradients)
    if isinstance(bandwidth, Tensor):
        bandwidth = bandwidth.contiguous()
    if mask is not None:
        mask = mask.contiguous()
    kernel = select_kernel(z.device)
    return kernel(z.contiguous(), h.contiguous(), bandwidth, relative, gradients, mask)


@functools.cache
def select_kernel(device: torch.device) -> Kernel:
    if device.type == "cpu":
        return cpu.compute_penalty
    if device.type == "cuda" and cuda.is_supported(device):
        return cuda.compute_penalty
    warnings.warn(
        f"lite_ext has no kernel for {device}, so the penalty uses plain PyTorch, which is slower. "
        "`lite-ext info` shows what was built.",
        stacklevel=2,
    )
    return blockwise.compute_penalty
