"""The contribution of each component of the default. Delete bench/results to clear the cache.

python -m bench.ablation                  every change on every group
python -m bench.ablation --groups ihdp --changes no-ramps

Errors are ratios of `LITE()` with the change to `LITE()` without it: geometric means over a group's
problems, with standard errors. Coverages are those with the change.
"""

import argparse
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

import lite_ext
from bench.cache import load_or_compute
from bench.confounded import CONFOUNDER_TYPES, EFFECT, list_covariates, simulate_confounded
from bench.league import select_problems
from bench.league.problem import Problem, compute_errors
from bench.suites import SUITES
from lite_ext.estimators import networks
from lite_ext.estimators.candidates import NetworkConfig
from lite_ext.evaluation import Study
from lite_ext.inference import learners, terms
from lite_ext.inference.effect_stage import priors

type Group = dict[str, Callable[[], Any]]
type Patch = AbstractContextManager[Any]


def patch_configs(change: Callable[[NetworkConfig], NetworkConfig | None]) -> Patch:
    """Apply `change` to each default candidate, and drop those for which it returns None."""
    original = networks.list_candidate_configs
    return mock.patch.object(
        networks,
        "list_candidate_configs",
        lambda *data: list(filter(None, map(change, original(*data)))),
    )


def patch_view(suffix: str, view: Any) -> Patch:
    return patch_configs(lambda c: replace(c, view=view) if c.view.endswith(suffix) else c)


def patch_priors(**fields: Any) -> Patch:
    return mock.patch.object(priors, "DEFAULT_PRIORS", replace(priors.DEFAULT_PRIORS, **fields))


CHANGES: dict[str, Callable[[], Patch]] = {
    "default": nullcontext,
    "no-exponential": lambda: patch_configs(lambda c: replace(c, growth=False)),
    "no-single-index": lambda: patch_configs(lambda c: None if c.trunk == (1,) else c),
    "no-ramps": lambda: patch_view("steps", "plain"),
    "no-topics": lambda: patch_view("topics", "plain"),
    "with-penalty": lambda: patch_configs(lambda c: replace(c, alpha=1)),
    "no-variance-inflation": lambda: patch_priors(variance_inflation=1),
    "no-nuisance-products": lambda: mock.patch.object(terms, "_MAX_PAIRS", 0),
    "no-nuisance-splines": lambda: mock.patch.object(terms, "_MAX_SPLINES", 0),
    # No split can gain this much, so each tree is a constant.
    "no-nuisance-trees": lambda: mock.patch.dict(
        learners._LIGHTGBM_PARAMETERS, min_gain_to_split=1e30
    ),
}


def build_suite_group(suite: str, draw_count: int) -> Group:
    def make_problem(draw: int) -> Problem:
        train, test = SUITES[suite](draw)
        return Problem(train.X, train.y, train.treatment, test.X, test.effect, train.effect.mean())

    return {f"{suite}/{draw}": partial(make_problem, draw) for draw in range(1, draw_count + 1)}


def build_confounded_group(*confounder_types: str, draw_count: int) -> Group:
    def make_problem(shape: str, seed: int) -> Problem:
        table = simulate_confounded(shape, 2000, seed)
        x: Any = table[list_covariates(table)]
        effect = np.full(len(x), EFFECT)
        return Problem(x, table.y.to_numpy(), table.t.to_numpy(), x, effect, EFFECT)

    return {
        f"confounded/{shape}-{seed}": partial(make_problem, shape, seed)
        for confounder_type in confounder_types
        for shape in CONFOUNDER_TYPES[confounder_type]
        for seed in range(draw_count)
    }


GROUPS: dict[str, Callable[[], Group]] = {
    "real": partial(select_problems, ["real/"]),
    "published": partial(select_problems, ["weak/", "strong/"]),
    "acic": partial(select_problems, ["acic"]),
    "ihdp": partial(build_suite_group, "ihdp", 30),
    "news-style": partial(build_suite_group, "news-style", 5),
    "stepped": partial(build_confounded_group, "stepped", "periodic", draw_count=6),
    "interacting": partial(build_confounded_group, "interacting", draw_count=15),
}


def measure_problem(make: Callable[[], Problem], change: str) -> dict[str, float]:
    problem = make()
    with CHANGES[change]():
        model = lite_ext.LITE().fit(problem.x, problem.y, problem.treatment)
        effect, bounds = model.predict(problem.x_test), model.effect_interval(problem.x_test)
        study = Study.fit(problem.x, problem.y, problem.treatment)
    intervals = {"average": model.average_effect(), "study": study.average.compute_interval()}
    return compute_errors(problem.effect_test, effect, *bounds) | {
        f"{name}_covered": float(low <= problem.sample_effect <= high)
        for name, (_, low, high) in intervals.items()
    }


def measure_group(group: Group, change: str) -> pd.DataFrame:
    return pd.DataFrame(
        load_or_compute(f"ablation/{change}/{name}", partial(measure_problem, make, change))
        for name, make in group.items()
    )


def compare_with_default(group: Group, change: str) -> dict[str, str]:
    changed = measure_group(group, change)
    log_ratios = np.log(changed["error"] / measure_group(group, "default")["error"])
    ratio = np.exp(log_ratios.mean())
    return {
        "error": f"{ratio:.2f} ± {ratio * log_ratios.sem():.2f}",
        "rows covered": f"{changed['covered'].mean():.0%}",
        "averages covered": f"{changed['average_covered'].sum():.0f} of {len(changed)}",
        "by Study.fit": f"{changed['study_covered'].sum():.0f}",  # which has no networks
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--changes", nargs="+", choices=CHANGES, default=list(CHANGES))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.groups:
        group = GROUPS[name]()
        rows = {change: compare_with_default(group, change) for change in options.changes}
        print(f"{name}\n{pd.DataFrame(rows).T.to_string()}\n", flush=True)


if __name__ == "__main__":
    main()
