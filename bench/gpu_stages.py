"""The stages of bench/gpu_check.py. Run one without a timeout: `python -m bench.gpu_stages NAME`.

Rows go to standard output, and everything else to standard error. Only one row of `training` needs
LightGBM.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

import lite_ext
from bench.peers import SIZES, compute_eager_penalty, compute_keops_penalty

SCALE = 0.5
SHAPES = [*SIZES, (16, 100, 25)]
KEOPS_SHAPE = (32_768, 32)

type Penalty = Callable[[Tensor, Tensor, float], Tensor]


class Row(NamedTuple):
    name: str
    result: str
    verdict: Literal["", "ok", "FAILED", "met", "missed", "skipped"] = ""

    @classmethod
    def from_check(cls, name: str, result: str, has_passed: bool) -> "Row":
        return cls(name, result, "ok" if has_passed else "FAILED")

    @classmethod
    def from_target(cls, name: str, result: str, target: str, is_met: bool) -> "Row":
        return cls(name, f"{result} (target {target})", "met" if is_met else "missed")

    @classmethod
    def from_missing(cls, name: str, package: str) -> "Row":
        return cls(name, f"{package} is not installed", "skipped")


def run_command(name: str, *arguments: str, **variables: str) -> Row:
    """A row from a program's exit status and its last line."""
    process = subprocess.run(
        arguments,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(process.stdout, end="")
    last_line = process.stdout.strip().rpartition("\n")[2]
    return Row.from_check(name, last_line[-80:], process.returncode == 0)


def make_inputs(*shape: int) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    z = torch.nn.functional.normalize(torch.randn(shape, device="cuda"), dim=-1)
    return z.requires_grad_(), torch.randn(*shape[:-1], 2, device="cuda", requires_grad=True)


def format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def differentiate(penalty: Penalty, z: Tensor, h: Tensor) -> tuple[Tensor, ...]:
    """The value, dz and dh."""
    value = penalty(z, h, SCALE)
    return value, *torch.autograd.grad(value.sum(), (z, h))


def measure_seconds(function: Callable[[], object], call_count: int = 1) -> float:
    """Wall time per call, with the GPU's queue drained before and after."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(call_count):
        function()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / call_count


def measure_milliseconds(penalty: Penalty, z: Tensor, h: Tensor) -> float:
    """Median wall time of forward plus backward, over batches of about 50 ms."""
    call = partial(differentiate, penalty, z, h)
    measure_seconds(call, 3)
    call_count = max(1, round(0.05 / measure_seconds(call, 3)))
    return 1e3 * statistics.median(measure_seconds(call, call_count) for _ in range(7))


def profile_kernel(function: Callable[[], object], call_count: int = 20) -> tuple[float, float]:
    """Launches and milliseconds on the GPU, per call."""
    measure_seconds(function)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        measure_seconds(function, call_count)
    events = [event for event in profile.events() if event.device_type.name == "CUDA"]
    microseconds = sum(event.time_range.elapsed_us() for event in events)
    return len(events) / call_count, microseconds / call_count / 1e3


def build_modules() -> Iterator[Row]:
    architecture = "{}{}".format(*torch.cuda.get_device_capability())
    yield Row(torch.cuda.get_device_name(), f"PyTorch {torch.__version__}, float32, m = 2")
    command = (sys.executable, "setup.py", "build_ext", "--inplace")
    row = run_command("build", *command, LITE_EXT_CUDA="1", LITE_EXT_CUDA_ARCHS=architecture)
    yield row._replace(result=f"sm_{architecture}") if row.verdict == "ok" else row


def measure_kernel() -> Iterator[Row]:
    from lite_ext.ops import cuda

    is_supported = cuda.is_supported(torch.device("cuda"))
    yield Row.from_check("kernel in use", cuda.describe_backend(), is_supported)
    if not is_supported:
        return

    z, h = make_inputs(1350, 150)
    actual = differentiate(lite_ext.laplacian_penalty, z, h)
    expected = differentiate(lite_ext.reference.laplacian_penalty, z.double(), h.double())
    errors = [(a - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]
    error = torch.stack(errors).max().item()
    yield Row.from_check("relative error 1350 x 150", f"{error:.1e}", error <= 1e-4)

    for shape in sorted(SIZES, key=lambda shape: shape != (1350, 150)):
        call = partial(cuda.compute_penalty, *make_inputs(*shape), SCALE, True, True)
        launch_count, milliseconds = profile_kernel(call)
        _, uncached = profile_kernel(partial(call, tuning=cuda.Tuning(cache_bytes=0)))
        name = f"kernel time {format_shape(shape)}"
        result = f"{milliseconds:.3f} ms; with no cache {uncached:.3f}"
        if shape == (1350, 150):
            yield Row.from_target(name, result, "0.15 ms", 0 < milliseconds <= 0.15)
            yield Row.from_check("launches per call", f"{launch_count:g}", launch_count == 1)
        else:
            yield Row(name, result)

    z, h = make_inputs(100_000, 32)
    torch.cuda.reset_peak_memory_stats()
    baseline = torch.cuda.memory_allocated()
    lite_ext.laplacian_penalty(z, h, SCALE).backward()
    megabytes = (torch.cuda.max_memory_allocated() - baseline) / 1e6
    yield Row.from_target("memory 100000 x 32", f"{megabytes:.0f} MB", "500 MB", megabytes < 500)


def run_tests() -> Iterator[Row]:
    if missing := [name for name in ("pytest", "hypothesis") if not find_spec(name)]:
        yield Row.from_missing("GPU tests", missing[0])
    else:
        command = (sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/ops")
        yield run_command("GPU tests", *command)


def run_sanitizer() -> Iterator[Row]:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    program = shutil.which("compute-sanitizer") or shutil.which(toolkit / "bin/compute-sanitizer")
    if not program:
        yield Row.from_missing("compute-sanitizer", "compute-sanitizer")
        return
    # The first call runs the self-check, which visits every variant of the kernel.
    script = (
        "import torch; from lite_ext.ops import cuda; x = torch.ones(3, 2).cuda();"
        "cuda.compute_penalty(x, x, 1.0, True, False)[0].cpu()"
    )

    def run_tool(tool: str) -> Row:
        return run_command(
            f"compute-sanitizer {tool}",
            *(program, "--tool", tool, "--error-exitcode", "1", sys.executable, "-c", script),
            PYTORCH_NO_CUDA_MEMORY_CACHING="1",  # A pool would hide each tensor's bounds.
        )

    with ThreadPoolExecutor() as pool:
        yield from pool.map(run_tool, ("memcheck", "racecheck", "synccheck", "initcheck"))


def compile_peer() -> Penalty:
    torch.compiler.reset()
    return torch.compile(compute_eager_penalty, dynamic=False)


def fill_torch_cache() -> Iterator[Row]:
    """Compiles during the tests, so that `peers` loads from the compiler's disk cache."""
    for shape in SHAPES:
        differentiate(compile_peer(), *make_inputs(*shape))
    yield from ()


def fill_keops_cache() -> Iterator[Row]:
    if find_spec("pykeops"):
        differentiate(compute_keops_penalty, *make_inputs(*KEOPS_SHAPE))
    yield from ()


def compare_with_torch() -> Iterator[Row]:
    for shape in SHAPES:
        z, h = make_inputs(*shape)
        ours, eager, compiled = (
            measure_milliseconds(penalty, z, h)
            for penalty in (lite_ext.laplacian_penalty, compute_eager_penalty, compile_peer())
        )
        ratio = min(eager, compiled) / ours
        result = f"{ours:.3f} ms; eager {eager:.3f}; compiled {compiled:.3f}: {ratio:.1f}x"
        yield Row.from_target(f"forward + backward {format_shape(shape)}", result, "3x", ratio >= 3)


def compare_with_keops() -> Iterator[Row]:
    name = f"forward + backward {format_shape(KEOPS_SHAPE)}"
    z, h = make_inputs(*KEOPS_SHAPE)
    ours = measure_milliseconds(lite_ext.laplacian_penalty, z, h)
    if not find_spec("pykeops"):
        yield Row(name, f"{ours:.2f} ms; pykeops is not installed", "skipped")
        return
    torch.testing.assert_close(
        compute_keops_penalty(z, h, SCALE),
        lite_ext.laplacian_penalty(z, h, SCALE),
        rtol=1e-3,
        atol=0,
    )
    keops = measure_milliseconds(compute_keops_penalty, z, h)
    result = f"{ours:.2f} ms; KeOps {keops:.2f}: {keops / ours:.1f}x"
    yield Row.from_target(name, result, "2x", keops >= 2 * ours)


def measure_training(device: str = "cuda") -> Iterator[Row]:
    from lite_ext.data.folds import Split
    from lite_ext.estimators.networks import TrainingData
    from lite_ext.estimators.presets import fit_preset

    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(672, 25)).astype(np.float32), rng.normal(size=672)
    treatment, rows = rng.integers(2, size=672), np.arange(672)
    data = TrainingData(X, 25, y, treatment, None, [Split(rows[:470], rows[470:])])

    def train_network(step_count: int) -> None:
        fit_preset("ihdp", data, {"max_steps": step_count}, torch.device(device), rng)

    def fit_model(step_count: int) -> None:
        lite_ext.LITE.from_paper("ihdp", max_steps=step_count, device=device).fit(X, y, treatment)

    train_network(50)
    seconds = measure_seconds(partial(train_network, 1000))
    yield Row.from_target("1,000 steps of ihdp", f"{seconds:.2f} s", "0.4 s", seconds <= 0.4)
    name = "the whole fit, with its nuisance models"
    if find_spec("lightgbm"):
        fit_model(50)
        yield Row(name, f"{measure_seconds(partial(fit_model, 1000)):.2f} s")
    else:
        yield Row.from_missing(name, "lightgbm")


STAGES: dict[str, Callable[[], Iterator[Row]]] = {
    "build": build_modules,
    "kernel": measure_kernel,
    "tests": run_tests,
    "sanitizer": run_sanitizer,
    "compile-torch": fill_torch_cache,
    "compile-keops": fill_keops_cache,
    "peers": compare_with_torch,
    "training": measure_training,
    "keops": compare_with_keops,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    stage = STAGES[parser.parse_args().stage]
    if not torch.cuda.is_available():
        print(f"FAILED  PyTorch {torch.__version__} sees no GPU.")
        return 1
    output, has_failed = sys.stdout, False
    with contextlib.redirect_stdout(sys.stderr):
        for row in stage():
            print(f"{row.verdict:7} {row.name}: {row.result}", file=output, flush=True)
            has_failed |= row.verdict == "FAILED"
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
