import csv
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ldai import DataError, ToolCall
from ldai.batch import DataFile, Row, as_rows, write_rows
from tests.support.strategies import chunks

CHAT = [{"role": "user", "content": "Hi"}]
ROWS = as_rows(
    [
        {"id": "-1", "input": "=1+1", "output": "'tis", "expected": "[1]", "label": [1, None, 0]},
        {"input": CHAT, "output": "", "expected": ["a", "b"], "documents": ["d"], "n": -3},
        Row("q", "a\r\nb", tool_calls=(ToolCall("look", {"a": 1}, "1", "x"),), label=0.25),
        Row("q", "@a", variables={"=sum": " +1", "answer": "7", "label": "spam", "tags": "[1]"}),
    ]
)
STORED = Path(__file__).parents[2] / "stored"


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_export_round_trips_and_stored_versions_load(tmp_path, name):
    assert write_rows(tmp_path / name, iter(ROWS)) == 4
    for directory in (tmp_path, STORED / "export_v1"):
        rows = list(DataFile(directory / name))
        assert rows == ROWS
        assert (rows[0].labels, rows[1].messages) == ((1, None, 0), tuple(CHAT))


_TEXTS = chunks(*"'=+-@\t\r\n\0\",; [", "[]", "\ufeff", "\ud800", "\u2028")
_NAMES = _TEXTS | st.sampled_from(["input", "Answer", "contexts", "variables", "Unnamed: 0"])
_ROWS = st.builds(
    Row,
    input=_TEXTS.map("q".__add__),
    output=_TEXTS.filter(str.strip),
    expected=st.none() | _TEXTS.filter(bool) | st.tuples(_TEXTS.filter(str.strip)),
    documents=st.lists(_TEXTS.filter(str.strip), max_size=2).map(tuple),
    variables=st.dictionaries(
        _NAMES, _TEXTS | st.integers() | st.lists(_TEXTS, max_size=1), max_size=3
    ),
)


@settings(max_examples=50)
@given(st.lists(_ROWS, min_size=1, max_size=3), st.sampled_from(["d.csv", "d.jsonl"]))
def test_any_text_round_trips_without_formulas(tmp_path, rows, name):
    write_rows(tmp_path / name, rows)
    assert list(DataFile(tmp_path / name)) == rows
    if name == "d.csv":
        with (tmp_path / name).open(encoding="utf-8-sig", newline="") as file:
            cells = [cell for row in csv.reader(file) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]


def test_leading_apostrophe_is_literal_outside_exports(read):
    assert read("input,output\n'=1,'tis\n") == [Row("'=1", "'tis")]


def test_label_edited_in_a_spreadsheet_is_read(read):
    content = 'input,output,label,ldai_format\nq,\'=a,good,"v1 [""label""]"\nr,b,bad,\n'
    assert read(content) == [Row("q", "=a", label=1), Row("r", "b", label=0)]
    with pytest.raises(DataError, match="upgrade ldai"):
        read(content.replace("v1", "v3"))


def test_failed_export_keeps_the_existing_file(save, tmp_path):
    path = save("old")
    with pytest.raises(DataError, match="no 'output'"):
        write_rows(path, [ROWS[0], {"input": "q"}])
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])
    with pytest.raises(DataError, match=r"must end in \.jsonl or \.csv"):
        write_rows(tmp_path / "d.txt", ROWS)
