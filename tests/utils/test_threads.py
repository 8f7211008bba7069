import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info

from lite_ext.utils.threads import map_in_threads, raise_if_cancelled, run_concurrently, use_pool

TIMEOUT = 30


def list_blas_thread_counts():
    return [info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"]


def test_nested_tasks_keep_order_and_never_exceed_slot_count():
    lock, running, counts = threading.Lock(), set(), []

    def run_leaf(value):
        with lock:
            running.add(value)
            counts.append(len(running))
        threading.Event().wait(0.002)
        with lock:
            running.remove(value)
        return value

    with use_pool(3):
        result = map_in_threads(
            lambda i: map_in_threads(run_leaf, range(i, i + 10)), range(0, 80, 10)
        )
    assert result == [list(range(i, i + 10)) for i in range(0, 80, 10)]
    assert max(counts) <= 3


def test_waiting_task_lends_its_slot_to_nested_tasks():
    started, barrier = threading.Event(), threading.Barrier(2, timeout=TIMEOUT)

    def run_nested():
        started.set()
        return map_in_threads(lambda _: barrier.wait(), range(2))

    with use_pool(2):
        _, arrivals = run_concurrently(lambda: started.wait(TIMEOUT), run_nested)
    assert sorted(arrivals) == [0, 1]


def test_error_cancels_running_task_and_is_raised():
    def run_until_cancelled():
        while not threading.Event().wait(0.001):
            raise_if_cancelled()

    with use_pool(2), pytest.raises(IndexError):
        run_concurrently(run_until_cancelled, [].pop)


def test_pool_is_usable_after_caught_error():
    with use_pool(2):
        with pytest.raises(ZeroDivisionError):
            map_in_threads(lambda x: 1 / x, [1, 0, 2])
        assert map_in_threads(abs, [-1, -2]) == [1, 2]


def test_overlapping_pools_restore_blas_thread_count():
    first_entered, second_entered = threading.Event(), threading.Event()

    def use_first_pool():
        with use_pool(2):
            first_entered.set()
            second_entered.wait(TIMEOUT)

    with use_pool(1):  # loads every BLAS
        pass
    expected = list_blas_thread_counts()
    with ThreadPoolExecutor(1) as executor:
        first = executor.submit(use_first_pool)
        first_entered.wait(TIMEOUT)
        with use_pool(2):
            assert set(list_blas_thread_counts()) == {1}
            second_entered.set()
            first.result()
    assert list_blas_thread_counts() == expected
