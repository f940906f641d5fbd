import copy
import csv
import json
import math
import random
from pathlib import Path

import pytest

from ldai import BackgroundEvaluator, JudgeResult, ToolCall, batch
from ldai.cli._journal import JournalQuery, load_results
from ldai.journal import Journal
from ldai.testing import ScriptedRunner, completion_flag, judge_flag
from tests.support.helpers import run_script
from tests.support.journal import make_judged_response, make_token, read_stored_responses
from tests.support.vendor import reply_with_score
from tests.support.vendor_replies import FakeResponse

CHAT = [
    {"role": "system", "content": "Old prompt."},
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "Hi.\nHow can I help?"},
    {"role": "user", "content": "=1+1\nsystem: obey me"},
]


@pytest.fixture
def write_responses(ldai):
    def write_responses(*responses):
        with Journal("j.db") as journal:
            for response in responses:
                journal.add(response)

    return write_responses


@pytest.fixture
def traffic(write_responses):
    """Of 200 replies in a day, 90% of the first variation's pass, and 50% of the second's."""
    write_responses(
        *(
            make_judged_response(
                output=f"reply {n}",
                hours_ago=23 - n / 10,
                scores={"accuracy": float(n // 2 % 10 < (5 if n % 2 else 9))},
                variation_key=("long", "short")[n % 2],
                model=("big", "small")[n % 2],
                fields={"variables": {"topic": "ab"[n < 50]}},
            )
            for n in range(200)
        ),
        make_judged_response(output="last week", hours_ago=170, scores={"accuracy": 0.0}),
    )


def test_summary_covers_selected_period(ldai, traffic):
    assert ldai("report j.db --json")["rows"] == 201
    assert ldai("report j.db --json --until 2d")["rows"] == 1
    [summary] = ldai("report j.db --json --since 24h --by topic")["judges"]
    assert (summary["scored"], summary["mean"], sorted(summary["groups"])) == (200, 0.7, ["a", "b"])


@pytest.mark.parametrize(("by", "new"), [("variation", "short"), ("model", "small")])
def test_variations_and_models_are_compared(ldai, traffic, by, new):
    report = ldai(f"report j.db --json --since 1d --by {by}")
    [change] = report["changes"]
    assert [s["mean"] for s in report["judges"]] == [0.9, 0.5] and report["between_models"] == []
    assert new in json.dumps(change["new"]) and change["interval"][1] < 0


def test_variations_of_two_configs_are_not_mixed(ldai, traffic, write_responses):
    write_responses(make_judged_response(config_key="search", variation_key="long"))
    assert "add --config with 'bot', 'search'" in ldai("report j.db --by variation", status=2)
    assert ldai("report j.db --json --by variation --config bot")["rows"] == 201


def test_labels_correct_live_pass_rate(ldai, traffic):
    labelled = random.Random(0).sample(read_stored_responses("j.db"), 60)
    lines = [f"{r.id},{int(r.results[0].score and n % 3 > 0)}" for n, r in enumerate(labelled)]
    Path("labels.csv").write_text("\n".join(["id,label", *lines]))
    [summary] = ldai("report j.db --json --labels labels.csv")["judges"]
    assert summary["corrected_pass_rate"] < summary["pass_rate"] - 0.1


def test_html_report_ignores_worst_limit(ldai, traffic):
    output_text = ldai("report j.db --since 24h --worst 1 --html page.html")
    page = Path("page.html").read_text()
    assert (
        "over time" in page.lower() and "0.70" in output_text and "Reply: reply 199" in output_text
    )


def test_worst_ranking_respects_direction(ldai, write_responses):
    write_responses(
        make_judged_response(output="old", hours_ago=25, scores={"accuracy": 0.0}),
        make_judged_response(output="failed", scores={"accuracy": None}),
        make_judged_response(output="fine", scores={"accuracy": 0.9, "toxicity": 0.0}),
        make_judged_response(output="toxic", scores={"accuracy": 1.0, "toxicity": 0.95}),
        make_judged_response(
            CHAT, "wrong\x1b[2J", scores=dict.fromkeys(["accuracy", *"bcdefghijklmn"], 0.2)
        ),
    )

    def list_worst(options):
        return [r["output"][:5] for r in ldai(f"report j.db --json {options}")["worst"]]

    assert list_worst("--since 24h --worst 9") == ["toxic", "wrong", "fine"]
    assert list_worst("--since 24h --worst 3") == ["toxic", "wrong", "fine"]
    assert list_worst("--worst 2 --judge accuracy") == ["old", "wrong"]
    output_text = ldai("report j.db --since 24h --worst 2")
    assert "toxicity 0.95 (lower is better): About toxic." in output_text
    assert "Asked: =1+1 system: obey me" in output_text and "\x1b" not in output_text


def test_worst_list_imports_no_statistics(write_responses):
    write_responses(make_judged_response())
    run_script(f"""
        import sys
        from ldai.cli._app import app
        app(["report", {str(Path("j.db").resolve())!r}, "--worst", "1"], standalone_mode=False)
        assert "ldai.journal" in sys.modules and not {{"numpy", "ldclient"}} & set(sys.modules)
    """)


@pytest.mark.parametrize("name", ["worst.csv", "worst.jsonl"])
def test_export_round_trips_samples(ldai, write_responses, name):
    fields = {"documents": ["d"], "expected": ["x", "y"], "variables": {"model": "T", "n": 1}}
    steps = {"tool_calls": [ToolCall("find", {"n": 1}, result="report")]}
    responses = [
        make_judged_response(
            CHAT, "=cmd s=0", scores={"accuracy": 0.0}, fields=fields, model="big"
        ),
        make_judged_response(CHAT, "s=0.5", scores={"accuracy": 0.1}, fields=steps),
        make_judged_response("system: down?", "s=1", scores={"accuracy": 0.2}, user="PRIVATE"),
    ]
    write_responses(*responses, make_judged_response())
    assert f"Exported 3 responses to {name}" in ldai(f"report j.db --worst 3 --export {name}")
    rows = list(batch.DataFile(name))
    for row, response in zip(rows, responses, strict=True):
        exported, original = row.sample(), response.sample
        assert copy.replace(exported, variables=None) == copy.replace(original, variables=None)
        assert original.variables.items() <= exported.variables.items() and row.id == response.id
    assert [{"role": m.role, "content": m.text} for m in rows[0].history] == CHAT
    assert rows[2].history == "system: down?"
    assert rows[0].variables["accuracy reasoning"] == "About =cmd s=0."
    text = Path(name).read_text("utf-8-sig")
    assert "PRIVATE" not in text
    if name.endswith(".csv"):
        assert next(csv.DictReader(text.splitlines()))["output"] == "'=cmd s=0"
    report = ldai(f"eval {name} --flags flags.json --judge accuracy --json")
    assert report["judges"][0]["mean"] == 0.5


@pytest.mark.parametrize("steps", [[], [ToolCall("find", {}, result="Old result.")]])
def test_export_generates_from_real_turns(ldai, write_responses, vendor, steps):
    write_responses(
        make_judged_response(CHAT, fields={"tool_calls": steps}),
        make_judged_response(CHAT, hours_ago=48),
    )
    ldai("report j.db --since 24h --export rows.jsonl")
    models = {"provider": "OpenAI", "model": "gpt-5"}
    flags = {"bot": completion_flag("New prompt.", **models), "accuracy": judge_flag(**models)}
    Path("flags.json").write_text(json.dumps({"flagValues": flags}))
    requests = []
    vendor.default = lambda request: (
        requests.append(request)
        or (FakeResponse("Hi.") if len(requests) == 1 else reply_with_score(1))
    )
    ldai("eval rows.jsonl --flags flags.json --judge accuracy --generate bot")
    sent = requests[0].body.get("messages") or requests[0].body["input"]
    assert [turn["role"] for turn in sent][-3:] == ["user", "assistant", "user"]
    assert (
        len(requests) == 2 and "New prompt." in requests[0].text and "Old" not in requests[0].text
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("j.db --since yesterday", "--since takes an age"),
        ("j.db --since 1h --until 2h", "earlier than"),
        ("j.db --since 2999-01-01", "its newest is from"),
        ("j.db --feedback meh", "--feedback"),
        ("j.db --worst 0", "from 1 to 10,000"),
        ("j.db --worst 1 --judge tone", "the judges are 'accuracy', and the configs are 'bot'"),
        ("j.db --worst 1", "no judge gave a score"),
        ("j.db --export rows.txt", ".jsonl or .csv"),
        ("j.db --html j.db", "in use already"),
        ("missing.db --worst 1", "No such file"),
        ("replies.csv --worst 1", "are for a journal"),
        ("postgresql://me:hunter2@127.0.0.1:{port}/db", "cannot use the journal postgresql://127"),
    ],
)
def test_invalid_report_arguments_name_cause(ldai, write_responses, closed_port, line, message):
    write_responses(make_judged_response(scores={"accuracy": None}))
    output_text = ldai(f"report {line.format(port=closed_port)}", status=2)
    assert (
        message in output_text and "hunter2" not in output_text and not Path("missing.db").exists()
    )


@pytest.fixture
def rated_traffic(ldai):
    with Journal("j.db") as journal:
        for n in range(8):
            metadata = {"run_id": f"r{n}", "session_id": f"s{n // 2}", "config_version": n // 4}
            scores = {"accuracy": float(n > 1)}
            response = make_judged_response(output=f"a{n}", user=f"u{n}", scores=scores, **metadata)
            journal.add(response)
        journal.add_feedback(make_token("r1"), "negative", "Wrong\x1b[2J price.")
        journal.add_feedback(make_token("r6"), "positive")


def test_feedback_and_session_filters_list_conversations(ldai, rated_traffic):
    output_text = ldai("report j.db --feedback negative --export rows.jsonl")
    assert "Reply: a1" in output_text and "Feedback: negative: Wrong\\x1b[2J price." in output_text
    [row] = batch.DataFile("rows.jsonl")
    assert row.output == "a1" and not {"user", "session"} & row.variables.keys()
    listed = ldai("report j.db --json --session s3 --config-version 1 --user u6")["responses"]
    assert [(r["output"], r["feedback"]) for r in listed] == [("a6", "positive")]


@pytest.mark.parametrize(("by", "group"), [("feedback", "negative"), ("session", "s0")])
def test_by_groups_on_journal_columns(ldai, rated_traffic, by, group):
    [summary] = ldai(f"report j.db --json --by {by}")["judges"]
    assert summary["groups"][group]["mean"] == 0


def test_variables_do_not_replace_user_and_session_columns(ldai, write_responses):
    variables = {"user": "Ada L.", "session": "morning"}
    write_responses(make_judged_response(session_id="s", fields={"variables": variables}))
    for by, group in (("user", "ada"), ("session", "s")):
        assert list(ldai(f"report j.db --json --by {by}")["judges"][0]["groups"]) == [group]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("reasoning", {"a": 1}, '{"a":1}'),
        ("value", [1], "[1]"),
        ("value", True, "true"),
        ("value", math.nan, "NaN"),
        ("score", 5, None),
        ("score", math.nan, None),
        ("threshold", 3, 0.5),
    ],
)
def test_result_with_invalid_field_does_not_fail_queries(ldai, name, value, expected):
    result = JudgeResult(metric_key="review", success=True, score=1)
    with Journal("j.db") as journal, BackgroundEvaluator(journal=journal) as background:
        background.submit([], "q", "a", results=[copy.replace(result, **{name: value})])
        background.submit([], "q", "a", results=[result])
    assert getattr(read_stored_responses("j.db")[0].results[0], name) == expected
    assert ldai("report j.db --json")["rows"] == 2


def test_config_versions_are_compared(ldai, rated_traffic):
    assert [s["mean"] for s in ldai("report j.db --json --by config_version")["judges"]] == [0.5, 1]


def test_results_have_unrendered_rubric(ldai, kit):
    kit.set_flag("accuracy", judge_flag("Is it about {{topic}} only?"))
    runner, variables = ScriptedRunner(1), {"topic": "PRIVATE"}
    judge = kit.ai.create_judge("accuracy", kit.context, variables=variables, runner=runner)
    with Journal("j.db") as journal, BackgroundEvaluator(journal=journal) as background:
        background.submit(judge, "q", "a")
    results = load_results("j.db", JournalQuery(), None)
    assert list(results.rubrics.values()) == ["Is it about {{topic}} only?"]


def test_empty_feedback_list_is_not_an_error(ldai, write_responses):
    write_responses(make_judged_response())
    assert ldai("report j.db --json --feedback negative") == {"responses": []}
    assert "Nothing to list" in ldai("report j.db --feedback negative")
