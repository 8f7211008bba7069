"""Standardization of an encoded table into the float32 feature matrix that models read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from lite_ext.data.asinh import Asinh
from lite_ext.data.columns import Table, take_rows
from lite_ext.data.encoding import Encoding
from lite_ext.data.placeholders import Placeholders
from lite_ext.utils import arrays
from lite_ext.utils.arrays import Matrix, iter_chunks, subsample_rows, to_dense
from lite_ext.utils.threads import map_in_threads

_MAX_SAMPLE_ROWS = 50_000  # bounds the cost of estimating locations and scales
_TASK_CELLS = 2**17  # of the sample, for each task that fits locations and scales
_COMPACT_CELLS = 2**26  # a larger matrix may be stored as float16, halving its memory
_MAX_RARE_FRACTION = 0.25  # a column with a lower fraction of nonzero rows is rare
_MIN_SPARSE_COLUMNS = 128  # with fewer rare columns, all are dense and centred
_TAIL_THRESHOLD = 5.0  # in standard deviations; larger values are compressed logarithmically


@dataclass(frozen=True, eq=False)
class Features:
    """The common columns, centred and scaled; then any rare ones, scaled and kept sparse."""

    encoding: Encoding
    common: NDArray[np.int64]  # indices of encoded columns
    placeholders: Placeholders  # each adds a common column
    asinh: Asinh
    centre: NDArray[np.float64]
    spread: NDArray[np.float64]  # inf for a constant column, which is then scaled to 0
    rare: NDArray[np.int64]
    rare_size: NDArray[np.float64]  # each rare column's median nonzero magnitude
    scaled: bool = True

    @property
    def n_common(self) -> int:
        return self.width - len(self.rare)

    @property
    def width(self) -> int:
        """The feature count. With no covariates it is 1, a zero column, to avoid special cases."""
        return max(len(self.centre) + len(self.rare), 1)

    @property
    def has_counts(self) -> bool:
        """Whether the rare columns are numeric, such as word counts, rather than indicators."""
        return bool(np.sum(self.rare < len(self.encoding.numeric)) >= _MIN_SPARSE_COLUMNS)

    @cached_property
    def sources(self) -> NDArray[np.int64]:
        """The index of the input column for each feature."""
        flagged = self.common[self.placeholders.columns]
        return self.encoding.sources.take(np.concatenate([self.common, flagged, self.rare]))

    @property
    def names(self) -> NDArray[np.object_]:
        """The name of each input column, or its index if the columns are unnamed."""
        return np.array(self.encoding.names or range(self.encoding.n_columns), dtype=object)

    @classmethod
    def fit(cls, table: Table, encoding: Encoding | None = None, drop: Sequence[int] = ()) -> Self:
        """Fit the scaling on a row sample. The input columns in `drop` get no features."""
        encoding, n_rows = encoding or Encoding.fit(table), table.shape[0]
        max_rows = max(1000, 4 * arrays.CHUNK_CELLS // _estimate_row_cells(encoding))
        sample_rows = subsample_rows(n_rows, min(max_rows, _MAX_SAMPLE_ROWS))
        sample = encoding.transform(take_rows(table, sample_rows))
        used = ~np.isin(encoding.sources, drop)
        is_number = np.arange(encoding.width) < len(encoding.numeric)
        is_rare = used & ((sample != 0).sum(axis=0) < _MAX_RARE_FRACTION * sample.shape[0])
        many_levels = encoding.is_sparse and is_rare.sum() >= _MIN_SPARSE_COLUMNS
        is_rare &= many_levels or (is_rare & is_number).sum() >= _MIN_SPARSE_COLUMNS
        common, rare = np.flatnonzero(used & ~is_rare), np.flatnonzero(is_rare)

        dense = to_dense(sample[:, common])
        placeholders = Placeholders.fit(dense)
        asinh = Asinh.fit(dense := placeholders(dense))
        blocks = np.array_split(asinh(dense), 1 + dense.size // _TASK_CELLS, axis=1)
        centre, spread = np.hstack(map_in_threads(_fit_location_scale, blocks))
        if sample.shape[0] < n_rows and len(constant := np.flatnonzero(np.isinf(spread))):
            # Constant in the sample, but perhaps not in the table.
            deviation = np.zeros(len(constant))
            for rows in iter_chunks(n_rows, _estimate_row_cells(encoding)):
                values = to_dense(encoding.transform(take_rows(table, rows))[:, common[constant]])
                deviation = np.maximum(deviation, np.abs(values - centre[constant]).max(axis=0))
            spread[constant] = np.where(deviation > 0, deviation / 2, np.inf)
        sizes = _compute_nonzero_medians(sample[:, rare])
        return cls(encoding, common, placeholders, asinh, centre, spread, rare, sizes)

    def remove_scaling(self) -> Self:
        """Return a copy that leaves the encoded values unscaled, as in the LITE paper."""
        no_columns, ones = self.common[:0], np.ones(len(self.common))
        return replace(
            self,
            placeholders=Placeholders(no_columns, ones[:0], ones[:0]),
            asinh=Asinh(no_columns, ones[:0], ones[:0]),
            centre=0 * ones,
            spread=ones,
            rare_size=np.ones(len(self.rare)),
            scaled=False,
        )

    def transform(self, table: Table, *, compact: bool = False) -> Matrix:
        """Return a float32 ndarray, or a CSR array if there are rare columns.

        With `compact`, a very large ndarray is float16, which keeps three significant digits.
        """
        table = self.encoding.align(table)
        if not (len(self.centre) or len(self.rare)):
            return np.zeros((table.shape[0], 1), np.float32)
        chunks = list(iter_chunks(table.shape[0], _estimate_row_cells(self.encoding)))
        if len(chunks) <= 1:
            return self._scale_rows(table)
        if len(self.rare):
            blocks = [self._scale_rows(take_rows(table, rows)) for rows in chunks]
            return sparse.vstack(blocks, format="csr")
        use_half = compact and self.scaled and table.shape[0] * self.width > _COMPACT_CELLS
        matrix = np.empty((table.shape[0], self.width), np.float16 if use_half else np.float32)

        def scale_chunk(rows: slice) -> None:
            matrix[rows] = self._scale_rows(take_rows(table, rows))

        map_in_threads(scale_chunk, chunks)
        return matrix

    def _scale_rows(self, table: Table) -> Matrix:
        values = self.encoding.transform(table)
        all_common = len(self.common) == self.encoding.width
        common = to_dense(values if all_common else values[:, self.common])
        common = self.asinh(self.placeholders(common))
        common -= self.centre
        common /= self.spread
        if not len(self.rare):
            return self._compress_tails(common)
        rare = sparse.csr_array(values[:, self.rare])
        rare.sum_duplicates()
        rare.data = self._compress_tails(rare.data / self.rare_size[rare.indices])
        if not len(self.common):
            return rare
        return sparse.hstack([sparse.csr_array(self._compress_tails(common)), rare], format="csr")

    def _compress_tails(self, values: NDArray[np.float64]) -> NDArray[np.float32]:
        if self.scaled and values.size and max(values.max(), -values.min()) > _TAIL_THRESHOLD:
            is_tail = (values > _TAIL_THRESHOLD) | (values < -_TAIL_THRESHOLD)
            excess = np.abs(values[is_tail]) - _TAIL_THRESHOLD
            values[is_tail] = np.copysign(_TAIL_THRESHOLD + np.log1p(excess), values[is_tail])
        return values.astype(np.float32, order="C")


def _estimate_row_cells(encoding: Encoding) -> int:
    return max(min(encoding.width, 256) if encoding.is_sparse else encoding.width, 1)


def _fit_location_scale(sample: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    sample = sample.astype(np.float64, order="F")
    lowest, low, high, highest = np.quantile(sample, [0, 0.005, 0.995, 1], axis=0)
    winsorized = sample.clip(low, high)
    # Scale a two-valued or near-constant column by half its range. Its small standard deviation
    # would inflate a rare level.
    two_valued = ((sample == lowest) | (sample == highest)).all(axis=0) | (low == high)
    spread = np.where(two_valued, (highest - lowest) / 2, winsorized.std(axis=0))
    return winsorized.mean(axis=0), np.where(spread > 0, spread, np.inf)


def _compute_nonzero_medians(sample: Any) -> NDArray[np.float64]:
    """Return each column's median nonzero magnitude, or 1 if it is all zero."""
    columns = sparse.csc_array(sample, dtype=np.float64)
    columns.eliminate_zeros()
    counts, sizes = np.diff(columns.indptr), np.abs(columns.data)
    sizes = sizes[np.lexsort((sizes, np.repeat(np.arange(len(counts)), counts)))]
    medians = np.ones(len(counts))
    medians[counts > 0] = sizes[(columns.indptr[:-1] + (counts - 1) // 2)[counts > 0]]
    return medians
