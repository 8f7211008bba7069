"""The best linear projection of the effects, as in Semenova and Chernozhukov (2021)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lite_ext.data.columns import NUMERIC, as_table, reject_rows
from lite_ext.data.design import Design
from lite_ext.evaluation.groups import assign_groups, resolve_column
from lite_ext.inference.estimates import Estimates
from lite_ext.inference.regression import LinearFit
from lite_ext.inference.study import Study
from lite_ext.utils.arrays import Floats, Mask

INTERCEPT = "(intercept)"

_RANK_TOLERANCE = 1e-7  # what the earlier terms may leave of a term, as in R's lm


def best_linear_projection(
    study: Study, columns: Sequence[str] | str | Any, *, level: float = 0.95
) -> pd.DataFrame:
    """The regression of each arm's effect on some columns, which need not be the true model.

    A number's term is the change in the effect per unit, with the other terms held fixed. A
    category has a term for each of the groups that `effects_by_group` makes, against the first.

    Args:
        study: The evaluation data.
        columns: Covariates' names, or a table with the study's rows.
        level: The confidence level.

    Returns:
        One row per treated `arm` and `term`, with a two-sided `p_value`, `estimate`, `low`, `high`
        and `standard_error`. A term that the earlier ones determine has no estimate.

    Raises:
        ValueError: A column is unknown or has an infinite value.
    """
    study.require_arms("best_linear_projection")
    terms = _build_terms(study, columns)
    x = np.column_stack(list(terms.values()))
    kept = _find_independent(x * np.sqrt(study.design.weights[:, None]))
    floor, frames = study.compute_score_variance_floor(), []
    for k, arm in enumerate(study.actions[1:], 1):
        fit = _regress_scores(
            x[:, kept], study.scores[:, k - 1], floor[:, [0, k]].sum(1), study.design
        )
        figures = fit.to_columns(level) | {
            "p_value": 2 * np.minimum(p := fit.compute_p_value(), 1 - p)
        }
        frame = pd.DataFrame({"arm": pd.Series([arm] * len(terms), dtype=object), "term": [*terms]})
        frames.append(frame.join(pd.DataFrame(figures, index=np.flatnonzero(kept))))
    return pd.concat(frames, ignore_index=True)


def _build_terms(study: Study, columns: Any) -> dict[str, Floats]:
    if isinstance(columns, str):
        columns = [columns]
    if isinstance(columns, list | tuple) and all(isinstance(name, str) for name in columns):
        given = {name: name for name in columns}
    else:
        table = pd.DataFrame(columns) if np.ndim(columns) == 1 else pd.DataFrame(as_table(columns))
        given = {str(name): values for name, values in table.items()}
    terms = {INTERCEPT: np.ones(len(study))}
    for name, source in given.items():
        column = resolve_column(study, source)
        if column.dtype.kind in NUMERIC:
            values = column.to_numpy(np.float64, na_value=np.nan)
            reject_rows(np.isinf(values), f"the column {name!r}", "infinite")
            terms[name] = np.nan_to_num(values)
            if (missing := np.isnan(values)).any():
                terms[f"{name}: (missing)"] = missing.astype(np.float64)
        else:
            codes, labels = assign_groups(column)
            for code in np.unique(codes)[1:]:
                terms[f"{name}: {labels[code]}"] = (codes == code).astype(np.float64)
    return terms


def _find_independent(x: Floats) -> Mask:
    """Which columns are no linear combination of the earlier ones."""
    basis, kept = np.empty((len(x), 0)), np.zeros(x.shape[1], bool)
    for j, column in enumerate(x.T):
        residual = column - basis @ (basis.T @ column)
        if (size := np.linalg.norm(residual)) > _RANK_TOLERANCE * np.linalg.norm(column):
            basis, kept[j] = np.column_stack([basis, residual / size]), True
    return kept


def _regress_scores(x: Floats, y: Floats, variance_floor: Floats, design: Design) -> Estimates:
    """Weighted least squares. A unit's influence is the change from leaving it out (HC3, CR3)."""
    # In an orthonormal basis, a column with a large offset loses no precision.
    to_terms = np.linalg.inv(np.linalg.qr(x * np.sqrt(design.weights[:, None]), "r"))
    basis = x @ to_terms
    fit = LinearFit.fit(y, basis, basis * design.weights[:, None])
    influence = design.sum_by_unit(
        fit.compute_influence(design.cluster is None, 1 - _RANK_TOLERANCE)
    )
    if design.cluster is not None:
        leverage = np.stack(
            [design.sum_by_unit(fit.loadings * z[:, None]) for z in basis.T], axis=1
        )
        inverse = np.linalg.pinv(np.eye(x.shape[1]) - leverage, _RANK_TOLERANCE, hermitian=True)
        influence = np.einsum("gij,gj->gi", inverse, influence)
    weights = design.unit_weights
    influence *= np.sqrt(1 - weights)[:, None]  # `from_influence` would correct for leverage again.
    units = Design(len(weights), weights * len(weights))
    result = Estimates.from_influence(to_terms @ fit.coefficients, influence @ to_terms.T, units)
    return result.apply_variance_floor(variance_floor @ np.square(fit.loadings @ to_terms.T))
