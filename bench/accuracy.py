"""Effect error of LITE and its peers on the same splits. Delete bench/results to clear the cache.

python -m bench.accuracy --suites ihdp --draws 1 30 --methods lite x-learner
"""

import argparse
import time
import warnings
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

from bench.cache import load_or_compute
from bench.league.problem import compute_errors
from bench.methods import METHODS, FittedModel
from bench.suites import SIMULATIONS, SUITES
from lite_ext.datasets import Dataset


def score_against_truth(model: FittedModel, train: Dataset, test: Dataset) -> dict[str, float]:
    result = {}
    for suffix, data in (("", test), ("_in", train)):
        effect = model.predict(data.X)
        result["pehe" + suffix] = data.root_pehe(effect)
        result["ate_error" + suffix] = float(np.abs((effect - data.effect).mean(axis=0)).mean())
    if model.interval:
        result |= compute_errors(test.effect, model.predict(test.X), *model.interval(test.X))
        del result["error"]
    return result


def score_against_experiment(model: FittedModel, test: Dataset) -> dict[str, float]:
    """Policy risk and the error of the effect on the treated, as in Shalit et al. (2017)."""
    assert test.propensity is not None
    trial = test.take(~np.isnan(test.propensity[:, 0]))
    effect, treated = model.predict(trial.X), trial.treatment == 1
    value = 0.0
    for arm in (False, True):
        assigned = (effect > 0) == arm
        if (matching := assigned & (treated == arm)).any():
            value += assigned.mean() * trial.y[matching].mean()
    observed = trial.y[treated].mean() - trial.y[~treated].mean()
    return {"policy_risk": 1 - value, "att_error": float(abs(effect[treated].mean() - observed))}


def measure_draw(suite: str, draw: int, method: str) -> dict[str, float]:
    train, test = SUITES[suite](draw)
    start = time.process_time()
    model = METHODS[method](train)
    seconds = time.process_time() - start
    if suite == "jobs":
        return score_against_experiment(model, test) | {"cpu_seconds": seconds}
    return score_against_truth(model, train, test) | {"cpu_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SIMULATIONS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["lite"])
    parser.add_argument("--draws", nargs=2, type=int, default=[1, 3], metavar=("FIRST", "LAST"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    draws = range(options.draws[0], options.draws[1] + 1)
    results = pd.DataFrame(
        {"suite": suite, "method": method}
        | load_or_compute(
            f"accuracy/{method}/{suite}-{draw}", partial(measure_draw, suite, draw, method)
        )
        for suite, method, draw in product(options.suites, options.methods, draws)
    )
    groups = results.groupby(["suite", "method"], sort=False)
    table, primary_metric = groups.mean(), groups[results.columns[2]]
    table.insert(1, "s.e.", primary_metric.sem())
    table.insert(2, "median", primary_metric.median())
    print(table.to_string(float_format="{:.3f}".format, na_rep=""))


if __name__ == "__main__":
    main()
