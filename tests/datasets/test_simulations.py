import numpy as np
import pytest

from lite_ext.datasets import SurrogateWorld, simulate, simulate_curves


@pytest.mark.parametrize(
    "make_dataset",
    [
        lambda n: simulate(n, n_arms=3),
        lambda n: simulate(n, binary=True, effect="stepped"),
        simulate_curves,
        lambda n: SurrogateWorld(21, nonlinear=True, mixed=True).trial(n).data,
        lambda n: SurrogateWorld(21, broken="surrogacy").trial(n).data,
        lambda n: SurrogateWorld(21, broken="comparability").trial(n).data,
    ],
)
def test_simulations_match_their_ground_truth(make_dataset):
    data = make_dataset(50_000)
    for arm in range(data.outcomes.shape[1]):
        in_arm = data.treatment == arm
        residual = (data.y - data.outcomes[:, arm])[in_arm]
        assert abs(residual.mean()) < 4 * residual.std() / np.sqrt(in_arm.sum())
        assert abs(np.corrcoef(residual, data.outcomes[in_arm, arm])[0, 1]) < 0.03
        imbalance = np.mean((in_arm - data.propensity[:, arm]) * data.X[:, 0])
        assert imbalance == pytest.approx(0, abs=0.01)
