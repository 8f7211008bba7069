"""LITE: Laplacian Individual Treatment Effect."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from lite_ext.data.columns import Table
from lite_ext.data.folds import Split
from lite_ext.data.sample import Covariates, Sample
from lite_ext.data.scaling import Features
from lite_ext.estimators import candidates, presets
from lite_ext.estimators.arms import ArmModel
from lite_ext.estimators.candidates import NetworkConfig
from lite_ext.estimators.ensemble import Blend, Ensemble
from lite_ext.estimators.networks import NetworkFit, TrainingData, fit_networks
from lite_ext.estimators.shrinkage import Shrinkage
from lite_ext.inference.diagnostics import diagnose_overlap, emit_warnings
from lite_ext.inference.effect_stage import EffectStage
from lite_ext.inference.nuisance import NuisanceModels
from lite_ext.inference.population import Population
from lite_ext.inference.propensity import PropensityFit
from lite_ext.inference.study import FOLD_COUNT, Study
from lite_ext.inference.survival import apply_censoring
from lite_ext.utils import settings
from lite_ext.utils.arrays import Codes, Floats, Matrix
from lite_ext.utils.devices import Device, resolve_device
from lite_ext.utils.threads import run_concurrently, use_pool

_CANDIDATE_COLUMNS = (
    *("trunk", "head", "alpha", "scale", "sparsity", "tie", "weight_decay", "learning_rate"),
    *("batch_size", "max_steps", "patience", "validate_every", "view", "growth"),
)
_MIN_FOLDS = 4  # With fewer, the nuisance models would lose too many training rows.
_PRESET_FOLDS = 10  # of which each member holds out several


@dataclass(frozen=True)
class CandidateResult:
    """A candidate's training result, and its weight in the blend."""

    config: NetworkConfig
    steps: int
    held_out_loss: float
    share: float


class LITE(ArmModel):
    """Each row's treatment effect, from a shared network with one head per arm.

    By default it trains several candidates on rotating folds, drops the poor ones early and blends
    the rest by held-out error; `candidates_` lists them. A second stage then fits the effect itself
    on out-of-fold residuals, and shrinks the networks' effect where those don't support it. A
    setting left at None is chosen for each candidate, and one that you give holds for all.

    Args:
        control: The control arm's label. 0/1, 0..K-1 and booleans need none.
        horizon: For a censored time, with `event` in `fit`: effects are on the mean of the time up
            to this one, which is the restricted mean survival time (RMST).
        preset: "ihdp", "news" or "simulation": the paper's method instead; see `from_paper`.
        n_members: Networks per candidate, each with its own held-out rows.
        trunk: The widths of the shared layers.
        head: The widths of each head's hidden layers.
        alpha: The weight of the Laplacian penalty.
        scale: Its kernel's width, as a multiple of the mean distance between rows.
        sparsity: The weight of the group lasso that switches inputs off.
        tie: How strongly the heads are drawn together, and so the effect towards a constant.
        weight_decay: The weight of a ridge penalty on all layers.
        learning_rate: Adam's initial step size.
        batch_size: The rows in one step.
        max_steps: The number of steps after which a network stops.
        patience: Early stopping: the steps without a lower held-out loss before a candidate stops.
        validate_every: The steps between two evaluations of the held-out loss.
        device: The torch device on which the networks train.
        random_state: The seed. One seed gives one result, whatever the number of threads.
    """

    __metadata_request__fit: ClassVar = {"treatment": True}
    __metadata_request__score: ClassVar = {"treatment": True}

    def __init__(
        self,
        *,
        control: Any = None,
        horizon: float | None = None,
        preset: str | None = None,
        n_members: int | None = None,
        trunk: Sequence[int] | None = None,
        head: Sequence[int] | None = None,
        alpha: float | None = None,
        scale: float | None = None,
        sparsity: float | None = None,
        tie: float | None = None,
        weight_decay: float | None = None,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        max_steps: int | None = None,
        patience: int | None = None,
        validate_every: int | None = None,
        device: Device = "cpu",
        random_state: int | None = 0,
    ) -> None:
        self.control = control
        self.horizon = horizon
        self.preset = preset
        self.n_members = n_members
        self.trunk = trunk
        self.head = head
        self.alpha = alpha
        self.scale = scale
        self.sparsity = sparsity
        self.tie = tie
        self.weight_decay = weight_decay
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_steps = max_steps
        self.patience = patience
        self.validate_every = validate_every
        self.device = device
        self.random_state = random_state

    @classmethod
    def from_paper(cls, preset: str, **given: Any) -> Self:
        """The paper's method and nothing more, with its "ihdp", "news" or "simulation" settings.

        X and y keep their units, and each member holds out 30% of the rows.

        Args:
            preset: The name of the paper's experiment.
            **given: Arguments of `LITE`, which override the preset's.

        Returns:
            An unfitted estimator.

        Raises:
            ValueError: `preset` is unknown, or a setting is invalid.
        """
        model = cls(preset=preset, **given)
        model._check_settings()
        return model

    def fit(
        self,
        X: Any,
        y: Any,
        treatment: Any,
        sample_weight: Any = None,
        propensity: Any = None,
        clusters: Any = None,
        strata: Any = None,
        event: Any = None,
    ) -> Self:
        """Fit the effects.

        Args:
            X: (n, p) covariates, measured before treatment: an array, sparse matrix or data frame.
            y: (n,) outcomes, continuous or 0/1.
            treatment: (n,) each row's arm.
            sample_weight: (n,) non-negative sampling weights.
            propensity: The known probability of each arm, as in a trial: (K,) or (n, K), control
                first. For two arms, also the probability of treatment: a number or (n,).
            clusters: (n,) labels of the groups whose rows are not independent, such as schools.
            strata: (n,) labels of the blocks within which the arms were randomised. Each block's
                propensity is computed from its rows.
            event: (n,) with `horizon`: 1 where `y` is the time of an event, and 0 where it is
                censored.

        Returns:
            This estimator, fitted.

        Raises:
            ValueError: An input or a setting is invalid, or every network diverged.
        """
        self._check_settings()
        design = {"weights": sample_weight, "clusters": clusters, "propensity": propensity}
        sample = Sample.from_inputs(X, y, treatment, control=self.control, strata=strata, **design)
        study = self.fit_sample(self._censor_sample(sample, y, event))
        emit_warnings(study.diagnose(), diagnose_overlap(study))
        return self

    @use_pool()
    def fit_sample(self, sample: Sample, propensity_fit: PropensityFit | None = None) -> Study:
        """Fit to a validated `sample`, reusing any `propensity_fit`, and return the cross-fit."""
        self._check_settings()
        if sample.follow_up and propensity_fit is None:  # Rows without an outcome have an arm too.
            rng = settings.make_rng(self.random_state)
            propensity_fit = PropensityFit.fit(sample, sample.make_splits(FOLD_COUNT, rng), rng)
        rng, features = settings.make_rng(self.random_state), sample.covariates.features
        features = features if self.preset is None else features.remove_scaling()
        observed = sample.observed
        blend, results, study = self._cross_fit(observed, features, propensity_fit, rng)
        study = replace(study, sample=sample)

        def fit_ensemble() -> Ensemble:
            if self.preset is not None:
                return Ensemble(blend, Shrinkage.create_identity(study), binary=False)
            stage = _fit_stage(study, blend, rng).reconcile(study, sample.covariates)
            return Ensemble(blend, stage, sample.binary)

        average, ensemble, population = run_concurrently(
            lambda: study.average, fit_ensemble, lambda: Population.from_study(study)
        )
        self.ensemble_: Ensemble = ensemble
        self.arms_, self.average_ = sample.arms, average
        self.features_, self.population_, self.candidate_results_ = features, population, results
        return study

    def restrict_to_modifiers(self, study: Study, covariates: Covariates) -> Study:
        if self.preset is not None:
            raise ValueError("effect_modifiers can't be used with a preset")
        rng, sample = (
            settings.make_rng(self.random_state),
            replace(study.sample, covariates=covariates),
        )
        trial = study.randomize_treatment(covariates, rng)
        blend, self.candidate_results_, simulated = self._cross_fit(
            trial, covariates.features, None, rng
        )
        study = replace(study, sample=sample, first_stage=simulated.first_stage)
        stage = _fit_stage(study, blend, rng).reconcile(study, covariates)
        propensity_fit = PropensityFit.fit(sample, sample.make_splits(FOLD_COUNT, rng), rng)
        self.population_ = Population.from_study(replace(study, propensity_fit=propensity_fit))
        self.features_, self.ensemble_ = covariates.features, Ensemble(blend, stage, sample.binary)
        return study

    def refit_effects(
        self, rows: Any, study: Study, train: Codes, test: Codes, budget: float
    ) -> Floats:
        """Only the effect stage is refitted, since the networks' outcomes are out of fold."""
        if self.preset is not None:
            return super().refit_effects(rows, study, train, test, budget)
        stage = _fit_stage(
            study.take(train), self.ensemble_.blend, settings.make_rng(self.random_state), budget
        )
        return stage.predict_out_of_fold(study, study.covariates, test)

    @property
    def candidates_(self) -> pd.DataFrame:
        """Each candidate's share of the blend, held-out loss, steps taken and settings."""
        self._get_features()
        rows = [
            {"share": result.share, "held_out_loss": result.held_out_loss, "steps": result.steps}
            | {column: getattr(result.config, column) for column in _CANDIDATE_COLUMNS}
            for result in self.candidate_results_
        ]
        return pd.DataFrame(rows).sort_values("share", ascending=False, ignore_index=True)

    def score(
        self,
        X: Any,
        y: Any,
        treatment: Any,
        sample_weight: Any = None,
        clusters: Any = None,
        event: Any = None,
    ) -> float:
        """The doubly robust gain in squared effect error over a constant. Higher is better.

        Args:
            X: (n, p) covariates, with the columns of the training data.
            y: (n,) outcomes.
            treatment: (n,) each row's arm.
            sample_weight: (n,) non-negative sampling weights.
            clusters: (n,) cluster labels.
            event: (n,) as in `fit`.

        Returns:
            The gain, averaged over the treated arms. 0 is no better than a constant effect.

        Raises:
            ValueError: `treatment` has an unknown arm, or lacks one of `arms_`.
        """
        design = {"weights": sample_weight, "clusters": clusters}
        sample = self._make_scoring_sample(X, y, treatment, **design)
        return self._compute_score(self._censor_sample(sample, y, event))

    def _censor_sample(self, sample: Sample, time: Any, event: Any) -> Sample:
        if event is None and self.horizon is None:
            return sample
        return apply_censoring(sample, time, event, self.horizon, np.random.default_rng(0))

    def _cross_fit(
        self,
        sample: Sample,
        features: Features,
        propensity_fit: PropensityFit | None,
        rng: np.random.Generator,
    ) -> tuple[Blend, tuple[CandidateResult, ...], Study]:
        """The networks' blend, the candidates' results, and the study."""
        splits = sample.make_splits(max(self._count_members(sample), _MIN_FOLDS), rng)

        def fit_first_stage() -> tuple[Blend, Floats, tuple[CandidateResult, ...]]:
            networks = (
                self._train_default(sample, splits, rng)
                if self.preset is None
                else self._train_preset(self.preset, sample, features, rng)
            )
            return _blend_finalists(networks, sample, rng)

        (blend, blended, results), models = run_concurrently(
            fit_first_stage,
            partial(NuisanceModels.fit, sample, splits, rng.spawn(1)[0], propensity_fit),
        )
        return blend, results, Study.from_models(models, rng, blended)

    def _count_members(self, sample: Sample) -> int:
        return self.n_members or (1 if self.preset else candidates.get_member_count(len(sample)))

    def _train_default(
        self, sample: Sample, splits: Sequence[Split], rng: np.random.Generator
    ) -> NetworkFit:
        covariates, own = sample.covariates, splits[: self._count_members(sample)]
        data = _make_training_data(
            sample, covariates.features, covariates.matrix, sample.fitting_y, own
        )
        return fit_networks(data, self._check_settings(), resolve_device(self.device), rng)

    def _train_preset(
        self, name: str, sample: Sample, features: Features, rng: np.random.Generator
    ) -> NetworkFit:
        ring = sample.make_splits(
            _PRESET_FOLDS, rng, round(presets.VALIDATION_FRACTION * _PRESET_FOLDS)
        )
        starts = np.linspace(0, len(ring), self._count_members(sample), endpoint=False, dtype=int)
        matrix, device = (
            features.transform(sample.covariates.table),
            resolve_device(self.device),
        )
        data = _make_training_data(sample, features, matrix, sample.y, [ring[k] for k in starts])
        return presets.fit_preset(name, data, self._check_settings(), device, rng)

    def _compute_outcomes(
        self, table: Table, matrix: Matrix, *, variance: bool
    ) -> tuple[Floats, Floats | None]:
        return self.ensemble_(matrix, variance=variance)

    @property
    def _effect_limit(self) -> float:
        return 1 if self.ensemble_.binary else self.horizon or np.inf

    def _check_settings(self) -> dict[str, Any]:
        """Validate the settings, and return the `NetworkConfig` fields that the user has set."""
        if self.preset is not None and self.preset not in presets.PRESETS:
            raise ValueError(f"preset must be one of {list(presets.PRESETS)}, not {self.preset!r}")
        settings.collect_settings(self, ["n_members"])
        return settings.collect_settings(self, [field.name for field in fields(NetworkConfig)])


def _fit_stage(
    study: Study, blend: Blend, rng: np.random.Generator, budget: float = 1
) -> EffectStage:
    matrix = study.covariates.matrix
    return EffectStage.fit(
        study, matrix, blend.compute_mean_ensemble_variance(matrix), rng, budget=budget
    )


def _make_training_data(
    sample: Sample, features: Features, matrix: Matrix, y: Floats, splits: Sequence[Split]
) -> TrainingData:
    weight, counts = sample.design.fitting_weight, features.has_counts
    return TrainingData(matrix, features.n_common, y, sample.arm, weight, splits, counts)


def _blend_finalists(
    fit: NetworkFit, sample: Sample, rng: np.random.Generator
) -> tuple[Blend, Floats, tuple[CandidateResult, ...]]:
    records, networks, out_of_fold = zip(*fit.finalists, strict=True)
    blend = Blend.fit(networks, out_of_fold, sample, rng)
    shares = dict(zip(records, blend.shares.tolist(), strict=True))
    results = tuple(CandidateResult(*record, shares.get(record, 0.0)) for record in fit.records)
    return blend, blend.combine_in_place(out_of_fold), results
