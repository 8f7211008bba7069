import json
import re

import pandas as pd
import pytest

from lite_ext.cli import study
from tests.cli.conftest import FIT_OPTIONS

RESULT_FILES = [
    "effects.csv",
    "forest.pdf",
    "forest.svg",
    "model.safetensors",
    "policy.json",
    "report.html",
    "summary.json",
]


def read_files(directory):
    return {path.name: path.read_bytes() for path in sorted(directory.iterdir())}


def read_effects(directory):
    return pd.read_csv(directory / "effects.csv").filter(regex="^(effect|recommended)")


def test_fit_writes_effects_policy_and_report(results_directory, customers):
    assert list(read_files(results_directory)) == RESULT_FILES
    assert json.loads((results_directory / "summary.json").read_text())
    effects, responders = read_effects(results_directory), customers.city == "Zürich"
    assert (effects.effect - 3 * responders).abs().mean() < 0.5
    assert effects.effect.between(effects.effect_low, effects.effect_high).all()
    assert ((effects.recommended_arm == "letter") == responders).mean() > 0.95


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("semicolons.csv", {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y"}),
        ("windows.csv", {"encoding": "utf-8-sig", "lineterminator": "\r\n"}),
        ("copy.parquet", None),
    ],
)
def test_fit_is_independent_of_file_format(
    run_cli, results_directory, customers, tmp_path, name, options
):
    path = tmp_path / name
    customers.to_csv(path, **options) if options else customers.to_parquet(path)
    result = run_cli("fit", path, *FIT_OPTIONS, "--cost=1", "--out", tmp_path / "run")
    assert (result.status, result.err) == (0, "")
    assert "numbers: 'age', 'income', 'member'\n" in result.out
    assert read_effects(tmp_path / "run").equals(read_effects(results_directory))


def test_fit_supports_multiple_arms_budget_and_lower_is_better(
    run_cli, small_estimator, customers, tmp_path
):
    arms = customers.mail.where(customers.index % 3 > 0, "\x1b[2Jcall")
    table = customers.assign(mail=arms, spend=-customers.spend)
    table.to_csv(tmp_path / "data.csv")
    options = ["--lower-is-better", "--budget=50", "--propensity=1/3", "--out", tmp_path / "run"]
    options.append("--title=Spring <b>mailing")
    result = run_cli("fit", tmp_path / "data.csv", *FIT_OPTIONS, *options)
    assert result.status == 0
    assert "\x1b" not in result.out
    assert "Lower spend is taken as better" in result.out
    assert "<h1>Spring &lt;b&gt;mailing</h1>" in (tmp_path / "run/report.html").read_text("utf-8")
    effects = read_effects(tmp_path / "run")
    assert {"effect_letter", "effect_letter_low", "effect_\x1b[2Jcall_high"} < set(effects)
    assert table.city[effects.recommended_arm != "none"].tolist() == ["Zürich"] * 50


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--outcome=spendd", "no column 'spendd'; did you mean 'spend'"),
        ("--outcome=city", "data row 1: column 'city'"),
        ("--outcome=income", "outcome 'income' is missing in"),
        ("--treatment=income", "more than 100 distinct values"),
        ("--control=nothing", "'letter', 'none'"),
        ("--covariates=age,spend", "outcome 'spend' is among the covariates"),
        ("--covariates=", "choose the covariates"),
        ("--propensity=1.5", "propensity"),
        ("--cost=cheap", "no column 'cheap'"),
        ("--encoding=klingon", "klingon"),
        ("--device=abacus", "abacus"),
    ],
)
def test_fit_error_is_one_line_and_writes_no_files(
    run_cli, small_estimator, data, tmp_path, options, message
):
    covariates = [] if "covariates" in options else ["--covariates=age,member"]
    result = run_cli("fit", data, *FIT_OPTIONS[:3], *covariates, options, "--out", tmp_path / "run")
    assert result.status == 1
    assert re.fullmatch(f"error: .*{message}.*\n", result.err)
    assert not list(tmp_path.iterdir())


def test_fit_requires_overwrite_and_replaces_results_atomically(
    run_cli, results_directory, data, monkeypatch
):
    before = read_files(results_directory)
    result = run_cli("fit", data, *FIT_OPTIONS, "--out", results_directory)
    assert (result.status, result.out) == (1, "")
    assert "exists already" in result.err

    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(study, "write_scored", raise_interrupt)
    assert (
        run_cli(
            "fit", data, *FIT_OPTIONS, "--seed=1", "--out", results_directory, "--overwrite"
        ).status
        == 130
    )
    assert read_files(results_directory) == before
