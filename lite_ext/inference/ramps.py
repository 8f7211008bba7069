"""The basis of the nuisance models and of the effect stage, which `csrc/cpu/terms.h` evaluates.

A ramp rises or falls by 1 between two values of a column, and is constant elsewhere. Depending on
those values it is a slope, a hinge or a step. A term is one ramp or the product of two. Ramps of
two columns give a subgroup or an interaction, and ramps of one column give a bump or a curve.

Arrays are float32 with one row per ramp or term, so that each is contiguous in memory.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import _lite_ext_cpu
import numpy as np
from numpy.typing import NDArray

from lite_ext.ops import native
from lite_ext.utils.arrays import Codes, Floats, Mask, get_address
from lite_ext.utils.threads import map_in_threads

type Floats32 = NDArray[np.float32]

# The leading rows of a design matrix, and the index at which the terms start.
FIRST_STAGE, INTERCEPT, BASELINE, TERM_OFFSET = range(4)

_TASK_ROWS = 8192  # amortises the overhead of a task


@dataclass(frozen=True, eq=False)
class Ramps:
    """(clip(x[column], low, high) - origin) / (high - low), which is zero at `origin`."""

    column: Codes
    low: Floats32
    high: Floats32
    origin: Floats32

    @classmethod
    def concatenate(cls, groups: Iterable["Ramps"]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(x).values() for x in groups), strict=True)))

    def __len__(self) -> int:
        return len(self.column)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.column[index], self.low[index], self.high[index], self.origin[index])

    def __call__(self, columns: Floats32) -> Floats32:
        return EffectTerms(self, self[:0]).evaluate(columns)

    @cached_property
    def min_column_count(self) -> int:
        if self.column.min(initial=0) < 0:
            raise ValueError(f"a ramp reads the column {self.column.min()}")
        return int(self.column.max(initial=-1)) + 1

    @native.cache_view
    def to_native(self) -> object:
        return _lite_ext_cpu.RampArgs(
            count=len(self),
            columns=get_address(self.column, np.int64),
            low=get_address(self.low, np.float32),
            high=get_address(self.high, np.float32),
            origin=get_address(self.origin, np.float32),
        )


@dataclass(frozen=True, eq=False)
class EffectTerms:
    """One term per ramp of `first`. The last `len(second)` are multiplied by those of `second`."""

    first: Ramps
    second: Ramps

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, mask: Mask) -> Self:
        return type(self)(self.first[mask], self.second[mask[len(self) - len(self.second) :]])

    def evaluate(self, columns: Floats32, offset: int = 0) -> Floats32:
        """Return `offset` uninitialised rows, then the terms."""
        columns = _require_contiguous_rows(columns)
        result = np.empty((offset + len(self), columns.shape[1]), np.float32)
        args = self._to_native(columns)
        native.kernels.compute_terms(args, columns.shape[1], result[offset:].ctypes.data)
        return result

    def build_design(self, columns: Floats32, first_effect: Floats) -> Floats32:
        """Return the leading rows, then the terms. The last of `columns` is the baseline."""
        design = self.evaluate(columns, TERM_OFFSET)
        design[FIRST_STAGE], design[INTERCEPT], design[BASELINE] = first_effect, 1, columns[-1]
        return design

    def multiply_design(self, weights: Any, columns: Floats32, first_effect: Floats) -> Floats:
        """Return `weights @ design`, without building the design."""
        columns, on_terms = _require_contiguous_rows(columns), weights[:, TERM_OFFSET:]
        on_terms = np.require(on_terms, np.float32, "C")
        result = np.empty((len(weights), len(first_effect)))

        def fill_chunk(start: int) -> None:
            chunk = slice(start, start + _TASK_ROWS)
            values = columns[:, chunk]
            sums = np.empty((len(weights), values.shape[1]), np.float32)
            native.kernels.multiply_terms(
                self._to_native(values),
                values.shape[1],
                on_terms.ctypes.data,
                len(sums),
                sums.ctypes.data,
            )
            leading = np.array([first_effect[chunk], np.ones(values.shape[1]), values[-1]])
            np.add(
                np.einsum("kj,ji->ki", weights[:, :TERM_OFFSET], leading),
                sums,
                out=result[:, chunk],
            )

        map_in_threads(fill_chunk, range(0, len(first_effect), _TASK_ROWS))
        return result

    def _to_native(self, columns: Floats32) -> object:
        if len(columns) < (count := max(self.first.min_column_count, self.second.min_column_count)):
            raise ValueError(f"the terms read {count} columns, but there are {len(columns)}")
        return _lite_ext_cpu.TermArgs(
            first=self.first.to_native(),
            second=self.second.to_native(),
            values=columns.ctypes.data,
            stride=columns.strides[0] // columns.itemsize,
        )


def _require_contiguous_rows(values: Floats32) -> Floats32:
    is_contiguous = values.dtype == np.float32 and values.strides[1] == values.itemsize
    return values if is_contiguous else np.ascontiguousarray(values, np.float32)
