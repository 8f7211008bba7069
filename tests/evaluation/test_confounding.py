import numpy as np
import pandas as pd
import pytest

from lite_ext import evaluation
from lite_ext.evaluation import Study


def test_overlap_counts_each_row_in_its_arm(data, study):
    histogram = evaluation.overlap(study)
    assert histogram[["control", "treated"]].sum().tolist() == np.bincount(data.treatment).tolist()
    centres = [
        np.average(histogram["low"], weights=histogram[group]) for group in ("control", "treated")
    ]
    assert centres[0] + 0.1 < centres[1]


@pytest.mark.parametrize("on_treated", [False, True])
def test_balance_improves_after_weighting(study, on_treated):
    balance = evaluation.balance(study, on_treated=on_treated)
    assert set(balance["covariate"][:2]) == {0, 3}
    assert balance["before"][1] > 0.4 > 0.1 > balance["before"][2]
    assert (balance["after"] < 0.1).all()


def test_balance_reports_category_as_one_covariate(data):
    X = pd.DataFrame({"noise": data.X[:, 9], "kind": np.where(data.X[:, 0] > 0, "high", "low")})
    balance = evaluation.balance(Study.fit(X, data.y, data.treatment))
    assert balance["covariate"].tolist() == ["kind", "noise"]


def test_balance_keeps_names_with_sparse_category(data):
    X = pd.DataFrame(
        {
            "town": pd.Categorical(np.arange(4000) % 200),
            "kind": np.where(data.X[:, 0] > 0, "a", "b"),
        }
    )
    balance = evaluation.balance(Study.fit(X, data.y, data.treatment))
    assert balance["covariate"].tolist() == ["kind", "town"]


def test_sensitivity_recovers_true_confounder_strength():
    rng = np.random.default_rng(0)
    confounder = rng.choice([-1, 1], 8000)
    treatment = rng.binomial(1, 0.5 + 0.2 * confounder)
    # It explains 16% of the treatment, and 16% of the outcome's variance given the treatment.
    y = np.sqrt(0.16 / 0.84**2) * confounder + rng.normal(size=8000)
    result = evaluation.sensitivity(Study.fit(rng.normal(size=(8000, 2)), y, treatment)).iloc[0]
    assert result.to_erase == pytest.approx(0.16, abs=0.02)
    assert 0.1 < result.to_doubt < result.to_erase
    assert result.measured_arm < 0.01 > result.measured_outcome


def test_sensitivity_to_doubt_is_zero_for_insignificant_effect(data):
    y = np.random.default_rng(0).normal(size=500)
    study = Study.fit(data.X[:500], y, data.treatment[:500])
    assert evaluation.sensitivity(study)["to_doubt"][0] == 0


def test_placebo_permutes_observed_labels():
    labels, calls = ["none"] * 50 + ["letter"] * 30 + ["call"] * 5, []

    def record_labels(shuffled):
        calls.append(shuffled.tolist())
        return [0.0, 1.0]

    result = evaluation.placebo(record_labels, labels, n_permutations=3)
    assert result["permutation"].tolist() == [0, 0, 1, 1, 2, 2]
    assert all(sorted(shuffled) == sorted(labels) for shuffled in calls)
    assert len({tuple(shuffled) for shuffled in [*calls, labels]}) == 4


def test_placebo_estimates_are_smaller_than_true_effect(data):
    X, y, treatment = data.X[:500], data.y[:500], data.treatment[:500]

    def estimate_effect(labels):
        return evaluation.average_effect(Study.fit(X, y, labels))

    result = evaluation.placebo(estimate_effect, treatment, n_permutations=10)
    assert result["estimate"].abs().max() < estimate_effect(treatment)["low"][0]
