"""The networks' custom autograd function."""

from typing import Any

import torch
from torch import Tensor


class StraightThroughClamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, low: float | None, high: float | None) -> Tensor:
        return values.clamp(low, high)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream, None, None
