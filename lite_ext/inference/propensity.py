"""Propensity scores, known or estimated, and the overlap between the arms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from scipy import special

from lite_ext.data.folds import OutOfFold, Split
from lite_ext.data.sample import Sample
from lite_ext.inference.learners import N_LEARNERS, Learners, TrainingFold, prepare_folds
from lite_ext.inference.stacking import EXTRAPOLATION_FACTOR, fit_logit_weights
from lite_ext.utils.arrays import Codes, Floats, Mask, Matrix
from lite_ext.utils.threads import map_in_threads

# Both are relative to an arm's marginal probability, so that a rare arm in a trial is not mistaken
# for poor overlap. With two equal arms they are propensities of 0.01 and 0.05.
_PROPENSITY_FLOOR, _OVERLAP_THRESHOLD = 0.02, 0.1

_MAX_ROW_WEIGHT = 0.005  # one row's inverse-propensity weight, as a fraction of the total
_MAX_UNSUPPORTED_FRACTION = 0.02  # of rows; the tail of any smooth propensity has some
_MAX_STACKING_CELLS = 200_000  # rows times arms; bounds the time of fitting the stacking weights
_MIN_SINGLE_FOLD_ROWS = 5000  # from here one fold's learners predict new rows well enough; else two
_CALIBRATION_STEPS = 5  # fixed-point iterations for the intercept


@dataclass(frozen=True, eq=False)
class PropensityModel:
    """Maps features to propensities (n, K)."""

    folds: tuple[Learners, ...]  # empty if the propensity is known and constant
    mix: Floats  # the stacking weights of the learners' logits
    intercept: Floats
    floor: Floats  # the minimum propensity per arm, which bounds inverse-propensity weights

    def __call__(self, matrix: Matrix) -> Floats:
        logits = np.zeros((matrix.shape[0], N_LEARNERS, len(self.intercept)))
        for learners in self.folds:
            logits += learners(matrix) / len(self.folds)
        return self.to_probabilities(logits)

    def to_probabilities(self, logits: Floats) -> Floats:
        mixed = np.einsum("ijk,j->ki", logits, self.mix, order="C") + self.intercept[:, None]
        propensity = np.maximum(special.softmax(mixed, axis=0), self.floor[:, None])
        return np.asarray(propensity / propensity.sum(axis=0)).T


@dataclass(frozen=True, eq=False)
class Overlap:
    """The trimming rule: the propensities at which a row is comparable across all arms."""

    min_propensity: Floats  # for each arm
    max_variance: float  # of a row's AIPW scores, in noise variances: the sum of 1 / propensity

    @classmethod
    def fit(cls, propensity: Floats, *, known: bool) -> Self:
        """Require a propensity of at least a tenth of each arm's marginal probability.

        A smaller estimate may be a true zero. A `known` propensity is exact, so it is too small
        only if its inverse would also let one row dominate an average. Under poor overlap the
        marginal rows are trimmed too, to the subset whose average effect has the least variance.
        """
        threshold = _OVERLAP_THRESHOLD * propensity.mean(axis=0)
        if known:
            threshold = np.minimum(threshold, 1 / (_MAX_ROW_WEIGHT * len(propensity)))
        overlap = cls(threshold, np.inf)
        supported = overlap.has_support(propensity)
        if not (supported.any() and is_overlap_poor(supported)):
            return overlap
        ordered = np.sort((1 / propensity[supported]).sum(axis=1))
        best = np.argmin(ordered.cumsum() / np.arange(1.0, len(ordered) + 1) ** 2)
        # A row improves precision up to twice the mean variance, so new rows may reach that bound.
        return cls(threshold, float(max(ordered[best], 2 * ordered[: best + 1].mean())))

    def has_support(self, propensity: Floats) -> Mask:
        return np.asarray((propensity >= self.min_propensity).all(axis=1))

    def is_comparable(self, propensity: Floats) -> Mask:
        variance = (1 / propensity.clip(1e-300)).sum(axis=1)
        return np.asarray(self.has_support(propensity) & (variance <= self.max_variance))


@dataclass(frozen=True, eq=False)
class PropensityFit:
    """A sample's propensities, the model that predicts them, and the trimming rule."""

    propensity: Floats  # (n, K): known, or else out of fold
    model: PropensityModel
    overlap: Overlap

    @classmethod
    def fit(
        cls,
        sample: Sample,
        splits: Sequence[Split],
        rng: np.random.Generator,
        folds: Sequence[TrainingFold] = (),
    ) -> Self:
        """`folds` are those of `prepare_folds`, if the caller has them."""
        known = sample.known_propensity
        if known is not None and (known == known[0]).all():
            mix = np.zeros(N_LEARNERS)
            model, propensity = PropensityModel((), mix, np.log(known[0]), 0 * known[0]), known
        else:
            model, propensity = cross_fit_propensity(sample, splits, rng, folds)
        propensity = propensity if known is None else known
        return cls(propensity, model, Overlap.fit(propensity, known=known is not None))

    def take(self, rows: Codes) -> Self:
        return replace(self, propensity=self.propensity[rows])


def cross_fit_propensity(
    sample: Sample,
    splits: Sequence[Split],
    rng: np.random.Generator,
    folds: Sequence[TrainingFold] = (),
) -> tuple[PropensityModel, Floats]:
    """Return the stacked model and its out-of-fold propensities (n, K)."""
    fitted = map_in_threads(
        partial(Learners.fit_arm, sample), folds or prepare_folds(sample, splits)
    )
    n_rows, n_arms = len(sample), len(sample.arms)
    logits = OutOfFold(
        fitted,
        lambda learners, rows: learners(sample.covariates[rows]).astype(np.float32),
        splits,
        _MAX_STACKING_CELLS // n_arms,
    )
    rates = np.bincount(sample.arm, sample.design.fitting_weight) / n_rows
    rows, subset, design = logits.rows, logits.predictions, sample.design.take(logits.rows)
    extrapolated = EXTRAPOLATION_FACTOR * subset + np.log(rates)
    mix = EXTRAPOLATION_FACTOR * fit_logit_weights(extrapolated, sample.arm[rows], design, rng)
    kept_folds = tuple(fitted[: 1 if n_rows >= _MIN_SINGLE_FOLD_ROWS else 2])
    model = PropensityModel(kept_folds, mix, np.log(rates), 0 * rates)
    for _ in range(_CALIBRATION_STEPS):  # The mean propensity must match each arm's rate.
        expected = np.average(model.to_probabilities(subset), axis=0, weights=design.fitting_weight)
        model = replace(model, intercept=model.intercept + np.log(rates / expected))
    model = replace(model, floor=_PROPENSITY_FLOOR * rates)
    return model, logits.map_predictions(lambda values, _: model.to_probabilities(values))


def is_overlap_poor(comparable: Mask) -> bool:
    """Return whether more than `_MAX_UNSUPPORTED_FRACTION` of the rows are not `comparable`."""
    return bool(np.count_nonzero(~comparable) > _MAX_UNSUPPORTED_FRACTION * len(comparable))
