"""A typed table gives the same covariates, effects and output cells from any writer's file."""

from datetime import date, datetime
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from lite_ext import LITE
from lite_ext.analysis.output import write_frame
from lite_ext.cli import main
from lite_ext.data.encoding import Encoding
from lite_ext.io.reading import TableFile
from lite_ext.io.writing import write_table

ZIPS = ["02134", "00501", "10001"]
CITIES = ["Zürich", "Paris, TX", "-18 years", "NA", 'a "b"']
STORES = [7, 2**53 + 1, 2**53 + 2]
# Column name -> (strategy of its values, dtype). Excel has no dates before March 1900.
COLUMNS = {
    "id": (st.integers(-(2**63) + 1, 2**63 - 1), "Int64"),
    "income": (st.integers(-(10**8), 10**8).map(lambda cents: cents / 100), float),
    "zip": (st.sampled_from(ZIPS), "str"),
    "city": (st.sampled_from(CITIES), pd.CategoricalDtype(CITIES)),
    "store": (st.sampled_from(STORES), pd.CategoricalDtype(STORES)),
    "member": (st.booleans(), "boolean"),
    "joined": (st.just(date.max) | st.dates(date(1900, 3, 1)), object),
    "seen": (
        st.datetimes(datetime(1900, 3, 1)).map(lambda x: x.replace(microsecond=0)),
        "datetime64[us]",
    ),
    "wait": (st.integers(-(10**7), 10**7).map(partial(pd.Timedelta, unit="s")), "timedelta64[us]"),
    "month": (st.integers(-600, 1200).map(lambda x: pd.Period(ordinal=x, freq="M")), "period[M]"),
}
COVARIATES = [name for name in COLUMNS if name != "id"]


@st.composite
def draw_table(draw):
    """Rows are sampled from a few drawn values per column. The first row has no null."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    row_count = draw(st.sampled_from([40, 3]))  # the encoder has a fast path for few rows
    table = pd.DataFrame({"row": range(row_count)})
    for name, (strategy, dtype) in COLUMNS.items():
        values = [*draw(st.lists(strategy, min_size=2, max_size=3, unique=True)), None]
        indices = [0, *rng.integers(len(values), size=row_count - 1)]
        table[name] = pd.Series([values[index] for index in indices], dtype=object).astype(dtype)
    return table


def convert_to_text(table, *names):
    """Store columns as text, for a writer or format that can't represent their type."""
    texts = {name: table[name].astype(object).map(str, na_action="ignore") for name in names}
    return table.assign(**texts)


def convert_to_polars(table, *text_names):
    table = convert_to_text(table, "store", "month", *text_names)
    return pl.from_pandas(table).with_columns(pl.col("store").cast(pl.Categorical))


def write_json_lines(table, path):
    table = convert_to_text(table, "month").astype({"store": object})
    table.to_json(path, orient="records", lines=True, date_format="iso")


def write_arrow_parts(table, path):
    path.mkdir()
    for start in range(0, len(table), 2):
        part = table[start : start + 2]
        part = part.assign(city=part.city.cat.remove_unused_categories())
        pq.write_table(pa.table(part).replace_schema_metadata(), path / f"{start}.parquet")


def write_with_openpyxl(table, path):
    table = convert_to_text(table, "id", "store", "month").astype(object)
    book = openpyxl.Workbook()
    for row in [table.columns, *table.where(table.notna(), None).to_numpy()]:
        book.active.append(list(row))
    book.save(path)


def write_with_pyreadstat(table, path):
    table = convert_to_text(table, "id", "store").assign(
        city=table.city.cat.codes.replace(-1, np.nan), member=table.member.astype(float)
    )
    labels = {"city": dict(enumerate(CITIES))}
    months = (table.month.dt.year - 1960) * 12 + table.month.dt.month - 1
    if path.suffix == ".dta":
        formats = {"joined": "%tdDD/NN/CCYY", "wait": "%tcHH:MM:SS", "month": "%tm"}
        table = table.assign(
            wait=table.wait.dt.total_seconds() * 1000, month=months.where(table.month.notna())
        )
        pyreadstat.write_dta(table, path, variable_value_labels=labels, variable_format=formats)
    else:
        formats = {"joined": "ADATE10", "wait": "DTIME14", "month": "MOYR8"}
        table = table.assign(wait=table.wait.dt.total_seconds(), month=table.month.dt.start_time)
        pyreadstat.write_sav(table, path, variable_value_labels=labels, variable_format=formats)


WRITERS = {
    "analysis.csv": lambda x, path: write_frame(x, path, lambda *_: {}),
    "pandas.CSV.GZ": lambda x, path: x.to_csv(path, index=False, compression="gzip"),
    "pandas.dat": lambda x, path: x.to_csv(path, index=False, sep=" "),
    "pandas.parquet": pd.DataFrame.to_parquet,
    "pandas-parts": partial(pd.DataFrame.to_parquet, partition_cols=["zip", "store"]),
    "pandas.feather": partial(pd.DataFrame.to_feather, chunksize=7),
    "pandas.jsonl": write_json_lines,
    "pandas.xlsx": lambda x, path: convert_to_text(x, "id", "store", "month", "wait").to_excel(
        path, index=False
    ),
    "polars.csv": lambda x, path: convert_to_polars(x, "wait").write_csv(path),
    "polars.parquet": lambda x, path: convert_to_polars(x).write_parquet(path),
    "polars-parts": lambda x, path: convert_to_polars(x).write_parquet(
        path, partition_by=["zip", "city"]
    ),
    "polars.feather": lambda x, path: convert_to_polars(x).write_ipc(path),
    "polars.ndjson": lambda x, path: convert_to_polars(x).write_ndjson(path),
    "arrow-int96.parquet": lambda x, path: pq.write_table(
        pa.table(x), path, use_deprecated_int96_timestamps=True
    ),
    "arrow-parts": write_arrow_parts,
    "openpyxl.xlsx": write_with_openpyxl,
    "pyreadstat.dta": write_with_pyreadstat,
    "pyreadstat.sav": write_with_pyreadstat,
}
CELL_PARSERS = {
    "id": int,
    "income": float,
    "zip": str,
    "city": lambda text: text.removeprefix("'"),
    "store": int,
    "member": lambda text: {"true": 1, "false": 0, "1": 1, "0": 0}[text.lower()],
    "joined": lambda text: pd.Timestamp(text).date(),
    "seen": pd.Timestamp,
    "wait": lambda text: pd.Timedelta(text.removeprefix("'")),
    "month": lambda text: pd.Period(text, "M"),
}


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    """A model fitted on a frame, and the path that it is saved at."""
    rng, row_count = np.random.default_rng(0), 300
    days = pd.to_datetime(rng.integers(10**6, size=row_count) * 86_400, unit="s")
    table = pd.DataFrame(
        {
            "income": rng.normal(0, 1e5, row_count),
            "zip": rng.choice(ZIPS, row_count),
            "city": rng.choice(CITIES, row_count),
            "store": pd.Categorical(rng.choice(STORES, row_count)),
            "member": rng.random(row_count) < 0.5,
            "joined": days,
            "seen": days[::-1],
            "wait": pd.to_timedelta(rng.integers(10**7, size=row_count), unit="s"),
            "month": pd.PeriodIndex.from_ordinals(rng.integers(999, size=row_count), freq="M"),
        }
    )
    treatment = np.arange(row_count) % 2
    effect = 3 * (table.zip == ZIPS[0]) + 3 * (table.store == STORES[1]) + table.wait.dt.days / 30
    outcome = treatment * effect + rng.normal(size=row_count)
    model = LITE(n_members=1, max_steps=20, random_state=0).fit(table, outcome, treatment)
    model.save(path := tmp_path_factory.mktemp("model") / "model.safetensors")
    return model, path


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=4, phases=[Phase.generate])
@given(table=draw_table(), suffix=st.sampled_from([".parquet", ".csv"]))
def test_file_gives_same_results_as_frame(saved_model, tmp_path_factory, name, table, suffix):
    model, model_path = saved_model
    path = tmp_path_factory.mktemp("table") / name
    WRITERS[name](table, path)

    # At fit. Text and spreadsheets have no category type, so there the categories are named.
    is_untyped = not any(x in name for x in ("parquet", "parts", "feather"))
    kinds = dict.fromkeys(["row", *COVARIATES])
    kinds |= dict.fromkeys(["zip", "city", "store"], "category") if is_untyped else {}
    actual = TableFile(path, kinds, skip_blank_rows=True).read(kinds).sort_values("row")
    encoding, expected_encoding = (Encoding.fit(x[COVARIATES]) for x in (actual, table))
    assert encoding.kinds == expected_encoding.kinds
    assert np.array_equal(
        encoding.transform(actual[COVARIATES]), expected_encoding.transform(table[COVARIATES])
    )

    output_path = path.with_name(f"scored{suffix}")
    assert main(["predict", str(model_path), str(path), f"--out={output_path}"]) == 0
    if suffix == ".parquet":
        batches = TableFile(output_path, []).iter_batches()
        write_table(output_path := path.with_name("scored.csv"), batches, overwrite=False)
    scored = pd.read_csv(output_path, dtype=str, keep_default_na=False)
    scored = scored.sort_values("row", key=pd.to_numeric)
    assert np.allclose(scored.effect.astype(float), model.predict(table), rtol=1e-5, atol=1e-5)
    for column, parse_cell in CELL_PARSERS.items():
        expected = [None if pd.isna(value) else value for value in table[column].astype(object)]
        assert [parse_cell(text) if text else None for text in scored[column]] == expected, column
