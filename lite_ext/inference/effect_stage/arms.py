"""The effect stage for arms: each treated arm against the control, on the rows of those two."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lite_ext.inference.effect_stage.mixture import EffectMixture
from lite_ext.inference.effect_stage.residuals import Residuals
from lite_ext.inference.study import Study
from lite_ext.utils.arrays import (
    Codes,
    Floats,
    Matrix,
    iter_chunks,
    subsample_rows,
    subtract_control,
)
from lite_ext.utils.threads import map_in_threads

# Subsampling bounds the memory, but leaves the smallest arm about `_MIN_ARM_ROWS` rows.
_MAX_ROWS, _MIN_ARM_ROWS = 250_000, 100_000
# Below this standard deviation of the propensity, confounding is negligible.
_TRIAL_PROPENSITY_STD = 0.05
_MAX_DISAGREEMENT = 0.95  # in standard errors; below 1, to allow for clipped probabilities
_MIN_COMPARABLE_ROWS = 10  # of each arm, for the average's standard error to be reliable
_CELLS_PER_ROW = 512  # the working memory that a prediction is assumed to need, for chunking


@dataclass(frozen=True, eq=False)
class EffectStage:
    """Refines a first stage, whose predicted outcomes (n, K) are passed as `first_stage`."""

    regressions: tuple[EffectMixture, ...]
    arm_weights: Floats

    @classmethod
    def fit(
        cls,
        study: Study,
        matrix: Matrix,
        ensemble_variance: Floats,
        rng: np.random.Generator,
        *,
        external_baseline: bool = False,
        budget: float = 1.0,
    ) -> Self:
        """Fit each arm's effect on the residuals of `study`, starting from its `first_stage`.

        Args:
            matrix: The candidate effect modifiers, one row per row of `study`.
            ensemble_variance: (K-1,) the mean variance of the first stage's members' effects.
            external_baseline: Whether the first stage's control outcomes come from a larger sample.
            budget: As for `EffectMixture.fit`.
        """
        study = replace(study, sample=study.sample.observed)
        n_arms, indices = len(study.arms), np.arange(len(study))
        limit = max(_MAX_ROWS, int(_MIN_ARM_ROWS * len(study) / np.bincount(study.arm).min()))
        # Strata and clusters must stay complete, so with those only the regression subsamples.
        if len(study) > limit and not study.strata.codes and study.design.cluster is None:
            indices = indices[subsample_rows(len(study), limit)]
            study = study.take(indices)
        rngs, budget = [rng, *rng.spawn(n_arms - 2)], budget * (n_arms - 1) ** -0.5

        def fit_arm(k: int) -> EffectMixture:
            rows = _compute_residuals(study, indices, k, external_baseline)
            return EffectMixture.fit(
                matrix, rows, rngs[k - 1], ensemble_variance=ensemble_variance[k - 1], budget=budget
            )

        regressions = tuple(map_in_threads(fit_arm, range(1, n_arms)))
        totals = np.bincount(study.arm, study.design.fitting_weight, n_arms)
        return cls(regressions, totals / totals.sum())

    def reconcile(self, study: Study, matrix: Matrix) -> Self:
        """Shift the effects until their mean is within a standard error of the average effect.

        The regressions are more precise than that unbiased estimate if their assumptions hold. This
        limits their bias otherwise (Efron and Morris 1971).
        """
        if np.bincount(study.arm, study.comparable).min() < _MIN_COMPARABLE_ROWS:
            return self
        population, rows = study.cleaned.take_population(), study.population_rows
        rows = np.arange(len(study)) if rows is None else rows
        mean = population.design.mean(self.predict_out_of_fold(study, matrix, rows))
        gaps, errors = population.average.estimate - mean, population.average.standard_error
        shifts = (np.sign(gaps) * (np.abs(gaps) - _MAX_DISAGREEMENT * errors).clip(0)).tolist()
        shifted = (
            replace(x, shift=shift) for x, shift in zip(self.regressions, shifts, strict=True)
        )
        return replace(self, regressions=tuple(shifted))

    def predict_out_of_fold(self, study: Study, matrix: Matrix, rows: Codes) -> Floats:
        """Return the effects (rows, K-1) of `study`'s rows, from its out-of-fold first stage."""

        def predict_chunk(chunk: slice) -> Floats:
            outcomes = self.predict_outcomes(matrix[rows[chunk]], study.first_stage[rows[chunk]])
            return subtract_control(outcomes.clip(0, 1) if study.sample.binary else outcomes)

        return np.vstack(map_in_threads(predict_chunk, [*iter_chunks(len(rows), _CELLS_PER_ROW)]))

    def predict_outcomes(self, matrix: Matrix, first_stage: Floats) -> Floats:
        """Return outcomes (n, K) with this stage's effects and the first stage's mean over arms."""
        effects, baseline = np.zeros(first_stage.shape), first_stage[:, 0]
        for k, regression in enumerate(self.regressions, 1):
            effects[:, k] = regression.predict_effect(
                matrix, baseline, first_stage[:, k] - baseline
            )
        return np.asarray(((first_stage - effects) @ self.arm_weights)[:, None] + effects)

    def predict_effect_variance(
        self, matrix: Matrix, first_stage: Floats, ensemble_variance: Floats
    ) -> Floats:
        """Return the effects' error variance (n, K-1), given the variance of members' effects."""
        variances, baseline = np.empty_like(first_stage[:, 1:], float), first_stage[:, 0]
        for k, regression in enumerate(self.regressions):
            effect = first_stage[:, k + 1] - baseline
            variances[:, k] = regression.predict_variance(
                matrix, baseline, effect, ensemble_variance[:, k]
            )
        return variances


def _compute_residuals(study: Study, indices: Codes, k: int, external_baseline: bool) -> Residuals:
    """Return the residuals of the rows in arm `k` or the control, conditional on those two arms.

    `indices` are the study's rows in the feature matrix.
    """
    in_pair, design = (study.arm == 0) | (study.arm == k), study.design
    baseline, first_treated = study.first_stage[:, [0, k]].T
    outcomes, probabilities = study.outcomes[:, [0, k]], study.propensity[:, [0, k]]
    propensity = probabilities[:, 1] / probabilities.sum(axis=1).clip(1e-300)
    expected = outcomes[:, 0] + propensity * (outcomes[:, 1] - outcomes[:, 0])
    outcome, treatment = study.sample.effect_y - expected, (study.arm == k) - propensity
    if external_baseline and design.cluster is None and propensity.std() < _TRIAL_PROPENSITY_STD:
        # Compare treated rows with the baseline, which is less noisy than the controls. The
        # controls still correct it through the intercept and the nuisance terms.
        outcome, treatment = study.sample.effect_y - baseline, 1.0 * (study.arm == k)
    uncentred = treatment
    if study.strata.codes:
        outcome = study.strata.center(outcome, in_pair, design.fitting_weight)
        treatment = study.strata.center(treatment, in_pair, design.fitting_weight)
    rows = Residuals(
        indices,
        outcome,
        treatment,
        propensity,
        baseline,
        first_treated - baseline,
        design.fitting_weight,
        design.cluster,
        _compute_binary_variance(outcomes, propensity) if study.sample.binary else None,
        study.sample.is_zero_bounded,
    )
    rows = rows.add_levels(study.strata.small_levels, uncentred, in_pair)
    return rows if in_pair.all() else rows.take(np.flatnonzero(in_pair))


def _compute_binary_variance(outcomes: Floats, propensity: Floats) -> Floats:
    """Average each arm's p (1 - p), weighted as in the score: by the other arm's propensity."""
    variances = outcomes.clip(0, 1) * (1 - outcomes.clip(0, 1))
    return np.asarray(propensity * variances[:, 0] + (1 - propensity) * variances[:, 1])
