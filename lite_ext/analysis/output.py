"""The directory of an analysis's results, and the columns that are added to scored rows."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from lite_ext.analysis.deployment import MODEL, POLICY, SUMMARY
from lite_ext.data.columns import Table
from lite_ext.estimators.lite_dose import LITEDose
from lite_ext.io.writing import write_table
from lite_ext.policy.rule import Rule
from lite_ext.storage.policy_file import write_policy
from lite_ext.utils.arrays import Codes, iter_chunks
from lite_ext.utils.atomic import atomic_write, check_writable

if TYPE_CHECKING:
    from lite_ext.analysis.result import Analysis

EFFECTS, REPORT, EXTRAPOLATED = "effects.csv", "report.html", "extrapolated"
FOREST_PLOTS = "forest.svg", "forest.pdf"
_RESULTS = (MODEL, POLICY, EFFECTS, SUMMARY, REPORT, *FOREST_PLOTS)

type Columns = dict[str, NDArray[Any] | pa.Array]
type ColumnMaker = Callable[[Table, slice], Columns]  # from a batch and its rows in the whole table


@contextmanager
def prepare_directory(directory: Path, overwrite: bool) -> Iterator[None]:
    """Check that the results can be written. A new directory is removed if none are."""
    is_new = not directory.exists()
    if not is_new and not directory.is_dir():
        raise NotADirectoryError(f"{directory} is a file, but the results need a directory")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        for name in _RESULTS:
            check_writable(directory / name, overwrite=overwrite)
        yield
    finally:
        if is_new:
            with suppress(OSError):  # it holds the results
                directory.rmdir()


def write_results(
    analysis: "Analysis",
    directory: Path,
    overwrite: bool,
    write_rows: Callable[[Path, ColumnMaker], object],
) -> None:
    """No file is replaced until all are complete, so a failure doesn't mix two runs' results.

    `write_rows` copies the study's table to a path, with added columns.
    """
    rule = analysis.policy.rule

    def make_columns(X: Table, rows: slice) -> Columns:
        options = {} if rule.is_dose else {"check_support": False}  # `comparable` has that.
        added = make_effect_columns(analysis.model, analysis.model.predict_all(X, **options))
        added |= make_action_column(rule, analysis.policy.codes[rows])
        return added | {EXTRAPOLATED: ~analysis.comparable[rows]}

    with ExitStack() as stack:
        model, policy, effects, summary, report, *plots = (
            stack.enter_context(atomic_write(directory / name, overwrite=overwrite))
            for name in _RESULTS
        )
        analysis.model.save(model, overwrite=True)
        write_policy(vars(rule), analysis.deployed.record or {}, policy)
        summary.write_text(json.dumps(analysis.summary(), indent=2) + "\n", "utf-8")
        analysis.report(report, overwrite=True)
        for plot in plots:
            analysis.save_forest_plot(plot, overwrite=True)
        write_rows(effects, make_columns)


def write_frame(frame: pd.DataFrame, path: Path, make_columns: ColumnMaker) -> None:
    """A named index is written too. Any column but numbers and dates is written as text."""
    index = [name for name in frame.index.names if name is not None and name not in frame]
    text = [
        name
        for name, dtype in frame.dtypes.items()
        if dtype.kind not in "biufM" or isinstance(dtype, pd.SparseDtype)
    ]

    def iter_batches() -> Iterator[pa.RecordBatch]:
        for rows in iter_chunks(*frame.shape):
            cells = (part := frame.iloc[rows]).copy(deep=False)
            for name in text:
                cells[name] = (
                    part[name].astype(object).map(str, na_action="ignore").astype("string")
                )
            cells = cells.reset_index(index) if index else cells
            columns = pa.Table.from_pandas(cells.rename(columns=str), preserve_index=False)
            yield append_columns(columns.combine_chunks().to_batches()[0], make_columns(part, rows))

    write_table(path, iter_batches(), overwrite=True)


def make_effect_columns(model: Any, prediction: Any) -> Columns:
    """Effects and their bounds in float32, since further digits would only be noise."""
    if isinstance(model, LITEDose):
        stems = ["slope"]
    else:
        stems = [f"effect_{arm}" for arm in model.arms_[1:]] if model.arms_[2:] else ["effect"]
    return {
        stem + suffix: values.reshape(-1, len(stems))[:, k].astype(np.float32)
        for k, stem in enumerate(stems)
        for suffix, values in zip(("", "_low", "_high"), prediction[:3], strict=True)
    }


def make_action_column(rule: Rule, codes: Codes) -> dict[str, pa.Array]:
    """It is blank where there is no dose, and everywhere after a critical diagnostic."""
    labels = rule.to_labels(np.arange(len(rule.actions) + 1))
    values = pa.array(
        list(map(str, labels)) if labels.dtype == object else labels, from_pandas=True
    )
    column = pa.nulls(len(codes), values.type) if rule.blocking_diagnostic else values.take(codes)
    return {"recommended_dose" if rule.is_dose else "recommended_arm": column}


def append_columns(batch: pa.RecordBatch, added: Columns) -> pa.RecordBatch:
    """The user's own columns keep their names; ours give way, as when a file is scored again."""
    taken = {name.casefold() for name in batch.column_names}
    while any(name.casefold() in taken for name in added):
        added = {f"new_{name}": values for name, values in added.items()}
    columns = map(pa.array, added.values())
    return pa.record_batch([*batch.columns, *columns], names=[*batch.column_names, *added])
