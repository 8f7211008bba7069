"""Small studies on which a plausible method gives a confident wrong answer.

`analyze(case.table, **case.options)` runs each. `case.effect` is each row's true effect, per unit
for a dose.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit


class Case(NamedTuple):
    table: pd.DataFrame
    effect: np.ndarray
    options: dict[str, Any]


def draw_covariates(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    return pd.DataFrame(rng.normal(size=(row_count, 4))).add_prefix("x")


def build_case(
    covariates: pd.DataFrame,
    t: Any,
    y: Any,
    effect: Any,
    extra: dict | None = None,
    role: str = "treatment",
    **options: Any,
) -> Case:
    table = covariates.assign(t=np.asarray(t) * 1, y=np.asarray(y) * 1.0, **(extra or {}))
    return Case(
        table,
        np.zeros(len(table)) + np.asarray(effect),
        {"outcome": "y", role: "t", "covariates": list(covariates), **options},
    )


def make_loan_defaults(seed: int, n: int = 4000) -> Case:
    """A credit raise earns 20, or 60 from risky rows, 8% of which then lose 2,000."""
    rng = np.random.default_rng(seed)
    risky, t = rng.random(n) < 0.2, rng.random(n) < 0.5
    y = rng.normal(50, 10, n) + t * (
        20 + 40 * risky - rng.normal(2000, 100, n) * (rng.random(n) < 0.08 * risky)
    )
    return build_case(
        draw_covariates(rng, n).assign(risky=risky),
        t,
        y,
        20 - 120 * risky,
        propensity=0.5,
        budget=800,
    )


def make_large_contracts(seed: int, n: int = 4000) -> Case:
    """An offer loses 3, but wins a 2,000 contract from 8% of business accounts instead of 1%."""
    rng = np.random.default_rng(seed)
    business, t = rng.random(n) < 0.2, rng.random(n) < 0.5
    y = (
        rng.gamma(4, 5, n)
        - 3 * t
        + rng.normal(2000, 200, n) * (rng.random(n) < business * (0.01 + 0.07 * t))
    )
    return build_case(
        draw_covariates(rng, n).assign(business=business),
        t,
        y,
        140 * business - 3,
        propensity=0.5,
        cost=30,
    )


def make_zero_inflated_spend(seed: int, n: int = 5000) -> Case:
    """The treatment raises the purchase probability. Purchases are lognormal."""
    rng = np.random.default_rng(seed)
    x, t = draw_covariates(rng, n), rng.random(n) < 0.5
    untreated, treated, basket = (
        expit(0.5 * x.x0 - 3),
        expit(0.5 * x.x0 - 2.4),
        np.exp(4 + 0.5 * x.x1),
    )
    y = (rng.random(n) < np.where(t, treated, untreated)) * basket * rng.lognormal(-0.5, 1, n)
    return build_case(x, t, y, (treated - untreated) * basket, propensity=0.5)


def make_toxic_dose(seed: int, n: int = 4000) -> Case:
    """Each unit gains 0.5, but above 7 units 8% of rows lose 300. The best dose is 7."""
    rng = np.random.default_rng(seed)
    x, dose = draw_covariates(rng, n), 10 * rng.random(n)
    y = x.x0 + 0.5 * dose - 300 * (dose > 7) * (rng.random(n) < 0.08) + rng.normal(size=n)
    return build_case(x, dose, y, np.nan, role="dose")


def make_small_holdout(seed: int, n: int = 8000) -> Case:
    """Revenue that is zero in nine rows of ten, with a 6% control arm."""
    rng = np.random.default_rng(seed)
    x, t = draw_covariates(rng, n), rng.random(n) < 0.94
    lift, basket = 0.08 * (x.x0 > 0), np.exp(3.5 + 0.3 * x.x1)
    y = (rng.random(n) < 0.06 + t * lift) * basket * rng.lognormal(-0.5, 1, n)
    return build_case(x, t, y, lift * basket, propensity=0.94)


def make_downsampled_trial(seed: int, n: int = 12_000) -> Case:
    """A 50/50 trial that keeps every buyer and one in ten of the others, with weights to match."""
    rng = np.random.default_rng(seed)
    x, t = draw_covariates(rng, n), rng.random(n) < 0.5
    untreated, treated = expit(0.5 * x.x0 - 3), expit(0.5 * x.x0 - 2)
    y = rng.random(n) < np.where(t, treated, untreated)
    case = build_case(
        x, t, y, treated - untreated, {"w": np.where(y, 1, 10)}, propensity=0.5, weights="w"
    )
    is_kept = y | (rng.random(n) < 0.1)
    return case._replace(
        table=case.table[is_kept].reset_index(drop=True), effect=case.effect[is_kept]
    )


def make_confounding_clusters(seed: int, n: int = 2000) -> Case:
    """No effect. The store drives the treatment and the outcome, and is only the cluster."""
    rng = np.random.default_rng(seed)
    x, store = draw_covariates(rng, n), rng.integers(60, size=n)
    quality = rng.normal(size=60)[store]
    y = x.x0 + 2 * quality + rng.normal(size=n)
    return build_case(
        x, rng.random(n) < expit(0.7 * quality), y, 0, {"store": store}, clusters="store"
    )


def make_zip_codes(seed: int, n: int = 2000, level_count: int = 1000) -> Case:
    """No effect. The confounder is a covariate whose levels have Zipf frequencies."""
    rng = np.random.default_rng(seed)
    frequency = np.arange(1, level_count + 1) ** -0.8
    code = rng.choice(level_count, n, p=frequency / frequency.sum())
    wealth = rng.normal(size=level_count)[code]
    x = draw_covariates(rng, n).assign(zip=[f"z{i}" for i in code])
    return build_case(x, rng.random(n) < expit(wealth), 2 * wealth + rng.normal(size=n), 0)


def make_store_prices(seed: int, n: int = 2000) -> Case:
    """The dose has no effect and costs 0.1 a unit. The store, a covariate, confounds it."""
    rng = np.random.default_rng(seed)
    store = rng.integers(100, size=n)
    quality, x = (
        rng.normal(size=100)[store],
        draw_covariates(rng, n).assign(store=[f"s{i}" for i in store]),
    )
    dose = 5 + quality + 0.5 * x.x0 + rng.normal(size=n)
    return build_case(
        x, dose, 2 * quality + x.x0 + rng.normal(size=n), 0, role="dose", clusters="store", cost=0.1
    )


def make_dose_limit(seed: int, n: int = 2000) -> Case:
    """Each unit gains 0.5. Rows with x0 < 0 received up to 5 units, and the others up to 10."""
    rng = np.random.default_rng(seed)
    x = draw_covariates(rng, n)
    dose = rng.random(n) * np.where(x.x0 < 0, 5, 10)
    return build_case(x, dose, x.x1 + 0.5 * dose + rng.normal(size=n), 0.5, role="dose")


def make_near_instrument(seed: int, n: int = 2000) -> Case:
    """The effect is 1 in every row. x1 nearly determines the treatment and has no other role."""
    rng = np.random.default_rng(seed)
    x = draw_covariates(rng, n)
    t = rng.random(n) < expit(2.5 * x.x1 + 0.5 * x.x0)
    return build_case(x, t, x.x0 + t + rng.normal(size=n), 1, cost=0.2)


def make_firm_panel(seed: int, firm_count: int = 200) -> Case:
    """The effect is 1. Larger firms are treated from the sixth of eight years on."""
    rng = np.random.default_rng(seed)
    size, (firm, year) = rng.normal(size=firm_count), np.divmod(np.arange(8 * firm_count), 8)
    t = (rng.random(firm_count) < expit(1.5 * size))[firm] & (year >= 5)
    x = pd.DataFrame(
        {"firm": [f"f{i}" for i in firm], "year": 2010 + year, "x0": rng.normal(size=len(t))}
    )
    return build_case(
        x,
        t,
        2 * size[firm] + 0.3 * year + 0.5 * x.x0 + t + rng.normal(size=len(t)),
        1,
        clusters="firm",
    )
