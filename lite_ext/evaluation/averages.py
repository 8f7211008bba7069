"""Doubly robust effects on everyone, on the treated and on groups, and the arms' means."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lite_ext.data.columns import Label, look_up_arms
from lite_ext.evaluation.groups import MAX_GROUPS, resolve_groups
from lite_ext.inference.estimates import Estimates
from lite_ext.inference.groups import find_present_groups
from lite_ext.inference.ratios import Ratio, compute_mean_covariance
from lite_ext.inference.study import Study
from lite_ext.utils.arrays import Codes


def average_effect(study: Study, *, level: float = 0.95) -> pd.DataFrame:
    """Each arm's average effect (ATE) against the control or, for a dose, the average slope.

    Args:
        study: The evaluation data.
        level: The confidence level.

    Returns:
        One row per treated `arm`, with `rows`, `estimate`, `low`, `high` and `standard_error`.
    """
    return study.to_headline_frame(level, rows=len(study))


def effect_on_treated(study: Study, *, level: float = 0.95) -> pd.DataFrame:
    """Each arm's effect on the rows that got it (ATT).

    It needs controls like the treated rows, but not treated rows like every control.

    Args:
        study: The evaluation data.
        level: The confidence level.

    Returns:
        One row per treated `arm`, with `rows`, `estimate`, `low`, `high` and `standard_error`.
    """
    study.require_arms("effect_on_treated")
    counts = np.bincount(study.arm)[1:]
    return study.to_frame(study.average_on_treated, level, study.sample.effect_limit, rows=counts)


def compare_arms(study: Study, arm: Label, *, level: float = 0.95) -> pd.DataFrame:
    """The average effect of giving one `arm` in place of each of the others.

    Args:
        study: The evaluation data.
        arm: The label of the arm to compare.
        level: The confidence level.

    Returns:
        One row per other `arm`, with `estimate`, `low`, `high` and `standard_error`.

    Raises:
        ValueError: `arm` is not one of the study's arms.
    """
    study.require_arms("compare_arms")
    index = look_up_arms([arm], study.actions)
    others = np.delete(np.arange(len(study.actions)), index)
    scores = np.pad(study.scores, [(0, 0), (1, 0)])
    floor = (study.design.weights / len(study)) ** 2 @ study.compute_score_variance_floor()
    lead = Estimates.mean(scores[:, index] - scores[:, others], study.design)
    lead, labels = lead.apply_variance_floor(floor[index] + floor[others]), study.actions
    return study.to_frame(lead, level, study.sample.effect_limit, arm=[labels[k] for k in others])


def arm_means(study: Study, *, level: float = 0.95) -> pd.DataFrame:
    """The mean outcome had all rows got each arm, the control first.

    Args:
        study: The evaluation data.
        level: The confidence level.

    Returns:
        One row per `arm`, with `estimate`, `low`, `high` and `standard_error`.
    """
    study.require_arms("arm_means")
    frame = study.to_frame(study.means, level, arm=study.actions)
    if study.sample.binary:
        frame[["estimate", "low", "high"]] = frame[["estimate", "low", "high"]].clip(0, 1)
    return frame


def relative_effect(study: Study, *, level: float = 0.95) -> pd.DataFrame:
    """Each arm's average effect over the control's mean: 0.1 is a lift of 10%.

    For a 0/1 outcome, one more than this is the risk ratio. The interval is Fieller's, and is
    unbounded if the control's mean could be zero.

    Args:
        study: The evaluation data.
        level: The confidence level.

    Returns:
        One row per treated `arm`, with `estimate`, `low`, `high` and `standard_error`.
    """
    study.require_arms("relative_effect")
    covariance = compute_mean_covariance(study.scores, study.control_scores[:, None], study.design)
    columns = Ratio(study.average, study.means[0], covariance).to_columns(level)
    return pd.DataFrame({"arm": pd.Series(study.actions[1:], dtype=object), **columns})


def effects_by_group(
    study: Study, groups: ArrayLike | str, *, max_groups: int = MAX_GROUPS, level: float = 0.95
) -> pd.DataFrame:
    """The average effect or slope within each group, which must have been fixed before treatment.

    Args:
        study: The rows.
        groups: A covariate's name, a list of names to cross, or a value for each row. Ordered
            categories keep their order.
        max_groups: Numbers or dates with more distinct values are cut into quartiles. Of more
            labels, the rarest are pooled.
        level: The intervals' confidence level.

    Returns:
        A row for each arm and `group`. `equality_p_value` tests that an arm's effect is equal in
        all groups, so it is the same in all of that arm's rows.
    """
    codes, labels = resolve_groups(study, groups, max_groups)
    frames = [tabulate_groups(study, k, codes, labels, level) for k in range(len(study.estimands))]
    return pd.concat(frames, ignore_index=True)


def tabulate_groups(
    study: Study, index: int, codes: Codes, labels: Sequence[Any], level: float
) -> pd.DataFrame:
    """The estimand at `index` in each present group, and the p-value of their equality."""
    means, p_value = study.estimate_by_group(index, codes)
    columns = means.to_columns(level, study.headline_limit) | {"equality_p_value": p_value}
    return make_group_frame(study, index, codes, labels).assign(**columns)


def make_group_frame(study: Study, index: int, codes: Codes, labels: Sequence[Any]) -> pd.DataFrame:
    present = find_present_groups(codes, study.design)
    arm = pd.Series([study.estimands[index]] * len(present), dtype=object)
    groups = [labels[code] for code in present.tolist()]
    return pd.DataFrame({"arm": arm, "group": groups, "rows": np.bincount(codes)[present]})
