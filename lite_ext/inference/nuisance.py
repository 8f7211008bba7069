"""The part of a cross-fit that needs no first stage, and so can run while the networks train."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lite_ext.data.folds import OutOfFold, Split
from lite_ext.data.sample import Sample
from lite_ext.inference.learners import Learners, prepare_folds
from lite_ext.inference.outcomes import cross_fit_learners, cross_fit_outcomes, stack_outcomes
from lite_ext.inference.propensity import PropensityFit
from lite_ext.inference.strata import Strata, fit_balancing_terms
from lite_ext.inference.terms import NuisanceTerms
from lite_ext.utils.arrays import Floats, select_own_arm
from lite_ext.utils.threads import run_concurrently


@dataclass(frozen=True, eq=False)
class NuisanceModels:
    sample: Sample
    splits: Sequence[Split]
    propensity_fit: PropensityFit
    learned: OutOfFold[Learners]  # of the observed outcomes
    balancing_terms: NuisanceTerms | None

    @classmethod
    def fit(
        cls,
        sample: Sample,
        splits: Sequence[Split],
        rng: np.random.Generator,
        propensity_fit: PropensityFit | None = None,
    ) -> Self:
        observed = sample.observed

        def fit_on_folds() -> list[Any]:
            folds = prepare_folds(observed, splits)
            shared = folds if observed is sample else ()
            return run_concurrently(
                lambda: propensity_fit or PropensityFit.fit(sample, splits, rng, shared),
                lambda: cross_fit_learners(observed, splits, folds),
            )

        models, terms = run_concurrently(fit_on_folds, lambda: fit_balancing_terms(observed))
        return cls(sample, splits, models[0], models[1], terms)

    def combine_outcomes(
        self, rng: np.random.Generator, first_stage: Floats | None
    ) -> tuple[Floats, Floats, Strata]:
        """Return the stacked outcomes, `first_stage` with those in place of NaN, and the strata."""
        sample, observed = self.sample, self.sample.observed
        outcomes = stack_outcomes(observed, self.learned, rng, first_stage)
        if first_stage is None:
            first_stage = outcomes.copy()
        elif np.isnan(first_stage).any():
            first_stage = np.where(np.isnan(first_stage), outcomes, first_stage)
        strata = Strata.find(observed, outcomes, self.propensity_fit, self.balancing_terms)
        if hidden := strata.hide_levels(observed, outcomes):
            outcomes = cross_fit_outcomes(hidden, self.splits, rng)
        if strata.codes:
            residuals = sample.fitting_y - select_own_arm(outcomes, sample.arm)
            outcomes += strata.compute_level_means(residuals, observed.design.weights > 0)[:, None]
        return outcomes, first_stage, strata
