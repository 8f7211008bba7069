"""Run times of fits and commands: against an earlier release, and on one core against two.

    pip install --no-deps --target before/ PATH_TO_THAT_RELEASE
    LITE_EXT_BEFORE=before pytest bench/test_waiting_times.py

Each job runs in a separate process. Imports and data generation are excluded from its time. The
variants of a job take turns, because the speed of a shared machine drifts.
"""

import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import lite_ext
from bench.jobs import VARIANTS

FIT_ROWS = [700, 5000, 100_000, 1_000_000]
CASES = [
    *((job, rows) for job in ("analyze", "lite-ext fit") for rows in (2000, 100_000, 1_000_000)),
    ("analyze, 25 arms", 60_000),
    ("recommend one row at a time", 300),
    ("explain", 10_000),
    ("effect and interval", 1_000_000),
    ("lite-ext predict, CSV", 100),
    ("lite-ext predict, CSV", 1_000_000),
    ("lite-ext predict, Parquet", 1_000_000),
]

FEATURES = (
    *(f"{job}, {name}" for job in ("analyze", "lite-ext fit") for name in VARIANTS),
    "surrogate pipeline",
    "lite-ext surrogate",
    "evaluate",
    "lite-ext evaluate",
    "report",
)


@pytest.fixture
def start_job(tmp_path_factory):
    """Return a function that prepares a job in a new process, and returns one that runs it."""

    def start_worker(job, rows, version="now", threads=2):
        package_root = Path(lite_ext.__file__).parents[1]
        if version == "before" and not (package_root := os.environ.get("LITE_EXT_BEFORE")):
            pytest.skip("LITE_EXT_BEFORE does not name an installed release")
        limits = dict.fromkeys(
            ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], str(threads)
        )
        environment = os.environ | limits | {"PYTHONPATH": str(Path(package_root).resolve())}
        # The jobs that score a file share one fit.
        directory = tmp_path_factory.getbasetemp() / f"{version}-{job.partition(',')[0]}"
        directory.mkdir(exist_ok=True)
        script = Path(__file__).with_name("jobs.py")
        command = [sys.executable, "-P", script, job, str(rows), directory]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        worker = workers.enter_context(subprocess.Popen(command, env=environment, **pipes))
        assert worker.stdout.readline() == "ready\n"

        def run_once():
            print(file=worker.stdin, flush=True)
            assert worker.stdout.readline() == "done\n"

        return run_once

    with ExitStack() as workers:
        yield start_worker


@pytest.fixture
def time_job(benchmark, start_job, capsys):
    def measure_job(job, rows, **variants):
        """Print each variant's median time over the job's, and record it in `extra_info`."""
        runners = {name: start_job(job, rows, **options) for name, options in variants.items()}
        seconds = {name: [] for name in variants}

        def run_variants():
            for name, run_once in runners.items():
                start = time.perf_counter()
                run_once()
                seconds[name].append(time.perf_counter() - start)

        benchmark.group = f"{job}, {rows:,} rows"
        rounds = 5 if rows < 10_000 else 3 if job == "LITE.fit" else 1
        benchmark.pedantic(start_job(job, rows), setup=run_variants, rounds=rounds)
        median = benchmark.stats["median"]
        ratios = {name: round(statistics.median(x) / median, 2) for name, x in seconds.items()}
        benchmark.extra_info |= ratios
        with capsys.disabled():
            print(f"\n{benchmark.group}: {median:.3g} s", ratios or "")

    return measure_job


@pytest.mark.parametrize("rows", FIT_ROWS)
def test_fit_time(time_job, rows):
    time_job("LITE.fit", rows, before={"version": "before"}, one_core={"threads": 1})


@pytest.mark.parametrize(("job", "rows"), CASES)
def test_job_time(time_job, job, rows):
    time_job(job, rows, before={"version": "before"})


@pytest.mark.parametrize("rows", [2000, 100_000])
@pytest.mark.parametrize("job", FEATURES)
def test_feature_time(time_job, job, rows):
    time_job(job, rows)
