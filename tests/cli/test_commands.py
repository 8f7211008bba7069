import re
import signal
import subprocess
import sys
import tempfile

import pytest


def test_help_does_not_import_torch_pandas_or_sklearn():
    program = """
import sys
from lite_ext.cli import main
assert main(["--help"]) == main(["fit", "--help"]) == 0
assert not {"torch", "pandas", "sklearn"} & set(sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert all(word in output for word in ("demo", "info", "predict", "surrogate", "all-but"))


def test_info_prints_versions_and_devices(run_cli):
    result = run_cli("info")
    assert result.status == 0
    assert re.search(r"torch 2\..*\nCPU: .* threads.*\nCUDA: ", result.out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["fitt"], "fitt"), (["fit", "a.csv"], "--outcome"), (["fit", "--seed=x"], "--seed")],
)
def test_usage_error_is_one_line(run_cli, arguments, message):
    result = run_cli(*arguments)
    assert result.status == 2
    assert re.fullmatch(f"error: .*{message}.*\n", result.err)


def test_demo_beats_constant_effect_and_prints_report_path(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    result = run_cli("demo")
    assert (result.status, result.err) == (0, "")
    lite_error, constant_error = map(
        float, re.findall(r"(?:LITE|constant effect) +([\d.]+)\n", result.out)
    )
    assert lite_error < 0.6 * constant_error
    [report] = tmp_path.glob("*/report.html")
    assert result.out.endswith(f"{report}\n")


def test_sigterm_removes_partial_file(tmp_path):
    program = """
import sys, time
from lite_ext.cli import commands
from lite_ext.utils.atomic import atomic_write

@commands.app.command()
def write(path: str):
    with atomic_write(path, overwrite=False):
        print("writing", flush=True)
        for _ in range(1000):  # A signal just before a sleep doesn't interrupt it.
            time.sleep(0.01)

sys.exit(commands.main())
"""
    command = [sys.executable, "-c", program, "write", tmp_path / "out.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "writing\n"
        assert len(list(tmp_path.iterdir())) == 1
        process.terminate()
        assert process.wait(timeout=20) == 143
    assert not list(tmp_path.iterdir())


def test_main_restores_sigterm_handler(run_cli):
    handler = signal.getsignal(signal.SIGTERM)
    run_cli("--help")
    assert signal.getsignal(signal.SIGTERM) == handler == signal.SIG_DFL
