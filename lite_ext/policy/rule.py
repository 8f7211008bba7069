"""The decision rule over K actions, which are arms or the knots of a dose.

Each row gets the supported action with the largest benefit less cost. A budget adds a shadow price
to each unit spent, the lowest at which the rows' choices fit it, and new rows meet the same price.
A row without any supported action is undecided. It has the code K, and gets the cheapest arm or no
dose.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lite_ext.data.columns import (
    Label,
    as_numbers,
    format_values,
    normalize_label,
    reject_rows,
    require_columns,
)
from lite_ext.data.encoding import Encoding
from lite_ext.estimators.base import ActionEffects, EffectModel
from lite_ext.inference.study import as_effects
from lite_ext.policy.allocation import BUDGET_TOLERANCE, Batches, Cutoff, UpgradePath
from lite_ext.policy.keys import hash_covariates, hash_numbers, hash_row_ids
from lite_ext.utils.arrays import Codes, Floats, Mask

_RANKING_WEIGHT = 1e-4  # on the predictions; it changes no choice, but float32 prices resolve it
_TIE_TOLERANCE = 1e-5  # relative; exceeds the rounding error of a float32 prediction
_BOUND_FRACTION = 1.282 / 1.96  # of a 95% margin, so that a gain has a probability of 90%

type Cost = float | str | Mapping[Any, float | str] | None


@dataclass(frozen=True)
class Rule:
    """From predicted effects to actions."""

    actions: Sequence[Label]
    higher_is_better: bool
    cost: Sequence[float]  # of each action, in units of the outcome; of a column, its study's mean
    budget_per_row: float | None = None
    price: float = 0.0  # the gain that a unit of the budget must bring
    marginal_fraction: float = 0.0  # what the budget covers of the rows that bring exactly that
    # A row without overlap is taken to have the `average` effects, or the pessimistic `bound` of
    # its own. In older files it may be `undecided`.
    without_overlap: Literal["average", "bound", "undecided"] = "average"
    average: Sequence[float] | None = None  # the study's average effects, against the first action
    targeted: bool = True  # if not, every row is taken to have the average effects
    ranks_ties: bool = False  # whether an untargeted rule spends a budget in the predicted order
    blocking_diagnostic: str | None = None  # its title, if one withholds the recommendation
    unit_cost: float | None = None  # of a unit of dose on either side of zero; None for arms
    # The column of each arm's cost, or None; for a dose, the one column of a unit's cost.
    cost_columns: Sequence[Any] | None = None
    row_id: Any = None  # the column that keys ties; by default, the covariates' values do
    decisive_columns: Sequence[int] | None = None  # the covariates that decide; None for all
    duplicate_fraction: float = 0.0  # as in `Cutoff`

    @classmethod
    def from_arms(
        cls, arms: Sequence[Label], cost: Cost, higher_is_better: bool, table: Any = None
    ) -> Self:
        """A `cost` may name columns of `table`."""
        return cls(tuple(arms), bool(higher_is_better), ()).set_cost(cost, table)

    @classmethod
    def from_doses(
        cls, doses: Floats, cost: Cost, higher_is_better: bool, table: Any = None
    ) -> Self:
        rule = cls(tuple(doses.tolist()), bool(higher_is_better), (), unit_cost=0.0)
        return rule.set_cost(cost, table)

    def set_cost(self, cost: Cost, table: Any = None) -> Self:
        cost = 0 if cost is None else cost
        if self.is_dose and isinstance(cost, Mapping):
            raise TypeError("with a dose, the cost is one number or column: that of a unit of dose")
        given = [cost]
        if not self.is_dose:
            by_arm = cost if isinstance(cost, Mapping) else dict.fromkeys(self.actions[1:], cost)
            by_code = index_by_arm(by_arm, self.actions, "cost")
            given = [by_code.get(k, 0) for k in range(len(self.actions))]
        names = [x if isinstance(x, str) and table is not None else None for x in given]
        means = [
            check_amount(x, "cost")
            if name is None
            else float(read_costs(table, name).sum()) / max(len(table), 1)
            for x, name in zip(given, names, strict=True)
        ]
        rule = replace(self, cost=tuple(means), cost_columns=tuple(names) if any(names) else None)
        if not self.is_dose:
            return rule
        return replace(
            rule, cost=tuple(means[0] * abs(float(x)) for x in self.actions), unit_cost=means[0]
        )

    def read_row_costs(self, table: Any) -> Floats | None:
        """(n, K) from the `cost_columns` of `table`, or None if all rows have the same costs."""
        if self.cost_columns is None:
            return None
        if self.is_dose:
            return np.outer(
                read_costs(table, self.cost_columns[0]), np.abs(np.array(self.actions, float))
            )
        pairs = zip(self.cost_columns, self.cost, strict=True)
        costs = [np.array(x) if name is None else read_costs(table, name) for name, x in pairs]
        return np.column_stack(np.broadcast_arrays(*costs))

    def add_row_data(
        self, predicted: ActionEffects, table: Any, encoding: Encoding
    ) -> ActionEffects:
        """Add the costs of `table`'s rows and, under a budget, their tie-break keys."""
        keys = None
        if self.budget_per_row is not None and self.row_id is not None:
            require_columns([self.row_id], table)
            keys = hash_row_ids(table[self.row_id])
        elif self.budget_per_row is not None:
            keys = hash_covariates(table, encoding)
        return predicted._replace(cost=self.read_row_costs(table), keys=keys)

    @property
    def has_costs(self) -> bool:
        return any(self.cost) or self.cost_columns is not None

    @property
    def is_dose(self) -> bool:
        return self.unit_cost is not None

    @property
    def spend(self) -> Floats:
        """What each action takes from the budget: its cost, or else its dose or 1 if it treats."""
        amounts = self.actions if self.is_dose else np.arange(len(self.actions)) > 0
        return np.array(np.abs(np.array(self.cost if self.has_costs else amounts)), float)

    @property
    def undecided_spend(self) -> float:
        return 0.0 if self.is_dose else float(self.spend.min())

    def set_budget(self, budget: float | None, n_rows: int) -> Self:
        """With a total `budget` for `n_rows`. `fit_price` must follow."""
        if budget is None:
            return replace(self, budget_per_row=None)
        total = check_amount(budget, "budget")
        is_fraction = total < 1 and not (self.is_dose or self.has_costs)
        rule = replace(self, budget_per_row=total if is_fraction else total / max(n_rows, 1))
        if self.cost_columns is None:  # before any model is fitted
            rule._check_budget(n_rows, self.undecided_spend * n_rows)
        return rule

    def fit_price(self, n_rows: int, batches: Batches) -> Self:
        """With the price at which the `n_rows` in `batches` keep to the budget."""
        cutoff = Cutoff()
        if self.budget_per_row is not None:
            self._check_budget(n_rows, sum(path.min_spend for path in batches()))
            cutoff = Cutoff.from_budget(self.budget_per_row * n_rows, batches)
            cutoff = cutoff.move_to_midpoint(batches)
        price, fraction, duplicates = cutoff
        return replace(self, price=price, marginal_fraction=fraction, duplicate_fraction=duplicates)

    def is_decisive(self, column: int) -> bool:
        return self.decisive_columns is None or column in self.decisive_columns

    def can_afford(self, spend_per_row: float) -> bool:
        budget = self.budget_per_row
        return budget is None or spend_per_row <= budget * BUDGET_TOLERANCE

    def compute_gains(self, effects: ArrayLike, cost: Floats | None = None) -> Floats:
        """(n, K): benefit less cost of each action, against the first. `cost` is each row's own."""
        gains = np.pad(as_effects(effects, len(self.actions)), [(0, 0), (1, 0)])
        gains *= 1 if self.higher_is_better else -1
        costs = np.asarray(self.cost if cost is None else cost)
        return np.asarray(gains - (costs - costs[..., :1]))

    def build_path(self, predicted: ActionEffects, start: int = 0) -> UpgradePath:
        """The rows' options, which are the K actions and then the undecided one."""
        gains = self.compute_gains(predicted.effects)
        if self.average is not None and not self.targeted:
            average = self.compute_gains([self.average])
            gains = average + _RANKING_WEIGHT * self.ranks_ties * (gains - average)
        if (rows := predicted.lacks_overlap) is not None:
            gains[rows] = self._compute_extrapolated_gains(predicted, rows)
        for column, rows in (predicted.outside or {}).items():
            if self.is_decisive(column):
                gains[rows] = -np.inf
        spend = self.spend[None]
        if predicted.cost is not None:  # So far the gains are after the mean costs.
            extra, spend = predicted.cost - self.cost, predicted.cost
            gains = gains - (extra - extra[:, :1])
        gains = np.where(predicted.supported, gains, -np.inf)
        gains = np.c_[gains, np.where(np.isfinite(gains).any(axis=1), -np.inf, 0)]
        spend = np.c_[spend, spend[:, self.spend.argmin()] * (not self.is_dose)]
        return UpgradePath.from_gains(gains, spend, start, predicted.keys)

    def _compute_extrapolated_gains(self, predicted: ActionEffects, rows: Mask) -> Floats:
        """The gains that the `rows` without overlap are taken to have."""
        if self.without_overlap == "undecided":
            return np.array(-np.inf)
        if self.without_overlap == "average" or predicted.margins is None:
            return self.compute_gains([self.average] if self.average else predicted.effects[rows])
        margins = np.pad(_BOUND_FRACTION * predicted.margins[rows], [(0, 0), (1, 0)])
        return self.compute_gains(predicted.effects[rows]) - margins

    def choose_actions(self, path: UpgradePath) -> Codes:
        return path.choose_options(
            Cutoff(self.price, self.marginal_fraction, self.duplicate_fraction)
        )

    def apply_price(self, path: UpgradePath) -> Codes:
        """As `choose_actions`, for new rows.

        Another processor or release rounds the predictions differently, which must not move a
        whole group that is tied at the price to one side of it.
        """
        if self.marginal_fraction and not self.ranks_ties:
            is_tied = np.abs(path.prices - self.price) <= _TIE_TOLERANCE * self.price
            path = replace(path, prices=np.where(is_tied, np.float32(self.price), path.prices))
        return self.choose_actions(path)

    def to_labels(self, codes: Codes) -> NDArray[Any]:
        undecided = np.nan if self.is_dose else self.actions[int(self.spend.argmin())]
        is_text = any(isinstance(action, str) for action in self.actions)
        return np.asarray(np.array([*self.actions, undecided], object if is_text else None)[codes])

    def merge_undecided(self, by_code: NDArray[Any]) -> NDArray[Any]:
        """From (..., K+1) values by code to (..., K) by action: the cheapest arm gets the last."""
        by_action = by_code[..., :-1].copy()
        by_action[..., self.spend.argmin()] += by_code[..., -1] * (not self.is_dose)
        return by_action

    def _check_budget(self, n_rows: int, min_spend: float) -> None:
        if self.budget_per_row is None or self.can_afford(min_spend / max(n_rows, 1)):
            return
        cheapest = (
            "lowest doses that similar rows got cost" if self.is_dose else "cheapest arm costs"
        )
        raise ValueError(
            f"the budget is {self.budget_per_row * n_rows:g}, but even the {cheapest} "
            f"{min_spend:g} for the {n_rows:,} rows"
        )


@dataclass(frozen=True, eq=False)
class Policy:
    """The best rule for some rows, and the action that it gives each of them."""

    rule: Rule
    codes: Codes
    predicted: ActionEffects = field(repr=False)

    @classmethod
    def fit(
        cls,
        effects: ArrayLike,
        arms: Sequence[Label],
        *,
        cost: Cost = None,
        budget: float | None = None,
        higher_is_better: bool = True,
    ) -> "Policy":
        """Fit the rule to these rows' effects.

        Args:
            effects: Predicted effects, (n,) or (n, K-1).
            arms: The labels, control first.
            cost: Of treating one row, in units of the outcome: one number, or one for each arm.
            budget: The most to spend on all these rows. Without `cost` it is how many rows may be
                treated or, below 1, their fraction.
            higher_is_better: False if the outcome is one to reduce.

        Returns:
            The policy, whose `assignments` has each row's action.

        Raises:
            ValueError: `cost` or `budget` is negative, or the cheapest arm exceeds `budget`.
        """
        predicted = _to_keyed_effects(effects, len(arms))
        rule = Rule.from_arms(arms, cost, higher_is_better)
        return Policy.from_rule(rule.set_budget(budget, len(predicted.effects)), predicted)

    @classmethod
    def from_rule(cls, rule: Rule, predicted: ActionEffects) -> Self:
        """Price `rule`'s budget per row on these rows, and apply it to them."""
        path = rule.build_path(predicted)
        rule = rule.fit_price(len(predicted.effects), lambda: [path])
        return cls(rule, rule.choose_actions(path), predicted)

    @property
    def assignments(self) -> NDArray[Any]:
        """Each row's arm or dose. A dose is NaN for a row that is unlike all in the study."""
        return self.rule.to_labels(self.codes)

    def assign(self, effects: ArrayLike) -> NDArray[Any]:
        """The arms for new rows' `effects`. On similar rows it spends about as much per row.

        Args:
            effects: Predicted effects, (n,) or (n, K-1).

        Returns:
            (n,) labels.
        """
        path = self.rule.build_path(_to_keyed_effects(effects, len(self.rule.actions)))
        return self.rule.to_labels(self.rule.choose_actions(path))

    @cached_property
    def row_spend(self) -> Floats:
        """What each row's action takes from the budget."""
        return self.rule.build_path(self.predicted).get_spend(self.codes)

    def to_probabilities(self) -> Floats:
        """(n, K): the assignments, one-hot."""
        return self.rule.merge_undecided(np.eye(len(self.rule.actions) + 1)[self.codes])


class DosePolicy:
    """Makes a `Policy` from a `LITEDose`."""

    @staticmethod
    def fit(
        model: EffectModel,
        X: Any,
        *,
        cost: float | None = None,
        budget: float | None = None,
        higher_is_better: bool = True,
    ) -> Policy:
        """Choose among the model's `doses_` for the rows of `X`.

        Args:
            model: A fitted `LITEDose`.
            X: The rows' covariates.
            cost: Of one unit of the dose, in units of the outcome.
            budget: The most to spend on all these rows. Without `cost` it is the total amount.
            higher_is_better: False if the outcome is one to reduce.

        Returns:
            The policy, whose `assignments` has each row's action.
        """
        predicted = model.predict_all(X).actions
        rule = Rule.from_doses(np.array(model.actions_), cost, higher_is_better)
        return Policy.from_rule(rule.set_budget(budget, len(predicted.effects)), predicted)


def _to_keyed_effects(effects: ArrayLike, action_count: int) -> ActionEffects:
    """Without the rows' covariates, their effects give the tie-break keys."""
    values = as_effects(effects, action_count)
    return ActionEffects(values, keys=hash_numbers(values))


def index_by_arm(given: Mapping[Any, Any], arms: Sequence[Label], role: str) -> dict[int, Any]:
    """From a mapping by label to one by code. Only the control may be left out."""
    index = {normalize_label(arm): code for code, arm in enumerate(arms)}
    if unknown := [label for label in given if normalize_label(label) not in index]:
        raise ValueError(
            f"the {role} names {format_values(unknown)}, but the arms are {format_values(arms, 12)}"
        )
    result = {index[normalize_label(label)]: value for label, value in given.items()}
    if absent := [arm for code, arm in enumerate(arms) if code and code not in result]:
        raise ValueError(f"the {role} is missing for {format_values(absent)}")
    return result


def read_costs(table: Any, name: Any) -> Floats:
    require_columns([name], table)
    costs = as_numbers(table[name], "cost")
    reject_rows(costs < 0, f"the cost {name!r}", "negative")
    return costs


def check_amount(value: Any, role: str) -> float:
    try:
        amount = float(value)
    except (TypeError, ValueError):
        raise TypeError(f"the {role} must be a number, got {value!r:.60}") from None
    if not 0 <= amount < np.inf:
        raise ValueError(f"the {role} must be finite and at least 0, got {amount}")
    return amount
