"""Checks of the surrogate pipeline's assumptions."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from lite_ext.estimators.surrogate.index import SurrogateIndex
from lite_ext.inference.diagnostics import Diagnostic, diagnose_overlap
from lite_ext.inference.estimates import Estimates, compute_normal_log_density
from lite_ext.inference.propensity import is_overlap_poor
from lite_ext.inference.study import Study
from lite_ext.utils.arrays import Codes, Floats, Mask, sum_by_group

_SIGNIFICANCE_LEVEL = 0.03  # of each test
_MIN_EXPLAINED_FRACTION = 0.02  # the customary limit of a small partial R-squared (Cohen 1988)
_MAX_MISSED_COLUMNS = 20  # A small trial can't fit more slopes.
_MIN_RESIDUAL_DF = 5  # for an arm to be tested
_RANGE_MARGIN = 0.1  # of the history's range, on each side
_MAX_OUTSIDE_FRACTION = 0.05  # of the trial's rows; a few exceed the history's range by chance


def _create_check(name: str, has_failed: object, **values: Any) -> Diagnostic:
    return Diagnostic.create(name, "warning" if has_failed else "passed", **values)


def estimate_secondary_effects(study: Study, secondary: pd.DataFrame) -> pd.DataFrame:
    """Each arm's inverse-propensity-weighted effect on each column of `secondary`."""
    values, frames = secondary.to_numpy(float), []
    means = sum_by_group(study.arm, values) / np.bincount(study.arm)[:, None]
    for k, arm in enumerate(study.arms[1:], 1):
        scores = means[k] - means[0] + study.compute_ipw(k)[:, None] * (values - means[study.arm])
        effects, names = Estimates.mean(scores, study.design), list(map(str, secondary))
        frames.append(study.to_frame(effects, 0.95, arm=[arm] * len(names), secondary=names))
    return pd.concat(frames, ignore_index=True)


def require_relevance(index: SurrogateIndex, effects: pd.DataFrame) -> None:
    """Raise ValueError if the index hardly depends on the secondary outcomes.

    Its effect would then be near zero, with a narrow interval, whatever the true effect is.
    """
    explained_fraction, minimum = index.explained_fraction, _MIN_EXPLAINED_FRACTION
    if index.binary:  # The limit is for a latent normal outcome, which a rare event hides.
        rate = index.centre[-1]
        minimum *= np.exp(2 * compute_normal_log_density(special.ndtri(rate), 1)) / (
            rate * (1 - rate) or 1
        )
    if explained_fraction is not None and explained_fraction < minimum:
        template = "{secondary!r} in the arm {arm!r}: {estimate:+.3g} ({low:+.3g} to {high:+.3g})"
        listed = "; ".join(template.format(**row) for row in effects[:12].to_dict("records"))
        raise ValueError(
            f"the secondary outcomes explain only {explained_fraction:.1%} of the outcome's "
            f"variance beyond the covariates, and a surrogate index requires "
            f"{minimum:.1%}, so there is no effect and no decision. Use secondary "
            "outcomes that predict the outcome, or give the outcome for some of the trial's rows. "
            f"The treatment's effects on them are {listed}"
        )


def check_overlap(study: Study) -> Diagnostic:
    found = diagnose_overlap(study)
    return replace(found, name="overlap") if found else Diagnostic.create("overlap", "passed")


def check_follow_up(has_support: Mask) -> Diagnostic:
    """`has_support` marks the rows whose long-term outcome is likely enough to be observed."""
    count, rows = int(np.count_nonzero(~has_support)), len(has_support)
    return _create_check("follow-up", is_overlap_poor(has_support), count=count, rows=rows)


def check_range(values: Floats, limits: Floats, has_new_level: Mask) -> Diagnostic:
    margin = _RANGE_MARGIN * (limits[1] - limits[0]) + 1e-6
    is_outside = (values < limits[0] - margin) | (values > limits[1] + margin)
    fraction = float(np.mean(is_outside.any(axis=1) | has_new_level))
    return _create_check("range", fraction > _MAX_OUTSIDE_FRACTION, fraction=fraction)


def check_sufficiency(missed_columns: list[Any]) -> Diagnostic:
    return _create_check("sufficiency", missed_columns, columns=missed_columns)


def check_index_bias(name: str, bias: Estimates | None) -> Diagnostic:
    """Test that `bias`, a contrast of the long-term outcome less the index, is zero."""
    if bias is None:
        return Diagnostic.create(name, "note")
    _, low, high = bias.compute_interval(1 - _SIGNIFICANCE_LEVEL / len(bias.estimate))
    largest = float(bias.estimate[np.abs(bias.estimate).argmax()])
    return _create_check(name, np.any((low > 0) | (high < 0)), bias=largest)


def find_missed_columns(
    matrix: Any, phi: Floats, outcomes: Floats, arm: Codes
) -> NDArray[np.int64]:
    """The features that, within some arm, still predict one of `outcomes` given phi."""
    n_arms, max_z = arm.max() + 1, np.zeros(matrix.shape[1])
    for k in range(n_arms):
        x = matrix[arm == k].astype(float)
        basis = np.linalg.qr(np.column_stack([np.ones(x.shape[0]), phi[arm == k]]))[0]
        if (df := len(basis) - basis.shape[1]) < _MIN_RESIDUAL_DF:
            continue
        residuals = outcomes[arm == k] - basis @ (basis.T @ outcomes[arm == k])
        squares = x * x
        total = squares.sum(axis=0) + 1e-9
        unexplained = (total - np.square(x.T @ basis).sum(axis=1)).clip(1e-6 * total)[:, None]
        # The larger of the classical and the robust variance: each is too small for rare events.
        classical = np.square(residuals).sum(axis=0) / df
        robust = squares.T @ np.square(residuals) / total[:, None]
        z = np.abs(x.T @ residuals) / np.sqrt(unexplained * np.maximum(classical, robust) + 1e-9)
        max_z = np.maximum(max_z, z.max(axis=1))
    threshold = -special.ndtri(_SIGNIFICANCE_LEVEL / (2 * n_arms * len(max_z) * outcomes.shape[1]))
    leading = np.argsort(-max_z, kind="stable")[:_MAX_MISSED_COLUMNS]
    return np.extract(max_z[leading] > threshold, leading)
