"""Problems with a continuous treatment, scored on each row's dose-response curve."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import special

from bench.league.problem import DoseProblem, Suite, make_rng
from bench.league.tables import TABLES, TableSpec, load_rows
from lite_ext.utils.arrays import Floats

_TEST_ROWS = 300
_MAX_DOSE = 40
_CURVES = {  # of a dose in [0, 1] and two covariates' ranks
    "straight": lambda t, a, b: t * (1 + a / 2),
    "saturating": lambda t, a, b: (1 + 0.6 * (a > 0)) * t / (t + 0.2 * np.exp(b / 3)),
    "peaked": lambda t, a, b: -4 * (t - 0.5 - 0.12 * a) ** 2,
}
_DESIGNS = ("selected", "levels", "often-none")


def build_suite() -> Suite:
    problems: Suite = {}
    for i, table in enumerate(t for t in TABLES if t.outcome not in ("churn", "Purchase")):
        curve, design = list(_CURVES)[i % 3], _DESIGNS[(i + i // 3) % 3]
        name = f"dose/{table.item}-{curve}-{design}"
        problems[name] = partial(make_semisynthetic, table, 2000, curve, design)
    return problems | {f"dose/nie-{n}": partial(make_nie_problem, n) for n in (500, 1000, 3000)}


def make_semisynthetic(table: TableSpec, n: int, curve: str, design: str) -> DoseProblem:
    """Add a dose effect to a real outcome. The dose is randomised, confounded or zero-inflated."""
    rng = make_rng(f"dose {table.item} {n} {curve} {design}")
    rows = load_rows(table, n, rng)
    (a, b, c), y = rows.ranks, rows.y
    selected = special.expit(0.5 * rows.prognosis + 0.3 * c + rng.normal(size=len(y)))
    doses = {
        "levels": rng.integers(11, size=len(y)) / 10,
        "selected": selected,
        "often-none": (1.5 * selected - 0.5).clip(0),
    }

    def compute_response(dose: Floats) -> Floats:
        return y.std() * _CURVES[curve](dose / _MAX_DOSE, a, b)

    return _make_problem(rows.x, y, _MAX_DOSE * doses[design], compute_response, n)


def make_nie_problem(n: int, draw: int = 0) -> DoseProblem:
    """The simulation of Nie, Ye, Liu and Nicolae (2021)."""
    rng = make_rng(f"dose {n} {draw}")
    x = rng.random((n + _TEST_ROWS, 6))
    a, _, c, d, e, f = x.T
    dose_logit = (10 * np.sin(x[:, :3].max(1)) + x[:, 2:5].max(1) ** 3) / (1 + (a + e) ** 2)
    dose_logit += np.sin(c / 2) * (1 + np.exp(d - c / 2)) + c**2 + 2 * np.sin(d) + 2 * e - 6.5
    size = 4 * np.maximum(a, f) ** 3 * np.sin(d) / (1 + 2 * c**2)
    noise = 0.5 * rng.normal(size=(2, len(x)))

    def compute_response(dose: Floats) -> Floats:
        return np.cos(2 * np.pi * (dose - 0.5)) * (dose**2 + size)

    return _make_problem(x, noise[0], special.expit(dose_logit + noise[1]), compute_response, n)


def _make_problem(
    x: Floats, y: Floats, dose: Floats, compute_response: Callable[[Floats], Floats], n: int
) -> DoseProblem:
    """`compute_response(dose)` returns the effect of `dose` on each row's outcome."""
    grid = np.quantile(dose[:n], np.linspace(0.1, 0.9, 9), method="lower")
    test = slice(n, n + _TEST_ROWS)
    curves = np.column_stack([compute_response(np.full(len(y), amount))[test] for amount in grid])
    outcome = (y + compute_response(dose))[:n]
    return DoseProblem(x[:n], outcome, dose[:n], x[test], grid, curves - curves[:, [4]])
