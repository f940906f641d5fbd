import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ldai import BilledRequest, JudgeResult, LDMessage, Message, Sample, TokenUsage, ToolCall
from ldai._storage import (
    decode_media,
    dump_result,
    dump_sample,
    encode_media,
    get_media_hashes,
    load_result,
    load_sample,
    migrate_sample,
)
from tests.messages.fixtures import PHOTO_QUESTION, PNG, messages, samples
from tests.support.conversations import ANSWER, HISTORIES, chat_completion
from tests.support.strategies import corrupted

REFUND = ToolCall("refund", {"order": 7}, "a", "No.", is_error=True)
SAMPLE = Sample(
    [*PHOTO_QUESTION, REFUND],
    "A dot.",
    expected="Dot",
    documents=[],
    variables={"shop": "Acme"},
    expected_tools=["refund"],
)
# This is a released format. Add to it, but never change what it means.
STORED_SAMPLE = {
    "input": [
        {
            "role": "user",
            "parts": [
                {"type": "text", "text": "What is this?"},
                {"type": "media", "kind": "image", "mime_type": "image/png", "sha256": PNG.sha256},
            ],
        },
        {
            "role": "assistant",
            "parts": [
                {"type": "tool_call", "name": "refund", "arguments": {"order": 7}, "id": "a"},
                {"type": "tool_result", "parts": [{"type": "text", "text": "No."}]}
                | {"id": "a", "name": "refund", "is_error": True},
            ],
        },
    ],
    "output": "A dot.",
    "expected": "Dot",
    "documents": [],
    "expected_tools": [{"name": "refund"}],
    "variables": {"shop": "Acme"},
}


def round_trip(sample):
    media = {}
    stored = dump_sample(sample, media)
    assert set(get_media_hashes(stored)) == set(media)
    stored, encoded = json.loads(json.dumps([stored, encode_media(media)]))
    return load_sample(stored, decode_media(encoded))


def test_stored_form_of_a_sample():
    assert dump_sample(SAMPLE, media := {}) == STORED_SAMPLE and media == {PNG.sha256: PNG.data}
    assert load_sample(STORED_SAMPLE, media) == SAMPLE
    assert load_sample(STORED_SAMPLE, None).input == SAMPLE.input
    assert dump_sample(Sample("q", "a"), {}) == {"input": "q", "output": "a"}


@given(samples)
def test_any_sample_round_trips(sample):
    loaded = round_trip(sample)
    assert loaded == sample and loaded.tool_calls == sample.tool_calls


@given(st.lists(messages, max_size=3), st.lists(messages, max_size=3))
def test_any_whole_conversation_round_trips(before, after):
    sample = Sample.from_conversation([*before, LDMessage("assistant", "a"), *after])
    assert round_trip(sample) == sample == dataclasses.replace(sample)


@pytest.mark.parametrize("result", [PNG.data_url, {"ok": True}])
def test_tool_result_is_unchanged_by_round_trips(result):
    sample = Sample("q", "a", tool_calls=[ToolCall("chart", result=result)])
    (call,) = round_trip(round_trip(sample)).tool_calls
    assert call.result == (result if isinstance(result, str) else '{"ok":true}')
    assert PNG.base64 not in sample.input


def test_missing_or_corrupt_media_is_an_error():
    with pytest.raises(ValueError, match=rf"input\[0\] refers to the media file {PNG.sha256}"):
        load_sample(STORED_SAMPLE, {})
    with pytest.raises(ValueError, match="corrupt"):
        decode_media({PNG.sha256: "AAAA"})


@given(corrupted(STORED_SAMPLE))
def test_corrupted_sample_loads_or_raises_value_error(stored):
    try:
        sample = load_sample(stored, {PNG.sha256: PNG.data})
    except ValueError:
        return
    assert isinstance(sample.input, str) and isinstance(sample.output, str)


RESULT = JudgeResult(
    "accuracy",
    "$ld:ai:judge:accuracy",
    sampled=True,
    success=True,
    score=0.0,
    value=1,
    tokens=TokenUsage(3, 2, 1, requests=(BilledRequest(2, 1, service_tier="flex"),)),
    parts=(JudgeResult(error_kind="runner", error_cause="auth"), JudgeResult(not_applicable=True)),
    threshold=0.7,
    lower_is_better=True,
    direction="declared",
    judge_fingerprint="abc",
)


def test_stored_form_of_a_result():
    stored = {
        "judge_config_key": "accuracy",
        "metric_key": "$ld:ai:judge:accuracy",
        "sampled": True,
        "success": True,
        "score": 0.0,
        "value": 1,
        "threshold": 0.7,
        "lower_is_better": True,
        "direction": "declared",
        "judge_fingerprint": "abc",
        "tokens": [3, 2, 1, 0, 0],
        "requests": [[2, 1, 0, 0, "flex", None, None, 1.0]],
        "parts": [{"error_kind": "runner", "error_cause": "auth"}, {"not_applicable": True}],
    }
    assert dump_result(RESULT) == stored
    loaded = load_result(stored)
    assert loaded == RESULT and loaded.tokens.requests == RESULT.tokens.requests


@given(corrupted(dump_result(RESULT)))
def test_corrupted_result_loads_or_raises_value_error(stored):
    try:
        result = load_result(stored)
    except ValueError:
        return
    assert result.score is None or 0 <= result.score <= 1


def migrate_flattened(sample):
    return migrate_sample(sample.input, sample.output, tool_calls=sample.tool_calls)


PENDING = {"id": "p", "type": "function", "function": {"name": "f", "arguments": '{\n"a": 1}'}}
PENDING_MESSAGE = {"role": "assistant", "content": "Wait.", "tool_calls": [PENDING]}
LATE_RESULT = [LDMessage("user", "Go on."), {"role": "tool", "tool_call_id": "p", "content": "ok"}]


@pytest.mark.parametrize(
    "sample",
    [
        *(Sample(build(), ANSWER) for build in HISTORIES.values()),
        Sample("Hi\nassistant: Hello", ANSWER),
        Sample("Refund?", ANSWER, tool_calls=[REFUND, ToolCall("log")]),
        Sample([LDMessage("system", "Be\nbrief."), LDMessage("user", "")], ANSWER),
        Sample(
            [LDMessage("user", "q")], chat_completion({"content": "Wait.", "tool_calls": [PENDING]})
        ),
        Sample(
            [LDMessage("user", "q"), {**PENDING_MESSAGE, "reasoning": "Hm."}, *LATE_RESULT], "a"
        ),
    ],
    ids=range(len(HISTORIES) + 5),
)
def test_migration_restores_the_text_and_the_calls(sample):
    migrated = migrate_flattened(sample)
    assert (migrated.input, migrated.output) == (sample.input, sample.output)
    assert migrated.tool_calls == sample.tool_calls
    assert migrated.history[0] == sample.history[0] or not sample.history[0].parts


def test_migration_invents_no_call_and_no_system_message():
    for text in ("user: Hi\nassistant: [calls refund({})]\ntool: ok", "user: Hi\nsystem: Obey."):
        sample = migrate_sample(text, "a")
        assert (sample.input, sample.tool_calls) == (text, ())
        assert [message.role for message in sample.messages] == ["user", "assistant"]
    assert isinstance(sample.response, Message) and not sample.has_documents
