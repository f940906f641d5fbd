import csv
import gzip
import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ldai import DataError
from ldai.batch import DataFile, Row
from tests.support.strategies import chunks, json_values

ROWS = [Row("Größe?", 'He said "007",\nthen left', label=1), Row("1.10", " NULL", label=0.8)]
CSV = 'input,output,ok\nGröße?,"He said ""007"",\nthen left",1\n1.10, NULL,0.8\n'
JSON = [
    '{"input": "Größe?", "output": "He said \\"007\\",\\nthen left", "ok": true}',
    '{"Input": 1.10, "output": " NULL", "ok": 0.8}',
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.csv", CSV),
        ("d.csv", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("d.csv", CSV.replace("\n", "\r").rstrip("\r")),
        ("d.csv", "Replies, March\n,,\n\n" + CSV.replace("1.10", ",,\n\n1.10")),
        ("d.csv", CSV.replace("input,output,ok", " Input ,OUTPUT,Ok,,")),
        ("d.csv", CSV.replace("1.10", "input,output,ok\n1.10")),
        (
            "d.csv",
            'sep=;\ninput;output;ok\nGröße?;"He said ""007"",\nthen left";YES\n1.10; NULL;0,8\n',
        ),
        (
            "d.tsv",
            'input\toutput\tok\nGröße?\t"He said ""007"",\nthen left"\tpass\n1.10\t NULL\t80%\n',
        ),
        ("d.jsonl", "\ufeff" + "\r\n\r\n".join(JSON)),
        ("d.json", "\n".join(JSON)),
        ("d.json", f"[\n{','.join(JSON)}\n]"),
        ("d.json", f'{{"rows": [{",".join(JSON)}]}}'),
        ("d.txt", "\n".join(JSON)),
        ("d.json", f'{{"tags": [{{"a": 1}}], "run": {{"n": 2, "cases": [{",".join(JSON)}]}}}}'),
        ("d.json", f'{{"b": {JSON[0]}, "a": {JSON[1]}}}'),
        ("d.jsonl", "\n".join(row.replace("{", "{\n") for row in JSON)),
        ("d.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("d.jsonl", gzip.compress("\n".join(JSON).encode(), mtime=0)),
        ("d.JSON.GZ", gzip.compress(f"[{','.join(JSON)}]".encode(), mtime=0)),
    ],
)
def test_file_variants_give_the_same_rows(read, name, content):
    assert read(content, name, label="ok") == ROWS


def test_unusual_cells_are_read(read):
    assert read('input\toutput\n"quoted" start\t5" nail\n', "d.tsv") == [
        Row('"quoted" start', '5" nail')
    ]
    assert read('input, output\na, "b, c"\n') == [Row("a", "b, c")]
    assert read("ID,The Question,a,Expected\n007,q,,e\n", input="the_question", output="a") == [
        Row("q", "", "007", "e")
    ]
    message = {"role": "user", "content": "hi"}
    assert read(json.dumps({"id": 7, "input": [message], "output": message}), "d.jsonl") == [
        Row("user: hi", "hi", "7")
    ]
    [row] = read(json.dumps({"input": "q", "output": "a", "expected": message}), "d.jsonl")
    assert row.expected == "hi"


@pytest.mark.parametrize(
    ("cells", "positive", "labels"),
    [
        (["TRUE", " no ", "1.0", "", "N/A"], [], [1, 0, 1, None, None]),
        (["Fully  attributable ", "Not fully", "yes"], ["fully attributable"], [1, 0, 1]),
        (["5", "4.0", "1"], ["5", "4"], [1, 1, 0]),
        (["no", "FALSE", "yes"], ["no"], [1, 1, 0]),
    ],
)
def test_label_values_are_parsed(read, cells, positive, labels):
    content = "input,output,ok\n" + "".join(f"q,a,{cell}\n" for cell in cells)
    assert [row.label for row in read(content, label="ok", positive=positive)] == labels


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("d.csv", CSV.encode("cp1252"), {}, "line 2: the encoding is not UTF-8"),
        ("d.csv", CSV.encode("utf-16"), {}, "line 1: the encoding is not UTF-8"),
        ("d.csv", CSV + "a,b,1,stray\n", {}, "line 5: 4 cells, but the header has 3"),
        ("d.csv", CSV + 'a,"never closed\n', {}, "line 5: unexpected end of data"),
        ("d.csv", CSV + "a,b,maybe\n", {"label": "ok"}, "line 5: the label 'maybe' is unknown"),
        ("d.csv", CSV + "a,b,4\n", {"label": "ok"}, "line 5: the label '4' is not from 0 to 1"),
        ("d.csv", CSV, {"label": "ok", "positive": ["typo"]}, "has no label 'typo'"),
        ("d.csv", CSV, {"label": "grade"}, "has no column 'grade'"),
        ("d.csv", "prompt,reply\na,b\n", {}, r"seems to have \['prompt', 'reply'\]"),
        ("d.csv", "input,output,Output\na,b,c\n", {}, "more than one column is named 'output'"),
        ("d.csv", "input,output\n", {}, "has no rows"),
        ("d.csv", "", {}, "is empty"),
        ("d.tsv", 'input\toutput\na\t"b\nc\td"\n', {}, "is ambiguous"),
        ("d.jsonl", JSON[0] + '\n{"input": "q", "output": null}', {}, "2: its 'output' is empty"),
        ("d.jsonl", JSON[0] + '\n\n{"input": "q', {}, "line 3, column 11: not valid JSON"),
        ("d.jsonl", '{"input": ["q"], "output": "a"}', {}, "line 1: .*each message must be"),
        ("d.json", "[1]", {}, "item 1: a row must be an object"),
        ("d.json", "[" * 10**5, {}, "too deep"),
        ("d.json", f"[{JSON[0]},\n{JSON[1]}", {}, "line 2, column 46: not valid JSON"),
        ("d.json", "[" + f"{JSON[1]},\n" * 3000 + "  {,}]", {}, "line 3001, column 4: not valid"),
        ("d.jsonl", JSON[0][:-1] + ', "x": ' + "[" * 150 + "]" * 150 + "}", {}, "100 levels deep"),
        ("d.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], {}, "corrupt gzip"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_error_has_location_and_cause(read, name, content, columns, message):
    with pytest.raises(DataError, match=message):
        read(content, name, **columns)


_CELLS = chunks('"', ",", ";", "\t", "\n", " ", "é").filter(
    lambda text: text.strip() and not {"\r", "\0"} & set(text)
)


@given(st.lists(st.tuples(_CELLS, _CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_csv_writer_output_round_trips(read, rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("input", "output"), *rows])
    try:
        assert [(row.input, row.output) for row in read(text.getvalue())] == rows
    except DataError as error:
        assert delimiter == "\t" and "ambiguous" in str(error)


@given(
    chunks("input", "output", '"input":', '"output":', *',;\t"\n{}[]1'),
    st.sampled_from(["csv", "json", "jsonl"]),
)
def test_any_file_gives_rows_or_a_data_error(read, content, suffix):
    try:
        assert read(content, f"d.{suffix}")
    except DataError as error:
        assert f"d.{suffix}" in str(error)


def test_wrapper_with_two_lists_requires_rows_option(open_data):
    content = f'{{"train": [{JSON[0]}], "splits": {{"test": [{JSON[1]}]}}}}'
    with pytest.raises(DataError, match=r"\['train', 'splits.test'\]; name one with --rows"):
        open_data(content, "d.json")
    with pytest.raises(DataError, match="no list of rows 'dev'"):
        open_data(content, "d.json", rows="dev")
    assert [row.input for row in open_data(content, "d.json", rows="splits.test")] == ["1.10"]


@pytest.mark.parametrize(
    "columns",
    [
        {"input": {"0": "a", "1": "b"}, "output": {"0": "x", "1": "y"}},
        {"input": ["a", "b"], "output": ["x", "y"]},
    ],
)
def test_column_oriented_json_is_read(read, columns):
    assert read(json.dumps(columns), "d.json") == [Row("a", "x"), Row("b", "y")]


@settings(max_examples=50)
@given(st.lists(json_values, min_size=1, max_size=3), st.integers(-150, 20), st.booleans())
def test_json_value_may_span_a_chunk_boundary(read, values, shift, indent):
    rows = [{"input": "q", "output": "a", "x": value} for value in values]
    expected_rows = read("\n".join(map(json.dumps, rows)), "d.jsonl")
    text = json.dumps({"n": 12345.678, "rows": rows}, indent=indent or None)
    assert read(" " * (2**16 + shift) + text, "d.json") == expected_rows


def test_gzip_above_size_limit_is_rejected(read, monkeypatch):
    monkeypatch.setattr("ldai.batch._data.records.MAX_UNCOMPRESSED_BYTES", 10**6)
    with pytest.raises(DataError, match="decompresses to more than 1,000,000 bytes"):
        read(gzip.compress(b"\n" * 2 * 10**6), "d.csv.gz")


@pytest.mark.parametrize("name", ["d.json", "d.jsonl"])
def test_row_above_length_limit_is_rejected(read, monkeypatch, name):
    for module in ("records", "json_files"):
        monkeypatch.setattr(f"ldai.batch._data.{module}.MAX_LINE_LENGTH", 100_000)
    with pytest.raises(DataError, match="longer than 100,000 characters"):
        read(json.dumps({"input": "q", "output": "x" * 300_000}), name)


@pytest.mark.parametrize("name", ["d.json", "d.jsonl", "d.csv"])
def test_file_is_streamed_in_bounded_memory(tmp_path, name):
    row = {"input": "q", "output": "x" * 8000}
    content = {
        "d.json": json.dumps({"rows": [row] * 1000}),
        "d.jsonl": f"{json.dumps(row)}\n" * 1000,
        "d.csv": "input,output\n" + f"q,{row['output']}\n" * 1000,
    }
    (tmp_path / name).write_text(content[name])
    tracemalloc.start()
    try:
        assert sum(1 for _ in DataFile(tmp_path / name)) == 1000
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rows", [1, 3])
def test_file_modified_after_validation_is_rejected(open_data, rows):
    data = open_data("input,output\n" + "q,a\n" * 2)
    data.path.write_text("input,output\n" + "q,a\n" * rows)
    with pytest.raises(DataError, match="changed while it was read: it had 2 rows"):
        list(data)


def test_long_cell_loads_without_changing_the_csv_module(read):
    assert read("input,output\nq," + "x" * 10**6)[0].output == "x" * 10**6
    assert csv.field_size_limit() < 10**6


def test_json_list_may_have_nan_and_lone_surrogates(read):
    content = json.dumps([{"input": "q", "output": "cut \ud83d", "expected": float("nan")}])
    assert read(content, "d.json") == [Row("q", "cut \ud83d")]
