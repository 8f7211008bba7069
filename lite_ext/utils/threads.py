"""One pool of threads for nested fork-join tasks, and prefetching.

Each task is single-threaded, so no result depends on the thread count. A task may start further
tasks. They share the outermost call's slots, one per core, and a task that waits lends its own.
"""

import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from itertools import islice
from typing import Any

from threadpoolctl import ThreadpoolController

_THREADS_PER_SLOT = 4  # Waiting tasks hold a thread but no slot; this allows for their nesting.

_blas_lock = threading.Lock()


@functools.cache
def _count_cpus() -> int:
    import joblib

    return int(joblib.cpu_count())


def get_thread_count() -> int:
    """torch's setting if torch is imported, else OMP_NUM_THREADS, else the available CPUs."""
    if pool := _current_pool.get():
        return pool.slot_count
    if get_torch_count := getattr(sys.modules.get("torch"), "get_num_threads", None):
        return int(get_torch_count())
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return (int(setting) if setting.isdecimal() else 0) or _count_cpus()


class _Pool:
    def __init__(self, slot_count: int, initializer: Callable[[], object] | None) -> None:
        self.slot_count, self._slots = slot_count, threading.Semaphore(slot_count - 1)
        self._executor = ThreadPoolExecutor(_THREADS_PER_SLOT * slot_count, initializer=initializer)

    def map[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task]
    ) -> list[Result]:
        """The caller holds a slot. It runs the first task, then any that no helper has started."""
        futures: list[Future[Result]] = [Future() for _ in tasks]
        pending, cancelled = deque(zip(tasks, futures, strict=True)), threading.Event()

        def run_task(task: Task, future: Future[Result]) -> None:
            try:
                raise_if_cancelled()
                future.set_result(function(task))
            except Exception as error:
                cancelled.set()
                future.set_exception(error)

        def run_pending() -> None:
            with suppress(IndexError):  # `pending` is empty
                while True:
                    run_task(*pending.popleft())

        def assist_caller() -> None:
            with self._slots:
                run_pending()

        first, token = pending.popleft(), _cancellations.set((*_cancellations.get(), cancelled))
        try:
            count = min(self.slot_count - 1, len(pending))
            helpers = [
                self._executor.submit(copy_context().run, assist_caller) for _ in range(count)
            ]
            run_task(*first)
            run_pending()
            for helper in helpers:
                helper.cancel()
            if not all(future.done() for future in futures):
                self._slots.release()
                wait(futures)
                self._slots.acquire()
        finally:  # After Ctrl-C, the running tasks stop at their next `raise_if_cancelled`.
            cancelled.set()
            _cancellations.reset(token)
        # The error that caused a cancellation is raised in its place.
        for future in sorted(futures, key=lambda x: isinstance(x.exception(), CancelledError)):
            future.result()
        results = [future.result() for future in futures]
        futures.clear()  # A helper that still waits for a slot must not keep the results alive.
        return results

    def close(self) -> None:
        self._slots.release()
        self._executor.shutdown(cancel_futures=True)


_cancellations: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancellations", default=())
_current_pool: ContextVar[_Pool | None] = ContextVar("pool", default=None)


@contextmanager
def use_pool(thread_count: int | None = None, *, limit_blas: bool = True) -> Iterator[_Pool]:
    """Share one pool among all tasks that are started within the block."""
    if pool := _current_pool.get():
        yield pool
        return
    with _limit_blas_threads() if limit_blas else nullcontext() as initializer:
        token = _current_pool.set(pool := _Pool(thread_count or get_thread_count(), initializer))
        try:
            yield pool
        finally:
            _current_pool.reset(token)
            pool.close()


def map_in_threads[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task]
) -> list[Result]:
    """Apply `function` to each task. An error cancels the other tasks and their subtasks."""
    if len(tasks) <= 1:
        return list(map(function, tasks))
    with use_pool() as pool:
        return pool.map(function, tasks)


def run_concurrently(*functions: Callable[[], Any]) -> list[Any]:
    """Return each function's result. The first runs in the calling thread."""
    return map_in_threads(lambda function: function(), functions)


def raise_if_cancelled() -> None:
    if any(event.is_set() for event in _cancellations.get()):
        raise CancelledError


@contextmanager
def _limit_blas_threads() -> Iterator[Callable[[], object] | None]:
    """Limit BLAS to one thread. Its workers busy-wait after each product, starving the tasks.

    The setting may be process-wide, so of several concurrent callers only one changes and restores
    it. That one gets an initializer for its workers, since MKL's setting is thread-local.
    """
    with ExitStack() as stack:
        set_limit = None
        if _blas_lock.acquire(blocking=False):
            stack.callback(_blas_lock.release)
            set_limit = functools.partial(_find_blas().limit, limits=1)
            stack.enter_context(set_limit())
        yield set_limit


@functools.cache
def _find_blas() -> Any:
    import scipy.linalg  # noqa: F401 (It loads a BLAS of its own.)

    return ThreadpoolController().select(user_api="blas")


def prefetch[Result](items: Iterable[Result]) -> Iterator[Result]:
    """Yield `items`, computing the next one in a background thread."""
    source = iter(items)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(list, islice(source, 1))
        while ready := future.result():
            future = pool.submit(list, islice(source, 1))
            yield ready[0]
