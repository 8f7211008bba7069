"""Fits on a real Dask cluster of two worker processes."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import distributed
import joblib
import numpy as np
import pandas as pd
import pytest

from bench.cluster import get_worker_counts, install_byte_counter, start_cluster
from lite_ext import LITE
from lite_ext.cli import main
from lite_ext.datasets import simulate

DATA = simulate(40_000, n_columns=100)


def fit_and_predict():
    model = LITE(n_members=4, max_steps=200, random_state=0)
    return model.fit(DATA.X, DATA.y, DATA.treatment).predict(DATA.X[:500])


def fit_on_cluster():
    with joblib.parallel_config(backend="dask"):
        return fit_and_predict()


@pytest.fixture(scope="module")
def local_effects():
    return fit_and_predict()


@pytest.fixture(scope="module")
def client():
    with start_cluster(2, 2) as cluster, distributed.Client(cluster) as client:
        yield client


def count_executed_tasks(client):
    return np.array([tasks for tasks, _ in client.run(get_worker_counts).values()])


def test_dask_fit_matches_local_and_sends_data_once_per_worker(client, local_effects):
    client.run(install_byte_counter)
    np.testing.assert_allclose(fit_on_cluster(), local_effects, atol=1e-4, equal_nan=False)
    tasks, received = np.transpose([*client.run(get_worker_counts).values()])
    assert tasks.min() > 0
    assert received.max() < 2 * 4 * DATA.X.size


def test_single_worker_with_one_thread_runs_tasks():
    data = simulate(200, n_columns=5)
    with start_cluster(1, 1) as cluster, distributed.Client(cluster) as client:
        with joblib.parallel_config(backend="dask"):
            LITE(max_steps=10).fit(data.X, data.y, data.treatment)
        assert count_executed_tasks(client).sum() > 0


def test_cli_scheduler_option_runs_tasks_on_workers(client, tmp_path):
    data = simulate(300, n_columns=5)
    table = pd.DataFrame(data.X).add_prefix("x").assign(t=data.treatment, y=data.y)
    table.to_csv(tmp_path / "data.csv")
    command = ["fit", f"{tmp_path}/data.csv", "--outcome=y", "--treatment=t", "--all-but=y"]
    before = count_executed_tasks(client).sum()
    assert main([*command, f"--out={tmp_path}/run", f"--scheduler={client.scheduler.address}"]) == 0
    assert count_executed_tasks(client).sum() > before
    assert len(pd.read_csv(tmp_path / "run/effects.csv").effect.dropna()) == 300


def test_dask_fit_survives_killed_worker(client, local_effects):
    processes = client.run(os.getpid)
    with ThreadPoolExecutor(1) as pool:
        fit = pool.submit(fit_on_cluster)
        while not (busy := [worker for worker, tasks in client.processing().items() if tasks]):
            assert not fit.done(), f"the fit ended before any worker had a task: {fit.exception()}"
            time.sleep(0.005)
        os.kill(processes[busy[0]], signal.SIGKILL)
        assert np.allclose(fit.result(timeout=120), local_effects, atol=1e-4)
