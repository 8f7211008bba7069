"""The predictions of every estimator for arms, from its own way to compute the arms' outcomes."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from lite_ext.data.columns import Label, Table, as_table, format_values, look_up_arms
from lite_ext.data.sample import Sample
from lite_ext.estimators.base import ActionEffects, EffectModel, compute_bounds, merge_chunk_masks
from lite_ext.inference.estimates import Estimates, Interval
from lite_ext.inference.population import NO_OVERLAP, Population, combine_masks
from lite_ext.inference.study import Study
from lite_ext.utils.arrays import Floats, Mask, Matrix, subtract_control


class Prediction(NamedTuple):
    """The result of `predict_all`.

    Attributes:
        effect: (n, K-1) effects against the control, with the bounds `low` and `high`.
        outside: The masks of the extrapolated rows, keyed by the index of the column that is the
            cause, or by -1 for a lack of overlap. None for a model saved in format 1.
    """

    effect: Floats
    low: Floats
    high: Floats
    outside: dict[int, Mask] | None

    @property
    def actions(self) -> ActionEffects:
        causes = dict(self.outside or {})
        lacks_overlap = causes.pop(NO_OVERLAP, None)
        return ActionEffects(self.effect, True, lacks_overlap, (self.high - self.low) / 2, causes)


class ArmModel(EffectModel):
    """A model of each arm's outcome."""

    arms_: tuple[Label, ...]
    average_: Estimates

    _d_y = ()  # EconML reads the shape of a row's outcome here

    def _compute_outcomes(
        self, table: Table, matrix: Matrix, *, variance: bool
    ) -> tuple[Floats, Floats | None]:
        """The outcomes (n, K) and, with `variance`, that (n, K-1) of the effects' error."""
        raise NotImplementedError

    @property
    def _effect_limit(self) -> float:
        raise NotImplementedError

    @property
    def actions_(self) -> tuple[Label, ...]:
        return self.arms_

    def predict_outcomes(self, X: Any) -> Floats:
        """Predict the mean outcome under each arm.

        Args:
            X: (n, p) covariates, with the columns of the training data.

        Returns:
            (n, K), with columns as in `arms_`, control first.
        """
        features = self._get_features()

        def predict_chunk(chunk: Table, _: slice) -> Floats:
            return self._compute_outcomes(chunk, features.transform(chunk), variance=False)[0]

        return self._map_chunks(X, len(self.arms_), predict_chunk)

    def predict(self, X: Any) -> Floats:
        """Predict the effects (CATE) against the control.

        Args:
            X: (n, p) covariates, with the columns of the training data.

        Returns:
            (n,) for two arms, and (n, K-1) for K.
        """
        return squeeze_effects(self.const_marginal_effect(X))

    def effect_interval(self, X: Any, level: float = 0.95) -> tuple[Floats, Floats]:
        """Compute a confidence interval for each of `predict`'s effects.

        Args:
            X: (n, p) covariates, with the columns of the training data.
            level: The confidence level.

        Returns:
            The lower and the upper bounds, each with the shape of `predict(X)`.
        """
        prediction = self.predict_all(X, level, check_support=False)
        return squeeze_effects(prediction.low), squeeze_effects(prediction.high)

    def predict_all(
        self,
        X: Any,
        level: float = 0.95,
        *,
        check_support: bool = True,
        changed: set[int] | None = None,
    ) -> Prediction:
        """The effects, their intervals and the extrapolated rows, in one pass.

        Args:
            X: The rows' covariates.
            level: The intervals' confidence level.
            check_support: False skips the search for extrapolated rows.
            changed: The result of `find_changed_columns`, if `X` is one batch of many.

        Returns:
            A named tuple of `effect`, `low` and `high`, each (n, K-1), and `outside`, the masks of
            the extrapolated rows by cause.
        """
        features, table = self._get_features(), as_table(X)
        population = self.population_ if check_support else None
        if changed is None:
            changed = self.find_changed_columns([table] if population else [])
        masks: list[tuple[slice, dict[int, Mask]]] = []

        def predict_chunk(chunk: Table, rows: slice) -> Floats:
            matrix = features.transform(chunk)
            outcomes, variance = self._compute_outcomes(chunk, matrix, variance=True)
            if population:
                if population.features is not features:
                    matrix = population.features.transform(chunk)
                masks.append((rows, population.find_outside_rows(chunk, matrix, changed)))
            return np.hstack([subtract_control(outcomes), np.asarray(variance)])

        effect, variance = np.hsplit(
            self._map_chunks(table, 2 * len(self.arms_) - 2, predict_chunk), 2
        )
        outside = merge_chunk_masks(masks, len(effect)) if population else None
        bounds = compute_bounds(effect, variance, level, self._effect_limit)
        return Prediction(effect, *bounds, outside)

    def predict_propensity(self, X: Any) -> Floats:
        """Predict each row's probability of each arm, had it been in the study.

        Args:
            X: (n, p) covariates, with the columns of the training data.

        Returns:
            (n, K), with columns as in `arms_`.

        Raises:
            ValueError: The model was saved in format 1, which has no propensity.
        """
        population = self._get_population()
        model, features = population.propensity, population.features
        return self._map_chunks(
            X, len(self.arms_), lambda chunk, _: model(features.transform(chunk))
        )

    def extrapolated(self, X: Any) -> Mask:
        """Mark the rows that lack overlap, or lie far outside the training data.

        Args:
            X: (n, p) covariates, with the columns of the training data.

        Returns:
            (n,) booleans.

        Raises:
            ValueError: The model was saved in format 1, which has no propensity.
        """
        population, table = self._get_population(), as_table(X)
        changed = self.find_changed_columns([table])

        def mark_chunk(chunk: Table, _: slice) -> Mask:
            matrix = population.features.transform(chunk)
            causes = population.find_outside_rows(chunk, matrix, changed)
            return combine_masks(causes, chunk.shape[0])[:, None]

        return self._map_chunks(table, 1, mark_chunk)[:, 0] > 0

    def average_effect(self, level: float = 0.95) -> Interval:
        """The doubly robust average effect (ATE) over the training rows, with its interval.

        Args:
            level: The confidence level.

        Returns:
            `estimate`, `low` and `high`: floats for two arms, else one per treated arm.
        """
        self._get_features()
        return self.average_.compute_interval(level, self._effect_limit)

    def const_marginal_effect(self, X: Any) -> Floats:
        """EconML's name for the effects, always (n, K-1)."""
        return subtract_control(self.predict_outcomes(X))

    predict_action_effects = const_marginal_effect

    def const_marginal_effect_interval(
        self, X: Any, *, alpha: float = 0.05
    ) -> tuple[Floats, Floats]:
        """EconML's name for `effect_interval`, always (n, K-1)."""
        return self.predict_all(X, 1 - alpha, check_support=False)[1:3]

    def const_marginal_ate_inference(self, X: Any) -> Any:
        """EconML's summary of these rows' effects, which takes their errors as fully correlated."""
        from econml.inference import NormalInferenceResults

        one_sigma_level = float(special.ndtr(1) - special.ndtr(-1))
        effect, low, high, _ = self.predict_all(X, one_sigma_level, check_support=False)
        error = np.maximum(high - effect, effect - low)
        results = NormalInferenceResults(effect.shape[1], 1, effect, error, None, "effect")
        return results.population_summary()

    def effect(self, X: Any, *, T0: Any = None, T1: Any = None) -> Floats:
        """Predict the effect of arm `T1` against `T0`, as in EconML.

        Args:
            X: (n, p) covariates, with the columns of the training data.
            T0: A label, or one per row. By default, the control.
            T1: A label, or one per row. By default, the first treated arm.

        Returns:
            (n,) effects.

        Raises:
            ValueError: `T0` or `T1` has a label that is not in `arms_`.
        """
        outcomes = self.predict_outcomes(X)

        def select_outcomes(arms: Any, default: Label) -> Floats:
            labels = np.ravel(default if arms is None else arms)
            return outcomes[np.arange(len(outcomes)), look_up_arms(labels, self.arms_)]

        return select_outcomes(T1, self.arms_[1]) - select_outcomes(T0, self.arms_[0])

    def _get_population(self) -> Population:
        self._get_features()
        if self.population_ is None:
            raise ValueError("this model was saved without its propensity; fit it again to get one")
        return self.population_

    def _make_scoring_sample(self, X: Any, y: Any, treatment: Any, **design: Any) -> Sample:
        table = self._get_features().encoding.align(as_table(X))
        look_up_arms(treatment, self.arms_, table=table)
        sample = Sample.from_inputs(table, y, treatment, control=self.arms_[0], **design)
        if len(sample.arms) < len(self.arms_):
            arms = format_values(self.arms_, 12)
            raise ValueError(f"the rows to score on must hold every arm: {arms}")
        return sample

    def _compute_score(self, sample: Sample) -> float:
        """The study has a fixed seed, so all models scored on the same rows share its scores."""
        study, table = Study.cross_fit(sample, np.random.default_rng(0)), sample.covariates.table
        gain = study.estimate_gain_over_constant(self.const_marginal_effect(table))
        return float(gain.estimate.mean())


def squeeze_effects(effects: Floats) -> Floats:
    """(n,) if `effects` has one column, as users get them."""
    return effects[:, 0] if effects.shape[1:] == (1,) else effects
