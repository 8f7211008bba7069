"""The input matrix formats from which a dense stack gathers its batches.

Indexing is for tensors. The CPU kernels read the arrays themselves.
"""

__lazy_modules__ = ["torch"]

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse

from lite_ext.utils.devices import Array, Device, to_device

# Dense elements that the PyTorch path gathers at once: trades device memory for launches.
MAX_GATHERED_ELEMENTS = 2**24


@dataclass(frozen=True)
class SparseRows:
    """A CSR matrix."""

    row_starts: Array  # int64
    columns: Array  # int32
    values: Array  # float32
    shape: tuple[int, int]

    @cached_property
    def _max_nonzeros(self) -> int:
        return int(self.row_starts.diff().max())

    def __getitem__(self, rows: Array) -> Array:
        """Gather `rows` into a dense tensor, without synchronising with the device."""
        index = self.row_starts[rows, None] + torch.arange(self._max_nonzeros, device=rows.device)
        is_valid = index < self.row_starts[rows + 1, None]
        index = index * is_valid
        dense = self.values.new_zeros(*rows.shape, self.shape[1])
        return dense.scatter_add_(-1, self.columns[index].long(), self.values[index] * is_valid)


@dataclass(frozen=True)
class RampedRows:
    """A dense matrix with appended ramp functions of its columns, computed per batch."""

    matrix: Array
    ramp_columns: Array  # (ramps,) int32: the column that each ramp reads
    knots: Array  # (4, ramps) finite float32: (clamp(x, low, high) - centre) * slope, low <= high

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.matrix), self.matrix.shape[1] + len(self.ramp_columns)

    def __getitem__(self, rows: Array) -> Array:
        x, (low, high, centre, slope) = self.matrix[rows].float(), self.knots
        return torch.cat([x, (x[..., self.ramp_columns].clamp(low, high) - centre) * slope], -1)


type Input = Array | SparseRows | RampedRows


def as_input(matrix: Any, device: Device) -> Input:
    """A NumPy or CSR matrix on a device. On the CPU it shares memory where the types agree."""
    if sparse.issparse(matrix):
        indptr = to_device(matrix.indptr, np.int64, device)
        columns = to_device(matrix.indices, np.int32, device)
        return SparseRows(indptr, columns, to_device(matrix.data, np.float32, device), matrix.shape)
    return to_device(matrix, np.float16 if matrix.dtype == np.float16 else np.float32, device)
