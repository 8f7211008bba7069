"""Covariate shift: the columns whose distribution in new rows differs from the study's."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from lite_ext.data.columns import Table, take_rows
from lite_ext.data.encoding import Encoding
from lite_ext.utils.arrays import Codes, subsample_rows, to_dense

_MAX_REFERENCE_ROWS, _MAX_LISTED_LEVELS = 100_000, 12  # bound the time and the file's size
_MAX_BATCH_ROWS = 4000  # enough to measure a shift of `_MIN_DISTANCE` closely
MIN_DRIFT_ROWS = 20  # With fewer, the test's approximation is poor.
_SIGNIFICANCE_LEVEL = 0.01  # over all columns together
# Of the rows that would have to move to another bin. A large or clustered sample can make any
# smaller shift significant.
_MIN_DISTANCE = 0.15


class Histogram(NamedTuple):
    """A column's bins: between its deciles and then missing, or its levels and then the others."""

    column: int
    edges: list[float]  # or the codes of the levels
    counts: list[int]

    @classmethod
    def from_values(cls, column: int, values: Any) -> Self:
        if values.dtype.kind == "i":
            levels, counts = np.unique(values[values >= 0], return_counts=True)
            edges = np.sort(levels[np.argsort(-counts, kind="stable")[:_MAX_LISTED_LEVELS]])
        else:
            known = values[~np.isnan(values)]
            edges = np.unique(
                np.quantile(known if len(known) else 0, np.linspace(0.1, 0.9, 9), method="lower")
            )
        histogram = cls(column, edges.tolist(), [])
        return histogram._replace(counts=histogram.count_values(values).tolist())

    def count_values(self, values: Any) -> Codes:
        size = len(self.edges)
        if values.dtype.kind == "i":
            bins = np.where(np.isin(values, self.edges), np.searchsorted(self.edges, values), size)
            return np.bincount(bins, minlength=size + 1)
        bins = np.where(np.isnan(values), size + 1, np.searchsorted(self.edges, values))
        return np.bincount(bins, minlength=size + 2)

    def describe_bin(self, index: int, encoding: Encoding) -> str:
        for category in encoding.categories:
            if category.column == self.column:
                codes = self.edges[index : index + 1]
                level = [*category.levels, None][int(codes[0]) if codes else -1]
                return "are blank, new or rare" if level is None else f"are {level or 'missing'!r}"
        if index > len(self.edges):
            return "are missing"
        is_date = self.column in encoding.dates
        ends = [str(np.datetime64(round(x), "D")) if is_date else f"{x:.4g}" for x in self.edges]
        parts = [f"over {ends[index - 1]}"] * (index > 0) + [
            f"at most {x}" for x in ends[index:][:1]
        ]
        return f"are {' and '.join(parts)}"


def fit_histograms(table: Table, encoding: Encoding) -> list[Histogram]:
    sample = take_rows(encoding.align(table), subsample_rows(table.shape[0], _MAX_REFERENCE_ROWS))
    return [Histogram.from_values(*pair) for pair in _iter_columns(sample, encoding)]


class DriftMonitor:
    """Counts the values of new rows, batch by batch, in the bins of the study's `histograms`."""

    def __init__(self, histograms: list[Histogram], encoding: Encoding) -> None:
        self._histograms, self._encoding = histograms, encoding
        self._counts = [np.zeros(len(x.counts)) for x in histograms]

    def add_batch(self, table: Table) -> None:
        if self._counts:
            rows = subsample_rows(table.shape[0], _MAX_BATCH_ROWS)
            sample = self._encoding.align(take_rows(table, rows))
            columns = dict(_iter_columns(sample, self._encoding))
            scale = table.shape[0] / max(sample.shape[0], 1)
            for counts, histogram in zip(self._counts, self._histograms, strict=True):
                counts += scale * histogram.count_values(columns[histogram.column])

    def iter_shifts(self) -> Iterator[str]:
        """One line for each column that fails a G-test of equal distributions."""
        for counts, histogram in zip(self._counts, self._histograms, strict=True):
            if counts.sum() < MIN_DRIFT_ROWS:
                return
            table = np.array([histogram.counts, counts])
            expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
            statistic, df = (
                2 * special.rel_entr(table, expected).sum(),
                np.count_nonzero(expected[0]) - 1,
            )
            before, after = table / table.sum(axis=1, keepdims=True)
            is_significant = special.chdtrc(df, statistic) < _SIGNIFICANCE_LEVEL / len(self._counts)
            if is_significant and np.abs(after - before).sum() / 2 > _MIN_DISTANCE:
                index = int((after - before).argmax())
                name = (self._encoding.names or range(histogram.column + 1))[histogram.column]
                yield (
                    f"the distribution of {name!r} has shifted: {after[index]:.0%} of its values "
                    f"{histogram.describe_bin(index, self._encoding)}, against {before[index]:.0%} "
                    "in the study"
                )


def _iter_columns(table: Table, encoding: Encoding) -> Iterator[tuple[int, Any]]:
    """Each column's codes, or its numbers in float32, to which a large file's are rounded."""
    numbers, codes = encoding.split(table)
    with np.errstate(over="ignore"):
        numbers = to_dense(numbers).astype(np.float32).astype(np.float64)
    yield from zip(encoding.numeric.tolist(), numbers.T, strict=True)
    yield from zip((category.column for category in encoding.categories), codes, strict=True)
