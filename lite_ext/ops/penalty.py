"""The public Laplacian penalty: input validation, and its two dispatch paths.

A kernel returns the value together with its gradients, so the backward pass only scales them.
Plain tensors in eager mode call it directly. Everything else goes through the registered operator.
"""

import math
import numbers
import sys
from typing import Any

import torch
from torch import Tensor

from lite_ext.ops import torch_internals
from lite_ext.ops.backends import evaluate_penalty
from lite_ext.ops.operators import penalty_operator, scale_gradients

_NUMBER_TYPES = (float, numbers.Real)  # The first is for speed.
_KERNEL_DTYPES = (torch.float32, torch.float64)
_DTYPES = (*_KERNEL_DTYPES, torch.float16, torch.bfloat16)


def laplacian_penalty(
    z: Tensor,
    h: Tensor,
    scale: float | Tensor = 1.0,
    *,
    sigma: float | Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Compute the graph Laplacian penalty: the variation of `h` between rows close in `z`.

    For each member::

        S = sum_ij exp(-|z_i - z_j|^2 / (2 sigma^2)) |h_i - h_j|^2 / (2 b^2)

    Args:
        z: (..., b, r) representations. Leading axes are independent members.
        h: (..., b, m) predictions, with the device of `z` and, except under autocast, its dtype.
        scale: sigma is `scale` times the mean distance between different rows, and gradients flow
            through that mean. A positive number, or a tensor that broadcasts to (...).
        sigma: A fixed kernel bandwidth, which overrides `scale` and has the same form.
        mask: Booleans that broadcast to (..., b). Rows marked False are excluded, also from
            sigma and b. They may hold NaN, and their gradients are 0.

    Returns:
        (...) penalties, differentiable once in `z`, `h` and a `scale` or `sigma` tensor. They have
        the dtype of `z`, or at least float32 under autocast. A member with a non-finite input gets
        NaN. So does one whose entry of a `scale` or `sigma` tensor is not positive.

    Raises:
        TypeError: An argument has an unsupported type, dtype or layout.
        ValueError: Shapes or devices don't match, b is 0, or a numeric `scale` or `sigma` is not
            positive and finite.
    """
    _validate_inputs(z, h)
    dtype = z.dtype
    if dtype != h.dtype or dtype not in _KERNEL_DTYPES:
        z, h, dtype = _promote_dtypes(z, h)
    relative = sigma is None
    bandwidth = _validate_bandwidth(*(("scale", scale) if sigma is None else ("sigma", sigma)), z)
    bandwidths = bandwidth if isinstance(bandwidth, Tensor) else None
    tensors: tuple[Tensor, ...] = (z, h) if bandwidths is None else (z, h, bandwidths)
    if mask is not None:
        mask = _validate_mask(mask, z)
        tensors += (mask,)
    value: Tensor
    if not torch_internals.is_plain_eager_call(tensors):
        if "torch.distributed.tensor" in sys.modules:  # Importing DTensor takes about a second.
            import lite_ext.ops.sharding  # noqa: F401
        number = bandwidth if bandwidths is None else 0.0
        value = penalty_operator(z, h, bandwidths, number, relative, 0, mask)[0]
    elif torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        value = _EagerPenalty.apply(z, h, bandwidth, relative, mask)
    else:
        value = evaluate_penalty(z, h, bandwidth, relative, False, mask)[0]
    return value if value.dtype == dtype else value.to(dtype)


def _validate_inputs(z: Tensor, h: Tensor) -> None:
    for name, tensor in (("z", z), ("h", h)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}.")
        if tensor.dtype not in _DTYPES:
            raise TypeError(f"{name} must be floating point of 16 to 64 bits, not {tensor.dtype}.")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one.")
    rows = z.shape[:-1]
    if not rows or rows != h.shape[:-1] or rows[-1] == 0:
        raise ValueError(
            "z and h must have shapes (..., b, r) and (..., b, m) with b >= 1, "
            f"not {tuple(z.shape)} and {tuple(h.shape)}."
        )
    if z.device != h.device:
        raise ValueError(f"z and h must be on one device, not {z.device} and {h.device}.")


def _promote_dtypes(z: Tensor, h: Tensor) -> tuple[Tensor, Tensor, torch.dtype]:
    """Return z and h in a dtype that the kernels support, and the dtype of the result."""
    device_type = z.device.type
    autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
    if z.dtype != h.dtype and not autocast:
        raise TypeError(f"z and h must have one dtype, not {z.dtype} and {h.dtype}.")
    compute_dtype = torch.float64 if torch.float64 in (z.dtype, h.dtype) else torch.float32
    return z.to(compute_dtype), h.to(compute_dtype), compute_dtype if autocast else z.dtype


def _validate_bandwidth(name: str, bandwidth: float | Tensor, z: Tensor) -> float | Tensor:
    if not isinstance(bandwidth, Tensor):
        if not isinstance(bandwidth, _NUMBER_TYPES):
            raise TypeError(f"{name} must be a number or a tensor, not {type(bandwidth).__name__}.")
        if not 0 < bandwidth < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {bandwidth}.")
        return float(bandwidth)
    # The kernel checks a tensor's values, because reading them here would synchronise with a GPU.
    return _broadcast_to(name, bandwidth.to(z.dtype), z.shape[:-2], z.device)


def _validate_mask(mask: Tensor, z: Tensor) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a torch.Tensor, not {type(mask).__name__}.")
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be torch.bool, True for included rows, not {mask.dtype}.")
    return _broadcast_to("mask", mask, z.shape[:-1], z.device)


def _broadcast_to(name: str, tensor: Tensor, shape: torch.Size, device: torch.device) -> Tensor:
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} like z, not on {tensor.device}.")
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or any(size != 1 and size != expected for size, expected in sizes):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, which doesn't broadcast to {tuple(shape)}."
        )
    return tensor.expand(shape)


class _EagerPenalty(torch_internals.SingleLevelFunction):
    """The operator's reverse mode without the dispatcher, which would dominate a small call."""

    @staticmethod
    def forward(
        ctx: Any,
        z: Tensor,
        h: Tensor,
        bandwidth: float | Tensor,
        relative: bool,
        mask: Tensor | None,
    ) -> Tensor:
        value, *gradients = evaluate_penalty(z, h, bandwidth, relative, True, mask)
        ctx.save_for_backward(*gradients)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "laplacian_penalty has no second derivative, so it can't be used with "
                "create_graph=True."
            )
        return *scale_gradients(ctx.saved_tensors, upstream, ctx.needs_input_grad), None, None
