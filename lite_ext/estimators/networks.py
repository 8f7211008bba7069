"""Trains the default candidate networks and returns the finalists with out-of-fold predictions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lite_ext.data.folds import Rows, Split
from lite_ext.estimators.candidates import NetworkConfig, get_finalist_count, list_candidate_configs
from lite_ext.nn.dense import DenseStack
from lite_ext.nn.effect_network import EffectData, EffectLoss, EffectNetwork, Link
from lite_ext.nn.input_bases import InputBasis, PlainBasis, RampBasis, TopicBasis
from lite_ext.nn.loop import Candidate
from lite_ext.nn.schedule import Schedule
from lite_ext.nn.screening import Screening, show_progress
from lite_ext.nn.weights import get_input_weights
from lite_ext.utils.arrays import Codes, Floats, iter_chunks
from lite_ext.utils.devices import (
    Array,
    Device,
    to_device,
    to_numpy,
)
from lite_ext.utils.threads import map_in_threads

# A column is active if its weight norm exceeds this fraction of the largest norm. The noise of
# Adam's updates keeps unused columns at about 0.01.
_ACTIVE_WEIGHT_FRACTION = 0.03
_EXTRA_COLUMNS = 4  # inactive columns that also get ramps, in case the pilot missed one
_CELLS_PER_UNIT = 8  # of the widest layer, which sets the rows in one task of a prediction
_MIN_BASE_RATE = 1e-6  # keeps the logit of a binary outcome's mean finite


@dataclass(frozen=True, eq=False)
class TrainingData:
    matrix: Any  # the features (n, p): dense, or CSR if there are rare columns
    n_common: int  # the leading columns, which are not rare
    y: Floats
    treatment: Codes | Floats  # arm codes (n,), or a basis (n, K) whose rows each sum to 1
    weight: Floats | None  # with mean 1
    splits: Sequence[Split]  # one for each member
    has_counts: bool = False  # whether the rare columns are counts, such as word counts

    @cached_property
    def n_heads(self) -> int:
        return self.treatment.shape[1] if self.treatment.ndim == 2 else int(self.arm.max()) + 1

    @cached_property
    def arm(self) -> Codes:
        """Each row's arm or, if `treatment` is a basis, the head with the largest weight."""
        return np.asarray(self.treatment.argmax(1) if self.treatment.ndim == 2 else self.treatment)

    @cached_property
    def is_binary(self) -> bool:
        return bool(self.y.min() == 0 and self.y.max() == 1 and np.isin(self.y, (0, 1)).all())


@dataclass(frozen=True, eq=False)
class Networks:
    """The members of one finalist that did not diverge."""

    basis: InputBasis
    network: EffectNetwork
    weights: Array  # (members, size)
    centre: float  # y = centre + unit * the network's y
    unit: float

    def __call__(self, matrix: Any) -> Floats:
        """Each member's outcomes (members, n, K), in the units of y."""
        x = self.basis(matrix, self.weights.device)
        return self._unscale(self.network(self.weights, x))

    def predict_held_out(self, matrix: Any, rows: Sequence[Rows]) -> Floats:
        """Each row's mean outcomes (n, K) over the members k with it in `rows[k]`, or NaN."""
        device, max_width = self.weights.device, max(self.network.trunk.widths[1:])
        x, sums = self.basis(matrix, device), np.zeros((matrix.shape[0], self.network.heads.copies))
        counts = np.zeros(len(sums), np.int32)

        def predict_part(task: tuple[int, Rows]) -> None:
            member, indices = task
            selected = to_device(indices[None], np.int64, device)
            outcomes = self.network(self.weights[member : member + 1], x, selected)[0]
            sums[indices] += self._unscale(outcomes)
            counts[indices] += 1

        for k, own in enumerate(rows):  # in turn, since members may share rows
            own_rows, chunks = np.sort(own), iter_chunks(len(own), _CELLS_PER_UNIT * max_width)
            map_in_threads(predict_part, [(k, own_rows[chunk]) for chunk in chunks])
        sums[counts == 0] = np.nan
        sums /= counts.clip(1)[:, None]
        return sums

    def _unscale(self, outcomes: Array) -> Floats:
        values = to_numpy(outcomes).astype(np.float64)
        values *= self.unit
        values += self.centre
        return values


class TrainRecord(NamedTuple):
    """The training result of one candidate."""

    config: NetworkConfig
    steps: int
    held_out_loss: float  # in the squared units of y


class Finalist(NamedTuple):
    record: TrainRecord
    networks: Networks
    out_of_fold: Floats  # (n, K), in the units of y; NaN for rows that no finite member held out


class NetworkFit(NamedTuple):
    finalists: list[Finalist]  # in ascending order of held-out loss
    records: list[TrainRecord]  # of every candidate
    ranking: list[int]  # the common columns, by descending weight norm in the best finalist


@dataclass(frozen=True, eq=False)
class ScaledData:
    """A `TrainingSource` whose outcome is (y - centre) / unit."""

    data: TrainingData
    centre: float = 0.0
    unit: float = 1.0

    @property
    def splits(self) -> Sequence[Split]:
        return self.data.splits

    def scale_outcome(self) -> Floats:
        return (self.data.y - self.centre) / (self.unit or 1)

    def to_arrays(self, basis: InputBasis, device: Device) -> EffectData:
        columns = (None if x is None else to_device(x, None, device) for x in self._columns)
        return EffectData(basis(self.data.matrix, device), *columns)

    @cached_property
    def _columns(self) -> tuple[Any, ...]:
        """The fields of `EffectData` after `x`, which all bases share."""
        treatment, weight = self.data.treatment, self.data.weight
        return (
            self.scale_outcome().astype(np.float32),
            treatment.astype(np.float32 if treatment.ndim == 2 else np.int64),
            None if weight is None else weight.astype(np.float32),
        )

    def get_networks(self, candidate: Candidate) -> Networks:
        assert isinstance(candidate.objective, EffectLoss)
        network, weights = candidate.objective.network, candidate.finite_member_weights
        return Networks(candidate.basis, network, weights, self.centre, self.unit)

    def collect_results(
        self, trained: dict[Candidate, NetworkConfig], finalists: list[Candidate]
    ) -> NetworkFit:
        records = {
            c: TrainRecord(config, c.step, c.loss * self.unit**2) for c, config in trained.items()
        }
        predictions = map_in_threads(self._predict_out_of_fold, finalists)
        results = [
            Finalist(records[c], self.get_networks(c), outcomes)
            for c, outcomes in zip(finalists, predictions, strict=True)
        ]
        ranking = _rank_columns(_compute_input_norms(self.data, finalists[0]))
        return NetworkFit(results, list(records.values()), ranking)

    def _predict_out_of_fold(self, candidate: Candidate) -> Floats:
        held_out = [self.splits[k].held_out for k in candidate.finite_member_indices]
        return self.get_networks(candidate).predict_held_out(self.data.matrix, held_out)


def fit_networks(
    data: TrainingData, settings: Mapping[str, Any], device: Device, rng: np.random.Generator
) -> NetworkFit:
    """Screen the default candidates and train the best ones to completion.

    `settings` holds the `NetworkConfig` fields that the user set. They override every candidate's.
    """
    n_rows = len(data.y)
    if sparse.issparse(data.matrix) and not data.has_counts:
        settings = {**settings, "view": "plain"}
    configs = list_candidate_configs(n_rows, data.has_counts)
    configs = list(dict.fromkeys(replace(config, **settings) for config in configs))
    n_finalists, scaled = min(len(configs), get_finalist_count(n_rows)), _standardize_outcome(data)
    sizes = len(data.splits), len(configs), n_finalists
    with show_progress("Training", Schedule(*configs[0].schedule_parameters), *sizes) as advance:
        screening = Screening(scaled, device, rng, advance)

        def screen_configs(subset: list[NetworkConfig], pilot: Candidate | None) -> list[Candidate]:
            bases = _fit_bases({config.view for config in subset}, scaled, pilot)
            candidates = [
                screening.create_candidate(
                    _build_objective(config, bases[config.view].width, scaled),
                    bases[config.view],
                    Schedule(*config.schedule_parameters),
                )
                for config in subset
            ]
            screening.screen(candidates)
            return candidates

        # The pilot is the best candidate without ramps. Its weights select their columns.
        smooth = [config for config in configs if config.view != "steps"]
        ramped = [config for config in configs if config.view == "steps"]
        candidates = screen_configs(smooth, None)
        pilot = min(candidates, key=lambda candidate: candidate.loss, default=None)
        candidates += screen_configs(ramped, pilot if ramped else None)
        finalists = screening.train_finalists(candidates, n_finalists)
    return scaled.collect_results(dict(zip(candidates, smooth + ramped, strict=True)), finalists)


def _standardize_outcome(data: TrainingData) -> ScaledData:
    """Standardise y. The sign of `unit` makes the within-arm skewness non-negative."""
    centre = float(np.average(data.y, weights=data.weight))
    unit = math.sqrt(np.average(np.square(data.y - centre), weights=data.weight))
    if data.is_binary or not unit:
        return ScaledData(data, centre, unit)
    arm_means = np.bincount(data.arm, data.y) / np.bincount(data.arm).clip(1)
    skew = np.mean(((data.y - arm_means[data.arm]) / unit) ** 3)
    return ScaledData(data, centre, math.copysign(unit, skew))


def _build_objective(config: NetworkConfig, n_inputs: int, scaled: ScaledData) -> EffectLoss:
    link = Link()
    if scaled.data.is_binary:
        rate = float(np.clip(scaled.centre, _MIN_BASE_RATE, 1 - _MIN_BASE_RATE))
        link = Link("logistic", centre=scaled.centre, unit=scaled.unit or 1, rate=rate)
    elif config.growth:
        link = Link("growth", ceiling=math.log(2 * np.ptp(scaled.scale_outcome()) + 1))
    # A representation of width 1 is a single index, which an activation could only saturate.
    trunk = DenseStack((n_inputs, *config.trunk), "elu" if config.trunk[-1] > 1 else "linear")
    heads = DenseStack((config.trunk[-1], *config.head, link.outputs), copies=scaled.data.n_heads)
    return EffectLoss(EffectNetwork(trunk, heads, link), config.priors)


def _fit_bases(
    views: set[str], scaled: ScaledData, pilot: Candidate | None
) -> dict[str, InputBasis]:
    data, matrix = scaled.data, scaled.data.matrix
    columns = _select_active_columns(data, pilot) if pilot else []

    def fit_basis(view: str) -> InputBasis:
        if view == "steps":
            return RampBasis.fit(matrix, columns)
        if view.endswith("topics"):
            return TopicBasis.fit(matrix, data.n_common, int(view.split()[0]))
        return PlainBasis(matrix.shape[1])

    return {view: fit_basis(view) for view in views}


def _compute_input_norms(data: TrainingData, candidate: Candidate) -> Floats:
    """Return each common column's first-layer weight norm. Every basis starts with those."""
    assert isinstance(candidate.objective, EffectLoss)
    weights = get_input_weights(candidate.objective.network.trunk, to_numpy(candidate.best))
    inputs = np.nan_to_num(weights[:, : data.n_common]).astype(np.float64)
    return np.asarray(np.linalg.norm(inputs, axis=-1).sum(axis=0))


def _rank_columns(norms: Floats) -> list[int]:
    return list(np.argsort(-norms, kind="stable").tolist())


def _select_active_columns(data: TrainingData, pilot: Candidate) -> list[int]:
    """Return the columns that the group lasso kept, plus `_EXTRA_COLUMNS`, by descending norm."""
    norms = _compute_input_norms(data, pilot)
    n_active = np.sum(norms > _ACTIVE_WEIGHT_FRACTION * norms.max(initial=0))
    return _rank_columns(norms)[: n_active + _EXTRA_COLUMNS]
