"""Particularities of the files that Spark, Polars, pandas, Excel, Stata and SPSS write."""

import gzip
import re
import subprocess
import sys
import zipfile
from datetime import date, datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from lite_ext.data.encoding import Encoding
from lite_ext.io.reading import TableFile
from lite_ext.io.writing import write_table


def read_column(path, name="x", kind=None):
    return TableFile(path, [name]).read({name: kind})[name]


def read_cells(path):
    return pa.Table.from_batches(TableFile(path, [], skip_blank_rows=True).iter_batches())


def write_rows(path, rows, merged=()):
    book = openpyxl.Workbook()
    sheet = book.create_sheet("data")
    for row in rows:
        sheet.append(row)
    for cells in merged:
        sheet.merge_cells(cells)
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["02134", "10001"], ["02134", "10001"]),
        (["7", "2024", "__HIVE_DEFAULT_PARTITION__"], [7, 2024, None]),
        (["+44", "1.50", "a%2Fb"], ["+44", "1.50", "a/b"]),
        ([str(2**64)], [str(2**64)]),
    ],
)
def test_partition_keys_are_kept_as_written(tmp_path, keys, expected):
    for index, key in enumerate(keys):
        (tmp_path / f"x={key}").mkdir()
        pq.write_table(pa.table({"row": [index]}), tmp_path / f"x={key}/part.parquet")
    assert read_cells(tmp_path).sort_by("row")["x"].to_pylist() == expected


def test_polars_feather_with_nested_text_and_null_rows_is_copied(tmp_path):
    table = pl.DataFrame(
        {
            "text": ["a", None],
            "bytes": [b"a", None],
            "level": pl.Series(["a", None], dtype=pl.Enum(["b", "a"])),
            "list": [["a"], None],
            "array": pl.Series([["a"], None], dtype=pl.Array(pl.String, 1)),
            "struct": [{"a": "b"}, None],
        }
    )
    table.write_ipc(tmp_path / "a.feather")
    batches = read_cells(tmp_path / "a.feather").to_batches()
    write_table(tmp_path / "a.parquet", batches, overwrite=False)
    assert pq.read_table(tmp_path / "a.parquet").to_pylist() == table[:1].to_dicts()


def test_int96_timestamps_in_directory_keep_distant_dates(tmp_path):
    table = pa.table({"x": [datetime(9999, 12, 31), datetime(1, 1, 1)]})
    pq.write_table(table, tmp_path / "a.parquet", flavor="spark", store_schema=False)
    assert read_cells(tmp_path)["x"].to_pylist() == table["x"].to_pylist()


def test_parts_with_int8_dictionaries_unite_over_127_levels(tmp_path):
    labels = [f"level {index}" for index in range(300)]
    for start in range(0, 300, 100):
        part = pd.DataFrame({"x": pd.Categorical(labels[start : start + 100])})
        part.to_parquet(tmp_path / f"{start}.parquet")
    assert read_column(tmp_path).tolist() == labels


@pytest.mark.parametrize("values", [[3, 10], [0.5, 1e-9], [True, False]])
def test_parquet_categories_of_numbers_are_numbers_only_on_request(tmp_path, values):
    pd.DataFrame({"x": pd.Categorical(values)}).to_parquet(path := tmp_path / "a.parquet")
    assert read_column(path).dtype == "category"
    assert read_column(path, kind="number").dtype != "category"
    assert read_column(path, kind="number").tolist() == values


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_pandas_extension_types_are_read_in_new_process(tmp_path, suffix):
    """This process has registered pandas' extension types with Arrow, but the command has not."""
    paths = tmp_path / "intervals.feather", tmp_path / f"periods.{suffix}"
    pd.DataFrame({"x": [0.5], "bin": pd.cut([1], [0, 2])}).to_feather(paths[0])
    getattr(pd.DataFrame({"x": [pd.Period("2020-02")]}), f"to_{suffix}")(paths[1])
    program = """
import pathlib, sys
from lite_ext.io.reading import TableFile
for path in sys.argv[1:]:
    print(TableFile(pathlib.Path(path), []).read({"x": None}).x[0])
"""
    command = [sys.executable, "-c", program, *paths]
    assert subprocess.check_output(command, text=True, timeout=60) == "0.5\n2020-02\n"


@pytest.mark.parametrize("frequency", ["Y", "Q", "M", "W", "D", "h"])
def test_periods_written_to_csv_are_read_as_their_start(tmp_path, frequency):
    periods = pd.period_range("2020-02-05", periods=5, freq=frequency)
    write_table(path := tmp_path / "a.csv", [pa.record_batch({"x": periods})], overwrite=False)
    assert pd.read_csv(path, dtype=str).x.tolist() == list(map(str, periods))
    assert read_column(path, kind="date").tolist() == periods.start_time.tolist()


def test_json_lines_keep_unsigned_64_bit_integers(tmp_path):
    path = tmp_path / "a.JSONL.GZ"
    path.write_bytes(gzip.compress(b'{"id": 18446744073709551615, "x": 1e30}\n'))
    assert read_cells(path).to_pylist() == [{"id": 2**64 - 1, "x": 1e30}]


@pytest.mark.parametrize(
    ("suffix", "display_format", "stored", "expected"),
    [
        ("sav", "TIME8", 90_000.5, timedelta(hours=25, seconds=0.5)),
        ("sav", "DTIME11", -3600, timedelta(hours=-1)),
        ("sav", "EDATE10", 86_400 * 152_385 + 60, date(2000, 1, 1)),
        ("sav", "QYR8", 86_400 * 152_385, date(2000, 1, 1)),
        ("sav", "DATETIME20", 86_400 * 152_385 + 60, datetime(2000, 1, 1, 0, 1)),
        ("sav", "F8.2", 1.5, 1.5),
        ("dta", "%tdDD/NN/CCYY", -1, date(1959, 12, 31)),
        ("dta", "%-tdMon_dd,_CCYY", 366, date(1961, 1, 1)),
        ("dta", "%tcDDmonCCYY_HH:MM", 1500, datetime(1960, 1, 1, 0, 0, 1, 500_000)),
        ("dta", "%tw", 53, date(1961, 1, 8)),
        ("dta", "%tq", -1, date(1959, 10, 1)),
        ("dta", "%th", 3, date(1961, 7, 1)),
        ("dta", "%ty", 2020, 2020),
    ],
)
def test_stata_and_spss_formats_give_dates_and_durations(
    tmp_path, suffix, display_format, stored, expected
):
    table, path = pd.DataFrame({"x": [stored, np.nan], "y": 1}), tmp_path / f"a.{suffix}"
    getattr(pyreadstat, f"write_{suffix}")(table, path, variable_format={"x": display_format})
    assert read_cells(path)["x"].to_pylist() == [expected, None]


@pytest.mark.parametrize("levels", [["1:00:00", "1 day, 2:00:00"], ["01:00:00", "1 days 02:00:00"]])
def test_excel_durations_match_levels_of_model_fitted_on_text(tmp_path, levels):
    path = write_rows(tmp_path / "a.xlsx", [["x"], [timedelta(hours=1)], [timedelta(hours=26)]])
    encoding = Encoding.fit(pd.DataFrame({"x": levels * 5}))
    actual = encoding.transform(read_column(path, kind="category").to_frame())
    assert np.array_equal(actual, encoding.transform(pd.DataFrame({"x": levels})))


@pytest.mark.parametrize("first_cell", ["=AA3*2", 2])
def test_formula_without_saved_value_is_rejected_only_if_used(tmp_path, first_cell):
    rows = [["=1"], ["a", "x"], [1, first_cell], [2, "=AA4*2"], ["=SUM(AA3:AA4)"]]
    path = write_rows(tmp_path / "a.xlsx", [[None] * 26 + row for row in rows])
    with pytest.raises(ValueError, match=r"column 'x' has a formula with no saved value in .* AB"):
        read_column(path)
    assert read_column(path, "a").tolist() == [1, 2]


def test_formula_without_saved_value_is_rejected_in_header(tmp_path):
    with pytest.raises(ValueError, match="the header has a formula with no saved value in cell B1"):
        read_column(write_rows(tmp_path / "a.xlsx", [["x", "=A1"], [1, 2]]))


def test_formula_gives_its_saved_value(tmp_path):
    source = write_rows(tmp_path / "a.xlsx", [["a", "x"], [1, "=A2"], [2, "=T(1)"]])
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():
            content = old.read(name).replace(b'r="B3"', b'r="B3" t="str"')
            new.writestr(name, re.sub(rb"<f>A2</f><v.*?</c>", b"<f>A2</f><v>1</v></c>", content))
    assert read_column(tmp_path / "b.xlsx").fillna(-1).tolist() == [1, -1]


def test_empty_merged_ranges_outside_table_are_ignored(tmp_path):
    path = write_rows(tmp_path / "a.xlsx", [["x"], [1], [2]], merged=["D1:E3", "A8:B9"])
    assert read_column(path).tolist() == [1, 2]
