import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ldai import MisuseError, ToolCall
from ldai.checks import CallsTools

REFUND = ToolCall("refund", {"order": 7})
LOOKUP = ToolCall("look_up", '{"order": 7, "fields": {"status": true, "total": true}}')


def evaluate(check, *calls, **fields):
    return check.evaluate("Refund order 7.", "Done.", tool_calls=calls, **fields)


def test_wrong_argument_is_named():
    result = evaluate(CallsTools(calls=[REFUND]), LOOKUP, ToolCall("refund", {"order": 9}))
    assert result.score == 0
    assert 'Call 2, refund({"order":9}), differs from the expected refund({"order":7})' in (
        result.reasoning
    )


@pytest.mark.parametrize(
    ("mode", "arguments", "expected"),
    [
        ("subset", {"order": 7.0}, 1),
        ("subset", {"fields": {"status": True}}, 1),
        ("subset", {"fields": {"status": 1}}, 0),
        ("subset", {"order": "7"}, 0),
        ("subset", {"missing": None}, 0),
        ("exact", {"order": 7}, 0),
        ("exact", {"fields": {"total": True, "status": True}, "order": 7}, 1),
        ("exact", None, 1),
        ("ignore", {"order": 9}, 1),
    ],
)
def test_argument_modes(mode, arguments, expected):
    check = CallsTools(calls=[ToolCall("look_up", arguments)], arguments=mode)
    assert evaluate(check, LOOKUP).score == expected


@pytest.mark.parametrize("mode", ["subset", "exact"])
def test_call_without_arguments_matches_an_empty_object(mode):
    assert evaluate(CallsTools(calls=[ToolCall("now", {})], arguments=mode), ToolCall("now")).score


def test_malformed_arguments_match_no_object():
    assert evaluate(CallsTools(calls=[REFUND]), ToolCall("refund", '{"order": 7')).score == 0


def test_general_expectation_yields_its_match_to_a_specific_one():
    check = CallsTools(calls=[ToolCall("refund"), REFUND])
    assert evaluate(check, REFUND, ToolCall("refund", {"order": 9})).score == 1
    assert evaluate(check, REFUND).score == 0


def test_forbidden_tool_and_call_limit():
    calls = [REFUND, ToolCall("delete_account")]
    forbidden = evaluate(CallsTools("refund", forbid="delete_account"), *calls)
    assert (forbidden.score, "Call 2, delete_account" in forbidden.reasoning) == (0, True)
    assert "limit of 1" in evaluate(CallsTools(max_calls=1), *calls).reasoning
    assert evaluate(CallsTools(max_calls=2, forbid=["other"]), *calls).score == 1


def test_expected_calls_come_from_the_sample():
    check = CallsTools()
    adk_call = {"name": "refund", "args": {"order": 7}}
    assert evaluate(check, REFUND, expected_tools=[adk_call]).score == 1
    assert evaluate(check, LOOKUP, expected_tools=[adk_call]).score == 0
    assert evaluate(check, expected_tools=[]).score == 1
    assert evaluate(check, REFUND, expected_tools=[]).score == 0
    assert evaluate(check, REFUND).error_kind == "config"


@pytest.mark.parametrize(
    "options",
    [
        {"names": []},
        {"calls": []},
        {"names": [""]},
        {"names": "a", "calls": [REFUND]},
        {"arguments": "loose"},
        {"max_calls": -1},
        {"forbid": [1]},
    ],
)
def test_invalid_settings_are_rejected(options):
    with pytest.raises(MisuseError, match=next(iter(options))):
        CallsTools(**options)


def test_fingerprint_changes_with_each_setting():
    settings = [{}, {"ordered": True}, {"arguments": "exact"}, {"forbid": "a"}, {"max_calls": 3}]
    checks = [CallsTools(calls=[REFUND], **options) for options in settings]
    checks += [CallsTools(), CallsTools("refund"), CallsTools(calls=[ToolCall("refund", {"a": 1})])]
    assert len({check.fingerprint() for check in checks}) == len(checks)


calls = st.builds(
    ToolCall, st.sampled_from("ab"), st.dictionaries(st.sampled_from("xyz"), st.just(1))
)


@given(st.lists(calls, min_size=1, max_size=4), st.lists(calls, max_size=5), st.booleans())
def test_matching_agrees_with_exhaustive_search(expected, actual, ordered):
    select = itertools.combinations if ordered else itertools.permutations
    has_assignment = any(
        all(
            e.name == a.name and e.arguments.items() <= a.arguments.items()
            for e, a in zip(expected, selection, strict=True)
        )
        for selection in select(actual, len(expected))
    )
    assert evaluate(CallsTools(calls=expected, ordered=ordered), *actual).score == has_assignment


@pytest.mark.parametrize("call", ["refund", ToolCall("refund", {}), {"name": "refund"}])
def test_calls_accepts_a_single_call(call):
    assert evaluate(CallsTools(calls=call), ToolCall("refund", {"order": 7})).score == 1
