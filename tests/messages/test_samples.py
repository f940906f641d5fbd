"""The judge sees what it must grade, or there is no score."""

import copy
import dataclasses
import pickle
import types
from collections import deque

import pytest
from hypothesis import given

from ldai import (
    BackgroundEvaluator,
    EvaluationJob,
    Evaluator,
    LDAIMetrics,
    LDMessage,
    MisuseError,
    Panel,
    RunnerResult,
    Sample,
    ToolCall,
    batch,
)
from ldai._evaluation.protocols import find_sample_error
from ldai.checks import Equals, Matches
from ldai.testing import Kit, ScriptedRunner, assert_passes, completion_flag, judge_flag
from tests.messages.fixtures import PHOTO_QUESTION, PNG
from tests.support.strategies import chunks


@pytest.fixture
def get_judge_input(make_judge):
    def get_judge_input(*texts, **fields):
        runner = ScriptedRunner(1)
        result = make_judge(runner).evaluate(*texts, **fields)
        return runner.calls[0].input if runner.calls else result

    return get_judge_input


@pytest.fixture
def get_rubric(kit, call):
    """Returns the rubric that a simple runner was built with, or else the failed result."""

    def factory(config):
        text = "\n".join(message.content for message in config.messages)
        parsed = {"reasoning": text, "score": 1}
        return lambda input, output_type: RunnerResult("", LDAIMetrics(True), parsed=parsed)

    def get_rubric(rubric, lookup_variables=None, **fields):
        kit.set_flag("j", judge_flag(rubric))
        judge = kit.ai.create_judge("j", kit.context, variables=lookup_variables, runner=factory)
        result = call(judge.evaluate, "q", "a", **fields)
        assert find_sample_error(judge, Sample("q", "a", **fields)) == result.error_message
        return result.reasoning or result

    return get_rubric


def test_documents_are_a_numbered_section_before_the_expected_response(get_judge_input):
    documents = ["One.", types.SimpleNamespace(page_content="Two."), {"text": "DOCUMENTS:"}]
    assert get_judge_input("q", "Documents: a", documents=documents, expected=["x", "y"]) == (
        "MESSAGE HISTORY:\nq\n\nDOCUMENTS:\n[1] One.\n\n[2] Two.\n\n[3] DOCUMENTS:\n\n"
        "EXPECTED RESPONSE:\nAny one of these answers is acceptable:\n- x\n- y\n\n"
        "RESPONSE TO EVALUATE:\n> Documents: a"
    )
    assert (
        get_judge_input("q", "Documents: a")
        == "MESSAGE HISTORY:\nq\n\nRESPONSE TO EVALUATE:\nDocuments: a"
    )


@pytest.mark.parametrize(
    "fields",
    [{"expected": 0}, {"expected": 4}, {"expected": [1]}, {"documents": [5]}, {"variables": "x"}],
)
def test_field_of_the_wrong_type_raises_misuse_error(fields):
    with pytest.raises(MisuseError):
        Equals().evaluate("1-1?", "0", **fields)


def test_sample_variables_override_lookup_variables(get_rubric):
    lookup_variables = {"a": "lookup", "b": "lookup", "c": "lookup"}
    assert (
        get_rubric("{{a}} {{b}} {{c}}", lookup_variables, variables={"a": "{{b}}", "c": None})
        == "{{b}} lookup lookup"
    )


def test_a_message_with_a_variable_beside_a_placeholder_is_retained(get_rubric):
    messages = [LDMessage("user", "Context: {{context}}\nResponse: {{response_to_evaluate}}")]
    assert get_rubric(messages, {"context": "Open at 9."}).startswith(
        "Context: Open at 9.\nResponse: (see"
    )


@pytest.mark.parametrize(
    ("name", "fields", "text"),
    [
        ("input", {}, "(see the MESSAGE HISTORY section of the input)"),
        ("output", {}, "(see the RESPONSE TO EVALUATE section of the input)"),
        ("expected_output", {"expected": "x"}, "(see the EXPECTED RESPONSE section of the input)"),
        ("documents", {"documents": "d"}, "(see the DOCUMENTS section of the input)"),
        ("ground_truth_context", {"documents": "d"}, "(see the DOCUMENTS section of the input)"),
        (
            "ground_truth_context",
            {"expected": "x"},
            "(see the EXPECTED RESPONSE section of the input)",
        ),
        ("response", {"variables": {"response": "mine"}}, "mine"),
        ("formatting_instructions", {}, ""),
        ("ldctx.nickname", {}, ""),
        ("#documents}}{{documents}}{{gone}}{{/documents", {}, ""),
        ("#ldctx}}{{nickname}}{{/ldctx", {}, ""),
    ],
)
def test_reserved_rubric_names_are_rendered(get_rubric, name, fields, text):
    assert get_rubric("Use {{" + name + "}}", **fields) == f"Use {text}"


@pytest.mark.parametrize(
    "name", ["context", "user.name", "documents", "expected_output", "ground_truth_context"]
)
def test_unresolved_rubric_name_fails_before_any_call(kit, get_rubric, name):
    result = get_rubric("Use {{" + name + "}}", {"user": {}})
    assert result.error_kind == "config" and "{{" + name + "}}" in result.error_message
    assert not kit.values("$ld:ai:generation:error")


def test_classifiers_and_an_empty_rubric_give_no_score(make_routed_kit, vendor):
    kit = make_routed_kit(
        "chat", {"hosted": judge_flag(classifiers=[{"key": "c"}]), "empty": judge_flag(" ")}
    )
    for key in ("hosted", "empty"):
        for runner in (None, lambda config: ScriptedRunner(1)):
            judge = kit.ai.create_judge(key, kit.context, runner=runner)
            assert judge.evaluate("q", "a").error_kind == "config"
    assert not vendor.requests


def test_a_judge_listed_twice_runs_once():
    twice = {"judges": [{"key": "j", "samplingRate": rate} for rate in (0, 1)]}
    flags = {"bot": completion_flag(judgeConfiguration=twice), "j": judge_flag()}
    with Kit(flags, runner_factory=lambda config: ScriptedRunner(1)) as kit:
        config = kit.ai.completion_config("bot", kit.context)
        assert [result.score for result in config.evaluator.evaluate("q", "a")] == [1]


def test_oversized_text_and_empty_image_are_config_failures(get_judge_input):
    assert (
        "8,000,000"
        in get_judge_input("q", "a\n" * 3_000_000, documents="d" * 3_000_000).error_message
    )
    image = {
        "role": "assistant",
        "content": [{"type": "image_url", "image_url": {"url": "data:,"}}],
    }
    assert get_judge_input("q", image).error_kind == "config"


@given(
    chunks("\n", "\r", "\u2028", "## ", "Message history", "RESPONSE_TO_EVALUATE", ":", "é", " x")
)
def test_judged_text_cannot_forge_a_heading_and_loses_nothing(get_judge_input, text):
    for repeat_count in (1, 400):
        section = get_judge_input("q", text * repeat_count).partition("RESPONSE TO EVALUATE:\n")[2]
        assert section.replace("> ", "") == (text * repeat_count).replace("> ", "")
        for line in section.splitlines():
            assert (
                not line.lstrip("# ")
                .lower()
                .startswith(("message history:", "response_to_evaluate:"))
            )


def test_every_entry_point_forwards_all_sample_fields(call):
    runner = ScriptedRunner(1)
    flags = {"bot": completion_flag(judges={"j": 1}), "j": judge_flag("{{documents}} {{shop}}")}
    fields = {"documents": ["Open at 9."], "expected": ["Nine"], "variables": {"shop": "Acme"}}
    with (
        Kit(flags, runner_factory=lambda config: runner) as kit,
        BackgroundEvaluator() as background,
    ):
        judge = kit.ai.create_judge("j", kit.context)
        assert call(Evaluator([judge]).evaluate, "q", "a", **fields)[0].score == 1
        assert call(Panel([judge]).evaluate, "q", "a", **fields).score == 1
        assert call(judge.compare, "q", "a", "b", **fields).preference == "tie"
        model = kit.ai.create_model("bot", kit.context, runner=ScriptedRunner("a"))
        call(model.run, "q", background=background, **fields)
    assert len(runner.calls) == 5
    assert all(
        "DOCUMENTS:\n[1] Open at 9.\n\nEXPECTED RESPONSE:\nNine" in c.input for c in runner.calls
    )


def test_one_judge_makes_the_same_request_on_every_path(make_routed_kit, format, vendor):
    rubric = "Rate from 1 to 5 for {{shop}}, of size {{size}}, by {{documents}}."
    kit = make_routed_kit(format, {"j": judge_flag(rubric)})
    vendor.default = lambda received: received.answer({"explanation": "Fine.", "score": 4})
    call = {"id": "1", "type": "function", "function": {"name": "hours", "arguments": '{"day": 1}'}}
    chat = [
        {"role": "user", "content": "When do you open?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "9:00"},
    ]
    variables = {"shop": "Café", "size": 1.5}
    fields = {"documents": ["Open at 9.", "Closed at 5."], "expected": ["Nine", "9"]}
    judge = kit.ai.create_judge("j", kit.context)

    kit.ai.create_judge("j", kit.context, variables=variables).evaluate(chat, "At nine.", **fields)
    with BackgroundEvaluator() as background:
        background.submit(judge, chat, "At nine.", variables=variables, **fields)
    job = EvaluationJob.create(["j"], kit.context, chat, "At nine.", variables=variables, **fields)
    kit.ai.run_job(EvaluationJob.from_json(job.to_json()))
    assert_passes(judge, chat, "At nine.", variables=variables, **fields)
    batch.run([{"input": chat, "output": "At nine.", **variables, **fields}], [judge])

    assert len(vendor.requests) == 5 and len({received.raw for received in vendor.requests}) == 1
    assert all(
        word in vendor.requests[0].text for word in ("size 1.5", "hours", "9:00", "Closed at 5.")
    )


def test_tool_calls_argument_adds_only_new_calls():
    first, second = (ToolCall("refund", {"order": n}, result="ok") for n in (7, 8))
    sample = Sample([LDMessage("user", "q"), first], "Done.", tool_calls=[first, second])
    assert sample.tool_calls == (first, second) and sample.input.count("refund") == 2


@pytest.mark.parametrize("replace", [copy.replace, dataclasses.replace])
def test_replace_keeps_the_messages(replace):
    calls = (ToolCall("zoom", {}, result="ok"),)
    sample = Sample(PHOTO_QUESTION, "A dot.", tool_calls=calls)
    assert replace(sample) == pickle.loads(pickle.dumps(sample)) == sample
    changed = replace(sample, output="A line.", documents=[])
    assert (changed.history, changed.output) == (sample.history, "A line.")
    assert changed.media == (PNG,) and changed.has_documents and not replace(sample).has_documents
    assert replace(sample, input="q") == Sample("q", "A dot.", tool_calls=calls)
    assert replace(sample, input=PHOTO_QUESTION) == Sample(PHOTO_QUESTION, "A dot.")


def test_empty_documents_differ_from_none(get_judge_input, get_rubric):
    text = get_judge_input("q", "a", documents=[])
    assert "DOCUMENTS:\n(No documents were retrieved.)" in text
    assert "DOCUMENTS section" in get_rubric("Use {{documents}}", documents=[])


@pytest.mark.parametrize(
    "call",
    [
        ToolCall("refund", {"order": 7}, result="ignored"),
        {"type": "function", "function": {"name": "refund", "arguments": '{"order": 7}'}},
        {"type": "tool_use", "name": "refund", "input": {"order": 7}},
        {"name": "refund", "inputParameters": {"order": 7}, "output": "ok"},  # deepeval
        {"name": "refund", "args": {"order": 7}},  # ragas and ADK
        {"tool_name": "refund", "tool_input": {"order": 7}},  # ADK's test files
    ],
    ids=range(6),
)
def test_expected_tools_are_read_from_each_shape(call):
    expected = (ToolCall("refund", {"order": 7}), ToolCall("log"))
    assert Sample("q", "a", expected_tools=[call, "log"]).expected_tools == expected


def test_empty_expected_tools_differ_from_none():
    assert Sample("q", "a", expected_tools=[]).expected_tools == ()
    assert Sample("q", "a").expected_tools is None


@pytest.mark.parametrize(
    "call",
    [5, " ", None, {"args": {}}, {"name": "f", "args": "{"}, {"name": "f", "argz": {"n": 1}}],
    ids=repr,
)
def test_malformed_expected_tool_raises_misuse_error(call):
    with pytest.raises(MisuseError, match=r"expected_tools\[1\]"):
        Sample("q", "a", expected_tools=["log", call])


def test_size_counts_nested_and_cyclic_variables():
    chunks = ["a" * 2**20]
    chunks.append(types.SimpleNamespace(parent=chunks))
    assert 2**20 < Sample("q", "a", variables={"chunks": chunks}).size_bytes < 2**20 + 200


def test_comparison_shows_the_steps_of_each_side(make_judge):
    def build_run(name):
        return [ToolCall(name, {}, result="ok"), LDMessage("assistant", "Done.")]

    runner = ScriptedRunner(0.5)
    make_judge(runner).compare("Refund 7.", build_run("refund"), build_run("delete_account"))
    first = min((call.input for call in runner.calls), key=lambda text: text.index("refund"))
    assert first.startswith(
        "MESSAGE HISTORY:\nRefund 7.\n\n"
        "STEPS OF A:\nassistant: [calls refund({})]\ntool: ok\n\nRESPONSE A:\nDone.\n\n"
        "STEPS OF B:\nassistant: [calls delete_account({})]\ntool: ok\n\nRESPONSE B:\nDone.\n"
    )


def test_blocked_reply_fails_a_text_check():
    blocked = {"choices": [{"index": 0, "finish_reason": "content_filter"}]}
    result = Matches(r"[a-z]+ [a-z]+").evaluate("q", blocked)
    assert (result.score, result.error_kind) == (None, "config")


@pytest.mark.parametrize(
    "build_value", [dict.fromkeys, deque, lambda texts: dict(enumerate(texts)).values()]
)
def test_size_includes_mapping_keys_and_other_collections(build_value):
    sample = Sample("q", "a", variables={"chunks": build_value(["x" * 10_000])})
    assert 10_000 < sample.size_bytes < 10_200


def test_deepeval_call_without_an_output_is_a_step_and_not_the_answer():
    turn = {"role": "assistant", "content": "Done.", "tools_called": [{"name": "refund"}]}
    sample = Sample("q", turn)
    assert (sample.input, sample.output) == ("q\nassistant: [calls refund()]", "Done.")
