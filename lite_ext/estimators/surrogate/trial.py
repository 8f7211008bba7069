"""Long-term effects from a trial's short-term outcomes, with an encoder fitted on history."""

import copy
import warnings
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import clone, is_regressor
from sklearn.frozen import FrozenEstimator

from lite_ext.data.columns import Table, as_numbers, as_table, take_rows
from lite_ext.data.folds import predict_out_of_fold
from lite_ext.data.sample import Sample
from lite_ext.estimators.arms import ArmModel
from lite_ext.estimators.lite import LITE
from lite_ext.estimators.surrogate import assumptions
from lite_ext.estimators.surrogate.encoder import SurrogateEncoder
from lite_ext.estimators.surrogate.final_stage import RidgeStage, compute_effective_weights
from lite_ext.estimators.surrogate.index import build_index_terms
from lite_ext.inference.diagnostics import Diagnostic, diagnose_overlap, emit_warnings
from lite_ext.inference.effect_stage import ERROR_TO_ENSEMBLE_VARIANCE, EffectStage
from lite_ext.inference.estimates import Estimates
from lite_ext.inference.missing import complete_outcome
from lite_ext.inference.population import Population
from lite_ext.inference.propensity import PropensityFit
from lite_ext.inference.study import FOLD_COUNT, Study
from lite_ext.utils import settings
from lite_ext.utils.arrays import (
    Codes,
    Floats,
    Mask,
    Matrix,
    iter_chunks,
    subsample_rows,
    subtract_control,
    to_dense,
)
from lite_ext.utils.devices import Device
from lite_ext.utils.threads import map_in_threads, use_pool

_MAX_CHECKED_ROWS = 50_000  # bounds the time of the assumptions' checks
_MIN_STAGE_ROWS = (
    150  # In a smaller trial the effect stage adds more variance than it removes bias.
)


@dataclass(frozen=True, eq=False)
class Trial:
    """A trial's validated rows, with the encoder's outputs for them."""

    sample: Sample  # with the trial's own features, and the pseudo-outcome as its y
    phi: Floats
    secondary: Floats  # standardised secondary outcomes
    baseline: Floats  # the index that the history expects from X alone
    by_member: Floats  # (n, members): the index
    known: Mask  # whether the long-term outcome is observed
    is_supported: Mask  # whether its probability of being observed is large enough to weight by

    def take(self, rows: Codes) -> Self:
        sample, *columns = vars(self).values()
        return type(self)(sample.take(rows), *(column[rows] for column in columns))


class SurrogateCATE(ArmModel):
    """Each person's effect on a long-term outcome that the trial need not have measured yet.

    `checks_` says in plain words which assumptions held, failed or could not be checked.

    Args:
        encoder: A fitted `SurrogateEncoder`.
        final_stage: None for the effect stage that `LITE` has, which here starts from Bayesian
            ridge regressions on phi; a scikit-learn regressor for a T-learner on phi; or a `LITE`.
        control: The control arm's label. 0/1, 0..K-1 and booleans need none.
        device: Where a `LITE` final stage trains, if not on its own device.
    """

    __metadata_request__fit: ClassVar = {"treatment": True}
    __metadata_request__score: ClassVar = {"treatment": True}

    def __init__(
        self,
        encoder: SurrogateEncoder | FrozenEstimator,
        *,
        final_stage: Any = None,
        control: Any = None,
        device: Device | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.encoder = encoder
        self.final_stage = final_stage
        self.control = control
        self.device = device
        self.random_state = random_state

    def __sklearn_clone__(self) -> Self:
        """A clone keeps the fitted encoder, which was learned from other data."""
        given = self.get_params(deep=False)
        return type(self)(given.pop("encoder"), **clone(given, safe=False))

    def fit(
        self,
        X: Any,
        secondary: Any,
        treatment: Any,
        y: Any = None,
        propensity: Any = None,
        sample_weight: Any = None,
        clusters: Any = None,
        strata: Any = None,
    ) -> Self:
        """Fit the effects.

        Args:
            X: (n, p) covariates, as in the history.
            secondary: (n, q) secondary outcomes, as in the history but complete.
            treatment: (n,) each row's arm.
            y: (n,) the long-term outcome, with NaN where it is not known. Any that is given is
                used, so that the result stays right where surrogacy fails.
            propensity, sample_weight, clusters, strata: As for `LITE.fit`.

        Returns:
            This estimator, fitted.

        Raises:
            TypeError: `encoder` or `final_stage` is not of a supported type.
            ValueError: An input is invalid, its columns differ from the history's, or there is no
                `y` and the secondary outcomes explain too little of it.
        """
        design = {"weights": sample_weight, "clusters": clusters, "propensity": propensity}
        trial = self.make_trial(
            X, secondary, treatment, y, control=self.control, strata=strata, **design
        )
        study = self.fit_sample(trial)
        emit_warnings(study.diagnose(), diagnose_overlap(study))
        return self

    def make_trial(self, X: Any, secondary: Any, treatment: Any, y: Any, **options: Any) -> Trial:
        """The rows for `fit_sample`. The `options` are those of `Sample.from_inputs`."""
        encoder = self._get_encoder()
        table, index = encoder.features_.encoding.align(as_table(X)), encoder.index_
        standardized, parts = encoder._standardize_secondary(secondary, table), []
        for rows in iter_chunks(len(standardized), 256):
            matrix = encoder.features_.transform(take_rows(table, rows))
            phi, baseline = index.encode(matrix)
            parts.append((phi, baseline, index.predict_by_member(matrix, phi, standardized[rows])))
        phi, baseline, by_member = map(np.concatenate, zip(*parts, strict=True))

        predicted = by_member.mean(axis=1)
        long_term = (
            predicted * np.nan
            if y is None
            else as_numbers(y, "outcome", table=table, allow_missing=True)
        )
        known, is_supported = ~np.isnan(long_term), np.ones(len(long_term), bool)
        # The history's features omit what only the trial has, such as a new site. A level
        # that is rare in a small trial is no cause for a warning, since the encoder may know it.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            sample = Sample.from_inputs(
                table, np.where(known, long_term, predicted), treatment, **options
            )
        sample = replace(sample, is_predicted=not known.any())
        if known.any() and not known.all():
            rng = settings.make_rng(self.random_state)
            residual, is_supported = complete_outcome(
                sample, long_term - predicted, np.hstack([phi, standardized]), rng
            )
            sample = replace(sample, y=predicted + residual)
        return Trial(sample, phi, standardized, baseline, by_member, known, is_supported)

    @use_pool()
    def fit_sample(self, trial: Trial, propensity_fit: PropensityFit | None = None) -> Study:
        """As `LITE.fit_sample`."""
        stage = self.final_stage
        if not (stage is None or isinstance(stage, LITE) or _is_regressor(stage)):
            raise TypeError(f"final_stage must be None, a regressor or a LITE, not {stage!r}")
        # All is fitted on a copy, so that an error leaves this model as it was.
        fitted = copy.copy(self)
        fitted.encoder_ = copy.copy(self._get_encoder())
        study = fitted._fit_in_place(trial, propensity_fit)
        self.__dict__.update(fitted.__dict__)
        return study

    def score(
        self,
        X: Any,
        secondary: Any,
        treatment: Any,
        y: Any = None,
        sample_weight: Any = None,
        clusters: Any = None,
    ) -> float:
        """As `LITE.score`, with `pseudo_outcome` as the outcome, so it depends on the encoder.

        Args:
            X: (n, p) covariates, with the columns of the training data.
            secondary: (n, q) secondary outcomes.
            treatment: (n,) each row's arm.
            y: (n,) the long-term outcome, with NaN where it is not known.
            sample_weight: (n,) non-negative sampling weights.
            clusters: (n,) cluster labels.

        Returns:
            The gain over a constant effect. Higher is better.
        """
        outcome = self.pseudo_outcome(X, secondary, treatment, y)
        design = {"weights": sample_weight, "clusters": clusters}
        return self._compute_score(self._make_scoring_sample(X, outcome, treatment, **design))

    def pseudo_outcome(self, X: Any, secondary: Any, treatment: Any, y: Any = None) -> Floats:
        """What the final stage regresses: the index, corrected by `y` where that is known."""
        self._get_features()
        if y is None:
            return self._get_encoder().surrogate_index(X, secondary)
        return self.make_trial(X, secondary, treatment, y, control=self.arms_[0]).sample.y

    def estimate_secondary_effects(self, trial: Trial, study: Study) -> pd.DataFrame:
        """Each arm's effect on each secondary outcome of the `trial` that gave `study`."""
        encoder = self._get_encoder()
        values = trial.secondary * encoder.index_.spread[:-1]
        frame = pd.DataFrame(values, columns=encoder.secondary_names_)
        return assumptions.estimate_secondary_effects(study, frame)

    def _get_encoder(self) -> SurrogateEncoder:
        given = self.encoder
        encoder = given.estimator if isinstance(given, FrozenEstimator) else given
        if not isinstance(encoder, SurrogateEncoder):
            raise TypeError(f"encoder must be a SurrogateEncoder, not {type(encoder).__name__}")
        encoder._get_features()
        return encoder

    def _fit_in_place(self, trial: Trial, propensity_fit: PropensityFit | None) -> Study:
        rng, sample = settings.make_rng(self.random_state), trial.sample
        y, arm, covariates = sample.fitting_y, sample.arm, sample.covariates
        self.arms_, self.features_ = sample.arms, self.encoder_.features_
        self.trial_features_ = covariates.features

        rows = subsample_rows(len(y), _MAX_CHECKED_ROWS)
        outcomes = np.column_stack([trial.secondary[rows], y[rows] / (y.std() or 1)])
        self.missed_ = assumptions.find_missed_columns(
            covariates[rows], trial.phi[rows], outcomes, arm[rows]
        )
        features = self._select_features(covariates.matrix, trial.phi)

        residual = y - trial.baseline
        effective_weight = compute_effective_weights(sample.design, residual, arm)

        def fit_ridge(rows: Any) -> RidgeStage:
            return RidgeStage.fit(
                features[rows], residual[rows], arm[rows], len(sample.arms), effective_weight[rows]
            )

        splits = sample.make_splits(FOLD_COUNT, rng)
        held_out = predict_out_of_fold(
            map_in_threads(fit_ridge, [split.training for split in splits]),
            lambda stage, rows: stage.predict_outcomes(features[rows]),
            splits,
        )
        held_out = held_out + trial.baseline[:, None]
        study = Study.cross_fit(sample, rng, splits, held_out, propensity_fit)
        if not trial.known.any():
            effects = self.estimate_secondary_effects(trial, study)
            assumptions.require_relevance(self.encoder_.index_, effects)
        self.ridge_ = fit_ridge(slice(None))
        self.stage_: Any = None
        if self.final_stage is not None:
            self.stage_ = self._fit_stage(features, study, rng)
        elif len(y) >= _MIN_STAGE_ROWS:
            ensemble_variance = (
                self.ridge_.predict_effect_variance(features[rows]).mean(axis=0)
                / ERROR_TO_ENSEMBLE_VARIANCE
            )
            matrix = _stack_features(trial.phi, covariates.matrix)
            self.stage_ = EffectStage.fit(
                study, matrix, ensemble_variance, rng, external_baseline=True
            ).reconcile(study, matrix)

        # Weights (n, K-1) whose product with a column is each arm's effect on it.
        row_weights = sample.design.weights[:, None] / len(y)
        weights = (
            np.column_stack([study.compute_ipw(k) for k in range(1, len(sample.arms))])
            * row_weights
        )
        index_variance = self._compute_index_variance(trial, weights, levels_cancel=True)
        self.index_variance_ = index_variance * (not trial.known.any())
        study = replace(study, index_variance=self.index_variance_)
        self.average_, self.population_ = study.average, Population.from_study(study)

        effect_bias = control_bias = None
        if trial.known.any():
            effect_bias, control_bias = self._estimate_index_bias(trial, study)
            effect_bias = effect_bias.add_variance(index_variance)
        missed = dict.fromkeys(covariates.features.sources[self.missed_].tolist())
        self.checks_ = (
            assumptions.check_overlap(study),
            self._check_range(
                covariates.get_table_rows(rows), trial.phi[rows], trial.secondary[rows]
            ),
            assumptions.check_sufficiency(covariates.features.names[list(missed)].tolist()),
            assumptions.check_index_bias("surrogacy", effect_bias),
            assumptions.check_index_bias("comparability", control_bias),
            *[assumptions.check_follow_up(trial.is_supported)] * bool(0 < trial.known.mean() < 1),
        )
        return study

    def _estimate_index_bias(self, trial: Trial, study: Study) -> tuple[Estimates, Estimates]:
        """The outcome less the index: each arm's effect on that, and its mean in the control."""
        residual, design = study.y - trial.by_member.mean(axis=1), study.design
        inverse = (study.arm[:, None] == np.arange(len(study.arms))) / study.propensity.clip(1e-12)
        inverse /= design.mean(inverse)
        means = design.mean(inverse * residual[:, None])
        scores = means + inverse * (residual[:, None] - means)
        control = inverse[:, :1] * design.weights[:, None] / len(residual)
        variance = self._compute_index_variance(trial, control, levels_cancel=False)
        effect, level = (
            Estimates.mean(x, design) for x in (subtract_control(scores), scores[:, :1])
        )
        return effect, level.add_variance(variance)

    def _check_range(self, table: Any, phi: Floats, standardized: Floats) -> Diagnostic:
        matrix, categories = self.features_.transform(table), self.features_.encoding.categories
        values = np.hstack([phi, standardized, *([] if sparse.issparse(matrix) else [matrix])])
        new = np.zeros(len(values), bool)
        for category in categories:
            new |= category.is_unfamiliar(pd.DataFrame(table).iloc[:, category.column])
        return assumptions.check_range(values, self.encoder_.index_.limits, new)

    def _compute_index_variance(
        self, trial: Trial, weights: Floats, *, levels_cancel: bool
    ) -> Floats:
        means = weights.T @ build_index_terms(trial.phi, trial.secondary)
        if levels_cancel:  # Treatment moves S alone, so any other difference is the trial's noise.
            means[:, : -trial.secondary.shape[1]] = 0
        return np.asarray(
            self.encoder_.index_.compute_contrast_variance(means, weights.T @ trial.by_member)
        )

    def _select_features(self, matrix: Any, phi: Floats) -> Floats:
        return np.hstack([phi, to_dense(matrix[:, self.missed_])])

    def _fit_stage(self, features: Floats, study: Study, rng: np.random.Generator) -> Any:
        stage, (y, arm, design) = clone(self.final_stage), (study.y, study.arm, study.design)
        seeds = [name for name in stage.get_params() if name.endswith("random_state")]
        stage.set_params(**dict.fromkeys(seeds, int(rng.integers(2**31))))
        if isinstance(stage, LITE):
            stage.set_params(control=None, device=self.device or stage.device)
            sample = Sample.from_inputs(features, y, arm)
            stage.fit_sample(replace(sample, design=design, known_propensity=study.propensity))
            return stage
        regressors = []
        for own in arm == np.arange(len(study.arms))[:, None]:
            weighted = {} if design.weight is None else {"sample_weight": design.weight[own]}
            regressors.append(clone(stage).fit(features[own], y[own], **weighted))
        return regressors

    def _predict_stage(self, features: Floats) -> Floats:
        if isinstance(self.stage_, LITE):
            return self.stage_.predict_outcomes(features)
        return np.column_stack([regressor.predict(features) for regressor in self.stage_])

    def _compute_outcomes(
        self, table: Table, matrix: Matrix, *, variance: bool
    ) -> tuple[Floats, Floats | None]:
        phi, baseline = self.encoder_.index_.encode(matrix)
        matrix = self.trial_features_.transform(table)
        features = self._select_features(matrix, phi)
        first = self.ridge_.predict_outcomes(features) + baseline[:, None]
        error = self.ridge_.predict_effect_variance(features) if variance else None
        if isinstance(self.stage_, EffectStage):
            matrix = _stack_features(phi, matrix)
            outcomes = self.stage_.predict_outcomes(matrix, first)
            if error is not None:
                error = self.stage_.predict_effect_variance(
                    matrix, first, error / ERROR_TO_ENSEMBLE_VARIANCE
                )
        else:  # A user's stage has the ridge's error, and its own departure from the ridge.
            outcomes = first if self.stage_ is None else self._predict_stage(features)
            error = None if error is None else error + subtract_control(outcomes - first) ** 2
        error = None if error is None else error + self.index_variance_
        return outcomes.clip(0, 1) if self.encoder_.index_.binary else outcomes, error

    @property
    def _effect_limit(self) -> float:
        return 1 if self.encoder_.index_.binary else np.inf


def _stack_features(phi: Floats, matrix: Matrix) -> Matrix:
    """The effect stage's features: phi omits effect modifiers, as the history is untreated."""
    if sparse.issparse(matrix):
        return sparse.hstack([sparse.csr_array(phi), matrix], "csr", np.float32)
    return np.hstack([phi, matrix], dtype=np.float32)


def _is_regressor(stage: Any) -> bool:
    return hasattr(stage, "__sklearn_tags__") and bool(is_regressor(stage))
