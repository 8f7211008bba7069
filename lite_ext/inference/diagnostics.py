"""Checks of a study. Each returns a name and values, which `report.diagnostics` puts into words."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from scipy import sparse, special

from lite_ext.data.factors import BLOCKS, find_factors
from lite_ext.inference.estimates import Estimates
from lite_ext.inference.propensity import is_overlap_poor
from lite_ext.report.diagnostics import describe_diagnostic
from lite_ext.utils.arrays import Mask, subsample_rows, subtract_control, to_dense

if TYPE_CHECKING:
    from lite_ext.inference.study import Study

# critical: no result can be trusted. warning: the data may hold an error, or an assumption failed.
# note: how the data was read, or an assumption that can't be tested. passed: an assumption held.
type Severity = Literal["critical", "warning", "note", "passed"]

_ORDER = ("critical", "warning", "note")
_MIN_EXPECTED_ROWS = 10  # of the control with a value, for their absence to be no coincidence
_RANDOMIZATION_SIGNIFICANCE = 0.002  # Strict, because a failure withholds the decision.
_ATTRITION_SIGNIFICANCE = 0.05  # A failure only warns.
_MAX_TESTED_CELLS = 2**23  # bounds the time of the randomization test
# A weight is extreme above this fraction of the total and this multiple of the median.
_EXTREME_WEIGHT_FRACTION, _EXTREME_WEIGHT_RATIO = 0.1, 50
_MAX_LISTED_ROWS = 100
# The package's files, and that of its decorators. A prefix must be shorter than the file's path.
_OWN_FRAMES = f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__.removesuffix(".py")


class OverlapWarning(UserWarning):
    """Some rows had a propensity near zero for some arm, so their effects are extrapolated."""


@dataclass(frozen=True)
class Diagnostic:
    """The result of one check.

    Attributes:
        name: The check's code, such as "surrogacy".
        severity: "critical", "warning", "note" or "passed".
        title: A heading in plain words.
        message: The result in plain words.
        values: The figures behind the message.
    """

    name: str
    severity: Severity
    title: str
    message: str
    values: Mapping[str, Any]

    @classmethod
    def create(cls, name: str, severity: Severity = "warning", /, **values: Any) -> Self:
        return cls(name, severity, *describe_diagnostic(name, severity, values), values)

    @property
    def passed(self) -> bool | None:
        """None if the data can't test the assumption."""
        return None if self.severity == "note" else self.severity == "passed"


def emit_warnings(diagnostics: Iterable[Diagnostic], overlap: Diagnostic | None) -> None:
    """Warn at the user's line that called the package."""
    for found in [*diagnostics, overlap]:
        if found and found.passed is False:
            category = OverlapWarning if found is overlap else UserWarning
            warnings.warn(
                f"{found.title}. {found.message}", category, skip_file_prefixes=_OWN_FRAMES
            )


def diagnose(study: "Study") -> list[Diagnostic]:
    """The checks of any study but that of overlap, the most severe first."""
    checks = _check_randomization, diagnose_outcome, _check_weights, _check_covariates
    found = [diagnostic for check in checks for diagnostic in check(study)]
    return sorted(
        filter(None, [*found, diagnose_mediators(study)]), key=lambda x: _ORDER.index(x.severity)
    )


def diagnose_overlap(study: "Study", *, only_if_determined: bool = False) -> Diagnostic | None:
    """None unless a covariate determines the arm, or more than a few rows lack overlap."""
    if columns := list(study.strata.determining_columns):
        name = "panel" if study.strata.is_panel else "determined_arm"
        return Diagnostic.create(name, columns=study.name_columns(columns))
    if only_if_determined or not is_overlap_poor(has_overlap := study.has_overlap):
        return None
    count = np.count_nonzero(~has_overlap)
    values = {"count": int(count), "rows": len(study), "fraction": count / len(study)}
    return Diagnostic.create("dose_overlap" if study.is_dose else "overlap", **values)


def diagnose_mediators(study: "Study") -> Diagnostic | None:
    """Under poor overlap, name the covariates that vary only outside the control arm."""
    if study.is_dose or not is_overlap_poor(study.has_overlap):
        return None
    features = study.covariates.features
    rows = np.arange(len(study))[subsample_rows(len(study), _MAX_TESTED_CELLS // 256)]
    matrix, is_control = (
        to_dense(study.covariates[rows][:, : features.n_common]),
        study.arm[rows] == 0,
    )
    differs = matrix != matrix[is_control.argmax()]
    varies, sources = differs[is_control].any(axis=0), features.sources[: features.n_common]
    is_flagged = ~varies & (differs.mean(axis=0) * is_control.sum() > _MIN_EXPECTED_ROWS)
    # A category with several levels in the control merely lacks overlap at its other levels.
    mixed = {j for j in sources[varies[: len(sources)]] if features.encoding.kinds[j] == "category"}
    columns = [j for j in sources[is_flagged[: len(sources)]].tolist() if j not in mixed]
    return Diagnostic.create("mediator", columns=study.name_columns(columns)) if columns else None


def diagnose_outcome(study: "Study") -> Iterator[Diagnostic]:
    """The checks that differ between outcomes of the same rows."""
    if follow_up := study.sample.follow_up:
        missing = estimate_missing_fractions(study)
        differences, errors = subtract_control(missing.estimate), missing.standard_error
        z = -special.ndtri(_ATTRITION_SIGNIFICANCE / 2 / len(differences))
        if (np.abs(differences) > z * np.hypot(errors[1:], errors[0])).any():
            ends = [missing.estimate.argmax(), missing.estimate.argmin()]
            arms, fractions = [study.arms[k] for k in ends], missing.estimate[ends].tolist()
            yield Diagnostic.create("uneven_follow_up", arms=arms, fractions=fractions)
    if (partial := follow_up or study.sample.survival) and is_overlap_poor(partial.has_overlap):
        count = np.count_nonzero(~partial.has_overlap)
        yield Diagnostic.create("poor_follow_up", count=count, rows=len(study))
    if (rows := study.sample.outliers & (study.design.weights > 0)).any():
        outcomes = np.unique(study.sample.y[rows])[:5].tolist()
        yield describe_influential_rows("outliers", study, rows, outcomes=outcomes)


def estimate_missing_fractions(study: "Study") -> Estimates:
    """The fraction of each arm's outcomes that is missing."""
    follow_up = study.sample.follow_up
    missing = np.zeros(len(study), bool) if follow_up is None else ~follow_up.known
    weights = (study.arm[:, None] == np.arange(len(study.arms))) * study.design.weights[:, None]
    weights /= weights.sum(axis=0)
    means = missing @ weights
    return Estimates.from_influence(means, weights * (missing[:, None] - means), study.design)


def describe_influential_rows(name: str, study: "Study", rows: Mask, **values: Any) -> Diagnostic:
    """A warning that lists `rows` and gives the headline estimate without them."""
    indices = np.flatnonzero(rows).tolist()
    if np.bincount(study.arm[~rows], minlength=len(study.arms)).all():
        key = "average_slope_without" if study.is_dose else "average_effect_without"
        values[key] = study.take(~rows).to_headline_frame(0.95).to_dict("records")
    return Diagnostic.create(name, rows=indices[:_MAX_LISTED_ROWS], count=len(indices), **values)


def _check_randomization(study: "Study") -> Iterator[Diagnostic]:
    """Test whether a column's value, its magnitude or its levels predict a randomised arm."""
    if not study.randomised:
        return
    covariates, features = study.covariates, study.covariates.features
    residuals = study.treatment_residuals
    residuals = (residuals - study.design.mean(residuals)) * study.design.weights[:, None]
    max_rows = _MAX_TESTED_CELLS // min(features.width, 256)
    rows = np.arange(len(study))[subsample_rows(len(study), max_rows)]
    matrix, cluster = covariates[rows], study.design.take(rows).cluster
    units = np.arange(len(rows)) if cluster is None else cluster
    z = np.zeros(features.width)
    for x in matrix, abs(matrix):
        x = x if sparse.issparse(x) else x - x.mean(axis=0)
        for column in residuals[rows].T.astype(np.float32):
            sums = sparse.csr_array((column, (units, np.arange(len(rows))))) @ x
            variance = (sums * sums).sum(axis=0)
            if cluster is None:  # The robust variance is too small if a rare level lacks an arm.
                variance = np.maximum(variance, (x * x).sum(axis=0) * column.var())
            z = np.maximum(z, np.abs(sums.sum(axis=0)) / np.sqrt(variance + 1e-6))
    test_count = 2 * features.width * residuals.shape[1]
    p_values = test_count * 2 * special.ndtr(-covariates.reduce_max_by_column(z))
    for factor in find_factors(covariates.table, features.encoding):
        p_value = len(p_values) * factor.test_association(residuals, study.design.cluster)[0]
        p_values[factor.column] = min(p_values[factor.column], p_value)
    order = np.argsort(p_values, kind="stable")
    if names := features.names[order[p_values[order] < _RANDOMIZATION_SIGNIFICANCE / 2]].tolist():
        yield Diagnostic.create("not_random", "critical", columns=names)


def _check_weights(study: "Study") -> Iterator[Diagnostic]:
    if (weight := study.design.weight) is not None:
        median = np.median(weight[weight > 0])
        rows = weight > max(_EXTREME_WEIGHT_FRACTION * len(study), _EXTREME_WEIGHT_RATIO * median)
        if rows.any():
            fraction = weight[rows].sum() / len(study)
            yield describe_influential_rows("heavy_weights", study, rows, fraction=fraction)


def _check_covariates(study: "Study") -> Iterator[Diagnostic]:
    """Report what was inferred from the covariates: clusters, missing-value codes and strata."""
    design, features = study.design, study.covariates.features
    if design.clusters_inferred:
        yield Diagnostic.create("repeated_units", rows=len(study), clusters=design.n_units)
    columns = features.encoding.sources[features.common[features.placeholders.columns]]
    codes = zip(features.names[columns].tolist(), features.placeholders.values, strict=True)
    if values := [{"covariate": name, "value": value} for name, value in codes]:
        yield Diagnostic.create("placeholders", values=values)
    if names := study.name_columns(j for j in study.strata.columns if j != BLOCKS):
        yield Diagnostic.create("strata", "note", columns=names)
    if names := np.delete(features.names, features.sources).tolist():
        yield Diagnostic.create("idle", "note", columns=names)
