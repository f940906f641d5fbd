import io
import json
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from ldai import DataError, LDMessage, batch
from ldai.batch import Columns, DataFile, Row, as_rows
from ldai.checks import Equals
from tests.support.helpers import run_python

COLUMNS = {
    "id": ["a", "b"],
    "user_input": ["Größe?", "Two\nlines"],
    "response": ['["x"]', "007"],
    "reference": ["e", None],
    "retrieved_contexts": [["it's", "d2"], []],
    "label": [True, None],
}
ROWS = [
    Row("Größe?", '["x"]', "a", "e", 1, ("it's", "d2")),
    Row("Two\nlines", "007", "b"),
]


def build_workbook(merge=None, **sheets):
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            if merge:
                sheet.merge_range(merge, "")
            for number, row in enumerate(rows):
                sheet.write_row(number, 1, row)
    return content.getvalue()


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS).convert_dtypes(),
        pd.DataFrame(COLUMNS).set_index("id"),
        pd.DataFrame(COLUMNS).convert_dtypes().to_dict("records"),
        pd.read_parquet(io.BytesIO(pd.DataFrame(COLUMNS).to_parquet())),
        pl.DataFrame(COLUMNS),
        pl.LazyFrame(COLUMNS),
    ],
    ids=range(7),
)
def test_frames_give_the_same_rows(frame):
    assert as_rows(frame) == ROWS
    assert as_rows(ROWS) == ROWS


@pytest.mark.parametrize("name", ["d.csv", "d.xlsx", "d.parquet", "d.json", "d.csv.gz"])
def test_files_written_by_pandas_are_read(tmp_path, name):
    frame = pd.DataFrame(COLUMNS, index=[5, 9])
    getattr(frame, f"to_{name.split('.')[1].replace('xlsx', 'excel')}")(tmp_path / name)
    assert list(DataFile(tmp_path / name, Columns(label="label"))) == ROWS


@pytest.mark.parametrize("missing", [pd.NA, pd.NaT, np.nan, np.float32("nan"), None], ids=repr)
def test_missing_values_become_none(missing):
    row = {"input": "q", "output": "a", "id": missing, "expected": missing, "label": missing}
    assert as_rows([{**row, "x": missing, "n": np.int64(3)}]) == [
        Row("q", "a", variables={"x": None, "n": 3})
    ]
    with pytest.raises(DataError, match="row 1: its 'output' is empty"):
        as_rows([{**row, "output": missing}])


def test_run_accepts_a_frame():
    frame = pd.DataFrame({"input": ["1+1", "2+2"], "output": [2, 5], "expected": [2, 4]})
    assert [record.score for record in batch.run(frame, [Equals()])] == [1, 0]


def test_integer_column_with_missing_value_stays_integer():
    frame = pd.DataFrame({"input": "q", "output": [2.0, 2.5], "expected": [2, None]})
    assert as_rows(frame) == [Row("q", "2.0", expected="2"), Row("q", "2.5")]


def test_as_rows_accepts_the_argument_types_of_evaluate():
    reply = {"role": "assistant", "content": "a"}
    response = {"object": "chat.completion", "choices": [{"message": reply}]}
    arguments = {"input": [LDMessage("user", "q")], "documents": "d", "variables": {"tone": "dry"}}
    row = Row("user: q", "a", documents=("d",), variables={"tone": "dry"})
    for output in (reply, response, LDMessage("assistant", "a")):
        assert as_rows([{**arguments, "output": output}, Row(output=output, **arguments)]) == [
            row,
            row,
        ]


@pytest.mark.parametrize(
    "answer", [{"choices": ["a"], "usage": "rare"}, {"name": "Ada", "role": "cook"}, [1, "a"]]
)
def test_structured_answer_stays_json(answer):
    [row] = as_rows([{"input": "q", "output": answer}])
    assert json.loads(row.output) == answer


def test_as_rows_imports_no_optional_package():
    code = (
        "import sys; from ldai.batch import as_rows\n"
        "as_rows([{'input': 'q', 'output': 'a'}])\n"
        "assert not {'pandas', 'polars', 'pyarrow', 'python_calamine'} & set(sys.modules)"
    )
    run_python("-c", code)


def test_workbook_cells_are_read_as_displayed(read):
    rows = [["March"], [], ["ID", "Input", "Output", "Day"], [7, "q", 0.1 + 0.2, date(2026, 3, 1)]]
    content = build_workbook("C4:C5", Notes=[["Read me"]], Replies=[*rows, [8, None, True]])
    assert read(content, "misnamed.csv") == [
        Row("q", "0.3", "7", variables={"Day": "2026-03-01"}),
        Row("q", "TRUE", "8", variables={"Day": ""}),
    ]


def test_error_cell_is_a_missing_value_and_not_an_empty_response(open_data):
    content = io.BytesIO()
    with xlsxwriter.Workbook(content) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([["input", "output", "ok"], ["q", "a"], ["r"]]):
            sheet.write_row(number, 0, row)
        for cell in ("C2", "B3"):
            sheet.write_formula(cell, "=NA()", value="#N/A")
    with pytest.raises(DataError, match="row 3: its 'output' is empty"):
        open_data(content.getvalue(), "d.xlsx")
    rows = open_data(content.getvalue(), "d.xlsx", skip_empty=True)
    assert list(rows) == [Row("q", "a", variables={"ok": None})]


def test_workbook_with_two_sheets_requires_sheet_option(open_data):
    content = build_workbook(
        Old=[["input", "output"], ["q", "a"]], New=[["input", "output"], ["q", "b"]]
    )
    with pytest.raises(DataError, match=r"\['Old', 'New'\]; name one with --sheet"):
        open_data(content, "d.xlsx")
    with pytest.raises(DataError, match="no sheet 'Newer'"):
        open_data(content, "d.xlsx", sheet="Newer")
    with pytest.raises(DataError, match="not a workbook"):
        open_data("input,output\nq,a\n", sheet="New")
    assert list(open_data(content, "d.xlsx", sheet="new")) == [Row("q", "b")]


@pytest.mark.parametrize("name", ["d.xlsx", "d.parquet"])
def test_corrupt_or_oversized_file_is_rejected(read, monkeypatch, name):
    content = {
        "d.xlsx": build_workbook(Replies=[["input", "output"], ["q", "x" * 30_000]]),
        "d.parquet": pd.DataFrame({"input": ["q"], "output": ["x" * 30_000]}).to_parquet(),
    }[name]
    with pytest.raises(DataError, match="cannot be read as"):
        read(content[:-200], name)
    monkeypatch.setattr("ldai.batch._data.records.MAX_UNCOMPRESSED_BYTES", 20_000)
    with pytest.raises(DataError, match="decompresses to more than 20,000 bytes"):
        read(content, name)


def test_frame_index_omits_skipped_rows():
    frame = pd.DataFrame({"input": "q", "output": ["a", None, "c"]}, index=[5, 7, 9])
    assert list(as_rows(as_rows(frame, skip_empty=True)).frame_index) == [5, 9]
