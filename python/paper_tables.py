"""The LITE paper's IHDP and News tables, compared with this package's results.

    python python/paper_tables.py ihdp                  the paper's preset on replications 1-100
    python python/paper_tables.py ihdp --alpha 0        the preset without the penalty
    python python/paper_tables.py ihdp --default        LITE() instead
    python python/paper_tables.py news --files NEWS_csv.zip --last 50

Finished replications are stored in --cache, if given, so that a run can be resumed.
"""

import argparse
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.base import clone

from lite_ext import LITE, OverlapWarning
from lite_ext.datasets import load_ihdp, load_news

COLUMNS = ["root PEHE in", "root PEHE out", "ATE error in", "ATE error out"]
PAPER_ERRORS = {"ihdp": [0.35, 0.37, 0.11, 0.12], "news": [1.24, 1.44, 0.15, 0.16]}


def compute_errors(model: LITE, benchmark: str, files: Path, replication: int) -> list[float]:
    train, test = load_ihdp(replication) if benchmark == "ihdp" else load_news(files, replication)
    with warnings.catch_warnings(action="ignore", category=OverlapWarning):
        model.fit(train.X, train.y, train.treatment)
    errors = [model.predict(data.X) - data.effect for data in (train, test)]
    return [*(np.sqrt(np.mean(e**2)) for e in errors), *(abs(e.mean()) for e in errors)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmark", choices=PAPER_ERRORS)
    parser.add_argument("--default", action="store_true", help="fit LITE(), not the preset")
    parser.add_argument("--alpha", type=float, help="the penalty's weight, if not the model's own")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument("--files", type=Path, default="NEWS_csv.zip", help="the News data")
    parser.add_argument("--first", type=int, default=1)
    parser.add_argument("--last", type=int, default=100)
    parser.add_argument("--cache", type=Path)
    options = parser.parse_args()
    preset = None if options.default else options.benchmark
    model = LITE(preset=preset, alpha=options.alpha, device=options.device)
    compute_cached = joblib.delayed(joblib.Memory(options.cache, verbose=0).cache(compute_errors))
    rows = joblib.Parallel(options.jobs)(
        compute_cached(clone(model), options.benchmark, options.files, replication)
        for replication in range(options.first, options.last + 1)
    )
    table = pd.DataFrame(rows, columns=COLUMNS).agg(["mean", "sem", "median"])
    table.loc["the paper's mean"] = PAPER_ERRORS[options.benchmark]
    print(table.round(3))


if __name__ == "__main__":
    main()
