"""Problems whose treatment changes the shape of a skewed outcome, not only its location.

Each keeps a public table's covariates. The untreated outcome is a model of the table's outcome
times a resampled ratio of observed to modelled outcome, so it has the table's zeros and tail, and a
known mean.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import special, stats

from bench.league.problem import TEST_ROWS, Problem, Suite, make_rng
from bench.league.tables import TableSpec, load_rows

MECHANISMS = ("multiplier", "conversion", "rare-loss", "rare-gain")
TABLES = (
    TableSpec("Ecdat", "MedExp", "med"),
    TableSpec("AER", "NMES1988", "visits", "nvisits ovisits novisits"),
    TableSpec("wooldridge", "charity", "gift", "respond"),
    TableSpec("AER", "DoctorVisits", "visits"),
)
_ROW_COUNT = 3000


def build_suite(tables: Sequence[TableSpec] = TABLES, draw: int = 0) -> Suite:
    """Cross tables and mechanisms. The peers' stored errors are for the defaults."""
    problems: Suite = {}
    for i, table in enumerate(tables):
        for j, mechanism in enumerate(MECHANISMS):
            design = ("trial", "selected")[(i + j) % 2]
            name = f"skewed/{table.item}-{mechanism}-{design}"
            problems[name] = partial(make_skewed, table, mechanism, design, draw)
    return problems


def make_skewed(table: TableSpec, mechanism: str, design: str, draw: int) -> Problem:
    rng = make_rng(f"skewed {table.item} {mechanism} {design} {_ROW_COUNT} {draw}")
    rows = load_rows(table, _ROW_COUNT, rng)
    (a, b, c), size = rows.ranks, len(rows.y)
    mean = np.maximum(rows.expected, 0.2 * rows.y.mean())
    ratios = rows.y / mean / np.mean(rows.y / mean)
    untreated, cut = mean * rng.choice(ratios, size), np.quantile(a, 0.7)
    subgroup = a > cut if np.mean(a > cut) > 0.1 else a >= cut
    if mechanism == "multiplier":  # The treatment scales the outcome.
        factor = np.exp(0.3 + 0.25 * b + 0.25 * subgroup)
        treated, effect = untreated * factor, mean * (factor - 1)
    elif mechanism == "conversion":  # It adds a purchase of the usual size in some rows.
        probability, purchases = 0.4 * special.expit(1.5 * b - 0.5), ratios[ratios > 0]
        treated = untreated + (rng.random(size) < probability) * mean * rng.choice(purchases, size)
        effect = probability * mean * purchases.mean()
    else:  # A small shift, outweighed in the subgroup by rare events of the opposite sign.
        sign, probability = -1 if mechanism == "rare-loss" else 1, 0.005 + 0.06 * subgroup
        shift, event_size = -sign * untreated.std() * (0.3 + 0.1 * b), sign * 20 * untreated.std()
        events = (rng.random(size) < probability) * rng.lognormal(-0.125, 0.5, size)
        treated, effect = untreated + shift + events * event_size, shift + probability * event_size
    selected = special.expit(0.7 * stats.zscore(stats.rankdata(mean)) + 0.4 * c - 0.3)
    is_treated = rng.random(size) < (0.5 if design == "trial" else selected)
    y, used = np.where(is_treated, treated, untreated), slice(_ROW_COUNT + TEST_ROWS)
    return Problem.split(rows.x[used], y[used], is_treated[used], effect[used], _ROW_COUNT)
