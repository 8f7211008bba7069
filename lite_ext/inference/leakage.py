"""Detects in-sample predictions, whose evaluation on the same rows would be biased upwards."""

from typing import Any

import numpy as np

from lite_ext.data.sample import Covariates
from lite_ext.utils.arrays import Floats, subsample_rows, to_dense

LEAKAGE_MESSAGE = (
    "come from a model that was fitted on the study's own rows, which would bias the evaluation; "
    "use the .study and .effects of analysis.held_out"
)

_MAX_COMPARED_ROWS = 5000
_MAX_COINCIDENT_VALUES = 20  # So few distinct predictions can have the same order by coincidence.


def is_derived_from(values: Any, fitted_effects: Floats | None, covariates: Covariates) -> bool:
    """Whether `values` are a column of `fitted_effects`, or one rescaled, rounded, ranked or cut.

    An order that a single covariate also gives is no evidence of that.
    """
    if fitted_effects is None:
        return False
    rows = subsample_rows(len(fitted_effects), _MAX_COMPARED_ROWS)
    values, columns = np.asarray(values, np.float64)[rows], fitted_effects[rows].T
    for column in columns:
        tolerance = 1e-5 * np.abs(column).max()
        is_equal = any(np.allclose(values, sign * column, 0, tolerance) for sign in (1, -1))
        if is_equal and np.ptp(column) > 2 * tolerance:
            return True
    varied = (column for column in columns if len(np.unique(column)) > _MAX_COINCIDENT_VALUES)
    if not (np.ptp(values) and any(_is_monotone(values, column) for column in varied)):
        return False
    features = to_dense(covariates[rows][:, : covariates.features.n_common])
    return not any(_is_monotone(values, feature) for feature in features.T)


def _is_monotone(values: Floats, argument: Floats) -> bool:
    """Whether `values` are a monotone function of `argument`."""
    order = np.argsort(argument)
    steps = np.diff(values[order])
    is_function = not steps[np.diff(argument[order]) == 0].any()
    return is_function and bool((steps >= 0).all() or (steps <= 0).all())
