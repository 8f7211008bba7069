"""The logistic ridge and the change-point search of the nuisance models."""

import numpy as np
import pytest
from scipy import sparse, special
from sklearn.linear_model import LogisticRegression

from lite_ext.inference import ridges
from lite_ext.inference.terms import NuisanceTerms


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("arm_count", [2, 4])
def test_arm_ridge_matches_scikit_learn(arm_count, container):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((300, 8), np.float32), rng.uniform(0.2, 1.8, 300)
    arm = (x[:, :arm_count] + rng.gumbel(size=(300, arm_count))).argmax(axis=1)
    offset = np.log(np.bincount(arm, weight) / weight.sum())
    coefficients = ridges.fit_arm_ridge(container(x), arm, weight, offset)
    actual = special.softmax(ridges.apply_affine(x, coefficients) + offset, axis=1)
    prior_variance = ridges._SHARED_VARIANCE / x.var(axis=0).sum()
    expected = LogisticRegression(tol=1e-8).fit(x, arm, prior_variance * weight).predict_proba(x)
    np.testing.assert_allclose(actual, expected, atol=0.02, equal_nan=False)


def test_nuisance_terms_have_ramp_across_each_step():
    rng = np.random.default_rng(0)
    x = rng.integers(100, size=(4000, 2)).astype(np.float32)
    y = 2.0 * (x[:, 0] > 20) - 2.0 * (x[:, 0] > 70) + rng.normal(size=4000)
    terms = NuisanceTerms.fit(x, y, rng.integers(2, size=4000))
    assert {(20, 21), (70, 71)} <= set(zip(*terms.knots[:2].tolist(), strict=True))
