"""Instances of the ACIC competitions, from the directory LITE_EXT_LEAGUE, if that is set.

They were drawn with the organisers' R packages, which are under the GPL, and so are not shipped.
acic2016.npz has replicate 7 of ten settings (Dorie, Hill, Shalit, Scott and Cervone 2019), and
acic2017.npz replicate 3 of eight (Hahn, Dorie and Murray 2019). Each key "setting-NN" holds the
outcome, the treatment and the true effect as (3, rows). The covariates of 2017 are under "x", and
those of 2016 are acic2016/x.csv under LITE_EXT_DATA.
"""

import os
from functools import partial
from pathlib import Path

import numpy as np

from bench.league.problem import Problem, Suite
from bench.suites import load_acic_covariates

_TEST_ROWS = 800


def build_suite() -> Suite:
    problems: Suite = {}
    if directory := os.environ.get("LITE_EXT_LEAGUE"):
        for path in (Path(directory, "acic2016.npz"), Path(directory, "acic2017.npz")):
            with np.load(path) as file:
                settings = [key for key in file if key != "x"]
            problems |= {f"{path.stem}/{key}": partial(load_problem, path, key) for key in settings}
    return problems


def load_problem(path: Path, key: str) -> Problem:
    with np.load(path) as file:
        x = file["x"].astype(float) if "x" in file else load_acic_covariates()
        y, treated, effect = file[key].astype(float)
    return Problem.split(x, y, treated, effect, len(y) - _TEST_ROWS)
