import csv

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lite_ext.io.reading import TableFile
from lite_ext.io.writing import write_table


def write_and_read_rows(path, columns):
    write_table(path, [pa.record_batch(columns)], overwrite=True)
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "-E1"])
def test_write_table_escapes_formulas(tmp_path, text):
    cells = pa.array([text, "plain"])
    rows = write_and_read_rows(
        tmp_path / "out.csv", {text: cells, "level": cells.dictionary_encode()}
    )
    assert rows == [["'" + text, "level"], ["'" + text] * 2, ["plain"] * 2]


def test_write_table_leaves_numbers_and_identifiers_unescaped(tmp_path):
    cells = ["007", "-0.5", "-1,5", "+4420", "-1e-05", "-12%", "-", "a=b", "12345678901234567890"]
    assert write_and_read_rows(tmp_path / "out.csv", {"x": cells})[1:] == [[cell] for cell in cells]


@given(
    st.lists(st.text('ab,;"\n é', min_size=1), min_size=1),
    st.sampled_from(["csv", "tsv.gz", "CSV.GZ"]),
)
@example(["\n,"], "csv")
@example(["Main Street\nParis, TX"], "csv")
def test_write_table_round_trips_text(tmp_path, cells, suffix):
    path = tmp_path / f"out.{suffix}"
    write_table(path, [pa.record_batch({"text": cells, "n": cells})] * 2, overwrite=True)
    batches = TableFile(path, ["text", "n"]).iter_batches()
    assert pa.Table.from_batches(batches)["text"].to_pylist() == cells * 2


def test_write_table_keeps_text_and_types_in_parquet(tmp_path):
    columns = {"note": ["=1"], "id": [2**62 + 1], "tags": [[1, 2]]}
    write_table(tmp_path / "out.parquet", [pa.record_batch(columns)], overwrite=False)
    assert pd.read_parquet(tmp_path / "out.parquet").iloc[0, :2].tolist() == ["=1", 2**62 + 1]
    assert write_and_read_rows(tmp_path / "out.csv", columns)[1] == [
        "'=1",
        str(2**62 + 1),
        "[1, 2]",
    ]


def test_write_table_leaves_no_file_on_failure(tmp_path):
    def iter_batches():
        yield pa.record_batch({"x": [1]})
        raise ValueError("a bad row")

    with pytest.raises(ValueError, match="a bad row"):
        write_table(tmp_path / "out.csv", iter_batches(), overwrite=False)
    assert not list(tmp_path.iterdir())


def test_write_table_rejects_unknown_suffix(tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.csv"):
        write_table(tmp_path / "out.xlsx", [], overwrite=False)


@given(st.lists(st.text("'-+=@ 1.ey", min_size=1), min_size=1))
def test_write_table_round_trips_escaped_text(tmp_path, cells):
    cells = ["-18 years", *cells]
    rows = write_and_read_rows(tmp_path / "out.csv", {"-age": cells, "n": [1] * len(cells)})
    assert rows[1][0] == "'-18 years"
    assert not any(row[0].lstrip().startswith(("=", "@")) for row in rows)
    table = TableFile(tmp_path / "out.csv", ["-age"]).read({"-age": "category"})
    assert table["-age"].tolist() == cells


def test_write_table_escapes_formula_among_negative_numbers_in_slice(tmp_path):
    cells = pa.array(["=0", "-1", None, "-2-3", "4", ""]).slice(1)
    rows = write_and_read_rows(tmp_path / "out.csv", {"x": cells, "n": [1] * 5})
    assert [row[0] for row in rows[1:]] == ["-1", "", "'-2-3", "4", ""]
