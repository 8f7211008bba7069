"""Ridge models of the outcome and the arm. Coefficients are (columns + 1, K), intercepts last."""

__lazy_modules__ = ["scipy", "scipy.sparse.linalg"]

from typing import Any

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.linalg import LinearOperator, cg

from lite_ext.utils.arrays import Codes, Floats, Matrix

# The prior variance of the linear predictor, in squared logits or noise variances: of the part that
# all arms share, and of an arm-specific part.
_SHARED_VARIANCE, _ARM_VARIANCE = 4.0, 0.5
_MAX_DIRECT_COLUMNS = 1000  # above it, conjugate gradients avoid forming the Gram matrix
_CG_TOLERANCE, _MAX_CG_STEPS = 1e-3, 200  # trade time against the accuracy of the slopes
_LOGISTIC_TOLERANCE = 6e-3  # the same for the logistic solver, relative to the rarest arm's rate


def apply_affine(design: Matrix, coefficients: Floats) -> Floats:
    slopes = coefficients[:-1].T.astype(np.float32, order="C")
    if sparse.issparse(design):
        return np.asarray(design @ slopes.T + coefficients[-1])
    # Unlike BLAS, this never starts threads of its own.
    return np.asarray(np.einsum("ij,kj->ki", design, slopes).T + coefficients[-1])


def fit_outcome_ridge(
    design: Matrix, y: Floats, arm: Codes, weight: Floats, means: Floats
) -> Floats:
    """Fit slopes that all arms share, then arm-specific slopes on the residuals.

    `means` (K,) are the arms' weighted mean outcomes. They alone predict an arm that has no rows.
    """
    variance, present = _sum_variances(design), np.unique(arm)
    groups = [np.flatnonzero(arm == k) for k in present]
    systems = [_build_normal_equations(design[rows], y[rows], weight[rows]) for rows in groups]
    _, grams, moments = zip(*systems, strict=True)
    penalty, arm_penalty = variance / _SHARED_VARIANCE, variance / _ARM_VARIANCE
    shared = _solve_ridge(sum(grams[1:], grams[0]), sum(moments[1:], moments[0]), penalty)
    result = np.vstack([np.zeros((design.shape[1], len(means))), means])
    for k, (centre, gram, moment) in zip(present, systems, strict=True):
        result[:-1, k] = shared + _solve_ridge(gram, moment - gram @ shared, arm_penalty)
        result[-1, k] -= centre @ result[:-1, k]
    return result


def fit_arm_ridge(design: Matrix, arm: Codes, weight: Floats, offset: Floats) -> Floats:
    """Fit a logistic ridge for the logits minus `offset` (K,), the log frequency of each arm."""
    result, (present, codes) = np.zeros((design.shape[1] + 1, len(offset))), np.unique_inverse(arm)
    if len(present) < 2:
        return result
    free = slice(1 if len(present) == 2 else 0, None)  # Of two arms, the first has a logit of zero.
    observed = codes == np.arange(len(present))[:, None]
    penalty = _sum_variances(design) / _SHARED_VARIANCE / weight.sum()
    weight, shape = (weight / weight.sum()).astype(np.float32), (len(result), len(present[free]))

    def compute_loss(flat: Floats) -> tuple[float, Floats]:
        coefficients, logits = flat.reshape(shape), np.zeros(observed.shape, np.float32)
        slopes = coefficients[:-1]
        logits[free] = (design @ slopes.astype(np.float32) + coefficients[-1]).T
        logits -= logits.max(axis=0)
        totals = (odds := np.exp(logits)).sum(axis=0)
        losses = weight * (np.log(totals) - (logits * observed).sum(axis=0))
        errors = (odds / totals - observed)[free] * weight
        gradient = np.vstack([design.T @ errors.T + penalty * slopes, errors.sum(axis=1)])
        return losses.sum(dtype=float) + penalty * np.vdot(slopes, slopes) / 2, gradient.ravel()

    # The gradient shrinks with the rarest arm's frequency, so the tolerance must too.
    options = {"gtol": _LOGISTIC_TOLERANCE * np.exp(offset[present].min()), "ftol": 0}
    start = np.zeros(shape).ravel()
    fit = optimize.minimize(compute_loss, start, jac=True, method="L-BFGS-B", options=options)
    result[:, present[free]] = fit.x.reshape(shape)
    result[-1, present] -= offset[present]
    return result


def _build_normal_equations(x: Matrix, y: Floats, weight: Floats) -> tuple[Floats, Any, Floats]:
    """Return the weighted column means, the centred Gram matrix, and X'y."""
    centre = x.T @ weight / weight.sum()
    moment = x.T @ (weight * (y - np.average(y, weights=weight)))
    if sparse.issparse(x) or x.shape[1] > _MAX_DIRECT_COLUMNS:

        def apply_gram(slopes: Floats) -> Any:
            return x.T @ (weight * (x @ slopes.astype(x.dtype) - centre @ slopes)).astype(x.dtype)

        return centre, LinearOperator((len(centre),) * 2, apply_gram, dtype=float), moment
    scaled = (x - centre.astype(x.dtype)) * np.sqrt(weight, dtype=x.dtype)[:, None]
    return centre, (scaled.T @ scaled).astype(np.float64), moment


def _solve_ridge(gram: Any, moment: Floats, penalty: float) -> Floats:
    if isinstance(gram, np.ndarray):
        return np.asarray(np.linalg.solve(gram + penalty * np.eye(len(gram)), moment))
    penalised = LinearOperator(gram.shape, lambda x: gram @ x + penalty * x, dtype=np.float64)
    return np.asarray(cg(penalised, moment, rtol=_CG_TOLERANCE, maxiter=_MAX_CG_STEPS)[0])


def _sum_variances(design: Matrix) -> float:
    """Return the variance of the linear predictor under independent standard normal slopes."""
    return max(float(((design * design).mean(axis=0) - design.mean(axis=0) ** 2).sum()), 1.0)
