"""End-to-end tests of common edge cases in the input, from the table to the predictions."""

import pickle
import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse

from lite_ext import LITE, OverlapWarning
from lite_ext.datasets import simulate

DATA = simulate(600, effect="linear", n_columns=5, selection=0)
X, Y, TREATED = DATA.X, DATA.y, DATA.treatment


def fit_model(X=X, y=Y, treatment=TREATED, **settings):
    defaults = {"n_members": 2, "max_steps": 30, "random_state": 0}
    return LITE(**defaults | settings).fit(X, y, treatment)


@pytest.fixture(scope="module")
def customers():
    """A table with every column kind. The treatment has an effect only in the north."""
    rng = np.random.default_rng(0)
    n = 1500
    table = pd.DataFrame(
        {
            "region": rng.choice(["north", "south", "west", None], n),
            "plan": pd.Categorical(rng.choice([1, 2], n)),
            "member": rng.random(n) < 0.5,
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(999, size=n), "D"),
            "income": np.where(rng.random(n) < 0.2, np.nan, rng.lognormal(10, 1, n)),
        }
    )
    arm = rng.choice(["Mens E-Mail", "No E-Mail", "Womens E-Mail"], n)
    y = 3.0 * (arm == "Mens E-Mail") * (table.region == "north") + rng.normal(0, 0.3, n)
    return table, y.rename("spend"), arm


@pytest.fixture(scope="module")
def mail_model(customers):
    return fit_model(*customers, control="No E-Mail", max_steps=300)


def test_fit_requires_control_for_named_arms(customers):
    with pytest.raises(ValueError, match=r"'Mens E-Mail', 'No E-Mail', 'Womens E-Mail'.*control"):
        fit_model(*customers)


def test_fit_accepts_mixed_type_table(customers, mail_model):
    table = customers[0]
    assert list(mail_model.arms_) == ["No E-Mail", "Mens E-Mail", "Womens E-Mail"]
    assert list(mail_model.feature_names_in_) == list(table)
    effects, north = mail_model.predict(table), table.region == "north"
    assert effects[north].mean(0) == pytest.approx([3, 0], abs=0.5)
    assert effects[~north].mean(0) == pytest.approx([0, 0], abs=0.5)


def test_predict_accepts_polars_reordered_columns_and_single_row(customers, mail_model):
    table = customers[0][:50]
    expected = mail_model.predict(table)
    assert np.array_equal(mail_model.predict(pl.from_pandas(table)), expected)
    assert np.array_equal(mail_model.predict(table.iloc[:, ::-1].assign(id=7)), expected)
    assert np.allclose(mail_model.predict(table[3:4]), expected[3:4], atol=1e-5)


def test_predict_handles_unseen_levels_and_newly_missing_values(customers, mail_model):
    new = customers[0][:20].assign(region="east", plan=3, member=None, joined=pd.NaT)
    assert (np.abs(mail_model.predict(new)) < 4).all()


@pytest.mark.parametrize("convert", [np.ndarray.tolist, torch.tensor, pd.DataFrame, pl.DataFrame])
def test_fit_is_independent_of_container(convert):
    X64 = X.astype(np.float64)
    assert np.allclose(
        fit_model(convert(X64)).predict(convert(X64)), fit_model(X64).predict(X64), atol=1e-4
    )


def test_fit_needs_no_control_for_boolean_treatment():
    assert np.array_equal(fit_model(treatment=TREATED == 1).predict(X), fit_model().predict(X))


def test_fit_rejects_outcome_or_treatment_among_covariates():
    table = pd.DataFrame(X).add_prefix("x").assign(spend=Y, mailed=TREATED)
    with pytest.raises(ValueError, match="outcome 'spend' is among the covariates"):
        fit_model(table.drop(columns="mailed"), table.spend)
    with pytest.raises(ValueError, match="identical to the treatment"):
        fit_model(np.column_stack([X, TREATED]))


@pytest.mark.parametrize(
    ("role", "invalid", "message"),
    [
        ("y", np.nan, "outcome 'column' is missing"),
        ("y", np.inf, "outcome 'column' is infinite"),
        ("treatment", np.nan, "treatment 'column' is missing"),
    ],
)
def test_fit_rejects_missing_or_infinite_values(role, invalid, message):
    column = pd.Series({"y": Y, "treatment": TREATED}[role], name="column", dtype=float).copy()
    column[[4, 9]] = invalid
    with pytest.raises(ValueError, match=f"{message} in 2 of 600 rows.*: 4, 9"):
        fit_model(**{role: column})


def test_predict_bounds_binary_outcomes_and_effects():
    model = fit_model(y=Y > 0.5, max_steps=150)
    extreme = np.vstack([X, 50 * X])
    outcomes = model.predict_outcomes(extreme)
    assert ((outcomes >= 0) & (outcomes <= 1)).all()
    assert (np.abs([model.predict(extreme), *model.effect_interval(extreme)]) <= 1).all()


def fit_with_rare_arm(count):
    arm = np.where(TREATED, "mail", "none").astype(object)
    arm[:count] = "phone"
    return fit_model(treatment=arm, control="none")


@pytest.mark.parametrize("count", [1, 2])
def test_fit_reports_arm_with_too_few_rows(count):
    with pytest.raises(ValueError, match=f"'phone' has {count} usable rows"):
        fit_with_rare_arm(count)


@pytest.mark.filterwarnings("ignore:Poor overlap")
@pytest.mark.parametrize("count", [3, 6, 12])
def test_fit_gives_finite_effects_for_rare_arm(count):
    model = fit_with_rare_arm(count)
    assert model.predict(X).shape == (600, 2)
    assert np.isfinite([model.predict(X), *model.effect_interval(X)]).all()
    assert np.isfinite(model.average_effect()).all()


def test_fit_warns_about_subgroup_without_overlap():
    group = np.arange(600) < 200
    with pytest.warns(OverlapWarning, match=r"\b(1[5-9]|2[0-4])\d\b"):
        model = fit_model(np.column_stack([X, group]), treatment=TREATED | group)
    assert np.isfinite(model.predict(np.column_stack([X, group]))).all()
    assert np.isfinite(model.average_effect().estimate)


def test_fit_is_reproducible_and_leaves_global_rngs_unchanged():
    def get_rng_states():
        return pickle.dumps([random.getstate(), np.random.get_state()]), torch.get_rng_state()  # noqa: NPY002

    before = get_rng_states()
    first = fit_model()
    assert get_rng_states()[0] == before[0]
    assert torch.equal(get_rng_states()[1], before[1])
    with torch.random.fork_rng():
        torch.manual_seed(1)
        second = fit_model()
    assert np.array_equal(first.predict(X), second.predict(X))
    assert np.array_equal(first.effect_interval(X), second.effect_interval(X))
    assert first.average_effect() == second.average_effect()
    assert not np.array_equal(first.predict(X), fit_model(random_state=1).predict(X))


def test_saved_or_pickled_model_predicts_identically_in_new_process(
    customers, mail_model, tmp_path
):
    table = customers[0]
    mail_model.save(tmp_path / "model")
    (tmp_path / "pickle").write_bytes(pickle.dumps((mail_model, table)))
    program = """
import pathlib, pickle, sys, numpy, lite_ext
directory = pathlib.Path(sys.argv[1])
model, table = pickle.loads((directory / "pickle").read_bytes())
models = model, lite_ext.load(directory / "model")
numpy.save(directory / "actual", [[m.predict(table), *m.effect_interval(table)] for m in models])
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    expected = [mail_model.predict(table), *mail_model.effect_interval(table)]
    assert np.array_equal(np.load(tmp_path / "actual.npy"), [expected, expected])


def test_peak_memory_is_below_three_times_input_size(set_threads):
    set_threads(2)  # each thread has its own working memory
    data = simulate(2_000_000, n_columns=20)
    tracemalloc.start()  # tracks NumPy allocations
    try:
        fit_model(data.X, data.y, data.treatment).predict(data.X)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * data.X.nbytes


def test_fit_handles_wide_sparse_input():
    words = sparse.random_array((600, 100_000), density=3e-4, random_state=np.random.default_rng(0))
    wide = sparse.hstack([sparse.csr_array(X), words], format="csr")
    effects = fit_model(wide, max_steps=5).predict(wide)
    assert effects.shape == (600,)
    assert np.isfinite(effects).all()


def test_fit_handles_high_cardinality_text_column():
    data = simulate(250_000, n_columns=5)
    shop = pd.Series(np.arange(250_000) % 50_000).map("shop {}".format)
    table = pd.DataFrame(data.X).add_prefix("x").assign(shop=shop)
    effects = fit_model(table, data.y, data.treatment, max_steps=5).predict(table[:1000])
    assert np.isfinite(effects).all()


def test_fit_rejects_oversized_input_within_memory_and_time_limits():
    program = """
import resource, time, numpy as np, scipy.sparse
from lite_ext import LITE
rng = np.random.default_rng(0)
X, y, dose = rng.random((2_000_000, 2)), rng.random(2_000_000), rng.random(2_000_000)
wide = scipy.sparse.csr_array((100, 10**9))
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29,) * 2)
start = time.process_time()
for arguments in [(X, y, dose), (wide, y[:100], dose[:100] < 0.5)]:
    try:
        LITE().fit(*arguments)
    except ValueError as error:
        print(error)
print(time.process_time() - start)
"""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120)
    arms, columns, seconds = output.splitlines()
    assert "more than 100 distinct values" in arms
    assert "the limit is 1,000,000" in columns
    assert float(seconds) < 2
