"""Fixed effects for groups that the nuisance models can't learn: categories, clusters and blocks.

With five rows per store, a cross-fitted model learns half of each store's effect, and the other
half biases the treatment effect. Weights that sum to zero within each store cancel its effect
exactly. A store whose rows are all in one arm then has zero weight, and its effect is extrapolated
from the stores with a similar treatment rate.

In a small study the models also shrink nonlinear terms and interactions, so the weights balance
those exactly too.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import Self

import numpy as np
from scipy import sparse

from lite_ext.data.design import MIN_CLUSTERS
from lite_ext.data.factors import BLOCKS, CLUSTERS, Factor, find_factors
from lite_ext.data.sample import Sample
from lite_ext.inference.propensity import PropensityFit, is_overlap_poor
from lite_ext.inference.terms import NuisanceTerms
from lite_ext.utils.arrays import Codes, Floats, Mask, select_own_arm

_MAX_FACTORS = 3  # each further factor costs degrees of freedom and projection time
_SMALL_LEVEL_ROWS = 30  # mean rows per level and arm, below which the models underfit the levels
# A false negative causes bias and a false positive only costs precision, so the test is lenient for
# categorical columns. Numeric columns are many, and the models fit most of them well.
_CATEGORY_P_VALUE, _NUMERIC_P_VALUE = 0.1, 0.01
# A factor determines the arm if the arm's intraclass correlation exceeds this, at this p-value.
_DETERMINING_CORRELATION, _DETERMINING_P_VALUE = 0.85, 1e-4
# A prediction for a row depends on the other rows of its level, which biases weights that compare
# it with them. That is negligible with fewer levels per row than this.
_MAX_LEVELS_PER_ROW = 0.01
# The prior standard deviation of the effect's slope in a level's treatment rate, in units of the
# noise. It bounds the variance of extrapolating to the levels with one arm.
_RATE_SLOPE_SCALE = 3.0
_MAX_BALANCING_ROWS = 20_000  # with more, the models hardly shrink their terms
_MAX_LINEAR_TERMS = 8  # each costs a degree of freedom
_MIN_ROWS_PER_TERM = 4  # with fewer, balancing would use up too many degrees of freedom
_PROJECTION_SWEEPS = 20  # of alternating projections, which several factors need to converge


@dataclass(frozen=True, eq=False)
class Strata:
    columns: tuple[int, ...] = ()  # of the table, or `CLUSTERS` or `BLOCKS`
    codes: tuple[Codes, ...] = ()
    determining_columns: tuple[int, ...] = ()  # whose levels determine the arm, leaving no overlap
    is_panel: bool = False  # whether they do so only where the arms overlap, as after a start date
    terms: Floats | None = None  # (n, m): further terms that are balanced like the levels

    @classmethod
    def find(
        cls,
        sample: Sample,
        outcomes: Floats,
        propensity_fit: PropensityFit,
        balancing_terms: NuisanceTerms | None,
    ) -> Self:
        """Select any blocks, and the factors that are associated with the arm or the outcome."""
        design, propensity = sample.design, propensity_fit.propensity
        factors = [] if design.block is None else [Factor(BLOCKS, True, design.block)]
        by_cluster = _is_assigned_by_cluster(sample)
        clusters = (
            [] if design.cluster is None or by_cluster else [Factor(CLUSTERS, True, design.cluster)]
        )
        if sample.known_propensity is not None:  # Only clusters with their own rates can confound.
            residuals = (np.eye(len(sample.arms))[sample.arm] - propensity)[:, 1:]
            residuals = (residuals - design.mean(residuals)) * design.weights[:, None]
            factors += [f for f in clusters if f.test_association(residuals)[0] < _CATEGORY_P_VALUE]
            return cls(tuple(f.column for f in factors), tuple(f.codes for f in factors))

        encoding = sample.covariates.features.encoding
        candidates = chain(find_factors(sample.covariates.table, encoding), clusters)
        tests = _FactorTests(
            sample, outcomes, propensity_fit, design.cluster if by_cluster else None
        )
        selected: list[tuple[float, Factor]] = []
        determining, is_panel = list[Factor](), False
        for factor in candidates:
            if any(map(factor.equals, chain(determining, (f for _, f in selected)))):
                continue
            if tests.determines_arm(factor):
                determining.append(factor)
                continue
            if tests.determines_comparable_arm(factor):
                determining.append(factor)
                is_panel = True
            if (p_value := tests.compute_p_value(factor)) < _CATEGORY_P_VALUE:
                selected = sorted([*selected, (p_value, factor)], key=itemgetter(0))[:_MAX_FACTORS]
        # The finest factor comes first, as it is the one whose levels are post-stratified.
        factors += sorted((f for _, f in selected), key=lambda f: -f.codes.max())
        terms = _evaluate_terms(balancing_terms, sample, linear=bool(factors))
        columns, codes = tuple(f.column for f in factors), tuple(f.codes for f in factors)
        return cls(columns, codes, tuple(f.column for f in determining), is_panel, terms)

    @property
    def small_levels(self) -> Codes | None:
        """The first factor whose levels are small."""
        return next(filter(_has_small_levels, self.codes), None)

    def hide_levels(self, sample: Sample, outcomes: Floats) -> Sample | None:
        """Return `sample` without the small levels' indicators and effects, or None if it has none.

        `outcomes` are from models that saw the indicators.
        """
        small = [j for j, x in zip(self.columns, self.codes, strict=True) if _has_small_levels(x)]
        if not small:
            return None
        features, matrix = sample.covariates.features, sample.covariates.matrix
        categories = [j for j in small if j >= 0 and features.encoding.kinds[j] == "category"]
        is_kept = np.ones(matrix.shape[1], bool)
        is_kept[: len(features.sources)] = ~np.isin(features.sources, categories)
        matrix = matrix * is_kept
        matrix = matrix.tocsr() if sparse.issparse(matrix) else matrix
        fitted = select_own_arm(outcomes, sample.arm)
        y = fitted + self._demean_by_level(sample.fitting_y - fitted, sample.design.weights)
        covariates = replace(sample.covariates, full_matrix=matrix, rows=None)
        return replace(sample, y=y, covariates=covariates, is_predicted=True)

    def post_stratify(self, ipw: Floats, target: Floats, weights: Floats) -> Floats:
        """Rescale `ipw`, so that both its signs sum to each level's total of `target`.

        Each level's effect then counts by its size, and not by its treatment rate. `target` and
        `weights` are the rows' weights in the estimand and in the sample.
        """
        codes = self.codes[0]
        totals = np.bincount(codes, target)
        treated, control = (np.bincount(codes, weights * (s * ipw).clip(0)) for s in (1, -1))
        has_both = (treated > 0) & (control > 0)
        if not (kept := totals * has_both).any():
            return 0 * ipw
        rates = _estimate_level_rates(codes, ipw > 0, weights * (ipw != 0))
        rates -= np.average(rates, weights=kept)
        precision = _RATE_SLOPE_SCALE**2 / np.average(ipw**2, weights=weights) * kept.sum()
        slope = np.average(rates, weights=totals) / (
            np.average(rates**2, weights=kept) + 1 / precision
        )
        kept *= 1 + slope * rates
        return np.asarray(
            ipw * kept[codes] / np.where(ipw > 0, treated[codes], control[codes]).clip(1e-300)
        )

    def take(self, rows: Codes) -> Self:
        terms = None if self.terms is None else self.terms[rows]
        return replace(self, codes=tuple(codes[rows] for codes in self.codes), terms=terms)

    def center(self, values: Floats, mask: Mask, weight: Floats | None = None) -> Floats:
        """Return the residuals of `values` on the levels and terms within `mask`, and 0 outside."""
        weights = np.where(mask, 1.0 if weight is None else weight, 0.0)
        values = self._demean_by_level(values, weights)
        if self.terms is not None and mask.sum() > _MIN_ROWS_PER_TERM * self.terms.shape[1]:
            centred = self.terms - np.average(self.terms, axis=0, weights=weights)
            terms = np.column_stack([self._demean_by_level(term, weights) for term in centred.T])
            gram = terms.T @ (terms * weights[:, None])
            values = values - terms @ np.linalg.lstsq(gram, terms.T @ (weights * values), 1e-9)[0]
        return np.asarray(values * mask)

    def _demean_by_level(self, values: Floats, weights: Floats) -> Floats:
        totals = [np.bincount(codes, weights).clip(1e-12) for codes in self.codes]
        for _ in range(_PROJECTION_SWEEPS if len(self.codes) > 1 else 1):
            for codes, total in zip(self.codes, totals, strict=True):
                values = values - (np.bincount(codes, weights * values) / total)[codes]
        return values

    def compute_level_means(self, residuals: Floats, included: Mask) -> Floats:
        """Return the shrunken level mean of `residuals` for each row, to add to the outcomes.

        The level effects cancel in the estimates, so they must not enter the standard errors.
        Subtracting whole means would also remove noise, so they are shrunk until the remaining
        residuals have the variance of the noise.
        """
        effects = np.zeros(len(residuals))
        for codes in self.codes:
            counts, remainder = np.bincount(codes, included), (residuals - effects) * included
            means = (np.bincount(codes, remainder) / counts.clip(1))[codes]
            degrees_of_freedom = max(included.sum() - np.count_nonzero(counts), 1)
            within = included @ np.square(remainder - means) / degrees_of_freedom
            noise = within / counts.clip(1)[codes] + 1e-300
            between = max(np.mean((means**2 - noise)[included]), 0)
            effects += (1 - np.sqrt(noise / (noise + between))) * means
        return effects


@dataclass(frozen=True, eq=False)
class _FactorTests:
    sample: Sample
    outcomes: Floats
    propensity_fit: PropensityFit
    cluster: Codes | None  # if whole clusters were assigned

    def compute_p_value(self, factor: Factor) -> float:
        """Test for an association with the arm or the outcome."""
        sample, n_arms = self.sample, len(self.sample.arms)
        p_value = factor.test_association(self._residuals, self.cluster)[0]
        if not factor.is_category:
            column_count = sample.covariates.features.encoding.n_columns
            return p_value * column_count * _CATEGORY_P_VALUE / _NUMERIC_P_VALUE
        if len(sample) < _SMALL_LEVEL_ROWS * n_arms * factor.codes.max():
            # Partly fitted levels can leave residuals with no intraclass correlation.
            return min(p_value, factor.test_association(self._unadjusted, self.cluster)[0])
        return p_value

    def determines_arm(self, factor: Factor, arms: Floats | None = None) -> bool:
        """`arms` are centred indicators, by default those of all rows."""
        arms = self._unadjusted[:, : len(self.sample.arms) - 1] if arms is None else arms
        p_value, correlation = factor.test_association(arms, self.cluster)
        return correlation > _DETERMINING_CORRELATION and p_value < _DETERMINING_P_VALUE

    def determines_comparable_arm(self, factor: Factor) -> bool:
        """As the unit does in a before/after panel, where only the later periods overlap."""
        if (rows := self._comparable) is None:
            return False
        arm, arms = self.sample.arm, self._unadjusted[:, : len(self.sample.arms) - 1]
        if not _count_mixed_levels(factor.codes[rows], arm[rows]):  # as with two periods
            return factor.is_category and _count_mixed_levels(factor.codes, arm) >= MIN_CLUSTERS
        return self.determines_arm(factor, (arms - arms[rows].mean(axis=0)) * rows[:, None])

    @cached_property
    def _unadjusted(self) -> Floats:
        arm, y, included = self.sample.arm, self.sample.fitting_y, self.sample.design.weights > 0
        means = np.bincount(arm, y * included) / np.bincount(arm, included)
        return _build_test_columns(arm, np.zeros((1, len(means))), y - means[arm], included)

    @cached_property
    def _residuals(self) -> Floats:
        sample, included = self.sample, self.sample.design.weights > 0
        residual = sample.fitting_y - select_own_arm(self.outcomes, sample.arm)
        return _build_test_columns(sample.arm, self.propensity_fit.propensity, residual, included)

    @cached_property
    def _comparable(self) -> Mask | None:
        """The rows that trimming keeps, if overlap is poor."""
        rows = self.propensity_fit.overlap.is_comparable(self.propensity_fit.propensity)
        return rows if rows.any() and is_overlap_poor(rows) else None


def _count_mixed_levels(codes: Codes, arm: Codes) -> int:
    controls = np.bincount(codes, arm == 0)
    return int(np.count_nonzero((controls > 0) & (controls < np.bincount(codes))))


def _has_small_levels(codes: Codes) -> bool:
    return bool(codes.max() > _MAX_LEVELS_PER_ROW * len(codes))


def _estimate_level_rates(codes: Codes, is_treated: Mask, weights: Floats) -> Floats:
    """Return each level's treatment rate less the overall one, shrunk by empirical Bayes."""
    rows = weights > 0
    residuals = (is_treated - is_treated[rows].mean()) * rows
    correlation = min(Factor(0, True, codes).test_association(residuals[:, None])[1], 0.99)
    counts = np.bincount(codes, rows)
    return np.asarray(
        np.bincount(codes, residuals) * correlation / (1 + (counts - 1) * correlation)
    )


def _is_assigned_by_cluster(sample: Sample) -> bool:
    return sample.design.clusters_inferred or sample.arm_correlation > _DETERMINING_CORRELATION


def fit_balancing_terms(sample: Sample) -> NuisanceTerms | None:
    """Select the nonlinear terms that are associated with the arm or the outcome, if needed."""
    if sample.known_propensity is not None or len(sample) > _MAX_BALANCING_ROWS:
        return None
    if _is_assigned_by_cluster(sample):  # A few steps could separate the arms by chance.
        return None
    rows = np.flatnonzero(sample.design.weights > 0)
    return NuisanceTerms.fit(sample.covariates[rows], sample.fitting_y[rows], sample.arm[rows])


def _evaluate_terms(terms: NuisanceTerms | None, sample: Sample, *, linear: bool) -> Floats | None:
    """`linear` adds the leading columns, whose slopes within levels the models may have missed."""
    if terms is None:
        return None
    matrix = sample.covariates[:]
    selected = terms.expand_inputs(terms.build_inputs(matrix), linear * _MAX_LINEAR_TERMS)
    return selected.astype(np.float64) if selected.shape[1] else None


def _build_test_columns(arm: Codes, propensity: Floats, residual: Floats, included: Mask) -> Floats:
    """Return the centred columns that each factor is tested against.

    They are each treated arm's indicator minus its `propensity`, then the standardised `residual`
    alone, plus and minus the control's standardised indicator residual.
    """
    n_arms = propensity.shape[1]
    values = np.empty((len(arm), n_arms + 2), np.float32, order="F")
    for k in range(1, n_arms):
        values[:, k - 1] = (arm == k) - propensity[:, k]
    control = (arm == 0) - propensity[:, 0]
    control, residual = (x / (x[included].std() or 1) for x in (control, residual))
    for k, sign in enumerate((0, 1, -1), n_arms - 1):
        values[:, k] = residual + sign * control
    for column in values.T:
        column -= column[included].mean(dtype=np.float64)
        column *= included
    return values
