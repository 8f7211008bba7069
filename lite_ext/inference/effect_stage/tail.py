"""The effect on extreme outcomes, such as defaults or large contracts.

Such events are noise if their rate doesn't depend on the treatment, and may be most of the effect
if it does. So they are moved out of the outcome, into a regression of their own, in proportion to
the posterior probability of that dependence.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from lite_ext.inference.effect_stage import priors
from lite_ext.inference.effect_stage.dictionary import CoefficientPosterior
from lite_ext.inference.effect_stage.noise import (
    compute_clip_threshold,
    fit_log_scale,
    winsorise_values,
)
from lite_ext.inference.effect_stage.posterior import PosteriorFitter
from lite_ext.inference.effect_stage.regression import EffectRegression, RegressionData
from lite_ext.inference.effect_stage.residuals import Residuals
from lite_ext.inference.estimates import compute_normal_log_density
from lite_ext.utils.arrays import Floats

_MIN_PROBABILITY = 0.1  # A less probable effect on the tail isn't worth a regression.
# Events are capped at this quantile of their sizes, so that a few don't decide in which rows the
# effect lies. They are then rescaled to their mean size.
_SIZE_QUANTILE = 0.7
_SUBGROUP_FRACTION = 0.1  # Row intervals should cover in the top decile of effects.


def fit_tail(
    data: RegressionData, events: Floats, budget: float, rng: np.random.Generator
) -> tuple[EffectRegression | None, RegressionData]:
    """Return the effect on the extreme outcomes `events`, if any, and `data` without them."""
    rows, prior = data.rows, priors.DEFAULT_PRIORS
    if not events.any():
        return None, data
    cap = np.quantile(np.abs(events[events != 0]), _SIZE_QUANTILE)
    capped = events.clip(-cap, cap)
    capped *= np.abs(events).sum() / np.abs(capped).sum()
    z = max(_test_association(data, values) for values in (events, capped, np.abs(capped)))
    null, alternative = compute_normal_log_density(z, np.array([1, prior.tail_z_scale**2]))
    probability = special.expit(alternative - null + special.logit(prior.tail_probability))
    if probability < _MIN_PROBABILITY:
        return None, data

    outcome = probability * (capped - np.average(capped, weights=rows.weights))
    extreme = replace(rows, outcome=outcome, first_effect=None, variance=np.ones(len(rows)))
    fit = PosteriorFitter(data, extreme, priors.TAIL_PRIORS, 0).fit(budget, rng)
    # A constant variance understates the relative error of the effect's size, which is 1 / z.
    terms, mean, root = fit.posterior
    tail = data.to_regression(CoefficientPosterior(terms, mean, np.vstack([root, mean / z])))
    first = None if rows.first_effect is None else rows.first_effect - fit.effect
    bulk = replace(rows, outcome=rows.outcome - probability * events, first_effect=first)
    return tail, replace(data, rows=bulk)


def find_events(data: RegressionData) -> Floats:
    """Return the residuals that are outliers on their own row's scale, and 0 for the others."""
    rows = replace(data.rows, first_effect=None)
    if rows.variance is not None:
        return np.zeros(len(rows))
    residuals = rows.outcome - rows.treatment * rows.estimate_effect_offset()
    # The scale depends on the treatment too, so that one that multiplies has no effect on the rate.
    terms = np.vstack([data.nuisance, rows.treatment], dtype=np.float32)
    values = residuals * np.exp(-fit_log_scale(terms, residuals).fitted)
    is_event = winsorise_values(values, compute_clip_threshold(len(rows))) != values
    return np.where(is_event, residuals, 0)


def compute_undetected_variance(rows: Residuals, events: Floats) -> float:
    """Return the variance of an effect on `events` that is confined to a subgroup.

    Events are too few to rule one out, however precisely the other outcomes give the effect.
    """
    loadings = rows.weights * rows.treatment
    variance = np.average(events**2, weights=rows.weights) * (loadings @ loadings)
    return float(variance / (loadings @ rows.treatment or 1) ** 2 / _SUBGROUP_FRACTION)


def _test_association(data: RegressionData, events: Floats) -> float:
    """Return the absolute cluster-robust z-score, overall or in the strongest interaction.

    One event, however large, gives about 1.
    """
    rows, terms = data.rows, data.nuisance - data.nuisance.mean(axis=1, keepdims=True)
    scores = rows.weights * rows.treatment * (events - np.average(events, weights=rows.weights))
    products = np.vstack([np.ones(len(rows)), terms], dtype=np.float32) * scores.astype(np.float32)
    if rows.cluster is not None:  # The rows are sorted by cluster.
        products = np.add.reduceat(products, np.flatnonzero(np.diff(rows.cluster, prepend=-1)), 1)
    squares = products.sum(axis=1) ** 2 / (np.einsum("ij,ij->i", products, products) + 1e-30)
    squares[1:] -= 2 * np.log(len(squares))  # for the choice among the terms
    return float(np.sqrt(squares.max()))
