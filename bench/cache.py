"""Caches each result in a JSON file, so that an interrupted benchmark can resume."""

import json
from collections.abc import Callable
from pathlib import Path

from lite_ext.utils.atomic import atomic_write

RESULTS_DIRECTORY = Path(__file__).parent / "results"


def load_or_compute(name: str, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
    path = RESULTS_DIRECTORY / f"{name}.json"
    if not path.exists():
        result = measure()
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, overwrite=True) as temporary_path:
            temporary_path.write_text(json.dumps(result))
    return dict(json.loads(path.read_text()))
