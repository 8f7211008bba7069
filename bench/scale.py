"""Time and peak memory by row count. Each measurement runs in a separate process.

python -m bench.scale --rows 10000 100000 1000000 --methods lite x-learner encoder
python -m bench.scale --rows 100000 --methods penalty
"""

__lazy_modules__ = ["torch"]  # A fit doesn't import it, so it must not count in the peak memory.

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd
import torch

import lite_ext
from bench.cache import load_or_compute
from bench.methods import METHODS
from lite_ext.datasets import Dataset, simulate

COLUMN_COUNT = 50
COVARIATES = [f"x{j}" for j in range(COLUMN_COUNT)]
Results = dict[str, float]


@contextmanager
def record_time(results: Results, name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    results[f"{name} s"] = time.perf_counter() - start


def read_memory_gb(field: str, process: int | str = "self") -> float:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    return int(status[field].split()[0]) * 1024 / 1e9


def measure_penalty(n_rows: int, results: Results) -> None:
    z, h = (torch.randn(n_rows, width, requires_grad=True) for width in (32, 2))
    before = read_memory_gb("VmRSS")
    with record_time(results, "fit"):
        lite_ext.laplacian_penalty(z, h).backward()
    results["GB beyond inputs"] = read_memory_gb("VmHWM") - before


def measure_estimator(method: str, data: Dataset, results: Results) -> None:
    with record_time(results, "fit"):
        if method == "encoder":
            secondary = data.outcomes + data.y[:, None]
            predict = lite_ext.SurrogateEncoder().fit(data.X, data.y, secondary).transform
        else:
            predict = METHODS[method](data).predict
    with record_time(results, "predict"):
        predict(data.X)
    if method != "encoder":
        test = simulate(20_000, n_columns=COLUMN_COUNT, random_state=1)
        results["root PEHE"] = test.root_pehe(predict(test.X))


def as_frame(data: Dataset) -> pd.DataFrame:
    table = pd.DataFrame(data.X, columns=COVARIATES, copy=False)
    return table.assign(y=data.y, t=data.treatment)


def measure_analysis(data: Dataset, results: Results) -> None:
    table = as_frame(data)
    with record_time(results, "fit"):
        analysis = lite_ext.analyze(table, outcome="y", treatment="t", covariates=COVARIATES)
    with record_time(results, "report"), tempfile.TemporaryDirectory() as directory:
        analysis.report(Path(directory, "report.html"))


def measure_command_line(data: Dataset, results: Results) -> None:
    """Run `lite-ext fit` and `predict` on a Parquet file, each in a separate process."""
    with tempfile.TemporaryDirectory() as directory:
        file, out = Path(directory, "data.parquet"), Path(directory, "out")
        as_frame(data).to_parquet(file, row_group_size=100_000)
        roles = "--outcome", "y", "--treatment", "t", "--all-but", "y"
        for name, *arguments in (
            ("fit", file, *roles, "--out", out),
            ("predict", out, file, "--out", Path(directory, "scored.parquet")),
        ):
            with record_time(results, name):
                command = [sys.executable, "-m", "lite_ext.cli", name, *arguments]
                process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
                results[f"{name} GB"] = poll_peak_memory(process)


def poll_peak_memory(process: subprocess.Popen[bytes]) -> float:
    """Return the peak RSS in GB. `wait4`'s value would include the parent's size at the fork."""
    peak = 0.0
    while process.poll() is None:
        with suppress(KeyError, OSError):  # the process has just exited
            peak = read_memory_gb("VmHWM", process.pid)
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return peak


def measure_method(method: str, n_rows: int) -> Results:
    warnings.simplefilter("ignore")
    results: Results = {}
    if method == "penalty":
        measure_penalty(n_rows, results)
        return results
    data = simulate(n_rows, n_columns=COLUMN_COUNT)
    if method != "encoder":  # Real data has no potential outcomes, so free their memory.
        data = replace(data, outcomes=data.outcomes[:1].copy(), propensity=None)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, to exclude the simulation
    if method == "command-line":
        measure_command_line(data, results)
        return results
    if method == "analyze":
        measure_analysis(data, results)
    else:
        measure_estimator(method, data, results)
    return results | {"peak GB": read_memory_gb("VmHWM"), "allowed GB": 2 * data.X.nbytes / 1e9 + 1}


def measure_in_subprocess(method: str, n_rows: int) -> Results:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_method, method, n_rows).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[10_000, 100_000, 1_000_000])
    choices = [*METHODS, "encoder", "analyze", "command-line", "penalty"]
    parser.add_argument("--methods", nargs="+", choices=choices, default=["lite"])
    options = parser.parse_args()
    table = {
        (method, n): load_or_compute(
            f"scale/{method}-{n}", partial(measure_in_subprocess, method, n)
        )
        for method, n in product(options.methods, options.rows)
    }
    print(pd.DataFrame(table).T.to_string(float_format="{:.3f}".format, na_rep=""))
