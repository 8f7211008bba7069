"""Cross-fitted outcome predictions: ridges and trees, stacked with any other candidates."""

from collections.abc import Sequence

import numpy as np

from lite_ext.data.folds import OutOfFold, Split
from lite_ext.data.sample import Sample
from lite_ext.inference.learners import Learners, TrainingFold, prepare_folds
from lite_ext.inference.ramps import Floats32
from lite_ext.inference.stacking import EXTRAPOLATION_FACTOR, fit_stacking_weights
from lite_ext.utils.arrays import Codes, Floats, iter_chunks
from lite_ext.utils.threads import map_in_threads

_MAX_STACKING_ROWS = 100_000  # bounds the time and memory of fitting the stacking weights
_CELLS_PER_ARM = 64  # the temporary values allowed per row and arm, which sets the chunk size


def cross_fit_outcomes(
    sample: Sample, splits: Sequence[Split], rng: np.random.Generator, other: Floats | None = None
) -> Floats:
    """Return out-of-fold E[y | x, arm = k], of shape (n, K). See `stack_outcomes` for `other`."""
    return stack_outcomes(
        sample, cross_fit_learners(sample, splits, prepare_folds(sample, splits)), rng, other
    )


def cross_fit_learners(
    sample: Sample, splits: Sequence[Split], folds: Sequence[TrainingFold]
) -> OutOfFold[Learners]:
    """The predictions are each learner's outcomes (n, learners, K), less the mean outcome."""
    centre = sample.fitting_y.mean()  # Centring preserves precision in float32.
    return OutOfFold(
        map_in_threads(Learners.fit_outcome, folds),
        lambda learners, rows: (learners(sample.covariates[rows]) - centre).astype(np.float32),
        splits,
        _MAX_STACKING_ROWS,
    )


def stack_outcomes(
    sample: Sample,
    learned: OutOfFold[Learners],
    rng: np.random.Generator,
    other: Floats | None = None,
) -> Floats:
    """Combine the predictions of `cross_fit_learners`.

    `other` is a further candidate's outcomes (n, K), with NaN in the rows that it did not hold
    out. The trees' predictions replace those entries.
    """
    centre = sample.fitting_y.mean()

    def stack_candidates(builtin: Floats32, rows: Codes) -> Floats:
        result = builtin.astype(np.float64)
        if other is not None:
            extra = np.where(np.isnan(other[rows]), builtin[:, -1], other[rows] - centre)
            result = np.concatenate([result, extra[:, None]], axis=1)
        constant = builtin[:, :1]
        return np.asarray(constant + EXTRAPOLATION_FACTOR * (result - constant) + centre)

    def compute_errors(chunk: slice) -> Floats:
        rows = learned.rows[chunk]
        candidates = stack_candidates(learned.predictions[chunk], rows)
        return candidates[np.arange(len(rows)), :, sample.arm[rows]] - sample.fitting_y[rows, None]

    chunks = list(iter_chunks(len(learned.rows), _CELLS_PER_ARM * len(sample.arms)))
    errors = np.concatenate(map_in_threads(compute_errors, chunks))
    weights = fit_stacking_weights(errors, sample.design.take(learned.rows), rng)
    outcomes = learned.map_predictions(
        lambda *chunk: np.einsum("ijk,j->ik", stack_candidates(*chunk), weights)
    )
    return outcomes.clip(0, 1, out=outcomes) if sample.binary else outcomes
