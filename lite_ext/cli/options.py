"""The command line's options. This module imports nothing heavy, so that --help is quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer


def declare_option(panel: str, metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel)


def declare_file(text: str) -> Any:
    return typer.Argument(help=f"{text} CSV, Parquet, Excel, Stata, SPSS and more.")


Names = list[str] | None
Overwrite = Annotated[
    bool, declare_option("Files", None, "Replace earlier results.", "--overwrite")
]
TextEncoding = Annotated[
    str, declare_option("Files", "NAME", "Of text files, such as cp1252 or utf-16.")
]
DecimalMark = Annotated[
    Literal[".", ","] | None,
    declare_option("Files", "MARK", "'.' or ',', if a file is ambiguous."),
]
DateFormat = Annotated[
    str | None, declare_option("Files", "FORMAT", "Such as %d/%m/%Y, if a file is ambiguous.")
]
Sheet = Annotated[str | None, declare_option("Files", "NAME", "Of a workbook that has several.")]
Device = Annotated[str, declare_option("Computing", "NAME", "cpu, cuda or cuda:N.")]
Budget = Annotated[
    float | None,
    declare_option(
        "Decision",
        "B",
        "The most to spend. Without --cost, the number or fraction of rows to treat.",
    ),
]
Cost = Annotated[
    Names,
    declare_option(
        "Decision",
        "C",
        "Of treating one row, in the outcome's units: a number, a column, or ARM=either for each.",
    ),
]
Propensity = Annotated[
    Names,
    declare_option(
        "Study",
        "P",
        "The probability of treatment, if known: a number, a column, or ARM=either for each.",
    ),
]
Treatment = Annotated[str | None, declare_option("Columns", "COL", "The arm that each row got.")]


@dataclass(frozen=True, kw_only=True)
class StudyOptions:
    """The options that `fit` and `surrogate` share."""

    outcome: Annotated[
        list[str],
        declare_option(
            "Columns", "COL", "What the treatment should change. Of several, the first decides."
        ),
    ]
    out: Annotated[
        Path, declare_option("Files", "DIR", "The directory for the model, effects and report.")
    ]
    covariates: Annotated[
        Names,
        declare_option(
            "Columns", "A,B,C..F", "What was known before the treatment. C..F is a run of columns."
        ),
    ] = None
    all_but: Annotated[
        Names,
        declare_option(
            "Columns", "A,B", "Instead: every column but these and those that have another role."
        ),
    ] = None
    categorical: Annotated[
        Names,
        declare_option("Columns", "A,B", "Covariates whose numbers are codes, such as postcodes."),
    ] = None
    by: Annotated[
        Names, declare_option("Columns", "A,B", "Report the effect in each group of these.")
    ] = None
    took: Annotated[
        str | None,
        declare_option(
            "Columns", "COL", "Who took the treatment (0/1), if the arms only offered it."
        ),
    ] = None
    event: Annotated[
        str | None,
        declare_option(
            "Columns", "COL", "If the outcome is a time: 1 for an event, 0 if censored."
        ),
    ] = None
    horizon: Annotated[
        float | None,
        declare_option("Study", "TIME", "With --event, the time up to which effects are measured."),
    ] = None
    control: Annotated[
        str | None,
        declare_option(
            "Study", "ARM", "The arm to compare with. Needless if the arms are 0, 1, ..."
        ),
    ] = None
    propensity: Propensity = None
    weights: Annotated[str | None, declare_option("Study", "COL", "Sampling weights.")] = None
    clusters: Annotated[
        str | None,
        declare_option(
            "Study", "COL", "Tells apart groups whose rows are not independent, such as schools."
        ),
    ] = None
    strata: Annotated[
        str | None,
        declare_option("Study", "COL", "The blocks within which the treatment was randomised."),
    ] = None
    missing_outcomes: Annotated[
        Literal["error", "weight"],
        declare_option("Study", "HOW", "'weight' adjusts for outcomes that are missing at random."),
    ] = "error"
    effect_modifiers: Annotated[
        Names,
        declare_option(
            "Decision", "A,B", "The covariates on which effects and decisions may depend."
        ),
    ] = None
    row_id: Annotated[
        str | None, declare_option("Decision", "COL", "Identifies a row, for a random assignment.")
    ] = None
    cost: Cost = None
    budget: Budget = None
    lower_is_better: Annotated[
        bool, declare_option("Decision", None, "The outcome is one to reduce.", "--lower-is-better")
    ] = False
    title: Annotated[str | None, declare_option("Files", "TEXT", "The heading of the report.")] = (
        None
    )
    overwrite: Overwrite = False
    encoding: TextEncoding = "utf-8"
    decimal: DecimalMark = None
    date_format: DateFormat = None
    sheet: Sheet = None
    seed: Annotated[int, declare_option("Computing", "N", "One seed gives one answer.")] = 0
    device: Device = "cpu"
    scheduler: Annotated[
        str | None, declare_option("Computing", "ADDRESS", "Train on this Dask cluster.")
    ] = None
