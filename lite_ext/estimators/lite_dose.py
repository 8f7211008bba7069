"""LITE for a continuous treatment, such as a discount, a price or milligrams."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from lite_ext.data.columns import Label, Table, as_numbers, as_table
from lite_ext.data.doses import Bands, DoseSample
from lite_ext.data.folds import Split
from lite_ext.data.sample import Covariates
from lite_ext.estimators.base import ActionEffects, EffectModel, compute_bounds, merge_chunk_masks
from lite_ext.estimators.candidates import get_member_count
from lite_ext.estimators.dose_stage import DoseStage
from lite_ext.estimators.ensemble import Blend
from lite_ext.estimators.networks import TrainingData, fit_networks
from lite_ext.inference.diagnostics import OverlapWarning, diagnose_overlap, emit_warnings
from lite_ext.inference.dose_curve import DoseSupport, has_majority_support
from lite_ext.inference.dose_study import DosePropensityFit, DoseStudy
from lite_ext.inference.estimates import Interval
from lite_ext.inference.population import NO_OVERLAP, Population, combine_masks
from lite_ext.inference.propensity import PropensityFit
from lite_ext.inference.study import Study
from lite_ext.utils.arrays import Codes, Floats, Mask, subtract_control
from lite_ext.utils.devices import Device, resolve_device
from lite_ext.utils.settings import collect_settings, make_rng
from lite_ext.utils.threads import run_concurrently, use_pool

_NETWORK_SETTINGS = ("trunk", "head", "alpha", "scale", "max_steps")


class DosePrediction(NamedTuple):
    """The result of `LITEDose.predict_all`."""

    slope: Floats  # (n,), like its bounds
    low: Floats
    high: Floats
    outside: dict[int, Mask]  # as in `Prediction`
    actions: ActionEffects  # of `doses_`, against the lowest


class LITEDose(EffectModel):
    """Each row's dose-response curve.

    The networks are those of `LITE`, with a head for each of a few doses (`doses_`) and a spline
    through the heads. A second stage shrinks the curvature. The arguments are those of `LITE`.
    """

    population_: Population
    __metadata_request__fit: ClassVar = {"dose": True}
    __metadata_request__score: ClassVar = {"dose": True}

    def __init__(
        self,
        *,
        trunk: Sequence[int] | None = None,
        head: Sequence[int] | None = None,
        alpha: float | None = None,
        scale: float | None = None,
        max_steps: int | None = None,
        device: Device = "cpu",
        random_state: int | None = 0,
    ) -> None:
        self.trunk = trunk
        self.head = head
        self.alpha = alpha
        self.scale = scale
        self.max_steps = max_steps
        self.device = device
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any,
        dose: Any,
        sample_weight: Any = None,
        clusters: Any = None,
        strata: Any = None,
    ) -> Self:
        """Fit the curves.

        Args:
            X: (n, p) covariates, measured before treatment.
            y: (n,) outcomes.
            dose: (n,) each row's dose.
            sample_weight: (n,) non-negative sampling weights.
            clusters: (n,) cluster labels.
            strata: (n,) labels of the blocks within which the doses were randomised.

        Returns:
            This estimator, fitted.

        Raises:
            ValueError: An input is invalid, `dose` is constant, or the covariates determine it.
        """
        sample = DoseSample.from_doses(
            X, y, dose, weights=sample_weight, clusters=clusters, strata=strata
        )
        study = self.fit_sample(sample)
        emit_warnings(study.diagnose(), diagnose_overlap(study))
        return self

    @use_pool()
    def fit_sample(self, sample: DoseSample) -> DoseStudy:
        """As `LITE.fit_sample`."""
        rng, features = make_rng(self.random_state), sample.covariates.features
        splits = sample.make_splits(get_member_count(len(sample)), rng)
        (blend, curves), propensity_fit = run_concurrently(
            lambda: self._fit_networks(sample, splits, rng),
            partial(DosePropensityFit.from_doses, sample, splits, rng.spawn(1)[0]),
        )
        study = DoseStudy.from_curves(sample, rng, splits, curves, propensity_fit)
        study.reject_determined_dose()
        stage = DoseStage.fit(study, blend, rng).reconcile(study)
        population = Population.from_study(study)

        self.average_curve_, self.average_slope_ = study.average_curve, study.headline
        self.slope_weights_, self.dose_support_ = study.slope_weights, study.support
        self.features_, self.stage_, self.population_ = features, stage, population
        self.binary_ = sample.binary
        return study

    def restrict_to_modifiers(self, study: Any, covariates: Covariates) -> Study:
        rng, sample = make_rng(self.random_state), replace(study.sample, covariates=covariates)
        trial = study.randomize_treatment(covariates, rng)
        splits = trial.make_splits(get_member_count(len(trial)), rng)
        blend, curves = self._fit_networks(trial, splits, rng)
        restricted = replace(study, sample=sample, first_stage=curves)
        self.stage_ = DoseStage.fit(restricted, blend, rng).reconcile(restricted)
        bands = PropensityFit.fit(sample, splits, rng)
        self.population_ = Population.from_study(replace(restricted, propensity_fit=bands))
        self.features_, self.dose_support_ = (
            covariates.features,
            DoseSupport.fit(sample, bands.propensity),
        )
        return cast("Study", restricted)

    def _fit_networks(
        self, sample: DoseSample, splits: Sequence[Split], rng: np.random.Generator
    ) -> tuple[Blend, Floats]:
        """The blend and its out-of-fold curves."""
        settings = collect_settings(self, _NETWORK_SETTINGS)
        device = resolve_device(self.device)
        matrix, features = sample.covariates.matrix, sample.covariates.features
        y, weight, counts = sample.fitting_y, sample.design.fitting_weight, features.has_counts
        data = TrainingData(matrix, features.n_common, y, sample.basis, weight, splits, counts)
        finalists = fit_networks(data, settings, device, rng).finalists
        _, networks, out_of_fold = zip(*finalists, strict=True)
        factual = [sample.evaluate_at_dose(x)[:, None].repeat(x.shape[1], 1) for x in out_of_fold]
        blend = Blend.fit(networks, factual, sample, rng)
        curves = blend.combine_in_place(out_of_fold)
        curves[np.isnan(curves)] = y.mean()  # where the member that held a row out diverged
        return blend, curves

    def refit_effects(
        self, rows: Any, study: Any, train: Codes, test: Codes, budget: float
    ) -> Floats:
        """As `LITE.refit_effects`."""
        stage = DoseStage.fit(
            study.take(train), self.stage_.blend, make_rng(self.random_state), budget
        )
        return subtract_control(self._clip_outcomes(stage.predict_out_of_fold(study, test)))

    @property
    def doses_(self) -> Floats:
        """The doses that have a head: each is the median of a band of the doses given."""
        return self._bands.knots

    @property
    def actions_(self) -> tuple[Label, ...]:
        return tuple(self.doses_.tolist())

    def predict(self, X: Any) -> Floats:
        """Predict the least-squares slope of each row's curve over the doses given.

        Args:
            X: (n, p) covariates, with the columns of the training data.

        Returns:
            (n,) slopes.
        """
        return np.asarray(self._predict_knots(X) @ self.slope_weights_)

    def predict_outcomes(self, X: Any, doses: ArrayLike) -> Floats:
        """Predict each row's mean outcome at each of `doses`.

        Args:
            X: (n, p) covariates, with the columns of the training data.
            doses: The doses at which to evaluate.

        Returns:
            (n, len(doses)) outcomes.
        """
        basis = self._bands.evaluate_basis(self._check_doses(doses, "dose"))
        return self._clip_outcomes(self._predict_knots(X) @ basis.T)

    def predict_action_effects(self, X: Any) -> Floats:
        """(n, K-1): the effect of each of `doses_` against the lowest."""
        return subtract_control(self.predict_outcomes(X, self.doses_))

    def effect(self, X: Any, *, T0: ArrayLike, T1: ArrayLike) -> Floats:
        """Predict the effect of dose `T1` against `T0`.

        Args:
            X: (n, p) covariates, with the columns of the training data.
            T0: The reference dose: a number, or one per row.
            T1: The dose to compare with it, in the same form.

        Returns:
            (n,) effects.
        """
        return self._predict_effects(X, T0, T1)[0]

    def effect_interval(
        self, X: Any, *, T0: ArrayLike, T1: ArrayLike, level: float = 0.95
    ) -> tuple[Floats, Floats]:
        """Compute a confidence interval for each of `effect`'s values.

        Args:
            X: (n, p) covariates, with the columns of the training data.
            T0: The reference dose: a number, or one per row.
            T1: The dose to compare with it, in the same form.
            level: The confidence level.

        Returns:
            The lower and the upper bounds, each (n,).
        """
        effect, variance = self._predict_effects(X, T0, T1)
        return compute_bounds(effect, variance, level, 1 if self.binary_ else np.inf)

    def predict_all(
        self, X: Any, level: float = 0.95, *, changed: set[int] | None = None
    ) -> DosePrediction:
        """The slopes with their intervals, the curves and their support, in one pass."""
        table, n_doses = as_table(X), len(self.doses_)
        changed = self.find_changed_columns([table]) if changed is None else changed
        masks: list[tuple[slice, dict[int, Mask]]] = []

        def predict_chunk(chunk: Table, rows: slice) -> Floats:
            curves = self.stage_(matrix := self.features_.transform(chunk))
            supported = self.dose_support_(self.population_.propensity(matrix))
            causes = self.population_.support.find_outside_rows(chunk, self.features_, changed)
            masks.append((rows, causes))
            effects = subtract_control(self._clip_outcomes(curves.at_knots))
            return np.column_stack(
                [*curves.compute_contrast(self.slope_weights_), effects, supported]
            )

        result = self._map_chunks(table, 1 + 2 * n_doses, predict_chunk)
        (slope, variance), supported = result.T[:2], result[:, -n_doses:] > 0
        outside = merge_chunk_masks(masks, len(slope))
        actions = ActionEffects(result[:, 2:-n_doses], supported, outside=dict(outside))
        if (lacks_overlap := ~has_majority_support(supported)).any():
            outside[NO_OVERLAP] = lacks_overlap
        return DosePrediction(slope, *compute_bounds(slope, variance, level), outside, actions)

    def extrapolated(self, X: Any, doses: ArrayLike | None = None) -> Mask:
        """Which of `predict_outcomes`' values are at a dose that no similar row got.

        Without `doses` it marks the rows (n,) for which that holds at half or more of `doses_`.
        A row that lies far outside the training data is marked at every dose.

        Args:
            X: (n, p) covariates, with the columns of the training data.
            doses: The doses at which to evaluate.

        Returns:
            Booleans: (n, len(doses)), or (n,) without `doses`.
        """
        actions = self.predict_all(X).actions
        is_outside = combine_masks(actions.outside or {}, len(actions.effects))
        supported = actions.supported & ~is_outside[:, None]
        if doses is None:
            return ~has_majority_support(supported)
        amounts = as_numbers(np.atleast_1d(doses), "dose")
        return ~(supported[:, self._bands.find_band(amounts)] & self._bands.is_observed(amounts))

    def average_curve(self, doses: ArrayLike, level: float = 0.95) -> Interval:
        """The doubly robust mean outcome, had every training row got each of `doses`.

        Args:
            doses: The doses at which to evaluate.
            level: The confidence level.

        Returns:
            `estimate`, `low` and `high`, each with the shape of `doses`.
        """
        amounts, curve = self._check_doses(doses, "dose"), self.average_curve_
        if len(rare := amounts[curve.is_extrapolated(amounts)]):
            message = (
                f"most rows had a propensity near zero for a dose near {rare[0]:g}, so the average "
                "there is extrapolated from the others"
            )
            warnings.warn(message, OverlapWarning, stacklevel=2)
        parts = (np.reshape(x, np.shape(doses)) for x in curve(amounts).compute_interval(level))
        return Interval(*(self._clip_outcomes(part)[()] for part in parts))

    def average_slope(self, level: float = 0.95) -> Interval:
        """The doubly robust change in the outcome for one more unit of dose, with its interval.

        Args:
            level: The confidence level.

        Returns:
            `estimate`, `low` and `high`.
        """
        self._get_features()
        return self.average_slope_.compute_interval(level)

    def score(
        self, X: Any, y: Any, dose: Any, sample_weight: Any = None, clusters: Any = None
    ) -> float:
        """The reduction in the outcome's mean squared error from one shared curve to each row's.

        This is the R-loss of Nie and Wager (2021), with nuisance models that are fitted on these
        rows with a fixed seed. Higher is better, and 0 is no better than the best shared curve.

        Args:
            X: (n, p) covariates, with the columns of the training data.
            y: (n,) outcomes.
            dose: (n,) each row's dose.
            sample_weight: (n,) non-negative sampling weights.
            clusters: (n,) cluster labels.

        Returns:
            The reduction, in squared units of the outcome.
        """
        table, rng = self._get_features().encoding.align(as_table(X)), np.random.default_rng(0)
        sample = DoseSample.from_doses(table, y, dose, weights=sample_weight, clusters=clusters)
        study = DoseStudy.from_learners(sample, rng)
        curves = self._predict_knots(table) @ self._bands.evaluate_basis(sample.bands.knots).T
        return study.compute_r_loss_reduction(curves)

    @property
    def _bands(self) -> Bands:
        self._get_features()
        return self.average_curve_.bands

    def _clip_outcomes(self, outcomes: Floats) -> Floats:
        return outcomes.clip(0, 1) if self.binary_ else outcomes

    def _predict_knots(self, X: Any) -> Floats:
        width, features = len(self.doses_), self.features_
        return self._map_chunks(X, width, lambda x, _: self.stage_(features.transform(x)).at_knots)

    def _predict_effects(self, X: Any, T0: ArrayLike, T1: ArrayLike) -> tuple[Floats, Floats]:
        """With their variance, which is infinite beyond the doses that were given."""
        table, bands = as_table(X), self._bands
        start = np.broadcast_to(self._check_doses(T0, "dose T0", table), table.shape[0])
        end = np.broadcast_to(self._check_doses(T1, "dose T1", table), table.shape[0])

        def predict_chunk(chunk: Table, rows: slice) -> Floats:
            curves = self.stage_(self.features_.transform(chunk))
            bases = np.array([bands.evaluate_basis(start[rows]), bands.evaluate_basis(end[rows])])
            before, after = self._clip_outcomes((curves.at_knots * bases).sum(axis=2))
            return np.column_stack(
                [after - before, curves.compute_contrast(bases[1] - bases[0])[1]]
            )

        effect, variance = self._map_chunks(table, 2, predict_chunk).T
        is_inside = bands.is_within_range(start) & bands.is_within_range(end)
        variance[~is_inside & (start != end)] = np.inf
        return effect, variance

    def _check_doses(self, doses: ArrayLike, role: str, table: Any = None) -> Floats:
        """One dose or several. With a `table`, several must be one for each of its rows."""
        if np.size(doses) == 1:
            doses, table = np.ravel(doses), None
        amounts = as_numbers(doses, role, table=table)
        if not (is_inside := self._bands.is_within_range(amounts)).all():
            message = (
                f"the doses given ran from {self._bands.low[0]:g} to {self._bands.high[-1]:g}, so "
                f"a prediction at {amounts[~is_inside][0]:g} is extrapolated"
            )
            warnings.warn(message, OverlapWarning, stacklevel=3)
        return amounts
