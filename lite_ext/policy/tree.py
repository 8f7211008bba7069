"""A shallow policy tree on the input columns, which approximates a targeted policy.

The tree maximises predicted gains and reads no outcome. Each split is the root of the best tree of
depth two, found by exhaustive search over pairs of conditions, and is pruned unless it gains
`_SPLIT_PENALTY`. Unlike a greedy search, this finds interactions without main effects, provided
that their columns pass the screening. `python -m bench.policy_tree` compares the two.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lite_ext.data.encoding import Encoding
from lite_ext.data.sample import Covariates
from lite_ext.utils.arrays import Codes, Floats, Mask, iter_chunks, subsample_rows

_MAX_DEPTH = 3
# The search time is linear in the rows and arms, and quadratic in the columns.
_MAX_ROWS, _MAX_COLUMNS, _MAX_ARMS = 5000, 16, 5
_CONDITIONS_PER_COLUMN = 19  # thresholds at every fifth percentile, or the most frequent levels
_SPLIT_PENALTY = 0.03  # as a fraction of the predicted gain of targeting over the best single arm


class Condition(NamedTuple):
    column: int
    relation: Literal["above", "is", "missing"]
    value: float = np.nan  # a number, days since 1970, or a level's code
    other: float | None = None  # the other value of a binary column

    def __call__(self, columns: dict[int, NDArray[Any]]) -> Mask:
        values = columns[self.column]
        if self.relation == "missing":
            return np.asarray(np.isnan(values))
        return np.asarray(values > self.value if self.relation == "above" else values == self.value)


DecisionPath = tuple[tuple[Condition, bool], ...]  # from the root to a leaf


@dataclass(frozen=True, eq=False)
class Tree:
    leaves: list[DecisionPath]

    @classmethod
    def fit(cls, covariates: Covariates, gains: Floats) -> Self:
        """Fit to `gains` (n, K), the predicted net gain of each arm for each row."""
        rows = np.arange(len(gains))[subsample_rows(len(gains), _MAX_ROWS)]
        columns, gains = _decode_columns(covariates, rows), gains[rows]
        arm_counts = np.bincount(gains.argmax(axis=1))
        gains = gains[:, np.argsort(-arm_counts)[: min(np.count_nonzero(arm_counts), _MAX_ARMS)]]
        regrets = gains - gains.max(axis=1, keepdims=True)
        max_gain = -regrets.sum(axis=0).max()
        encoding = covariates.features.encoding
        if not max_gain or not (conditions := _list_conditions(columns, encoding, regrets)):
            return cls([()])
        masks = np.column_stack([condition(columns) for condition in conditions])
        return cls(_grow_tree(conditions, masks, (regrets / max_gain).astype(np.float32), ())[1])

    def find_leaves(self, covariates: Covariates, n_rows: int) -> Codes:
        """Return each row's index in `leaves`."""
        result = np.zeros(n_rows, np.intp)
        for rows in iter_chunks(n_rows, covariates.features.encoding.n_columns):
            columns = _decode_columns(covariates, rows)
            for code, path in enumerate(self.leaves[1:], 1):
                masks = [condition(columns) == holds for condition, holds in path]
                result[rows][np.all(masks, axis=0)] = code
        return result


def describe_conditions(path: DecisionPath, encoding: Encoding) -> list[dict[str, Any]]:
    """Describe `path` by input names and values, omitting conditions that a later one implies."""
    levels = {category.column: category.levels for category in encoding.categories}
    with_missing, described = set(encoding.numeric[encoding.flagged].tolist()), {}
    for condition, holds in path:
        column, relation, value, other = condition
        if other is not None and column not in with_missing and not holds:
            value, holds = other, True
        label: Any = None if relation == "missing" else value
        if column in levels:
            label = levels[column][int(value)] or None
            relation = "is" if label else "missing"
        elif column in encoding.dates and label is not None:
            label = str(np.datetime64(round(value * 86400), "s")).removesuffix("T00:00:00")
        described[(column, holds) if relation == "above" else condition] = {
            "covariate": encoding.names[column] if encoding.names else column,
            "relation": relation,
            "value": label,
            "holds": holds,
            "includes_missing": relation == "above" and not holds and column in with_missing,
        }
    return list(described.values())


def _decode_columns(covariates: Covariates, rows: slice | Codes) -> dict[int, NDArray[Any]]:
    """Map each column's index to its numbers (NaN where missing) or its level codes."""
    encoding = covariates.features.encoding
    numbers, codes = encoding.split(covariates.get_table_rows(rows))
    numeric = dict(zip(encoding.numeric.tolist(), numbers.T.astype(np.float64), strict=True))
    return numeric | {c.column: code for c, code in zip(encoding.categories, codes, strict=True)}


def _list_conditions(
    columns: dict[int, NDArray[Any]], encoding: Encoding, regrets: Floats
) -> list[Condition]:
    """List candidate splits on the `_MAX_COLUMNS` columns most correlated with `regrets`."""
    centred = regrets - regrets.mean(axis=0)
    n_levels = {category.column: len(category.levels) for category in encoding.categories}

    def list_for_column(column: int, values: NDArray[Any]) -> list[Condition]:
        if column not in n_levels:
            return list(_iter_numeric_conditions(column, values))
        counts = np.bincount(values[(values >= 0) & (values < n_levels[column])])
        frequent = np.argsort(-counts, kind="stable")[:_CONDITIONS_PER_COLUMN]
        return [Condition(column, "is", code) for code in frequent.tolist()]

    def compute_correlation(conditions: list[Condition]) -> float:
        masks = np.array([condition(columns) for condition in conditions], float)
        std = np.sqrt(masks.var(axis=1, keepdims=True)) + 1e-9
        return float(np.abs(masks @ centred / std).max())

    groups = filter(None, (list_for_column(column, values) for column, values in columns.items()))
    return list(chain.from_iterable(heapq.nlargest(_MAX_COLUMNS, groups, compute_correlation)))


def _iter_numeric_conditions(column: int, values: Floats) -> Iterator[Condition]:
    observed = values[~np.isnan(values)]
    if 0 < len(observed) < len(values):
        yield Condition(column, "missing")
    if len(distinct := np.unique(observed)) == 2:
        yield Condition(column, "is", float(distinct[1]), float(distinct[0]))
    elif len(distinct) > 2:
        quantiles = np.linspace(0, 1, _CONDITIONS_PER_COLUMN + 2)[1:-1]
        thresholds = np.unique(np.quantile(observed, quantiles, method="lower"))
        # Round each threshold to the digits that distinguish it from the next.
        decimals = -np.floor(np.log10(np.diff(thresholds, append=distinct[-1]).clip(1e-300)))
        for threshold, digits in zip(thresholds.tolist(), decimals.tolist(), strict=True):
            yield Condition(column, "above", round(threshold, int(digits)))


def _grow_tree(
    conditions: list[Condition], masks: Mask, gains: NDArray[np.float32], path: DecisionPath
) -> tuple[float, list[DecisionPath]]:
    """Return the best subtree below `path`: its gain net of split penalties, and its leaves."""
    leaf_gain = float(gains.sum(axis=0).max())
    if len(path) == _MAX_DEPTH or -leaf_gain < _SPLIT_PENALTY:
        return leaf_gain, [path]
    indicators = masks.astype(np.float32)
    sums, totals = gains.T @ indicators, gains.sum(axis=0)[:, None]  # (K, conditions), (K, 1)
    if len(path) == _MAX_DEPTH - 1:
        scores = _score_split(sums, totals)
    else:
        pairs = np.stack([(indicators * gain[:, None]).T @ indicators for gain in gains.T])
        scores = _score_subtree(pairs, sums) + _score_subtree(sums[:, None] - pairs, totals - sums)
    best = int(scores.argmax())
    split_gain, leaves = -_SPLIT_PENALTY, list[DecisionPath]()
    for holds in True, False:
        rows = masks[:, best] == holds
        child_path = (*path, (conditions[best], holds))
        child_gain, child_leaves = _grow_tree(conditions, masks[rows], gains[rows], child_path)
        split_gain, leaves = split_gain + child_gain, leaves + child_leaves
    return (split_gain, leaves) if split_gain > leaf_gain else (leaf_gain, [path])


def _score_split(sums: NDArray[Any], totals: NDArray[Any]) -> NDArray[Any]:
    """Give each side its best arm. Axis 0 indexes arms, and `sums` covers the true side."""
    return np.asarray(sums.max(axis=0) + (totals - sums).max(axis=0))


def _score_subtree(pairs: NDArray[Any], sums: NDArray[Any]) -> NDArray[Any]:
    """Return the gain of one side of each root split, with its best second split or with none."""
    split_gain = _score_split(pairs, sums[:, :, None]).max(axis=1) - _SPLIT_PENALTY
    return np.asarray(np.maximum(split_gain, sums.max(axis=0)))
