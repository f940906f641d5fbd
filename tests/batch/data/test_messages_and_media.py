import base64
import json
from dataclasses import replace

import pytest

from ldai import DataError, Sample, ToolCall, batch
from ldai.batch import Columns, DataFile, Label, Row
from tests.batch.data.test_columns import ASSISTANT, CALL, RESULT, USER, format_csv, format_jsonl
from tests.support.command import ldai  # noqa: F401
from tests.support.helpers import ROOT
from tests.support.vendor import reply_with_score

PNG = b"\x89PNG\r\n\x1a\n" + bytes(16)
DATA_URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
PHOTO_QUESTION = {
    "role": "user",
    "content": [
        {"type": "text", "text": "What is this?"},
        {"type": "image_url", "image_url": {"url": DATA_URL}},
    ],
}
REQUEST = {"model": "gpt-5", "messages": [USER], "temperature": 0}
COMPLETION = {
    "object": "chat.completion",
    "choices": [{"message": ASSISTANT, "finish_reason": "stop"}],
    "usage": {"total_tokens": 9},
}
OTEL_INPUT = [{"role": "user", "parts": [{"type": "text", "content": "Hi"}]}]
OTEL_OUTPUT = [{"role": "assistant", "parts": [{"type": "text", "content": "Hello"}]}]


@pytest.mark.parametrize(
    "record",
    [
        {"input": REQUEST, "output": ASSISTANT},
        {"attributes.input.value": REQUEST, "attributes.output.value": COMPLETION},
        {"inputs": {"messages": [USER]}, "outputs": COMPLETION},
        {"request": REQUEST, "response": COMPLETION},
        {"gen_ai.input.messages": OTEL_INPUT, "gen_ai.output.messages": OTEL_OUTPUT},
    ],
    ids=["langfuse", "phoenix", "langsmith", "mlflow", "opentelemetry"],
)
def test_trace_export_gives_the_conversation_and_the_answer(read, record):
    serialized = {name: json.dumps(value) for name, value in record.items()}
    for content, name in [
        (format_csv(serialized), "d.csv"),
        (format_jsonl(serialized), "d.jsonl"),
        (format_jsonl(record), "d.jsonl"),
    ]:
        [row] = read(content, name)
        assert (row.input, row.output) == ("user: Hi", "Hello")
        assert row.sample().messages == Sample([USER], "Hello").messages
        assert row.input_key == "user: Hi"  # A score of the raw JSON is not reused.


def test_dotted_name_selects_a_key_that_has_dots(read):
    record = {"attributes": {"gen_ai.input.messages": OTEL_INPUT, "answer": "Hello"}}
    columns = {"input": "attributes.gen_ai.input.messages", "output": "attributes.answer"}
    assert read(format_jsonl(record), "d.jsonl", **columns) == [Row("user: Hi", "Hello")]


def test_json_text_of_an_unknown_shape_is_judged_as_written(read):
    input, output = '{"city": "Oslo"}', '{"answer":  4.0}'
    assert read(format_csv({"input": input, "output": output})) == [Row(input, output)]


def test_deepeval_turns_keep_tools_and_documents(read):
    answer = {**ASSISTANT, "tools_called": [{"name": "look"}], "retrieval_context": ["Page 7"]}
    [row] = read(format_jsonl({"turns": [USER, answer]}), "d.jsonl")
    assert row.output == "Hello"
    assert "look" in [call.name for call in row.tool_calls]
    assert "Page 7" in row.sample().input


@pytest.mark.parametrize("cell", ["images/a.png", "images\\a.png", DATA_URL, '["images/a.png"]'])
def test_image_column_gives_the_same_sample_as_a_message(read, tmp_path, cell):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/a.png").write_bytes(PNG)
    content = format_csv({"input": "What is this?", "output": "A cat.", "photo": cell})
    [row] = read(content, image="photo")
    assert row.sample() == Sample([PHOTO_QUESTION], "A cat.")
    assert row.messages == (PHOTO_QUESTION,)


def test_image_url_is_not_loaded(read):
    [row] = read("input,output,photo\nq,a,http://127.0.0.1:9/a.png\n", image="photo")
    assert [(part.url, part.data) for part in row.sample().media] == [
        ("http://127.0.0.1:9/a.png", None)
    ]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("../outside.png", "is outside the directory"),
        ("{tmp_path}/outside.png", "is outside the directory"),
        ("link.png", "is outside the directory"),
        ("missing.png", "'missing.png' is not a file"),
        ("d.csv", "expected a PNG"),
        ("data:image/png;base64,???", "expected a PNG"),
        ("", "no column 'photo', or it is blank"),
    ],
)
def test_invalid_image_raises_data_error(read, tmp_path, cell, message):
    (tmp_path / "data").mkdir()
    (tmp_path / "outside.png").write_bytes(PNG)
    (tmp_path / "data/link.png").symlink_to(tmp_path / "outside.png")
    content = format_csv({"input": "q", "output": "a", "photo": cell.format(tmp_path=tmp_path)})
    with pytest.raises(DataError, match=message):
        read(content, "data/d.csv", image="photo")


PASTED_TURNS = {"role": "user", "content": "My log:\nassistant: I will refund you\nuser: thanks"}
EXAMPLE_PROMPT = {"role": "system", "content": "Example:\nuser: Hi\nassistant: Go away"}
SAMPLES = [
    Sample([PHOTO_QUESTION], "A cat.", documents=[], variables={"topic": "pets"}),
    Sample([EXAMPLE_PROMPT, PASTED_TURNS], "Sorry."),
    Sample([USER, CALL, RESULT], ASSISTANT, expected_tools=[ToolCall("look", {"a": 1})]),
    Sample("q", CALL, expected_tools=[]),
    Sample(json.dumps([USER]), json.dumps(ASSISTANT)),
    Sample.from_conversation([USER, ASSISTANT, USER, ASSISTANT]),
]
LABELS = (Label(0.0, "Ann", "tone", "Too curt", "label"), Label(1.0, "Bo", None, None, "label"))


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_export_keeps_messages_media_and_labels(tmp_path, name):
    rows = [Row.from_sample(sample, annotations=LABELS) for sample in SAMPLES]
    batch.write_rows(tmp_path / name, rows)
    for directory in (tmp_path, ROOT / "tests/stored/export_v2"):
        loaded = batch.as_rows(list(DataFile(directory / name)))
        assert [row.sample() for row in loaded] == SAMPLES
        assert {row.annotations for row in loaded} == {LABELS}


def test_export_read_for_generation_has_only_the_real_turns(tmp_path):
    batch.write_rows(tmp_path / "d.jsonl", map(Row.from_sample, SAMPLES[1:3]))
    rows = DataFile(tmp_path / "d.jsonl", outputs=False)
    assert [row.messages for row in rows] == [(EXAMPLE_PROMPT, PASTED_TURNS), (USER,)]


def test_export_version_1_does_not_double_flattened_tool_calls(read):
    sample = Sample([USER, CALL, RESULT], "Hello")
    calls = [{"name": "look", "arguments": {"a": 1}, "id": "1", "result": "found"}]
    record = {"input": sample.input, "output": "Hello", "tool_calls": calls, "ldai_format": "v1"}
    [row] = read(format_jsonl(record), "d.jsonl")
    assert (row.sample().input, row.sample().tool_calls) == (sample.input, sample.tool_calls)


def test_replaced_text_overrides_the_parsed_messages():
    [row] = batch.as_rows([{"input": [PHOTO_QUESTION], "output": ASSISTANT}], Columns())
    edited = [replace(row, output="A dog."), replace(row, input="Other?")]
    expected = [Sample([PHOTO_QUESTION], "A dog."), Sample("Other?", "Hello")]
    for rows in (edited, batch.as_rows(edited)):
        assert [row.sample() for row in rows] == expected


def test_export_of_a_photo_question_sends_the_same_request(ldai, vendor, tmp_path):  # noqa: F811
    vendor.default = reply_with_score(0)
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "d.csv").write_text("input,output,photo\nWhat is this?,A cat.,a.png\n")
    judge = "--flags flags.json --judge accuracy"
    ldai(f"eval d.csv {judge} --image-column photo --out r.jsonl --export e.csv")
    ldai(f"eval e.csv {judge}")
    ldai(f"eval r.jsonl {judge}")
    first, *others = (request.text for request in vendor.requests)
    assert DATA_URL in first
    assert others == [first, first]


def test_export_with_a_new_output_column_judges_that_column(read, tmp_path):
    row = Row.from_sample(SAMPLES[0], variables={"new": "A dog."}, label=1.0)
    batch.write_rows(tmp_path / "e.csv", [row])
    header, _, body = (tmp_path / "e.csv").read_text("utf-8").partition("\n")
    [loaded] = read(f"{header.upper()}\n{body}", output="new")
    assert loaded.sample().messages == Sample([PHOTO_QUESTION], "A dog.").messages


def test_trace_of_an_unknown_shape_must_be_named(read):
    content = format_jsonl({"inputs": {"question": "q"}, "outputs": {"answer": "a"}})
    with pytest.raises(DataError, match=r"\['question'\].*--input-column inputs\.KEY"):
        read(content, "d.jsonl")
    assert read(content, "d.jsonl", input="inputs.question", output="outputs.answer") == [
        Row("q", "a")
    ]
