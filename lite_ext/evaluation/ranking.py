"""Ranking metrics for predicted effects. The model must not have been fitted on the study's rows.

G(q) is the gain, per row of the study, of treating the top fraction q over treating a random
fraction q. Qini is the area under G(q). RATE is the area under G(q) / q, which gives more weight to
the highest ranks.

Tied rows are treated with equal probability, so their order does not matter. The metrics are not
normalised by the average effect, because a negative one would reverse the comparison of models.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from lite_ext.data.design import Design
from lite_ext.inference.estimates import Estimates
from lite_ext.inference.study import Study
from lite_ext.utils.arrays import Codes, Floats


class _Ranking(NamedTuple):
    benefit: Floats  # each row's score minus the mean score
    block: Codes  # each row's block of tied predictions, best first
    edges: Floats  # the cumulative fraction of the weight before each block, followed by 1


def qini(
    study: Study, effects: ArrayLike, *, higher_is_better: bool = True, level: float = 0.95
) -> pd.DataFrame:
    """Estimate the area between the Qini curve and random targeting, in units of the outcome.

    Args:
        study: The evaluation data.
        effects: Out-of-sample predicted effects for its rows, (n,) or (n, K-1).
        higher_is_better: Whether higher outcomes are preferred.
        level: The confidence level.

    Returns:
        One row per treated arm, with `arm`, `estimate`, `low`, `high` and `standard_error`.

    Raises:
        ValueError: If `effects` does not match the study's rows, or is known to be in-sample.
    """
    study.require_arms("qini")
    rankings = _iter_rankings(study, effects, higher_is_better)
    areas = _estimate_areas(rankings, study.design, lambda q: q * (1 - q) / 2, lambda q: 0.5 - q)
    return study.to_frame(areas, level)


def rate(
    study: Study, effects: ArrayLike, *, higher_is_better: bool = True, level: float = 0.95
) -> pd.DataFrame:
    """Estimate the rank-weighted average treatment effect (RATE) with AUTOC weights.

    Args:
        study: The evaluation data.
        effects: Out-of-sample predicted effects for its rows, (n,) or (n, K-1).
        higher_is_better: Whether higher outcomes are preferred.
        level: The confidence level.

    Returns:
        One row per treated arm, with `arm`, `estimate`, `low`, `high` and `standard_error`.

    Raises:
        ValueError: If `effects` does not match the study's rows, or is known to be in-sample.
    """
    study.require_arms("rate")
    rankings = _iter_rankings(study, effects, higher_is_better)
    areas = _estimate_areas(rankings, study.design, special.entr, lambda q: -np.log(q) - 1)
    return study.to_frame(areas, level)


def qini_curve(
    study: Study,
    effects: ArrayLike,
    *,
    higher_is_better: bool = True,
    n_points: int = 41,
    level: float = 0.95,
) -> pd.DataFrame:
    """Estimate the gain over random targeting as a function of the fraction treated.

    Args:
        study: The evaluation data.
        effects: Out-of-sample predicted effects for its rows, (n,) or (n, K-1).
        higher_is_better: Whether higher outcomes are preferred.
        n_points: The number of equally spaced fractions from 0 to 1.
        level: The confidence level of the pointwise intervals.

    Returns:
        One row per treated arm and fraction, with `arm`, `share` (the fraction treated),
        `estimate`, `low`, `high` and `standard_error`.

    Raises:
        ValueError: If `effects` does not match the study's rows, or is known to be in-sample.
    """
    study.require_arms("qini_curve")
    fractions, frames = np.linspace(0, 1, n_points), []
    rankings = _iter_rankings(study, effects, higher_is_better)
    for arm, ranking in zip(study.arms[1:], rankings, strict=True):
        start, size = ranking.edges[ranking.block], np.diff(ranking.edges)[ranking.block]
        points = [
            Estimates.mean((ranking.benefit * (treated - fraction))[:, None], study.design)
            for fraction in fractions
            for treated in [((fraction - start) / size).clip(0, 1)]
        ]
        gains = Estimates.concatenate(points).to_columns(level)
        frames.append(pd.DataFrame({"arm": arm, "share": fractions, **gains}))
    return pd.concat(frames, ignore_index=True)


def _iter_rankings(study: Study, effects: ArrayLike, higher_is_better: bool) -> Iterator[_Ranking]:
    sign, design = 1 if higher_is_better else -1, study.design
    for predicted, scores in zip(study.check_effects(effects).T, study.scores.T, strict=True):
        # Rows with zero weight join an existing block, so that every block has positive weight.
        ranks = np.unique(-sign * predicted[design.weights > 0])
        block = np.searchsorted(ranks, -sign * predicted).clip(max=len(ranks) - 1)
        ends = np.bincount(block, design.weights).cumsum()
        yield _Ranking(sign * (scores - design.mean(scores)), block, np.r_[0, ends / ends[-1]])


def _estimate_areas(
    rankings: Iterator[_Ranking],
    design: Design,
    cumulative_weight: Callable[[Floats], Floats],
    point_weight: Callable[[Floats], Floats],
) -> Estimates:
    """Estimate rank-weighted means of the scores, with standard errors by the delta method.

    `point_weight(q)` is the weight at quantile q, and `cumulative_weight` is its integral.
    """
    estimates, influences, row_weights = [], [], design.weights / design.n_rows
    for ranking in rankings:
        sizes = np.diff(ranking.edges)
        weight = np.diff(cumulative_weight(ranking.edges)) / sizes
        terms = weight[ranking.block] * ranking.benefit
        estimates.append(design.mean(terms))
        # A row also shifts all later block edges, which changes the other rows' rank weights.
        means = np.bincount(ranking.block, row_weights * ranking.benefit) / sizes
        edge_weight = point_weight(ranking.edges[1:-1])
        shift = means[:-1] * (edge_weight - weight[:-1]) + means[1:] * (weight[1:] - edge_weight)
        terms -= np.r_[0, shift.cumsum()][ranking.block]
        influences.append((terms - design.mean(terms)) * row_weights)
    return Estimates.from_influence(np.array(estimates), np.column_stack(influences), design)
