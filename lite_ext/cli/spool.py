"""Buffers batches on disk, so that memory use is independent of their number."""

import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self


class Spool[Batch]:
    """Add all batches, then iterate any number of times. Iterators must not overlap.

    The temporary file is unlinked, so it is freed at exit and no other process can open it by name.
    """

    def __init__(self, directory: Path) -> None:
        self.directory, self.row_count = directory, 0
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, batch: Batch, n_rows: int) -> int:
        """Append `batch`, which has `n_rows` rows, and return the cumulative row count."""
        pickle.dump((self.row_count, batch), self._file)
        self.row_count += n_rows
        return self.row_count

    def __iter__(self) -> Iterator[tuple[int, Batch]]:
        """Yield (index of the batch's first row, batch)."""
        self._file.seek(0)
        while self._file.peek(1):
            yield pickle.load(self._file)
