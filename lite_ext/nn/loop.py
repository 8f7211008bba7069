"""The training loop: Adam on the members of a candidate, each with its own split of the rows.

Members train independently for a round, and record their weights and held-out loss at each
checkpoint. They then synchronise, and the candidate keeps the best checkpoint. A round is as long
as early stopping and memory allow, so synchronisation is rare, and no result depends on which
thread or machine trained a member.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lite_ext.data.folds import Split
from lite_ext.nn.arrays import get_namespace
from lite_ext.nn.optimizer import OptimizerState
from lite_ext.nn.schedule import Schedule
from lite_ext.nn.steps import FusedSteps, Losses, Objective, RoundPlan, TorchSteps
from lite_ext.utils.devices import CPU, Array, to_device

# The noise variance is re-estimated at this step interval, on this many held-out rows,
# independently of `validate_every`.
_NOISE_INTERVAL, _NOISE_ROW_COUNT = 50, 1024
_MAX_BLOCK_COST = 10**9  # weights x rows x steps: under a second, so that Ctrl-C responds
_MAX_CHECKPOINT_WEIGHTS = 2**21  # per member and round: trades memory for fewer rounds
_SINGLE_MEMBER_ROW_BLOCKS = 4  # per batch, so that a single member can use several threads


class MemberGroup(NamedTuple):
    """Members that are trained as one batch: one on the CPU, and all on any other device."""

    members: slice
    state: OptimizerState
    noise_variance: Losses


class Checkpoint(NamedTuple):
    step: int
    losses: Losses
    weights: Array


class RoundResult(NamedTuple):
    group: MemberGroup
    checkpoints: list[Checkpoint]


@dataclass(eq=False)
class Candidate:
    """One network and schedule, with a member for each split."""

    objective: Objective[Any]
    basis: Any  # the input basis, which transforms the features
    schedule: Schedule
    splits: Sequence[Split]
    best: Array  # (members, size): the initial weights, then the best checkpoint's
    losses: Losses = field(init=False)  # held-out losses of `best`; inf for a diverged member
    groups: list[MemberGroup] = field(init=False)
    step: int = 0
    best_step: int = 0

    def __post_init__(self) -> None:
        n = len(self.splits)
        groups = [slice(k, k + 1) for k in range(n)] if self.best.device == CPU else [slice(0, n)]
        self.groups = [
            MemberGroup(g, OptimizerState.from_weights(self.best[g]), np.ones(n)[g]) for g in groups
        ]
        self.losses = np.full(n, math.inf)

    @property
    def finite_member_indices(self) -> list[int]:
        """The members that have not diverged."""
        return list(np.flatnonzero(np.isfinite(self.losses)).tolist())

    @property
    def finite_member_weights(self) -> Array:
        return get_namespace(self.best).stack([self.best[k] for k in self.finite_member_indices])

    @property
    def loss(self) -> float:
        return self._average_losses(self.losses, self.finite_member_indices)

    @property
    def is_finished(self) -> bool:
        stale_steps = self.step - self.best_step
        return self.step >= self.schedule.max_steps or stale_steps >= self.schedule.patience

    def plan_round(self, until: float) -> RoundPlan:
        """Plan steps up to the checkpoint for `until`, or the first that could stop early."""
        schedule, sizes = self.schedule, [len(split.training) for split in self.splits]
        max_length = max(1, _MAX_CHECKPOINT_WEIGHTS // self.best.shape[1]) * schedule.validate_every
        end = min(until, self.step + max_length, self.best_step + schedule.patience)
        return RoundPlan(
            self.objective,
            schedule,
            self.objective.build_weight_priors(sum(sizes) / len(sizes)),
            batch_size=min(schedule.batch_size, *sizes),
            start=self.step,
            stop=schedule.round_up_to_checkpoint(end),
            max_blocks=_SINGLE_MEMBER_ROW_BLOCKS if len(sizes) == 1 else 1,
        )

    def end_round(self, results: Sequence[RoundResult]) -> None:
        self.groups = [result.group for result in results]
        for checkpoints in zip(*(result.checkpoints for result in results), strict=True):
            steps, losses, weights = zip(*checkpoints, strict=True)
            self.update_best(steps[0], np.concatenate(losses), weights)

    def update_best(self, step: int, losses: Losses, weights: Sequence[Array]) -> None:
        """Keep this checkpoint where it lowers the loss. `weights` has one array per group."""
        self.step, is_finite = step, np.isfinite(losses)
        xp, losses = get_namespace(self.best), np.where(is_finite, losses, math.inf)
        if self.schedule.shared_best_step:
            indices = np.flatnonzero(is_finite).tolist()
            if self._average_losses(losses, indices) < self._average_losses(self.losses, indices):
                self.best, self.losses, self.best_step = xp.concatenate(list(weights)), losses, step
        elif (is_better := losses < self.losses).any():
            mask = to_device(is_better[:, None], np.bool_, self.best.device)
            self.best = xp.where(mask, xp.concatenate(list(weights)), self.best)
            self.losses, self.best_step = np.minimum(losses, self.losses), step

    def _average_losses(self, losses: Losses, members: list[int]) -> float:
        rows = [len(self.splits[k].held_out) for k in members]
        return float(losses[members] @ rows) / sum(rows) if members else math.inf


def train_round(
    plan: RoundPlan,
    group: MemberGroup,
    data: Any,
    splits: Sequence[Split],
    threads: int,
    report_progress: Callable[[int], object],
) -> RoundResult:
    """Train `group` in place. `report_progress` gets steps x members after each block."""
    schedule, state, group_splits = plan.schedule, group.state, splits[group.members]
    steps: FusedSteps | TorchSteps
    if state.weights.device == CPU:
        steps = FusedSteps(plan, data, group_splits[0].training, state, threads)
    else:
        steps = TorchSteps(plan, data, [split.training for split in group_splits], state)
    held_out = [
        to_device(split.held_out[: schedule.max_validation_rows], np.int64, state.weights.device)
        for split in group_splits
    ]
    noise_rows = [rows[:_NOISE_ROW_COUNT] for rows in held_out]
    baseline = np.array(
        [plan.objective.compute_null_loss(data, rows) for rows in noise_rows], float
    )
    is_adaptive = baseline > 0
    block_steps = max(1, _MAX_BLOCK_COST // (state.weights.shape[1] * plan.batch_size))

    step, checkpoints = plan.start, []
    while step < plan.stop:
        checkpoint = schedule.round_up_to_checkpoint(step + 1)
        end = min(checkpoint, step + _NOISE_INTERVAL - step % _NOISE_INTERVAL, step + block_steps)
        steps.run(step, end, group.noise_variance)
        if end % _NOISE_INTERVAL == 0 and is_adaptive.any():
            ratios = steps.compute_held_out_losses(noise_rows)[is_adaptive] / baseline[is_adaptive]
            group.noise_variance[is_adaptive] = np.fmin(group.noise_variance[is_adaptive], ratios)
        if end == checkpoint:
            losses = steps.compute_held_out_losses(held_out)
            checkpoints.append(Checkpoint(end, losses, steps.copy_average()))
        report_progress((end - step) * len(group_splits))
        step = end
    return RoundResult(group, checkpoints)
