"""Compares the default with the peers' stored errors. Delete bench/results to clear the cache.

python -m bench.league                  the problems with discrete treatments
python -m bench.league real/ dose/      those whose names contain one of these substrings
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import lite_ext
from bench.cache import load_or_compute
from bench.league import select_problems
from bench.league.problem import HORIZON, DoseProblem, Problem, compute_errors

PEERS = ["grf", "bart", "bcf"]


def measure_problem(problem: Problem | DoseProblem) -> dict[str, float]:
    start, x = time.process_time(), problem.x_test
    if isinstance(problem, DoseProblem):
        curve = lite_ext.LITEDose().fit(problem.x, problem.y, problem.dose)
        effect = np.column_stack([curve.effect(x, T0=problem.grid[4], T1=d) for d in problem.grid])
        return compute_errors(problem.effect_test, effect) | {
            "seconds": time.process_time() - start
        }
    event = getattr(problem, "event", None)
    model = lite_ext.LITE(horizon=None if event is None else HORIZON)
    model.fit(problem.x, problem.y, problem.treatment, event=event)
    effect, seconds, average = model.predict(x), time.process_time() - start, model.average_effect()
    return compute_errors(problem.effect_test, effect, *model.effect_interval(x)) | {
        "seconds": seconds,
        "average_covered": float(average.low <= problem.sample_effect <= average.high),
    }


def compare_with_peers(measured: pd.DataFrame) -> pd.DataFrame:
    """Return one row per problem, with the ratio of LITE's error to each peer's.

    Errors are floored at grf's standard error of the average effect. Otherwise near-zero errors on
    constant effects, which arise by chance, would dominate the means.
    """
    table = measured.join(pd.read_csv(Path(__file__).with_name("peers.csv"), index_col="problem"))
    floored = table[["error", *PEERS]].clip(lower=table["floor"], axis=0)
    ratios = floored[PEERS].rdiv(floored["error"], axis=0).add_prefix("over_")
    table = table.join(ratios).assign(over_best=ratios.max(axis=1))
    if "interval_score" in table:
        table["intervals_over_bart"] = table["interval_score"] / table["bart_interval_score"]
    return table


def summarize_families(table: pd.DataFrame) -> pd.DataFrame:
    """Aggregate the problems by family. Ratios are aggregated by their geometric mean."""

    def summarize_group(group: pd.DataFrame) -> pd.Series:
        best = group["over_best"]
        counts = pd.Series({"problems": len(group), "wins": (best <= 1).sum(), "worst": best.max()})
        ratios = np.exp(np.log(group.filter(like="over_")).mean())
        means = group.filter(regex="^(average_)?covered$|^seconds$").mean()
        undercovered = (group.filter(["covered"]) < 0.8).sum().add_suffix("_under_80%")
        return pd.concat([ratios, counts, means, undercovered])

    families = table.groupby(lambda name: name.split("/")[0], sort=False)
    groups = [*families, ("all", table)]
    return pd.DataFrame({name: summarize_group(group) for name, group in groups}).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("substrings", nargs="*", help="substrings of the problems' names")
    warnings.simplefilter("ignore")
    measured = {
        name: load_or_compute(f"league/{name}", lambda make=make: measure_problem(make()))
        for name, make in select_problems(parser.parse_args().substrings).items()
    }
    table = compare_with_peers(pd.DataFrame(measured).T)
    print(table.filter(regex="^error|over_|^covered").round(3).to_string(), end="\n\n")
    print(summarize_families(table).round(3).to_string())


if __name__ == "__main__":
    main()
