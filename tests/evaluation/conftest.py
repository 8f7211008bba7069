import numpy as np
import pytest

from lite_ext.datasets import simulate
from lite_ext.evaluation import Study
from tests.studies import make_study


@pytest.fixture(scope="session")
def data():
    return simulate(4000, effect="linear")


@pytest.fixture(scope="session")
def study(data):
    return Study.fit(data.X, data.y, data.treatment)


@pytest.fixture(scope="session")
def study_from_scores():
    """A factory of studies whose AIPW scores equal `scores`, of shape (n,) or (n, K-1)."""

    def build_study(scores):
        outcomes = np.column_stack([np.zeros(len(scores)), scores])
        n_rows, n_arms = outcomes.shape
        arm = np.arange(n_rows) % n_arms
        return make_study(outcomes[np.arange(n_rows), arm], arm, outcomes, 1 / n_arms)

    return build_study
