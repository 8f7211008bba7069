"""LITE as a DoWhy estimator: `method_name="backdoor.lite_ext.dowhy.LITEEstimator"`.

DoWhy's EconML wrapper passes the confounders only to a parameter named W, and silently drops them
if there is none. This class reads them from the identified estimand instead.
"""

import reprlib
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from dowhy.causal_estimator import CausalEstimate, CausalEstimator
from sklearn.base import clone

from lite_ext.data import columns
from lite_ext.data.sample import Sample
from lite_ext.estimators.lite import LITE
from lite_ext.inference.diagnostics import diagnose_overlap, emit_warnings


class LITEEstimator(CausalEstimator):
    """A DoWhy estimator of doubly robust average effects and of LITE's effect for each row.

    Args:
        identified_estimand: The result of DoWhy's `identify_effect`.
        model: An unfitted `LITE`, passed as `method_params={"model": ...}`.
        **options: Passed to DoWhy's `CausalEstimator`.
    """

    def __init__(self, identified_estimand: Any, model: LITE | None = None, **options: Any) -> None:
        super().__init__(identified_estimand, **options)
        self.model = LITE(random_state=0) if model is None else model

    def fit(self, data: pd.DataFrame, effect_modifier_names: list[str] | None = None) -> Self:
        """Fit a clone of `model` on the adjustment set and the effect modifiers.

        Args:
            data: A table with the outcome, the treatment and the covariates.
            effect_modifier_names: Additional covariates. Names absent from `data` are ignored.

        Returns:
            This estimator.

        Raises:
            ValueError: If the estimand is not identified by an adjustment set, or does not have
                exactly one outcome and one treatment.
        """
        estimand = self._target_estimand
        if not estimand.identifier_method.startswith(("backdoor", "general_adjustment")):
            raise ValueError(f"LITE requires an adjustment set, got {estimand.identifier_method!r}")
        names = [*estimand.outcome_variable, *estimand.treatment_variable]
        if len(names) != 2:
            raise ValueError(
                f"LITE takes one outcome and one treatment, got {columns.format_values(names)}"
            )
        self._effect_modifier_names = [x for x in effect_modifier_names or [] if x in data]
        self._covariates = sorted({*estimand.get_adjustment_set(), *self._effect_modifier_names})
        X, y, treatment = self._split_columns(data)
        control = self.model.control
        if control is None:  # DoWhy passes it only to `estimate_effect`, so any arm works here.
            control = columns.factorize(treatment)[1][0]
        self.model_ = clone(self.model).set_params(control=control)
        self._study = self.model_.fit_sample(Sample.from_inputs(X, y, treatment, control=control))
        self._data = data[[*self._covariates, *names]]
        emit_warnings(self._study.diagnose(), diagnose_overlap(self._study))
        return self

    def estimate_effect(
        self,
        data: pd.DataFrame,
        treatment_value: Any = 1,
        control_value: Any = 0,
        target_units: Any = "ate",
        **_: Any,
    ) -> CausalEstimate:
        """Estimate the effect of `treatment_value` relative to `control_value`.

        Args:
            data: The table. The model is refitted if it differs from the one passed to `fit`.
            treatment_value: The label of the treated arm.
            control_value: The label of the reference arm.
            target_units: "ate", "att", "atc", or a function from `data` to a row mask.

        Returns:
            An estimate whose `value` is the doubly robust average over the target rows, and whose
            `cate_estimates` are LITE's effects for those rows.

        Raises:
            ValueError: If the two labels are equal or unknown, or `target_units` is unsupported.
        """
        self.update_input(treatment_value, control_value, target_units)
        X, y, treatment = self._split_columns(data)
        if not self._data.equals(data[list(self._data)]):
            self.fit(data, self._effect_modifier_names)
        study = self._study
        treated, control = columns.look_up_arms([treatment_value, control_value], study.arms)
        if treated == control:
            raise ValueError(f"treatment_value and control_value are both {control_value!r}")

        # The index of each arm among the contrasts, with the other arm as the reference.
        treated_index, control_index = treated - (treated > control), control - (control > treated)
        if callable(target_units) or (isinstance(target_units, str) and target_units == "ate"):
            mask = target_units(data) if callable(target_units) else np.ones(len(data))
            rows = np.asarray(mask, bool)
            self._average = study.swap_control(control).take(rows).average[treated_index]
        elif isinstance(target_units, str) and target_units == "att":
            rows = study.arm == treated
            self._average = study.swap_control(control).average_on_treated[treated_index]
        elif isinstance(target_units, str) and target_units == "atc":
            # The effect on the controls is that on the treated, with the arms' roles swapped.
            rows = study.arm == control
            swapped = study.swap_control(treated).average_on_treated[control_index]
            self._average = replace(swapped, estimate=-swapped.estimate)
        else:
            raise ValueError(
                '`target_units` must be "ate", "att", "atc" or a function, got '
                f"{reprlib.repr(target_units)}; for new rows, call "
                "estimate.estimator.model_.predict_outcomes"
            )

        outcomes = self.model_.predict_outcomes(X[rows])
        estimate = CausalEstimate(
            data=data,
            treatment_name=self._target_estimand.treatment_variable,
            outcome_name=self._target_estimand.outcome_variable,
            estimate=self._average.estimate.item(),
            target_estimand=self._target_estimand,
            realized_estimand_expr=f"{y.name} ~ {treatment.name} | {', '.join(self._covariates)}",
            control_value=control_value,
            treatment_value=treatment_value,
            cate_estimates=outcomes[:, treated] - outcomes[:, control],
        )
        estimate.add_estimator(self)
        return estimate

    def _estimate_confidence_intervals(
        self, confidence_level: float, method: Any = None
    ) -> tuple[float, float]:
        _, low, high = self._average.compute_interval(confidence_level)
        return low, high

    def _estimate_std_error(self, method: Any = None) -> float:
        return float(self._average.standard_error.item())

    def _test_significance(self, estimate_value: float, method: Any = None) -> dict[str, float]:
        one_sided = self._average.compute_p_value().item()
        return {"p_value": 2 * min(one_sided, 1 - one_sided)}

    def _split_columns(self, data: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series, pd.Series]:
        estimand = self._target_estimand
        y, treatment = data[estimand.outcome_variable[0]], data[estimand.treatment_variable[0]]
        return data[self._covariates], y, treatment
