"""The result of `analyze`."""

import copy
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from numpy.typing import NDArray

from lite_ext.analysis.deployment import DeployedPolicy
from lite_ext.analysis.questions import Questions
from lite_ext.inference.study import Study
from lite_ext.policy.decision import HeldOut
from lite_ext.policy.rule import Cost, Policy
from lite_ext.report.schema import Summary
from lite_ext.report.wording import format_verdict, list_essentials
from lite_ext.utils.arrays import Floats, Mask


@dataclass(frozen=True, eq=False, repr=False)
class Analysis:
    """What `analyze` found. Printing it shows the verdict.

    Attributes:
        model: The estimator, fitted on all rows.
        effects: Its `predict` for those rows: effects of arms, or slopes in a dose.
        comparable: False for the rows that `model.extrapolated` marks.
        policy: The recommendation. `policy.assignments` has each row's arm or dose.
        study: The scores, for the functions of `lite_ext.evaluation` that take no predictions.
        held_out: The `study` and `effects` of the holdout rows, for those that do.
        questions: The studies of `uptake`, and of `other_outcomes` by name.
        deployed: The policy for new rows and later studies, as `load_policy` gives it.
    """

    model: Any
    effects: Floats
    comparable: Mask
    policy: Policy
    study: Study
    held_out: HeldOut
    questions: Questions
    deployed: DeployedPolicy
    _summary: Summary
    _table: pd.DataFrame

    def recommend(self, X: Any, budget: float | None = None, *, cost: Cost = None) -> NDArray[Any]:
        """The arm or dose for each new row. See `DeployedPolicy.recommend`."""
        return self.deployed.recommend(X, budget, cost=cost)

    def save(self, output_directory: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write what `lite-ext fit` writes: the model, policy, rows' effects, summary and report.

        Args:
            output_directory: The directory, which `load_policy` and `lite-ext predict` open.
            overwrite: Whether to replace earlier results.

        Raises:
            FileExistsError: The directory has results, and `overwrite` is False.
        """
        from lite_ext.analysis import output

        with output.prepare_directory(directory := Path(output_directory), overwrite):
            output.write_results(
                self, directory, overwrite, partial(output.write_frame, self._table)
            )

    def save_forest_plot(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the plot of the average effect and the `by` groups' effects.

        Args:
            path: A file whose suffix names the format, such as .svg, .pdf or .png.
            overwrite: Whether to replace an existing file.
        """
        from lite_ext.report.page import write_forest_plot

        write_forest_plot(self._summary, path, overwrite=overwrite)

    def summary(self) -> Summary:
        """Every figure of the report, ready for `json.dump`."""
        return copy.deepcopy(self._summary)

    def verdict(self) -> str:
        """The findings in a few lines of plain text."""
        return format_verdict(self._summary)

    def report(
        self, path: str | os.PathLike[str], overwrite: bool = False, *, title: str | None = None
    ) -> None:
        """Write one self-contained HTML page to `path`, under the analysis's title or `title`.

        Args:
            path: The output file.
            overwrite: Whether to replace an existing file.
            title: The heading, if not that of the analysis.

        Raises:
            FileExistsError: `path` exists and `overwrite` is False.
        """
        from lite_ext.report.page import write_page

        summary = self._summary | {"title": title or self._summary["title"]}
        write_page(summary, path, overwrite=overwrite)

    def __repr__(self) -> str:
        return self.verdict()

    def _repr_html_(self) -> str:
        from lite_ext.report.templates import render_notebook

        return render_notebook(self._summary, list_essentials(self._summary))
