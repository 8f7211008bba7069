"""Reader of Excel and OpenDocument workbooks."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

import pyarrow as pa

from lite_ext.data.column_types import MAX_EXACT_INTEGER
from lite_ext.data.columns import format_values
from lite_ext.io.cells import MISSING_MARKERS
from lite_ext.io.formulas import unescape_formulas
from lite_ext.io.source import (
    MAX_HEADER_LINES,
    FileFormat,
    FileSource,
    import_extra,
    make_source,
    parse_header,
    score_header,
)

type SheetRows = dict[int, list[Any]]  # by row index in the sheet

_FORMULA_TAG = re.compile(rb"<(\w+:)?f[\s/>]")


def open_workbook(path: Path, expected: set[str], options: FileFormat) -> FileSource:
    """Open `options.sheet`, or else the visible sheet with the most `expected` columns."""
    sheets = _read_sheets(path, options.sheet)
    scores = {
        name: {
            index: score_header(list(map(str, rows[index])), expected)
            for index in list(rows)[:MAX_HEADER_LINES]
        }
        for name, (rows, _) in sheets.items()
        if rows
    }
    if not scores:
        raise ValueError(f"{path} is empty")
    matches = {name: max(row_scores.values())[0] for name, row_scores in scores.items()}
    name, *others = (name for name, count in matches.items() if count == max(matches.values()))
    if others and matches[name]:
        raise ValueError(
            f"{path} has these columns on several sheets: {format_values([name, *others], 12)}; "
            "choose one with --sheet"
        )
    rows, first_column = sheets[name]
    header_index = max(scores[name], key=scores[name].__getitem__)
    columns = parse_header(list(map(str, rows[header_index])))
    body = [row for index, row in rows.items() if index > header_index]
    arrays = [_convert_column([row[j] for row in body], options) for j in range(len(columns))]
    errors: dict[int, str] = {}
    for row_index, column_index, reference in _iter_uncached_formulas(path, name):
        problem = (
            f"has a formula with no saved value in cell {reference}; open and save the workbook "
            "in a spreadsheet application to calculate it"
        )
        if row_index == header_index:
            raise ValueError(f"{path}: the header {problem}")
        if row_index > header_index and row_index in rows:
            errors.setdefault(column_index - first_column, problem)
    table = pa.table(arrays, names=columns)
    return make_source(columns, table.to_batches, is_typed=False, column_errors=errors)


def _read_sheets(path: Path, sheet_name: str | None) -> dict[str, tuple[SheetRows, int]]:
    """Return `_read_rows` of the sheet `sheet_name`, or of each visible sheet if that is None."""
    calamine = import_extra("python_calamine", "excel", path)
    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            names = [
                sheet.name
                for sheet in book.sheets_metadata
                if sheet.name == sheet_name
                or (sheet_name is None and sheet.visible == calamine.SheetVisibleEnum.Visible)
            ]
            if not names:
                available = format_values(book.sheet_names, 12)
                raise ValueError(f"{path} has no sheet {sheet_name!r}; it has {available}")
            has_merges = path.suffix.lower() != ".ods"  # calamine omits merged cells in .ods
            return {
                name: _read_rows(book.get_sheet_by_name(name, load_merged_cells=has_merges))
                for name in names
            }
    except calamine.CalamineError as error:
        raise OSError(error) from None


def _read_rows(sheet: Any) -> tuple[SheetRows, int]:
    """Return the non-empty rows from the first used column on, and that column's index.

    A vertically merged cell is repeated in each of its rows.
    """
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row) and row.count("") < len(row):
                row[left] = rows[top][left]
    first = sheet.start[1] if sheet.start else 0
    return {
        index: list(map(_convert_cell, row[first:]))
        for index, row in enumerate(rows)
        if row.count("") < len(row)
    }, first


def _convert_cell(cell: Any) -> Any:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) <= MAX_EXACT_INTEGER:
        return int(cell)
    return getattr(cell, "value", cell)  # unwraps an error value such as #DIV/0!


def _convert_column(cells: Sequence[Any], options: FileFormat) -> pa.Array:
    """Return a column of numbers or durations with its type, and any other as CSV-style strings."""
    values = [
        None if isinstance(x, str) and x.strip().lower() in MISSING_MARKERS else x for x in cells
    ]
    cell_types = set(map(type, values)) - {type(None)}
    if cell_types == {timedelta}:
        return pa.array(values, pa.duration("us"))
    if cell_types and cell_types <= {int, float}:
        return pa.array(values, pa.float64() if float in cell_types else pa.int64())
    mark = options.decimal or "."
    texts = [str(x).replace(".", mark) if isinstance(x, float) else str(x) for x in cells]
    return unescape_formulas(pa.array([text or None for text in texts], pa.string()))


def _iter_uncached_formulas(path: Path, sheet_name: str) -> Iterator[tuple[int, int, str]]:
    """Yield the row index, column index and reference of each formula without a cached value.

    Calamine returns such a cell as empty, and its Python API doesn't expose formulas.
    """
    if path.suffix.lower() not in (".xlsx", ".xlsm"):
        return
    content = _read_sheet_xml(path, sheet_name)
    if not _FORMULA_TAG.search(content):
        return
    for cell in ElementTree.fromstring(content).iterfind("{*}sheetData/{*}row/{*}c[{*}f]"):
        has_value = cell.findtext("{*}v") or cell.get("t") in ("str", "inlineStr")  # may be ""
        if not has_value and (match := re.fullmatch(r"([A-Z]+)(\d+)", cell.get("r", ""))):
            letters = enumerate(reversed(match[1]))
            column_number = sum((ord(x) - ord("A") + 1) * 26**power for power, x in letters)
            yield int(match[2]) - 1, column_number - 1, match[0]


def _read_sheet_xml(path: Path, sheet_name: str) -> bytes:
    with zipfile.ZipFile(path) as archive:
        members = {PurePosixPath(name.lower()).parts[-2:]: name for name in archive.namelist()}

        def read_member(name: str) -> bytes:
            """Match the last two components, since `name` may be absolute or relative."""
            return archive.read(members[PurePosixPath("xl", name.lower()).parts[-2:]])

        sheets = ElementTree.fromstring(read_member("workbook.xml")).iterfind(".//{*}sheet")
        attributes = next(sheet.attrib for sheet in sheets if sheet.get("name") == sheet_name)
        link_id = next(value for key, value in attributes.items() if key.endswith("}id"))
        links = ElementTree.fromstring(read_member("_rels/workbook.xml.rels"))
        return read_member(next(x.attrib["Target"] for x in links if x.get("Id") == link_id))
