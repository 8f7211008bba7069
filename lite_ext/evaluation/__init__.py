"""Estimates with intervals, checks of any model's predicted effects, and decisions.

Fit a `Study` once; the functions read its doubly robust scores and return data frames.
"""

from lite_ext.evaluation.accuracy import calibration, calibration_slope, gain_over_constant
from lite_ext.evaluation.averages import (
    arm_means,
    average_effect,
    compare_arms,
    effect_on_treated,
    effects_by_group,
    relative_effect,
)
from lite_ext.evaluation.confounding import balance, overlap, placebo, sensitivity
from lite_ext.evaluation.importance import drivers
from lite_ext.evaluation.projection import best_linear_projection
from lite_ext.evaluation.ranking import qini, qini_curve, rate
from lite_ext.evaluation.uptake import complier_effects_by_group, effect_on_compliers
from lite_ext.inference.study import Study
from lite_ext.policy.rule import DosePolicy, Policy, Rule
from lite_ext.policy.value import policy_value

__all__ = [
    "DosePolicy",
    "Policy",
    "Rule",
    "Study",
    "arm_means",
    "average_effect",
    "balance",
    "best_linear_projection",
    "calibration",
    "calibration_slope",
    "compare_arms",
    "complier_effects_by_group",
    "drivers",
    "effect_on_compliers",
    "effect_on_treated",
    "effects_by_group",
    "gain_over_constant",
    "overlap",
    "placebo",
    "policy_value",
    "qini",
    "qini_curve",
    "rate",
    "relative_effect",
    "sensitivity",
]
