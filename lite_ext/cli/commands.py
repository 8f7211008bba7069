"""The commands. Each imports its work when it runs, so that --help is quick."""

import inspect
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from lite_ext.cli.options import (
    Budget,
    Cost,
    DateFormat,
    DecimalMark,
    Device,
    Overwrite,
    Propensity,
    Sheet,
    StudyOptions,
    TextEncoding,
    Treatment,
    declare_file,
    declare_option,
)
from lite_ext.cli.terminal import print_error, print_sanitized

app = typer.Typer(
    help="Who benefits from a treatment, by how much, and how sure that is.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _add_study_options[Command: Callable[..., None]](command: Command) -> Command:
    """Replace the command's **options by the fields of `StudyOptions`, for Typer to read."""
    *own, _ = inspect.signature(command).parameters.values()
    parameters = [*own, *inspect.signature(StudyOptions).parameters.values()]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


@app.command()
def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default, a new temporary directory.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Analyse a simulated study, and compare the result with the truth."""
    from lite_ext.cli.demo import run_demo

    run_demo(out, overwrite)


@app.command()
def info() -> None:
    """Show the versions, and which kernels were built and are in use."""
    from importlib.metadata import distributions
    from importlib.resources import files

    import torch

    from lite_ext.ops import cpu, cuda

    version = next((found.version for found in distributions(name="lite-ext")), "(not installed)")
    print_sanitized(
        f"lite-ext {version}, torch {torch.__version__}, Python {sys.version.split()[0]}"
    )
    print_sanitized(f"CPU:  {cpu.describe_backend()}\nCUDA: {cuda.describe_backend()}")
    note = files("lite_ext.ops") / "cuda_build.txt"  # setup.py writes it
    if note.is_file():
        print_sanitized(
            f"No CUDA kernel, because at installation {note.read_text(encoding='utf-8')}"
        )


@app.command()
@_add_study_options
def fit(
    data: Annotated[Path, declare_file("A row for each person or unit.")],
    treatment: Treatment = None,
    dose: Annotated[
        str | None,
        declare_option(
            "Columns", "COL", "In place of --treatment, an amount. --cost is then of one unit."
        ),
    ] = None,
    **options: Any,
) -> None:
    """Estimate each row's effect, test the estimates, and say whom to treat."""
    _run_study(data=data, treatment=treatment, dose=dose, **options)


@app.command()
@_add_study_options
def surrogate(
    history: Annotated[Path, declare_file("Many past rows, with the long-term outcome.")],
    trial: Annotated[Path, declare_file("The experiment, which may lack that outcome.")],
    secondary: Annotated[
        list[str], declare_option("Columns", "A,B", "The early outcomes, which both files have.")
    ],
    treatment: Treatment,
    **options: Any,
) -> None:
    """As fit, for a small trial that has only early outcomes, helped by a large history."""
    _run_study(data=trial, history=history, secondary=secondary, treatment=treatment, **options)


@app.command()
def predict(
    results: Annotated[Path, typer.Argument(help="What fit or surrogate wrote, or a saved model.")],
    data: Annotated[Path, declare_file("The rows to score.")],
    out: Annotated[
        Path, declare_option("Files", "FILE", "Ends in .csv, .tsv, .csv.gz or .parquet.")
    ],
    budget: Budget = None,
    cost: Cost = None,
    overwrite: Overwrite = False,
    encoding: TextEncoding = "utf-8",
    decimal: DecimalMark = None,
    date_format: DateFormat = None,
    sheet: Sheet = None,
    device: Device = "cpu",
) -> None:
    """Copy a file, adding each row's effect, its 95% interval and the recommended arm or dose."""
    from lite_ext.cli.scoring import run_predict
    from lite_ext.io.reading import FileFormat

    form = FileFormat(encoding, decimal, date_format, sheet)
    run_predict(results, data, out, form, device, overwrite, budget, cost)


@app.command()
def evaluate(
    results: Annotated[Path, typer.Argument(help="What fit or surrogate wrote.")],
    data: Annotated[Path, declare_file("A later study, with the same outcome and treatment.")],
    propensity: Propensity = None,
    encoding: TextEncoding = "utf-8",
    decimal: DecimalMark = None,
    date_format: DateFormat = None,
    sheet: Sheet = None,
) -> None:
    """Estimate what the saved policy gains on a later study, beside what it promised."""
    from lite_ext.cli.study import run_evaluate
    from lite_ext.io.reading import FileFormat

    run_evaluate(results, data, propensity, FileFormat(encoding, decimal, date_format, sheet))


def _run_study(**options: Any) -> None:
    from lite_ext.cli.request import Request
    from lite_ext.cli.study import run_study

    run_study(Request(**options))


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise SystemExit, so that `finally` blocks remove partial files."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return the exit status: 1 for bad input, 2 for bad usage, 130 on Ctrl-C.

    SIGTERM raises SystemExit with status 143.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    with warnings.catch_warnings(), _exit_on_sigterm():
        warnings.showwarning = lambda message, *_, **__: print_error("warning", message)
        try:
            status = app(arguments or ["--help"], prog_name="lite-ext", standalone_mode=False)
        except typer.TyperException as error:
            print_error("error", f"{error.format_message()} (see --help)")
            return 2
        except OSError as error:
            print_error("error", f"{error.filename}: {error.strerror}" if error.filename else error)
            return 1
        except (ValueError, TypeError, RuntimeError, ArithmeticError) as error:
            print_error("error", error)
            return 1
        except MemoryError:
            print_error("error", "the data does not fit in this machine's memory")
            return 1
    return int(status or 0)
