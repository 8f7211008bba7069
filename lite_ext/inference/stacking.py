"""Stacking: convex weights for candidate models, from their out-of-fold predictions."""

__lazy_modules__ = ["scipy"]

import numpy as np
from scipy import optimize, special

from lite_ext.data.design import Design
from lite_ext.utils.arrays import Codes, Floats

# Scales each learner's deviation from the constant model before stacking, so that a convex
# combination can undo excessive shrinkage. This replaces tuning of the penalties.
EXTRAPOLATION_FACTOR = 1.5

_BOOTSTRAP_COUNT, _BLOCK_COUNT = 20, 64  # trade time against the noise of the weights
_MAX_NEWTON_STEPS, _NEWTON_TOLERANCE = 8, 0.02  # loose, as the bootstrap takes one more step
_NEWTON_DAMPING = 0.7  # a full step can overshoot if an arm is rare
_MIN_PROBABILITY = 1e-4  # bounds the working residuals


def fit_stacking_weights(errors: Floats, design: Design, rng: np.random.Generator) -> Floats:
    """Return the convex weights with least squared error, from `errors` (n, candidates, ...).

    They are averaged over a Bayesian bootstrap of blocks of whole clusters, so statistically
    indistinguishable candidates get similar weights.
    """
    if design.fitting_weight is not None:
        errors = (errors.T * np.sqrt(design.fitting_weight)).T
    block = (np.arange(len(errors)) if design.cluster is None else design.cluster) % _BLOCK_COUNT
    ends = np.bincount(block, minlength=_BLOCK_COUNT).cumsum()
    ordered = errors[block.astype(np.uint8).argsort(kind="stable")]
    grams = [_compute_gram(x.swapaxes(0, 1)) for x in np.split(ordered, ends[:-1])]
    resampled = np.tensordot(rng.exponential(size=(_BOOTSTRAP_COUNT, _BLOCK_COUNT)), grams, 1)
    return np.asarray(np.mean([_minimise_on_simplex(gram) for gram in resampled], axis=0))


def fit_logit_weights(
    logits: Floats, arm: Codes, design: Design, rng: np.random.Generator
) -> Floats:
    """Return stacking weights for the log loss of `logits` (n, candidates, K), by Newton's method.

    To second order about any weights, the log loss is a squared error in working residuals.
    """
    row_weight = design.weights if design.fitting_weight is None else design.fitting_weight
    # NumPy reduces over a short axis quickly only if the rows are the contiguous one.
    logits = np.ascontiguousarray(logits.transpose(1, 2, 0))
    observed = arm == np.arange(logits.shape[1])[:, None]
    weights = np.full(len(logits), 1 / len(logits))
    for _ in range(_MAX_NEWTON_STEPS):
        mixed = np.tensordot(weights, logits, 1)
        probability = special.softmax(mixed, axis=0).clip(_MIN_PROBABILITY)
        errors = logits - mixed
        errors -= np.einsum("jki,ki->ji", errors, probability)[:, None]
        errors *= (root := np.sqrt(probability))
        errors += (probability - observed) / root
        gram = _compute_gram(errors * np.sqrt(row_weight))
        step = _minimise_on_simplex(gram) - weights
        weights += _NEWTON_DAMPING * step
        if np.abs(step).max() < _NEWTON_TOLERANCE:
            break
    return fit_stacking_weights(errors.transpose(2, 0, 1), design, rng)


def _compute_gram(errors: Floats) -> Floats:
    """`errors` is (candidates, ...)."""
    by_candidate = errors.reshape(len(errors), -1).astype(np.float64, copy=False)
    return by_candidate @ by_candidate.T


def _minimise_on_simplex(gram: Floats) -> Floats:
    """Minimise w' G w on the simplex, by rescaling the NNLS solution of w' G w + (1 - sum w)^2."""
    count = len(gram)
    gram = gram / (np.trace(gram) or 1) + 1e-11 * np.eye(count)
    system = np.vstack([np.linalg.cholesky(gram).T, np.ones(count)])
    solution = optimize.nnls(system, np.eye(count + 1)[-1], maxiter=100 * count)[0]
    return np.asarray(solution / solution.sum())
