"""Integration of LITE with scikit-learn, SHAP, EconML and DoWhy."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.inspection import partial_dependence
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lite_ext import LITE
from lite_ext.datasets import simulate

FAST_SETTINGS = {"n_members": 2, "max_steps": 150, "random_state": 0}
DATA = simulate(3000, effect="linear")
TRAIN, TEST = DATA.take(slice(1500)), DATA.take(slice(1500, None))
CONSTANT_ERROR = TEST.root_pehe(TEST.effect.mean())


@pytest.fixture(scope="module")
def model():
    return LITE(**FAST_SETTINGS).fit(TRAIN.X, TRAIN.y, TRAIN.treatment)


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def test_clone_is_unfitted_and_refits_identically(model):
    copy = clone(model)
    assert copy.get_params() == model.get_params()
    with pytest.raises(sklearn.exceptions.NotFittedError):
        copy.predict(TEST.X)
    copy.fit(TRAIN.X, TRAIN.y, TRAIN.treatment)
    assert np.array_equal(copy.predict(TEST.X), model.predict(TEST.X))


def test_pipeline_routes_treatment(routing):
    pipeline = make_pipeline(StandardScaler(), LITE(**FAST_SETTINGS))
    pipeline.fit(TRAIN.X, TRAIN.y, treatment=TRAIN.treatment)
    assert TEST.root_pehe(pipeline.predict(TEST.X)) < 0.7 * CONSTANT_ERROR
    assert pipeline.score(TEST.X, TEST.y, treatment=TEST.treatment) > 0


def test_pipeline_accepts_prefixed_treatment():
    pipeline = make_pipeline(StandardScaler(), LITE(**FAST_SETTINGS))
    pipeline.fit(TRAIN.X, TRAIN.y, lite__treatment=TRAIN.treatment)
    assert TEST.root_pehe(pipeline.predict(TEST.X)) < 0.7 * CONSTANT_ERROR


def test_grid_search_selects_trained_model(routing):
    search = GridSearchCV(
        LITE(preset="simulation"), {"max_steps": [1, 150]}, cv=2, error_score="raise"
    )
    search.fit(DATA.X, DATA.y, treatment=DATA.treatment)
    assert search.best_params_ == {"max_steps": 150}


def test_cross_val_score_accepts_named_arms(routing):
    labels = pd.Series(DATA.treatment).map({0: "usual care", 1: "coaching"})
    model = LITE(**FAST_SETTINGS, control="usual care")
    scores = cross_val_score(model, DATA.X, DATA.y, params={"treatment": labels}, cv=2)
    assert (scores > 0).all()


def test_score_estimates_mse_gain_over_constant_effect(model):
    true_gain = CONSTANT_ERROR**2 - TEST.root_pehe(model.predict(TEST.X)) ** 2
    assert model.score(TEST.X, TEST.y, TEST.treatment) == pytest.approx(true_gain, abs=0.3)


def test_partial_dependence_identifies_effect_modifier(model):
    modifier, irrelevant = (
        partial_dependence(model, TEST.X[:50], [j], grid_resolution=5) for j in (0, 9)
    )
    assert (np.diff(modifier.average[0]) > 0).all()
    assert np.ptp(modifier.average) > 3 * np.ptp(irrelevant.average)


def test_shap_agrees_with_explain():
    shap = pytest.importorskip("shap")
    X = pd.DataFrame(TRAIN.X[:500, :4], columns=list("abcd"))
    model = LITE(**FAST_SETTINGS).fit(X, TRAIN.y[:500], TRAIN.treatment[:500])
    exact = shap.KernelExplainer(model.predict, X[:20]).shap_values(X[20:30], silent=True)
    values = model.explain(X[20:30], background=X[:20])
    np.testing.assert_allclose(values[X.columns], exact, atol=0.05 * np.abs(exact).max())
    assert list(model.feature_names_in_) == list("abcd")


def test_econml_tree_interpreters_accept_model(model):
    trees = pytest.importorskip("econml.cate_interpreter")
    effects = trees.SingleTreeCateInterpreter(max_depth=1, include_model_uncertainty=True)
    assert effects.interpret(model, TEST.X).tree_model_.tree_.feature[0] in (0, 1)
    low, high = effects.node_dict_[1]["ci"]
    assert low < effects.node_dict_[1]["mean"] < high
    assert "CATE mean" in effects.export_graphviz()

    risk_neutral, risk_averse = (
        trees.SingleTreePolicyInterpreter(max_depth=2, risk_level=risk)
        .interpret(model, TEST.X, sample_treatment_costs=1)
        .treat(TEST.X)
        for risk in (None, 0.05)
    )
    assert np.mean(risk_neutral == (TEST.effect > 1)) > 0.7
    assert 0 < risk_averse.sum() < risk_neutral.sum()


def test_econml_rscorer_selects_better_model(model):
    score = pytest.importorskip("econml.score")
    scorer = score.RScorer(
        model_y=LinearRegression(),
        model_t=LogisticRegression(),
        discrete_treatment=True,
        random_state=0,
    ).fit(TEST.y, TEST.treatment, X=TEST.X)
    shuffled = LITE(**FAST_SETTINGS).fit(TRAIN.X[::-1], TRAIN.y, TRAIN.treatment)
    best, best_score = scorer.best_model([shuffled, model])
    assert best is model
    assert best_score > 0


@pytest.mark.parametrize("n_arms", [2, 3])
def test_econml_drtester_confirms_calibration(n_arms):
    validate = pytest.importorskip("econml.validate")
    data = simulate(3000, effect="linear", n_arms=n_arms, selection=0.3)
    train, test = data.take(slice(2000)), data.take(slice(2000, None))
    tester = validate.DRTester(
        model_regression=LinearRegression(),
        model_propensity=LogisticRegression(),
        cate=LITE(**FAST_SETTINGS).fit(train.X, train.y, train.treatment),
    ).fit_nuisance(test.X, test.treatment, test.y, train.X, train.treatment, train.y)
    summary = tester.evaluate_all(test.X, train.X, n_bootstrap=20).summary()
    assert len(summary) == n_arms - 1
    assert (summary.blp_est.between(0.5, 2) & (summary.blp_pval < 0.01)).all()


@pytest.fixture(scope="module")
def confounded():
    """The effect is 1 + x, and `w` confounds the treatment and the outcome."""
    dowhy = pytest.importorskip("dowhy")
    rng = np.random.default_rng(0)
    w, x, noise, treatment_noise = rng.normal(size=(4, 2000))
    treated = 0.7 * w + 0.5 * x + treatment_noise > 0
    y = 3 * w + treated * (1 + x) + 0.5 * noise
    table = pd.DataFrame({"w": w, "x": x, "t": treated, "y": y})
    study = dowhy.CausalModel(table, "t", "y", common_causes=["w", "x"], effect_modifiers=["x"])
    estimand = study.identify_effect()

    def estimate_effect(**options):
        return study.estimate_effect(
            estimand,
            method_name="backdoor.lite_ext.dowhy.LITEEstimator",
            method_params={"model": LITE(**FAST_SETTINGS)},
            **options,
        )

    return table, estimate_effect, lambda *args, **kw: study.refute_estimate(estimand, *args, **kw)


@pytest.mark.parametrize(
    ("units", "rows"),
    [("ate", "x == x"), ("att", "t"), ("atc", "~t"), (lambda table: table.x > 0, "x > 0")],
)
def test_dowhy_adjusts_for_confounders(confounded, units, rows):
    table, estimate_effect, _ = confounded
    assert table.y[table.t].mean() - table.y[~table.t].mean() > 3
    result, truth = estimate_effect(target_units=units), 1 + table.query(rows).x
    low, high = result.get_confidence_intervals(confidence_level=0.99)
    assert low < truth.mean() < high < low + 0.6
    assert low < result.value < high
    assert np.corrcoef(result.cate_estimates, truth)[0, 1] > 0.8


def test_dowhy_supports_swapped_arms_and_placebo_refuter(confounded):
    _, estimate_effect, refute = confounded
    result = estimate_effect(control_value=1, treatment_value=0)
    assert result.value == pytest.approx(-1, abs=0.15)
    assert result.test_stat_significance()["p_value"] < 1e-6
    placebo = refute(
        result,
        method_name="placebo_treatment_refuter",
        placebo_type="permute",
        num_simulations=2,
        random_state=0,
    )
    assert abs(placebo.new_effect) < 0.3
