"""The estimators' base classes: reading tables, saving, and explaining predicted effects."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import RegressorTags

from lite_ext import storage
from lite_ext.data.columns import Label, Table, as_table, take_rows
from lite_ext.data.sample import Covariates
from lite_ext.data.scaling import Features
from lite_ext.estimators.explanation import (
    BASELINE_COLUMN,
    compute_shapley_values,
    make_typical_row,
    simplify_table,
)
from lite_ext.inference.estimates import check_level
from lite_ext.inference.population import Population
from lite_ext.inference.study import Study
from lite_ext.utils.arrays import Codes, Floats, Mask, iter_chunks
from lite_ext.utils.threads import map_in_threads, use_pool

_CELLS_PER_ROW = 512  # the working memory that a prediction is assumed to need, for chunking


class ActionEffects(NamedTuple):
    """What a policy reads of a prediction."""

    effects: Floats  # (n, K-1), against the first action
    supported: Mask | bool = True  # broadcasts to (n, K): the actions that each row may get
    lacks_overlap: Mask | None = None  # (n,): the rows whose effects are extrapolated
    margins: Floats | None = None  # like `effects`: the half-widths of their confidence intervals
    outside: Mapping[int, Mask] | None = None  # by column, the rows with a value unlike the study's
    cost: Floats | None = None  # (n, K), if it differs between rows
    keys: NDArray[np.uint32] | None = None  # (n,): each row's tie-break key


class TableModel(BaseEstimator):
    """A model that reads tables through `features_`, and can be saved."""

    features_: Features
    population_: Population | None  # None for a model of format 1

    @property
    def n_features_in_(self) -> int:
        return self._get_features().encoding.n_columns

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        if (names := self._get_features().encoding.names) is None:
            raise AttributeError("the model was fitted on columns without names")
        return np.array(names, dtype=object)

    @feature_names_in_.setter
    def feature_names_in_(self, names: None) -> None:
        """SHAP sets this to None on its copy of a model, which then reads columns by position."""
        if names is not None:
            raise AttributeError("feature_names_in_ can be set to None only")
        encoding = replace(self._get_features().encoding, names=None)
        self.features_ = replace(self.features_, encoding=encoding)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the fitted model to one safetensors file, which `lite_ext.load` opens.

        Args:
            path: The output file.
            overwrite: Whether to replace an existing file.

        Raises:
            FileExistsError: `path` exists and `overwrite` is False.
            TypeError: The model holds an object that needs pickle, such as a foreign regressor.
        """
        self._get_features()
        storage.save(self, path, overwrite=overwrite)

    def find_changed_columns(self, batches: Iterable[Any]) -> set[int]:
        """The indices of the columns that are blank or relabelled over all `batches` of rows.

        With them as `changed`, the result of `predict_all` doesn't depend on the batches.
        """
        align, population = self._get_features().encoding.align, self.population_
        if population is None:
            return set()
        tables = (align(as_table(X)) for X in batches)
        return population.support.find_changed_columns(tables, population.features)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.input_tags.categorical = tags.target_tags.required = True
        return tags

    def _get_features(self) -> Features:
        if "features_" not in vars(self):
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet; call fit first")
        return self.features_

    def _map_chunks(self, X: Any, width: int, function: Callable[[Table, slice], Any]) -> Floats:
        """(n, width), from `function(chunk, rows)` on each chunk of `X`, in parallel."""
        table = self._get_features().encoding.parse(as_table(X))
        result = np.empty((table.shape[0], width))
        chunks = list(iter_chunks(len(result), _CELLS_PER_ROW))

        def fill_chunk(rows: slice) -> None:
            result[rows] = function(take_rows(table, rows), rows)

        # Predictions hardly use BLAS, so they leave its process-wide setting alone.
        with use_pool(None if chunks[1:] else 1, limit_blas=False):
            map_in_threads(fill_chunk, chunks)
        return result


class EffectModel(TableModel):
    """A model of each row's effect of K actions: arms, or the knots of a dose."""

    def __sklearn_tags__(self) -> Any:
        """As a regressor of the effects, it can be given to `partial_dependence`."""
        tags = super().__sklearn_tags__()
        tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags

    def predict(self, X: Any) -> Floats:
        raise NotImplementedError

    def predict_all(self, X: Any, level: float = 0.95, *, changed: set[int] | None = None) -> Any:
        """A tuple that starts with `predict` and its bounds, and has `outside` and `actions`."""
        raise NotImplementedError

    @property
    def actions_(self) -> tuple[Label, ...]:
        """The arms or doses among which a policy chooses."""
        raise NotImplementedError

    def restrict_to_modifiers(self, study: Study, covariates: Covariates) -> Study:
        """Fit again, so that the effects depend only on `covariates`, some of `study`'s columns.

        The networks learn from a simulated trial, and the effect stage from the study's residuals,
        which adjust for all its columns. Returns the study with those covariates.
        """
        raise ValueError(f"effect_modifiers can't be used with a {type(self).__name__}")

    def refit_effects(
        self, rows: Any, study: Study, train: Codes, test: Codes, budget: float
    ) -> Floats:
        """The effects (test, K-1) of this model, had it been fitted on the `train` rows.

        `rows` and `study` are the argument and the result of `fit_sample`. A `budget` below 1
        allows a proportionally shorter fit.
        """
        model = clone(self)
        model.fit_sample(rows.take(train), study.propensity_fit.take(train))
        return np.asarray(model.predict_action_effects(study.covariates.get_table_rows(test)))

    def explain(self, X: Any, background: Any = None) -> pd.DataFrame:
        """Shapley values of `predict`. They describe the model, not the cause of the differences.

        Args:
            X: The rows to explain.
            background: Rows whose mean prediction is the baseline. By default it is the prediction
                for a typical training row.

        Returns:
            A column for each covariate and one for "(baseline)", which add up to `predict(X)`. With
            several treated arms, the columns have the arm as their first level.
        """
        features = self._get_features()
        table = features.encoding.align(as_table(X))
        baseline = make_typical_row(features) if background is None else as_table(background)
        values = compute_shapley_values(
            lambda rows: self.predict(rows).reshape(rows.shape[0], -1),
            *(
                simplify_table(x, features.encoding)
                for x in (table, features.encoding.align(baseline))
            ),
        )
        arms = self.actions_[1 : 1 + values.shape[2]]
        columns = pd.MultiIndex.from_product([arms, [*features.names, BASELINE_COLUMN]])
        return pd.DataFrame(
            np.hstack(list(np.moveaxis(values, 2, 0))),
            table.index if isinstance(table, pd.DataFrame) else None,
            columns if len(arms) > 1 else columns.droplevel(0),
        )


def compute_bounds(
    effect: Floats, variance: Floats, level: float, limit: float = np.inf
) -> tuple[Floats, Floats]:
    """The normal confidence interval, clipped to [-limit, limit]."""
    check_level(level)
    margin = special.ndtri((1 + level) / 2) * np.sqrt(variance)
    return np.maximum(effect - margin, -limit), np.minimum(effect + margin, limit)


def merge_chunk_masks(chunks: list[tuple[slice, dict[int, Mask]]], n_rows: int) -> dict[int, Mask]:
    """From each chunk's rows and its extrapolated rows by cause, those of all rows."""
    causes = sorted({cause for _, masks in chunks for cause in masks})
    merged = {cause: np.zeros(n_rows, bool) for cause in causes}
    for rows, masks in chunks:
        for cause, mask in masks.items():
            merged[cause][rows] = mask
    return merged
