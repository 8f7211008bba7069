"""Three public studies, from their raw CSV files to scored rows, through the command line.

Each is also saved as a CSV with semicolons and decimal commas, as a CSV with a BOM and CRLF line
endings, and as Parquet. The program fails unless every copy gives identical effects.

    python python/raw_files.py DATA_DIRECTORY [--rows N] [--only NAME]
"""

import argparse
import contextlib
import io
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import pandas as pd

from lite_ext.cli import main as lite_ext

STUDIES = {
    "hillstrom": (
        "hillstrom/hillstrom.csv",
        "--outcome=visit|--treatment=segment|--control=No E-Mail|--all-but=conversion,spend",
    ),
    "acic": ("acic2016/x.csv", "--outcome=y|--treatment=z|--covariates=x_1..x_58"),
    "jobcorps": (
        "jobcorps/JC.csv",
        "--outcome=earny4|--treatment=assignment|--covariates=female..alcoholmis",
    ),
}
FORMAT_WRITERS: dict[str, Callable[[pd.DataFrame, Path], object]] = {
    "semicolons.csv": lambda table, path: table.to_csv(path, index=False, sep=";", decimal=","),
    "windows.csv": lambda table, path: table.to_csv(
        path, index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "copy.parquet": lambda table, path: table.to_parquet(path),
}


def read_raw_text(data: Path, name: str, rows: int | None) -> str:
    with (data / STUDIES[name][0]).open(encoding="utf-8") as file:
        lines = [line.rstrip("\n") for line in islice(file, rows and rows + 1)]
    if name == "acic":  # its treatment and its two potential outcomes come in a second file
        truth = pd.read_csv(data / "acic2016/zymu_1.csv")
        observed = truth.y1.where(truth.z == 1, truth.y0)
        extra = ["z,y", *(f"{z},{y}" for z, y in zip(truth.z, observed, strict=True))]
        lines = [f"{line},{suffix}" for line, suffix in zip(lines, extra, strict=False)]
    return "\n".join(lines) + "\n"


def fit_and_score(file: Path, options: list[str]) -> pd.DataFrame:
    results, scored = file.with_suffix(""), file.with_suffix(".scored.csv")
    for command in (["fit", file, *options], ["predict", results, file]):
        out = results if command[0] == "fit" else scored
        with contextlib.redirect_stdout(io.StringIO()):
            if exit_code := lite_ext([*map(str, command), f"--out={out}"]):
                sys.exit(exit_code)
    return pd.read_csv(scored).filter(regex="^(effect|recommended)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the directory of the public data sets")
    parser.add_argument("--rows", type=int, help="use only the first rows of each file")
    parser.add_argument("--only", choices=STUDIES)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else STUDIES:
        options = STUDIES[name][1].split("|")
        with tempfile.TemporaryDirectory() as directory:
            raw = Path(directory, "raw.csv")
            raw.write_text(read_raw_text(arguments.data, name, arguments.rows), "utf-8")
            start = time.perf_counter()
            scored = fit_and_score(raw, options)
            print(f"{name}: {len(scored):,} rows in {time.perf_counter() - start:.0f} s")
            print(scored.head(3).to_string())
            table = pd.read_csv(raw, engine="pyarrow")  # this engine parses floats exactly
            for file_name, write_file in FORMAT_WRITERS.items():
                write_file(table, raw.with_name(file_name))
                if not fit_and_score(raw.with_name(file_name), options).equals(scored):
                    sys.exit(f"{name}: {file_name} gives different effects")
                print(f"  {file_name}: identical", flush=True)


if __name__ == "__main__":
    main()
