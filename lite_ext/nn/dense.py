"""Stacks of dense ELU layers over members, in float32: fused on the CPU, else in PyTorch."""

__lazy_modules__ = ["torch", "torch.nn"]

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, get_args

import _lite_ext_cpu
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from lite_ext.nn.inputs import MAX_GATHERED_ELEMENTS, Input, RampedRows, SparseRows
from lite_ext.ops import native
from lite_ext.utils.arrays import get_address
from lite_ext.utils.devices import Array

Activation = Literal["linear", "elu", "unit"]


@dataclass(frozen=True)
class DenseStack:
    """`copies` stacks of one shape that read the same input, with their outputs concatenated.

    A call takes
        weights: (members, size), contiguous per member, in the order of
            `reference.apply_dense_stack`.
        x: a contiguous matrix (n, inputs) shared by the members, or (members, b, inputs). A dense
            shared matrix may hold finite float16 values.
        rows: (members, b), each member's row indices into a shared `x`; None for all rows.
    and returns (members, b, copies * outputs). `rows` is not bounds-checked. With tensors, the
    result is differentiable.
    """

    widths: tuple[int, ...]
    ending: Activation = "linear"
    copies: int = 1

    @cached_property
    def size(self) -> int:
        return self.copies * sum((n_in + 1) * n_out for n_in, n_out in pairwise(self.widths))

    def split_layers(self, weights: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        """Views (members, copies, inputs + 1, outputs) of each layer, with its bias last."""
        shapes = [(n_in + 1, n_out) for n_in, n_out in pairwise(self.widths)]
        leading, ends = (len(weights), self.copies), np.cumsum([a * b for a, b in shapes])
        parts = np.split(weights.reshape(*leading, -1), ends[:-1], -1)
        return [part.reshape(*leading, *shape) for part, shape in zip(parts, shapes, strict=True)]

    def __call__(self, weights: Array, x: Input, rows: Array | None = None) -> Array:
        forward = self._forward_fused if isinstance(weights, np.ndarray) else self.forward_torch
        return forward(weights, x, rows)

    def forward_torch(self, weights: Array, x: Input, rows: Array | None = None) -> Array:
        """A shared `x` is gathered in chunks, since sparse and ramped rows expand in memory."""
        member_count = len(weights)
        if len(x.shape) == 3:
            return self._apply_layers(weights, x)
        if rows is None:
            rows = torch.arange(x.shape[0], device=weights.device)[None]
        chunks = rows.split(
            max(1, MAX_GATHERED_ELEMENTS // (member_count * self.copies * self.widths[0])), 1
        )
        parts = [
            self._apply_layers(weights, x[chunk].expand(member_count, -1, -1)) for chunk in chunks
        ]
        return torch.cat(parts, 1)

    def _apply_layers(self, weights: Array, x: Array) -> Array:
        """`reference.apply_dense_stack`, batched to minimise forward and backward launches."""
        member_count, stack_count = len(weights), len(weights) * self.copies
        x = x.to(weights.dtype)[:, None].expand(-1, self.copies, -1, -1).flatten(0, 1)
        shapes = [shape for a, b in pairwise(self.widths) for shape in ((a, b), (1, b))]
        parts = weights.reshape(stack_count, -1).split([a * b for a, b in shapes], 1)
        views = [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]
        for layer in range(0, len(views), 2):
            x = torch.baddbmm(views[layer + 1], x, views[layer])
            if layer + 2 < len(views) or self.ending != "linear":
                x = functional.elu(x)
        x = functional.normalize(x, dim=-1) if self.ending == "unit" else x
        return torch.unflatten(x, 0, (member_count, self.copies)).transpose(1, 2).flatten(2)

    def to_native(self, x: Input | None = None) -> object:
        """Return the CPU kernels' view of this stack and `x`, both of which must outlive it.

        Without `x`, the kernel supplies the input itself.
        """
        fields = {"stack_count": self.copies, "layer_count": len(self.widths) - 1}
        fields["activation"] = get_args(Activation).index(self.ending)
        if x is not None:
            if x.shape[-1] != self.widths[0]:
                raise ValueError(f"x must have {self.widths[0]} columns, not {x.shape[-1]}.")
            if isinstance(x, SparseRows):
                fields["row_starts"] = get_address(x.row_starts, np.int64)
                fields["columns"] = get_address(x.columns, np.int32)
                x = x.values
            elif isinstance(x, RampedRows):
                fields["ramp_count"] = len(x.ramp_columns)
                fields["ramp_columns"] = get_address(x.ramp_columns, np.int32)
                fields["knots"] = get_address(x.knots, np.float32)
                x = x.matrix
            fields["x_is_half"] = is_half = x.dtype == np.float16 and x.ndim == 2
            fields["x"] = get_address(x, np.float16 if is_half else np.float32)
            fields["x_stride"] = x[0].size if x.ndim == 3 else 0
        return _lite_ext_cpu.DenseArgs(widths=self._widths.ctypes.data, **fields)

    @cached_property
    def _widths(self) -> NDArray[np.int64]:
        return np.array(self.widths, np.int64)

    def _forward_fused(self, weights: Array, x: Input, rows: Array | None) -> Array:
        member_count, shape = len(weights), x.shape
        b = shape[-2] if rows is None else rows.shape[1]
        if not (
            weights.shape[1] == self.size
            and weights.dtype == np.float32
            and weights.strides[1] == weights.itemsize
            and b > 0
            and (len(shape) == 2 or (shape[0] == member_count and rows is None))
            and (rows is None or len(rows) == member_count)
        ):
            raise ValueError(
                f"Invalid shape, dtype or stride for {self}: weights is {tuple(weights.shape)} in "
                f"{weights.dtype}, x is {tuple(shape)}, and rows selects {b} rows per member."
            )
        y = np.empty((member_count, b, self.copies * self.widths[-1]), np.float32)
        batch = _lite_ext_cpu.Batch(
            member_count=member_count,
            b=b,
            weights=weights.ctypes.data,
            weight_stride=weights.strides[0] // weights.itemsize,
            rows=get_address(rows, np.int64),
        )
        native.kernels.forward_dense(self.to_native(x), batch, y=y.ctypes.data)
        return y
