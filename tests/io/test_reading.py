import gzip
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lite_ext.data.columns import as_numbers
from lite_ext.io import reading
from lite_ext.io.reading import FileFormat, TableFile

TEXT = """\
id,income,city,joined,member
007,1234.5,Zürich,2024-01-31,true
008,-0.25,"Paris, TX",2024-02-01,false
009,,NA,,true
"""
KINDS = dict.fromkeys(["id", "income", "city", "joined", "member"])


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, kinds=KINDS, name="data.csv", compact=(), **options):
        path = tmp_path / name
        if isinstance(content, pd.DataFrame):
            content.to_parquet(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        file = TableFile(path, kinds, FileFormat(**options), skip_blank_rows=True)
        return file.read(kinds, compact)

    return write_and_read


@pytest.fixture
def read_column(read):
    def parse_column(cells, delimiter=";", kind=None, **options):
        lines = [f'"{cell}"{delimiter}1' for cell in ["x", *cells]]
        return read("\n".join(lines), {"x": kind}, **options).x.tolist()

    return parse_column


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 256)


def test_read_infers_column_kinds(read):
    table = read(TEXT)
    assert table.id.tolist() == ["007", "008", "009"]
    assert np.array_equal(table.income, [1234.5, -0.25, np.nan], equal_nan=True)
    assert table.city.tolist() == ["Zürich", "Paris, TX", "NA"]
    assert table.joined.tolist() == [pd.Timestamp("2024-01-31"), pd.Timestamp("2024-02-01"), pd.NaT]
    assert table.member.dtype == bool


def replace_delimiter(delimiter):
    return TEXT.replace(",", delimiter).replace(f"{delimiter} TX", ", TX")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", "\r\n", 2).rstrip(),
        replace_delimiter("\t"),
        replace_delimiter("|"),
        replace_delimiter(" "),
        replace_delimiter("   ")
        .replace("009   ", "009 NA")
        .replace("NA      ", "NA NA ")
        .replace("\n", " \n "),
        replace_delimiter(";").replace(".", ","),
        "sep=;\n" + replace_delimiter(";"),
        "Customers,,,,\n\n# exported 2024-09-14\n" + TEXT,
        TEXT.replace("\n008", "\n\n   \n008") + ",,,,\n,,,,\n",
        TEXT.replace("\n", ",\n"),
        TEXT.replace("income,city", " INCOME ,City"),
        TEXT.replace("009,,NA,", "009,NA,NA,n/a").replace("true", "TRUE"),
        TEXT.replace("2024-01-31", "31/01/2024").replace("2024-02-01", "01/02/2024"),
        TEXT.replace("2024-01-31", "1/31/2024").replace("2024-02-01", "2/1/2024"),
        TEXT.replace("2024-01-31", "31 Jan 2024").replace("2024-02-01", "1 Feb 2024"),
        TEXT.replace("2024-01-31", "2024-01-31T01:00:00+01:00"),
    ],
)
def test_read_handles_csv_dialects(read, text):
    pd.testing.assert_frame_equal(read(text), read(TEXT))


def test_read_handles_compression_encodings_and_parquet(read):
    expected = read(TEXT)
    for table in [
        read(gzip.compress(TEXT.encode()), name="data.csv.gz"),
        read(gzip.compress(TEXT.encode()), name="DATA.CSV.GZ"),
        read(TEXT, name="data [1] *.CSV"),
        read(TEXT.encode("cp1252"), encoding="cp1252"),
        read(TEXT.encode("utf-16"), encoding="utf-16"),
        read(expected, name="data.parquet"),
        read(expected.astype({"id": str, "city": str}), name="data.parquet"),
    ]:
        pd.testing.assert_frame_equal(table, expected)


def test_read_converts_parquet_types(read):
    table = pd.DataFrame({"price": [Decimal("1.50")], "zip": ["10001"], "store": [3]})
    actual = read(table, {"price": None, "zip": None, "store": "category"}, "data.parquet")
    assert actual.dtypes.astype(str).tolist() == ["float64", "category", "category"]
    assert actual.iloc[0].tolist() == [1.5, "10001", 3]


@pytest.mark.parametrize(
    ("cells", "delimiter", "values"),
    [
        (["1,234.5", "$12", "(3.5)", "4-", "\u22122"], ",", [1234.5, 12, -3.5, -4, -2]),
        (["1,234", "12"], ",", [1234, 12]),
        (["12,5", "1,234"], ",", [12.5, 1.234]),
        (["1.234,5", "1\xa0234,5", "1.234", "3 €"], ";", [1234.5, 1234.5, 1234, 3]),
        (["0.125", "1.234"], ";", [0.125, 1.234]),
        (["12.5%", " 1E3 "], "\t", [0.125, 1000]),
        (["0", "1", "2", "3+"], ",", ["0", "1", "2", "3+"]),
        (["2019", "2020", "before"], ",", ["2019", "2020", "before"]),
        (["yes", "no"], ",", ["yes", "no"]),
    ],
)
def test_read_parses_number_formats(read_column, cells, delimiter, values):
    assert read_column(cells, delimiter) == values


def test_read_keeps_requested_kind(read_column):
    assert read_column(["Yes", "no", "007"], kind="number") == [1, 0, 7]
    assert read_column(["1", "2"], kind="category") == ["1", "2"]


def test_read_rejects_ambiguous_notation_without_option(read_column):
    with pytest.raises(ValueError, match=r"'1\.234' may have.*--decimal"):
        read_column(["1.234", "12"])
    assert read_column(["1.234", "12"], decimal=",") == [1234, 12]
    with pytest.raises(ValueError, match=r"'01/02/2024'.*--date-format '%d/%m/%Y' or '%m/%d/%Y'"):
        read_column(["01/02/2024"])
    assert read_column(["01/02/24"], date_format="%d/%m/%y") == [pd.Timestamp("2024-02-01")]


@pytest.mark.parametrize("invalid", ["#DIV/0!", "about 3", "1,5"])
def test_read_reports_invalid_cell_in_numeric_column(read_column, small_blocks, invalid):
    cells = [f"{i}.5" for i in range(200)]
    for row in (25, 150):
        with pytest.raises(ValueError, match=f"data row {row + 1}: column 'x' has '{invalid}'"):
            read_column([*cells[:row], invalid, *cells[row:]], ",")


def test_read_infers_kind_after_leading_blanks(read_column, small_blocks):
    assert read_column([""] * 300 + ["12,5"])[-1] == 12.5
    assert read_column([""] * 300 + ["Oslo"])[-1] == "Oslo"


@given(st.lists(st.floats(allow_nan=False), min_size=1), st.sampled_from(".,"))
def test_read_round_trips_floats_exactly(read_column, values, mark):
    assert read_column([repr(x).replace(".", mark) for x in values], decimal=mark) == values


def test_read_downcasts_large_table_only_where_precise(read, small_blocks, monkeypatch):
    monkeypatch.setattr(reading, "_MAX_FLOAT64_CELLS", 100)
    steps = np.arange(200)
    table = pd.DataFrame({"x": steps / 3, "stamp": 1.7e9 + steps, "y": steps / 3})
    actual = read(table.to_csv(index=False), dict.fromkeys(table), compact=["x", "stamp"])
    pd.testing.assert_frame_equal(actual, table.astype({"x": np.float32}), check_exact=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (TEXT.splitlines()[0], "no rows"),
        (TEXT.splitlines()[0] + "\n", "no rows"),
        (TEXT + "1,2\n", "row 5: the header has 5 fields, but this row has 2"),
        (TEXT.replace("income", "incomes"), "no column 'income'; did you mean 'incomes'"),
        (TEXT.replace("member", "city"), "2 columns named 'city'"),
        (TEXT.replace(",true", ',"true', 1).replace('"Paris, TX"', "Paris"), "never closed"),
        (TEXT.encode("cp1252"), "not utf-8 text.*--encoding"),
        (TEXT.encode() + TEXT.split("\n", 1)[1].encode() * 999 + b"1,1,\xfc,,\n", "not utf-8"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_read_reports_cause_of_malformed_file(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_table_file_rejects_corrupt_or_missing_file(read, tmp_path):
    with pytest.raises(ValueError, match=r"data\.parquet can't be read"):
        read(TEXT, name="data.parquet")
    with pytest.raises(OSError, match="does not exist"):
        TableFile(tmp_path / "absent.csv", [])


def test_read_keeps_integers_numeric_despite_one_irregular_cell(read, read_column):
    numbers = list(map(str, range(1000, 1050)))
    assert read_column([*numbers, "00"]) == [*range(1000, 1050), 0]
    with pytest.raises(ValueError, match=r"row 51.*'no'"):
        read_column([*numbers, "no"])
    assert read(pd.DataFrame({"x": numbers}), {"x": None}, "a.parquet").x.dtype == float


def test_read_rejects_rows_merged_by_two_unclosed_quotes(read):
    rows = [f"{i},ok,1" for i in range(20)]
    rows[3], rows[12] = '3,"big,1', '12,"small,1'
    with pytest.raises(ValueError, match=r"column 'size'.* joins 10 rows"):
        read("\n".join(["x,size,y", *rows]), {"x": None})
    assert len(read('x,note,y\n1,"a, b\nc, d, e\nf, g",1\n2,h,1', {"x": None})) == 2


def test_read_rejects_unclosed_quote_near_end_of_file(read):
    with pytest.raises(ValueError, match="joins 2 rows"):
        read('x,note\n1,ok\n2,"big\n3,ok', {"x": None})


@pytest.mark.parametrize("name", ["data.csv", "data.parquet"])
@pytest.mark.parametrize("kind", [None, "date"])
@pytest.mark.parametrize("date_format", ["%Y%m%d", "%d%m%Y", "%y%m%d", "%Y%m", "%Y%m%d%H%M%S"])
def test_read_parses_digits_only_dates(read, date_format, kind, name):
    days = pd.Series(pd.to_datetime(["2023-01-01", "2009-11-01", None]))
    table = pd.DataFrame({"day": days.dt.strftime(date_format).astype(float), "pay": 20231301})
    content = table.to_csv(index=False) if name.endswith("csv") else table
    actual = read(content, {"day": kind, "pay": None}, name, date_format=date_format)
    assert actual.day.tolist() == days.tolist()
    assert actual.pay.tolist() == [20231301] * 3


def test_read_parses_digits_as_dates_only_if_requested_and_complete(read_column):
    assert read_column(["20230126"]) == [20230126]
    assert read_column(["20230126"], kind="date") == [pd.Timestamp("2023-01-26")]
    assert read_column(["01022023"], date_format="%d%m%Y") == [pd.Timestamp("2023-02-01")]
    assert read_column(["202311"], date_format="%Y%m%d") == [202311]
    with pytest.raises(ValueError, match=r"row 3.*'20231301', which can't be read as a date"):
        read_column(["20230126", "20230127", "20231301"], date_format="%Y%m%d")


@pytest.mark.parametrize(
    ("word", "rows"), [("unknown", 1), ("Unknown", 20), ("#DIV/0!", 20), ("two", 1), ("no", 2)]
)
def test_read_rejects_invalid_word_among_few_numbers(read_column, word, rows):
    with pytest.raises(ValueError, match=f"row 61: column 'x' has '{word}'.*--categorical"):
        read_column(["0", "1", "2"] * 20 + [word] * rows)


@pytest.mark.parametrize(("word", "rows"), [("3+", 1), ("3 or more", 1), ("<0", 1), ("K", 20)])
def test_read_treats_range_or_frequent_word_as_level(read_column, word, rows):
    cells = ["0", "1", "2"] * 20 + [word] * rows
    assert read_column(cells) == cells


@pytest.mark.parametrize("ending", ["\r\n", "\n", "\r"])
def test_read_keeps_quoted_line_breaks_at_every_block_offset(read, monkeypatch, ending):
    cells = ['é\r\n\r\n"b"', "c\r", "\n,"] * 4
    rows = ['"{0}",5" disk,"{0}"'.format(cell.replace('"', '""')) for cell in cells]
    kinds = dict.fromkeys("xyz", "category")
    for block_bytes in range(40, 70):
        monkeypatch.setattr(reading, "_BLOCK_BYTES", block_bytes)
        table = read(ending.join(["x,y,z", *rows]), kinds)
        assert table.to_numpy().tolist() == [[cell, '5" disk', cell] for cell in cells]


def test_read_reports_malformed_row_in_later_block(read, small_blocks):
    with pytest.raises(ValueError, match="row 202: the header has 2 fields"):
        read("x,y\n" + "1,2\n" * 200 + "3\n" + "1,2\n" * 200, {"x": None})
    with pytest.raises(ValueError, match="or a quote that is never closed"):
        read('x,y\n1,"2\n' + "1,2\n" * 200, {"x": None})


def test_read_keeps_spaces_in_only_column(read):
    assert read("Sales by x\nx\nNew York\n", {"x": None}).x.tolist() == ["New York"]


@pytest.mark.parametrize("word", ["today", "now"])
def test_read_treats_relative_date_as_text(read_column, word):
    assert read_column([word, word]) == [word, word]
    assert read_column([word, "2024-01-31"]) == [word, "2024-01-31"]
    with pytest.raises(ValueError, match=f"'{word}', which can't be read as a date"):
        read_column(["2024-01-30", "2024-01-31", word])


def test_read_parses_durations_only_where_unambiguous(read, read_column):
    cells, day = ["1 days", "1 day, 0:00:00", "PT24H"], pd.Timedelta(days=1)
    assert read_column(cells) == [day] * 3
    assert read_column(["24:00:00"], kind="number") == [day]
    assert read_column(cells, kind="arms") == cells
    assert read_column([*cells, "never"]) == [*cells, "never"]
    assert read(pd.DataFrame({"x": ["1 days"]}), {"x": None}, "a.parquet").x[0] == "1 days"
    with pytest.raises(ValueError, match="'5', which can't be read as a duration"):
        read_column([*cells * 9, "5"])


@pytest.mark.parametrize("cells", [["Y", "N"], ["yes", "n"], ["TRUE", "0.0"]])
def test_binary_outcome_is_accepted_in_file_and_frame(read_column, cells):
    assert read_column(cells, kind="outcome") == as_numbers(cells, "outcome").tolist() == [1, 0]


@pytest.mark.parametrize("cells", [["1_yes", "0_no"], ["2", "no"], ["Y", "maybe"]])
def test_text_outcome_is_rejected_with_hint_in_file_and_frame(read_column, cells):
    with pytest.raises(ValueError, match="recode it as numbers"):
        read_column(cells, kind="outcome")
    with pytest.raises(ValueError, match="recode it as numbers"):
        as_numbers(cells, "outcome")
