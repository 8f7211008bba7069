"""Nuisance learners for the arm and the outcome: a constant, two ridges and boosted trees.

Large data is subsampled. The bias of a doubly robust estimate is the product of the two models'
errors, which falls like 1 / (sample size). A sample size proportional to sqrt(n) therefore keeps
the bias proportional to the standard error.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from lite_ext.data.folds import Split
from lite_ext.data.sample import Sample
from lite_ext.inference.ramps import Floats32
from lite_ext.inference.ridges import apply_affine, fit_arm_ridge, fit_outcome_ridge
from lite_ext.inference.terms import NuisanceTerms
from lite_ext.inference.trees import Trees
from lite_ext.utils.arrays import Codes, Floats, Matrix, iter_chunks, select_own_arm
from lite_ext.utils.threads import map_in_threads

N_LEARNERS = 4

_MIN_SAMPLE_ROWS, _ROWS_PER_SQRT_N = 10_000, 40  # the sample size is max(10,000, 40 sqrt(n))
# Histogram bins. More cost time, so only a column with detected nonlinearity exceeds the minimum.
_MIN_BINS, _MAX_BINS = 31, 1023
# Boosting rounds grow like sqrt(rows) within these bounds, trading time against underfitting.
_MIN_ROUNDS, _MAX_ROUNDS = 20, 60
_MIN_MULTICLASS_ROUNDS = 5  # after dividing the rounds among the arms
# Small, regularised trees, as they fit only a ridge's residuals; deterministic on one thread.
_LIGHTGBM_PARAMETERS = {
    "learning_rate": 0.15,
    "num_leaves": 8,
    "min_data_in_leaf": 10,
    "lambda_l2": 5.0,
    "max_delta_step": 3.0,
    "bin_construct_sample_cnt": 6000,  # Sorting all rows would take longer than the boosting.
    "num_threads": 1,
    "force_col_wise": True,
    "deterministic": True,
    "verbosity": -1,
}


@dataclass(frozen=True, eq=False)
class Learners:
    """Maps features to each learner's predictions, of shape (n, N_LEARNERS, K).

    An outcome model predicts E[y | x, arm = k]. An arm model predicts log(P(k | x) / P(k)), which
    is invariant to the arm frequencies of the training sample.
    """

    terms: NuisanceTerms
    constant: Floats  # (K,)
    plain: Floats  # (features + 1, K): a ridge on all features, with the intercepts last
    curved: Floats  # the same on the expanded terms
    trees: str  # in LightGBM's text format; fitted to the residuals of `curved`
    unit: float | None  # the scale of the trees' target; None for an arm model

    @classmethod
    def fit_arm(cls, sample: Sample, fold: "TrainingFold") -> Self:
        if sample.arm_correlation:  # Correlated arms reduce the effective sample size.
            weights = sample.design.unit_weights
            design_effect = 1 + sample.arm_correlation * (len(sample) * (weights @ weights) - 1)
            fold = replace(fold, weight=fold.weight / design_effect)
        counts = np.bincount(fold.arm, fold.weight, fold.n_arms)
        offset = np.log(counts.clip(1e-9) / counts.sum())
        plain, curved = fold.fit_ridges(
            lambda x, i: fit_arm_ridge(x, fold.arm[i], fold.weight[i], offset)
        )
        initial = fold.predict_ridge(curved) + offset
        # A multiclass round grows one tree per arm.
        options: dict[str, Any] = {"objective": "multiclass", "num_class": fold.n_arms}
        if fold.n_arms == 2:
            options, initial = {"objective": "binary"}, initial[:, 1] - initial[:, 0]
        rounds = max(fold.rounds * 2 // fold.n_arms, _MIN_MULTICLASS_ROUNDS)
        trees = fold.fit_trees(fold.inputs, fold.arm, initial, rounds, **options)
        return cls(fold.terms, 0 * offset, plain, curved, trees, None)

    @classmethod
    def fit_outcome(cls, fold: "TrainingFold") -> Self:
        totals = np.bincount(fold.arm, fold.weight, fold.n_arms)
        means = np.bincount(fold.arm, fold.weight * fold.y, fold.n_arms) / totals.clip(1e-9)
        constant = np.where(totals > 0, means, fold.y.mean())
        plain, curved = fold.fit_ridges(
            lambda x, i: fit_outcome_ridge(x, fold.y[i], fold.arm[i], fold.weight[i], constant)
        )
        residuals = fold.y - select_own_arm(fold.predict_ridge(curved), fold.arm)
        unit, inputs = float(residuals.std()), np.c_[fold.inputs, fold.arm.astype(np.float32)]
        trees = fold.fit_trees(inputs, residuals / (unit or 1), None, fold.rounds, objective="l2")
        return cls(fold.terms, constant, plain, curved, trees, unit)

    def __call__(self, matrix: Matrix) -> Floats:
        inputs = self.terms.build_inputs(matrix)
        result = np.empty((len(inputs), N_LEARNERS, len(self.constant)))
        result[:, 0], result[:, 1] = self.constant, apply_affine(matrix, self.plain)
        result[:, 2] = result[:, 3] = apply_affine(self.terms.expand_inputs(inputs), self.curved)
        if self.unit is None:  # With two arms there is one logit, that of the last.
            logits = self._predict_trees(inputs)
            result[:, 3, -logits.shape[1] :] += logits
        else:
            inputs = np.pad(inputs, [(0, 0), (0, 1)])
            for arm in range(len(self.constant)):
                inputs[:, -1] = arm
                result[:, 3, arm] += self.unit * self._predict_trees(inputs)[:, 0]
        return result

    @cached_property
    def _predict_trees(self) -> Trees:
        return Trees.from_text(self.trees)


@dataclass(frozen=True, eq=False)
class TrainingFold:
    """One fold's training rows, and the terms that its arm and outcome models share."""

    matrix: Matrix
    y: Floats
    arm: Codes
    n_arms: int
    weight: Floats
    terms: NuisanceTerms

    @classmethod
    def from_sample(cls, sample: Sample, rows: Codes) -> Self:
        """Subsample the shuffled `rows` with one limit per arm, which keeps rare arms whole."""
        n_arms, weight = len(sample.arms), sample.design.fitting_weight
        if weight is not None:
            rows = rows[weight[rows] > 0]
        budget = max(_MIN_SAMPLE_ROWS, int(_ROWS_PER_SQRT_N * len(sample) ** 0.5))
        if len(rows) > budget:
            arm = sample.arm[rows]
            rows = np.concatenate([rows[arm == k][: budget // n_arms] for k in range(n_arms)])
        rows = np.sort(rows)
        matrix, y, arm = sample.covariates[rows], sample.fitting_y[rows], sample.arm[rows]
        weight = np.ones(len(rows)) if weight is None else weight[rows] / weight[rows].mean()
        return cls(matrix, y, arm, n_arms, weight, NuisanceTerms.fit(matrix, y, arm))

    @cached_property
    def inputs(self) -> Floats32:
        return self.terms.build_inputs(self.matrix)

    def predict_ridge(self, coefficients: Floats) -> Floats:
        """In chunks, because the expanded terms of all rows would be the fit's largest array."""
        chunks = (self.inputs[rows] for rows in iter_chunks(len(self.y), len(coefficients) * 4))
        return np.vstack([apply_affine(self.terms.expand_inputs(x), coefficients) for x in chunks])

    @property
    def rounds(self) -> int:
        return int(np.clip(np.sqrt(len(self.y)) / 2, _MIN_ROUNDS, _MAX_ROUNDS))

    def fit_ridges(self, fit: Callable[[Matrix, slice], Floats]) -> list[Floats]:
        """Fit one ridge on all features and one on the terms. Both need fewer rows than trees."""
        rows = slice(None, None, -(-len(self.y) // _MIN_SAMPLE_ROWS))
        return [
            fit(x, rows) for x in (self.matrix[rows], self.terms.expand_inputs(self.inputs[rows]))
        ]

    def fit_trees(self, inputs: Any, target: Any, initial: Any, rounds: int, **options: Any) -> str:
        """Boost from the raw scores `initial`, or None, and return the model as text."""
        import lightgbm

        # A discontinuity inside a bin causes a bias, which must shrink with the standard error.
        bins = np.full(inputs.shape[1], _MIN_BINS)
        bins[self.terms.curved] = np.clip(4 * len(target) ** 0.5, _MIN_BINS, _MAX_BINS)
        bins[self.inputs.shape[1] :] = self.n_arms + 1  # the arm itself, if it is an input
        params = _LIGHTGBM_PARAMETERS | options | {"max_bin_by_feature": bins.tolist()}
        data = lightgbm.Dataset(
            inputs, target, weight=self.weight, init_score=initial, params=params
        )
        booster = lightgbm.train(params, data, rounds, keep_training_booster=True)
        return str(booster.model_to_string())


def prepare_folds(sample: Sample, splits: Sequence[Split]) -> list[TrainingFold]:
    return map_in_threads(lambda split: TrainingFold.from_sample(sample, split.training), splits)
