"""`fit`, `surrogate` and `evaluate`: the commands that analyse a study's file."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import joblib

from lite_ext.analysis import output
from lite_ext.analysis.deployment import load_policy
from lite_ext.analysis.pipeline import analyze
from lite_ext.analysis.result import Analysis
from lite_ext.cli.request import Request, read_later_study
from lite_ext.cli.scoring import write_scored
from lite_ext.cli.terminal import print_sanitized
from lite_ext.io.reading import FileFormat
from lite_ext.report.sections.decision import describe_evaluation


def run_study(request: Request) -> None:
    with (
        output.prepare_directory(request.out, request.overwrite),
        _connect_cluster(request.scheduler),
    ):
        analysis = analyze_file(request, request.overwrite)
    print_sanitized(f"\n{analysis.verdict()}\n\nEffects: {request.out / output.EFFECTS}")
    print_sanitized(f"Report:  {request.out / output.REPORT}")


def analyze_file(request: Request, overwrite: bool) -> Analysis:
    """Also writes the results, in which the file's own cells are copied as they are."""
    file = request.open(request.data)
    analysis = analyze(**request.read(file))
    write_rows = partial(write_scored, analysis.model, file, overwrite=True)
    output.write_results(analysis, request.out, overwrite, write_rows)
    return analysis


def run_evaluate(
    results: Path, data: Path, propensity: list[str] | None, file_format: FileFormat
) -> None:
    policy = load_policy(results)
    evaluation = policy.evaluate(*read_later_study(policy, data, propensity, file_format))
    outcome = policy.record["columns"]["outcome"] if policy.record else ""
    rule = policy.rule
    print_sanitized(describe_evaluation(evaluation, outcome, rule.higher_is_better, rule.is_dose))


@contextmanager
def _connect_cluster(address: str | None) -> Iterator[None]:
    if address is None:
        yield
        return
    try:
        from distributed import Client
    except ImportError:
        raise RuntimeError("--scheduler needs Dask: install lite-ext with its dask extra") from None
    with Client(address, timeout=10), joblib.parallel_config(backend="dask"):
        yield
