"""Outcomes that are missing at random in some rows, and the probability of being observed."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from lite_ext.data.sample import MIN_UNITS_PER_ARM, FollowUp, Sample, require_units
from lite_ext.inference.outcomes import cross_fit_outcomes
from lite_ext.inference.propensity import Overlap, cross_fit_propensity
from lite_ext.inference.study import FOLD_COUNT
from lite_ext.utils.arrays import Floats, Mask, select_own_arm


def fill_missing(y: Floats) -> Floats:
    """Replace NaN by an observed value, so that a 0/1 outcome stays binary."""
    missing = np.isnan(y)
    return np.where(missing, np.nanquantile(y, 0.5, method="lower"), y) if missing.any() else y


def replace_outcome(sample: Sample, y: Floats, rng: np.random.Generator) -> Sample:
    """The same rows with the outcome `y`.

    It is NaN where it is missing, which may depend on the covariates and the arm.
    """
    known = ~np.isnan(y)
    follow_up = None if known.all() else _fit_follow_up(_append_features(sample), known, rng)
    return replace(
        sample, y=fill_missing(y), follow_up=follow_up, is_predicted=False, survival=None
    )


def complete_outcome(
    sample: Sample, y: Floats, others: Floats, rng: np.random.Generator
) -> tuple[Floats, Mask]:
    """Values with the mean of `y` given the covariates and the arm, for every row.

    `y` is NaN where it is missing, which may also depend on the standardised columns `others`.
    Also returns which rows have a probability of being observed that is large enough to weight by.
    """
    wider = _append_features(sample, others)
    follow_up = _fit_follow_up(wider, ~np.isnan(y), rng)
    observed = replace(wider, y=fill_missing(y), follow_up=follow_up).observed
    expected = select_own_arm(
        cross_fit_outcomes(observed, observed.make_splits(FOLD_COUNT, rng), rng), observed.arm
    )
    return follow_up.compute_pseudo_outcome(observed.y, expected), follow_up.has_overlap


def _fit_follow_up(sample: Sample, known: Mask, rng: np.random.Generator) -> FollowUp:
    """The propensity models estimate the probability of being observed, as if it were an arm."""
    if absent := [arm for k, arm in enumerate(sample.arms) if not known[sample.arm == k].any()]:
        raise ValueError(f"the arm {absent[0]!r} has no known outcome, so it can't be compared")
    observed = replace(sample.design, weight=sample.design.weights * known / known.mean())
    require_units(
        sample.arms, sample.arm, observed, MIN_UNITS_PER_ARM, "a partly known outcome needs"
    )
    response = replace(sample, arms=("missing", "known"), arm=known.astype(np.int8))
    probability = cross_fit_propensity(response, response.make_splits(FOLD_COUNT, rng), rng)[1][
        :, 1:
    ]
    return FollowUp(
        known, probability[:, 0], Overlap.fit(probability, known=False).has_support(probability)
    )


def _append_features(sample: Sample, *others: Floats) -> Sample:
    """With the arm and any other columns among the features."""
    blocks = [sample.covariates.matrix, *others, np.eye(len(sample.arms))[sample.arm]]
    if sparse.issparse(blocks[0]):
        matrix = sparse.hstack([sparse.csr_array(block) for block in blocks], "csr", np.float32)
    else:
        matrix = np.hstack(blocks, dtype=blocks[0].dtype)
    return replace(sample, covariates=replace(sample.covariates, full_matrix=matrix, rows=None))
