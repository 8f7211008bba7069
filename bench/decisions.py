"""Regret of `analyze`'s recommended policy on the league, which needs LITE_EXT_LEAGUE.

    python -m bench.decisions

The cost of treatment equals the average effect. This is the hardest case, as no untargeted policy
gains anything. Regret is a policy's loss on test rows relative to the oracle policy, as a fraction
of the oracle's gain. In regrets.csv, `grf` uses the predictions of grf's `causal_forest` (400 trees
for ACIC, otherwise its default of 2,000).
"""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench.cache import load_or_compute
from bench.league import select_problems
from bench.league.problem import Problem
from lite_ext import analyze
from lite_ext.analysis.result import Analysis
from lite_ext.utils.arrays import Floats, Mask


def analyze_arrays(x: Floats, y: Floats, arm: Any, **options: Any) -> Analysis:
    table = pd.DataFrame(x)
    return analyze(
        table.assign(y=y, arm=arm), outcome="y", treatment="arm", covariates=list(table), **options
    )


def compute_regret(effect: Floats, treated: Mask) -> float:
    """Return the normalised regret. If the average effect is negative, lower is better."""
    benefits = np.copysign(1, effect.mean()) * (effect - effect.mean())
    return float(1 - benefits[treated].sum() / benefits.clip(0).sum())


def measure_problem(problem: Problem) -> dict[str, float]:
    """`assign` assigns every row, as the peers do. `recommend` may abstain on some rows."""
    effect, average = problem.effect_test, problem.effect_test.mean()
    if effect.std() < 1e-9 * (1 + abs(average)):
        return {}  # With a constant effect, all policies have the same value.
    analysis = analyze_arrays(*problem[:3], cost=abs(average), higher_is_better=average >= 0)
    assigned = analysis.policy.assign(analysis.model.predict(problem.x_test))
    return {
        "assign": compute_regret(effect, assigned == 1),
        "recommend": compute_regret(effect, analysis.recommend(problem.x_test) == 1),
        "poor overlap": analysis.study.population_rows is not None,
    }


def measure_league() -> pd.DataFrame:
    peers = pd.read_csv(Path(__file__).with_name("regrets.csv"), index_col="problem")
    results = {
        name: load_or_compute(f"decisions/{name}", lambda make=make: measure_problem(make()))
        for name, make in select_problems([]).items()
        if name in peers.index
    }
    frame = pd.DataFrame(results).T.dropna().astype(float).join(peers)
    groups = dict(iter(frame.groupby(lambda name: name.split("/")[0])))
    groups |= {"all": frame, "all with good overlap": frame[frame["poor overlap"] == 0]}
    return pd.DataFrame({name: [len(x), *x.mean()] for name, x in groups.items()}, ["n", *frame]).T


def main() -> None:
    warnings.simplefilter("ignore")
    print(measure_league().round(3).to_string())


if __name__ == "__main__":
    main()
