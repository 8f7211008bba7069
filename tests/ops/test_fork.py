"""A process forked after OpenMP threads have run returns the same results, without deadlock."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import multiprocessing

# Imported before torch, scikit-learn runs on its own copy of OpenMP.
from sklearn.ensemble import HistGradientBoostingRegressor
import numpy
import threadpoolctl
import torch

import lite_ext

torch.set_num_threads(2)
torch.manual_seed(0)
z, h = torch.randn(900, 40), torch.randn(900, 2)
data = lite_ext.datasets.simulate(200, random_state=0)
runtimes = threadpoolctl.ThreadpoolController().select(user_api="openmp").info()
gnu_only = all(runtime["prefix"] == "libgomp" for runtime in runtimes)


def compute_penalty():
    return lite_ext.laplacian_penalty(z, h).item()


def multiply_matrices():
    return (z @ z.T).square().sum().item()


def fit_boosting():
    return HistGradientBoostingRegressor(max_iter=2).fit(data.X, data.y).predict(data.X).tolist()


def fit_and_predict():
    model = lite_ext.LITE(preset="simulation", max_steps=30, random_state=0)
    return model.fit(data.X, data.y, data.treatment).predict(data.X).tolist()


for task in (compute_penalty, multiply_matrices, fit_boosting, fit_and_predict):
    expected = task()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        numpy.testing.assert_allclose(pool.apply_async(task).get(timeout=60), expected, 1e-4, 1e-6)
        assert pool.apply(torch.get_num_threads) == (2 if gnu_only else 1)
    assert task() == expected, task
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
def test_forked_process_matches_parent():
    # Python warns about forking a multi-threaded process, which is the case under test.
    command = [sys.executable, "-W", "ignore:This process:DeprecationWarning", "-c", PROGRAM]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "2"}, check=True)
