"""The estimators that the accuracy benchmarks compare. Peers come from their own packages."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

import lite_ext
from bench.league.peers import PEERS
from lite_ext.datasets import Dataset


@dataclass(frozen=True)
class FittedModel:
    predict: Callable[[Any], Any]
    interval: Callable[[Any], tuple[Any, Any]] | None = None  # at 95%


Method = Callable[[Dataset], FittedModel]


def make_lite_method(**settings: Any) -> Method:
    def fit(data: Dataset) -> FittedModel:
        model = lite_ext.LITE(**settings).fit(data.X, data.y, data.treatment)
        return FittedModel(model.predict, model.effect_interval)

    return fit


def _to_dense(X: Any) -> Any:
    return X.toarray() if sparse.issparse(X) else X


def _make_lightgbm(classifier: bool = False) -> Any:
    """Create LightGBM with shallow trees and a low learning rate, which suit small, noisy data."""
    from lightgbm import LGBMClassifier, LGBMRegressor

    common = {"learning_rate": 0.05, "random_state": 0, "verbose": -1}
    if classifier:
        return LGBMClassifier(n_estimators=60, num_leaves=4, **common)
    return LGBMRegressor(n_estimators=200, num_leaves=8, min_child_samples=10, **common)


def _make_dml(dml_class: Any) -> Any:
    model_y, model_t = _make_lightgbm(), _make_lightgbm(True)
    return dml_class(model_y=model_y, model_t=model_t, discrete_treatment=True, random_state=0)


def _fit_econml(model: Any, data: Dataset, intervals: bool = False) -> FittedModel:
    model.fit(data.y, data.treatment, X=_to_dense(data.X))
    treated = range(1, data.outcomes.shape[1])

    def predict(X: Any) -> Any:
        return np.column_stack([model.effect(_to_dense(X), T0=0, T1=k) for k in treated]).squeeze()

    if intervals and len(treated) == 1:
        return FittedModel(predict, lambda X: model.effect_interval(_to_dense(X), alpha=0.05))
    return FittedModel(predict)


def fit_x_learner(data: Dataset) -> FittedModel:
    from econml.metalearners import XLearner

    model = XLearner(models=_make_lightgbm(), propensity_model=_make_lightgbm(True))
    return _fit_econml(model, data)


def fit_dr_learner(data: Dataset) -> FittedModel:
    from econml.dr import DRLearner

    final = _make_lightgbm().set_params(n_estimators=50, num_leaves=4, min_child_samples=20)
    model = DRLearner(
        model_propensity=_make_lightgbm(True),
        model_regression=_make_lightgbm(),
        model_final=final,
        min_propensity=0.02,
        random_state=0,
    )
    return _fit_econml(model, data)


def fit_causal_forest(data: Dataset) -> FittedModel:
    from econml.dml import CausalForestDML

    return _fit_econml(_make_dml(CausalForestDML), data, intervals=True)


def fit_linear_dml(data: Dataset) -> FittedModel:
    from econml.dml import LinearDML

    return _fit_econml(_make_dml(LinearDML), data)


def fit_tarnet(data: Dataset) -> FittedModel:
    from catenets.models.jax import TARNet

    model = TARNet(binary_y=bool(np.isin(data.y, (0, 1)).all()))
    # It diverges on large values, so columns are centred and scaled to at most unit variance.
    centre, scale = _to_dense(data.X).mean(axis=0), _to_dense(data.X).std(axis=0).clip(1)
    model.fit((_to_dense(data.X) - centre) / scale, data.y, data.treatment)
    return FittedModel(lambda X: np.asarray(model.predict((_to_dense(X) - centre) / scale)).ravel())


def make_tree_method(name: str) -> Method:
    """Wrap grf, BART or BCF. They need the test rows when fitting, so `predict` also fits."""

    def fit(data: Dataset) -> FittedModel:
        inputs = _to_dense(data.X), data.y, data.treatment
        return FittedModel(lambda X: PEERS[name](*inputs, _to_dense(X), [0, 1])[0])

    return fit


METHODS: dict[str, Method] = {
    "lite": make_lite_method(),
    "lite-ihdp-preset": make_lite_method(preset="ihdp"),
    "lite-ihdp-preset-no-penalty": make_lite_method(preset="ihdp", alpha=0),
    "lite-news-preset": make_lite_method(preset="news"),
    "lite-news-preset-no-penalty": make_lite_method(preset="news", alpha=0),
    **{name: make_tree_method(name) for name in PEERS},
    "x-learner": fit_x_learner,
    "dr-learner": fit_dr_learner,
    "causal-forest": fit_causal_forest,
    "linear-dml": fit_linear_dml,
    "tarnet": fit_tarnet,
}
