"""Coverage and decision quality of `analyze`, on the studies of `bench.studies`.

    python -m bench.calibration --seeds 100000 101000
    python -m bench.calibration --seeds 200000 200200 --later    # the coverage of `evaluate`
    python -m bench.calibration --seeds 300000 300300 --censored # censored times as the outcome

Each study is one call of `analyze` with its defaults. Results are cached in bench/results/, so a
run can be resumed, or divided among processes with --part.
"""

import argparse
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bench.cache import load_or_compute
from bench.studies import FACTORS, SimulatedStudy, draw_levels, simulate_study
from lite_ext import analyze
from lite_ext.analysis.result import Analysis
from lite_ext.policy.rule import Policy, Rule
from lite_ext.utils.arrays import Floats

_TOLERANCE = 1e-9  # so that an interval of exactly zero covers zero


def is_covered(row: dict[str, Any], truth: float) -> bool:
    """An unbounded interval covers."""
    return row["low"] is None or bool(row["low"] - _TOLERANCE <= truth <= row["high"] + _TOLERANCE)


def measure_estimates(analysis: Analysis, study: SimulatedStudy) -> dict[str, float]:
    summary, rows = analysis.summary(), analysis.study.population_rows
    weights = analysis.study.design.weights
    weights = weights if rows is None else weights * analysis.study.comparable
    (average,) = summary["average_effect"] or summary["effect_on_comparable"]
    effect, sign = study.effect * study.slope, summary["policy"]["higher_is_better"]
    truth, t = np.average(effect, weights=weights), study.table.t.to_numpy()
    # A row's slope is that of its curve over all the doses given.
    visible = study.visible_effect * np.polyfit(t, study.compute_response(t), 1, w=weights**0.5)[0]
    _, low, high = map(np.ravel, analysis.model.predict_all(study.table[summary["covariates"]])[:3])
    covered = (low <= visible) & (visible <= high)
    # Rows are ranked by their true benefit, and then by the predicted one.
    benefits = np.array([analysis.effects, visible.round(9)]) * (1 if sign else -1)
    gap = np.average(analysis.effects, weights=weights) - average["estimate"]
    result = {
        "average": is_covered(average, truth),
        "rows": covered.mean(),
        "top decile": covered[np.lexsort(benefits)[-len(covered) // 10 :]].mean(),
        "rows agree": abs(gap) <= average["standard_error"],
        "z": (average["estimate"] - truth) / average["standard_error"],
    }
    is_constant = np.ptp(study.effect) < _TOLERANCE
    differs = bool(summary["heterogeneity"]["differing_arms"])
    result["falsely differ" if is_constant else "rightly differ"] = differs
    if doses := summary.get("doses"):
        reference, full = summary["reference_dose"], np.average(study.effect, weights=weights)
        responses = [
            study.compute_response(x["dose"]) - study.compute_response(reference) for x in doses
        ]
        result["curve"] = np.mean(
            [is_covered(x, full * r) for x, r in zip(doses, responses, strict=True) if r]
        )
    elif rows is None:
        on_treated = np.average(effect, weights=weights * t)
        result["ATT"] = is_covered(summary["effect_on_treated"][0], on_treated)
    if compliers := summary["effect_on_compliers"]:
        late = truth / np.average(study.complier_probability, weights=weights)
        result["LATE"] = is_covered(compliers[0], late)
    return result


def compute_true_gains(rule: Rule, study: SimulatedStudy) -> tuple[Floats, Floats]:
    """Return the effects (n, K-1) of the actions, and their gains (n, K) over the baseline."""
    responses = study.compute_response(np.array(rule.actions, float))
    effects = np.outer(study.effect, responses[1:] - responses[0])
    gains = rule.compute_gains(effects)
    if rule.is_dose:  # over the doses as given
        given, sign = study.table.t.to_numpy(), 1 if rule.higher_is_better else -1
        benefit = sign * study.effect * (study.compute_response(given) - responses[0])
        gains -= (benefit - rule.unit_cost * given + rule.cost[0])[:, None]
    return effects, gains


def measure_decision(analysis: Analysis, study: SimulatedStudy) -> dict[str, float]:
    policy, summary = analysis.policy, analysis.summary()["policy"]
    rule, weights = policy.rule, analysis.study.design.weights
    effects, gains = compute_true_gains(rule, study)

    def compute_value(followed: Floats) -> float:
        predicted = policy.predicted._replace(effects=np.broadcast_to(followed, effects.shape))
        chosen = Policy.from_rule(
            replace(rule, targeted=True), predicted._replace(lacks_overlap=None)
        )
        return float(weights @ (gains * chosen.to_probabilities()).sum(axis=1))

    value = weights @ (gains * policy.to_probabilities()).sum(axis=1)
    attainable, simple = compute_value(effects), compute_value(np.average(effects, 0, weights))
    loses = simple - value > abs(attainable) / 10 + _TOLERANCE
    gain, lead = summary["total_gain"], summary["simple_rule"]
    return {
        "gain": is_covered(gain, value),
        "gain overstated": gain["low"] is not None and gain["low"] - _TOLERANCE > value,
        "negative instruction": gain["estimate"] < -_TOLERANCE and not rule.is_dose,
        "targeted": bool(lead),
        "targeted and loses": bool(lead) and loses,
        "claims lead and loses": bool(lead and lead["lead_low"] and lead["lead_low"] > 0) and loses,
    }


def measure_study(study: SimulatedStudy, seed: int) -> dict[str, float]:
    """A study that is refused, or whose decision is withheld, has no other figures."""
    try:
        analysis = analyze(study.table, random_state=seed, **study.options)
    except ValueError as error:
        print(f"seed {seed} {study.levels}: {error}", flush=True)
        return {"refused": 1}
    if analysis.policy.rule.blocking_diagnostic:
        return {"refused": 1}
    figures = measure_estimates(analysis, study) | measure_decision(analysis, study)
    return {"refused": 0} | {name: float(value) for name, value in figures.items()}


def measure_later_study(seed: int, **given: Any) -> dict[str, float]:
    """Fit on half of a study's clusters or rows, and evaluate the policy on the others.

    There is no figure if the policy treats nobody, or if the evaluation trims rows.
    """
    study = simulate_study(seed, rows=2 * min(draw_levels(seed)["rows"], 3000), **given)
    table, options = study.table, study.options
    is_later = table.get(options.get("clusters"), table.index).to_numpy() % 2 == 1
    try:
        analysis = analyze(table[~is_later], random_state=seed, **options)
        evaluation = analysis.deployed.evaluate(table[is_later], options.get("propensity"))
    except ValueError as error:
        print(f"seed {seed} {study.levels}: {error}", flush=True)
        return {"refused": 1}
    if evaluation.rows < is_later.sum() or evaluation.low == evaluation.high:
        return {"refused": 0}
    rule, weights = analysis.policy.rule, table[is_later].get("w")
    chosen = analysis.recommend(table[is_later])[:, None] == np.array(rule.actions)
    truth = np.average(compute_true_gains(rule, study)[1][is_later][chosen], weights=weights)
    return {"refused": 0, "covered": float(is_covered(evaluation._asdict(), truth))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, required=True, metavar=("START", "STOP"))
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "OF"))
    parser.add_argument("--later", action="store_true")
    parser.add_argument("--censored", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    def measure_seed(seed: int) -> dict[str, float]:
        if options.later:
            return measure_later_study(seed, censored=options.censored)
        return measure_study(simulate_study(seed, censored=options.censored), seed)

    name = ("later" if options.later else "calibration") + "-censored" * options.censored
    seeds = range(*options.seeds)[options.part[0] :: options.part[1]]
    results = [load_or_compute(f"{name}/{s}", partial(measure_seed, s)) for s in seeds]
    figures = pd.DataFrame(results)
    levels = pd.DataFrame(draw_levels(seed, censored=options.censored) for seed in seeds)
    for labels in [*(levels[factor] for factor in FACTORS), pd.Series("all", levels.index)]:
        groups = figures.groupby(labels)
        print(groups.mean().assign(studies=groups.size()).round(3).to_string(), end="\n\n")


if __name__ == "__main__":
    main()
