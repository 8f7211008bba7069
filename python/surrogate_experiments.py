"""The surrogate pipeline on two real experiments: surrogacy holds in one and fails in the other.

    python python/surrogate_experiments.py DATA_DIRECTORY

The history is the control rows among the even rows, and the trial is the odd rows.
"""

import sys
from pathlib import Path

import pandas as pd

from lite_ext import SurrogateCATE, SurrogateEncoder


def report_study(
    table: pd.DataFrame, treated: pd.Series, x_names: list[str], s_names: list[str], y_name: str
) -> None:
    even = table.index % 2 == 0
    history, trial, arm = table[even & ~treated], table[~even], treated[~even]
    encoder = SurrogateEncoder().fit(history[x_names], history[y_name], history[s_names])
    print(f"  observed in the trial: {trial[y_name][arm].mean() - trial[y_name][~arm].mean():+.2f}")
    for name, y in (("without the long-term outcome", None), ("with it", trial[y_name])):
        model = SurrogateCATE(encoder).fit(trial[x_names], trial[s_names], arm, y=y)
        print("  {}: {:+.2f} ({:+.2f} to {:+.2f})".format(name, *model.average_effect()))
        for check in model.checks_:
            if not check.passed:
                status = "unchecked" if check.passed is None else "FAILED"
                print(f"    {check.name}, {status}: {check.message}")


def main(directory: Path) -> None:
    print("Hillstrom: the men's e-mail on spend, from visit and conversion")
    table = pd.read_csv(directory / "hillstrom/hillstrom.csv").query("segment != 'Womens E-Mail'")
    x_names = list(table.loc[:, "recency":"channel"])
    treated = table.segment == "Mens E-Mail"
    report_study(table, treated, x_names, ["visit", "conversion"], "spend")

    print("Job Corps: assignment on weekly earnings in year 4, from the outcomes of year 1")
    table = pd.read_csv(directory / "jobcorps" / "JC.csv")
    x_names = list(table.loc[:, "female":"alcoholmis"])
    s_names = ["everwkdy1", "earnq4", "pworky1", "health12"]
    report_study(table, table.assignment == 1, x_names, s_names, "earny4")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
