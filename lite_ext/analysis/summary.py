"""Computes every figure of an analysis. `report.schema` defines the result."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lite_ext import evaluation
from lite_ext.analysis.questions import Questions, summarize_diagnostics
from lite_ext.inference.diagnostics import Diagnostic
from lite_ext.inference.dose_study import DoseStudy
from lite_ext.inference.propensity import is_overlap_poor
from lite_ext.inference.study import Study
from lite_ext.inference.survival import list_curve_studies
from lite_ext.policy.decision import HeldOut, evaluate_policy
from lite_ext.policy.rule import Policy
from lite_ext.report.schema import Row, Summary, to_json_value
from lite_ext.utils.threads import run_concurrently

LEVEL = 0.95

_QINI_POINTS, _CURVE_POINTS = 21, 41
_MAX_LISTED_COVARIATES = 12
_MAX_GROUPED_COVARIATES, _MAX_GROUPS = 2, 8  # of each arm's strongest drivers, and for each


@dataclass(frozen=True, eq=False)
class Evidence:
    """The inputs of a summary."""

    columns: dict[str, str]  # by role: outcome, treatment or dose, and any weights, clusters, took
    study: Study
    modelled: Study  # the same, with only the covariates that the model reads
    drivers: pd.DataFrame
    diagnostics: list[Diagnostic]
    policy: Policy
    held_out: HeldOut  # of one split
    cross_fitted: HeldOut  # of all splits
    questions: Questions
    surrogate: Row | None
    seed: int
    settings: dict[str, str]  # as the user gave them
    title: str | None


def summarize(evidence: Evidence) -> Summary:
    study, columns, design = evidence.study, evidence.columns, evidence.study.design
    population, follow_up = study.take_population(), study.sample.follow_up
    weights = design.weights * (follow_up.known if follow_up else 1)
    means = np.bincount(study.arm, weights * study.sample.y) / np.bincount(study.arm, weights)
    arms = {"arm": study.actions, "rows": np.bincount(study.arm), "mean_outcome": means}
    average = evaluation.average_effect(population)
    policy, heterogeneity, questions = run_concurrently(
        lambda: evaluate_policy(evidence.policy, evidence.modelled, evidence.cross_fitted, LEVEL),
        lambda: _summarize_heterogeneity(evidence, evidence.modelled.take_population()),
        lambda: evidence.questions.summarize(study),
    )
    clusters = {"column": columns.get("clusters"), "count": design.n_units}
    summary = {
        "title": None if evidence.title is None else str(evidence.title),
        "run": {"seed": evidence.seed, "settings": evidence.settings},
        "outcome": columns["outcome"],
        "binary_outcome": study.sample.binary,
        "treatment": columns.get("treatment", columns.get("dose")),
        "covariates": study.covariates.features.names.tolist(),
        "effect_modifiers": None
        if evidence.modelled.covariates is study.covariates
        else evidence.modelled.covariates.features.names.tolist(),
        "weights": columns.get("weights"),
        "clusters": None if design.cluster is None else clusters,
        "strata": None
        if design.block is None
        else {"column": columns["strata"], "count": design.block.max() + 1},
        "rows": len(study),
        "level": LEVEL,
        "concerns": summarize_diagnostics(evidence.diagnostics),
        "took": columns.get("took"),
        "held_out_rows": len(evidence.held_out.study),
        "cross_fitted_rows": len(evidence.cross_fitted.study),
        "randomised": study.randomised,
        "arms": pd.DataFrame(arms | {"arm": pd.Series(study.actions, dtype=object)}),
        "overlap": {
            "poor": is_overlap_poor(study.has_overlap & study.comparable),
            "rows_without": np.count_nonzero(~study.has_overlap),
            "histogram": [],
            "balance": None,
        },
        # Without overlap, an average over all rows would rest on extrapolation alone.
        "average_effect": average if population is study else None,
        "effect_on_comparable": None if population is study else average,
        "effect_on_treated": [],
        "arm_comparison": _compare_best_arm(population, evidence.policy.rule.higher_is_better),
        "heterogeneity": heterogeneity,
        "policy": policy,
        "sensitivity": [],
        "survival": study.sample.survival and _summarize_survival(study, columns["event"]),
        "surrogate": evidence.surrogate,
        **questions,
    }
    if isinstance(study, DoseStudy):
        _add_curve(summary, study)
    else:
        _add_arm_analyses(summary, evidence, on_treated=population is not study)
    result: Summary = to_json_value(summary)
    return result


def _summarize_heterogeneity(evidence: Evidence, population: Study) -> Row:
    test, predicted = evidence.cross_fitted
    slopes = test.estimate_calibration_slope(predicted)
    # Each half both predicts and tests the other, which at most doubles the variance.
    slopes = slopes.apply_variance_floor(2 * slopes.standard_error**2)
    slope = test.to_frame(slopes, LEVEL, arm=test.estimands).assign(
        p_value=slopes.compute_p_value()
    )
    # For one estimand, the slope's interval must lie above zero. Bonferroni corrects for more.
    differing = slope.loc[slope["p_value"] < (1 - LEVEL) / 2 / len(slope), "arm"].tolist()
    if evidence.policy.rule.blocking_diagnostic:
        differing = []
    by_arm, names = (
        evidence.drivers.groupby("arm", sort=False),
        population.covariates.features.names.tolist(),
    )
    groups = []
    for arm, name, _ in by_arm.head(_MAX_GROUPED_COVARIATES).itertuples(index=False):
        if arm in differing:
            values = population.covariates.get_column(names.index(name))
            effects = evaluation.effects_by_group(population, values, max_groups=_MAX_GROUPS)
            effects = effects[effects["arm"] == arm]
            if effects["equality_p_value"].iloc[0] < (1 - LEVEL) / len(
                names
            ):  # It was chosen among these.
                groups.append({"arm": arm, "covariate": name, "effects": effects})
    return {
        "verdict": "effects differ" if differing else "no evidence that effects differ",
        "differing_arms": differing,
        "calibration_slope": slope,
        "calibration": evaluation.calibration(*evidence.held_out),
        **{key: [] for key in ("gain_over_constant", "qini", "rate", "qini_curve")},
        "drivers": by_arm.head(_MAX_LISTED_COVARIATES),
        "groups": groups,
    }


def _summarize_survival(study: Study, event: str) -> Row:
    assert study.sample.survival is not None
    times, counts = (
        study.sample.survival.times,
        np.bincount(study.arm, study.sample.survival.is_censored),
    )
    studies = list_curve_studies(study.take_population())
    curves = pd.concat(
        evaluation.arm_means(x).assign(time=t) for x, t in zip(studies, times, strict=True)
    )
    curves[["estimate", "low", "high"]] = curves[["estimate", "low", "high"]].clip(0, 1)
    censored = {"rows": counts.astype(int), "share": counts / np.bincount(study.arm)}
    return {
        "event": event,
        "horizon": times[-1],
        "curves": curves,
        "effect_at_horizon": study.to_frame(studies[-1].average, LEVEL, 1),
        "censored": pd.DataFrame({"arm": pd.Series(study.arms, dtype=object), **censored}),
    }


def _compare_best_arm(study: Study, higher_is_better: bool) -> Row | None:
    """The treated arm with the best estimate against each of the others."""
    if not (pair_count := math.comb(len(study.estimands), 2)):
        return None
    best = study.estimands[(study.headline.estimate * (1 if higher_is_better else -1)).argmax()]
    # Any arm might have come out best, so the intervals hold for all pairs at once.
    leads = evaluation.compare_arms(study, best, level=1 - (1 - LEVEL) / pair_count)
    return {"arm": best, "over_others": leads[1:]}


def _add_arm_analyses(summary: dict[str, Any], evidence: Evidence, *, on_treated: bool) -> None:
    """Those that compare one arm with the control. Under poor overlap they are `on_treated`."""
    study, held_out = evidence.study, evidence.held_out
    summary["overlap"]["histogram"] = evaluation.overlap(study)
    if on_treated:
        study = study.take(study.propensity[:, 0] >= study.propensity_fit.overlap.min_propensity[0])
    balance = evaluation.balance(study, on_treated=on_treated)
    summary["overlap"]["balance"] = {
        "worst": balance.loc[balance["after"].idxmax()].to_dict() if len(balance) else None,
        "fewest_units": study.design.count_units_per_arm(study.arm, len(study.arms)).min(),
        "largest": balance.head(_MAX_LISTED_COVARIATES),
    }
    summary["effect_on_treated"] = evaluation.effect_on_treated(study)
    summary["sensitivity"] = evaluation.sensitivity(study, on_treated=on_treated)
    higher = evidence.policy.rule.higher_is_better
    summary["heterogeneity"] |= {
        "gain_over_constant": evaluation.gain_over_constant(*held_out),
        "qini": evaluation.qini(*held_out, higher_is_better=higher),
        "rate": evaluation.rate(*held_out, higher_is_better=higher),
        "qini_curve": evaluation.qini_curve(
            *held_out, higher_is_better=higher, n_points=_QINI_POINTS
        ),
    }


def _add_curve(summary: dict[str, Any], study: DoseStudy) -> None:
    curve, bands, sample = study.average_curve, study.sample.bands, study.sample
    knots, extrapolated = bands.knots, curve.is_extrapolated(bands.knots)
    reference = knots[np.lexsort([np.abs(knots), extrapolated])[0]]  # zero, if it is supported
    grid = np.union1d(np.linspace(knots[0], knots[-1], _CURVE_POINTS), [*knots, bands.low[1]])
    limits = (0, 1) if sample.binary else (-np.inf, np.inf)
    estimate, low, high = np.clip(curve(grid).compute_interval(LEVEL), *limits)
    summary["heterogeneity"]["slopes_differ"] = bool(summary["heterogeneity"]["differing_arms"])
    summary |= {
        "doses": summary["arms"]
        .rename(columns={"arm": "dose"})
        .assign(
            lowest=bands.low,
            highest=bands.high,
            reached=curve.supported_fraction,
            extrapolated=extrapolated,
            **curve(knots, reference).to_columns(LEVEL, sample.effect_limit),
        ),
        "reference_dose": reference,
        "average_curve": pd.DataFrame(
            {"estimate": estimate, "low": low, "high": high, "dose": grid}
        ),
        "straight_p_value": curve.compute_linearity_p_value(),
        "average_slope": study.headline.to_columns(LEVEL),
        "explained_share": max(1 - study.unexplained_fraction, 0),
    }
