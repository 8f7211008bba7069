import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import lite_ext
from lite_ext.analysis import output
from lite_ext.io import reading
from tests.cli.conftest import FIT_OPTIONS
from tests.studies import COVARIATES, simulate_table

ADDED_COLUMNS = ["effect", "effect_low", "effect_high", "recommended_arm", "extrapolated"]
# Results directories of model formats 1 and 2, with what their release's `predict` wrote.
RELEASED = Path(__file__).parent / "released"


def read_as_text(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


@pytest.fixture
def predict(run_cli, results_directory, tmp_path):
    def predict(data, *options, source=results_directory):
        if isinstance(data, pd.DataFrame):
            data.to_csv(data := tmp_path / "new.csv", index=False)
        return run_cli("predict", source, data, "--out", tmp_path / "out.csv", *options)

    return predict


def test_predict_keeps_row_order_and_input_columns(
    predict, results_directory, data, customers, tmp_path, monkeypatch
):
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 4096)
    assert predict(data).status == 0
    original, scored = read_as_text(data), read_as_text(tmp_path / "out.csv")
    assert list(scored) == [*original, *ADDED_COLUMNS]
    assert scored[list(original)].equals(original.replace("=1+1", "'=1+1"))
    model = lite_ext.load(results_directory / "model.safetensors")
    assert np.allclose(scored.effect.astype(float), model.predict(customers), atol=1e-5)
    assert scored.recommended_arm.equals(
        read_as_text(results_directory / "effects.csv").recommended_arm
    )


def test_predict_scores_empty_row_and_warns_about_unseen_level(predict, customers, tmp_path):
    table = customers[["city", "age", "income", "joined", "member"]][:2].assign(city="Lima")
    result = predict(table.reindex([0, 5, 1]))
    assert result.status == 0
    assert "warning: 3 rows have a value of 'city' that is blank, new or far" in result.err
    assert "can't advise on 3 extrapolated rows, which are left with none" in result.out
    assert read_as_text(tmp_path / "out.csv").recommended_arm.tolist() == ["none"] * 3
    assert pd.read_csv(tmp_path / "out.csv").effect.notna().tolist() == [True] * 3


def test_predict_warns_only_if_column_is_missing_in_all_batches(predict, tmp_path, monkeypatch):
    table = simulate_table(400)
    table.loc[:149, "x1"] = np.nan
    model = lite_ext.LITE(max_steps=10).fit(table[COVARIATES], table.y, table.arm)
    model.save(source := tmp_path / "model.safetensors")
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 4096)
    assert "'x1'" not in predict(table, source=source).err
    result = predict(table.assign(x1=np.nan), "--overwrite", source=source)
    assert " rows have a value of 'x1'" in result.err
    assert pd.read_csv(tmp_path / "out.csv").extrapolated.all()


def test_predict_prefixes_conflicting_column_names(predict, results_directory, tmp_path):
    assert predict(results_directory / "effects.csv").status == 0
    scored = read_as_text(tmp_path / "out.csv")
    assert scored.new_effect.equals(scored.effect)


def test_predict_from_model_file_omits_recommendation(predict, results_directory, data, tmp_path):
    assert predict(data, source=results_directory / "model.safetensors").status == 0
    assert list(read_as_text(tmp_path / "out.csv"))[-4:] == [*ADDED_COLUMNS[:3], "extrapolated"]
    assert (
        "--budget needs"
        in predict(data, "--budget=5", source=results_directory / "model.safetensors").err
    )


def test_predict_keeps_existing_output_on_error(predict, customers, tmp_path):
    (tmp_path / "out.csv").write_text("existing")
    assert "exists already" in predict(customers).err
    invalid = customers.astype({"age": object})
    invalid.loc[599, "age"] = "old"
    assert "data row 600: column 'age' has 'old'" in predict(invalid, "--overwrite").err
    assert "no column 'age'" in predict(customers.drop(columns="age"), "--overwrite").err
    assert (tmp_path / "out.csv").read_text() == "existing"


@pytest.mark.parametrize("name", ["model.safetensors", "policy.json"])
def test_predict_reports_name_of_corrupt_file(predict, results_directory, data, tmp_path, name):
    copy = shutil.copytree(results_directory, tmp_path / "copy")
    (copy / name).write_bytes((results_directory / name).read_bytes()[:40])
    result = predict(data, source=copy)
    assert result.status == 1
    assert name in result.err


@pytest.mark.parametrize("options", [[], ["--budget=1000"]])
def test_predict_memory_is_independent_of_file_length(
    predict, data, tmp_path, monkeypatch, options
):
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 2**15)
    allocated_bytes, append_columns = [], output.append_columns

    def record_memory(*arguments):
        allocated_bytes.append(pa.total_allocated_bytes())
        return append_columns(*arguments)

    monkeypatch.setattr(output, "append_columns", record_memory)
    header, rows = data.read_bytes().split(b"\n", 1)
    long_path = tmp_path / "long.csv"
    long_path.write_bytes(header + b"\n" + rows * 100)
    before = pa.total_allocated_bytes()
    assert predict(long_path, *options).out.startswith("Scored 60,000 rows")
    assert max(allocated_bytes) - before < long_path.stat().st_size / 2


def test_predict_allocates_budget_across_batches(predict, data, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 4096)
    result = predict(data, "--budget=100")
    assert result.out.endswith(
        "none: 500 rows\n  letter: 100 rows\nCost: 100 of the budget of 100.\n"
    )
    effects = pd.read_csv(tmp_path / "out.csv").groupby("recommended_arm").effect
    assert effects.min()["letter"] >= effects.max()["none"]
    assert [path.name for path in tmp_path.iterdir()] == ["out.csv"]
    assert "at least 0" in predict(data, "--budget=-1", "--overwrite").err


@pytest.mark.parametrize("poor_overlap", [False, True], ids=["tie breaking", "poor overlap"])
def test_predict_reproduces_fit_recommendations(
    run_cli, predict, tmp_path, monkeypatch, poor_overlap
):
    table = simulate_table(
        900, effect="linear" if poor_overlap else "constant", selection=4 * poor_overlap
    )
    table.to_csv(data := tmp_path / "data.csv", index=False)
    roles = ["--outcome=y", "--treatment=arm", f"--covariates={','.join(COVARIATES)}"]
    result = run_cli("fit", data, *roles, "--budget=90", "--out", tmp_path / "run")
    assert "Decision: give arm = 1 to 90 of 900 rows" in result.out
    assert ("drawn at random" in result.out) != poor_overlap
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 8192)
    for options in [], ["--budget=90", "--overwrite"]:
        assert predict(data, *options, source=tmp_path / "run").status == 0
        expected, scored = (pd.read_csv(tmp_path / name) for name in ("run/effects.csv", "out.csv"))
        assert scored[ADDED_COLUMNS[3:]].equals(expected[ADDED_COLUMNS[3:]])
    assert (scored.recommended_arm.sum(), scored.extrapolated.any()) == (90, poor_overlap)
    assert (scored.effect_low[scored.extrapolated & (scored.recommended_arm == 1)] > 0).all()


def test_critical_diagnostic_blocks_recommendations(run_cli, predict, customers, tmp_path):
    table = customers.assign(age=customers.age + 30 * (customers.mail == "letter"))
    table.to_csv(data := tmp_path / "data.csv", index=False)
    result = run_cli("fit", data, *FIT_OPTIONS, "--propensity=0.5", "--out", tmp_path / "run")
    assert "Decision: settle the warning above first" in result.out
    assert not {"give", "confirmed,", "Gain:"} & set(result.out.split())
    assert "no arm is recommended" in predict(data, source=tmp_path / "run").err
    for name in "run/effects.csv", "out.csv":
        assert set(read_as_text(tmp_path / name).recommended_arm) == {""}


@pytest.mark.parametrize(
    "path",
    sorted(RELEASED.glob("*/scored*.csv")),
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_predict_reproduces_output_of_released_results_directory(predict, tmp_path, path):
    expected, budget = pd.read_csv(path), path.stem.partition("-budget-")[2]
    options = [f"--budget={budget}"] if budget else []
    assert predict(expected.iloc[:, :2], *options, source=path.parent).status == 0
    actual = pd.read_csv(tmp_path / "out.csv")
    # The last dose is tied at the budget's price. That release broke ties by position.
    rows = slice(-1 if path.match("doses-2/scored.csv") else None)
    pd.testing.assert_frame_equal(actual[list(expected)][rows], expected[rows], atol=1e-4)


def test_predict_accepts_budget_for_format_1_directory(predict):
    table = pd.read_csv(RELEASED / "arms-1/scored.csv")[["age", "city"]]
    assert "letter: 7 rows" in predict(table, "--budget=7", source=RELEASED / "arms-1").out


def test_predict_omits_recommendation_for_format_1_with_poor_overlap(predict, tmp_path):
    policy = shutil.copytree(RELEASED / "arms-1", tmp_path / "copy") / "policy.json"
    policy.write_text(json.dumps(json.loads(policy.read_text()) | {"comparable_only": True}))
    table = pd.read_csv(RELEASED / "arms-1/scored.csv")[["age", "city"]]
    assert "poor overlap" in predict(table, source=policy.parent).err
    assert list(read_as_text(tmp_path / "out.csv"))[-3:] == ADDED_COLUMNS[:3]
