"""The command line and Python share one saved policy."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lite_ext import load_policy
from tests.analysis.test_deployment import analyze_customers, draw_customers

pytestmark = pytest.mark.usefixtures("small_estimator")


def test_fit_predict_and_evaluate_agree_with_python(run_cli, tmp_path):
    columns = ["id", "age", "member", "city", "score", "coupon", "t", "y"]
    draw_customers()[columns].to_csv(trial := tmp_path / "trial.csv", index=False)
    (later := draw_customers(seed=1)[columns]).to_csv(tmp_path / "later.csv", index=False)
    later[["id", "member", "coupon"]].to_csv(new := tmp_path / "new.csv", index=False)
    options = "--outcome y --treatment t --all-but , --propensity 0.5 --effect-modifiers member"
    options += " --cost coupon --budget 40 --row-id id"
    results = tmp_path / "results"
    assert run_cli("fit", trial, *options.split(), "--out", results).status == 0

    policy, out = load_policy(results), tmp_path / "out.csv"
    for flags, terms in [
        ([], {}),
        (["--budget=20"], {"budget": 20}),
        (["--cost=0.01"], {"cost": 0.01}),
        (["--cost=1=coupon"], {}),
    ]:
        assert run_cli("predict", results, new, "--out", out, "--overwrite", *flags).status == 0
        expected = policy.recommend(later, **terms)
        assert 0 < expected.mean() < 1
        np.testing.assert_array_equal(pd.read_csv(out).recommended_arm, expected)

    printed = run_cli("evaluate", results, tmp_path / "later.csv", "--propensity=0.5").out
    assert f"The policy: {policy.evaluate(later, 0.5).estimate:+.3f}" in printed
    assert "As promised" in printed


def test_predict_reads_python_results_and_names_shifted_column(run_cli, tmp_path):
    table = draw_customers().assign(member=lambda x: x.member == "yes")
    analyze_customers(table, cost=1).save(tmp_path / "r")
    new = draw_customers(200, seed=1).drop(columns="effect").assign(score=None)
    new.to_csv(tmp_path / "new.csv", index=False)
    result = run_cli("predict", tmp_path / "r", tmp_path / "new.csv", "--out", tmp_path / "o.csv")
    assert "'score' has shifted: 100% of its values are missing, against 0%" in result.err
    scored = pd.read_csv(tmp_path / "o.csv")
    np.testing.assert_array_equal(scored.recommended_arm, new.member == "yes")


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
@pytest.mark.parametrize("name", ["arms-2", "doses-2"])
def test_scoring_imports_neither_torch_nor_lightgbm(name):
    program = """
import sys, pandas, lite_ext
lite_ext.load_policy(sys.argv[1]).recommend(pandas.read_csv(sys.argv[1] + "/scored.csv"))
print(sorted({"torch", "lightgbm", "matplotlib"} & set(sys.modules)))
"""
    command = [sys.executable, "-c", program, Path(__file__).parent / "released" / name]
    assert subprocess.check_output(command, text=True) == "[]\n"
