"""Fault tolerance and concurrency: SIGINT, kills, full disks, threads and worker processes."""

import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest

import lite_ext
from lite_ext.datasets import simulate

DATA = simulate(500)


def fit_model(seed):
    model = lite_ext.LITE(n_members=2, max_steps=60, random_state=seed)
    return model.fit(DATA.X, DATA.y, DATA.treatment)


def fit_and_predict(seed):
    return fit_model(seed).predict(DATA.X)


@pytest.fixture(scope="module")
def models():
    return [fit_model(seed) for seed in range(4)]


@pytest.fixture
def saved_path(models, tmp_path):
    """The path of a saved model. Teardown verifies that the file is intact."""
    path = tmp_path / "model.safetensors"
    models[0].save(path)
    yield path
    assert np.array_equal(lite_ext.load(path).predict(DATA.X), models[0].predict(DATA.X))


def start_python(program, *arguments):
    # A shell starts background jobs with SIGINT ignored, and child processes inherit that.
    preamble = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    command = [sys.executable, "-c", preamble + program, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_sigint_stops_fit_that_would_take_hours():
    program = """
from lite_ext import LITE
from lite_ext.datasets import simulate
data = simulate(20_000, n_columns=50)
while True:
    try:
        print("fitting", flush=True)
        LITE(max_steps=10**8, patience=10**8).fit(data.X, data.y, data.treatment)
    except KeyboardInterrupt:
        print("stopped", flush=True)
"""
    with start_python(program) as process:
        (timeout := threading.Timer(90, process.kill)).start()
        try:
            for delay in (0.2, 1, 2):  # interrupts different stages of the fit
                assert process.stdout.readline() == "fitting\n"
                time.sleep(delay)
                process.send_signal(signal.SIGINT)
                assert "stopped\n" in iter(process.stdout.readline, "")
        finally:
            timeout.cancel()
            process.kill()


def test_sigint_exits_cli_quietly_and_keeps_previous_model(saved_path, tmp_path):
    data = simulate(50_000)
    table = pd.DataFrame(data.X).add_prefix("x").assign(t=data.treatment, y=data.y)
    table.to_parquet(tmp_path / "data.parquet")
    program = "import sys; from lite_ext.cli import main; sys.exit(main())"
    options = ["--outcome=y", "--treatment=t", "--all-but=y", "--overwrite", "--out", tmp_path]
    with start_python(program, "fit", tmp_path / "data.parquet", *options) as process:
        assert process.stdout.readline() == "Read 50,000 rows.\n"
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=20)
    assert (process.returncode, errors.strip()) == (130, "")
    assert {path.name for path in tmp_path.iterdir()} == {"data.parquet", saved_path.name}


@pytest.mark.parametrize("fault", ["full disk", "kill"])
def test_interrupted_save_keeps_previous_model(models, saved_path, tmp_path, fault):
    """Past RLIMIT_FSIZE, a write fails if SIGXFSZ is ignored, and otherwise kills the process."""
    program = """
import os, resource, sys, lite_ext
other, target, fault = sys.argv[1:]
model = lite_ext.load(other)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fault == "kill" else signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(other) // 2,) * 2)
try:
    model.save(target, overwrite=True)
except OSError:
    sys.exit(3)
"""
    models[1].save(tmp_path / "other")
    with start_python(program, tmp_path / "other", saved_path, fault) as process:
        _, errors = process.communicate(timeout=60)
    assert process.returncode == (-signal.SIGXFSZ if fault == "kill" else 3), errors
    if fault == "full disk":
        assert {path.name for path in tmp_path.iterdir()} == {"other", saved_path.name}


def test_fit_is_thread_safe(models):
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(fit_and_predict, range(4), timeout=120))
    assert np.allclose(actual, [model.predict(DATA.X) for model in models], atol=1e-4)


def test_predict_is_thread_safe(models):
    parts = [DATA.X[start : start + 1 + start % 97] for start in range(400)]
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(models[0].predict, parts, timeout=120))
    assert all(map(np.array_equal, actual, map(models[0].predict, parts)))


def test_fit_and_predict_work_in_worker_processes(models):
    expected = [model.predict(DATA.X) for model in models]
    with joblib.Parallel(n_jobs=2, timeout=120) as parallel:
        fitted = parallel(joblib.delayed(fit_and_predict)(seed) for seed in range(4))
        predicted = parallel(joblib.delayed(model.predict)(DATA.X) for model in models)
    assert np.allclose(fitted, expected, atol=1e-4)
    assert np.allclose(predicted, expected, atol=1e-5)
