import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ldai import DataError, Sample, ToolCall, batch
from ldai.batch import Columns, Row
from ldai.checks import Equals
from tests.support.strategies import chunks

SHOP = [("When do you open?", "We open at nine."), ("Do you ship to Oslo?", "Yes, in four days.")]
USER, ASSISTANT = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
CALL = {
    "role": "assistant",
    "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": '{"a": 1}'}}],
}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "found"}


def get_texts(rows):
    return [(row.input, row.output) for row in rows]


def format_csv(*rows):
    text = io.StringIO()
    csv.writer(text).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def format_jsonl(*rows):
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("log_export_empty_output.csv", "user: "),
        ("messages_only.jsonl", "system: Be brief.\nuser: "),
    ],
)
def test_last_assistant_turn_is_the_default_output(export, name, prefix):
    data = export(name)
    assert get_texts(data) == [(prefix + question, reply) for question, reply in SHOP]
    assert "output from the last assistant turn." in data.describe()[0]


def test_ragas_export_columns_are_detected(export):
    data = export("rag_export.csv")
    assert get_texts(data) == SHOP
    first = next(iter(data))
    assert first.documents == ("Handbook page 7 covers this.",)
    assert first.variables == {"faithfulness": "1.0"}
    assert data.describe() == [
        "Read 2 rows of rag_export.csv: input from user_input, output from response, "
        "documents from retrieved_contexts. Other columns: faithfulness."
    ]
    assert list(export("rag_export.csv", Columns("user_input", "response"))) == list(data)
    assert not next(iter(export("rag_export.csv", Columns(documents="")))).documents


@pytest.mark.parametrize(
    "names",
    [
        ("question", "answer", "ground_truth", "contexts"),
        ("user_input", "response", "reference", "retrieved_contexts"),
        ("input", "actual_output", "expected_output", "retrieval_context"),
        ("input", "actualOutput", "expectedOutput", "retrievalContext"),
        ("Input", "Actual Output", "Expected Output", "Retrieval Context"),
        ("input", "output", "expected", "documents"),
    ],
)
@pytest.mark.parametrize(("write", "name"), [(format_csv, "d.csv"), (format_jsonl, "d.jsonl")])
def test_column_aliases_are_detected(read, names, write, name):
    record = dict(zip(names, ("q", "a", "e", ["d1", "d2"]), strict=True), context="c")
    assert read(write(record), name) == [
        Row("q", "a", expected="e", documents=("d1", "d2"), variables={"context": "c"})
    ]


def test_reference_column_with_explicit_output_stays_a_variable(open_data):
    data = open_data("input,output,reference\nq,a,T-17\n")
    assert list(data) == [Row("q", "a", variables={"reference": "T-17"})]
    assert "--expected-column reference" in data.describe()[1]


def test_dotted_names_select_nested_values(export, read):
    with pytest.raises(DataError, match=r"'input\.input', 'input\.output', 'scores\.grounded'"):
        export("nested.json")
    rows = list(
        export("nested.json", Columns("input.input", "input.output", label="scores.grounded"))
    )
    assert get_texts(rows) == SHOP
    assert [(row.label, row.variables) for row in rows] == [
        (label, {"metadata": {"source": "shop"}}) for label in (0, 1)
    ]
    record = {"in": json.dumps({"q": "a", "lang": "no"}), "out": [{"t": "b"}], "x.y": "c"}
    [row] = read(format_csv(record), input="in.q", output="out.-1.t", expected="x.y")
    assert (row.input, row.output, row.expected) == ("a", "b", "c")
    assert row.variables["in"] == {"lang": "no"}


def test_only_list_in_json_wrapper_is_read(export):
    assert get_texts(export("wrapper.json")) == SHOP


def test_missing_output_raises_unless_skip_empty(export, open_data):
    with pytest.raises(DataError, match="line 2: its 'output' is empty; --skip-empty"):
        export("one_null_output.jsonl")
    data = export("one_null_output.jsonl", skip_empty=True)
    assert (get_texts(data), len(data), data.skipped) == (SHOP, 2, 1)
    assert data.describe()[1] == "Skipped 1 row with no response."

    blank = "input,output\nq,a\nr,\n"
    assert get_texts(open_data(blank)) == [("q", "a"), ("r", "")]
    assert "The response is empty in 1 row" in open_data(blank).describe()[1]
    assert get_texts(open_data(blank, skip_empty=True)) == [("q", "a")]
    for skip_empty in (False, True):
        with pytest.raises(DataError, match="no response in any row"):
            open_data("input,output\nq,\nr,\n", skip_empty=skip_empty)


def test_blank_output_does_not_fall_back_to_an_earlier_turn(read):
    with pytest.raises(DataError, match="'output' is empty"):
        read(format_jsonl({"input": [USER, ASSISTANT, USER], "output": None}), "d.jsonl")
    assert get_texts(read(format_jsonl({"messages": [USER, ASSISTANT, USER]}), "d.jsonl")) == [
        ("user: Hi", "Hello")
    ]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("question,answer\nq,a\n", {}, "--output-column answer or --expected-column answer"),
        ("question,answer\nq,a\n", {"outputs": False}, "the model's response or the expected"),
        ("question,answer,prediction\nq,a,p\n", {}, "'answer' could be the expected answer"),
        ("input,response,prediction\nq,a,p\n", {}, "'response' and 'prediction' could each be"),
    ],
)
def test_ambiguous_column_name_raises_data_error(open_data, content, options, message):
    with pytest.raises(DataError, match=message):
        open_data(content, **options)


def test_output_column_must_be_the_same_in_every_row(read):
    rows = {"input": "q", "output": "a", "response": "200"}, {"input": "q", "response": "500"}
    with pytest.raises(DataError, match="line 2: the output would be 'response' here"):
        read(format_jsonl(*rows), "d.jsonl")


def test_expected_list_accepts_any_answer(export):
    data = export("several_right_answers.jsonl", Columns(expected="answer"))
    assert next(iter(data)).expected == ("Ada Stone", "A. Stone")
    assert [record.score for record in batch.run(data, [Equals()])] == [1, 1, 0]


@pytest.mark.parametrize(
    ("output", "cell", "expected"),
    [
        ("a", "['a', \"it's\"]", ("a", "it's")),
        ("a", "['a'\n 'b']", ("a", "b")),
        ("a", "array(['a', 'b'], dtype='<U1')", ("a", "b")),
        ("a", "[np.str_('a'), nan, 1.10]", ("a", "1.10")),
        ("a", "[]", None),
        ("a", "[1, 2]", "[1, 2]"),
        ("a", "[citation needed]", "[citation needed]"),
        ("a", "['a' ... 'z']", "['a' ... 'z']"),
        ('["a", "b"]', '["a", "b"]', '["a", "b"]'),
    ],
)
def test_serialized_expected_list_is_parsed(read, output, cell, expected):
    [row] = read(format_csv({"input": "q", "output": output, "expected": cell}))
    assert (row.output, row.expected) == (output, expected)


@given(
    st.lists(chunks("'", '"', "\\", "\n", ",", "]", "é", "\U0001f600", " "), max_size=4),
    st.sampled_from([json.dumps, repr, lambda items: str(np.array(items, dtype=object))]),
)
def test_serialized_string_list_round_trips(read, documents, write):
    cell = write(documents)
    [row] = read(format_csv({"input": "q", "output": cell, "documents": cell, "tags": cell}))
    assert (row.output, row.documents) == (cell, tuple(filter(str.strip, documents)))
    assert row.variables == {"tags": documents}


def test_serialized_conversation_is_parsed_and_keeps_its_cache_key(read):
    cell = json.dumps([USER, CALL, RESULT])
    [row] = read(format_csv({"input": cell, "output": "a"}))
    assert [row] == read(format_jsonl({"input": [USER, CALL, RESULT], "output": "a"}), "d.jsonl")
    assert row.tool_calls == (ToolCall("look", {"a": 1}, "1", "found"),)
    assert (row.messages, row.input_key) == ((USER, CALL, RESULT), cell)


def test_tool_calls_column_is_parsed(read):
    calls = [{"name": "look", "input_parameters": {"a": 1}, "output": ["x"]}, "send"]
    [row] = read(format_csv({"input": "q", "output": "a", "tools_called": calls}))
    assert row.tool_calls == (ToolCall("look", {"a": 1}, result='["x"]'), ToolCall("send"))
    [row] = read(
        format_jsonl({"input": "q", "output": "a", "tool_calls": 3, "documents": 2}), "d.jsonl"
    )
    assert row == Row("q", "a", variables={"tool_calls": 3, "documents": 2})


@pytest.mark.parametrize("damaged_index", [0, 1])
def test_damaged_tool_calls_cell_among_valid_ones_is_rejected(read, damaged_index):
    records = [{"input": "q", "output": "a", "tool_calls": '["look", "delete"]'} for _ in range(2)]
    records[damaged_index]["tool_calls"] = '["look", "del'
    with pytest.raises(DataError, match=f"line {damaged_index + 2}: tool_calls must be a list"):
        read(format_csv(*records))


@pytest.mark.parametrize("word", ["None", "null", "nan", " N/A"])
def test_missing_value_word_among_tool_calls_means_no_calls(read, word):
    records = ({"input": "q", "output": "a", "tool_calls": cell} for cell in ('["look"]', word))
    assert [row.tool_calls for row in read(format_csv(*records))] == [(ToolCall("look"),), ()]


def test_outputs_false_drops_responses_and_labels(open_data):
    data = open_data("question,output,topic,ok\nq,old,sums,yes\n", columns=Columns(label="ok"))
    [row] = data.without_outputs()
    assert row == Row("q", None, variables={"topic": "sums"})
    assert row.columns == {"question": "q", "topic": "sums"}

    chats = format_jsonl({"messages": [USER, CALL, RESULT, ASSISTANT]}, {"messages": [USER]})
    assert [row.messages for row in open_data(chats, "d.jsonl", outputs=False)] == [(USER,)] * 2
    unanswered = open_data(
        format_jsonl({"messages": [USER, CALL, RESULT]}), "d.jsonl", outputs=False
    )
    assert [row.messages for row in batch.as_rows(list(unanswered), outputs=False)] == [
        (USER, CALL, RESULT)
    ]
    assert get_texts(open_data("question\nWhy?\n", outputs=False)) == [("Why?", None)]


def test_sample_variables_exclude_labels(read):
    record = {"id": "a", "question": "q", "response": "r", "contexts": ["d"], "ok": "yes"}
    [row] = read(format_csv({**record, "meta": {"lang": "no"}}), label="ok")
    variables = {"question": "q", "contexts": ["d"], "meta": {"lang": "no"}}
    assert row.sample() == Sample("q", "r", documents="d", variables={"id": "a", **variables})


def test_row_sample_equals_sample_of_its_cells(read):
    [row] = read(format_jsonl({"input": [USER, CALL, RESULT], "output": ASSISTANT}), "d.jsonl")
    assert row.sample() == Sample([USER, CALL, RESULT], ASSISTANT)


def test_describe_counts_empty_inputs(open_data):
    assert open_data("input,output\n,a\nq,b\n ,c\n").describe()[1:] == [
        "The input is empty in 2 rows."
    ]


@pytest.mark.parametrize("options", [{"columns": Columns(label="ok")}, {"skip_empty": True}])
def test_as_rows_rejects_options_for_a_data_file(open_data, options):
    with pytest.raises(DataError, match="pass columns and skip_empty"):
        batch.as_rows(open_data("input,output,ok\nq,a,yes\n"), **options)


def test_describe_reports_unused_label_column(open_data):
    content = "input,output,label\nq,a,yes\n"
    assert "--label label" in open_data(content).describe()[1]
    assert open_data(content, columns=Columns(label="label")).describe()[1:] == []


def test_documents_variable_keeps_its_cell_type(read):
    rows = read("input,output,context\nq,a, At 9.\nq,a,['Shut.']\nq,a,\n", documents="context")
    assert [row.documents for row in rows] == [(" At 9.",), ("Shut.",), ()]
    for converted in (rows, batch.as_rows(rows)):
        assert [row.columns["context"] for row in converted] == [" At 9.", ["Shut."], ""]


def test_expected_list_with_curly_quotes_is_rejected(read):
    with pytest.raises(DataError, match=r"line 2: .*curly quotes"):
        read(
            format_csv({"input": "q", "output": "a", "expected": "[\u201ca\u201d, \u201cb\u201d]"})
        )


def test_another_column_cannot_shadow_the_judged_response(read):
    [row] = read("input,response,new_response\nq,old,new\n", output="new_response")
    assert row.variables == {"response": "old"}
    assert row.sample().variables == {"new_response": "new"}


def test_cluster_column_is_read_and_stays_a_variable(read):
    rows = read("input,output,User\nq,a,7\nq,b,\n", cluster="user")
    assert [(row.cluster, row.variables["User"]) for row in rows] == [("7", "7"), (None, "")]
    with pytest.raises(DataError, match="no column 'session'"):
        read("input,output\nq,a\n", cluster="session")


def test_label_columns_are_bound_to_their_judges(read):
    [row] = read("input,output,a,b,c\nq,a,yes,no,yes\n", label=["accuracy=a", "tone=b", "c"])
    labels = [(label.judge, label.value) for label in row.annotations]
    assert labels == [("accuracy", 1), ("tone", 0), (None, 1)]
    assert (row.labels, row.variables) == ((1,), {})


@pytest.mark.parametrize(
    ("column", "cell", "expected"),
    [
        (
            "expected_tools",
            [{"name": "refund", "input_parameters": {"id": 7}}],
            [("refund", {"id": 7})],
        ),
        ("reference_tool_calls", [{"name": "refund", "args": {"id": 7}}], [("refund", {"id": 7})]),
        (
            "expected_tool_use",
            [{"tool_name": "refund", "tool_input": {"id": 7}}],
            [("refund", {"id": 7})],
        ),
        ("expected_tools", "look, refund", [("look", None), ("refund", None)]),
        ("expected_tools", [], []),
    ],
)
@pytest.mark.parametrize(("write", "name"), [(format_csv, "d.csv"), (format_jsonl, "d.jsonl")])
def test_expected_tools_are_parsed(read, column, cell, expected, write, name):
    records = ({"input": "q", "output": "a", column: value} for value in (cell, ""))
    row, blank_row = read(write(*records), name)
    assert [(call.name, call.arguments) for call in row.sample().expected_tools] == expected
    assert blank_row.expected_tools is None


@pytest.mark.parametrize("cell", ["none", "call the refund tool", [{"arguments": {}}]])
def test_malformed_expected_tools_raise_with_their_line(read, cell):
    content = format_csv({"input": "q", "output": "a", "expected_tools": cell})
    with pytest.raises(DataError, match=r"line 2: .*expected_tools"):
        read(content)
    assert read(content, expected_tools="")[0].expected_tools is None


def test_empty_documents_list_differs_from_a_blank_cell(read):
    rows = read("input,output,documents\nq,a,[]\nq,a,\n")
    assert [row.sample().has_documents for row in batch.as_rows(rows)] == [True, False]
