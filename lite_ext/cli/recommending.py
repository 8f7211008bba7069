"""The column of recommended arms or doses."""

import numpy as np

from lite_ext.analysis.deployment import Scores
from lite_ext.cli.spool import Spool
from lite_ext.policy.allocation import UpgradePath
from lite_ext.policy.rule import Rule, check_amount
from lite_ext.report.formatting import format_amount, format_label
from lite_ext.utils.arrays import Codes


class Recommender:
    """Chooses the actions of a file's rows batch by batch, and counts them."""

    def __init__(self, rule: Rule, budget: float | None) -> None:
        self.rule = rule
        self._budget = None if budget is None else check_amount(budget, "budget")
        self._counts, self._spend = np.zeros(len(rule.actions) + 1, np.int64), 0.0

    def fit_price(self, predictions: Spool[Scores]) -> None:
        """Set the price at which these rows use the budget, in place of the study's."""
        rule = self.rule.set_budget(self._budget, predictions.row_count)
        with Spool[UpgradePath](predictions.directory) as paths:
            for start, batch in predictions:
                paths.add(rule.build_path(batch.actions, start), len(batch.actions.effects))
            self.rule = rule.fit_price(paths.row_count, lambda: (path for _, path in paths))

    def choose_actions(self, batch: Scores, start: int) -> Codes:
        choose = self.rule.apply_price if self._budget is None else self.rule.choose_actions
        codes = choose(path := self.rule.build_path(batch.actions, start))
        self._spend += path.get_spend(codes).sum()
        self._counts += np.bincount(codes, minlength=len(self._counts))
        return codes

    def describe_choices(self) -> list[str]:
        """The counts and the cost so far."""
        rule, counts = self.rule, self.rule.merge_undecided(self._counts)
        if rule.blocking_diagnostic:
            return []
        names = [f"{x:g}" if rule.is_dose else format_label(x) for x in rule.actions]
        lines = [f"  {name}: {n:,} rows" for name, n in zip(names, counts, strict=True) if n]
        if count := self._counts[-1]:
            fallback = "blank" if rule.is_dose else f"with {names[rule.spend.argmin()]}"
            lines.append(
                f"The data can't advise on {count:,} extrapolated rows, which are left {fallback}."
            )
        quantity = "Cost" if rule.has_costs else "Total dose" if rule.is_dose else "Rows treated"
        total = f"{quantity}: {format_amount(self._spend)}"
        if self._budget is not None and rule.budget_per_row is not None:
            total += f" of the budget of {format_amount(rule.budget_per_row * self._counts.sum())}"
        elif rule.budget_per_row is not None:
            total += ", at the study's price. To cap the total, give --budget"
        return [*lines, f"{total}."]
