"""A seeded generator of studies with known effects, which crosses the levels in `FACTORS`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from bench.confounded import CONFOUNDER_TYPES
from lite_ext.utils.arrays import Codes, Floats

type Rng = np.random.Generator


class Family(NamedTuple):
    """An outcome's distribution."""

    compute_mean: Callable[[Floats], Floats]  # from a prognostic index
    draw: Callable[[Rng, Floats], Any]  # from the means
    max_mean: float = np.inf
    is_signed: bool = False


def _draw_lognormal(rng: Rng, sigma: float, size: int) -> Floats:
    return rng.lognormal(-(sigma**2) / 2, sigma, size)


def _draw_binary(rng: Rng, mean: Floats) -> Floats:
    return 1.0 * (rng.random(len(mean)) < mean)


def _draw_rare_large(rng: Rng, mean: Floats) -> Floats:
    """Events in 2% of the rows make half of the mean."""
    events = (rng.random(n := len(mean)) < 0.02) * 50 * _draw_lognormal(rng, 0.4, n)
    return mean * (rng.gamma(4, 0.25, n) + events) / 2


def _compute_restricted_mean(log_rate: Floats) -> Floats:
    """E[min(T, 1)] for a Weibull time T of shape 2."""
    return np.asarray(np.sqrt(np.pi) / 2 * special.erf(np.exp(log_rate)) / np.exp(log_rate))


def _draw_time(rng: Rng, mean: Floats) -> Floats:
    """Draw min(T, 1) with the given mean."""
    log_rates = np.linspace(6, -3, 2000)
    log_rate = np.interp(mean, _compute_restricted_mean(log_rates), log_rates)
    return np.minimum(rng.weibull(2, len(mean)) / np.exp(log_rate), 1)


FAMILIES = {
    "normal": Family(lambda z: 4 + z, lambda rng, mean: rng.normal(mean), is_signed=True),
    "0/1": Family(lambda z: special.expit(z - 0.5), _draw_binary, 0.98),
    "rare 0/1": Family(lambda z: special.expit(z - 3.3), _draw_binary, 0.98),
    "counts": Family(lambda z: 2 * np.exp(z / 2), lambda rng, m: rng.poisson(rng.gamma(2, m / 2))),
    "zero-inflated": Family(
        lambda z: 50 * special.expit(z - 2.2),
        lambda rng, mean: _draw_binary(rng, mean / 50) * 50 * _draw_lognormal(rng, 0.9, len(mean)),
        49,
    ),
    "lognormal": Family(
        lambda z: 40 * np.exp(z / 2), lambda rng, mean: mean * _draw_lognormal(rng, 1, len(mean))
    ),
    "rare large events": Family(lambda z: 40 * np.exp(z / 3), _draw_rare_large),
}
CENSORED_TIME = Family(lambda z: _compute_restricted_mean(-z / 2), _draw_time, 0.98)
FACTORS: dict[str, tuple[Any, ...]] = {
    "outcome": tuple(FAMILIES),
    "effect": ("none", "constant", "subgroup", "multiplicative", "tail"),
    "assignment": ("even", "95/5", "blocked", "confounded", "poor overlap", "by cluster", "dose"),
    "structure": (
        *("plain", "clusters", "categories", "weights", "weights by outcome"),
        *("missing outcomes", "uptake"),
    ),
    "rows": (300, 1000, 3000, 10_000),
}
_ROW_PROBABILITIES = (0.3, 0.38, 0.24, 0.08)  # Large studies take the most time.
_MAX_DOSE, _DOSE_NOISE = 10, 3.5
_CONFOUNDERS = [
    shape
    for kind, shapes in CONFOUNDER_TYPES.items()
    if kind != "many-level"
    for shape in shapes.values()
]
_GROUP_NODES = stats.norm.ppf((np.arange(15) + 0.5) / 15)  # to average over a normal group effect


class SimulatedStudy(NamedTuple):
    levels: dict[str, Any]
    table: pd.DataFrame
    options: dict[str, Any]  # for `analyze`
    effect: Floats  # each row's effect of the arm, or of the full dose
    visible_effect: Floats  # its mean given the covariates, which omit any cluster or block
    complier_probability: Floats  # 1 unless the arms only offer the treatment
    exponent: float  # of the dose-response curve
    slope: Floats  # each row's value of the headline estimand, over `effect`

    def compute_response(self, doses: Any) -> Any:
        """The fraction of `effect` that each dose or arm has."""
        return (doses / (_MAX_DOSE if "dose" in self.options else 1)) ** self.exponent


def draw_levels(seed: int, **given: Any) -> dict[str, Any]:
    """`given` fixes some levels. With `censored=True`, the outcome is a censored time."""
    rng = np.random.default_rng([seed, 0])
    levels = {name: values[rng.integers(len(values))] for name, values in FACTORS.items()}
    levels["rows"] = int(rng.choice(FACTORS["rows"], p=_ROW_PROBABILITIES))
    # These combinations are replaced, because `analyze` refuses them.
    if levels["assignment"] == "dose" and levels["structure"] in ("missing outcomes", "uptake"):
        levels["structure"] = "plain"
    if given.get("censored"):
        replacements = {"dose": "confounded", "missing outcomes": "plain"}
        levels = {name: replacements.get(x, x) for name, x in levels.items()} | {"outcome": "time"}
    return levels | {"censored": False} | given


def simulate_study(seed: int, **given: Any) -> SimulatedStudy:
    """Draw a study. `given` fixes the levels of some factors."""
    levels, rng = draw_levels(seed, **given), np.random.default_rng([seed, 1])
    family = CENSORED_TIME if levels["censored"] else FAMILIES[levels["outcome"]]
    assignment, structure = levels["assignment"], levels["structure"]
    n = levels["rows"] * (2 if structure == "weights by outcome" else 1)
    table = pd.DataFrame(rng.normal(size=(n, 5))).add_prefix("x")
    confounder = stats.zscore(
        np.array(_CONFOUNDERS[rng.integers(len(_CONFOUNDERS))](table, rng), float)
    )
    options: dict[str, Any] = {"outcome": "y"}

    # Each grouping has an effect on the outcome. Only a category is among the covariates.
    category_effect, group_effect, group = np.zeros(n), np.zeros(n), None
    if structure == "categories":
        frequencies = np.arange(1, n // rng.choice([2, 10]) + 1) ** -0.8
        category = rng.choice(len(frequencies), n, p=frequencies / frequencies.sum())
        table["zip"], category_effect = [f"z{i}" for i in category], rng.normal(size=n)[category]
    options["covariates"] = list(table)
    if structure == "clusters" or assignment in ("blocked", "by cluster"):
        table["group"] = group = _draw_groups(rng, n)
        group_effect = rng.normal(size=n)[group]
        options |= {"strata": "group"} if assignment == "blocked" else {}
        options |= (
            {"clusters": "group"} if assignment != "blocked" or structure == "clusters" else {}
        )
    index = 0.5 * table.x0.to_numpy() + 0.5 * confounder + 0.5 * category_effect
    selection = confounder + 0.7 * (category_effect + group_effect)
    table["t"], design = _assign_treatment(rng, assignment, selection, group, group_effect)
    options |= design

    amount, uptake_gap, slope, exponent = table.t.to_numpy(), np.ones(n), np.ones(n), 1.0
    if assignment == "dose":
        exponent, noise = rng.choice([1, 1, 0.4, 3]), np.linspace(-0.98, 0.98, 50) * _DOSE_NOISE
        amount = (amount / _MAX_DOSE) ** exponent
        doses = _compute_expected_dose(selection)[:, None] + noise
        slope = (doses / _MAX_DOSE) ** exponent @ noise / (noise @ noise)
    if structure == "uptake":  # 10% always take it, and the offer adds to that.
        uptake_gap = 0.8 * special.expit(1 + table.x3.to_numpy())
        table["took"] = amount = 1.0 * (rng.random(n) < 0.1 + uptake_gap * amount)
        options["took"] = "took"
    baseline = family.compute_mean(index + 0.5 * group_effect)
    scale, sign = family.draw(rng, baseline).std(), rng.choice([1, 1, -1])
    strength, modifier = sign * rng.uniform(0.1, 0.5), table.x4.to_numpy()

    def compute_effect(baseline: Floats) -> Floats:
        return _compute_effect(levels["effect"], family, baseline, modifier, strength, scale)

    effect = visible = compute_effect(baseline)
    if group is not None:
        visible = np.mean(
            [compute_effect(family.compute_mean(index + u / 2)) for u in _GROUP_NODES], 0
        )
    if levels["effect"] == "tail" and family.max_mean > 1:
        size = 15 * scale * sign
        events = _draw_binary(rng, amount * effect / size) * size * _draw_lognormal(rng, 0.4, n)
        table["y"] = family.draw(rng, baseline) + events
    else:
        table["y"] = family.draw(rng, baseline + amount * effect) * 1.0

    effect, visible = effect * uptake_gap, visible * uptake_gap
    options |= _draw_constraints(rng, abs(np.mean(effect * slope)), assignment, levels["rows"])
    options["higher_is_better"] = bool(sign > 0)
    rows = _apply_sampling(rng, structure, table, options)
    if levels["censored"]:  # at a rate that depends on the arm and on prognostic covariates
        limit = rng.exponential(2 * np.exp(0.4 * table.x0 + 0.25 * confounder - 0.5 * table.t))
        table["event"], table["y"] = table.y < np.minimum(limit, 1), np.minimum(table.y, limit)
        options |= {"event": "event", "horizon": 1}
    truth = effect[rows], visible[rows], uptake_gap[rows], exponent, slope[rows]
    return SimulatedStudy(levels, table[rows].reset_index(drop=True), options, *truth)


def _compute_expected_dose(selection: Floats) -> Floats:
    return _MAX_DOSE / 2 + (_MAX_DOSE / 2 - _DOSE_NOISE) * np.tanh(selection)


def _draw_groups(rng: Rng, n: int) -> Codes:
    """Draw 20 to 200 groups of log-normal size."""
    sizes = rng.lognormal(0, 0.6, min(rng.choice([20, 50, 200]), n // 6))
    return rng.choice(len(sizes), n, p=sizes / sizes.sum())


def _assign_treatment(
    rng: Rng, assignment: str, selection: Floats, group: Codes | None, group_effect: Floats
) -> tuple[Any, dict[str, Any]]:
    """Return the treatments, and the options that describe their assignment."""
    n, options = len(selection), dict[str, Any](treatment="t")
    match assignment:
        case "dose":
            noise = rng.uniform(-_DOSE_NOISE, _DOSE_NOISE, n)
            return _compute_expected_dose(selection) + noise, {"dose": "t"}
        case "by cluster":
            assert group is not None
            return rng.permutation(group.max() + 1)[group] % 2, options | {"propensity": 0.5}
        case "even" | "95/5":
            options["propensity"] = propensity = 0.5 if assignment == "even" else 0.95
        case "blocked":
            propensity = 0.2 + 0.6 * special.expit(2 * group_effect)
        case _:
            propensity = special.expit((0.8 if assignment == "confounded" else 2.2) * selection)
    return 1 * (rng.random(n) < propensity), options


def _compute_effect(
    shape: str, family: Family, baseline: Floats, modifier: Floats, strength: float, scale: float
) -> Floats:
    """`strength` is in standard deviations `scale` of the outcome, or a log ratio."""
    if shape == "tail" and family.max_mean > 1:  # The rate of events of 15 standard deviations.
        return 15 * scale * strength * (0.01 + 0.12 * (modifier > 0.5))
    effect = {
        "none": 0 * baseline,
        "constant": 0 * baseline + strength * scale,
        "subgroup": strength * scale * (2 * (modifier > 0.5) - 0.3),
        "multiplicative": baseline * np.expm1(strength * (1 + np.tanh(modifier) / 2)),
        "tail": 3 * strength * scale * (modifier > 1.3),  # A 0/1 outcome has no tail, but x has.
    }[shape]
    lowest = -np.inf if family.is_signed else baseline / 10
    return (
        np.minimum(np.maximum(baseline + effect, lowest), np.maximum(family.max_mean, baseline))
        - baseline
    )


def _draw_constraints(rng: Rng, average: float, assignment: str, n: int) -> dict[str, float]:
    """No cost, a cost near the average effect, or a budget."""
    budget = 0.4 * n * (_MAX_DOSE if assignment == "dose" else 1)
    return [{}, {"cost": average * rng.uniform(0.5, 1.5)}, {"budget": budget}][rng.integers(3)]


def _apply_sampling(rng: Rng, structure: str, table: pd.DataFrame, options: dict[str, Any]) -> Any:
    """Add any weights or missing outcomes to `table` and `options`. Return the rows to keep."""
    probability = np.ones(n := len(table))
    if structure == "weights":
        table["w"], options["weights"] = np.exp(0.4 * table.x4 + rng.normal(0, 0.5, n)), "w"
    elif structure == "weights by outcome":
        probability = np.where(table.y > table.y.quantile(0.75, "lower"), 1, 0.35)
        table["w"], options["weights"] = 1 / probability, "w"
    elif structure == "missing outcomes":
        is_missing = rng.random(n) < special.expit(0.7 * table.x0 - 0.5 * table.t - 1.2)
        table["y"], options["missing_outcomes"] = table.y.mask(is_missing), "weight"
    return rng.random(n) < probability
