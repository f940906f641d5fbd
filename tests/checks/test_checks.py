import enum
import re
import threading

import numpy
import pydantic
import pytest

from ldai import Criterion, MisuseError, Sample, ToolCall, Verdict
from ldai._evaluation.protocols import find_sample_error
from ldai.checks import (
    CallsTools,
    Contains,
    Equals,
    FileExists,
    Matches,
    RunCommand,
    ValidJson,
    criterion,
)

NAMES = ["Ada Stone", "A. Stone"]


@pytest.mark.parametrize(
    ("check", "output", "expected", "score"),
    [
        (Equals(), "A. Stone", NAMES, 1),
        (Equals(), "a. stone", NAMES, 0),
        (Equals(ignore_case=True), "a. stone", NAMES, 1),
        (Equals("Ada"), "A. Stone", NAMES, 0),
        (Equals(), "", "", 1),
        (Equals(), "a", [], None),
        (Contains(), "It was A. Stone.", NAMES, 1),
        (Contains(), "It was B. Stone.", [*NAMES, "", " "], 0),
        (Contains(), "anything", "", None),
    ],
)
def test_any_expected_answer_counts(call, check, output, expected, score):
    assert call(check.evaluate, "Who?", output, expected=expected).score == score
    assert (find_sample_error(check, Sample("Who?", output, expected)) is None) == (
        score is not None
    )


@pytest.mark.parametrize(
    ("check", "score"),
    [
        (CallsTools("find"), 1),
        (CallsTools(["refund", "find"]), 1),
        (CallsTools(["find", "find"]), 1),
        (CallsTools(["refund", "refund"]), 0),
        (CallsTools(["find", "email"]), 0),
        (CallsTools(["find", "refund"], ordered=True), 1),
        (CallsTools(["find", "refund", "find"], ordered=True), 0),
    ],
)
def test_tool_calls(check, score):
    names = ["find", "log", "find", "refund"]
    calls = [
        {"id": f"c{n}", "function": {"name": name, "arguments": "{}"}}
        for n, name in enumerate(names)
    ]
    messages = [{"role": "user", "content": "Refund."}, {"role": "assistant", "tool_calls": calls}]
    result = check.evaluate(messages, "Done.")
    assert result.score == score
    assert score or "find, log, find, refund" in result.reasoning
    assert check.evaluate("Refund.", "Done.", tool_calls=map(ToolCall, names)).score == score
    assert check.evaluate("Refund.", "I called find and refund.").score == 0


def test_backtracking_pattern_times_out(call):
    result = call(Matches(r"[\w.]+@[\w.]+", timeout=0.02).evaluate, "q", "a1" * 50_000 + "@")
    assert (result.score, result.error_cause) == (None, "timeout")


def test_other_threads_run_during_a_search():
    done, ticks = threading.Event(), []

    def count_ticks():
        while not done.wait(0.001):
            ticks.append(1)

    other = threading.Thread(target=count_ticks)
    check = Matches("^(a|aa)+$", timeout=0.4)
    other.start()
    try:
        assert check.evaluate("q", "a" * 80 + "!").error_cause == "timeout"
    finally:
        done.set()
        other.join()
    assert len(ticks) > 5


@pytest.mark.parametrize(
    "pattern",
    [
        "Dear {s}",
        "/users/{id}",
        "{e}",
        "x{d}",
        r"x\{d}",
        r"\\{d}",
        "[{]d",
        "n{2}",
        "An{,2}$",
        "x{}",
    ],
)
def test_braces_match_as_in_the_re_module(pattern):
    for output in ("Dear Ann", "Dear {s}", "/users/{id}", "x{d} {e}", "\\{d}", "x{}"):
        assert Matches(pattern).evaluate("q", output).score == bool(re.search(pattern, output))


def test_an_escape_keeps_its_braces():
    assert Matches(r"^\p{Lu}\N{DIGIT ONE}$").evaluate("q", "É1").score == 1


def test_a_compiled_pattern_keeps_its_flags():
    assert Matches(re.compile("^b.c", re.I | re.M | re.S)).evaluate("q", "a\nB\nc").score == 1
    assert Matches(re.compile(r"\w", re.ASCII)).evaluate("q", "é").score == 0


@pytest.mark.parametrize(
    "build",
    [
        lambda: Matches("("),
        lambda: Matches("(a{1000}){1000}"),
        lambda: Matches("a", timeout=float("nan")),
        lambda: Matches(""),
        lambda: Contains(""),
        lambda: FileExists(""),
        lambda: Equals(4),
        lambda: Contains(["a", "b"]),
        lambda: CallsTools([]),
        lambda: CallsTools([print]),
    ],
)
def test_invalid_arguments_raise_misuse_error(build):
    with pytest.raises(MisuseError):
        build()


def test_fingerprint_is_stable_and_unique_to_the_settings():
    def build_fingerprints():
        colour = enum.Enum("Colour", {"RED": "red"})
        checks = [
            *(cls(text) for cls in (Equals, Contains, Matches, CallsTools) for text in "ab"),
            Equals(),
            Equals("a", ignore_case=True),
            Matches(re.compile("a", re.I)),
            CallsTools("a", ordered=True),
            ValidJson(),
            ValidJson(list[int]),
            ValidJson(pydantic.create_model("Point", x=int)),
            ValidJson(pydantic.create_model("Point", x=pydantic.StrictInt)),
            ValidJson(pydantic.create_model("Point", x=colour, y=colour)),
        ]
        assert all(check.variable_names == set() for check in checks)
        return [check.fingerprint() for check in checks], checks

    (first, _), (second, _) = build_fingerprints(), build_fingerprints()
    assert first == second
    assert len(set(first) - {None}) == len(first)


def test_a_check_on_code_or_files_is_never_reused():
    class Even(pydantic.BaseModel):
        x: int

        @pydantic.field_validator("x")
        @classmethod
        def is_even(cls, x):
            return x

    for check in (FileExists("a"), RunCommand(["true"]), criterion(bool), ValidJson(Even)):
        assert check.fingerprint() is None
    assert find_sample_error(FileExists("a"), Sample("q", "a")) == "FileExists needs a workspace"


def test_a_function_may_return_numpys_bool():
    is_long = criterion(lambda sample: numpy.int64(len(sample.output)) > 2, key="long")
    assert [is_long.evaluate("q", output).score for output in ("a", "abc")] == [0, 1]


class Brevity(Criterion):
    def check(self, sample):
        return Verdict(float(len(sample.output) < 500))


def test_function_may_check_a_reply_that_only_calls_a_tool():
    calls = [{"id": "1", "function": {"name": "refund", "arguments": "{}"}}]
    reply = {
        "choices": [
            {"finish_reason": "tool_calls", "message": {"role": "assistant", "tool_calls": calls}}
        ]
    }
    assert criterion(lambda sample: len(sample.tool_calls)).evaluate("q", reply).score == 1
    assert Contains("refund").evaluate("q", reply).score == 1  # A pending call is the answer.


@pytest.mark.parametrize(
    "check", [Matches(r"[a-z]+ [a-z]+"), Contains("not"), ValidJson(), criterion(bool), Brevity()]
)
def test_blocked_reply_has_no_score(call, check):
    message = {"role": "assistant", "content": None}
    result = call(
        check.evaluate, "q", {"choices": [{"finish_reason": "content_filter", "message": message}]}
    )
    assert (result.score, result.error_kind) == (None, "config")
