"""LaLonde's test: compares an estimate from survey controls with the experimental benchmark.

python python/lalonde.py nsw_dw.csv cps_controls.csv lalonde.html
"""

import argparse
from pathlib import Path

import pandas as pd

import lite_ext

COVARIATES = ["age", "education", "black", "hispanic", "married", "nodegree", "re74", "re75"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("experiment", type=Path)
    parser.add_argument("survey", type=Path)
    parser.add_argument("report", type=Path)
    options = parser.parse_args()

    experiment = pd.read_csv(options.experiment)
    table = pd.concat([experiment[experiment["treat"] == 1], pd.read_csv(options.survey)])
    analysis = lite_ext.analyze(table, outcome="re78", treatment="treat", covariates=COVARIATES)
    print(analysis.verdict())
    analysis.report(options.report)

    # The experimental benchmark covers all trainees, so this estimate is not trimmed for overlap.
    att = lite_ext.evaluation.effect_on_treated(analysis.study).iloc[0]
    earnings = table.groupby("treat")["re78"].mean()
    benchmark = experiment.groupby("treat")["re78"].mean()
    print(
        "\nEffect of training on the trainees' earnings in 1978",
        f"  the experiment       {benchmark[1] - benchmark[0]:+,.0f}",
        f"  survey, adjusted     {att.estimate:+,.0f} ({att.low:+,.0f} to {att.high:+,.0f})",
        f"  survey, unadjusted   {earnings[1] - earnings[0]:+,.0f}",
        sep="\n",
    )


if __name__ == "__main__":
    main()
