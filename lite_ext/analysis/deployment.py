"""A policy in use: recommendations for new rows, and its evaluation on a later study."""

import json
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lite_ext import storage
from lite_ext.analysis.later_study import PolicyEvaluation, evaluate_on_study, fit_later_study
from lite_ext.analysis.roles import as_frame
from lite_ext.data.columns import Table, as_table
from lite_ext.data.drift import MIN_DRIFT_ROWS, DriftMonitor, Histogram
from lite_ext.estimators.base import ActionEffects, EffectModel
from lite_ext.policy.rule import Cost, Policy, Rule
from lite_ext.report.schema import Row
from lite_ext.storage.policy_file import read_policy
from lite_ext.utils.devices import Device

MODEL, POLICY, SUMMARY = "model.safetensors", "policy.json", "summary.json"


class StudyRecord(TypedDict):
    """What a policy keeps of its study. It is the key `study` of policy.json."""

    columns: dict[str, Any]  # by role: outcome, treatment, covariates, weights, clusters and so on
    missing_outcomes: str
    promised: Row | None  # the estimated gain per row
    histograms: list[Any]  # the fields of each `Histogram`
    has_coarse_keys: bool  # whether much of the budget goes to some of a set of identical rows


class Scores(NamedTuple):
    """The model's `predict_all` for some rows, and what the rule reads of them."""

    prediction: Any
    actions: ActionEffects


@dataclass(frozen=True, eq=False)
class DeployedPolicy:
    """The result of `load_policy`.

    Attributes:
        model: The fitted estimator.
        rule: The costs, the budget's price and the other settings that turn effects into actions.
    """

    model: EffectModel
    rule: Rule
    record: StudyRecord | None  # None for a directory of an earlier release without its summary

    def recommend(self, X: Any, budget: float | None = None, *, cost: Cost = None) -> NDArray[Any]:
        """The arm or dose for each new row, as `lite-ext predict` gives it.

        It warns of each covariate whose distribution differs from the study's.

        Args:
            X: The rows, with the effect modifiers and any columns of costs and `row_id`.
            budget: The most to spend on them. Without it, each row meets the price of the study's
                budget, and its action doesn't depend on the other rows.
            cost: In place of the study's costs, in any form that `analyze` takes.

        Returns:
            (n,) labels or doses.

        Raises:
            ValueError: A critical diagnostic withholds the recommendation, or `X` is invalid.
        """
        if reason := self.find_blocking_reason():
            raise ValueError(f"no arm can be recommended, since {reason}")
        table = as_table(X)
        policy = self.apply_terms(table, budget, cost)
        actions = policy.score_rows(table, set()).actions
        lines = list(self._describe_undecided_rows(actions))
        if table.shape[0] >= MIN_DRIFT_ROWS:
            (monitor := self.create_drift_monitor()).add_batch(table)
            lines += monitor.iter_shifts()
        for line in *lines, *self.list_warnings(budget):
            warnings.warn(line, stacklevel=2)
        if budget is None:
            rule = policy.rule
            return rule.to_labels(rule.apply_price(rule.build_path(actions)))
        return Policy.from_rule(
            policy.rule.set_budget(budget, len(actions.effects)), actions
        ).assignments

    def evaluate(self, table: Any, propensity: Any = None) -> PolicyEvaluation:
        """Estimate the net gain per row of `recommend` on a later study.

        Args:
            table: The later study, with the first one's outcome, treatment and effect modifiers.
                Its other covariates, weights, clusters and strata are used if `table` has them.
            propensity: Its known probabilities of treatment, as for `analyze`.

        Returns:
            The gain with its 95% interval, beside the promised gain and the best simple rule's.

        Raises:
            ValueError: `table` lacks a column, has other arms, or can't compare them.
        """
        if self.record is None:
            raise ValueError(f"a policy of an earlier release needs its {SUMMARY} to be evaluated")
        frame = as_frame(table)
        labels = self.recommend(frame)
        columns, missing = self.record["columns"], self.record["missing_outcomes"]
        study = fit_later_study(frame, self.model, self.rule, columns, missing, propensity)
        return evaluate_on_study(study, self.rule, labels, self.record["promised"])

    def find_blocking_reason(self) -> str | None:
        """Why the rule can't be applied to new rows, if it can't."""
        if self.rule.without_overlap == "undecided" and self.model.population_ is None:
            return (
                "the study had poor overlap, and this model has no propensity to tell which rows "
                "are comparable; fit it again to get that"
            )
        return (title := self.rule.blocking_diagnostic) and f"the study found: {title}"

    def apply_terms(self, table: Any, budget: float | None, cost: Cost) -> "DeployedPolicy":
        """With any new `cost`. `table` has its columns, and `budget` is still to be priced."""
        rule = self.rule
        if rule.duplicate_fraction and not self._has_coarse_keys:
            rule = replace(rule, duplicate_fraction=0.0)
        if cost is not None:
            rule = rule.set_cost(cost, table)
            if rule.has_costs != self.rule.has_costs and rule.price and budget is None:
                raise ValueError("the study's budget was in other units than `cost`; give `budget`")
        return replace(self, rule=rule if budget is None else replace(rule, budget_per_row=np.inf))

    def score_rows(self, table: Table, changed: set[int]) -> Scores:
        """`changed` is as for the model's `predict_all`. It marks rows, but changes no action."""
        encoding = self.model.features_.encoding
        parsed = encoding.parse(table)
        prediction = self.model.predict_all(parsed, changed=changed)
        actions = (self.model.predict_all(parsed, changed=set()) if changed else prediction).actions
        if ignored := {
            j: x for j, x in (actions.outside or {}).items() if not self.rule.is_decisive(j)
        }:
            # The model would extrapolate on these values, so they are taken as missing.
            masked = pd.DataFrame(encoding.align(table)).copy()
            for column, rows in ignored.items():
                masked.isetitem(column, masked.iloc[:, column].mask(rows))
            actions = self.model.predict_all(masked, changed=set()).actions
        return Scores(prediction, self.rule.add_row_data(actions, table, encoding))

    def create_drift_monitor(self) -> DriftMonitor:
        histograms = [Histogram(*x) for x in self.record["histograms"]] if self.record else []
        return DriftMonitor(histograms, self.model.features_.encoding)

    def list_warnings(self, budget: float | None) -> list[str]:
        message = (
            "the budget ends among rows with identical covariates, so their arms depend on their "
            "positions; pass many rows at once, or fit again with a `row_id` column"
        )
        return [message] * (self._has_coarse_keys and budget is None)

    @property
    def _has_coarse_keys(self) -> bool:
        return bool(self.record and self.record["has_coarse_keys"])

    def _describe_undecided_rows(self, actions: ActionEffects) -> Iterator[str]:
        for column, rows in (actions.outside or {}).items():
            if self.rule.is_decisive(column):
                name = str(self.model.features_.names[column])
                yield (
                    f"{rows.sum():,} rows are undecided, since their value of {name!r} is blank, "
                    "new or far from all in the study"
                )


def load_policy(
    output_directory: str | os.PathLike[str], *, device: Device = "cpu"
) -> DeployedPolicy:
    """Open the policy that `Analysis.save` or `lite-ext fit` of any release wrote.

    Args:
        output_directory: The directory of the results.
        device: The torch device for the model's networks.

    Returns:
        The policy, with the methods `recommend` and `evaluate`.

    Raises:
        FileNotFoundError: The directory lacks the model or the policy.
        ValueError: A file is damaged or is from a newer release.
    """
    directory = Path(output_directory)
    model = storage.load(directory / MODEL, device=device)
    fields, record = read_policy(directory / POLICY)
    if tuple((rule := Rule(**fields)).actions) != model.actions_:
        actions = "doses" if rule.is_dose else "arms"
        raise ValueError(f"{directory / POLICY} is for other {actions} than the model beside it")
    return DeployedPolicy(model, rule, record or _read_released_record(directory / SUMMARY))


def _read_released_record(path: Path) -> Any:
    """Formats 1 and 2 describe their study only in its summary."""
    if not path.is_file():
        return None
    summary = json.loads(path.read_text("utf-8"))
    clusters, gain = summary.get("clusters") or {}, summary["policy"].get("total_gain") or {}
    columns = {
        role: summary.get(role) for role in ("outcome", "treatment", "covariates", "weights")
    }
    promised = {
        key: gain.get(key) and gain[key] / summary["rows"] for key in ("estimate", "low", "high")
    }
    return StudyRecord(
        columns=columns | {"clusters": clusters.get("column")},
        missing_outcomes="weight" if summary.get("missing_outcomes") else "error",
        promised=promised if gain else None,
        histograms=[],
        has_coarse_keys=False,
    )
