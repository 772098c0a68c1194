import io
import itertools
import tempfile
import zipfile
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle_tasks.data import columns
from treadle_tasks.errors import DataError
from treadle_tasks.params import Data
from treadle_tasks.readers import table

CLEAN = """\
sold on,district,area,price
2024-03-04,old town,1234.5,10.5
2024-03-25,hills,,20.25
2023-12-01,old town,-0.125,30
"""
SECONDS = [
    datetime(*day, tzinfo=UTC).timestamp() for day in ((2024, 3, 4), (2024, 3, 25), (2023, 12, 1))
]


@pytest.fixture
def read(tmp_path):
    numbers = itertools.count()

    def read(content, name="table.csv", **options):
        folder = tmp_path / str(next(numbers))
        files = content if isinstance(content, dict) else {name: content}
        for file, text in files.items():
            (folder / "in" / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / "in" / file).write_bytes(text if isinstance(text, bytes) else text.encode())
        source = folder / "in" if isinstance(content, dict) else folder / "in" / name
        return table.prepare(source, Data(**{"target": "price"} | options), folder / "out")

    return read


def cells(prepared, name):
    return prepared["inputs"][:, columns.positions(prepared, [name], "The test")[0]]


def assert_is_clean(prepared):
    codes = [columns.category_code(name) for name in ("old town", "hills", "old town")]
    assert len(prepared.manifest["columns"]) == 3
    np.testing.assert_array_equal(cells(prepared, "sold on"), SECONDS)
    np.testing.assert_array_equal(cells(prepared, "district"), codes)
    np.testing.assert_array_equal(cells(prepared, "area"), [1234.5, np.nan, -0.125])
    np.testing.assert_array_equal(prepared["targets"], [[10.5], [20.25], [30]])


def dated(*days):
    return (
        CLEAN.replace("2024-03-04", days[0])
        .replace("2024-03-25", days[1])
        .replace("2023-12-01", days[2])
    )


GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAME_TABLES = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "decimal commas": GERMAN,
    "grouped with dots": GERMAN.replace("1234", "1.234"),
    "grouped with spaces": GERMAN.replace("1234", "1\u00a0234"),
    "currency": CLEAN.replace("1234.5", '"$1,234.50"').replace("-0.125", "($0.125)"),
    "percent and minus": CLEAN.replace("-0.125", "−12.5%"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": f"Sales, by price\n\nExported 2024\n{CLEAN}",
    "padded title": f"sep=;\nprice;;;\n;;;\n{GERMAN}",
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "names": CLEAN.replace("sold on,district,area,price", "Sold_On, DISTRICT ,Area, Price "),
    "rows end in a separator": CLEAN.replace("\n", ",\n").replace("price,", "price"),
    "header ends in a separator": CLEAN.replace("price", "price,"),
    "row labels": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "missing marker": CLEAN.replace("hills,", "hills,N/A"),
    "category spelling": CLEAN.replace("old town", " Old  Town.", 1),
    "day first": dated("4/3/2024", "25/3/2024", "1/12/2023"),
    "month first": dated("03/04/24", "03/25/24", "12/01/23"),
    "dots": dated("04.03.2024", "25.03.2024 00:00", "01.12.2023"),
    "month names": dated("4 Mar 2024", '"March 25, 2024"', "01-Dec-23"),
    "time zones": dated("2024-03-04T01:00:00+01:00", "2024/03/25 12:00 AM", "2023-12-01T00:00Z"),
}


@pytest.mark.parametrize("text", SAME_TABLES.values(), ids=SAME_TABLES)
def test_a_file_as_people_save_it_gives_the_clean_result(read, text):
    assert_is_clean(read(text))


def test_parquet_and_excel_give_the_clean_result(read):
    frame = pd.read_csv(io.StringIO(CLEAN), parse_dates=["sold on"], dtype={"district": "category"})
    assert_is_clean(read(frame.set_axis([7, 3, 5]).to_parquet(), "TABLE.PARQUET"))
    book = io.BytesIO()
    with pd.ExcelWriter(book) as writer:
        pd.DataFrame({"About": ["Sales"]}).to_excel(writer, sheet_name="Notes")
        frame.to_excel(writer, sheet_name="Sales", startrow=2, startcol=1, index=False)
    prepared = read(book.getvalue(), "table.xlsx")
    assert_is_clean(prepared)
    assert prepared.origin(0) == "table.xlsx, row 4"


def test_daily_files_may_differ_in_layout(read):
    prepared = read(
        {
            "01.csv": "price,area,sold on,district\n10.5,1234.5,04/03/2024,old town\n",
            "02.csv": "Sold on;District;Area;Price\n25/03/2024;hills;;20,25\n",
            "03.csv": "sold on,district,area,price\n",
            "2024/04.tsv": "sold on\tdistrict\tarea\tprice\n01/12/2023\told town\t-0.125\t30",
            ".DS_Store": "",
            "README.md": "",
        }
    )
    assert_is_clean(prepared)
    assert prepared.origin(1) == "02.csv, row 2"


def test_another_encoding_is_a_setting(read):
    with pytest.raises(DataError, match=r"data\.encoding"):
        read(CLEAN.encode("utf-16"))
    assert_is_clean(read(CLEAN.encode("utf-16"), encoding="utf-16"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("price", "prices"), "no column 'price'. Did you mean 'prices'"),
        (GERMAN.replace("price", "prices"), "Did you mean 'prices'"),
        (f"Title\n\n{CLEAN}\n \n1,2\n", "table.csv, row 9: it has 2 cells, and the header has 4"),
        (CLEAN.replace("hills", "hills,north"), "row 3: it has 5 cells"),
        (
            CLEAN.replace("\n2023", "\n\n \n2023").replace("-0.125", "big"),
            "row 6: .* 'area' .*'big'",
        ),
        (CLEAN.replace("1234.5", "inf"), "row 2: .*infinite"),
        (CLEAN.replace("1234.5", '"1,5"'), "row [24]: .*decimal mark"),
        (CLEAN.replace("20.25", ""), "row 3: the column 'price' is empty"),
        (CLEAN.replace("2024-03-25", "2024-02-30"), "row 3: .*not a date"),
        (CLEAN.replace("2024-03-25", "2024-25-03"), "row 3: .*not a date"),
        (dated("4/3/2024", "5/3/2024", "1/12/2023"), "row 2: .*data.date_order"),
        (dated("25/3/2024", "3/25/2024", "26/3/2024"), "row 3: .*other way round"),
        ("a;price\n1.234;5\n2.500;6\n", "row 2: .*'1.234'.*data.decimal"),
        ('a,price\n"1,234",5\n7,6\n', "row 2: .*'1,234'.*data.decimal"),
        ('price,a,b\n1,2,"x\n3,4,y\n5,6,z\n', "row 2: .*Close its quote"),
        ("a,price\nx,1\ny,2\nTotal,3\n", "row 4: .*no sample"),
        (CLEAN.replace("district", "AREA"), "two columns named"),
        (CLEAN.replace("district", ""), "column 2 has values but no name"),
        ("a,price\n1,yes\n2,yes\n", "always 'yes'"),
        ("a,price\n" + "".join(f"{n},1\nunknown,2\nunknown,3\n" for n in range(20)), "row 3: "),
        ("a,price\n€6,1\n$5,2\n7 $,3\n", r"row 2: .*'€6', but other rows are in \$.*one currency"),
        ("a,price\n1,$5\n2,$6\n3,7%\n", r"row 4: .*'7%', but other rows are in \$.*one unit"),
        ({"1.csv": "a,price\n£1,1\n£2,2\n", "2.csv": "a,price\n3,1\n¥3,1"}, "2.csv, row 3: .* £"),
        ("a,price\n", "no rows"),
        ("\n", "is empty"),
        ({"1.csv": CLEAN, "2.csv": "price,area\n1,2\n"}, "2.csv has no column 'sold on'"),
        ({"1.parquet": "PAR1"}, "1.parquet cannot be read"),
        ({"1.xlsx": "PK"}, "1.xlsx cannot be read"),
        ({"photo.jpg": ""}, "no tables"),
    ],
)
def test_bad_data_is_reported_with_its_place(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text)


def test_new_rows_must_be_in_the_currency_that_was_learnt(read, tmp_path):
    learnt = read("a,price\n¥5,1.5\n￥6,2\n7,3\n").manifest

    def new(cell):
        (tmp_path / "new.csv").write_text(f"a\n{cell}\n", "utf-8")
        return table.prepare_inputs(tmp_path / "new.csv", Data(), learnt, tmp_path / "new")

    assert [cells(new(cell), "a").item() for cell in ("8", "9 ¥")] == [8, 9]
    with pytest.raises(DataError, match=r"row 2: .*'€8', but the model learnt it in ¥"):
        new("€8")
    mixed = read("a,price\n$5,1.5\n€6,2\n", columns={"a": "category"})
    assert set(mixed.manifest["columns"][0]["categories"]) == {"$5", "€6"}


def test_a_workbook_gives_the_cells_of_the_same_csv(read):
    frame = pd.DataFrame(
        {
            "id": [7, 123_456_789_012, 7],
            "sold": [True, False, True],
            "when": [datetime(2024, 3, 4), datetime(2024, 3, 4, 12, 30), None],
            "ratio": [1e-7, 1 / 8, None],
            "price": [1.5, 2, 3],
        }
    )
    book = io.BytesIO()
    frame.to_excel(book, index=False)
    expected = read(frame.to_csv(index=False), columns={"id": "category"})
    for name in ("table.xlsx", "misnamed.xls"):
        found = read(book.getvalue(), name, columns={"id": "category"})
        assert found.manifest == expected.manifest
        np.testing.assert_array_equal(found["inputs"], expected["inputs"])


def test_settings_settle_what_is_ambiguous(read):
    text = "a;day;price\n1.234;3/4/2024;5\n"
    assert cells(read(text, decimal=",", date_order="day_first"), "a") == [1234]
    prepared = read(text, decimal=".", date_order="month_first")
    assert (cells(prepared, "a"), cells(prepared, "day")) == ([1.234], SECONDS[:1])
    assert cells(read("a;b;price\n1.234;2,5;5\n"), "a") == [1234]


def test_kinds_can_be_forced_and_unlabelled_rows_left_out(read, capsys):
    text = "zip,id,price\n1011,a,1.5\nAB12,b,\n2022,c,2.5\n"
    prepared = read(text, columns={"ZIP": "category", "id": "ignore"}, drop_unlabelled=True)
    assert [(c["name"], c["kind"]) for c in prepared.manifest["columns"]] == [("zip", "category")]
    assert prepared["row"].tolist() == [2, 4]
    assert "Left out 1 rows" in capsys.readouterr().out


def test_one_stray_cell_in_a_long_column_is_found(read):
    rows = [f"{at}.5,2024-01-01,1.5" for at in range(30_000)]
    for at, row, message in ((29_000, "1.5,soon,1", "not a date"), (7, "x,2024-01-01,1", "'x'")):
        rows[at] = row
        with pytest.raises(DataError, match=f"row {at + 2}: .*{message}"):
            read("\n".join(["a,day,price", *rows]))


def test_the_task_follows_from_the_target(read):
    def classes(values, **options):
        rows = "".join(f"{at},{value}\n" for at, value in enumerate(values * 10))
        return read(f"a,price\n{rows}", **options).manifest["classes"]

    assert classes(["10", "2.0", "2"]) == ["2", "10"]
    assert classes(["10", "2"], task="regression") == classes(["1.5", "2"]) == []
    assert classes(["Yes", "yes ", "Yes", "None"]) == ["None", "Yes"]
    assert classes(["a", "A", "NA"], columns={"price": "category"}) == ["A", "NA", "a"]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    cents=st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=8),
    style=st.sampled_from([(",", "."), (".", ","), (" ", ","), ("'", "."), ("", ",")]),
    separator=st.sampled_from(",;\t"),
)
def test_numbers_read_back_in_any_style(cents, style, separator):
    marks = str.maketrans({",": style[0], ".": style[1]})
    texts = [f"{value / 100:,.2f}".translate(marks) for value in cents]
    rows = [f'"{text}"{separator}1' for text in texts]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.csv").write_text("\n".join([f"a{separator}price", *rows]))
        options = Data(target="price", task="regression")
        prepared = table.prepare(Path(folder, "in.csv"), options, Path(folder, "out"))
        assert cells(prepared, "a").tolist() == [value / 100 for value in cents]


@pytest.mark.parametrize(
    "names",
    [
        ("v2/test.csv", "v2/train.csv"),
        ("test_data/a.csv", "train_data/a.csv"),
        ("train_delays/test/a.csv", "train_delays/train/test_run.csv"),
    ],
)
def test_an_own_test_set_is_found_at_any_depth(read, names):
    assert read(dict.fromkeys(names, CLEAN))["role"].tolist() == [2, 2, 2, 0, 0, 0]


def test_a_workbook_number_among_text_is_never_read_as_thousands(read):
    def workbook(*areas):
        file = io.BytesIO()
        pd.DataFrame({"area": areas, "price": 0.5}).to_excel(file, index=False)
        return file.getvalue()

    with pytest.raises(DataError, match="Use one mark"):
        read(workbook(1.234, "1,5"), "table.xlsx")
    assert cells(read(workbook(1.234, "$5"), "table.xlsx"), "area").tolist() == [1.234, 5]


@pytest.mark.parametrize(("ending", "write"), [("xlsx", "to_excel"), ("parquet", "to_parquet")])
def test_beside_decimal_commas_only_text_can_have_dots_for_thousands(read, ending, write):
    stored = [Decimal("1.901")] if ending == "parquet" else [1.901]
    frame = pd.DataFrame({"area": ["83,5"], "built": ["1.901"], "ratio": stored, "price": [1.234]})
    file = io.BytesIO()
    getattr(frame, write)(file, index=False)
    prepared = read(file.getvalue(), f"table.{ending}")
    assert prepared["inputs"].tolist() == [[83.5, 1901, 1.901]]
    assert prepared["targets"].item() == 1.234


@pytest.mark.parametrize("odd", [pd.interval_range(0, 3), [b"\xff"] * 3, [[1]] * 3, [{"a": 1}] * 3])
def test_a_parquet_column_that_is_no_text_is_named_and_can_be_ignored(read, odd):
    content = pd.read_csv(io.StringIO(CLEAN)).assign(odd=odd).to_parquet()
    with pytest.raises(DataError, match="'odd' holds lists, records or bytes"):
        read(content, "table.parquet")
    assert_is_clean(read(content, "table.parquet", columns={"odd": "ignore"}))


def test_a_workbook_whose_sheet_breaks_off_is_named(read):
    whole = io.BytesIO()
    pd.read_csv(io.StringIO(CLEAN)).to_excel(whole, index=False)
    with zipfile.ZipFile(whole) as source:
        parts = {name: source.read(name) for name in source.namelist()}
    sheet = parts.pop("xl/worksheets/sheet1.xml")
    for end in (sheet.index(b'<row r="4"'), sheet.index(b"20.25") + 2, sheet.index(b"</sheetData")):
        broken = io.BytesIO()
        with zipfile.ZipFile(broken, "w") as target:
            for name, content in (*parts.items(), ("xl/worksheets/sheet1.xml", sheet[:end])):
                target.writestr(name, content)
        with pytest.raises(DataError, match=r"table\.xlsx cannot be read"):
            read(broken.getvalue(), "table.xlsx")
