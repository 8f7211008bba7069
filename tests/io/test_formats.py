import sys
import tempfile
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest

from lite_ext.cli.request import Request
from lite_ext.data.encoding import Encoding
from lite_ext.io import source
from lite_ext.io.reading import FileFormat, TableFile
from lite_ext.io.writing import write_table

ROW_COUNT = 60
rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "id": 10**13 + np.arange(ROW_COUNT),
        "age": rng.integers(18, 80, ROW_COUNT),
        "income": np.where(np.arange(ROW_COUNT) < 7, np.nan, rng.uniform(0, 9, ROW_COUNT).round(3)),
        "zip": rng.choice(["02134", "10001"], ROW_COUNT),
        "city": rng.choice(["Zürich", "-18 years", "NA"], ROW_COUNT),
        "joined": (pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(ROW_COUNT), "D")).date,
        "t": np.arange(ROW_COUNT) % 2,
        "y": rng.normal(size=ROW_COUNT).round(4),
    }
)


def write_parquet_directory(table, path):
    path.mkdir()
    (path / "_SUCCESS").touch()
    for number, start in enumerate(range(0, ROW_COUNT, 5)):
        part = table[start : start + 5]
        part = part.assign(income=None) if part.income.isna().all() else part
        part.to_parquet(path / f"part.{number}.parquet", index=False)


def write_zip(table, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/data.csv", table.to_csv(index=False))
        archive.writestr("__MACOSX/export/._data.csv", "")


def write_json_lines(table, path):
    table.astype({"joined": str}).to_json(path, orient="records", lines=True)


WRITERS = {
    "data.csv": lambda table, path: table.to_csv(path, index=False),
    "data.csv.zip": write_zip,
    "data.feather": lambda table, path: table.to_feather(path, chunksize=7),
    "data.jsonl": write_json_lines,
    "data.ndjson.gz": write_json_lines,
    "data.xlsx": lambda table, path: table.to_excel(path, index=False),
    "data.dta": pyreadstat.write_dta,
    "data.sav": pyreadstat.write_sav,
    "parts": write_parquet_directory,
}


def read_fit_arguments(path, **options):
    options = {"all_but": ["y"]} | options
    request = Request(data=path, outcome=["y"], treatment="t", out=path.parent, **options)
    return request.read(request.open(path))


@pytest.mark.parametrize("name", list(WRITERS)[1:])
def test_table_file_reads_every_format_like_csv(tmp_path, name):
    csv_path, path = tmp_path / "data.csv", tmp_path / name
    for file_path in (csv_path, path):
        WRITERS[file_path.name](TABLE, file_path)
    expected, actual = (read_fit_arguments(file_path)["table"] for file_path in (csv_path, path))
    encoding = Encoding.fit(expected)
    assert Encoding.fit(actual).kinds == encoding.kinds
    assert np.array_equal(Encoding.fit(actual).transform(actual), encoding.transform(expected))

    kinds = dict(zip(encoding.names, encoding.kinds, strict=True))
    [(cells, values)] = TableFile(path, kinds).iter_typed_batches(kinds)
    scored = values.to_pandas(date_as_object=False)
    assert np.array_equal(encoding.transform(scored), encoding.transform(expected))
    write_table(tmp_path / "out.csv", [cells], overwrite=False)
    copied = TableFile(tmp_path / "out.csv", kinds).read(dict.fromkeys(TABLE, "category"))
    for column in ("id", "zip", "city", "joined"):
        assert copied[column].tolist() == TABLE[column].astype(str).tolist()


@pytest.mark.parametrize("name", ["data.feather", "parts"])
def test_table_file_keeps_all_rows_across_batches(tmp_path, monkeypatch, name):
    monkeypatch.setattr(source, "get_batch_size", lambda columns: 8)
    WRITERS[name](TABLE, tmp_path / name)
    assert TableFile(tmp_path / name, []).read({"id": None}).id.tolist() == TABLE.id.tolist()


@pytest.mark.parametrize("name", [x for x in WRITERS if "." in x and x != "data.csv"])
def test_table_file_reports_path_of_corrupt_file(tmp_path, name):
    (tmp_path / name).write_text("a,t,y\n" * 99)
    with pytest.raises(ValueError, match=f"{name} can't be read"):
        read_fit_arguments(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.rds", "is an R data file, which"),
        ("a.sas7bdat", "is a SAS file, which"),
        ("a.json.gz", "is a JSON file, which"),
        ("a.tar.gz", "is a tar archive, which"),
        ("a.dta.gz", "decompress it first"),
    ],
)
def test_table_file_rejects_unsupported_formats(tmp_path, name, message):
    (tmp_path / name).touch()
    with pytest.raises(ValueError, match=message):
        TableFile(tmp_path / name, [])


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("a.xlsx", "python_calamine", "excel"), ("a.sav", "pyreadstat", "spss")],
)
def test_table_file_reports_extra_of_missing_library(tmp_path, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / name).touch()
    with pytest.raises(RuntimeError, match=rf"lite-ext\[{extra}\]"):
        TableFile(tmp_path / name, [])


@pytest.mark.parametrize("members", [["a.csv", "b.csv"], ["a.xlsx"]])
def test_table_file_requires_one_text_file_in_zip(tmp_path, members):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for member in members:
            archive.writestr(member, "t,y\n0,1\n")
    with pytest.raises(ValueError, match=f"must contain one CSV.*'{members[-1]}'"):
        TableFile(tmp_path / "data.zip", [])


def test_table_file_reads_hive_partitions_as_columns(tmp_path):
    TABLE.to_parquet(tmp_path / "parts", partition_cols=["t", "city"], index=False)
    actual = read_fit_arguments(tmp_path / "parts")["table"].sort_values("id")
    assert actual.t.tolist() == TABLE.t.tolist()
    assert actual.city.tolist() == TABLE.city.tolist()


def test_table_file_rejects_inconsistent_directory(tmp_path):
    write_parquet_directory(TABLE, tmp_path / "parts")
    TABLE.drop(columns="age").to_parquet(tmp_path / "parts/other.parquet")
    with pytest.raises(ValueError, match=r"only one of .*other\.parquet and .* has 'age'"):
        TableFile(tmp_path / "parts", [])
    (tmp_path / "parts/more.csv").touch()
    with pytest.raises(ValueError, match=r"only Parquet files, but contains 'more\.csv'"):
        TableFile(tmp_path / "parts", [])
    (tmp_path / "parts/_delta_log").mkdir()
    with pytest.raises(ValueError, match="is a Delta Lake table"):
        TableFile(tmp_path / "parts", [])


@pytest.fixture
def write_workbook(tmp_path):
    def write_sheets(merged=(), **sheets):
        book = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            sheet.sheet_state = "hidden" if name == "hidden" else "visible"
            for row in rows:
                sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return write_sheets


def test_table_file_handles_titles_merged_cells_and_hidden_sheets(write_workbook):
    header, rows = ["Shop", "x", "t", "y"], [["a", 1.234, 0, "5"], [], [None, "#N/A", 1, 6]]
    path = write_workbook(
        ["B1:E1", "B4:B6"],
        notes=[["y", "Spend in euros"]],
        hidden=[header, *rows],
        data=[[None, *row] for row in [["Spring trial"], [], header, *rows]],
    )
    table = read_fit_arguments(path, decimal=",")["table"].fillna({"x": -1})
    assert table.to_dict("list") == {"Shop": ["a", "a"], "x": [1.234, -1], "t": [0, 1], "y": [5, 6]}


def test_table_file_requires_sheet_when_several_match(write_workbook):
    path = write_workbook(spring=[["x", "y"], [1, 2]], autumn=[["x", "y"], [3, 4]])
    with pytest.raises(ValueError, match=r"several sheets: 'spring', 'autumn'.*--sheet"):
        TableFile(path, ["x"])
    assert TableFile(path, ["x"], FileFormat(sheet="autumn")).read({"x": None}).x.tolist() == [3]
    with pytest.raises(ValueError, match=r"no sheet 'fall'; it has .*'autumn'"):
        TableFile(path, ["x"], FileFormat(sheet="fall"))


def test_table_file_rejects_excel_error_cell(write_workbook):
    with pytest.raises(ValueError, match="row 3: column 'x' has '#DIV/0!'"):
        TableFile(write_workbook(data=[["x"], [1], [2], ["#DIV/0!"]]), ["x"]).read({"x": None})


@pytest.fixture(params=["dta", "sav"])
def write_labelled(request, tmp_path):
    def write_columns(labels, **columns):
        table = pd.DataFrame({"x": [1, 2, 3, 1], "t": [0, 1, 0, 1], "y": [0, 1, 1, 0]} | columns)
        path = tmp_path / f"data.{request.param}"
        WRITERS[path.name](table, path, variable_value_labels=labels)
        return path

    return write_columns


def test_value_labels_become_categories_ordered_by_code(write_labelled):
    path = write_labelled(
        {"x": {1: "low", 2: "middle", 3: "high", 9: "unused"}}, x=[3, 1, np.nan, 2]
    )
    x = read_fit_arguments(path)["table"].x
    assert x.cat.ordered
    assert x.cat.categories.tolist() == ["low", "middle", "high"]
    assert x.cat.codes.tolist() == [2, 0, -1, 1]


def test_duplicate_or_absent_value_labels_stay_distinct(write_labelled):
    path = write_labelled({"x": {1: "other", 2: "other"}})
    assert read_fit_arguments(path)["table"].x.tolist() == [
        "other (1)",
        "other (2)",
        "3",
        "other (1)",
    ]


def test_partly_labelled_column_stays_numeric(write_labelled):
    with pytest.warns(UserWarning, match="'x' is read as numbers.*99 = 'refused'"):
        table = read_fit_arguments(write_labelled({"x": {99: "refused"}}, x=[30, 41, 99, 52]))[
            "table"
        ]
    assert table.x.tolist() == [30, 41, 99, 52]


@pytest.mark.parametrize(
    ("requested", "control"), [(None, "usual care"), ("1", "drug"), ("drug", "drug")]
)
def test_request_reads_labelled_treatment_and_outcome(write_labelled, requested, control):
    path = write_labelled({"t": {0: "usual care", 1: "drug"}, "y": {0: "alive", 1: "dead"}})
    arguments = read_fit_arguments(path, control=requested)
    assert arguments["control"] == control
    assert arguments["table"].t.tolist() == ["usual care", "drug"] * 2
    assert arguments["table"].y.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(("yes", "no"), [("Yes", "No"), ("Y", "N")])
def test_one_based_codes_imply_no_control_and_yes_maps_to_one(write_labelled, yes, no):
    labels = {"t": {1: "drug", 2: "placebo"}, "y": {1: yes, 2: no}}
    path = write_labelled(labels, t=[1, 2, 1, 2], y=[1, 2, 2, 1])
    arguments = read_fit_arguments(path)
    assert arguments["control"] is None
    assert arguments["table"].y.tolist() == [1, 0, 0, 1]
    with pytest.warns(UserWarning, match=f"1 = '{yes}'"):  # as for a model fitted on the codes
        assert TableFile(path, []).read({"y": "number"}).y.tolist() == [1, 2, 2, 1]


def test_table_file_removes_temporary_copy_of_zip(tmp_path, monkeypatch):
    write_zip(TABLE, tmp_path / "data.zip")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    file = TableFile(tmp_path / "data.zip", [])
    assert len(list(scratch.iterdir())) == 1
    del file
    assert not list(scratch.iterdir())


def test_alphabetical_codes_imply_no_control(tmp_path):
    TABLE[["age", "y"]].assign(t=pd.Categorical(["Mens E-Mail", "No E-Mail"] * 30)).to_stata(
        tmp_path / "data.dta"
    )
    assert read_fit_arguments(tmp_path / "data.dta")["control"] is None
