"""Reader of CSV and other delimited text, plain or compressed.

Every cell is read as a string, so that it can be written back unchanged.
"""

import codecs
import csv
import io
import re
import tempfile
import weakref
import zipfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice, pairwise
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lite_ext.data.columns import format_values
from lite_ext.io.formulas import has_character, unescape_formulas
from lite_ext.io.source import (
    MAX_HEADER_LINES,
    FileFormat,
    FileSource,
    open_stream,
    parse_header,
    score_header,
)

_DELIMITERS = ",;\t| "
_ALIGNED_FIELD = re.compile(r'(?:"[^"]*"|[^ \t\r\n])+')
_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", "")
# A multiline cell with this many delimiters, aligned as in rows, is taken as an unclosed quote. A
# lower value would reject valid multiline text, such as addresses.
_MIN_ALIGNED_DELIMITERS = 6


def open_delimited(
    path: Path, expected: set[str], options: FileFormat, block_bytes: int
) -> FileSource:
    """Open a text file. `block_bytes` is both the batch size and the maximum row length."""
    text = _DelimitedFile(path, expected, options.encoding, block_bytes)
    return FileSource(text.columns, text.iter_batches, is_typed=False, delimiter=text.delimiter)


class _DelimitedFile:
    def __init__(self, path: Path, expected: set[str], encoding: str, block_bytes: int) -> None:
        self._path = self._utf8_path = path
        if path.suffix.lower() == ".zip" or codecs.lookup(encoding).name != "utf-8":
            with _open_text(path, encoding) as text:
                self._write_copy(text)
        header, is_aligned = self._find_header(expected, block_bytes)
        if is_aligned:  # Arrow has no option to merge consecutive delimiters.
            with _open_text(self._utf8_path, "utf-8-sig") as text:
                self._write_copy(" ".join(_ALIGNED_FIELD.findall(line)) + "\n" for line in text)
            header, _ = self._find_header(expected, block_bytes)
        self.columns = parse_header(header)
        # Scale the block with the column count, so that batches of wide files have many rows.
        self._block_bytes = block_bytes * (1 + len(header) // 4096)

    def iter_batches(self) -> Iterator[pa.RecordBatch]:
        """Parse the file one block at a time.

        Arrow's streaming reader drops the LF of a quoted CRLF that spans two of its blocks.
        """
        remainder, row_count = b"", self._header_lines
        with open_stream(self._utf8_path) as stream:
            stream.read(self._header_bytes)
            blocks = iter(lambda: stream.read(self._block_bytes), b"")
            for block, next_block in pairwise(chain(blocks, [b""])):
                if len(remainder) > self._block_bytes:
                    raise ValueError(
                        f"{self._path} has a row longer than {self._block_bytes // 2**20} MB, "
                        "or a quote that is never closed"
                    )
                table, remainder = self._parse_block(remainder + block, row_count, not next_block)
                row_count += table.num_rows
                for batch in table.combine_chunks().to_batches():
                    self._check_unclosed_quotes(batch)
                    cells = list(map(unescape_formulas, batch.columns))
                    yield pa.record_batch(cells, names=self.columns)

    def _parse_block(self, data: bytes, row_offset: int, is_last: bool) -> tuple[pa.Table, bytes]:
        """Return the complete rows of `data`, which starts at a row, and the bytes after them."""
        end = len(data) if is_last else max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        # The last line break may be inside quotes. Inside or outside, the sentinel gives the last
        # row too many fields, so Arrow passes that row's text to `handle_invalid_row`.
        sentinel = 'END"' + self.delimiter * len(self.columns)
        incomplete_row, invalid_rows = "", []

        def handle_invalid_row(row: Any) -> str:
            nonlocal incomplete_row
            if row.text.endswith(sentinel):
                incomplete_row = row.text.removesuffix(sentinel)
            elif row.text.strip():
                invalid_rows.append(row)
                return "error"
            return "skip"

        # Arrow's threads can hang the interpreter's exit if they hold a Python-owned buffer.
        buffer = pa.BufferOutputStream()
        buffer.write(memoryview(data)[:end])
        buffer.write(b"" if is_last else sentinel.encode())
        names = [str(j) for j in range(len(self.columns))]  # the header may have duplicates
        options = (
            pa.csv.ReadOptions(
                use_threads=False,  # with threads, errors have no row number
                block_size=buffer.tell() + 1,
                column_names=names,
            ),
            pa.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=len(names) > 1,
                invalid_row_handler=handle_invalid_row,
            ),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        try:
            table = pa.csv.read_csv(buffer.getvalue(), *options)
        except pa.ArrowInvalid:
            if not invalid_rows:
                raise
            row = invalid_rows[0]
            raise ValueError(
                f"{self._path}, row {row_offset + row.number:,}: the header has "
                f"{row.expected_columns} fields, but this row has {row.actual_columns}: "
                f"{row.text!r:.80}"
            ) from None
        return table, incomplete_row.encode() + data[end:]

    def _write_copy(self, lines: Iterable[str]) -> None:
        """Write `lines` to a temporary UTF-8 file, which is then read in place of the original."""
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="", delete=False) as file:
            self._utf8_path = Path(file.name)
            weakref.finalize(self, self._utf8_path.unlink)
            file.writelines(lines)

    def _find_header(self, expected: set[str], max_line_length: int) -> tuple[list[str], bool]:
        """Set the delimiter and the header's extent.

        Return the header's cells, and whether runs of spaces align the columns.
        """
        with _open_text(self._utf8_path, "utf-8") as text:
            raw = list(islice(iter(lambda: text.readline(max_line_length), ""), MAX_HEADER_LINES))
        lines = [line.removeprefix("\ufeff") for line in raw]
        if not "".join(lines).strip():
            raise ValueError(f"{self._path} is empty")
        candidates = []
        for delimiter in _DELIMITERS:
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            # with the wrong delimiter, a field can exceed csv's limit
            with suppress(csv.Error):
                for row in reader:
                    matches, width = score_header(row, expected)
                    # Titles and labels have spaces too, so a space must match more names to win.
                    score = matches, delimiter != " ", width
                    candidates.append((score, row, delimiter, reader.line_num))
        if not candidates:
            raise ValueError(f"{self._path} has no header of column names")
        _, header, self.delimiter, self._header_lines = max(candidates, key=lambda x: x[0])
        self._header_bytes = len("".join(raw[: self._header_lines]).encode())
        if self.delimiter != " ":
            return header, False
        # With single spaces, two in a row enclose a missing value, as pandas writes it.
        header, *rows = csv.reader(lines[self._header_lines - 1 :], delimiter=" ")
        # The last row may be truncated, if it has a quoted line break.
        rows = rows[:-1] if len(lines) == MAX_HEADER_LINES else rows
        return header, "" in header[1:] or any(len(row) not in (0, len(header)) for row in rows)

    def _check_unclosed_quotes(self, batch: pa.RecordBatch) -> None:
        """Raise if an unclosed quote merged rows into one cell, up to the next quote or EOF."""
        n_delimiters = batch.num_columns - 1
        for j, cells in enumerate(batch.columns):
            if not has_character(cells, "\n"):
                continue
            last_cell = cells[-1].as_py() if j == n_delimiters else None
            for cell in cells.filter(pc.match_substring(cells, "\n")).to_pylist():
                lines = list(filter(str.strip, cell.splitlines()))
                counts = [line.count(self.delimiter) for line in lines]
                row_pattern = [n_delimiters - j, *[n_delimiters] * (len(counts) - 2), j]
                if counts == row_pattern and (
                    sum(counts) >= _MIN_ALIGNED_DELIMITERS
                    or (cell == last_cell and self._has_last_line(lines[-1]))
                ):
                    raise ValueError(
                        f"{self._path} has a quote in column {self.columns[j]!r} that is never "
                        f"closed in its row, and joins {len(counts):,} rows: {cell!r:.60}"
                    )

    def _has_last_line(self, line: str) -> bool:
        with _open_text(self._utf8_path, "utf-8") as text:
            return deque(filter(str.strip, text), maxlen=1)[0].rstrip("\r\n") == line


@contextmanager
def _open_text(path: Path, encoding: str) -> Iterator[io.TextIOWrapper]:
    """Open a file as text. Arrow handles all compression formats except zip."""
    if path.suffix.lower() != ".zip":
        with io.TextIOWrapper(open_stream(path), encoding, newline="") as text:
            yield text
        return
    with zipfile.ZipFile(path) as archive:
        files = [x for x in archive.namelist() if not x.endswith("/")]
        visible = [x for x in files if not PurePosixPath(x).name.startswith(".")]
        if len(visible) != 1 or PurePosixPath(visible[0]).suffix.lower() not in _TEXT_SUFFIXES:
            raise ValueError(
                f"{path} must contain one CSV or TSV file, but contains "
                f"{format_values(visible) or 'nothing'}; extract it and pass the file to read"
            )
        with io.TextIOWrapper(archive.open(visible[0]), encoding, newline="") as text:
            yield text
