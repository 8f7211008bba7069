"""Trains every candidate for a few steps, and only the best, the finalists, to completion."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from lite_ext.nn.jobs import Job, ProgressCallback, Trainer, TrainingSource, ignore_progress
from lite_ext.nn.loop import Candidate
from lite_ext.nn.schedule import Schedule
from lite_ext.nn.steps import Objective
from lite_ext.utils.devices import Device, enable_autograd, to_device

# Screening takes this fraction of `max_steps`, up to this many steps. More steps rank the
# candidates more reliably, and spend more time on those that are eliminated.
_SCREENING_FRACTION, _MAX_SCREENING_STEPS = 0.3, 600


@dataclass(frozen=True)
class Screening:
    source: TrainingSource
    device: Device
    rng: np.random.Generator
    report_progress: ProgressCallback

    @cached_property
    def _trainer(self) -> Trainer:
        return Trainer(self.source, self.device)

    def create_candidate(
        self, objective: Objective[Any], basis: Any, schedule: Schedule
    ) -> Candidate:
        splits = self.source.splits
        rng = np.random.RandomState(self.rng.integers(2**63) % 2**32)
        weights = to_device(objective.draw_initial_weights(len(splits), rng), None, self.device)
        with enable_autograd(self.device):
            return Candidate(objective, basis, schedule, splits, weights)

    def screen(self, candidates: Sequence[Candidate]) -> None:
        self._train_until({c: _count_screening_steps(c.schedule) for c in candidates})

    def train_finalists(self, candidates: Sequence[Candidate], n_finalists: int) -> list[Candidate]:
        """Train the best `n_finalists` fully, and return those with a finite loss, best first."""
        finalists = sorted(candidates, key=lambda candidate: candidate.loss)[:n_finalists]
        self._train_until(dict.fromkeys(finalists, math.inf))
        if finite := [finalist for finalist in finalists if finalist.finite_member_indices]:
            return sorted(finite, key=lambda finalist: finalist.loss)
        raise ValueError(
            "Every member diverged: none reached a finite held-out loss. Lower learning_rate or, "
            "with a paper preset, rescale X and y."
        )

    def _train_until(self, until: dict[Candidate, float]) -> None:
        while active := [c for c in until if c.step < until[c] and not c.is_finished]:
            plans = {candidate: candidate.plan_round(until[candidate]) for candidate in active}
            jobs = [
                Job(plans[c], c.basis, id(c.basis), group) for c in active for group in c.groups
            ]
            with enable_autograd(self.device):
                results = iter(self._trainer.run_jobs(jobs, self.report_progress))
            for candidate in active:
                candidate.end_round(list(islice(results, len(candidate.groups))))


def _count_screening_steps(schedule: Schedule) -> int:
    step_count = min(_MAX_SCREENING_STEPS, _SCREENING_FRACTION * schedule.max_steps)
    return schedule.round_up_to_checkpoint(step_count)


@contextmanager
def show_progress(
    label: str, schedule: Schedule, member_count: int, n_candidates: int, n_finalists: int
) -> Iterator[ProgressCallback]:
    """Yield a callback that counts steps x members, on a progress bar if stderr is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield ignore_progress
        return
    from rich.console import Console
    from rich.progress import Progress

    extra_steps = (n_candidates - n_finalists) * _count_screening_steps(schedule)
    steps_per_member = n_finalists * schedule.max_steps + extra_steps
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=member_count * steps_per_member)
        yield lambda steps: bar.advance(task, steps)
