"""The sampling design: sample weights, clusters and randomisation blocks."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from lite_ext.data import columns
from lite_ext.utils.arrays import Codes, Floats, Matrix, iter_chunks, sum_by_group
from lite_ext.utils.threads import map_in_threads

MIN_CLUSTERS = 10  # cluster-robust standard errors are unreliable with fewer

# Cap on fitting weights, as a multiple of their 95th percentile. Trades bias for variance.
_MAX_WEIGHT_RATIO = 10
# Repeated units appear as pure groups: identical rows that all have the same arm. Clusters are
# inferred if the pure groups in excess of independent assignment exceed both this fraction of the
# groups expected to be mixed and this many standard errors.
_MIN_PURE_FRACTION, _MIN_PURE_Z = 0.6, 5.0


@dataclass(frozen=True, eq=False)
class Design:
    """Sample weights and clusters. By default, rows are equally weighted and independent."""

    n_rows: int
    weight: Floats | None = None  # normalized to mean 1
    cluster: Codes | None = None  # consecutive codes from 0
    clusters_inferred: bool = False  # whether `cluster` comes from `infer_clusters`
    block: Codes | None = None  # the user's `strata`, within which the treatment was randomised

    @classmethod
    def from_inputs(cls, table: Any, weights: Any, clusters: Any, strata: Any = None) -> Self:
        """Validate the user's `weights`, `clusters` and `strata` against the rows of `table`."""
        n_rows, weight = table.shape[0], None
        if weights is not None:
            weight = columns.as_numbers(weights, "sample weight", table=table)
            columns.reject_rows(weight < 0, "the sample weight", "negative")
            if not weight.any():
                raise ValueError("the sample weights are all zero")
            weight = weight / weight.mean()
        block = None if strata is None else columns.encode_groups(strata, "stratum", table=table)
        design = cls(n_rows, weight, block=block)
        if clusters is None:
            return design
        design = replace(design, cluster=columns.encode_groups(clusters, "cluster", table=table))
        if design.n_units < MIN_CLUSTERS:
            raise ValueError(
                f"there are {design.n_units} clusters; cluster-robust standard errors need at "
                f"least {MIN_CLUSTERS}. If each contains every arm, use the column as a covariate"
            )
        return design

    def take(self, rows: Any) -> "Design":
        """Return the design of the rows at the indices `rows`."""
        weight = None if self.weight is None else self.weight[rows]
        if weight is not None:
            weight = weight * (len(weight) / (weight.sum() or 1))
        cluster = None if self.cluster is None else pd.factorize(self.cluster[rows])[0]
        block = None if self.block is None else self.block[rows]
        return Design(len(rows), weight, cluster, self.clusters_inferred, block)

    @property
    def weights(self) -> Floats:
        """Each row's weight, which is 1 if none were given."""
        return np.broadcast_to(1.0, self.n_rows) if self.weight is None else self.weight

    @cached_property
    def fitting_weight(self) -> Floats | None:
        """The weights for model fitting, capped so that a few rows cannot dominate the loss."""
        if self.weight is None:
            return None
        cap = _MAX_WEIGHT_RATIO * np.quantile(self.weight[self.weight > 0], 0.95, method="lower")
        capped = np.minimum(self.weight, cap)
        return np.asarray(capped / capped.mean())

    @property
    def n_units(self) -> int:
        """The number of independent units with nonzero weight."""
        return int(np.count_nonzero(self.unit_weights))

    @property
    def unit_weights(self) -> Floats:
        """Each independent unit's fraction of the weight. A unit is a cluster, or else a row."""
        if self.weight is None and self.cluster is None:
            return np.broadcast_to(1 / max(self.n_rows, 1), self.n_rows)
        return self.sum_by_unit(self.weights[:, None])[:, 0] / self.n_rows

    def sum_by_unit(self, values: Floats) -> Floats:
        """Sum the (n, m) array `values` within each independent unit."""
        return values if self.cluster is None else sum_by_group(self.cluster, values)

    def mean(self, values: Any) -> Any:
        """Return the weighted mean along the first axis."""
        return np.average(values, axis=0, weights=self.weight)

    def compute_block_means(self, values: Floats) -> Floats:
        """Return, for each row, the weighted mean of `values` (n, m) in its block."""
        assert self.block is not None
        weights = self.weights[:, None].clip(1e-100)  # for a block without any weight
        sums, totals = (sum_by_group(self.block, x) for x in (weights * values, weights))
        return np.asarray(sums[self.block] / totals[self.block])

    def is_constant_in_blocks(self, values: Floats) -> bool:
        return np.allclose(values, self.compute_block_means(values))

    def count_units_per_arm(self, arm: Codes, n_arms: int) -> Codes:
        """Count the independent units in which each arm occurs with nonzero weight."""
        has_weight = self.weights > 0
        if self.cluster is None:
            return np.bincount(arm[has_weight], minlength=n_arms)
        cells = pd.unique(self.cluster[has_weight].astype(np.int64) * n_arms + arm[has_weight])
        return np.bincount(cells % n_arms, minlength=n_arms)

    def assigns_whole_clusters(self, arm: Codes) -> bool:
        """Whether there are clusters and the arm is constant within each."""
        return self.cluster is not None and bool(_is_pure(self.cluster, arm).all())


def infer_clusters(matrix: Matrix, arm: Codes) -> Codes | None:
    """Return cluster codes for duplicate rows if they share an arm significantly often, or None.

    Discrete covariates also produce duplicates, but with mixed arms. A subpopulation that is never
    treated produces pure groups in only one arm, so an excess is required in at least two arms.
    """
    direction = np.random.default_rng(0).normal(size=matrix.shape[1])
    row_hashes = np.empty(len(arm))

    def hash_chunk(rows: slice) -> None:
        chunk = matrix[rows]
        # Unlike BLAS, these products use the same summation order for every row, so identical rows
        # get identical hashes.
        is_sparse = sparse.issparse(chunk)
        row_hashes[rows] = chunk @ direction if is_sparse else np.einsum("ij,j", chunk, direction)

    map_in_threads(hash_chunk, list(iter_chunks(len(arm), min(matrix.shape[1], 256))))
    if np.count_nonzero(np.diff(np.sort(row_hashes)) == 0) < MIN_CLUSTERS:  # faster than grouping
        return None
    group = pd.factorize(row_hashes)[0]
    sizes = np.bincount(group)
    is_repeated = sizes > 1
    if is_repeated.sum() < MIN_CLUSTERS:
        return None
    # The null distribution uses the arm fractions among duplicate rows, which may be a distinct
    # subpopulation.
    fractions = np.bincount(arm[is_repeated[group]]) / sizes[is_repeated].sum()
    by_arm = fractions ** sizes[is_repeated, None]
    p_pure, pure = by_arm.sum(axis=1), _is_pure(group, arm) & is_repeated
    excess = pure.sum() - p_pure.sum()
    sd = np.sqrt((p_pure * (1 - p_pure)).sum())
    threshold = max(_MIN_PURE_FRACTION * (1 - p_pure).sum(), _MIN_PURE_Z * sd, MIN_CLUSTERS - 1)
    observed = np.bincount(arm[pure[group]], 1 / sizes[group[pure[group]]], len(fractions))
    min_excess = _MIN_PURE_FRACTION / 2 * (fractions - by_arm).sum(axis=0)
    has_excess = observed - by_arm.sum(axis=0) > min_excess
    return group if excess > threshold and has_excess.sum() > 1 else None


def _is_pure(group: Codes, arm: Codes) -> Any:
    """Whether the arm is constant within each group."""
    reference_arm = np.empty(group.max() + 1, arm.dtype)
    reference_arm[group] = arm
    return np.bincount(group, arm != reference_arm[group]) == 0
