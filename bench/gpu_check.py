"""Build, test and time the CUDA kernel on this machine's GPU, within three minutes.

The most important rows come first, and each is printed as soon as it is known. Each stage is a
process with its own timeout, so a hang, a crash or a missing package costs only its own rows. The
exit status is 1 if a check failed; a missed speed target is only reported.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

LOG_DIRECTORY = Path("build/gpu_check")
TOTAL_TIMEOUT_SECONDS = 180
# (timeout in seconds, stages of bench/gpu_stages.py). The stages of a group run concurrently, so a
# stage that measures time has a group of its own.
GROUPS = (
    (70, ["build"]),
    (30, ["kernel"]),
    (70, ["tests", "sanitizer", "compile-torch", "compile-keops"]),
    (40, ["peers"]),
    (20, ["training"]),
    (20, ["keops"]),
)
REQUIRED_STAGES = {"build", "kernel"}  # Without them the others would measure the PyTorch fallback.


def start_stage(name: str) -> subprocess.Popen[bytes]:
    with (LOG_DIRECTORY / f"{name}.log").open("w") as log:
        # In a new session, so that its children can be killed with it.
        command = [sys.executable, "-m", "bench.gpu_stages", name]
        return subprocess.Popen(command, stderr=log, start_new_session=True)


def run_group(names: Sequence[str], timeout: float) -> list[str]:
    """Run the stages concurrently, and return those that failed or timed out."""
    deadline, failed = time.monotonic() + timeout, []
    processes = {name: start_stage(name) for name in names}
    try:
        for name, process in processes.items():
            try:
                status = process.wait(max(0, deadline - time.monotonic()))
                problem = f"exit status {status}" if status else None
            except subprocess.TimeoutExpired:
                problem = f"timeout after {timeout:.0f} s"
            if problem:
                print(
                    f"FAILED  stage {name}: {problem}; see {LOG_DIRECTORY / name}.log", flush=True
                )
                failed.append(name)
    finally:
        for process in processes.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return failed


def run_groups(total_timeout: float) -> int:
    """Return the exit status. The groups' timeouts scale with `total_timeout`."""
    LOG_DIRECTORY.mkdir(parents=True, exist_ok=True)
    deadline, failed = time.monotonic() + total_timeout, []
    for timeout, names in GROUPS:
        scaled_timeout = timeout * total_timeout / TOTAL_TIMEOUT_SECONDS
        failed += run_group(names, max(0, min(scaled_timeout, deadline - time.monotonic())))
        if REQUIRED_STAGES.intersection(failed):
            break
    return int(bool(failed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timeout", type=float, default=TOTAL_TIMEOUT_SECONDS, help="in seconds")
    sys.exit(run_groups(parser.parse_args().timeout))
