"""The surrogate pipeline on simulated data. Results are cached, so a run can be resumed.

python -m bench.surrogates curves     effect error by trial size, and its figure
python -m bench.surrogates coverage   interval coverage, and the checks' false positive rates
python -m bench.surrogates broken     each check's power when its assumption is violated
"""

import argparse
import functools
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bench.cache import RESULTS_DIRECTORY, load_or_compute
from lite_ext import SurrogateCATE, SurrogateEncoder, load
from lite_ext.datasets import Dataset, SurrogateSample, SurrogateWorld
from lite_ext.estimators.surrogate.final_stage import RidgeStage

TRIAL_SIZES = (50, 100, 250, 500, 1000, 2000)
WORLDS = [(nonlinear, seed) for nonlinear in (False, True) for seed in range(5)]
FIGURE_PATH = Path(__file__).parents[1] / "docs" / "surrogate_error.png"


@functools.cache
def get_encoder(nonlinear: bool, seed: int) -> Any:
    path = RESULTS_DIRECTORY / "surrogates" / f"encoder-{nonlinear}-{seed}.safetensors"
    if not path.exists():
        history = SurrogateWorld(nonlinear=nonlinear, random_state=seed).history()
        path.parent.mkdir(parents=True, exist_ok=True)
        SurrogateEncoder().fit(history.data.X, history.data.y, history.secondary).save(path)
    return load(path)


def fit_pipeline(
    world: SurrogateWorld, trial: SurrogateSample, y: Any = None, **settings: Any
) -> Any:
    model = SurrogateCATE(get_encoder(world.nonlinear, world.random_state), **settings)
    data = trial.data
    return model.fit(data.X, trial.secondary, data.treatment, y, data.propensity)


def predict_ridge_effects(transform: Any, trial: Dataset, index: Any, test: Dataset) -> Any:
    """Fit the pipeline's ridge stage to `index`, on the representation `transform(X)`."""
    outcomes = RidgeStage.fit(
        transform(trial.X), index, trial.treatment, 2, np.ones(len(index))
    ).predict_outcomes(transform(test.X))
    return outcomes[:, 1] - outcomes[:, 0]


def measure_curves(nonlinear: bool, seed: int) -> dict[str, float]:
    world = SurrogateWorld(nonlinear=nonlinear, random_state=seed)
    history, test = world.history(), world.trial(2000, 1).data
    encoder = get_encoder(nonlinear, seed)
    scaler, pls = StandardScaler(), PLSRegression(5).fit(history.data.X, history.secondary)
    scaler.fit(pls.transform(history.data.X))
    representations = {
        "encoder": encoder.transform,
        "raw X": np.asarray,
        "PCA": make_pipeline(PCA(5, random_state=0), StandardScaler())
        .fit(history.data.X)
        .transform,
        "PLS": lambda X: scaler.transform(pls.transform(X)),
    }
    errors = {}
    for size in TRIAL_SIZES:
        trial = world.trial(size)
        data, index = trial.data, encoder.surrogate_index(trial.data.X, trial.secondary)
        effects = {
            name: predict_ridge_effects(f, data, index, test) for name, f in representations.items()
        }
        effects["constant"] = index[data.treatment == 1].mean() - index[data.treatment == 0].mean()
        effects["SurrogateCATE"] = fit_pipeline(world, trial).predict(test.X)
        for name, effect in effects.items():
            errors[f"{name}|{size}"] = test.root_pehe(effect) / test.effect.std()
    return errors


def report_curves() -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.6), layout="constrained")
    for nonlinear, axes in zip((False, True), figure.subplots(1, 2, sharey=True), strict=True):
        draws = [measure_cached("curves", measure_curves, nonlinear, seed) for seed in range(10)]
        means = pd.DataFrame(draws).mean()
        means.index = pd.MultiIndex.from_tuples(
            (k.split("|")[0], int(k.split("|")[1])) for k in means.index
        )
        table, title = means.unstack(), f"{'Nonlinear' if nonlinear else 'Linear'} factors"
        print(title, table.round(2).to_string(na_rep=""), sep="\n")
        for name in ("SurrogateCATE", "encoder", "PLS", "PCA", "raw X"):
            axes.plot(table.loc[name].dropna(), "o-", label=name, markersize=3)
        axes.set(title=title, xscale="log", xlabel="trial rows", ylim=(0, 1.9))
        axes.set_xticks(TRIAL_SIZES, map(str, TRIAL_SIZES))
        axes.minorticks_off()
    figure.axes[0].set_ylabel("root PEHE / s.d. of the effect")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(FIGURE_PATH, dpi=110)


def measure_coverage(nonlinear: bool, seed: int) -> dict[str, float]:
    world, rows = SurrogateWorld(nonlinear=nonlinear, random_state=seed), []
    test = world.trial(50_000, 1).data
    for draw in range(10):
        trial = world.trial((100, 250, 500, 1000, 2000)[draw % 5], 10 + draw)
        row = {}
        for name, y in (("without Y", None), ("with Y", trial.data.y)):
            model = fit_pipeline(world, trial, y)
            _, low, high = model.average_effect()
            row[f"average covered, {name}"] = low <= test.effect.mean() <= high
            low, high = model.effect_interval(test.X[:1000])
            row[f"rows covered, {name}"] = np.mean(
                (low <= test.effect[:1000]) & (test.effect[:1000] <= high)
            )
            row |= {f"{c.name} fired, {name}": c.passed is False for c in model.checks_}
        rows.append(row)
    return dict(pd.DataFrame(rows).mean())


def report_coverage() -> None:
    results = [measure_cached("coverage", measure_coverage, *world) for world in WORLDS]
    print(pd.DataFrame(results).mean().round(3))


def measure_violations(nonlinear: bool, seed: int) -> dict[str, float]:
    result = {}
    for name in ("overlap", "range", "surrogacy", "comparability", "sufficiency"):
        world = SurrogateWorld(nonlinear=nonlinear, broken=name, random_state=seed)
        trial = world.trial(2000)
        model = fit_pipeline(
            world, trial, trial.data.y if name in ("surrogacy", "comparability") else None
        )
        result[f"{name} fired"] = float(
            any(c.name == name and c.passed is False for c in model.checks_)
        )
    test = world.trial(2000, 1).data
    index = model.encoder.surrogate_index(trial.data.X, trial.secondary)
    raw = test.root_pehe(predict_ridge_effects(np.asarray, trial.data, index, test))
    return result | {
        "error over raw X's, sufficiency broken": test.root_pehe(model.predict(test.X)) / raw
    }


def report_violations() -> None:
    results = [measure_cached("broken", measure_violations, *world) for world in WORLDS]
    print(pd.DataFrame(results).mean().round(3))


def measure_cached(name: str, measure: Any, nonlinear: bool, seed: int) -> dict[str, float]:
    return load_or_compute(
        f"surrogates/{name}-{nonlinear}-{seed}", lambda: measure(nonlinear, seed)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    reports = {"curves": report_curves, "coverage": report_coverage, "broken": report_violations}
    parser.add_argument("part", choices=reports)
    warnings.simplefilter("ignore")
    reports[parser.parse_args().part]()
