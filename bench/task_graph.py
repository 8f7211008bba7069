"""The speed-up on many cores that a fit's measured task times and dependencies imply.

    python -m bench.task_graph --rows 700 5000 100000 1000000

A fit runs on one thread while its fork-join graph is recorded, and the graph is then scheduled on
idle cores in the order in which tasks become ready. That ignores the GIL and memory bandwidth, so
it is an upper bound.
"""

import argparse
import heapq
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from lite_ext import LITE
from lite_ext.datasets import simulate
from lite_ext.utils import threads


@dataclass(eq=False)
class Segment:
    """A part of a task that has no fork or join within it."""

    predecessors: list["Segment"]
    seconds: float = 0.0
    successors: list["Segment"] = field(default_factory=list)


def record_graph(function: Callable[[], object]) -> list[Segment]:
    segments, start = [Segment([])], time.process_time()

    def start_segment(predecessors: list[Segment]) -> None:
        nonlocal start
        segments[-1].seconds = time.process_time() - start
        segments.append(Segment(predecessors))
        for predecessor in predecessors:
            predecessor.successors.append(segments[-1])
        start = time.process_time()

    def map_and_record(_: Any, run_task: Callable[[Any], Any], tasks: Sequence[Any]) -> list[Any]:
        fork, ends, results = segments[-1], [], []
        for task in tasks:
            start_segment([fork])
            results.append(run_task(task))
            ends.append(segments[-1])
        start_segment(ends)
        return results

    with mock.patch.object(threads._Pool, "map", map_and_record):
        function()
    start_segment([segments[-1]])
    return segments


def simulate_schedule(segments: list[Segment], core_count: int) -> float:
    """Return the seconds until the last segment ends."""
    waiting = {segment: len(segment.predecessors) for segment in segments}
    ready, now, order = [segments[0]], 0.0, itertools.count()
    running: list[tuple[float, int, Segment]] = []
    while ready or running:
        while ready and len(running) < core_count:
            segment = ready.pop(0)
            heapq.heappush(running, (now + segment.seconds, next(order), segment))
        now, _, finished = heapq.heappop(running)
        for successor in finished.successors:
            waiting[successor] -= 1
            if not waiting[successor]:
                ready.append(successor)
    return now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[700, 5000, 100_000, 1_000_000])
    options, data = parser.parse_args(), simulate(100)
    LITE(max_steps=1).fit(data.X, data.y, data.treatment)  # triggers the lazy imports
    for row_count in options.rows:
        data = simulate(row_count, n_columns=25)
        segments = record_graph(lambda data=data: LITE().fit(data.X, data.y, data.treatment))
        serial = simulate_schedule(segments, 1)
        ratios = (f"{n} cores {serial / simulate_schedule(segments, n):.1f}x" for n in (2, 8, 16))
        print(f"{row_count:,} rows: {serial:.1f} s, {', '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
