"""Copying a file with each row's effects added, a batch at a time."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import lite_ext
from lite_ext.analysis import output
from lite_ext.analysis.deployment import DeployedPolicy, Scores, load_policy
from lite_ext.analysis.output import ColumnMaker, Columns
from lite_ext.cli.recommending import Recommender
from lite_ext.cli.request import list_policy_columns, parse_per_arm
from lite_ext.cli.spool import Spool
from lite_ext.cli.terminal import print_sanitized, show_row_progress
from lite_ext.data.columns import Table
from lite_ext.data.drift import DriftMonitor
from lite_ext.estimators.base import TableModel
from lite_ext.estimators.lite_dose import LITEDose
from lite_ext.inference.population import NO_OVERLAP, combine_masks
from lite_ext.io.cells import ExpectedColumnType
from lite_ext.io.reading import FileFormat, TableFile
from lite_ext.io.writing import write_table
from lite_ext.utils.atomic import check_writable
from lite_ext.utils.threads import prefetch

type Kinds = Mapping[str, ExpectedColumnType]


def run_predict(
    source: Path,
    data: Path,
    out: Path,
    file_format: FileFormat,
    device: str,
    overwrite: bool,
    budget: float | None = None,
    cost: list[str] | None = None,
) -> None:
    policy = load_policy(source, device=device) if source.is_dir() else None
    model = policy.model if policy else lite_ext.load(source, device=device)
    names = model.features_.encoding.names
    if names is None and model.n_features_in_:
        raise ValueError(f"{source} was fitted without column names, so it can't read a file")
    monitor = (
        policy.create_drift_monitor() if policy else DriftMonitor([], model.features_.encoding)
    )
    if policy and (reason := policy.find_blocking_reason()):
        warnings.warn(f"no arm is recommended, since {reason}", stacklevel=2)
        policy = policy if policy.rule.blocking_diagnostic and budget is None else None
    if policy is None and (budget is not None or cost):
        option = "--cost" if budget is None else "--budget"
        raise ValueError(f"{option} needs a recommendation to work on, and {source} gives none")
    check_writable(out, overwrite=overwrite)
    file, outside = TableFile(data, names or (), file_format), Counter[int]()
    policy = policy and _apply_terms(policy, file, budget, parse_per_arm(cost, "--cost"))
    recommender = policy and Recommender(policy.rule, budget)
    extra = list_policy_columns(policy.rule) if policy else {}

    @cache
    def find_changed_in_file() -> set[int]:
        return set(model.find_changed_columns(X for _, X in _read_batches(model, file, {})))

    def score_batch(X: Table) -> Scores:
        """In a sorted file, one batch may hold all the blanks or rare levels of a column."""
        monitor.add_batch(X)
        changed = (
            candidates := model.find_changed_columns([X])
        ) and candidates & find_changed_in_file()
        if policy:
            return policy.score_rows(X, changed)
        return Scores(prediction := model.predict_all(X, changed=changed), prediction.actions)

    def make_columns(scores: Scores, rows: slice) -> Columns:
        added = output.make_effect_columns(model, prediction := scores.prediction)
        if recommender:
            codes = recommender.choose_actions(scores, rows.start)
            added |= output.make_action_column(recommender.rule, codes)
        if prediction.outside is not None:
            added[output.EXTRAPOLATED] = combine_masks(prediction.outside, len(prediction.low))
            outside.update({cause: found.sum() for cause, found in prediction.outside.items()})
        return added

    def write_rows(make: ColumnMaker) -> int:
        return write_scored(model, file, out, make, overwrite, extra)

    if recommender and budget is not None:
        # No row can be decided until all are predicted, so the predictions wait on disk.
        with Spool[Scores](out.parent) as spool:
            with show_row_progress("Predicting") as progress:
                for batch, X in _read_batches(model, file, extra):
                    progress(spool.add(score_batch(X), len(batch)))
            recommender.fit_price(spool)
            spooled = iter(spool)
            n_rows = write_rows(lambda _, rows: make_columns(next(spooled)[1], rows))
    else:
        n_rows = write_rows(lambda X, rows: make_columns(score_batch(X), rows))

    lines = [*_describe_outside_rows(model, outside), *monitor.iter_shifts()]
    for line in lines + (policy.list_warnings(budget) if policy else []):
        warnings.warn(line, stacklevel=2)
    print_sanitized(f"Scored {n_rows:,} rows: {out}")
    for line in recommender.describe_choices() if recommender else []:
        print_sanitized(line)


def write_scored(
    model: TableModel,
    file: TableFile,
    out: Path,
    make_columns: ColumnMaker,
    overwrite: bool,
    extra: Kinds | None = None,
) -> int:
    """Copy the file with added columns, made from the covariates and `extra`. Count its rows."""
    done = 0

    def score_batches(progress: Callable[[int], None]) -> Iterator[pa.RecordBatch]:
        nonlocal done
        for batch, X in _read_batches(model, file, extra or {}):
            yield output.append_columns(batch, make_columns(X, slice(done, done + len(batch))))
            done += len(batch)
            progress(done)

    with show_row_progress("Scoring") as progress:
        write_table(out, score_batches(progress), overwrite=overwrite)
    return done


def _apply_terms(
    policy: DeployedPolicy, file: TableFile, budget: float | None, cost: Any
) -> DeployedPolicy:
    """The rule keeps the mean of a new cost column, so that column is read first."""
    values = cost.values() if isinstance(cost, dict) else [cost]
    kinds: Kinds = {name: "number" for name in values if isinstance(name, str)}
    return policy.apply_terms(file.read(kinds) if kinds else None, budget, cost)


def _describe_outside_rows(model: TableModel, counts: Mapping[int, int]) -> Iterator[str]:
    options = "half or more of the doses" if isinstance(model, LITEDose) else "some arm"
    for cause, count in counts.items():
        reason = f"had a probability near zero of {options} in the study"
        if cause != NO_OVERLAP:
            name = str(model.feature_names_in_[cause])
            reason = f"have a value of {name!r} that is blank, new or far from all in the study"
        yield f"{count:,} rows {reason}; they are marked `extrapolated`"


def _read_batches(
    model: TableModel, file: TableFile, extra: Kinds
) -> Iterator[tuple[pa.RecordBatch, Table]]:
    """The file's batches, each with its covariates and the `extra` columns."""
    encoding = model.features_.encoding
    kinds = {**extra, **dict(zip(encoding.names or (), encoding.kinds, strict=True))}
    for batch, typed in prefetch(file.iter_typed_batches(kinds)):
        yield batch, typed.to_pandas(date_as_object=False) if kinds else np.empty((len(batch), 0))
