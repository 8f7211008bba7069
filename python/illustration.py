"""The LITE paper's one-dimensional illustration: the penalty's effect under poor overlap.

python python/illustration.py FIGURE.png
"""

import sys
import warnings

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lite_ext import LITE, OverlapWarning
from lite_ext.datasets import simulate_curves

ALPHAS = (0, 0.003, 0.01, 0.03, 0.1, 0.3, 1)
DRAWS = 100
TEST = simulate_curves(2000, random_state=DRAWS)


def predict_outcomes(alpha: float, draw: int) -> np.ndarray:
    data = simulate_curves(random_state=draw)
    model = LITE.from_paper("simulation", alpha=alpha, max_steps=2000, random_state=draw)
    with warnings.catch_warnings(action="ignore", category=OverlapWarning):
        return model.fit(data.X, data.y, data.treatment).predict_outcomes(TEST.X)


def compute_errors(predicted: np.ndarray) -> dict[str, float]:
    residuals, rows = predicted - TEST.outcomes, np.arange(len(predicted))
    parts = {
        "factual": residuals[rows, TEST.treatment],
        "counterfactual": residuals[rows, 1 - TEST.treatment],
        "effect": residuals[:, 1] - residuals[:, 0],
    }
    return {name: np.sqrt(np.mean(part**2)) for name, part in parts.items()}


def main(path: str) -> None:
    fits = {alpha: [predict_outcomes(alpha, draw) for draw in range(DRAWS)] for alpha in ALPHAS}
    by_draw = pd.concat({alpha: pd.DataFrame(map(compute_errors, fits[alpha])) for alpha in ALPHAS})
    table = by_draw.groupby(level=0).mean()
    change = by_draw["effect"].unstack(0).sub(by_draw["effect"].loc[0], axis=0)
    print(table.assign(effect_change=change.mean(), standard_error=change.sem()).round(4))

    figure = Figure((10, 3.2), layout="constrained")
    *panels, summary = figure.subplots(1, 3)
    data, order = simulate_curves(random_state=0), TEST.X[:, 0].argsort()
    for axes, alpha in zip(panels, (0, 0.1), strict=True):
        for arm, name in enumerate(("control", "treated")):
            in_arm, colour = data.treatment == arm, f"C{arm}"
            axes.scatter(data.X[in_arm], data.y[in_arm], s=4, color=colour, alpha=0.25)
            axes.plot(TEST.X[order], TEST.outcomes[order, arm], "--", color=colour)
            axes.plot(TEST.X[order], fits[alpha][0][order, arm], color=colour, label=name)
        axes.set(title=f"alpha = {alpha} (dashed: truth)", xlabel="x", ylabel="y")
    panels[0].legend(frameon=False)
    for name, colour in zip(table, ("C2", "C3", "C4"), strict=True):
        summary.plot(list(map(str, ALPHAS)), table[name], "o-", color=colour, label=name)
    summary.set(title=f"mean of {DRAWS} draws", xlabel="alpha", ylabel="root mean squared error")
    summary.legend(frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main(sys.argv[1])
