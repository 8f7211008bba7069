"""Problems with a right-censored time to an event, on a public table's covariates.

The effect is the difference in restricted mean survival time up to `HORIZON`.
"""

from functools import partial
from typing import Any

import numpy as np
from scipy import special

from bench.league.problem import HORIZON, TEST_ROWS, Problem, Suite, SurvivalProblem, make_rng
from bench.league.tables import TABLES, TableSpec, load_rows
from lite_ext.utils.arrays import Floats

HAZARD_MODELS = ("proportional", "subgroup", "crossing", "cure")
_ROW_COUNT = 2000


def build_suite() -> Suite:
    problems: Suite = {}
    for i, table in enumerate(TABLES):
        model, design = HAZARD_MODELS[i % 4], ("trial", "selected")[(i + i // 4) % 2]
        problems[f"survival/{table.item}-{model}-{design}"] = partial(
            make_survival, table, model, design
        )
    return problems


def compute_restricted_mean(log_scale: Floats, shape: float, cured: Any) -> Floats:
    """Of a Weibull distribution, from which the fraction `cured` is exempt."""
    scale = np.exp(log_scale)
    uncured = (
        scale
        * special.gamma(1 + 1 / shape)
        * special.gammainc(1 / shape, (HORIZON / scale) ** shape)
    )
    return cured * HORIZON + (1 - cured) * uncured


def make_survival(
    table: TableSpec, hazard_model: str, design: str, draw: str = ""
) -> SurvivalProblem:
    rng = make_rng(f"survival {table.item} {hazard_model} {design} {_ROW_COUNT}{draw}")
    rows = load_rows(table, _ROW_COUNT, rng)
    (a, b, c), risk, size = rows.ranks, rows.prognosis, len(rows.y)
    log_scale = -0.5 * risk + 0.25 * np.sin(2 * c)
    control = log_scale, 1.2, 0
    treated = {
        "proportional": (log_scale + 0.3 + 0.35 * a, 1.2, 0),
        "subgroup": (log_scale + 0.9 * ((a > 0) & (b < 0.5)) - 0.1, 1.2, 0),
        "crossing": (log_scale + 0.3 + 0.3 * b, 0.6, 0),
        "cure": (log_scale - 0.1, 1.2, 0.6 * special.expit(2 * a - 0.5)),
    }[hazard_model]

    def draw_times(log_scale: Floats, shape: float, cured: Any) -> Floats:
        is_cured = rng.random(size) < cured
        return np.where(is_cured, np.inf, np.exp(log_scale) * rng.weibull(shape, size))

    t = rng.random(size) < (0.5 if design == "trial" else special.expit(0.8 * risk + 0.4 * c))
    event_time = np.where(t, draw_times(*treated), draw_times(*control))
    censoring_time = np.minimum(rng.exponential(2.5 * np.exp(-0.4 * risk - 0.3 * t)), 2 * HORIZON)
    effect = compute_restricted_mean(*treated) - compute_restricted_mean(*control)
    parts = rows.x, np.minimum(event_time, censoring_time), t, effect
    problem = Problem.split(*(x[: _ROW_COUNT + TEST_ROWS] for x in parts), _ROW_COUNT)
    return SurvivalProblem(*problem, (event_time <= censoring_time)[:_ROW_COUNT])
