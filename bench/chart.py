"""Plot the README's speedup chart and print its ratios, from a pytest-benchmark report.

pytest bench/test_penalty_speed.py --benchmark-json=penalty.json
python -m bench.chart penalty.json
"""

import json
import sys
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from bench.peers import PRODUCT_SIZE, SIZES

CHART = Path(__file__).parents[1] / "docs" / "penalty_speed.png"


def main(report: Path) -> None:
    runs = json.loads(report.read_text())["benchmarks"]
    rows = [
        (run["group"], run["params"]["method"], 1e3 * run["stats"]["median"])
        for run in runs
        if run["params"]
    ]
    table = pd.DataFrame(rows).set_index([0, 1])[2].unstack(sort=False)
    table["ratio"] = table[["eager", "compiled"]].min(axis=1) / table.lite_ext
    # The penalty needs 3 b^2 r operations: half a Gram matrix, and its product with z.
    (product,) = (run["stats"]["median"] for run in runs if run["group"] == "matrix product")
    b, r = table.index.str.extract(r"^b=(\d+) r=(\d+)$").astype(float).to_numpy().T
    rate = 2 * PRODUCT_SIZE**3 / product
    table["share of the product rate"] = 3 * b**2 * r / (table.lite_ext / 1e3) / rate
    print(f"The matrix product runs at {rate / 1e9:.0f} GFLOP/s.")
    print(table.to_string(float_format="{:.3g}".format))

    ratios = table.ratio[[f"b={b} r={r}" for b, r in SIZES]]
    axes = Figure((7, 2.5), layout="constrained").subplots()
    axes.bar_label(axes.barh(ratios.index, ratios, color="#2a6f97"), fmt="%.1fx", padding=3)
    axes.axvline(1, color="0.3", linewidth=1, linestyle="--")
    axes.invert_yaxis()
    axes.set_xlabel("speed over the faster of eager PyTorch and torch.compile")
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(CHART, dpi=110)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
