"""The inputs and outputs that compare each model in saved/ with the release that wrote it."""

import numpy as np
import pandas as pd

X = np.sin(np.arange(5 * 130).reshape(5, 130))
FRAME = pd.DataFrame(
    {
        "age": [25.0, 40.0, 61.0, -999.0, 33.0],
        "income": [900.0, np.nan, 52_000.0, 3100.0, 1e9],
        "city": ["Zürich", "Paris", "Rome", "Paris", "Zürich"],
        "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta([3, 100, 250, 600, 900], "D"),
    }
)
INPUTS = {
    "lite": X[:, :5],
    "preset": X[:, :5],
    "dose": X[:, :5],
    "frame": FRAME,
    "sparse": X * (X > 0.9),
    "encoder": X[:, :21],
    "trial": X[:, :21],
    "trial-ridge": X[:, :21],
    "trial-lite": X[:, :21],
}
DOSES = [0.0, 1.0, 2.5]


def compute_outputs(model, name, format_version):
    x = INPUTS[name]
    if name == "encoder":
        parts = [model.transform(x), model.surrogate_index(x, X[:, :10])]
    elif name == "dose":
        parts = [model.predict(x), model.predict_outcomes(x, DOSES), model.extrapolated(x, DOSES)]
        parts += [*model.effect_interval(x, T0=0, T1=2), *model.average_slope()]
        parts += model.average_curve(DOSES)
    else:
        parts = [model.predict_outcomes(x), *model.effect_interval(x), *model.average_effect()]
        if format_version > 1:
            parts += [model.predict_propensity(x), model.extrapolated(x)]
    return np.concatenate([np.ravel(part) for part in parts])
