import io

import numpy as np
import pytest
from matplotlib.figure import Figure

from lite_ext import evaluation
from lite_ext.datasets import simulate
from lite_ext.report import plots

PLOTS = {
    plots.plot_effects: lambda study, effects: evaluation.effects_by_group(study, effects[:, 0]),
    plots.plot_calibration: evaluation.calibration,
    plots.plot_qini: evaluation.qini_curve,
    plots.plot_overlap: lambda study, _: evaluation.overlap(study),
    plots.plot_balance: lambda study, _: evaluation.balance(study),
    plots.plot_drivers: lambda study, _: evaluation.drivers(study, lambda X: X[:, :2]),
    plots.plot_policy: lambda study, effects: evaluation.policy_value(
        study, evaluation.Policy.fit(effects, study.arms)
    ),
}


@pytest.fixture(scope="module")
def data():
    return simulate(600, n_arms=3)


@pytest.fixture(scope="module")
def study(data):
    labels = np.array(["none", r"$\bad{$", "_b"])[data.treatment]
    return evaluation.Study.fit(data.X, data.y, labels, control="none")


@pytest.mark.parametrize("plot", PLOTS, ids=lambda plot: plot.__name__)
def test_plot_draws_on_given_axes_with_special_character_labels(plot, study, data):
    figure = Figure()
    ax = figure.add_subplot()
    assert plot(PLOTS[plot](study, data.effect), ax) is ax
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    assert ax.has_data()


def test_plot_effects_draws_estimates_and_intervals(study):
    effects = evaluation.average_effect(study)
    intervals, points = plots.plot_effects(effects).collections
    np.testing.assert_allclose(
        np.array(intervals.get_segments())[:, :, 0], effects[["low", "high"]]
    )
    np.testing.assert_allclose(points.get_offsets()[:, 0], effects["estimate"])
