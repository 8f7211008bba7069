"""Runs a round's member groups as tasks: on the local threads, or on a Dask cluster."""

__lazy_modules__ = ["joblib.parallel", "lite_ext.ops"]

import copy
import math
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

from joblib.parallel import get_active_backend

from lite_ext.data.folds import Split
from lite_ext.nn.loop import MemberGroup, RoundResult, train_round
from lite_ext.nn.steps import RoundPlan
from lite_ext.ops import cpu
from lite_ext.utils.devices import CPU, Device
from lite_ext.utils.threads import map_in_threads, raise_if_cancelled

ProgressCallback = Callable[[int], object]


class TrainingSource(Protocol):
    """The training data on the host, in a form that can be pickled."""

    @property
    def splits(self) -> Sequence[Split]: ...

    def to_arrays(self, basis: Any, device: Device) -> Any:
        """Return the `Objective` data for the input basis."""


class Job(NamedTuple):
    plan: RoundPlan
    basis: Any
    basis_id: int  # the same in every copy of the basis
    group: MemberGroup

    @property
    def cost(self) -> int:
        return (self.plan.stop - self.plan.start) * math.prod(self.group.state.weights.shape)


def ignore_progress(step_count: int) -> None:
    pass


class Trainer:
    """One process's copy of the data, which all its jobs share."""

    def __init__(self, source: TrainingSource, device: Device) -> None:
        self._source, self._device, self._lock = source, device, threading.Lock()
        self._arrays: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._device)

    def run_jobs(self, jobs: Sequence[Job], report_progress: ProgressCallback) -> list[RoundResult]:
        """Return each job's result. The costliest start first, to balance the load."""
        order = sorted(range(len(jobs)), key=lambda k: -jobs[k].cost)
        run = self._run_locally if self._client is None else self._run_on_cluster
        results = dict(zip(order, run([jobs[k] for k in order], report_progress), strict=True))
        return [results[k] for k in range(len(jobs))]

    def run_job(self, job: Job, report_progress: ProgressCallback, threads: int = 1) -> RoundResult:
        def on_block(step_count: int) -> None:
            raise_if_cancelled()
            report_progress(step_count)

        with self._lock:
            if job.basis_id not in self._arrays:
                self._arrays[job.basis_id] = self._source.to_arrays(job.basis, self._device)
        data, splits = self._arrays[job.basis_id], self._source.splits
        return train_round(job.plan, job.group, data, splits, threads, on_block)

    def _run_locally(self, jobs: list[Job], report_progress: ProgressCallback) -> list[RoundResult]:
        threads = cpu.get_team_size() if len(jobs) == 1 else 1
        run = partial(self.run_job, report_progress=report_progress, threads=threads)
        return map_in_threads(run, jobs) if self._device == CPU else list(map(run, jobs))

    def _run_on_cluster(
        self, jobs: list[Job], report_progress: ProgressCallback
    ) -> list[RoundResult]:
        futures = [
            self._client.submit(partial(_run_on_worker, job), self._remote, pure=False, priority=-k)
            for k, job in enumerate(jobs)
        ]
        try:
            for job, future in zip(jobs, futures, strict=True):
                future.exception()  # waits for it
                report_progress((job.plan.stop - job.plan.start) * len(job.group.noise_variance))
            return list(self._client.gather(futures))
        finally:
            self._client.cancel(futures)

    @cached_property
    def _client(self) -> Any:
        """That of joblib's Dask back end, unless this fit is itself one of its tasks."""
        if (client := getattr(get_active_backend()[0], "client", None)) is None:
            return None
        from distributed import get_worker

        try:
            get_worker()
        except ValueError:
            return client
        return None

    @cached_property
    def _remote(self) -> Any:
        """Each worker gets one copy for all rounds. If one dies, the others have the data."""
        self._client.wait_for_workers(1)
        return self._client.scatter(self, broadcast=True, hash=False)


def _run_on_worker(job: Job, trainer: Trainer) -> RoundResult:
    """The job's state is copied, because Dask may run the same task again."""
    return trainer.run_job(job._replace(group=copy.deepcopy(job.group)), ignore_progress)
