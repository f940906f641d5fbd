"""Each limit in docs/limits.md is enforced with its cause, and worst-case input terminates.

The limits on replies, queues, workspaces and threads are tested beside their features.
"""

import json

import pytest

from ldai import DataError, RunError, batch
from ldai.checks import FileContains
from ldai.testing import ScriptedRunner, completion_flag
from tests.support.vendor import send_bytes

MEGABYTE = 1_000_000
# Work that grew with the square of these inputs would take minutes.
pytestmark = pytest.mark.timeout(30)


def build_nested_list(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (completion_flag("x" * (2 * MEGABYTE + 1)), "longer than 2,000,000 characters"),
        (completion_flag("{{#a}}" * 33 + "{{/a}}" * 33), "nested more than 32 deep"),
        (completion_flag("{{#a}}" * 30 + "{{/a}}" * 30), "more than 64,000,000 characters"),
        (completion_flag("{{big}}" * 100), "more than 64,000,000 characters"),
        (completion_flag(parameters={"p": build_nested_list(101)}), "more than 100 levels"),
        (completion_flag("line\n" * 200_000 + "{{a}}"), None),
        (completion_flag("{{a}} " * 100_000), None),
    ],
    ids=range(7),
)
def test_flag_limits(kit, payload, reason):
    kit.set_flag("bot", payload)
    config = kit.ai.completion_config(
        "bot", kit.context, variables={"a": [1, 2], "big": "x" * MEGABYTE}
    )
    assert reason in config.fallback_reason if reason else config.enabled


def test_resumption_token_limit(kit):
    assert "the limit is 4096" in kit.ai.create_tracker("A" * 4097, kit.context).error


@pytest.mark.parametrize(
    "fragment",
    [
        "{",
        "}",
        '{"a":',
        '{"a":1} ',
        "{a:",
        '{"score":"',
        "{'a':'\"",
        "{ ",
        "{/*",
        "{//",
        '{"a":" ',
        "<think>",
        "</think> ",
        "\n",
        "1",
    ],
)
@pytest.mark.parametrize("start", ["", '{"score": "', "{score: "])
def test_pathological_reply_is_parsed_in_linear_time(make_judge, start, fragment):
    text = start + fragment * (MEGABYTE // len(fragment))
    assert make_judge(ScriptedRunner(text)).evaluate("q", "a").error_kind == "verdict"


@pytest.mark.parametrize(
    "fragment", [" ", "response ", "\n", "#", "message ", "{score:1", "response\n"]
)
def test_pathological_judged_text_is_scanned_in_linear_time(make_judge, fragment):
    text = fragment * (MEGABYTE // len(fragment)) + " response score"
    assert make_judge(ScriptedRunner('So: {"score": 0.5}')).evaluate(text, text).score == 0.5


def test_reply_object_count_limit(make_judge):
    result = make_judge(ScriptedRunner('{"a": 1} ' * 257)).evaluate("q", "a")
    assert "more than 256 JSON objects" in result.error_message


def test_stream_size_limit(make_routed_kit, vendor):
    vendor.default = send_bytes([b"x" * 2**20] * 129)
    kit = make_routed_kit("chat", {"bot": completion_flag()})
    with pytest.raises(RunError, match="128 MiB"):
        list(kit.ai.create_model("bot", kit.context).stream("q"))


def test_file_limits(tmp_path):
    data = tmp_path / "data.csv"
    data.write_text("title\n" * 51 + "input,output\nq,a\n")
    with pytest.raises(DataError, match="no header"):
        batch.DataFile(data)
    data.write_text("input,output\nq," + "a" * 64 * MEGABYTE)
    with pytest.raises(DataError, match="line 2: longer than 64,000,000"):
        batch.DataFile(data)
    with data.open("ab") as file:
        file.truncate(2**28 + 1)
    result = FileContains("data.csv", "a").evaluate("q", "a", workspace=tmp_path)
    assert "larger than 256 MiB" in result.error_message
    with pytest.raises(DataError, match="not a line of an ldai results file"):
        batch.load_results(data)
