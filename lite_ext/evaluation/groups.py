"""From a column to a few labelled groups."""

import warnings
from operator import getitem
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lite_ext.data.columns import as_column, check_row_order, require_columns
from lite_ext.data.encoding import coerce_dtype
from lite_ext.inference.leakage import LEAKAGE_MESSAGE, is_derived_from
from lite_ext.inference.study import Study
from lite_ext.utils.arrays import Codes

MAX_GROUPS = 12

_QUANTILE_GROUPS = 4  # into which a continuous column is cut


def resolve_groups(
    study: Study, given: ArrayLike | str, max_groups: int
) -> tuple[Codes, list[str]]:
    """As `assign_groups`, for one column or for the combinations of several covariates, by name."""
    names = list(given) if isinstance(given, list | tuple) and len(given) < len(study) else []
    if not (names and all(isinstance(name, str) for name in names)):
        return assign_groups(resolve_column(study, given), max_groups)
    codes, labels = zip(
        *(assign_groups(resolve_column(study, x), max_groups) for x in names), strict=True
    )
    cells, cell = np.unique(np.column_stack(codes), axis=0, return_inverse=True)
    return cell.ravel(), [", ".join(map(getitem, labels, row)) for row in cells]


def resolve_column(study: Study, given: ArrayLike | str) -> pd.Series:
    """A value for each of the study's rows: those `given`, or the covariate of that name."""
    is_checked = study.fitted_effects is not None and not isinstance(given, str)
    if isinstance(given, str):
        names = study.covariates.features.names.tolist()
        require_columns([given], names, "the table of covariates")
        given = study.covariates.get_column(names.index(given))
    column = as_column(given, "groups")
    if len(column) != len(study):
        raise ValueError(f"groups has {len(column):,} rows, but the study has {len(study):,}")
    check_row_order(given, study.covariates.index, "groups")
    column = column if _has_order(column) else coerce_dtype(column, "groups")
    if is_checked and is_derived_from(
        assign_groups(column)[0], study.fitted_effects, study.covariates
    ):
        warnings.warn(f"these groups seem to {LEAKAGE_MESSAGE}", stacklevel=2)
    return column


def assign_quantile_groups(values: ArrayLike, n_groups: int) -> Codes:
    """Codes of about equal groups in rising order. Equal values share a group."""
    array = np.asarray(values)
    edges = np.quantile(array, np.arange(1, n_groups) / n_groups, method="lower")
    # An edge at the maximum would join it to the values below, however many rows tie there.
    apart = (array == array.max()) & (edges[-1] == array.max())
    return np.asarray(np.searchsorted(edges, array) + apart)


def assign_groups(column: pd.Series, max_groups: int = MAX_GROUPS) -> tuple[Codes, list[str]]:
    """Each row's group, and the groups' labels, as `effects_by_group` describes them."""
    known = column.notna().to_numpy()
    values = column[known]
    is_continuous = column.dtype.kind in "iufmM"
    if is_continuous and any(part.nunique() > max_groups for part in (values.iloc[:1000], values)):
        codes = assign_quantile_groups(
            values.astype("int64") if column.dtype.kind in "mM" else values, _QUANTILE_GROUPS
        )
        codes = (np.bincount(codes) > 0).cumsum()[codes] - 1
        ranges = values.groupby(codes).agg(["min", "max"]).itertuples(index=False)
        labels = [" to ".join(dict.fromkeys(map(_format_value, ends))) for ends in ranges]
    else:
        codes, levels = pd.factorize(values)
        most_frequent = np.argsort(-np.bincount(codes), kind="stable")[:max_groups].tolist()
        ranks = levels.codes if _has_order(column) else [(isinstance(x, str), x) for x in levels]
        kept = sorted(most_frequent, key=ranks.__getitem__)
        position = np.full(len(levels), len(kept))
        position[kept] = np.arange(len(kept))
        codes, labels = (
            position[codes],
            [*(_format_value(levels[code]) for code in kept), "(other)"],
        )
    result = np.full(len(column), len(labels))
    result[known] = codes
    return result, [*labels, "(missing)"]


def _format_value(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if abs(float(value)) >= 1000 else f"{value:.4g}"
    if isinstance(value, pd.Timestamp):
        return str(value.tz_localize(None)).removesuffix(" 00:00:00")
    return str(value)


def _has_order(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype) and bool(column.dtype.ordered)
