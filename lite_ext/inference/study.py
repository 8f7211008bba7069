"""A sample with its one cross-fit, whose doubly robust (AIPW) scores give every figure.

A row's score for arm k is  mu_k(x) - mu_0(x) + weight_k (y - mu_arm(x)),  where the weight is
1 / e_k(x) in arm k, -1 / e_0(x) in the control, and zero elsewhere. Its mean given x is the true
effect if either the outcome model mu or the propensity e is right. Neither was fitted on that row.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lite_ext.data.columns import Label, check_row_order, format_values, reject_rows
from lite_ext.data.design import Design
from lite_ext.data.folds import Split
from lite_ext.data.sample import Covariates, Sample
from lite_ext.inference.diagnostics import Diagnostic, diagnose, diagnose_overlap, emit_warnings
from lite_ext.inference.estimates import Estimates
from lite_ext.inference.groups import compare_group_means, list_group_rows
from lite_ext.inference.leakage import LEAKAGE_MESSAGE, is_derived_from
from lite_ext.inference.nuisance import NuisanceModels
from lite_ext.inference.propensity import PropensityFit, is_overlap_poor
from lite_ext.inference.strata import Strata
from lite_ext.utils.arrays import Codes, Floats, Mask, select_own_arm, subtract_control
from lite_ext.utils.settings import make_rng

FOLD_COUNT = 5
_RARE_EVENT_DF = 2  # The variance of a rare event is estimated from about one event.


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """Rows with their out-of-fold outcomes and propensities, both (n, K) with the control first.

    A study has K `actions`, the `scores` of each against the first, a mask of the `supported`
    ones, and a `headline` estimand. The policy, the heterogeneity test, groups and the summary read
    only that part, which a study of doses overrides.
    """

    sample: Sample
    propensity_fit: PropensityFit
    outcomes: Floats
    first_stage: Floats  # an estimator's own out-of-fold outcomes, or else `outcomes`
    strata: Strata = field(default_factory=Strata)
    fitted_effects: Floats | None = None  # (n, K-1), from a model that was fitted on these rows
    cost: Floats | None = None  # (n, K) of the actions, if it differs between rows
    index_variance: Floats | float = 0.0  # of the effects, if y is a surrogate index

    @classmethod
    def fit(
        cls,
        X: Any,
        y: ArrayLike,
        treatment: ArrayLike,
        *,
        control: Label | None = None,
        propensity: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        clusters: ArrayLike | None = None,
        strata: ArrayLike | None = None,
        random_state: int | None = 0,
    ) -> Self:
        """Cross-fit the outcome model and, unless it is given, the propensity.

        Neither depends on the model under evaluation, so all models that are evaluated on one study
        share the same scores.

        Args:
            X: (n, p) covariates, measured before treatment.
            y: (n,) outcomes.
            treatment: (n,) each row's arm.
            control: The control's label, unless the arms are 0..K-1 or booleans.
            propensity: The known probability of each arm, as in `LITE.fit`.
            sample_weight: (n,) non-negative sampling weights.
            clusters: (n,) cluster labels.
            strata: (n,) labels of the blocks within which the arms were randomised.
            random_state: The seed.

        Returns:
            The study of these rows.

        Raises:
            ValueError: An input is invalid.
        """
        options = {"weights": sample_weight, "clusters": clusters, "propensity": propensity}
        sample = Sample.from_inputs(X, y, treatment, control=control, strata=strata, **options)
        study = cls.cross_fit(sample, make_rng(random_state))
        emit_warnings(study.diagnose(), diagnose_overlap(study, only_if_determined=True))
        return study

    @classmethod
    def cross_fit(
        cls,
        sample: Sample,
        rng: np.random.Generator,
        splits: Sequence[Split] | None = None,
        first_stage: Floats | None = None,
        propensity_fit: PropensityFit | None = None,
    ) -> Self:
        """If outcomes are missing, the outcome models are fitted on the observed ones."""
        splits = splits or sample.observed.make_splits(FOLD_COUNT, rng)
        models = NuisanceModels.fit(sample, splits, rng.spawn(1)[0], propensity_fit)
        return cls.from_models(models, rng, first_stage)

    @classmethod
    def from_models(
        cls, models: NuisanceModels, rng: np.random.Generator, first_stage: Floats | None
    ) -> Self:
        """`first_stage` holds out-of-fold outcomes, which are stacked with the learners'."""
        return cls(models.sample, models.propensity_fit, *models.combine_outcomes(rng, first_stage))

    def __len__(self) -> int:
        return len(self.sample)

    def __repr__(self) -> str:
        kind = "randomised" if self.randomised else "observational"
        clusters = "" if self.design.cluster is None else f" in {self.design.n_units:,} clusters"
        return f"<Study: {len(self):,} rows{clusters}, {kind}, arms {format_values(self.arms)}>"

    @property
    def arms(self) -> tuple[Label, ...]:
        """The arms' labels, control first."""
        return self.sample.arms

    @property
    def arm(self) -> Codes:
        return self.sample.arm

    @property
    def y(self) -> Floats:
        """The outcome or, if some are missing, its doubly robust pseudo-outcome."""
        if (follow_up := self.sample.follow_up) is None:
            return self.sample.y
        predicted = select_own_arm(self.outcomes, self.arm)
        return follow_up.compute_pseudo_outcome(self.sample.y, predicted)

    @property
    def covariates(self) -> Covariates:
        return self.sample.covariates

    @property
    def design(self) -> Design:
        return self.sample.design

    @property
    def propensity(self) -> Floats:
        return self.propensity_fit.propensity

    @property
    def randomised(self) -> bool:
        """Whether the propensity was given, not estimated."""
        return self.sample.known_propensity is not None

    def take(self, rows: ArrayLike | slice) -> Self:
        """The study on `rows`: indices, a boolean mask or a slice."""
        check_row_order(rows, self.covariates.index, "the choice of rows")
        index = np.arange(len(self))[rows if isinstance(rows, slice) else np.asarray(rows)]
        return replace(
            self,
            sample=self.sample.take(index),
            propensity_fit=self.propensity_fit.take(index),
            outcomes=self.outcomes[index],
            strata=self.strata.take(index),
            first_stage=self.first_stage[index],
            cost=None if self.cost is None else self.cost[index],
            fitted_effects=None if self.fitted_effects is None else self.fitted_effects[index],
        )

    def randomize_treatment(self, covariates: Covariates, rng: np.random.Generator) -> Sample:
        """A simulated trial on `covariates`, whose mean outcomes are this study's modelled ones.

        Each row gets another row's treatment and residual, so no omitted column confounds it.
        """
        donors = self.sample.take(order := rng.permutation(len(self)))
        means = self._select_outcomes(donors)
        residuals = (self.sample.fitting_y - self._select_outcomes(self.sample))[order]
        y = 1.0 * (rng.random(len(self)) < means) if self.sample.binary else means + residuals
        rates = np.broadcast_to(np.bincount(self.arm) / len(self), self.propensity.shape)
        trial = replace(
            donors,
            covariates=covariates,
            y=y,
            known_propensity=rates,
            follow_up=None,
            survival=None,
        )
        return replace(trial, design=replace(self.design, block=None))

    def _select_outcomes(self, sample: Any) -> Floats:
        """Each row's modelled outcome under the treatment that it has in `sample`."""
        return select_own_arm(self.outcomes, sample.arm)

    def swap_control(self, control: int) -> Self:
        """The same cross-fit, with the arm at the index `control` as the control."""
        order = [control, *(k for k in range(len(self.arms)) if k != control)]
        propensity, overlap = self.propensity[:, order], self.propensity_fit.overlap
        sample = replace(
            self.sample,
            arms=tuple(self.arms[k] for k in order),
            arm=np.argsort(order)[self.arm],
            known_propensity=propensity if self.randomised else None,
        )
        overlap = replace(overlap, min_propensity=overlap.min_propensity[order])
        propensity_fit = replace(self.propensity_fit, propensity=propensity, overlap=overlap)
        outcomes, first_stage = self.outcomes[:, order], self.first_stage[:, order]
        return type(self)(sample, propensity_fit, outcomes, first_stage, self.strata)

    # What each kind of study defines.

    is_dose: ClassVar = False

    @property
    def actions(self) -> tuple[Label, ...]:
        return self.arms

    @property
    def supported(self) -> Mask:
        """The actions that a policy may give each `comparable` row. Broadcasts to (n, K)."""
        return np.ones((1, len(self.arms)), bool)

    @property
    def has_overlap(self) -> Mask:
        return self.propensity_fit.overlap.has_support(self.propensity)

    @cached_property
    def comparable(self) -> Mask:
        """The rows on which a model or a policy is evaluated: those that trimming keeps."""
        is_kept = self.propensity_fit.overlap.is_comparable(self.propensity)
        return is_kept & (not self.strata.determining_columns)

    @property
    def estimands(self) -> tuple[Label, ...]:
        """The labels of the m entries of `headline`."""
        return self.arms[1:]

    @property
    def headline(self) -> Estimates:
        return self.average

    @property
    def headline_limit(self) -> float:
        return self.sample.effect_limit

    @property
    def treatment_residuals(self) -> Floats:
        """(n, m): t - E[t | x]."""
        return np.asarray((np.eye(len(self.arms))[self.arm] - self.propensity)[:, 1:])

    def project_effects(self, effects: Floats) -> Floats:
        """From the effects (n, K-1) of the actions to each row's value (n, m) of the estimands."""
        return effects

    def compute_residuals(self) -> Floats:
        """y - E[y | x, t]."""
        return self.y - self._select_outcomes(self.sample)

    def estimate_by_group(self, index: int, codes: Codes) -> tuple[Estimates, float]:
        """The estimand at `index` in each present group, and the p-value of their equality."""
        groups = list_group_rows(codes, self.design)
        means = Estimates.concatenate(self.iter_group_effects(index, groups))
        return means, compare_group_means(means, self.scores[:, index], codes, self.design)

    def estimate_calibration_slope(self, effects: Floats) -> Estimates:
        """The slope of the scores on out-of-sample `effects` (n, K-1), for each estimand."""
        design, varies = self.design, np.ptp(effects, axis=0) > 0
        predicted = (effects - design.mean(effects)) * varies
        observed = self.scores - design.mean(self.scores)
        loadings = predicted * design.weights[:, None]
        loadings /= np.where(varies, (loadings * predicted).sum(axis=0), 1)
        slope, floor = (loadings * observed).sum(axis=0), self.compute_score_variance_floor()
        result = Estimates.from_influence(slope, loadings * (observed - slope * predicted), design)
        return result.apply_variance_floor((loadings**2 * (floor[:, 1:] + floor[:, :1])).sum(0))

    def diagnose(self) -> list[Diagnostic]:
        return diagnose(self)

    @cached_property
    def average(self) -> Estimates:
        """The average effect of each action against the first."""
        return self._add_unobserved_variance(Estimates.mean(self.scores, self.design))

    # What follows from that.

    @cached_property
    def population_rows(self) -> Codes | None:
        """Under poor overlap, the `comparable` rows, to which averages are restricted."""
        return np.flatnonzero(self.comparable) if is_overlap_poor(self.comparable) else None

    def take_population(self) -> Self:
        return self if self.population_rows is None else self.take(self.population_rows)

    def compute_ipw(self, k: int, *, on_treated: bool = False) -> Floats:
        """Inverse-propensity weights: positive on arm k, negative on the control, else zero.

        The mean of weights * y estimates arm k's effect on all rows, or on those that got it.
        """
        treated, control = self.arm == k, self.arm == 0
        row_weights = self.sample.observed.design.weight
        target = self.propensity[:, k] if on_treated else 1
        weights = target / select_own_arm(self.propensity, self.arm)

        def compute_mean(values: Floats) -> float:
            return max(float(np.average(values, weights=row_weights)), 1 / len(self))

        factors = np.zeros(len(self.arms))
        factors[[k, 0]] = 1 / compute_mean(weights * treated), -1 / compute_mean(weights * control)
        weights *= factors[self.arm]
        if self.strata.codes:
            population = self.design.weights * (treated if on_treated else 1)
            weights = self.strata.post_stratify(
                weights, population, self.sample.observed.design.weights
            )
        if not self.strata.codes and self.strata.terms is None:
            return weights
        weights = self.strata.center(weights, treated | control, row_weights)
        return weights / compute_mean(weights * treated)

    @cached_property
    def scores(self) -> Floats:
        """(n, K-1): each row's AIPW score for the effect of each action against the first."""
        scores = np.asfortranarray(subtract_control(self.outcomes))
        residuals = self.compute_residuals()
        for k in range(1, len(self.arms)):
            scores[:, k - 1] += self.compute_ipw(k) * residuals
        scores.flags.writeable = False
        return scores

    @cached_property
    def cleaned(self) -> Self:
        """The study without the influence of isolated outliers, which may be errors."""
        if np.array_equal(self.sample.effect_y, self.sample.y):
            return self
        return replace(self, sample=replace(self.sample, y=self.sample.effect_y))

    @property
    def control_scores(self) -> Floats:
        """Each row's AIPW score for its outcome under the control."""
        residuals = self.compute_residuals()
        if self.strata.codes:
            # A stratum may have no control rows. Subtracting the effects on the treated from the
            # observed outcomes needs only weights that sum to zero within strata.
            weights = np.ones(len(self))
            for k in range(1, len(self.arms)):
                weights -= self.design.mean(self.arm == k) * self.compute_ipw(k, on_treated=True)
        else:
            weights = (self.arm == 0) / select_own_arm(self.propensity, self.arm)
            weights /= max(self.sample.observed.design.mean(weights), 1 / len(self))
        return np.asarray(self.outcomes[:, 0] + weights * residuals)

    @cached_property
    def means(self) -> Estimates:
        """The mean outcome under each arm. They differ by the average effects."""
        scores = self.control_scores[:, None] + np.pad(self.scores, [(0, 0), (1, 0)])
        return Estimates.mean(scores, self.design).add_variance(self._rare_variance, _RARE_EVENT_DF)

    @cached_property
    def average_on_treated(self) -> Estimates:
        """The effect of each arm on the rows that got it (ATT)."""
        weights, residuals, parts = self.design.weights / len(self), self.compute_residuals(), []
        for k, modelled in enumerate(subtract_control(self.outcomes).T, 1):
            treated = weights * (self.arm == k)
            treated /= treated.sum()
            correction = weights * self.compute_ipw(k, on_treated=True) * residuals
            estimate = treated @ modelled + correction.sum()
            parts.append((estimate, treated * (modelled - estimate) + correction))
        estimates, influence = map(np.array, zip(*parts, strict=True))
        effects = Estimates.from_influence(estimates, influence.T, self.design)
        return self._add_unobserved_variance(effects)

    def iter_group_effects(self, index: int, groups: Iterable[Codes]) -> Iterator[Estimates]:
        """The mean of the scores' column `index` on each set of rows."""
        arms = [0, index + 1]
        floor = self.compute_score_variance_floor()[:, arms].sum(axis=1)
        for rows in groups:
            design, observed = self.design.take(rows), self.sample.observed.design.take(rows)
            variance = design.weights**2 @ floor[rows] / len(rows) ** 2
            # Without rows of both arms the scores are model predictions, with no sampling variance.
            if observed.count_units_per_arm(self.arm[rows], len(self.arms))[arms].min() < 2:
                variance = np.inf
            mean = Estimates.mean(self.scores[rows, index, None], design)
            yield mean.apply_variance_floor(variance)

    def estimate_gain_over_constant(self, effects: Floats) -> Estimates:
        """The mean squared error of the best constant, less that of `effects` (n, K-1).

        The scores' noise adds the same to both errors, so it cancels.
        """
        constant = self.average.estimate
        gains = (effects - constant) * (2 * self.scores - effects - constant)
        return Estimates.mean(gains, self.design)

    def compute_score_variance_floor(self) -> Floats:
        """A lower bound (n, K) on the variance of each row's score for each arm.

        In a subset where no row got an unlikely arm, the scores' sample variance omits its noise.
        The floor is half of the variance that the propensity implies, so it seldom binds otherwise.
        """
        weights = self.design.weights
        counts = np.bincount(self.arm, weights**2).clip(1e-300)
        variance = self._residual_squares.sum(axis=0) / counts
        return np.asarray(variance / 2 / self.propensity.clip(1 / len(self)))

    def _add_unobserved_variance(self, effects: Estimates) -> Estimates:
        """Add the rare-event and surrogate-index variances, which the scores' variance omits."""
        rare = self._rare_variance[1:] + self._rare_variance[0]
        effects = effects.add_variance(rare, _RARE_EVENT_DF).add_variance(self.index_variance)
        if not self.strata.codes:
            return effects
        # If no level has both arms, the scores are only the model's predictions.
        is_identified = (self.scores != subtract_control(self.outcomes)).any(axis=0)
        return effects.apply_variance_floor(np.where(is_identified, 0, np.inf))

    @property
    def _rare_variance(self) -> Floats:
        """The variance of each arm's mean from events too rare to have occurred in it."""
        counts = np.bincount(self.arm, self.design.weights).clip(1e-100)
        return np.asarray(self._residual_squares[1] / counts**2)

    @cached_property
    def _residual_squares(self) -> Floats:
        """(2, K): each arm's sum of squared weighted residuals, and its correction for rare events.

        If rare events dominate the variance, an arm without any has a sum near zero. The correction
        raises each sum to that of one event of the typical size or, if the arm is too small to
        expect one, to its share of the sum over all arms.
        """
        squares = np.square(self.compute_residuals() * self.design.weights)
        typical, sums = squares @ (squares / (squares.sum() or 1)), np.bincount(self.arm, squares)
        expected = sums.sum() * np.bincount(self.arm, self.design.weights) / len(self)
        return np.stack([sums, (np.minimum(typical, expected) - sums).clip(0)])

    def name_columns(self, columns: Iterable[int]) -> list[Any]:
        """The names of covariates, and the roles of the design's factors, without repeats."""
        names = [*self.covariates.features.names.tolist(), "stratum", "cluster"]  # -2 and -1
        return [names[column] for column in dict.fromkeys(columns)]

    def require_arms(self, function: str) -> None:
        if self.is_dose:
            raise TypeError(f"{function} compares arms, and the study has a dose")

    def check_effects(self, effects: ArrayLike) -> Floats:
        """Validate a model's out-of-sample predictions for these rows, as (n, K-1)."""
        result = as_effects(effects, len(self.arms))
        if len(result) != len(self):
            raise ValueError(
                f"there are effects for {len(result):,} rows, but the study has {len(self):,}"
            )
        check_row_order(effects, self.covariates.index, "the effects")
        if any(is_derived_from(x, self.fitted_effects, self.covariates) for x in result.T):
            raise ValueError(f"these effects {LEAKAGE_MESSAGE}")
        return result

    def to_frame(
        self, result: Estimates, level: float, limit: float = np.inf, **columns: Any
    ) -> pd.DataFrame:
        """A row for each action but the first, unless `columns` has other labels as `arm`."""
        arm = pd.Series(columns.pop("arm", self.actions[1:]), dtype=object)
        return pd.DataFrame({"arm": arm, **columns, **result.to_columns(level, limit)})

    def to_headline_frame(self, level: float, **columns: Any) -> pd.DataFrame:
        limit = self.headline_limit
        return self.to_frame(self.headline, level, limit, arm=self.estimands, **columns)


def as_effects(effects: ArrayLike, n_arms: int) -> Floats:
    """Predicted effects as a finite (n, K-1) array."""
    result = np.asarray(effects, dtype=np.float64)
    if result.ndim == 1 and n_arms == 2:
        result = result[:, None]
    if result.shape[1:] != (n_arms - 1,):
        raise ValueError(
            f"effects need a column for each of the {n_arms - 1} treated arms, "
            f"got shape {result.shape}"
        )
    reject_rows(~np.asarray(np.isfinite(result).all(axis=1)), "the effect", "missing or infinite")
    return result
