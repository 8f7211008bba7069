"""Where a fit's tasks run on a local Dask cluster, and how many bytes each worker receives.

python -m bench.cluster
"""

from typing import Any

import joblib
from distributed import Client, LocalCluster
from distributed.comm import tcp

from lite_ext import LITE
from lite_ext.datasets import simulate


def start_cluster(worker_count: int, thread_count: int) -> Any:
    return LocalCluster(
        n_workers=worker_count,
        threads_per_worker=thread_count,
        host="127.0.0.1",
        scheduler_port=0,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )


def install_byte_counter(dask_worker: Any) -> None:
    """Run on a worker: accumulate the size of incoming messages in `dask_worker.received`."""
    decode, dask_worker.received = tcp.from_frames, 0

    def count_and_decode(frames: Any, **options: Any) -> Any:
        dask_worker.received += sum(memoryview(frame).nbytes for frame in frames)
        return decode(frames, **options)

    tcp.from_frames = count_and_decode


def get_worker_counts(dask_worker: Any) -> tuple[int, int]:
    """Run on a worker: return the tasks that it ran, and the bytes that it received."""
    return dask_worker.state.executed_count, getattr(dask_worker, "received", 0)


def main() -> None:
    data = simulate(100_000, n_columns=100)
    print(f"The covariates have {data.X.nbytes / 1e6:.0f} MB.")
    for shape in (1, 1), (1, 2), (2, 1):
        with start_cluster(*shape) as cluster, Client(cluster) as client:
            client.run(install_byte_counter)
            with joblib.parallel_config(backend="dask"):
                LITE(max_steps=500).fit(data.X, data.y, data.treatment)
            counts = client.run(get_worker_counts).values()
        print("{} workers of {} threads:".format(*shape), end=" ")
        print("; ".join(f"{tasks} tasks, {size / 1e6:.0f} MB" for tasks, size in counts))


if __name__ == "__main__":
    main()
