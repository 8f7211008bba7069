"""The gain of a fixed policy on a study that had no part in choosing it."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lite_ext.analysis.holdout import require_overlap
from lite_ext.analysis.roles import resolve_propensity
from lite_ext.data.columns import (
    as_numbers,
    factorize,
    format_values,
    normalize_label,
    require_columns,
)
from lite_ext.data.doses import Bands, DoseSample
from lite_ext.data.sample import Sample, check_outcome
from lite_ext.inference.diagnostics import diagnose_overlap, emit_warnings
from lite_ext.inference.dose_study import DoseStudy
from lite_ext.inference.estimates import Interval
from lite_ext.inference.missing import fill_missing, replace_outcome
from lite_ext.inference.study import Study
from lite_ext.inference.survival import apply_censoring
from lite_ext.policy.decision import make_simple_rule
from lite_ext.policy.rule import Rule
from lite_ext.policy.value import Valuation
from lite_ext.report.schema import Row
from lite_ext.utils.arrays import Floats

_MAX_OUTSIDE_FRACTION = 0.03  # A new sample of the same doses has fewer beyond the first's range.


class PolicyEvaluation(NamedTuple):
    """Gains per row after costs: over treating nobody, or over the later study's own doses.

    Attributes:
        estimate: The policy's gain, with the 95% bounds `low` and `high`.
        promised: The gain that the policy's own study estimated.
        simple_rule: The gain of that study's best untargeted rule, with the same spend if there
            was a budget.
        lead: The policy's gain over that rule.
        rows: The rows evaluated. Under poor overlap these are the comparable ones.
    """

    estimate: float
    low: float
    high: float
    promised: Interval | None
    simple_rule: Interval
    lead: Interval
    rows: int


def fit_later_study(
    frame: pd.DataFrame,
    model: Any,
    rule: Rule,
    columns: dict[str, Any],
    missing_outcomes: str,
    propensity: Any,
) -> Study:
    """Cross-fit `frame` with the policy's actions. `columns` are the first study's, by role."""
    require_columns([columns["outcome"], columns["treatment"]], frame)
    X = frame[[name for name in columns["covariates"] if name in frame]]
    treatment, rng = frame[columns["treatment"]], np.random.default_rng(0)
    y = check_outcome(frame[columns["outcome"]], allow_missing=missing_outcomes == "weight")
    design = {role: frame.get(columns.get(role)) for role in ("weights", "clusters", "strata")}
    study: Study
    if rule.is_dose:
        if propensity is not None:
            raise ValueError(
                "propensity is for a treatment with arms, and can't be used with a dose"
            )
        _require_same_doses(as_numbers(treatment, "dose"), bands := model.average_curve_.bands)
        doses = DoseSample.from_doses(X, y, treatment, bands=bands, **design)
        study = DoseStudy.from_learners(doses, rng)
        study.reject_determined_dose()
    else:
        arms, labels = tuple(rule.actions), factorize(treatment)[1]
        if set(labels) != set(map(normalize_label, arms)):
            raise ValueError(
                f"the later study has the arms {format_values(labels, 12)}, but the policy's are "
                f"{format_values(arms, 12)}; it needs rows of each of those, and no others"
            )
        design |= {"control": arms[0], "propensity": resolve_propensity(propensity, frame, arms)}
        sample = replace_outcome(
            Sample.from_inputs(X, fill_missing(y), treatment, **design), y, rng
        )
        if (event := columns.get("event")) is not None:
            require_columns([event], frame)
            sample = apply_censoring(
                sample, frame[columns["outcome"]], frame[event], model.horizon, rng
            )
        require_overlap(study := Study.cross_fit(sample, rng))
    diagnostics = study.diagnose()
    for critical in (x for x in diagnostics if x.severity == "critical"):
        raise ValueError(f"the later study can't evaluate the policy. {critical.message}")
    emit_warnings(diagnostics, diagnose_overlap(study))
    return replace(study, cost=rule.read_row_costs(frame))


def _require_same_doses(doses: Floats, bands: Bands) -> None:
    """The scores use the first study's bands, and would extrapolate its curve beyond them."""
    is_wider = np.mean(~bands.is_within_range(doses)) > _MAX_OUTSIDE_FRACTION
    if is_wider or len(np.unique(bands.find_band(doses))) < len(bands):
        raise ValueError(
            f"the later study has doses from {doses.min():g} to {doses.max():g}, but needs them "
            f"throughout the policy's range, {bands.low[0]:g} to {bands.high[-1]:g}, and no others"
        )


def evaluate_on_study(
    study: Study, rule: Rule, labels: NDArray[Any], promised: Row | None
) -> PolicyEvaluation:
    """`labels` are the policy's actions for `study`'s rows. A row without a dose is left out."""
    chosen = 1.0 * (labels[:, None] == np.array(rule.actions, labels.dtype))
    is_kept = chosen.any(axis=1) & (study.comparable | (study.population_rows is None))
    study, chosen = study if is_kept.all() else study.take(is_kept), chosen[is_kept]
    spend = (chosen * (rule.spend if study.cost is None else study.cost)).sum(axis=1).mean()
    # Format 1 has no average effects, so the later study's stand in for them.
    rule = replace(rule, average=rule.average or tuple(study.average.estimate))
    simple = make_simple_rule(rule, study)(spend if rule.price else None)
    valuation = Valuation(study, rule)
    return PolicyEvaluation(
        *valuation.estimate_gain(chosen).compute_interval(),
        promised=Interval(*(promised[key] for key in Interval._fields)) if promised else None,
        simple_rule=valuation.estimate_gain(simple).compute_interval(),
        lead=valuation.estimate_lead(chosen, simple).compute_interval(),
        rows=len(study),
    )
