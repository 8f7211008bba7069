"""Blocks of training steps: in PyTorch on any device, or fused on the CPU without the GIL.

Step s reads `batch_size` of a member's training rows cyclically, from index s * batch_size.
"""

__lazy_modules__ = ["torch"]

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import _lite_ext_cpu
import numpy as np
import torch
from numpy.typing import NDArray

from lite_ext.data.folds import Rows
from lite_ext.nn.inputs import MAX_GATHERED_ELEMENTS
from lite_ext.nn.optimizer import OptimizerState, WeightPriors
from lite_ext.nn.schedule import Schedule
from lite_ext.nn.weights import Weights
from lite_ext.ops import native
from lite_ext.utils.arrays import get_address
from lite_ext.utils.devices import Array, to_device

Losses = NDArray[np.float64]  # one for each member


class Objective[Data](Protocol):
    """A network and its loss. Weights are (members, size).

    `Data` is a named tuple of arrays with one row per observation, or None. Its first field is the
    network's input `x`. `rows` (members, b) are indices into those arrays.
    """

    def draw_initial_weights(self, member_count: int, rng: np.random.RandomState) -> Weights: ...

    def build_weight_priors(self, row_count: float) -> WeightPriors:
        """The terms that depend only on the weights, for members with `row_count` training rows."""

    def compute_loss(self, batch: Data, weights: Array, noise_variance: Array) -> Array:
        """Each member's loss without the weight priors. `batch` holds (members, b, ...) arrays."""

    def compute_held_out_loss(self, data: Data, weights: Array, rows: Array) -> Array: ...

    def compute_null_loss(self, data: Data, rows: Array) -> float | None:
        """The held-out loss of predicting the mean, or None to fix the noise variance at 1.

        The noise variance, which scales the priors, is a member's held-out loss divided by this.
        """

    def to_native(self, data: Data) -> object:
        """The same losses for the CPU kernels. `data` must outlive the result."""


@dataclass(frozen=True, eq=False)
class RoundPlan:
    """One round of a candidate: the steps in range(start, stop)."""

    objective: Objective[Any]
    schedule: Schedule
    priors: WeightPriors
    batch_size: int
    start: int
    stop: int
    max_blocks: int = 1  # row blocks per batch, which the CPU kernel's threads process in parallel


class TorchSteps:
    """Trains all members as one batch. No individual step synchronises with the device."""

    def __init__(
        self, plan: RoundPlan, data: Any, training: Sequence[Rows], state: OptimizerState
    ) -> None:
        self._plan, self._data, self._training, self._state = plan, data, training, state

    def run(self, start: int, stop: int, noise_variance: Losses) -> None:
        plan, state, steps = self._plan, self._state, np.arange(start, stop)
        variance = to_device(noise_variance, np.float32, state.weights.device)
        counts = to_device(steps + 1, np.float32, state.weights.device)
        rates = plan.schedule.compute_learning_rates(steps).tolist()
        warm_up = plan.schedule.compute_warm_up(steps).tolist()
        add_priors = plan.priors.make_gradient_adder(state.weights, variance)
        ones = torch.ones_like(variance)
        for k, batch in enumerate(self._iterate_batches(steps)):
            weights = state.weights.detach().requires_grad_()
            loss = plan.objective.compute_loss(batch, weights, variance)
            (gradient,) = torch.autograd.grad(loss, weights, ones)
            add_priors(gradient, warm_up[k])
            plan.schedule.adam.step(state, gradient, counts[k], rates[k])

    def _iterate_batches(self, steps: Rows) -> Iterator[Any]:
        """Each step's rows of the data, gathered for as many steps at once as memory allows."""
        size, data = self._plan.batch_size, self._data
        indices = steps[:, None] * size + np.arange(size)
        rows = np.stack([split[indices % len(split)] for split in self._training], axis=1)
        steps_per_chunk = max(1, MAX_GATHERED_ELEMENTS // (rows[0].size * data.x.shape[1]))
        for chunk in to_device(rows, np.int64, self._state.weights.device).split(steps_per_chunk):
            arrays = [[None] * len(chunk) if array is None else array[chunk] for array in data]
            yield from map(data._make, zip(*arrays, strict=True))

    def compute_held_out_losses(self, rows: Sequence[Array]) -> Losses:
        """The moving average's loss, for each member on its own rows."""
        losses, sizes = np.empty(len(rows)), np.array([len(member_rows) for member_rows in rows])
        for size in np.unique(sizes):
            selected = np.flatnonzero(sizes == size).tolist()
            weights = torch.stack([self._state.average[k] for k in selected])
            stacked_rows = torch.stack([rows[k] for k in selected])
            loss = self._plan.objective.compute_held_out_loss(self._data, weights, stacked_rows)
            losses[selected] = loss.cpu().numpy()
        return losses

    def copy_average(self) -> Array:
        return self._state.average.clone()


class FusedSteps:
    """Trains one member on the CPU, with one kernel call per block of steps."""

    def __init__(
        self, plan: RoundPlan, data: Any, training: Rows, state: OptimizerState, threads: int
    ) -> None:
        steps, size = np.arange(plan.start, plan.stop), state.weights.size
        rows = np.require(training, np.int64, "C")
        rates = plan.schedule.compute_learning_rates(steps).astype(np.float32)
        warm_up = plan.schedule.compute_warm_up(steps).astype(np.float32)
        self._keep_alive = plan, data, state, rows  # The kernel holds raw pointers.
        self._loss = plan.objective.to_native(data)
        self._member = _lite_ext_cpu.MemberState(
            weight_count=size,
            rows=rows.ctypes.data,
            row_count=len(rows),
            batch_size=plan.batch_size,
            max_blocks=plan.max_blocks,
            priors=plan.priors.to_native(size),
            **{name: get_address(x, np.float32) for name, x in state._asdict().items()},
            **asdict(plan.schedule.adam),
        )
        self._start, self._threads, self._average = plan.start, threads, state.average
        self._rates, self._warm_up = rates, warm_up

    def run(self, start: int, stop: int, noise_variance: Losses) -> None:
        native.kernels.run_steps(
            self._loss,
            self._member,
            first=start,
            count=stop - start,
            learning_rates=self._rates[start - self._start :].ctypes.data,
            warm_up=self._warm_up[start - self._start :].ctypes.data,
            noise_variance=noise_variance.item(),
            threads=self._threads,
        )

    def compute_held_out_losses(self, rows: Sequence[Array]) -> Losses:
        (indices,) = rows
        weights, address = self._average.ctypes.data, get_address(indices, np.int64)
        loss = native.kernels.compute_held_out_loss(
            self._loss, weights=weights, rows=address, b=indices.size, threads=self._threads
        )
        return np.array([loss])

    def copy_average(self) -> Array:
        return self._average.copy()
