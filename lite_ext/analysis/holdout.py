"""Cross-fitted predictions: each row's effects from models that were fitted on other rows.

The rows are halved several times, each half predicts the other, and a row's predictions are
averaged, so that no finding depends on one split.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from lite_ext.data.folds import assign_folds
from lite_ext.data.sample import Sample, require_units
from lite_ext.estimators.arms import squeeze_effects
from lite_ext.estimators.base import EffectModel
from lite_ext.inference.diagnostics import diagnose_mediators, diagnose_overlap
from lite_ext.inference.study import Study
from lite_ext.policy.decision import HeldOut
from lite_ext.utils.arrays import Codes, Floats
from lite_ext.utils.threads import map_in_threads

_MIN_ROWS, _MIN_CLUSTERS = 10, 4  # of each arm, so that each half has enough
_MAX_PART_ROWS = 1_000_000  # in each of the two parts, which are copied
# Each repeat costs two fits. With many rows, one is enough to find any effect of a useful size.
_REPEAT_COUNT, _MAX_REPEATED_ROWS = 3, 20_000


def require_splittable(sample: Sample, rows: Codes) -> None:
    """Raise ValueError if an arm has too few of `rows` to be split in two."""
    design, arm = sample.observed.design.take(rows), sample.arm[rows]
    for units, minimum in (replace(design, cluster=None), _MIN_ROWS), (design, _MIN_CLUSTERS):
        require_units(sample.arms, arm, units, minimum, "an analysis needs")


def require_overlap(study: Study) -> None:
    """Raise ValueError if too few rows are comparable."""
    try:
        require_splittable(study.sample, np.flatnonzero(study.comparable))
    except ValueError as error:
        cause = (
            f"Among the rows that can be compared, {error}. Does the treatment affect a covariate, "
            "or does one determine it? If whole groups got one arm, name them as `clusters`."
        )
        if found := diagnose_overlap(study, only_if_determined=True) or diagnose_mediators(study):
            cause = found.message
        raise ValueError(f"the arms do not overlap. {cause}") from None


def cross_fit_effects(
    model: EffectModel, rows: Any, study: Study, fitted: Floats
) -> tuple[HeldOut, HeldOut]:
    """Return one split's holdout rows, and the population's rows with predictions from all splits.

    `study` is the result of `model.fit_sample(rows)`, and `fitted` is that model's effects for it.
    """
    fold_count = int(np.clip(np.ceil(len(study) / _MAX_PART_ROWS), 2, _MIN_ROWS))
    has_weight = study.sample.observed.design.weights > 0
    strata = (4 * study.arm + 2 * study.comparable + has_weight).astype(np.int16)
    # The splits don't depend on the analysis's seed, so its findings hardly do.
    rng, splits = np.random.default_rng(0), []
    for _ in range(_REPEAT_COUNT if len(study) <= _MAX_REPEATED_ROWS else 1):
        fold = assign_folds(strata, fold_count, rng, study.design.cluster)
        halves = np.flatnonzero(fold == 0), np.flatnonzero(fold == 1)
        splits += [halves, halves[::-1]]
    budget = 2 / len(splits)  # Averaging over the repeats makes up for shorter fits.
    predictions = map_in_threads(lambda x: model.refit_effects(rows, study, *x, budget), splits)

    tested = (fold < 2) & (study.comparable | (study.population_rows is None))
    effects = np.zeros(fitted.shape)
    for (_, test), predicted in zip(splits, predictions, strict=True):
        # One half's error in the average is opposite to the other's, so it would bias the tests.
        centre = np.average(predicted, 0, study.design.weights[test] * tested[test] + 1e-100)
        effects[test] += (predicted - centre) * 2 / len(splits)
    population = study if tested.all() else study.take(tested)
    is_kept = study.comparable[test := splits[0][1]]
    return (
        HeldOut(study.take(test[is_kept]), squeeze_effects(predictions[0][is_kept])),
        HeldOut(population, effects[tested] + population.design.mean(fitted[tested])),
    )
