"""End-to-end jobs to time. They use only the public API, so that any release can run them.

`python bench/jobs.py JOB ROWS DIRECTORY` prepares a job, and then runs it once per line on stdin.
It writes a line to stdout after the preparation and after each run.
"""

import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import lite_ext
from lite_ext.datasets import SurrogateWorld, simulate

COLUMN_COUNT = 25
COVARIATES = [f"x{j}" for j in range(COLUMN_COUNT)]
TRAINING_ROWS = 20_000  # of the model that the prediction jobs use

Job = Callable[[], object]


def simulate_table(n_rows: int, seed: int = 0) -> pd.DataFrame:
    data = simulate(n_rows, n_columns=COLUMN_COUNT, random_state=seed)
    return pd.DataFrame(data.X, columns=COVARIATES).assign(y=data.y, t=data.treatment)


def prepare_command(*arguments: object) -> Job:
    argv = [sys.executable, "-P", "-m", "lite_ext.cli", *map(str, arguments)]
    argv += ["--overwrite"] * ("--out" in arguments)
    return lambda: subprocess.run(argv, check=True, capture_output=True)


def prepare_fit(n_rows: int, directory: Path) -> Job:
    data = simulate(n_rows, n_columns=COLUMN_COUNT)
    return lambda: lite_ext.LITE().fit(data.X, data.y, data.treatment)


def prepare_prediction(n_rows: int, directory: Path) -> Job:
    model, X = prepare_fit(TRAINING_ROWS, directory)(), simulate(n_rows, n_columns=COLUMN_COUNT).X
    return lambda: model.predict_all(X, check_support=False)


def prepare_analysis(n_rows: int, directory: Path) -> Job:
    table = simulate_table(n_rows)
    return lambda: lite_ext.analyze(table, outcome="y", treatment="t", covariates=COVARIATES)


def prepare_25_arms(n_rows: int, directory: Path) -> Job:
    rng = np.random.default_rng(0)
    arm, y = rng.integers(25, size=n_rows), rng.random(n_rows) < 0.002
    table = simulate_table(n_rows).assign(t=arm, y=y)
    return lambda: lite_ext.analyze(table, outcome="y", treatment="t", covariates=COVARIATES)


def prepare_cli_fit(n_rows: int, directory: Path) -> Job:
    simulate_table(n_rows).to_parquet(file := directory / "study.parquet")
    roles = "--outcome", "y", "--treatment", "t", "--all-but", "y"
    return prepare_command("fit", file, *roles, "--out", directory / "results")


def make_cli_predict(suffix: str) -> Callable[[int, Path], Job]:
    def prepare_cli_predict(n_rows: int, directory: Path) -> Job:
        from pyarrow import Table, csv, parquet

        if not (directory / "results").exists():
            prepare_cli_fit(TRAINING_ROWS, directory)()
        write = csv.write_csv if suffix == "csv" else parquet.write_table
        file, output = directory / f"new.{suffix}", directory / f"scored.{suffix}"
        write(Table.from_pandas(simulate_table(n_rows, seed=1)), file)
        return prepare_command("predict", directory / "results", file, "--out", output)

    return prepare_cli_predict


def simulate_variants(n_rows: int) -> pd.DataFrame:
    """The table with a dose, clusters, a censored time and a secondary outcome."""
    table, rng = simulate_table(n_rows), np.random.default_rng(0)
    time, limit = np.exp(table.y / 4), rng.exponential(4, n_rows)
    return table.assign(
        amount=table.t + rng.normal(size=n_rows),
        shop=rng.integers(n_rows // 20, size=n_rows),
        time=np.minimum(time, limit),
        event=time <= limit,
        early=table.y + rng.normal(size=n_rows),
    )


def make_analysis(**roles: Any) -> Callable[[int, Path], Job]:
    def prepare_variant(n_rows: int, directory: Path) -> Job:
        table = simulate_variants(n_rows)
        return lambda: lite_ext.analyze(table, covariates=COVARIATES, **roles)

    return prepare_variant


def make_cli_fit(**roles: Any) -> Callable[[int, Path], Job]:
    """With a `secondary` outcome, the rows are the history of a trial of 1,000."""

    def prepare_variant(n_rows: int, directory: Path) -> Job:
        simulate_variants(n_rows).to_parquet(file := directory / "study.parquet")
        command = ["fit", file]
        if "secondary" in roles:
            simulate_variants(1000).drop(columns="y").to_parquet(directory / "trial.parquet")
            command = ["surrogate", file, directory / "trial.parquet"]
        options = roles | {"covariates": ",".join(COVARIATES)}
        flags = (f"--{name}={value}" for name, value in options.items())
        return prepare_command(*command, *flags, "--out", directory / "results")

    return prepare_variant


def prepare_cli_evaluation(n_rows: int, directory: Path) -> Job:
    prepare_cli_fit(2000, directory)()
    simulate_table(n_rows, seed=1).to_parquet(file := directory / "later.parquet")
    return prepare_command("evaluate", directory / "results", file)


def prepare_surrogates(n_rows: int, directory: Path) -> Job:
    world = SurrogateWorld(nonlinear=True)
    history, trial = world.history(n_rows), world.trial(1000)

    def fit_pipeline() -> object:
        encoder = lite_ext.SurrogateEncoder().fit(history.data.X, history.data.y, history.secondary)
        model, data = lite_ext.SurrogateCATE(encoder), trial.data
        return model.fit(data.X, treatment=data.treatment, secondary=trial.secondary)

    return fit_pipeline


def prepare_evaluation(n_rows: int, directory: Path) -> Job:
    policy, later = prepare_analysis(2000, directory)().deployed, simulate_table(n_rows, seed=1)
    return lambda: policy.evaluate(later)


def prepare_report(n_rows: int, directory: Path) -> Job:
    analysis = prepare_analysis(n_rows, directory)()
    return lambda: analysis.report(directory / "report.html", overwrite=True)


def prepare_recommendations(n_rows: int, directory: Path) -> Job:
    analysis, table = prepare_analysis(2000, directory)(), simulate_table(n_rows, seed=1)
    rows = [table[i : i + 1] for i in range(n_rows)]
    return lambda: [analysis.recommend(row) for row in rows]


def prepare_explanation(n_rows: int, directory: Path) -> Job:
    data = simulate(n_rows, n_columns=100)
    model = lite_ext.LITE().fit(X := pd.DataFrame(data.X).add_prefix("x"), data.y, data.treatment)
    return lambda: model.explain(X)


VARIANTS: dict[str, dict[str, Any]] = {
    "dose": {"outcome": "y", "dose": "amount"},
    "censored": {"outcome": "time", "treatment": "t", "event": "event", "horizon": 2},
    "clusters": {"outcome": "y", "treatment": "t", "clusters": "shop"},
}
JOBS: dict[str, Callable[[int, Path], Job]] = {
    "LITE.fit": prepare_fit,
    "effect and interval": prepare_prediction,
    "analyze": prepare_analysis,
    "analyze, 25 arms": prepare_25_arms,
    **{f"analyze, {name}": make_analysis(**roles) for name, roles in VARIANTS.items()},
    "surrogate pipeline": prepare_surrogates,
    "evaluate": prepare_evaluation,
    "report": prepare_report,
    "recommend one row at a time": prepare_recommendations,
    "explain": prepare_explanation,
    "lite-ext fit": prepare_cli_fit,
    **{f"lite-ext fit, {name}": make_cli_fit(**roles) for name, roles in VARIANTS.items()},
    "lite-ext surrogate": make_cli_fit(outcome="y", treatment="t", secondary="early"),
    "lite-ext evaluate": prepare_cli_evaluation,
    "lite-ext predict, CSV": make_cli_predict("csv"),
    "lite-ext predict, Parquet": make_cli_predict("parquet"),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    data = simulate(100)
    lite_ext.LITE(max_steps=1).fit(data.X, data.y, data.treatment)  # triggers the lazy imports
    job = JOBS[sys.argv[1]](int(sys.argv[2]), Path(sys.argv[3]))
    print("ready", flush=True)
    for _ in sys.stdin:
        job()
        print("done", flush=True)
