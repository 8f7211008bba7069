"""The policy that an analysis recommends, and its evaluation.

The recommendation is the best *simple rule*, which takes every row to have the average effects,
unless targeting passes two tests. The model's predictions must vary by more than noise would make
them, and following cross-fitted predictions must gain at least as much as the simple rule.

The gain that is quoted is the one that decided: that of the cross-fitted predictions, or of the
simple rule, on the scores of all comparable rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from lite_ext.data.sample import Covariates
from lite_ext.estimators.base import ActionEffects
from lite_ext.inference.diagnostics import Diagnostic
from lite_ext.inference.dose_study import DoseStudy
from lite_ext.inference.study import Study
from lite_ext.policy.rule import Policy, Rule
from lite_ext.policy.tree import Tree, describe_conditions
from lite_ext.policy.value import Valuation, compute_unit_costs
from lite_ext.report.schema import PolicySummary, Row, to_json_value
from lite_ext.utils.arrays import Codes, Floats, Mask, subsample_rows, sum_by_group
from lite_ext.utils.threads import map_in_threads

# The variance of predictions that is worth following, over that of the headline estimate. Where
# effects are equal, fewer than one fit in ten exceeds it.
_MIN_VARIANCE_RATIO = 1.5
_TRAILING_FACTOR = 2  # on that, for an arm whose variation must first make up for a lower average
_CURVE_POINTS = 9
_TREE_PRICE_FACTOR = 0.99  # so that a tree separates the rows tied at the price from those below it
_MAX_TREE_ROWS = 100_000  # enough for the sizes of a tree's leaves

# From a budget per row to the rows' probabilities (n, K) of the actions.
type Procedure = Callable[[float | None], Floats]


class HeldOut(NamedTuple):
    """Rows, with the effects that are predicted for them by a model fitted on other rows."""

    study: Study
    effects: Floats


class _Scope(NamedTuple):
    """The rows whose gain the scores estimate: all but the undecided and extrapolated ones."""

    code_counts: Codes  # (K,)
    is_extrapolated: Mask
    other_spend: float  # on the rows outside it
    budget: float | None  # for all rows

    @classmethod
    def from_policy(cls, policy: Policy) -> Self:
        rule, codes, lacks_overlap = policy.rule, policy.codes, policy.predicted.lacks_overlap
        is_bounded = rule.without_overlap == "bound" and lacks_overlap is not None
        is_extrapolated = np.asarray(lacks_overlap) if is_bounded else np.zeros(len(codes), bool)
        is_inside = ~is_extrapolated & (codes < len(rule.actions))
        spend = policy.row_spend[~is_inside].sum()
        budget = None if rule.budget_per_row is None else rule.budget_per_row * len(codes)
        counts = np.bincount(codes[is_inside], minlength=len(rule.actions))
        return cls(counts, is_extrapolated, float(spend), budget)

    @property
    def row_count(self) -> int:
        return int(self.code_counts.sum())

    @property
    def budget_per_row(self) -> float | None:
        return None if self.budget is None else self.to_per_row(self.budget)

    def to_per_row(self, total: float) -> float:
        return max(total - self.other_spend, 0) / max(self.row_count, 1)

    def to_total(self, per_row: dict[str, Any]) -> Row:
        return {key: np.asarray(value).item() * self.row_count for key, value in per_row.items()}


def choose_policy(
    rule: Rule,
    study: Study,
    predicted: ActionEffects,
    cross_fitted: HeldOut,
    diagnostics: Sequence[Diagnostic],
) -> Policy:
    """The policy for a study's own rows. `rule` has the user's costs and budget."""
    population, budget = study.take_population(), rule.budget_per_row
    rule = replace(
        rule,
        average=tuple(population.average.estimate.tolist()),
        targeted=False,
        without_overlap="average" if population is study else "bound",
        blocking_diagnostic=next((x.title for x in diagnostics if x.severity == "critical"), None),
    )
    if rule.is_dose:  # The model's mean curve is smoothed over the doses, so it chooses better.
        smoothed = replace(rule, average=tuple(study.design.mean(predicted.effects).tolist()))
        gain = Valuation(study, rule).estimate_gain(make_simple_rule(smoothed, study)(budget))
        rule = smoothed if gain.estimate >= 0 else rule
    simple = Policy.from_rule(rule, predicted)
    if not _exceeds_noise(rule, study, predicted.effects):
        return simple
    policy = Policy.from_rule(replace(rule, targeted=True), predicted)
    (test, effects), budget = cross_fitted, _Scope.from_policy(policy).budget_per_row
    targeted = _make_procedure(rule, effects, test)(budget)
    lead = Valuation(test, rule).estimate_lead(targeted, make_simple_rule(rule, test)(budget))
    if lead.estimate >= 0:
        return policy
    # Without a binding budget, the order of the rows was not tested. A later budget may need it.
    return replace(simple, rule=replace(simple.rule, ranks_ties=not simple.rule.price))


def _exceeds_noise(rule: Rule, study: Study, effects: Floats) -> bool:
    """Whether the predicted `effects` vary by more than they would if all were equal."""
    headline = study.take_population().headline
    variance = study.project_effects(effects).var(0, where=study.comparable[:, None])
    # The largest of m chi-squared values grows by about 2 log m.
    ratio: Any = _MIN_VARIANCE_RATIO + 2 * np.log(len(variance))
    if len(variance) > 1:
        gains = rule.compute_gains([headline.estimate])[0, 1:]
        ratio *= np.where(gains < gains.max(), _TRAILING_FACTOR, 1)
    return bool((variance > ratio * headline.standard_error**2).any())


def evaluate_policy(
    policy: Policy, study: Study, cross_fitted: HeldOut, level: float
) -> PolicySummary:
    rule, scope, predicted = policy.rule, _Scope.from_policy(policy), cross_fitted.effects
    code_counts = np.bincount(policy.codes, minlength=len(rule.actions) + 1)
    counts, fractions = (
        rule.merge_undecided(code_counts),
        scope.code_counts / max(scope.row_count, 1),
    )
    budget, per_row, to_total = scope.budget, scope.budget_per_row, scope.to_total
    test = cross_fitted.study if rule.targeted else study.take_population()
    simple_rule = make_simple_rule(rule, test)
    procedure = _make_procedure(rule, predicted, test) if rule.targeted else simple_rule
    is_baseline = fractions[0] == 1 and not rule.is_dose  # Treating nobody gains exactly 0.
    tested = fractions[None] if is_baseline else procedure(per_row)
    valuation = Valuation(test, replace(rule, budget_per_row=per_row))
    gain = _estimate_gain(valuation, tested, (fractions + 1e-300) * test.supported, level)
    if rule.targeted and test.fitted_effects is not None:
        # The models of half the rows may miss what the one of all rows found.
        in_sample = valuation.estimate_gain(
            _make_procedure(rule, test.fitted_effects, test)(per_row)
        )
        gain["high"] = max(gain["high"], (in_sample.estimate + in_sample.standard_error).item())
    value = valuation.tabulate(tested, level)
    value.loc[0, list(gain)] = list(gain.values())

    path = rule.build_path(policy.predicted)
    low, high = path.min_spend, path.max_spend

    def estimate_point(total: float) -> Row:
        point = scope.to_per_row(total)
        chosen = procedure(point if total < high else None)
        figures = valuation.estimate_gain(chosen).compute_interval(level)._asdict()
        if rule.targeted:
            figures["simple_rule"] = valuation.estimate_gain(simple_rule(point)).estimate
        return {"budget": total, **to_total(figures)}

    totals = {*np.linspace(low, high, _CURVE_POINTS).tolist(), min(budget or high, high)}
    curve = map_in_threads(estimate_point, sorted(totals) if high > low else [])

    summary: PolicySummary = {
        "higher_is_better": rule.higher_is_better,
        "budget": budget,
        "spend": float(policy.row_spend.sum()),
        "cost_columns": [str(name) for name in dict.fromkeys(rule.cost_columns or ()) if name],
        "arms": [
            {"arm": action, "cost": cost, "rows": count}
            for action, cost, count in zip(rule.actions, rule.cost, counts, strict=True)
        ],
        "targeted": rule.targeted,
        "undecided_rows": int(code_counts[-1]),
        "extrapolated_rows": int(scope.is_extrapolated.sum()),
        "tested_rows": len(test),
        "total_gain": _add_extrapolated_gain(to_total(gain), policy, scope.is_extrapolated),
        "tested_gain": to_total(gain),
        "value": to_json_value(value),
        "gain_curve": curve,
        "without_budget": None,
        "simple_rule": None,
        "tree": None,
    }
    if rule.price:
        further = valuation.estimate_lead(procedure(None), tested).to_columns(level)
        summary["without_budget"] = {"spend": high, "further_gain": to_total(further)}
    simple = simple_rule(per_row) if rule.targeted else tested
    if rule.targeted and fractions.max() < 1:
        comparison = to_total(valuation.compare(tested, simple, level))
        summary["simple_rule"] = {"arms": _list_mix(rule, simple.mean(axis=0)), **comparison}
        # A leaf can't keep to each of its rows' own support or cost.
        is_uniform = test.supported.all() and test.cost is None
        if is_uniform and (leaves := _describe_tree(policy, study, per_row)):
            _, leaf, mixes = _fit_tree(rule, test.covariates, predicted, per_row)
            comparison = to_total(valuation.compare(tested, mixes[leaf], level))
            summary["tree"] = {"leaves": leaves, **comparison}
    if isinstance(study, DoseStudy):
        lowest = np.eye(len(rule.actions))[test.supported.argmax(axis=1)]
        summary["cost"] = rule.unit_cost or 0.0
        summary["doses"] = [{"dose": row["arm"], "rows": row["rows"]} for row in summary["arms"]]
        summary["spend_as_given"] = float(
            np.sum(
                np.abs(study.sample.dose)
                * (compute_unit_costs(study, rule) if rule.has_costs else 1)
            )
        )
        summary["over_lowest"] = to_total(valuation.estimate_lead(tested, lowest).to_columns(level))
        summary["over_one_dose"] = to_total(
            valuation.estimate_lead(tested, simple).to_columns(level)
        )
    return summary


def _make_procedure(rule: Rule, effects: Floats, study: Study | None = None) -> Procedure:
    """Follow `effects`, which broadcast to (n, K-1), within the support of any `study`'s rows."""
    predicted = ActionEffects(effects)
    if study is not None:
        predicted = ActionEffects(effects, study.supported, cost=study.cost)
    path = replace(rule, targeted=True).build_path(predicted)
    return lambda budget: path.to_probabilities(budget)[:, :-1]


def make_simple_rule(rule: Rule, study: Study) -> Procedure:
    return _make_procedure(rule, np.array([rule.average]), study)


def _estimate_gain(valuation: Valuation, tested: Floats, delivered: Floats, level: float) -> Row:
    """The gain of `tested`, with an interval that allows for how it was chosen.

    The best of several actions looks better than it is, so the estimate is shrunk and the lower
    bound holds for all at once. A model of half the rows may treat few where that of all rows
    treats many, and its gain then looks small and precise. So the interval is no narrower, and ends
    no lower, than that of giving the `delivered` mix of actions at random.
    """
    at_random = valuation.estimate_gain(delivered / delivered.sum(axis=1, keepdims=True))
    gain = valuation.estimate_gain(tested).apply_variance_floor(at_random.standard_error**2)
    columns, choice_count = gain.to_columns(level), tested.shape[1] - 1
    columns["low"] = gain.compute_interval(1 - (1 - level) / choice_count).low
    room = max(columns["estimate"] - max(columns["low"], 0), 0)
    columns["estimate"] -= np.clip(valuation.estimate_selection_bias(tested), 0, room)
    return columns | {"high": max(columns["high"], at_random.compute_interval(level).high)}


def _add_extrapolated_gain(gain: Row, policy: Policy, rows: Mask) -> Row:
    """Add the model's predicted gain on `rows`, with errors that are taken as fully correlated."""
    if not rows.any() or policy.predicted.margins is None:
        return gain
    chosen = policy.to_probabilities()[rows]
    gains = policy.rule.compute_gains(policy.predicted.effects, policy.predicted.cost)
    estimate = float((chosen * gains[rows]).sum())
    margin = float((chosen[:, 1:] * policy.predicted.margins[rows]).sum())
    added = {"estimate": estimate, "low": estimate - margin, "high": estimate + margin}
    return {key: value + added.get(key, margin / 2) for key, value in gain.items()}


def _fit_tree(
    rule: Rule, covariates: Covariates, effects: Floats, budget: float | None
) -> tuple[Tree, Codes, Floats]:
    """A tree, each row's leaf, and each leaf's mix (leaves, K) within the `budget` per row."""
    priced = Policy.from_rule(replace(rule, budget_per_row=budget), ActionEffects(effects)).rule
    tree = Tree.fit(
        covariates, rule.compute_gains(effects) - _TREE_PRICE_FACTOR * priced.price * rule.spend
    )
    leaf = tree.find_leaves(covariates, len(effects))
    means = sum_by_group(leaf, effects) / np.bincount(leaf)[:, None]
    mixes = _make_procedure(rule, means[leaf])(budget)
    return tree, leaf, mixes[np.unique(leaf, return_index=True)[1]]


def _describe_tree(policy: Policy, study: Study, budget: float | None) -> list[Row]:
    """The leaves of the delivered policy's tree, or none if they all get the same mix."""
    rows = np.flatnonzero(
        (policy.codes < len(policy.rule.actions)) & ~_Scope.from_policy(policy).is_extrapolated
    )
    rows = rows[subsample_rows(len(rows), _MAX_TREE_ROWS)]
    covariates = study.covariates.take(rows)
    tree, leaf, mixes = _fit_tree(policy.rule, covariates, policy.predicted.effects[rows], budget)
    if not np.ptp(mixes, axis=0).any():
        return []
    return [
        {
            "conditions": describe_conditions(path, covariates.features.encoding),
            "share": size / len(leaf),
            "arms": _list_mix(policy.rule, mix),
        }
        for path, size, mix in zip(tree.leaves, np.bincount(leaf), mixes, strict=True)
    ]


def _list_mix(rule: Rule, mix: Floats) -> list[Row]:
    return [{"arm": arm, "share": x} for arm, x in zip(rule.actions, mix, strict=True) if x]
