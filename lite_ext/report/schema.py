"""The schema of `Analysis.summary()` and of `summary.json`. The report reads nothing else.

A table is a list of rows. A row that holds an estimate has the keys `estimate`, `low`, `high` and
`standard_error`, and most have `arm`: a label or, for a dose, an amount or "slope". A figure that
can't be known is None, and a table that doesn't apply is None or empty.
"""

import math
from typing import Any, NotRequired, TypedDict

import numpy as np
import pandas as pd

type Row = dict[str, Any]


class DiagnosticSummary(TypedDict):
    """An entry of `concerns`."""

    name: str
    """The check's code, such as "not_random" or "outliers"."""
    gravity: str
    """The severity: "grave" withholds the decision, "warning" or "note"."""
    title: str
    message: str
    facts: Row
    """The values behind the message."""


class OverlapSummary(TypedDict):
    """The summary's `overlap`."""

    poor: bool
    rows_without: int
    """The rows whose propensity of some arm, or of half of the doses, is near zero."""
    histogram: list[Row]
    """As `evaluation.overlap`."""
    balance: Row | None
    """The `worst` and the `largest` rows of `evaluation.balance`, and an arm's `fewest_units`."""


class HeterogeneitySummary(TypedDict):
    """The summary's `heterogeneity`. Its tables are `lite_ext.evaluation`'s on holdout rows."""

    verdict: str
    differing_arms: list[Any]
    """The arms whose calibration slope is significantly above zero."""
    calibration_slope: list[Row]
    calibration: list[Row]
    gain_over_constant: list[Row]
    qini: list[Row]
    rate: list[Row]
    qini_curve: list[Row]
    drivers: list[Row]
    groups: list[Row]
    """For each significant driver, its `arm`, `covariate` and the groups' `effects`."""
    slopes_differ: NotRequired[bool]
    """For a dose only."""


class PolicySummary(TypedDict):
    """The summary's `policy`. A gain is over treating nobody, or over the doses as given."""

    higher_is_better: bool
    budget: float | None
    spend: float
    arms: list[Row]
    """Each action's `cost`, and the `rows` that get it."""
    cost_columns: list[str]
    """Those that give each row its own cost. `arms` then has the mean costs."""
    targeted: bool
    """False if every row is taken to have the average effect."""
    undecided_rows: int
    extrapolated_rows: int
    """Under poor overlap, the rows that are treated only if a gain has a probability of 90%."""
    tested_rows: int
    total_gain: Row
    tested_gain: Row
    """`total_gain` without the predicted gain of the extrapolated rows, like all gains below."""
    value: list[Row]
    """The gains per row, as in `evaluation.policy_value`."""
    gain_curve: list[Row]
    """The total gain at each `budget`."""
    without_budget: Row | None
    """The `spend` and the `further_gain` without a limit, if the budget binds."""
    simple_rule: Row | None
    """The best rule without targeting: its `arms`, its gain and the policy's `lead` over it."""
    tree: Row | None
    """The policy tree: its `leaves`, its gain and the policy's `lead` over it."""
    cost: NotRequired[float]
    """For a dose only, like the keys below: the cost of one unit."""
    doses: NotRequired[list[Row]]
    spend_as_given: NotRequired[float]
    over_lowest: NotRequired[Row]
    """The total gain over each row's lowest supported dose."""
    over_one_dose: NotRequired[Row]
    """The total gain over dosing all rows by the average curve."""


class Summary(TypedDict):
    """Every figure of an analysis."""

    title: str | None
    run: Row
    """The `seed`, and the `settings` that were given."""
    outcome: str
    binary_outcome: bool
    treatment: str
    covariates: list[Any]
    effect_modifiers: list[Any] | None
    """The covariates on which effects and decisions may depend, or None for all."""
    weights: str | None
    clusters: Row | None
    """Their `column` and `count`."""
    strata: Row | None
    """Their `column` and `count`."""
    rows: int
    level: float
    concerns: list[DiagnosticSummary]
    took: str | None
    held_out_rows: int
    """Those of one split, on which the heterogeneity tables are computed."""
    cross_fitted_rows: int
    """Those of all splits, on which `calibration_slope` is computed."""
    randomised: bool
    arms: list[Row]
    """Each action's `rows` and unadjusted `mean_outcome`, the control first."""
    overlap: OverlapSummary
    average_effect: list[Row] | None
    """None if poor overlap restricts it to `effect_on_comparable`."""
    effect_on_comparable: list[Row] | None
    effect_on_treated: list[Row]
    arm_comparison: Row | None
    """The best treated `arm`, and its effect `over_others`."""
    heterogeneity: HeterogeneitySummary
    policy: PolicySummary
    sensitivity: list[Row]
    survival: Row | None
    """For a censored time: the `event` column, the `horizon`, the arms' adjusted `curves`, the
    `effect_at_horizon` on survival, and the rows `censored` before it."""
    surrogate: Row | None
    """The `secondary` columns, `history_rows`, `rows_with_outcome`, the `checks`, the
    `explained_fraction` of the outcome beyond the covariates, and the `secondary_effects`."""
    adjusted_means: list[Row]
    relative_effect: list[Row] | None
    effect_on_compliers: list[Row] | None
    by: list[Row]
    """For each `column`, the groups' `effects`, and whether it `needs_adjusting`."""
    best_linear_projection: list[Row] | None
    missing_outcomes: list[Row] | None
    uptake: Row | None
    """The keys from `adjusted_means` to `missing_outcomes`, and `average_effect`, for `took`."""
    other_outcomes: list[Row]
    """The same for each further `outcome`."""
    doses: NotRequired[list[Row]]
    """For a dose only, like the keys below: each band, with its effect against `reference_dose`."""
    reference_dose: NotRequired[float]
    average_curve: NotRequired[list[Row]]
    straight_p_value: NotRequired[float]
    """Of the test that the average curve is linear."""
    average_slope: NotRequired[Row]
    explained_share: NotRequired[float]
    """The fraction of the dose's variance that the covariates explain."""


def to_json_value(value: Any) -> Any:
    """Frames become lists of rows. JSON has no NaN or infinity, so those become None."""
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records")
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
