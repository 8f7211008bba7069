"""Devices. Arrays on the CPU are NumPy's, so that only another device imports torch."""

__lazy_modules__ = ["torch"]

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

CPU = "cpu"  # as `ndarray.device` reports it

type Array = Any  # an ndarray on the CPU, and a tensor on any other device
type Device = str | torch.device


def resolve_device(device: Device) -> Device:
    """Return `CPU`, or a torch device that works."""
    if str(device) == CPU:
        return CPU
    try:
        resolved = torch.device(device)
        torch.empty(0, device=resolved)
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"the device {str(device)!r} can't be used: {reason}") from error
    return CPU if resolved.type == CPU else resolved


def to_device(array: Any, dtype: Any, device: Device) -> Array:
    """Return a contiguous array. On the CPU it shares memory if `array` has that `dtype`."""
    if device == CPU:
        return np.require(array, dtype, "C")
    with enable_autograd(device):
        return torch.from_numpy(np.require(array, dtype, ["C", "W"])).to(device)


def to_numpy(array: Array) -> NDArray[Any]:
    return np.asarray(array if isinstance(array, np.ndarray) else array.cpu())


def enable_autograd(device: Device) -> AbstractContextManager[Any]:
    """Leave any inference mode of the caller's, whose tensors can't be trained."""
    return nullcontext() if device == CPU else torch.inference_mode(False)
