"""Shapley values of any function of a table's rows, estimated by sampling column permutations.

For each permutation, a background row's cells are replaced one at a time by those of the explained
row, and each column is credited with the change in the prediction. The values therefore sum exactly
to the prediction. Each permutation is also applied in reverse (antithetic sampling), which is exact
for interactions of up to two columns. All rows use the same permutations, so a row's values do not
depend on the other rows in the table.

SHAP's permutation explainer uses the same method, but accepts only numeric tables and needs Numba.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd

from lite_ext.data.columns import Table, take_rows
from lite_ext.data.encoding import Encoding
from lite_ext.data.scaling import Features
from lite_ext.utils.arrays import Codes, Floats, Mask, iter_chunks, subsample_rows, to_dense
from lite_ext.utils.threads import map_in_threads, use_pool

BASELINE_COLUMN = "(baseline)"

# These trade the sampling error of the values against the number of predictions. A wide table gets
# fewer permutations, of at most `_MAX_STEPS` columns in all, or else one.
_MAX_PERMUTATIONS, _MAX_STEPS = 4, 128
_MAX_BACKGROUND_ROWS = 50


def make_typical_row(features: Features) -> Table:
    """Return one row with the median of each number and date, and the mode of each category."""
    encoding = features.encoding
    if not (encoding.categories or encoding.dates):
        return encoding.fill[None]
    row = dict(zip(encoding.numeric.tolist(), encoding.fill.tolist(), strict=True))
    row |= {j: pd.Timestamp(round(row[j]), unit="D") for j in encoding.dates}
    means = np.zeros(encoding.width)
    means[features.common] = features.centre[: len(features.common)]
    for category in encoding.categories:
        frequencies = means[encoding.sources == category.column][: len(category.levels)]
        row[category.column] = category.levels[frequencies.argmax()] if len(frequencies) else None
    return pd.DataFrame([row]).sort_index(axis=1)


def simplify_table(table: Table, encoding: Encoding) -> Table:
    """Return `table` with floats in its numeric columns, as an array if it has no others."""
    numbers = encoding.split(table)[0]
    if not (encoding.categories or encoding.dates):
        return numbers
    frame = pd.DataFrame(to_dense(table)).copy(deep=False)
    for column, values in zip(encoding.numeric.tolist(), to_dense(numbers).T, strict=True):
        if column not in encoding.dates:
            frame.isetitem(column, values)
    return frame


def compute_shapley_values(
    predict: Callable[[Table], Floats], table: Table, background: Table
) -> Floats:
    """Return the Shapley values (n, p + 1, m) of `predict`, which returns an (n, m) array.

    Index p of the second axis is the mean prediction for `background`.
    """
    if not background.shape[0]:
        raise ValueError("`background` has 0 rows; at least 1 is required")
    background = take_rows(background, subsample_rows(background.shape[0], _MAX_BACKGROUND_ROWS))
    (n_rows, width), baselines = table.shape, predict(background)
    permutation_count = int(np.clip(_MAX_STEPS // max(width, 1), 1, _MAX_PERMUTATIONS))
    rng, repeats = np.random.default_rng(0), -(-permutation_count // len(baselines))
    orders = [(k, rng.permutation(width)) for k in range(len(baselines)) for _ in range(repeats)]
    values = np.zeros((n_rows, width + 1, baselines.shape[1]))

    def fill_chunk(rows: slice) -> None:
        for k, order in orders:
            chunk = _append_row(take_rows(table, rows), take_rows(background, slice(k, k + 1)))
            for columns in order, order[::-1]:
                values[rows, :-1] += _compute_contributions(predict, chunk, columns, baselines[k])

    with use_pool(limit_blas=False):
        map_in_threads(fill_chunk, list(iter_chunks(n_rows if width else 0, 2 * width * width)))
    values /= 2 * repeats * len(baselines)
    values[:, -1] = baselines.mean(axis=0)
    return values


def _compute_contributions(
    predict: Callable[[Table], Floats], table: Table, order: Codes, baseline: Floats
) -> Floats:
    """Return each column's marginal contribution (n, p, m) under the permutation `order`.

    The last row of `table` is the background row, and `baseline` is its prediction.
    """
    differs = _mask_differences(table)
    row, step = np.nonzero(differs[:, order])  # Equal cells contribute zero.
    changes = np.zeros((*differs.shape, len(baseline)))
    if len(row):
        values = predict(_mix_rows(table, row, np.argsort(order) <= step[:, None]))
        is_first = np.diff(row, prepend=-1)[:, None] > 0
        previous = np.where(is_first, baseline, np.roll(values, 1, axis=0))
        changes[row, order[step]] = values - previous
    return changes


def _append_row(table: Table, last: Table) -> Table:
    tables = [to_dense(table), to_dense(last)]
    if not any(isinstance(x, pd.DataFrame) for x in tables):
        return np.vstack(tables)
    return pd.concat(pd.DataFrame(x).set_axis(range(x.shape[1]), axis=1) for x in tables)


def _mask_differences(table: Table) -> Mask:
    """Return a mask (n, p) of the cells that differ from the last row of `table`."""
    if isinstance(table, pd.DataFrame):
        table = np.column_stack([pd.factorize(column)[0] for _, column in table.items()])
    return np.asarray(table[:-1] != table[-1])


def _mix_rows(table: Table, row: Codes, mask: Mask) -> Table:
    """Take cells from `table[row]` where `mask` is true, and from the last row elsewhere."""
    if not isinstance(table, pd.DataFrame):
        return np.where(mask, table[row], table[-1])
    return pd.DataFrame({j: x.array.take(np.where(mask[:, j], row, -1)) for j, x in table.items()})
