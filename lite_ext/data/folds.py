"""Stratified, cluster-aware fold assignment and cross-fitting."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lite_ext.utils.arrays import Codes, Floats, iter_chunks, subsample_rows
from lite_ext.utils.threads import map_in_threads

Rows = NDArray[np.int64]

_CELLS_PER_ROW = 256  # assumed working memory of a model; sets the chunk size


class Split(NamedTuple):
    """The training and held-out row indices of one model, each in shuffled order."""

    training: Rows
    held_out: Rows


def assign_folds(
    strata: Codes, n_folds: int, rng: np.random.Generator, cluster: Codes | None = None
) -> Codes:
    """Return each row's fold, keeping clusters intact and balancing `strata` across folds.

    With fewer independent units than `n_folds`, each unit is its own fold.
    """
    if cluster is None:
        keys = [strata]
    else:
        # Stratify clusters by the rarest stratum among their rows, then by size.
        rarity = np.bincount(strata).argsort(kind="stable").argsort()
        rarest = np.full(cluster.max() + 1, len(rarity))
        np.minimum.at(rarest, cluster, rarity[strata])
        keys = [np.bincount(cluster), rarest]
    order = rng.permutation(len(keys[0]))
    order = order[np.lexsort([key[order] for key in keys])]
    fold = np.empty(len(order), np.int16)
    fold[order] = np.arange(len(order)) % n_folds
    return fold if cluster is None else fold[cluster]


def make_splits(fold: Codes, rng: np.random.Generator, span: int = 1) -> list[Split]:
    """Return one split per fold, which holds out that fold and the next `span` - 1."""
    order, n_folds = rng.permutation(len(fold)), int(fold.max()) + 1
    shuffled = fold[order]
    held_out = ((shuffled - first) % n_folds < min(span, n_folds - 1) for first in range(n_folds))
    return [Split(order[~mask], order[mask]) for mask in held_out]


def predict_out_of_fold[Model](
    models: Sequence[Model],
    predict: Callable[[Model, Codes], NDArray[Any]],
    splits: Sequence[Split],
    rows: Codes | None = None,
) -> NDArray[Any]:
    """Predict all rows, or only `rows`, each with the model of the one split that held it out."""
    fold = np.full(sum(map(len, splits[0])), -1, np.int16)
    for k, split in enumerate(splits):
        fold[split.held_out] = k
    if fold.min() < 0 or len(models) != len(splits):
        raise ValueError("every row must be held out by a split that has a model")
    fold = fold if rows is None else fold[rows]
    example = predict(models[0], splits[0].held_out[:1])
    result = np.empty((len(fold), *example.shape[1:]), example.dtype)

    def predict_chunk(task: tuple[Model, Codes]) -> None:
        model, indices = task
        result[indices] = predict(model, indices if rows is None else rows[indices])

    tasks = []
    for k, model in enumerate(models):
        indices = np.flatnonzero(fold == k)
        tasks += [(model, indices[chunk]) for chunk in iter_chunks(len(indices), _CELLS_PER_ROW)]
    map_in_threads(predict_chunk, tasks)
    return result


class OutOfFold[Model]:
    """Cross-fitted models, with their `predictions` for a sample of `rows` on which to stack them.

    Predictions for all rows would be several times the size of the stacked result.
    """

    def __init__(
        self,
        models: Sequence[Model],
        predict: Callable[[Model, Codes], NDArray[Any]],
        splits: Sequence[Split],
        max_rows: int,
    ) -> None:
        self._models, self._predict, self._splits = models, predict, splits
        row_count = sum(map(len, splits[0]))
        self.rows = np.arange(row_count)[subsample_rows(row_count, max_rows)]
        self.predictions = predict_out_of_fold(models, predict, splits, self.rows)
        self._is_complete = len(self.rows) == row_count

    def map_predictions(self, function: Callable[[NDArray[Any], Codes], Floats]) -> Floats:
        """Return `function(predictions, rows)` for all rows, computed in chunks."""

        def compute_chunk(model: Model, rows: Codes) -> Floats:
            values = self.predictions[rows] if self._is_complete else self._predict(model, rows)
            return function(values, rows)

        return predict_out_of_fold(self._models, compute_chunk, self._splits)
