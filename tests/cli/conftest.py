from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pytest

from lite_ext import LITE, analyze
from lite_ext.cli import main, study

FIT_OPTIONS = ["--outcome=spend", "--treatment=mail", "--control=none", "--all-but=id,note,visits"]


@dataclass
class CommandResult:
    status: int
    out: str
    err: str


@pytest.fixture(scope="module")
def small_estimator():
    """Make the commands that run in this process fit a small LITE model."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            study, "analyze", partial(analyze, estimator=LITE(n_members=2, max_steps=150))
        )
        yield


@pytest.fixture
def run_cli(capsys):
    def run_cli(*arguments):
        capsys.readouterr()
        return CommandResult(main(list(map(str, arguments))), *capsys.readouterr())

    return run_cli


@pytest.fixture(scope="session")
def customers():
    """The effect of `mail` on `spend` is 3 where `city` is Zürich, and otherwise 0."""
    rng = np.random.default_rng(0)
    n = 600
    table = pd.DataFrame(
        {
            "id": [f"{i:04}" for i in range(n)],
            "note": rng.choice(["=1+1", "plain", 'a, "b"\nc'], n),
            "age": rng.integers(18, 80, n),
            "income": np.where(rng.random(n) < 0.1, np.nan, rng.uniform(0, 5000, n).round(2)),
            "city": rng.choice(["Zürich", "Paris, TX"], n),
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(999, size=n), "D"),
            "member": rng.random(n) < 0.5,
            "mail": rng.choice(["letter", "none"], n),
        }
    )
    spend = 3 * ((table.mail == "letter") & (table.city == "Zürich")) + rng.normal(0, 0.5, n)
    return table.assign(spend=spend.round(3), visits=(spend > 1).astype(int))


@pytest.fixture(scope="session")
def data(customers, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "customers.csv"
    customers.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def results_directory(small_estimator, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("results") / "run"
    assert main(["fit", str(data), *FIT_OPTIONS, "--cost=1", f"--out={out}"]) == 0
    return out
