"""The dictionary of basis functions for the effect, their prior, and the search among them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lite_ext.inference.effect_stage.priors import CENTRAL_RANGE, EffectPriors, RampShapes
from lite_ext.inference.ramps import EffectTerms, Floats32, Ramps
from lite_ext.utils.arrays import Codes, Floats
from lite_ext.utils.threads import map_in_threads

# Products are searched among this many top-ranked ramps. The time grows with their product.
_MAX_PARENTS, _MAX_PARTNERS = 48, 250
_TASK_RAMPS = 128  # the partners in one task of the search
# The terms that one search adds. The Gram matrix is quadratic in their total.
_MAX_SINGLES, _MAX_PRODUCTS, _MAX_INTERACTIONS = 120, 120, 30
_SCREENING_SCALE = 0.2  # a term's prior standard deviation in the search, in units of the noise
_MIN_SCREENING_VARIANCE = 1e-3  # keeps a nearly constant term from ranking high by rounding error


def build_ramps(
    columns: Floats32, shapes: RampShapes, rare_fraction: float = 1
) -> tuple[Ramps, Floats]:
    """Return each column's distinct rising ramps, and their prior probabilities within it.

    `rare_fraction` is `EffectPriors.rare_column_fraction`, and affects only the probabilities.
    """
    prior: dict[tuple[int, float, float], float] = {}
    for j, values in enumerate(np.sort(columns)):
        if values[0] < values[-1]:
            discount = min(1, np.mean(values != values[len(values) // 2]) / rare_fraction)
            for quantiles, probability in shapes:
                key = (j, *_find_knots(values, quantiles))
                prior[key] = prior.get(key, 0) + discount * probability
    column, low, high = np.array(list(prior), np.float32).reshape(-1, 3).T.copy()
    return Ramps(column.astype(np.int64), low, high, low), np.array(list(prior.values()))


def _find_knots(values: Floats32, quantiles: tuple[float, float]) -> tuple[float, float]:
    """Return two quantiles of sorted `values` or, if they tie, the ends of the nearest gap."""
    first, last = (int(q * (len(values) - 1)) for q in quantiles)
    if values[first] < values[last]:
        return values[first], values[last]
    below, above = values.searchsorted(values[first]), values.searchsorted(values[first], "right")
    upwards = below == 0 or (above < len(values) and above - last < first - below)
    gap = above if upwards else below
    return values[gap - 1], values[gap]


class CoefficientPosterior(NamedTuple):
    """The posterior of the coefficients of `terms.build_design`."""

    terms: EffectTerms
    mean: Floats
    root: Floats  # (any, coefficients): the covariance is root.T @ root


class TermDictionary:
    """The candidate terms that the search has selected, of the millions that a table allows.

    A term keeps its prior probability among all possible terms, which corrects for the selection.
    """

    def __init__(self, columns: Floats32, column_prior: Floats, priors: EffectPriors) -> None:
        rising, prior = build_ramps(columns, priors.ramp_shapes, priors.rare_column_fraction)
        prior *= column_prior[rising.column]
        self._columns, self._ramp_prior, self._priors = columns, prior, priors
        self._column_prior = np.bincount(rising.column, prior, len(columns)).astype(float)
        self.slopes = np.flatnonzero(np.diff(rising.column, prepend=-1))  # each column's first ramp
        self.slope_prior = self._column_prior[rising.column[self.slopes]]
        # `ramps` holds the rising ramps, the falling ones, and one mean-centred slope per column.
        central = build_ramps(columns, ((CENTRAL_RANGE, 1),))[0]
        means = central.low + (central.high - central.low) * central(columns).mean(axis=1)
        groups = rising, replace(rising, origin=rising.high), replace(central, origin=means)
        self.ramps = Ramps.concatenate(groups)
        self._singles = dict.fromkeys(self.slopes.tolist())
        self._products: dict[tuple[int, int], float] = {}
        self._ranking: Codes | None = None

    def get_terms(self) -> tuple[EffectTerms, Floats]:
        """Return the terms selected so far, slopes first, and their log prior probabilities."""
        singles = np.array(list(self._singles), np.int64)
        first, second = np.array(list(self._products), np.int64).reshape(-1, 2).T
        single_prior = self._priors.single_ramp_probability * self._ramp_prior[singles]
        terms = EffectTerms(self.ramps[np.concatenate([singles, first])], self.ramps[second])
        return terms, np.log(np.concatenate([single_prior, list(self._products.values())]))

    def search_terms(self, information: Floats, scores: Floats) -> None:
        """Add the terms that best explain `scores`, which has one entry per row of `columns`.

        Args:
            information: (n,) each row's Fisher information about the effect.
            scores: (n,) the derivative of its log-likelihood with respect to the effect.
        """
        n, prior, priors = len(self._ramp_prior), self._ramp_prior, self._priors
        total = float(information.sum()) or 1.0
        weights = (information / total).astype(np.float32)
        centred_scores = (scores - scores.sum() * weights).astype(np.float32)

        def compute_evidence(left: Floats32, partners: Codes) -> Floats32:
            """Return the log Bayes factor of each product of two ramps, as the only term."""
            weighted, precision = left * weights, total + _SCREENING_SCALE**-2
            linear, squared = np.vstack([weighted, left * centred_scores]), weighted * left

            def compute_block(start: int) -> Floats32:
                right = self.ramps[partners[start : start + _TASK_RAMPS]](self._columns)
                means, products = np.vsplit(linear @ right.T, 2)
                variance = squared @ np.square(right, out=right).T - np.square(means)
                return np.asarray(
                    products**2 / variance.clip(_MIN_SCREENING_VARIANCE) / (2 * precision)
                )

            starts = range(0, max(len(partners), 1), _TASK_RAMPS)
            return np.hstack(map_in_threads(compute_block, starts))

        def add_products(left: Codes, right: Codes, pair_prior: Floats, count: int) -> None:
            """`right` starts with `left`, so the upper triangle holds each product once."""
            evidence = compute_evidence(self.ramps[left](self._columns), right)
            i, j = np.triu_indices(len(left), m=len(right))
            for k in _find_largest((evidence + np.log(pair_prior))[i, j], count):
                self._products[int(left[i[k]]), int(right[j[k]])] = pair_prior[i[k], j[k]]

        ones = np.ones((1, len(scores)), np.float32)
        log_posterior = compute_evidence(ones, np.arange(n))[0] + np.log(prior)
        ranking = np.argsort(-log_posterior, kind="stable")
        self._singles |= dict.fromkeys(ranking[:_MAX_SINGLES].tolist())
        # A subgroup shows in its columns' main effects, so later searches reuse the first ranking.
        if self._ranking is None:
            self._ranking = ranking
        parents, partners = (
            np.concatenate([self._ranking[:count], n + self._ranking[:count]])
            for count in (_MAX_PARENTS, _MAX_PARTNERS)
        )
        column = self.ramps.column[parents, None]
        is_bump = column == self.ramps.column[partners]
        bump_prior = priors.bump_probability / self._column_prior[column]
        type_prior = np.where(is_bump, bump_prior, priors.subgroup_probability)
        pair_prior = type_prior * np.outer(prior[parents % n], prior[partners % n]) / 2
        add_products(parents, partners, pair_prior, _MAX_PRODUCTS)
        centred, slope_prior = np.arange(2 * n, len(self.ramps)), self.slope_prior
        pair_prior = 2 * priors.interaction_probability * np.outer(slope_prior, slope_prior)
        add_products(centred, centred, pair_prior, _MAX_INTERACTIONS)


def _find_largest(values: Floats, count: int) -> Codes:
    """Return the indices of the `count` largest values, in descending and then in index order."""
    threshold = np.partition(values, -count)[-count] if len(values) > count else -np.inf
    indices = np.flatnonzero(values >= threshold)
    return indices[np.argsort(-values[indices], kind="stable")[:count]]
