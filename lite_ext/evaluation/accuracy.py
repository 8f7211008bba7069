"""How well predicted effects match observed ones."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lite_ext.evaluation.averages import tabulate_groups
from lite_ext.evaluation.groups import assign_quantile_groups
from lite_ext.inference.study import Study


def gain_over_constant(study: Study, effects: ArrayLike, *, level: float = 0.95) -> pd.DataFrame:
    """The reduction in mean squared error from the best constant effect to `effects`.

    Args:
        study: The evaluation data.
        effects: Out-of-sample predicted effects for its rows, (n,) or (n, K-1).
        level: The confidence level.

    Returns:
        One row per treated `arm`, with `estimate`, `low`, `high` and `standard_error`.

    Raises:
        ValueError: `effects` does not match the study's rows, or is known to be in-sample.
    """
    study.require_arms("gain_over_constant")
    return study.to_frame(study.estimate_gain_over_constant(study.check_effects(effects)), level)


def calibration(
    study: Study, effects: ArrayLike, *, n_groups: int = 5, level: float = 0.95
) -> pd.DataFrame:
    """The observed effect beside the `predicted` one, in `n_groups` quantile groups (GATES).

    Args:
        study: The evaluation data.
        effects: Out-of-sample predicted effects for its rows, (n,) or (n, K-1).
        n_groups: The number of quantile groups.
        level: The confidence level.

    Returns:
        One row per `arm` and `group`, with its `rows`, its mean `predicted` effect, and the
        observed `estimate`, `low`, `high` and `standard_error`.

    Raises:
        ValueError: `effects` does not match the study's rows, or is known to be in-sample, or
            `n_groups` is below 2.
    """
    if n_groups < 2:
        raise ValueError(f"n_groups must be at least 2, got {n_groups}")
    frames, weights = [], study.design.weights
    for index, predicted in enumerate(study.project_effects(study.check_effects(effects)).T):
        codes = assign_quantile_groups(predicted, n_groups)
        groups = tabulate_groups(study, index, codes, range(1, n_groups + 1), level)
        totals = np.bincount(codes, weights)
        means = np.bincount(codes, weights * predicted)[totals > 0] / totals[totals > 0]
        frames.append(groups.drop(columns="equality_p_value").assign(predicted=means))
    return pd.concat(frames, ignore_index=True)


def calibration_slope(study: Study, effects: ArrayLike, *, level: float = 0.95) -> pd.DataFrame:
    """The slope of observed on predicted effects: 1 if calibrated, 0 if they are unrelated.

    A slope above 0 shows heterogeneity; `p_value` tests that, one-sided.

    Args:
        study: The evaluation data.
        effects: Out-of-sample predicted effects for its rows, (n,) or (n, K-1).
        level: The confidence level.

    Returns:
        One row per treated `arm`, with `p_value`, `estimate`, `low`, `high` and `standard_error`.

    Raises:
        ValueError: `effects` does not match the study's rows, or is known to be in-sample.
    """
    slope = study.estimate_calibration_slope(study.check_effects(effects))
    return study.to_frame(slope, level, arm=study.estimands).assign(p_value=slope.compute_p_value())
