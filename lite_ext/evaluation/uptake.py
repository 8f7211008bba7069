"""The effect of taking a treatment, where the arms only offer it.

The arm is an instrument. Its effect on the outcome, divided by its effect on uptake, is the effect
on the compliers: those who take the treatment if and only if it is offered. That assumes that the
offer acts only through uptake (exclusion), and that it has no defiers (monotonicity).
"""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lite_ext.evaluation.averages import average_effect, make_group_frame
from lite_ext.evaluation.groups import MAX_GROUPS, resolve_groups
from lite_ext.inference.estimates import Estimates
from lite_ext.inference.groups import compare_group_means, list_group_rows
from lite_ext.inference.ratios import Ratio, compute_mean_covariance
from lite_ext.inference.study import Study
from lite_ext.utils.arrays import Codes


def effect_on_compliers(study: Study, uptake: Study, *, level: float = 0.95) -> pd.DataFrame:
    """Each arm's local average treatment effect (LATE), from a second study of `uptake` (0/1).

    The interval is unbounded unless the arm clearly changes uptake.

    Args:
        study: The evaluation data.
        uptake: A study of the same rows whose outcome is uptake (0/1).
        level: The confidence level.

    Returns:
        A frame with the columns of `average_effect`.

    Raises:
        ValueError: The studies have different rows, or the outcome of `uptake` is not 0/1.
    """
    _require_same_rows(study, uptake)
    covariance = compute_mean_covariance(study.scores, uptake.scores, study.design)
    ratio = Ratio(study.average, uptake.average, covariance)
    return average_effect(study).assign(**ratio.to_columns(level))


def complier_effects_by_group(
    study: Study,
    uptake: Study,
    groups: ArrayLike | str,
    *,
    max_groups: int = MAX_GROUPS,
    level: float = 0.95,
) -> pd.DataFrame:
    """As `effects_by_group`, for each group's compliers.

    `equality_p_value` compares only the groups whose intervals are bounded.

    Args:
        study: The evaluation data.
        uptake: A study of the same rows whose outcome is uptake (0/1).
        groups: As in `effects_by_group`.
        max_groups: As in `effects_by_group`.
        level: The confidence level.

    Returns:
        A frame with the columns of `effects_by_group`.

    Raises:
        ValueError: The studies have different rows, or the outcome of `uptake` is not 0/1.
    """
    _require_same_rows(study, uptake)
    codes, labels = resolve_groups(study, groups, max_groups)
    frames = [
        make_group_frame(study, k, codes, labels).assign(
            **_estimate_by_group(study, uptake, k, codes, level)
        )
        for k in range(len(study.estimands))
    ]
    return pd.concat(frames, ignore_index=True)


def _estimate_by_group(
    study: Study, uptake: Study, k: int, codes: Codes, level: float
) -> dict[str, ArrayLike]:
    groups, design = list_group_rows(codes, study.design), study.design
    effect, taken = study.scores[:, k], uptake.scores[:, k]
    effects, first_stages = (
        Estimates.concatenate(x.iter_group_effects(k, groups)) for x in (study, uptake)
    )
    covariances = [
        compute_mean_covariance(effect[rows, None], taken[rows, None], design.take(rows))
        for rows in groups
    ]
    columns = Ratio(effects, first_stages, np.concatenate(covariances)).to_columns(level)

    # To first order, a group's ratio is the mean of these scores.
    scores, errors = np.zeros(len(study)), columns["standard_error"]
    for j in np.flatnonzero(np.isfinite(errors)):
        rows, value = groups[j], columns["estimate"][j]
        scores[rows] = value + (effect[rows] - value * taken[rows]) / first_stages.estimate[j]
    means = Estimates(columns["estimate"], errors, effects.degrees_of_freedom)
    return columns | {"equality_p_value": compare_group_means(means, scores, codes, design)}


def _require_same_rows(study: Study, uptake: Study) -> None:
    if study.arms != uptake.arms or not np.array_equal(study.arm, uptake.arm):
        raise ValueError("the studies of the outcome and of uptake must have the same rows")
    if not np.isin(uptake.sample.y, (0, 1)).all():
        raise ValueError("the outcome of the second study must be uptake, as 0 or 1")
