"""The networks' arrays: NumPy's on the CPU, and tensors on any other device.

The CPU kernels need no torch, whose import takes longer than a small fit.
"""

__lazy_modules__ = ["torch", "lite_ext.nn.autograd"]

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from scipy import special

from lite_ext.nn.autograd import StraightThroughClamp
from lite_ext.utils.devices import Array


def get_namespace(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else torch


def split_weights(weights: Array, sizes: list[int]) -> Sequence[Array]:
    """Split the columns of `weights`. In PyTorch, slices would have a slower backward pass."""
    if isinstance(weights, np.ndarray):
        return [weights[:, a:b] for a, b in pairwise(accumulate(sizes, initial=0))]
    return list(weights.split_with_sizes(sizes, 1))


def apply_sigmoid(values: Array) -> Array:
    return special.expit(values) if isinstance(values, np.ndarray) else values.sigmoid()


def clamp_straight_through(
    values: Array, low: float | None = None, high: float | None = None
) -> Array:
    """Clamp `values`, with an identity gradient so that a clamped value can return to range."""
    if isinstance(values, np.ndarray):
        return values.clip(low, high)
    return StraightThroughClamp.apply(values, low, high)
