"""The `demo` command: runs `fit` on a simulated study whose true effects are known."""

import tempfile
from pathlib import Path

import pandas as pd
import pyarrow as pa

from lite_ext.analysis.output import REPORT, prepare_directory
from lite_ext.cli.request import Request
from lite_ext.cli.study import analyze_file
from lite_ext.cli.terminal import print_sanitized
from lite_ext.datasets import simulate
from lite_ext.io.writing import write_table

_ROW_COUNT = 2000  # for training, and again for testing; few enough for a quick run


def run_demo(out: Path | None, overwrite: bool) -> None:
    out = out or Path(tempfile.mkdtemp(prefix="lite-ext-demo-"))
    data = simulate(2 * _ROW_COUNT)
    train, test = data.take(slice(_ROW_COUNT)), data.take(slice(_ROW_COUNT, None))
    names = [f"x{j}" for j in range(data.X.shape[1])]
    table = pd.DataFrame(train.X, columns=names).assign(treated=train.treatment, outcome=train.y)
    request = Request(
        data=out / "data.csv", outcome=["outcome"], treatment="treated", out=out, covariates=names
    )

    print_sanitized(
        "A simulated study in which x0 and x1 decide who benefits, and x0 also who is treated."
    )
    with prepare_directory(out, overwrite):
        write_table(request.data, [pa.record_batch(table)], overwrite=overwrite)
        analysis = analyze_file(request, overwrite)
    print_sanitized(f"\n{analysis.verdict()}\n")
    print_sanitized(f"Error against the true effects of {_ROW_COUNT:,} new rows (root PEHE):")
    print_sanitized(f"  LITE                  {test.root_pehe(analysis.model.predict(test.X)):.3f}")
    print_sanitized(f"  best constant effect  {test.root_pehe(test.effect.mean()):.3f}")
    print_sanitized(f"\nReport: {out / REPORT}")
