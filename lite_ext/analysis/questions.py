"""The figures that need no model of the effects: for named groups, compliers and other outcomes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from lite_ext import evaluation
from lite_ext.evaluation.groups import assign_groups, resolve_column
from lite_ext.inference.diagnostics import Diagnostic, diagnose_outcome, estimate_missing_fractions
from lite_ext.inference.groups import list_group_rows
from lite_ext.inference.study import Study
from lite_ext.report.schema import DiagnosticSummary, Row

_SIGNIFICANCE_LEVEL = 0.002  # of the check that a `by` column doesn't predict the treatment
_MAX_IMBALANCE = 0.1  # in standard deviations; it allows for the error of an estimated propensity


@dataclass(frozen=True, eq=False)
class Questions:
    """What else was asked about a study's rows."""

    by: pd.DataFrame  # the columns whose groups to report
    uptake: Study | None
    other_outcomes: dict[Any, Study]

    def summarize(self, study: Study) -> Row:
        """Their part of the summary. Under poor overlap, effects are on the comparable rows."""
        by = self.by if (rows := study.population_rows) is None else self.by.iloc[rows]

        def restrict(whole: Study) -> Study:
            return whole if rows is None else whole.take(rows)

        def summarize_outcome(whole: Study, uptake: Study | None) -> Row:
            figures = _summarize_outcome(restrict(whole), by, uptake and restrict(uptake))
            return figures | {"missing_outcomes": _tabulate_missing(whole)}

        def summarize_other(whole: Study, uptake: Study | None) -> Row:
            return summarize_outcome(whole, uptake) | {
                "binary_outcome": whole.sample.binary,
                "average_effect": evaluation.average_effect(restrict(whole)),
                "concerns": summarize_diagnostics(diagnose_outcome(whole)),
            }

        return summarize_outcome(study, self.uptake) | {
            "uptake": self.uptake and summarize_other(self.uptake, None),
            "other_outcomes": [
                {"outcome": str(name)} | summarize_other(other, self.uptake)
                for name, other in self.other_outcomes.items()
            ],
        }


def summarize_diagnostics(diagnostics: Iterable[Diagnostic]) -> list[DiagnosticSummary]:
    return [
        {
            "name": found.name,
            "gravity": "grave" if found.severity == "critical" else found.severity,
            "title": found.title,
            "message": found.message,
            "facts": dict(found.values),
        }
        for found in diagnostics
    ]


def _summarize_outcome(study: Study, by: pd.DataFrame, uptake: Study | None) -> Row:
    summary: Row = {
        "adjusted_means": [],
        "relative_effect": None,
        "effect_on_compliers": uptake and evaluation.effect_on_compliers(study, uptake),
        "by": [
            {
                "column": str(name),
                "effects": evaluation.effects_by_group(study, values),
                "effect_on_compliers": uptake
                and evaluation.complier_effects_by_group(study, uptake, values),
                "needs_adjusting": _predicts_treatment(study, name, values),
            }
            for name, values in by.items()
        ],
        "best_linear_projection": None,
    }
    if study.is_dose:  # The curve takes the place of the arms' means.
        return summary
    means = summary["adjusted_means"] = evaluation.arm_means(study)
    # A relative effect means little unless the outcome is non-negative.
    if (study.sample.y.min() >= 0 or study.sample.survival) and means["low"].iloc[0] > 0:
        summary["relative_effect"] = evaluation.relative_effect(study)
    if by.shape[1]:
        summary["best_linear_projection"] = evaluation.best_linear_projection(study, by)
    return summary


def _tabulate_missing(study: Study) -> pd.DataFrame | None:
    if (follow_up := study.sample.follow_up) is None:
        return None
    arm, rows = pd.Series(study.arms, dtype=object), np.bincount(study.arm, ~follow_up.known)
    fractions = estimate_missing_fractions(study).estimate
    return pd.DataFrame({"arm": arm, "rows": rows.astype(int), "share": fractions})


def _predicts_treatment(study: Study, name: Any, values: pd.Series) -> bool:
    """Whether a column that is no covariate predicts the treatment or follow-up beyond them."""
    if str(name) in map(str, study.covariates.features.names):
        return False
    residuals = study.treatment_residuals
    if follow_up := study.sample.follow_up:
        residuals = np.c_[residuals, follow_up.known - follow_up.probability]
    residuals = (residuals - study.design.mean(residuals)) / residuals.std(axis=0)
    groups = list_group_rows(assign_groups(resolve_column(study, values))[0], study.design)
    critical = -special.ndtri(_SIGNIFICANCE_LEVEL / 2 / len(groups) / residuals.shape[1])
    for rows in groups:
        design = study.design.take(rows)
        sums = design.sum_by_unit(residuals[rows] * design.weights[:, None]) / len(rows)
        # The sums are not centred, so a few rows that share an arm are not significant.
        bound = np.maximum(critical * np.linalg.norm(sums, axis=0), _MAX_IMBALANCE)
        if (np.abs(sums.sum(axis=0)) > bound).any():
            return True
    return False
