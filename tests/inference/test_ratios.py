import numpy as np
import pytest
from scipy import special

from lite_ext.data.design import Design
from lite_ext.inference.estimates import Estimates
from lite_ext.inference.ratios import Ratio, compute_mean_covariance

DESIGN = Design(300, cluster=np.arange(300) // 5)


def simulate_ratios(strength, count):
    """Simulate `count` ratios of 2, with denominator mean `strength` and correlated errors."""
    rng = np.random.default_rng(0)
    denominator = strength + rng.normal(size=(60, count)).repeat(5, axis=0)
    numerator = 2 * strength + 5 * (denominator - strength) + rng.normal(size=(300, count))
    means = (Estimates.mean(x, DESIGN) for x in (numerator, denominator))
    return (
        numerator,
        denominator,
        Ratio(*means, compute_mean_covariance(numerator, denominator, DESIGN)).to_columns(0.95),
    )


def test_ratio_interval_bounds_invert_t_test():
    numerator, denominator, result = simulate_ratios(1, 3)
    critical = special.stdtrit(Estimates.mean(numerator, DESIGN).degrees_of_freedom, 0.975)
    for bound, sign in ("low", 1), ("high", -1):
        contrast = Estimates.mean(numerator - result[bound] * denominator, DESIGN)
        np.testing.assert_allclose(contrast.estimate / contrast.standard_error, sign * critical)


@pytest.mark.parametrize(("strength", "unbounded_fraction"), [(0.02, 0.95), (0.25, 0.52), (1, 0)])
def test_ratio_interval_covers_with_weak_denominator(strength, unbounded_fraction):
    result = simulate_ratios(strength, 2000)[2]
    assert 0.935 < np.mean((result["low"] < 2) & (result["high"] > 2)) < 0.985
    assert np.isinf(result["low"]).mean() == pytest.approx(unbounded_fraction, abs=0.04)
