"""Keeps OpenMP usable in a forked process.

The child inherits a runtime's thread pool state but not its threads, and would deadlock waiting for
them. torch, scikit-learn and LightGBM may each have loaded their own runtime.
"""

import os
import sys
from typing import Any

_OMP_PAUSE_SOFT = 1  # releases the threads and keeps the settings


def register_fork_handlers() -> None:
    os.register_at_fork(before=_release_thread_pools, after_in_child=_limit_child_threads)


def _release_thread_pools() -> None:
    """Parent and child then each create a new pool at their next parallel region."""
    for runtime in filter(_is_pausable, _list_runtimes()):
        runtime.dynlib.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _limit_child_threads() -> None:
    """Limit each runtime with a stale pool to one thread, so that it never uses that pool."""
    for runtime in _list_runtimes():
        if runtime.prefix == "libgomp":
            if not _is_pausable(runtime):
                runtime.set_num_threads(1)
        # LLVM's and Intel's reinitialise in a child, unless this is disabled, as scikit-learn does.
        elif os.environ.get("KMP_INIT_AT_FORK") == "FALSE":
            runtime.set_num_threads(1)
            if torch := sys.modules.get("torch"):  # which would restore its own thread count
                torch.set_num_threads(1)


def _is_pausable(runtime: Any) -> bool:
    return runtime.prefix == "libgomp" and hasattr(runtime.dynlib, "omp_pause_resource_all")


def _list_runtimes() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="openmp").lib_controllers)
