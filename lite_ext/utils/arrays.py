"""Array type aliases, and helpers that process large arrays in bounded memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

type Floats = NDArray[np.float64]
type Codes = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type Matrix = Any  # features (n, p): a floating-point ndarray or a CSR array

CHUNK_CELLS = 2**21  # trades temporary memory against per-chunk overhead


def iter_chunks(n_rows: int, cells_per_row: int) -> Iterator[slice]:
    """Yield row slices of at most `CHUNK_CELLS` cells, and at least one row."""
    size = max(1, CHUNK_CELLS // max(cells_per_row, 1))
    return (slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size))


def subsample_rows(n_rows: int, max_rows: int) -> NDArray[np.int64] | slice:
    """Return all rows, or a sorted random sample of `max_rows` drawn with a fixed seed."""
    if n_rows <= max_rows:
        return slice(None)
    return np.sort(np.random.default_rng(0).choice(n_rows, max_rows, replace=False))


def to_dense(values: Any) -> Any:
    return values.toarray() if sparse.issparse(values) else values


def select_own_arm(per_arm: Any, arm: Codes) -> Floats:
    """Return each row's entry of the (n, K) array `per_arm` for its observed arm."""
    return np.take_along_axis(per_arm, arm[:, None], axis=1)[:, 0]


def subtract_control(per_arm: Floats) -> Floats:
    """Return each treated arm minus the control: shape (..., K) to (..., K-1)."""
    return per_arm[..., 1:] - per_arm[..., :1]


def sum_by_group(codes: Codes, values: Floats, n_groups: int = 0) -> Floats:
    """Sum the rows of the (n, m) array `values` by code, giving shape (n_groups, m)."""
    return np.column_stack([np.bincount(codes, column, n_groups) for column in values.T])


def get_address(array: Any, dtype: type) -> int:
    """Return the data pointer of a contiguous CPU `array` of `dtype`, or 0 for None."""
    if array is None:
        return 0
    view = np.asarray(array)
    if view.dtype != dtype or not view.flags.c_contiguous:
        raise ValueError(
            f"Invalid kernel argument: expected a contiguous {np.dtype(dtype)} array, not "
            f"{view.dtype} with strides {view.strides}."
        )
    return int(view.ctypes.data)
