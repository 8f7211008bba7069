"""Rows by group, and the test that groups have equal mean scores."""

import numpy as np

from lite_ext.data.design import Design
from lite_ext.inference.estimates import Estimates, compute_correlation
from lite_ext.utils.arrays import Codes, Floats

_MIN_TESTED_ROWS = 30  # The standard error of a smaller group is too noisy for a test.


def find_present_groups(codes: Codes, design: Design) -> Codes:
    """The codes of the groups that have any weight."""
    return np.flatnonzero(np.bincount(codes, design.weights))


def list_group_rows(codes: Codes, design: Design) -> list[Codes]:
    return [np.flatnonzero(codes == code) for code in find_present_groups(codes, design)]


def compare_group_means(means: Estimates, scores: Floats, codes: Codes, design: Design) -> float:
    """The p-value of equal `means` of `scores`, over the groups that are large enough."""
    present, errors = find_present_groups(codes, design), means.standard_error
    tested = (errors > 0) & np.isfinite(errors) & (np.bincount(codes)[present] >= _MIN_TESTED_ROWS)
    correlation = np.eye(tested.sum())
    if design.cluster is not None and tested.any():  # Groups that share a cluster are correlated.
        weights = (codes[:, None] == present[tested]) * design.weights[:, None]
        influence = weights * (scores[:, None] - means.estimate[tested])
        correlation = compute_correlation(influence, design)
    return means.compute_equality_p_value(tested, correlation)
