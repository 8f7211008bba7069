"""The value of a policy, estimated from a study's scores."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lite_ext.data.columns import format_values
from lite_ext.inference.dose_study import DoseStudy
from lite_ext.inference.estimates import Estimates
from lite_ext.inference.study import Study
from lite_ext.policy.rule import Policy, Rule
from lite_ext.utils.arrays import Floats


class Valuation:
    """Gains per row, after a rule's costs.

    A policy is each row's probability of each action, and broadcasts to (n, K). It must not depend
    on the rows' own outcomes. The baseline is treating nobody or, since not every row can go
    without a dose, the doses as they were given.
    """

    def __init__(self, study: Study, rule: Rule) -> None:
        self._study, self._rule, self._gains = (
            study,
            rule,
            rule.compute_gains(study.scores, study.cost),
        )
        weights = study.design.weights[:, None] / len(study)
        self._variance_floor = study.compute_score_variance_floor() * weights**2
        self._baseline, self._observed_gain = np.eye(len(rule.actions))[0], np.zeros(1)
        if isinstance(study, DoseStudy):
            benefit = (study.y - study.control_scores) * (1 if rule.higher_is_better else -1)
            cost = compute_unit_costs(study, rule) * (
                abs(study.sample.dose) - abs(study.sample.bands.knots[0])
            )
            self._baseline, self._observed_gain = 0 * self._baseline, benefit - cost

    def estimate_lead(self, policy: Floats, rival: Floats, offset: Any = 0) -> Estimates:
        """The gain of `policy` over `rival`, less the mean of `offset`."""
        weights, design = np.broadcast_to(policy - rival, self._gains.shape), self._study.design
        scores = np.einsum("ik,ik->i", weights, self._gains) - offset
        floor = np.einsum("ik,ik,ik->", weights, weights, self._variance_floor)
        result = Estimates.mean(scores[:, None], design).apply_variance_floor(floor)
        if not np.any(variance := self._study.index_variance):
            return result
        return result.add_variance(np.sum(abs(design.mean(weights)[1:]) * np.sqrt(variance)) ** 2)

    def estimate_gain(self, policy: Floats) -> Estimates:
        return self.estimate_lead(policy, self._baseline, self._observed_gain)

    def estimate_selection_bias(self, policy: Floats) -> float:
        """By how much choosing among many arms by their average gains overstates that of `policy`.

        It is what James-Stein shrinkage towards the treated arms' mean removes.
        """
        design, gains = self._study.design, self._gains[:, 1:]
        if self._rule.is_dose or (count := gains.shape[1]) <= 3:
            return 0.0
        deviations = Estimates.mean(gains - gains.mean(axis=1, keepdims=True), design)
        noise = np.sum(deviations.standard_error**2) * (count - 3) / (count - 1)
        shrinkage = min(noise / (deviations.estimate @ deviations.estimate or 1), 1)
        fractions = design.mean(np.broadcast_to(policy, self._gains.shape))
        return float(shrinkage * fractions[1:] @ deviations.estimate)

    def compare(self, policy: Floats, rival: Floats, level: float) -> dict[str, float]:
        """The gain of `rival`, and the `lead` of `policy` over it."""
        lead, low, high = self.estimate_lead(policy, rival).compute_interval(level)
        gain = self.estimate_gain(rival).to_columns(level)
        return gain | {"lead": lead, "lead_low": low, "lead_high": high}

    def tabulate(self, policy: Floats, level: float) -> pd.DataFrame:
        """As `policy_value` describes it."""
        rule, one_hot = self._rule, np.eye(len(self._rule.actions))
        fractions = self._study.design.mean(np.broadcast_to(policy, self._gains.shape))
        rivals = [
            ("policy", None, fractions),
            ("random", None, fractions),
            *(("everybody", *pair) for pair in zip(rule.actions[1:], one_hot[1:], strict=True)),
            ("nobody", None, one_hot[0]),
        ]
        frame = pd.DataFrame(
            {
                "rule": name,
                "treated_share": 1 - mix[0],
                "affordable": mix is fractions or rule.can_afford(float(mix @ rule.spend)),
                **self.compare(policy, policy if name == "policy" else mix, level),
            }
            for name, _, mix in rivals
        )
        frame.insert(1, "arm", pd.Series([arm for _, arm, _ in rivals], dtype=object))
        return frame


def compute_unit_costs(study: DoseStudy, rule: Rule) -> Floats | float:
    """The cost of one unit of the dose, for all rows or for each."""
    if study.cost is None:
        return rule.unit_cost or 0.0
    return np.asarray(study.cost.sum(axis=1) / np.abs(study.sample.bands.knots).sum())


def policy_value(study: Study, policy: Policy, *, level: float = 0.95) -> pd.DataFrame:
    """The gain per row over treating nobody, after costs, of a policy and of simple rules.

    Args:
        study: The rows to evaluate on.
        policy: Fitted to those rows, from a model that was not.
        level: The intervals' confidence level.

    Returns:
        A row for each `rule`: "policy", "random" (the same numbers of each arm), "everybody" (once
        for each `arm`) and "nobody". `lead`, with its own interval, is the policy's gain over it.

    Raises:
        ValueError: `policy` is for other rows or arms, or follows in-sample predictions.
    """
    if (tuple(actions := policy.rule.actions), len(policy.codes)) != (study.actions, len(study)):
        raise ValueError(
            f"the policy is for {len(policy.codes):,} rows and {format_values(actions)}, "
            f"but the study has {len(study):,} rows and the arms {format_values(study.actions)}"
        )
    study.check_effects(policy.predicted.effects)
    study = replace(study, cost=policy.predicted.cost)
    return Valuation(study, policy.rule).tabulate(policy.to_probabilities(), level)
