"""A study's rows, validated and encoded once for all models and estimates."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lite_ext.data import columns
from lite_ext.data.columns import Label, Table
from lite_ext.data.design import Design, infer_clusters
from lite_ext.data.encoding import Encoding
from lite_ext.data.factors import CLUSTERS, Factor, find_factors
from lite_ext.data.folds import Split, assign_folds, make_splits
from lite_ext.data.outliers import clip_isolated_outliers, clip_outliers
from lite_ext.data.scaling import Features
from lite_ext.utils.arrays import (
    Codes,
    Floats,
    Mask,
    Matrix,
    iter_chunks,
    select_own_arm,
    subsample_rows,
    to_dense,
)

MIN_UNITS_PER_ARM = 3  # so that an arm remains in the training rows of every split

_MIN_BOUNDED_VARIATION = 0.8  # the coefficient of variation from which the bound at zero binds
_MAX_UNSCREENED_LEVELS = 12  # larger categories add noise, so they must pass an association test
_SCREENING_P_VALUE = 0.02  # a higher threshold keeps more weak confounders, and more noise
_MAX_SCREENING_ROWS = 200_000  # bounds the cost of screening
_MIN_ROWS_PER_REGRESSOR, _MAX_REGRESSORS = 10, 100  # limit overfitting and cost in screening


@dataclass(frozen=True, eq=False)
class Covariates:
    """A row subset of a table and its feature matrix. `take` copies neither."""

    full_table: Table
    full_matrix: Matrix
    features: Features
    rows: Codes | None = None

    @classmethod
    def from_table(cls, table: Table, encoding: Encoding, y: Floats, arm: Codes) -> Self:
        """Encode `table`, without the large categories that are unrelated to `y` and `arm`."""
        features = Features.fit(table, encoding)
        if uninformative := _screen_categories(table, features, clip_outliers(y)[0], arm):
            features = Features.fit(table, encoding, drop=uninformative)
        return cls(table, features.transform(table, compact=True), features)

    @property
    def table(self) -> Table:
        return self.get_table_rows(slice(None)) if self.rows is not None else self.full_table

    @property
    def matrix(self) -> Matrix:
        return self.full_matrix if self.rows is None else self.full_matrix[self.rows]

    @property
    def index(self) -> pd.DataFrame | None:
        """The pandas index as a DataFrame without columns, or None if the table is an array."""
        table, rows = self.full_table, self._resolve_rows(slice(None))
        return table.iloc[rows, :0] if isinstance(table, pd.DataFrame) else None

    def __getitem__(self, rows: slice | Codes) -> Matrix:
        """Return the features of `rows` as float32."""
        return self.full_matrix[self._resolve_rows(rows)].astype(np.float32, copy=False)

    def get_table_rows(self, rows: slice | Codes) -> Table:
        return columns.take_rows(self.full_table, self._resolve_rows(rows))

    def get_column(self, position: int) -> pd.Series:
        whole = pd.DataFrame(self.full_table, copy=False).iloc[:, position]
        return whole.iloc[self._resolve_rows(slice(None))]

    def take(self, rows: Codes) -> Self:
        return replace(self, rows=np.asarray(self._resolve_rows(rows)))

    def iter_chunks(self) -> Iterator[tuple[slice, Matrix]]:
        n_rows = self.full_table.shape[0] if self.rows is None else len(self.rows)
        for rows in iter_chunks(n_rows, self.features.n_common + min(len(self.features.rare), 256)):
            yield rows, self[rows]

    def reduce_max_by_column(self, values: Floats) -> Floats:
        """Reduce per-feature `values` to their maximum for each input column."""
        largest, sources = np.zeros(self.features.encoding.n_columns), self.features.sources
        np.maximum.at(largest, sources, values[: len(sources)])
        return largest

    def _resolve_rows(self, rows: slice | Codes) -> slice | Codes:
        return rows if self.rows is None else self.rows[rows]


def compute_pseudo_outcome(updated: Floats, expected: Floats, weights: Floats) -> Floats:
    """Return the first prediction of an outcome, plus each period's weighted update of it.

    The arguments are (n, periods): the predictions after and before each period, and the inverse
    probability of observing it, or 0. An outcome that may be missing has one period.
    """
    return np.asarray(expected[:, 0] + (weights * (updated - expected)).sum(axis=1))


@dataclass(frozen=True, eq=False)
class SurvivalCurves:
    """For a censored outcome, what gives the probability of survival past each of a few times."""

    times: Floats  # the last is the horizon
    observed: Any  # (times, n): pseudo-outcomes
    modelled: Any  # (times, n, K)
    is_censored: Mask  # before the horizon
    has_overlap: Mask  # as in `FollowUp`

    def take(self, rows: Codes) -> Self:
        curves = self.observed[:, rows], self.modelled[:, rows]
        return type(self)(self.times, *curves, self.is_censored[rows], self.has_overlap[rows])


@dataclass(frozen=True, eq=False)
class FollowUp:
    """The missingness of the outcome, for inverse probability weighting."""

    known: Mask
    probability: Floats  # out-of-fold P(outcome observed | covariates, arm)
    has_overlap: Mask  # whether `probability` is large enough for stable weighting

    @property
    def weight(self) -> Floats:
        """The inverse probability weight, which is 0 where the outcome is missing."""
        return self.known / self.probability

    def compute_pseudo_outcome(self, y: Floats, expected: Floats) -> Floats:
        """Return the AIPW pseudo-outcome, unbiased if `expected` or `probability` is correct."""
        return compute_pseudo_outcome(y[:, None], expected[:, None], self.weight[:, None])

    def take(self, rows: Codes) -> Self:
        return type(self)(self.known[rows], self.probability[rows], self.has_overlap[rows])


@dataclass(frozen=True, eq=False)
class Sample:
    covariates: Covariates
    y: Floats
    arms: tuple[Label, ...]  # control first
    arm: Codes
    design: Design
    known_propensity: Floats | None  # (n, K)
    follow_up: FollowUp | None = None  # if set, missing entries of `y` contain a fill value
    is_predicted: bool = False  # whether `y` is a model prediction, which is never clipped
    survival: SurvivalCurves | None = None  # if set, `y` is the pseudo-outcome of a censored time

    @classmethod
    def from_inputs(
        cls,
        X: Any,
        y: Any,
        treatment: Any,
        *,
        control: Any = None,
        weights: Any = None,
        clusters: Any = None,
        propensity: ArrayLike | None = None,
        strata: Any = None,
    ) -> Self:
        """The arguments are those of `LITE.fit`."""
        table = columns.as_table(X)
        outcome = check_outcome(y, table=table)
        arms, arm = columns.encode_arms(treatment, control, table=table)
        design = Design.from_inputs(table, weights, clusters, strata)
        require_units(arms, arm, design, MIN_UNITS_PER_ARM, "each arm needs")
        encoding = Encoding.fit(table)
        columns.check_not_covariate(table, outcome=y, treatment=treatment)

        covariates = Covariates.from_table(table, encoding, outcome, arm)
        matrix = covariates.matrix
        if clusters is None and (repeated := infer_clusters(matrix, arm)) is not None:
            design = replace(design, cluster=repeated, clusters_inferred=True)
        known = None
        if propensity is not None:
            columns.check_row_order(propensity, table, "the propensity")
            known = _check_propensity(propensity, arms, arm, design)
        if design.block is not None and (known is None or design.is_constant_in_blocks(known)):
            known = design.compute_block_means(np.eye(len(arms))[arm])
        return cls(covariates, outcome, arms, arm, design, known)

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: Codes) -> Self:
        absent = np.flatnonzero(np.bincount(self.arm[rows], minlength=len(self.arms)) == 0)
        if len(absent):
            raise ValueError(f"none of the chosen rows got the arm {self.arms[absent[0]]!r}")
        known = self.known_propensity
        return replace(
            self,
            covariates=self.covariates.take(rows),
            y=self.y[rows],
            arm=self.arm[rows],
            design=self.design.take(rows),
            known_propensity=None if known is None else known[rows],
            follow_up=self.follow_up and self.follow_up.take(rows),
            survival=self.survival and self.survival.take(rows),
        )

    @property
    def observed(self) -> Self:
        """The sample for outcome models, with inverse probability weights for missing outcomes."""
        if self.follow_up is None:
            return self
        weight = self.design.weights * self.follow_up.weight
        design = replace(self.design, weight=weight / (weight.mean() or 1))
        return replace(self, design=design, follow_up=None)

    def make_splits(self, n_folds: int, rng: np.random.Generator, span: int = 1) -> list[Split]:
        """Return `n_folds` splits, stratified by arm and keeping clusters intact."""
        # Zero-weight rows form separate strata, so that no fold gets only those from an arm.
        strata = 2 * self.arm + (self.design.weights > 0)
        return make_splits(assign_folds(strata, n_folds, rng, self.design.cluster), rng, span)

    @cached_property
    def arm_correlation(self) -> float:
        """The intracluster correlation of the arm, which is 1 under cluster assignment."""
        if self.design.cluster is None:
            return 0.0
        one_hot = np.eye(len(self.arms))[self.arm, 1:]
        clusters = Factor(CLUSTERS, True, self.design.cluster)
        return min(clusters.test_association(one_hot - one_hot.mean(axis=0))[1], 1.0)

    @cached_property
    def binary(self) -> bool:
        return bool(self.y.min() == 0 and self.y.max() == 1 and np.isin(self.y, (0, 1)).all())

    @property
    def effect_limit(self) -> float:
        """The upper bound on the absolute effect."""
        return 1 if self.binary else np.inf

    @property
    def fitting_y(self) -> Floats:
        """The outcome with outliers clipped, for model fitting. Scores use the unclipped `y`."""
        return self._clipped_outcome[0]

    @cached_property
    def effect_y(self) -> Floats:
        """The outcome with its tail, but without isolated outliers, for models of the effect."""
        return clip_isolated_outliers(self.y) if self.outliers.any() else self.y

    @cached_property
    def is_zero_bounded(self) -> bool:
        """Whether the outcome has one sign and is often near zero, as revenue or a count is."""
        y = self.fitting_y
        return bool(y.min() * y.max() >= 0 and y.std() > _MIN_BOUNDED_VARIATION * abs(y.mean()))

    @property
    def outliers(self) -> Mask:
        """The mask of rows whose outcome is extreme enough to be a possible error."""
        return self._clipped_outcome[1]

    @cached_property
    def _clipped_outcome(self) -> tuple[Floats, Mask]:
        if self.is_predicted:
            return self.y, np.zeros(len(self), bool)
        return clip_outliers(self.y)


def check_outcome(
    values: Any, role: str = "outcome", *, table: Any = None, allow_missing: bool = False
) -> Floats:
    """Convert as `columns.as_numbers` does, with a hint on `missing_outcomes` in the error."""
    y = columns.as_numbers(values, role, table=table, allow_missing=True)
    missing, subject = np.isnan(y), columns.describe_column(role, values)
    if not allow_missing:
        hint = (
            '; if they are missing at random, pass missing_outcomes="weight" (--missing-outcomes '
            "weight). If the outcome is a time to an event and those rows are censored, give each "
            "row's last known time instead, with `event` and `horizon`"
        )
        columns.reject_rows(missing, subject, "missing", hint)
    elif missing.all():
        raise ValueError(f"{subject} is missing in every row")
    return y


def require_units(
    arms: tuple[Label, ...], arm: Codes, design: Design, min_units: int, purpose: str
) -> None:
    """Raise ValueError if an arm occurs in fewer than `min_units` independent units."""
    counts = design.count_units_per_arm(arm, len(arms))
    if counts.min() < min_units:
        units = "usable rows" if design.cluster is None else "clusters"
        raise ValueError(
            f"the arm {arms[counts.argmin()]!r} has {counts.min()} {units}, and {purpose} at least "
            f"{min_units}"
        )


def _screen_categories(table: Table, features: Features, y: Floats, arm: Codes) -> list[int]:
    """Return the high-cardinality categories not associated with arm, outcome or effect."""
    large = [c.column for c in features.encoding.categories if c.width > _MAX_UNSCREENED_LEVELS]
    if not large:
        return []
    rows = subsample_rows(len(y), _MAX_SCREENING_ROWS)
    subsample, one_hot = columns.take_rows(table, rows), np.eye(arm.max() + 1)[arm[rows]]
    # Regress out the other features, whose variance would reduce the power of the test.
    others = np.flatnonzero(~np.isin(features.sources, large))
    others = others[: min(len(one_hot) // _MIN_ROWS_PER_REGRESSOR, _MAX_REGRESSORS)]
    design = np.hstack([one_hot, to_dense(features.transform(subsample)[:, others])])
    residual = y[rows] - design @ np.linalg.lstsq(design, y[rows])[0]
    centred = (one_hot - one_hot.mean(axis=0))[:, 1:]
    values = np.column_stack([residual, centred, centred * residual[:, None]])
    tested = (f for f in find_factors(subsample, features.encoding) if f.column in large)
    return [f.column for f in tested if f.test_association(values)[0] > _SCREENING_P_VALUE]


def _check_propensity(raw: Any, arms: tuple[Label, ...], arm: Codes, design: Design) -> Floats:
    """Validate known propensity scores and return them with shape (n, K), control first.

    For two arms, `raw` may be the treatment probability, as a scalar or one per row. For any number
    of arms it may have shape (K,) or (n, K). A shared row is broadcast, not copied.
    """
    try:
        values = np.asarray(raw, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"propensity must contain numbers: {error}") from error
    n_rows, n_arms = len(arm), len(arms)
    if n_arms == 2 and values.shape in {(), (n_rows,), (n_rows, 1)}:
        values = np.column_stack([1 - values, values])
    elif values.shape not in {(n_arms,), (n_rows, n_arms)}:
        binary_shapes = f"a number, ({n_rows},), " if n_arms == 2 else ""
        raise ValueError(
            f"propensity has shape {values.shape}; with {n_arms} arms and {n_rows} rows it must be "
            f"{binary_shapes}({n_arms},) or ({n_rows}, {n_arms}), control first"
        )

    def reject_rows(is_invalid: Any, problem: str) -> None:
        columns.reject_rows(np.broadcast_to(is_invalid, n_rows), "the propensity", problem)

    reject_rows(~((values >= 0) & (values <= 1)).all(axis=-1), "missing or outside [0, 1]")
    total = values.sum(axis=-1, keepdims=True)
    # The tolerance admits probabilities rounded to two decimals, such as 0.33.
    reject_rows(np.abs(total[..., 0] - 1) > 0.005 * n_arms, "not 1 in sum over the arms")
    propensity = np.broadcast_to(values / total, (n_rows, n_arms))
    reject_rows(select_own_arm(propensity, arm) == 0, "0 for the arm that was given")

    # Propensities inconsistent with the arms' sizes would invalidate every interval. They may refer
    # to the weighted population, as when rows were sampled by outcome, or to the table's rows.
    is_mismatched = np.ones(n_arms, bool)
    for weights in [design.weights, np.ones(n_rows)][design.weight is None :]:
        expected, counts = weights @ propensity, np.bincount(arm, weights)
        row_sd = weights[:, None] * np.sqrt(propensity * (1 - propensity))
        count_sd = np.linalg.norm(design.sum_by_unit(row_sd), axis=0)
        is_mismatched &= np.abs(counts - expected) > 0.05 * expected + 5 * count_sd + 2
    for k in np.flatnonzero(is_mismatched):
        raise ValueError(
            f"the propensity implies about {expected[k]:,.0f} rows in the arm {arms[k]!r}, but "
            f"there are {counts[k]:,.0f}; correct `propensity`, omit it to have it estimated, "
            "or pass `clusters` if treatment was assigned by cluster"
        )
    return propensity
