"""Runs grf, BART and BCF, which reproduces the errors in peers.csv up to Monte Carlo error.

micromamba create -n peers -c conda-forge r-grf r-dbarts    # its Rscript must be on the PATH
pip install stochtree
python -m bench.league.peers real/gpa2 --methods grf bart bcf

grf is `causal_forest` with its defaults; for a dose, its slope; for a censored time,
`causal_survival_forest`. BART is dbarts on the covariates,
the treatment and a BART propensity, with 500 burn-in and 1,000 kept draws. BCF is stochtree's
`BCFModel` with that propensity: 10 grow-from-root sweeps, 100 burn-in and 400 kept draws.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench.cache import load_or_compute
from bench.league import select_problems
from bench.league.problem import HORIZON, DoseProblem, Problem, compute_errors
from lite_ext.utils.arrays import Floats


def run_r(
    method: str,
    x: Floats,
    y: Floats,
    treatment: Floats,
    x_test: Floats,
    levels: Sequence[float],
    **extra: Any,
) -> Floats:
    inputs = {"x": x, "y": y, "treatment": treatment, "x_test": x_test, "contrasts": levels}
    with tempfile.TemporaryDirectory() as directory:
        for name, values in (inputs | extra).items():
            np.savetxt(Path(directory, f"{name}.csv"), values, delimiter=",")
        subprocess.run(["Rscript", Path(__file__).with_suffix(".R"), method, directory], check=True)
        return np.loadtxt(Path(directory, "effects.csv"), delimiter=",").T


def _run_bcf(x: Floats, y: Floats, treatment: Floats, x_test: Floats, _: Sequence[float]) -> Floats:
    from stochtree import BCFModel

    propensity = run_r("propensity", x, y, treatment, x_test, (0, 1))
    model = BCFModel()
    model.sample(
        X_train=x,
        Z_train=treatment.astype(float),
        y_train=y,
        propensity_train=propensity[: len(y)],
        X_test=x_test,
        Z_test=np.ones(len(x_test)),
        propensity_test=propensity[len(y) :],
        num_gfr=10,
        num_burnin=100,
        num_mcmc=400,
        general_params={"random_seed": 0, "num_threads": 1},
    )
    draws = model.tau_hat_test
    return np.vstack([draws.mean(axis=1), np.quantile(draws, [0.025, 0.975], axis=1)])


# Each maps (x, y, treatment, x_test, levels) to the effects and their 95% bounds, (3, effects).
# Effects compare each of levels[1:] with levels[0], and are ordered by level, then by test row.
PEERS = {"grf": partial(run_r, "grf"), "bart": partial(run_r, "bart"), "bcf": _run_bcf}


def measure_peer(problem: Problem | DoseProblem, method: str) -> dict[str, float]:
    levels = [problem.grid[4], *problem.grid] if isinstance(problem, DoseProblem) else [0, 1]
    extra = {"event": problem.event, "horizon": [HORIZON]} if hasattr(problem, "event") else {}
    results = PEERS[method](*problem[:4], levels, **extra)
    return compute_errors(problem.effect_test.T.ravel(), *results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("substrings", nargs="*", help="substrings of the problems' names")
    parser.add_argument("--methods", nargs="+", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    results = {
        (name, peer): load_or_compute(
            f"league-{peer}/{name}", lambda p=peer, f=make: measure_peer(f(), p)
        )
        for name, make in select_problems(options.substrings).items()
        for peer in options.methods
        if not (peer == "bcf" and name.startswith("dose/"))
        and (peer == "grf" or not name.startswith("survival/"))
    }
    print(pd.DataFrame(results).T.to_string())


if __name__ == "__main__":
    main()
