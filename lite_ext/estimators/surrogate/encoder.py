"""Learns a covariate representation and a surrogate index from historical data."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse, special
from sklearn.base import TransformerMixin

from lite_ext.data.columns import Table, as_numbers, as_table, check_not_covariate, get_column_names
from lite_ext.data.design import Design
from lite_ext.data.folds import Rows, Split, assign_folds, make_splits
from lite_ext.data.scaling import Features
from lite_ext.estimators.base import TableModel
from lite_ext.estimators.candidates import get_training_budget
from lite_ext.estimators.surrogate import secondary as secondaries
from lite_ext.estimators.surrogate.index import (
    Members,
    SurrogateIndex,
    build_index_terms,
    fit_correction,
    fit_principal_components,
)
from lite_ext.nn.dense import DenseStack
from lite_ext.nn.inputs import as_input
from lite_ext.nn.loop import Candidate
from lite_ext.nn.schedule import Schedule
from lite_ext.nn.screening import Screening, show_progress
from lite_ext.nn.surrogate_network import Likelihoods, SurrogateData, SurrogateNetwork
from lite_ext.utils import settings
from lite_ext.utils.arrays import Floats, iter_chunks, subsample_rows
from lite_ext.utils.devices import Device, resolve_device, to_device

_MIN_ROWS = 20  # leaves each member a few held-out rows
_MAX_SUMMARY_ROWS = 200_000  # bounds the cost of fitting the components and the linear correction
_MAX_RANGE_ROWS = 50_000  # bounds the cost of computing the features' ranges
_FINALIST_COUNT = 2  # more finalists take longer, but rely less on the screening
# Shared by all candidates: the outcome head's hidden width and the optimiser's settings.
_HEAD_WIDTH, _WEIGHT_DECAY, _LEARNING_RATE = 32, 5.0, 1e-2


@dataclass(frozen=True)
class EncoderConfig:
    hidden: tuple[int, ...]
    n_components: int
    secondary_weight: float
    sparsity: float


_CONFIGS = (
    EncoderConfig((), 16, 1.0, 3.0),
    EncoderConfig((64,), 16, 1.0, 4.0),
    EncoderConfig((64, 32), 16, 1.0, 4.0),
    EncoderConfig((64, 32), 8, 3.0, 20.0),
    EncoderConfig((32,), 4, 0.3, 1.0),
)


@dataclass(frozen=True, eq=False)
class _HistoryData:
    """The historical data, as a `TrainingSource`."""

    matrix: Any
    secondary: Any
    targets: Any
    splits: Sequence[Split]

    def to_arrays(self, basis: None, device: Device) -> SurrogateData:
        outcomes = (to_device(x, np.float32, device) for x in (self.secondary, self.targets))
        return SurrogateData(as_input(self.matrix, device), *outcomes)


class SurrogateEncoder(TransformerMixin, TableModel):
    """A low-dimensional representation phi(X), and a surrogate index h(phi, S).

    The index predicts the long-term outcome Y from phi and the secondary outcomes S. Each of the
    first four parameters is selected by held-out likelihood if it is None.

    Args:
        hidden: The widths of the encoder's hidden layers; () makes it linear.
        n_components: The maximum number of columns of phi.
        secondary_weight: lambda, the weight of the loss for S relative to the loss for Y.
        sparsity: The weight of the group lasso on the inputs.
        n_members: The number of networks per candidate, each with its own held-out rows.
        max_steps: The maximum number of training steps. None derives it from the row count.
        device: The torch device for training.
        random_state: The seed of the folds and the initial weights.

    Attributes:
        recipe_: The selected values of the first four parameters.
        kinds_: Each outcome's type ("continuous", "binary" or "count"), with Y last.
    """

    __metadata_request__fit: ClassVar = {"secondary": True}

    def __init__(
        self,
        *,
        hidden: tuple[int, ...] | None = None,
        n_components: int | None = None,
        secondary_weight: float | None = None,
        sparsity: float | None = None,
        n_members: int = 4,
        max_steps: int | None = None,
        device: Device = "cpu",
        random_state: int | None = 0,
    ) -> None:
        self.hidden = hidden
        self.n_components = n_components
        self.secondary_weight = secondary_weight
        self.sparsity = sparsity
        self.n_members = n_members
        self.max_steps = max_steps
        self.device = device
        self.random_state = random_state

    def fit(self, X: Any, y: Any, secondary: Any, clusters: Any = None) -> Self:
        """Fit the representation and the index on historical data.

        Each outcome may be continuous, binary or a count.

        Args:
            X: The covariates (n, p).
            y: The long-term outcome (n,).
            secondary: The secondary outcomes (n, q), which may be partly missing.
            clusters: Labels (n,) of the groups within which rows are not independent.

        Returns:
            This encoder.

        Raises:
            ValueError: If a parameter is invalid, `X` has fewer than 20 rows, the row counts
                differ, an outcome is also a covariate, or a secondary outcome is entirely missing.
        """
        overrides = settings.collect_settings(self, [field.name for field in fields(EncoderConfig)])
        settings.collect_settings(self, ["n_members", "max_steps"])
        configs = list(dict.fromkeys(replace(config, **overrides) for config in _CONFIGS))
        device, rng = resolve_device(self.device), settings.make_rng(self.random_state)
        table = as_table(X)
        if (n_rows := table.shape[0]) < _MIN_ROWS:
            raise ValueError(f"`X` has {n_rows} rows; the history requires at least {_MIN_ROWS}")
        features = Features.fit(table)
        frame = secondaries.as_frame(secondary, table)
        outcome = as_numbers(y, "outcome", table=table)
        design = Design.from_inputs(table, None, clusters)
        for name, column in frame.items():
            if column.isna().all():
                raise ValueError(f"the secondary outcome {name!r} is missing in every row")
            check_not_covariate(table, **{"secondary outcome": column})
        check_not_covariate(table, outcome=y)
        targets = np.column_stack([secondaries.as_values(frame, allow_missing=True), outcome])

        kinds = tuple(secondaries.infer_outcome_type(column) for column in targets.T)
        centre = np.array([np.nanmean(column) for column in targets.T])
        scale = np.array([np.nanstd(column) or 1.0 for column in targets.T])
        binary, count = (np.equal(kinds, kind) for kind in ("binary", "count"))
        # Binary targets stay unscaled, counts are divided by their mean, others are standardised.
        gain = np.where(binary, 1, np.where(count & (centre > 0), centre, scale)) / scale
        shift = np.where(binary | count, -centre / scale, 0)
        targets -= centre
        targets /= scale
        surrogates = targets[:, :-1].astype(np.float32, order="C")
        secondaries.impute_missing(surrogates)
        targets -= shift
        targets /= gain
        targets = targets.astype(np.float32, order="C")
        offset = special.logit(np.where(binary, centre.clip(1e-6, 1 - 1e-6), 0.5))
        masks = to_device(binary, np.bool_, device), to_device(count, np.bool_, device)
        likelihoods = Likelihoods(*masks, to_device(offset, np.float32, device))

        fold = assign_folds(np.zeros(n_rows, np.int8), max(self.n_members, 4), rng, design.cluster)
        splits = make_splits(fold, rng)[: self.n_members]
        history = _HistoryData(features.transform(table, compact=True), surrogates, targets, splits)
        networks = [_build_network(config, features.width, likelihoods) for config in configs]
        best, winner = _train_networks(networks, history, self.max_steps, device, rng)
        members = Members(networks[best], winner.finite_member_weights, gain, shift)
        config, max_rows = configs[best], _MAX_SUMMARY_ROWS // len(splits)
        held_out = [splits[k].held_out[:max_rows] for k in winner.finite_member_indices]
        summary = _fit_index_parameters(members, history, design, held_out, config.n_components)
        self.index_ = SurrogateIndex(members, centre, scale, kinds[-1] == "binary", *summary)
        self.recipe_, self.kinds_, self.secondary_names_ = config, kinds, get_column_names(frame)
        self.features_ = features
        return self

    def transform(self, X: Any) -> Floats:
        """Compute the representation phi(X).

        Args:
            X: The covariates (n, p).

        Returns:
            An array (n, components). On the history, its columns are uncorrelated and have unit
            variance.

        Raises:
            NotFittedError: If the encoder is not fitted.
        """
        width, features = len(self.get_feature_names_out()), self.features_
        return self._map_chunks(
            X, width, lambda part, _: self.index_.encode(features.transform(part))[0]
        )

    def surrogate_index(self, X: Any, secondary: Any) -> Floats:
        """Predict the long-term outcome as h(phi(X), S).

        Args:
            X: The covariates (n, p).
            secondary: The secondary outcomes (n, q), without missing values.

        Returns:
            The predictions (n,), in the units of the long-term outcome.

        Raises:
            NotFittedError: If the encoder is not fitted.
            ValueError: If `secondary` has missing values or lacks a column of the history.
        """
        matrix = self._get_features().transform(table := as_table(X))
        scaled, index = self._standardize_secondary(secondary, table), np.empty(matrix.shape[0])
        for rows in iter_chunks(len(index), 256):
            phi = self.index_.encode(chunk := matrix[rows])[0]
            index[rows] = self.index_.predict_by_member(chunk, phi, scaled[rows]).mean(axis=1)
        return index

    def get_feature_names_out(self, input_features: Any = None) -> Any:
        """Return the column names of `transform`: "phi0", "phi1", ... Ignores `input_features`."""
        self._get_features()
        return np.array([f"phi{k}" for k in range(self.index_.components.shape[1])], dtype=object)

    def _standardize_secondary(self, secondary: Any, table: Table) -> Floats:
        frame = secondaries.as_frame(secondary, table)
        frame = secondaries.align_columns(frame, self.secondary_names_, len(self.kinds_) - 1)
        return self.index_.standardize(secondaries.as_values(frame))


def _build_network(config: EncoderConfig, width: int, likelihoods: Likelihoods) -> SurrogateNetwork:
    size, n_secondary = config.n_components, len(likelihoods.offset) - 1
    return SurrogateNetwork(
        trunk=DenseStack((width, *config.hidden, size)),
        decoder=DenseStack((size, n_secondary)),
        head=DenseStack((size + n_secondary, _HEAD_WIDTH, 1)),
        likelihoods=likelihoods,
        secondary_weight=config.secondary_weight,
        sparsity=config.sparsity,
        weight_decay=_WEIGHT_DECAY,
    )


def _train_networks(
    networks: Sequence[SurrogateNetwork],
    history: _HistoryData,
    max_steps: int | None,
    device: Device,
    rng: np.random.Generator,
) -> tuple[int, Candidate]:
    """Return the index of the network with the best held-out likelihood, and its candidate."""
    steps, batch_size, _ = get_training_budget(len(history.targets))
    steps = max_steps or steps
    patience, validate_every = steps * 3 // 4, 50 * max(1, steps // 1000)
    schedule = Schedule(_LEARNING_RATE, batch_size, steps, patience, validate_every)
    sizes = len(history.splits), len(networks), min(_FINALIST_COUNT, len(networks))
    with show_progress("Learning from the history", schedule, *sizes) as advance:
        screening = Screening(history, device, rng, advance)
        candidates = [screening.create_candidate(network, None, schedule) for network in networks]
        screening.screen(candidates)
        winner = screening.train_finalists(candidates, _FINALIST_COUNT)[0]
    return candidates.index(winner), winner


def _fit_index_parameters(
    members: Members,
    history: _HistoryData,
    design: Design,
    held_out: Sequence[Rows],
    max_components: int,
) -> tuple[Any, ...]:
    """Fit the fields of `SurrogateIndex` from `origin` on, on the `held_out` rows."""
    rows, ends = np.concatenate(held_out), np.cumsum([len(indices) for indices in held_out])
    matrix, actual = history.matrix[rows], history.targets[rows] * members.gain + members.shift

    def predict_out_of_fold(secondary: Floats | None) -> Floats:
        predictions = []
        for k, indices in enumerate(np.split(np.arange(len(rows)), ends[:-1])):
            member = replace(members, weights=members.weights[k : k + 1])
            member_secondary = None if secondary is None else secondary[indices]
            predictions.append(member(matrix[indices], member_secondary)[0])
        return np.vstack(predictions)

    expected, predicted = predict_out_of_fold(None), members(matrix).mean(axis=0)
    components = fit_principal_components(expected, actual - expected)[:, :max_components]
    origin = predicted.mean(axis=0)
    # Impute S again, now also conditional on phi, or phi would absorb part of the slopes of S.
    regressors = np.hstack([(predicted - origin) @ components, actual[:, :-1]])
    secondaries.impute_missing(regressors)
    phi, surrogates = np.hsplit(regressors, [components.shape[1]])
    residuals = (actual - predict_out_of_fold(surrogates))[:, -1]
    parts = [regressors]
    if not sparse.issparse(matrix):
        parts.append(matrix[subsample_rows(len(rows), _MAX_RANGE_ROWS)])
    limits = np.hstack([[part.min(axis=0), part.max(axis=0)] for part in parts])
    correction = fit_correction(build_index_terms(phi, surrogates), residuals, design.take(rows))
    with_secondary = _compute_residual_variance(residuals, regressors)
    without = _compute_residual_variance((actual - expected)[:, -1], phi)
    return origin, components, *correction, limits, max(1 - with_secondary / (without or 1), 0)


def _compute_residual_variance(y: Floats, regressors: Floats) -> float:
    terms = np.c_[np.ones(len(y)), regressors]
    residuals = y - terms @ np.linalg.lstsq(terms, y)[0]
    return float(residuals @ residuals / max(len(y) - terms.shape[1], 1))
