"""Training, prediction and start-up times: `pytest bench/test_estimator_speed.py`."""

import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from threadpoolctl import threadpool_limits

from bench.league import peers, select_problems
from bench.league.problem import HORIZON
from bench.peers import train_in_pytorch
from bench.suites import load_news_style
from lite_ext import LITE
from lite_ext.datasets import load_ihdp, simulate
from lite_ext.estimators.presets import PRESETS

pytestmark = pytest.mark.filterwarnings("ignore")

# (preset, members, steps, divisor). PyTorch runs steps // divisor steps, because its cost per step
# is constant and it has no set-up cost to amortise.
TRAINING_CASES = {
    "ihdp, 1 member": ("ihdp", None, 2000, 10),
    "ihdp, 16 members": ("ihdp", 16, 1000, 10),
    "news, 1 member": ("news", None, 500, 10),
}


@pytest.mark.parametrize("method", ["lite_ext", "pytorch, a tenth of the steps"])
@pytest.mark.parametrize("name", TRAINING_CASES)
def test_preset_training_time(timed, name, method):
    preset, members, steps, divisor = TRAINING_CASES[name]
    data = (load_ihdp() if preset == "ihdp" else load_news_style(1))[0]
    if method == "lite_ext":
        model = LITE.from_paper(preset, n_members=members, max_steps=steps)
        timed(name, lambda: model.fit(data.X, data.y, data.treatment), rounds=3)
        assert model.candidates_.steps[0] == steps
    else:
        x = torch.tensor(data.X if preset == "ihdp" else data.X.toarray()).float()
        tensors = x, torch.tensor(data.y).float(), torch.tensor(data.treatment)
        timed(
            name, lambda: train_in_pytorch(*tensors, PRESETS[preset], steps // divisor, members), 3
        )


@pytest.mark.parametrize("method", ["lite_ext", "grf", "bart", "load-grf", "load-dbarts"])
@pytest.mark.parametrize(
    "name", [*list(select_problems([]))[3::12], *list(select_problems(["survival/"]))[::4]]
)
def test_league_time_on_one_thread(timed, name, method):
    """A fit, and effects with intervals for the test rows.

    The methods "load-" only start R and pass the data, so subtract their times from the peers'.
    """
    problem, threads = select_problems([name])[name](), torch.get_num_threads()

    if (event := getattr(problem, "event", None)) is not None and "bart" in method:
        pytest.skip("BART has no censored outcomes here")
    LITE(max_steps=1).fit(problem.x[:200], problem.y[:200], problem.treatment[:200])  # imports

    def fit_and_predict():
        model = LITE(horizon=None if event is None else HORIZON)
        model.fit(problem.x, problem.y, problem.treatment, event=event)
        return model.predict_all(problem.x_test, check_support=False)

    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            run_peer = partial(peers.measure_peer, problem, method)
            if method.startswith("load-"):
                run_peer = partial(peers.run_r, method, *problem[:4], [0, 1])
            timed(name, fit_and_predict if method == "lite_ext" else run_peer, 1)
    finally:
        torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def model():
    data = simulate(700, n_columns=25)
    return LITE().fit(data.X, data.y, data.treatment)


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame])
def test_predict_time_for_one_row(timed, model, container):
    row = container(simulate(1, n_columns=25).X)
    timed("predict one row", lambda: model.predict(row))


@pytest.mark.parametrize(
    "program",
    [
        "import torch",
        "import torch, lite_ext",
        "from lite_ext import laplacian_penalty",
        "from lite_ext import LITE",
        "from lite_ext.cli import main; main(['--help'])",
    ],
)
def test_start_up_time(timed, program):
    timed("start-up", lambda: subprocess.check_output([sys.executable, "-c", program]), rounds=3)
