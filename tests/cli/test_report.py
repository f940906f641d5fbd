"""`ldai report` on a results file and as a live gate, and `ldai eval --stop-early`."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from ldai import batch
from ldai.batch._data.labels import compute_response_hash
from ldai.journal import Journal
from tests.support.docs import read_blocks
from tests.support.helpers import ROOT
from tests.support.journal import make_judged_response
from tests.support.scores import compare_scores, make_results, make_score_criterion
from tests.support.vendor import reply_with_score
from tests.support.vendor_replies import FakeResponse

EVAL = "eval replies.csv --flags flags.json --judge accuracy"


def write_scores(scores):
    rows = "".join(f"q{n},s={score},t{n // 5}\n" for n, score in enumerate(scores))
    Path("replies.csv").write_text(f"input,output,topic\n{rows}")


def get_verdict(report):
    return report["judges"], report["gates"], report["findings"]


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("--threshold 0.65 --fail-under 0.7", 1),
        ("--fail-over accuracy=0.7 --lower-is-better accuracy --by ok", 0),
        ("--label ok --cluster ok", 0),
    ],
)
def test_report_reproduces_the_run(ldai, options, status):
    expected = ldai(f"{EVAL} {options} --out r.jsonl --json", status=status)
    assert get_verdict(ldai("report r.jsonl --json", status=status)) == get_verdict(expected)


def test_report_options_replace_the_stored_gates(ldai):
    ldai(f"{EVAL} --fail-under 0.7 --out r.jsonl", status=1)
    assert "PASSED" in ldai("report r.jsonl --fail-under accuracy=0.5 --junit reports/ci/j.xml")
    assert Path("reports/ci/j.xml").is_file()
    assert ldai("report r.jsonl --no-gates --json")["gates"] == []
    ldai("report r.jsonl --lower-is-better accuracy")
    ldai("report r.jsonl --threshold 0.7 --failed --export failed.jsonl", status=1)
    assert [row.input for row in batch.DataFile("failed.jsonl")] == ["q3", "q4"]


@pytest.mark.parametrize(
    ("stored", "override"),
    [
        ("--judge accuracy --fail-under accuracy=0.5", "--fail-under 0.7"),
        ("--suite suite.toml", "--fail-under 0.7"),
        ("--judge accuracy --lower-is-better accuracy --fail-over accuracy=0.7", "--fail-over 0.5"),
        ("--judge accuracy --lower-is-better accuracy --fail-over 0.7", "--fail-under 0.5"),
    ],
)
def test_bare_limit_replaces_the_stored_limit_of_a_named_judge(ldai, stored, override):
    Path("suite.toml").write_text('[[judges]]\nkey = "accuracy"\nfail_under = 0.5\n')
    ldai(f"eval replies.csv --flags flags.json {stored} --out r.jsonl")
    ldai(f"report r.jsonl {override}", status=1)


def test_labels_of_an_earlier_run_do_not_disable_the_kappa_gate(ldai):
    ldai(f"{EVAL} --model openai:old --label ok --out r.jsonl")
    ldai("eval replies.csv --rubric Right? --model openai:new --out r.jsonl")
    printed = ldai("report r.jsonl --min-kappa 0.5", status=1)
    assert "too few labels" in printed
    assert "No gate applies to accuracy / openai:old" in printed


def test_model_of_an_earlier_run_does_not_change_the_kappa_gate(ldai, vendor):
    write_scores([0, 1] * 6)
    default, vendor.default = vendor.default, reply_with_score(1)
    ldai(f"{EVAL} --model openai:old --out r.jsonl")
    vendor.default = default
    ldai(f"{EVAL} --model openai:a --model openai:b --min-kappa 0.9 --out r.jsonl")
    ldai("report r.jsonl")


def test_stored_grouping_by_a_column_that_no_task_returned_is_ignored(ldai):
    Path("plain_task.py").write_text("def answer(question):\n    return 's=1'\n")
    ldai(f"{EVAL} --task plain_task:answer --by route --out r.jsonl")
    assert ldai("report r.jsonl --json")["by"] is None


def test_labels_for_an_unknown_judge_get_a_warning(ldai, vendor):
    write_scores([1] * 12)
    Path("l.csv").write_text("id,judge,label\n" + "".join(f"{n},acuracy,1\n" for n in range(1, 13)))
    warning = "The labels for ['acuracy'] are not used, since the judges are ['accuracy']"
    assert "too few labels" in ldai(f"{EVAL} --labels l.csv --min-kappa 0.5", status=2)
    assert not vendor.requests
    assert warning in ldai(f"{EVAL} --labels l.csv --out r.jsonl")
    assert warning in ldai("report r.jsonl --labels l.csv")
    assert warning in ldai(f"{EVAL.replace('eval', 'align')} --labels l.csv", status=2)


def test_failed_rows_are_not_exported_while_the_direction_is_suspect(ldai, vendor):
    command = ("eval replies.csv --model openai:m --out r.jsonl", "--rubric", "Lower is better.")
    export = ("--failed", "--export", "f.csv")
    assert "--lower-is-better rubric" in ldai(*command, *export, status=2)
    assert not vendor.requests
    ldai(*command)
    assert "--lower-is-better rubric" in ldai("report r.jsonl", *export, status=2)
    assert "Wrote 3 failed rows" in ldai("report r.jsonl --lower-is-better rubric", *export)


@pytest.mark.parametrize(
    "command", [f"{EVAL} --export", f"{EVAL} --write".replace("eval", "align")]
)
def test_output_under_a_file_is_refused_before_any_call(ldai, vendor, command):
    assert "is a file" in ldai(f"{command} flags.json/out.csv --label ok", status=2)
    assert not vendor.requests


def test_check_that_calls_sys_exit_does_not_pass_the_gate(ldai):
    Path("exiting_check.py").write_text("def check(sample):\n    raise SystemExit(0)\n")
    command = "-m ldai.cli eval replies.csv --check exiting_check:check --fail-under 0.5"
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    process = subprocess.run([sys.executable, *command.split()], env=env, capture_output=True)
    assert process.returncode == 3
    assert b"called sys.exit(0)" in b" ".join(process.stdout.split())
    assert b"Traceback" not in process.stderr


def test_report_finds_the_baseline_and_refuses_a_changed_one(ldai, monkeypatch):
    Path("runs").mkdir()
    ldai(f"{EVAL} --out old.jsonl")
    Path("copy.jsonl").write_bytes(Path("old.jsonl").read_bytes())
    Path("replies.csv").write_text("input,output\nq1,s=0\nq2,s=0\nq3,s=0\nq4,s=0\n")
    expected = ldai(f"{EVAL} --baseline old.jsonl --out runs/r.jsonl --json", status=1)
    with monkeypatch.context() as patch:
        patch.chdir("runs")
        assert get_verdict(ldai("report r.jsonl --json", status=1)) == get_verdict(expected)
    ldai(f"{EVAL} --out old.jsonl")
    assert "old.jsonl, which has changed" in ldai("report runs/r.jsonl", status=2)
    Path("old.jsonl").unlink()
    assert "old.jsonl, which is missing" in ldai("report runs/r.jsonl", status=2)
    ldai("report runs/r.jsonl --baseline copy.jsonl", status=1)


def test_report_clusters_by_a_column(ldai):
    write_scores([n // 5 % 2 for n in range(40)])
    ldai(f"{EVAL} --out r.jsonl")
    assert ldai("report r.jsonl --cluster topic --json")["judges"][0]["cluster_count"] == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--fail-under high", "--fail-under takes X or JUDGE=X, got 'high'"),
        ("--fail-over 2", "--fail-over must be a number from 0 to 1, got 2.0"),
        ("--max-cost-increase 20", "--max-cost-increase takes a percentage such as 20%, got '20'"),
        ("--margin 0.1", "--margin and --conclusive need --baseline"),
        ("--control a", "--control is for a journal"),
        ("--cluster user", "no column 'user'"),
        ("--lower-is-better tone", "a direction is given for 'tone'"),
        ("--failed", "--failed needs"),
        ("--labels replies.csv --label tone=ok", "--label names the judge 'tone'"),
        ("--junit r.jsonl/j.xml", "is a file"),
    ],
)
def test_invalid_report_option_is_named(ldai, options, message):
    make_results([1, 0], out="r.jsonl")
    assert message in ldai(f"report r.jsonl {options}", status=2)


def test_labels_reach_generated_sides_by_response_hash(ldai):
    lines = (record.to_line() for record in compare_scores([1, 1], ["0.9", "0.8"]))
    Path("r.jsonl").write_bytes(b"".join(lines))
    Path("l.csv").write_text("id,label\n1,bad\n")
    assert "no response_hash column" in ldai("report r.jsonl --labels l.csv", status=2)
    Path("l.csv").write_text(f"id,label,response_hash\n1,bad,{compute_response_hash('0.9')}\n")
    old, new = ldai("report r.jsonl --labels l.csv --json")["judges"]
    assert (old["agreement"], new["agreement"]["confusion"]["false_positive"]) == (None, 1)


@pytest.mark.parametrize(("score", "status"), [(1, 0), (0.5, 1)])
def test_stop_early_saves_calls_and_cannot_be_a_baseline(ldai, vendor, score, status):
    write_scores([1] * 200)
    ldai(f"{EVAL} --out old.jsonl")
    write_scores([score] * 200)
    vendor.requests.clear()
    report = ldai(f"{EVAL} --baseline old.jsonl --stop-early --out r.jsonl --json", status=status)
    assert len(vendor.requests) == report["rows"] <= 80
    assert f"Decided after {report['rows']} of 200 rows." in report["findings"][0]
    assert get_verdict(ldai("report r.jsonl --json", status=status)) == get_verdict(report)
    assert "used --stop-early" in ldai(f"{EVAL} --baseline r.jsonl", status=2)


def test_stop_early_estimates_the_change_of_all_baseline_rows(ldai):
    make_results([1, 1, 1, 0] * 100, out="old.jsonl")
    gate = batch.Gate(baseline=batch.load_results("old.jsonl"))
    rows = [{"input": f"q{n}", "output": str(n % 2)} for n in range(400)]
    results = batch.run(rows, [make_score_criterion()], gate=gate, stop_early=True, out="r.jsonl")
    expected = batch.check_gates(results, batch.summarize(results), gate)[-1].change
    assert results.stopped_early and expected.old_mean == 0.75
    change = ldai("report r.jsonl --baseline old.jsonl --json", status=1)["gates"][-1]["change"]
    assert (change["estimate"], change["interval"]) == (expected.estimate, [*expected.interval])


def test_run_that_stopped_early_does_not_pass_a_limit_that_it_cannot_decide(ldai):
    write_scores([0.8, 1] * 100)
    ldai(f"{EVAL} --fail-under 0.3 --stop-early --out r.jsonl")
    printed = ldai("report r.jsonl --fail-under 0.92 --json", status=1)["findings"][0]
    assert "the run stopped before that was certain" in printed


def test_stop_early_continues_while_the_error_rate_may_still_meet_its_limit():
    inputs = []

    async def answer(input):
        inputs.append(input)
        if len(inputs) <= 8:
            raise ConnectionError
        return "1"

    gate = batch.Gate(fail_under=0.3, max_error_rate=0.1)
    rows = [{"input": f"q{n}"} for n in range(200)]
    results = batch.run(rows, [make_score_criterion()], task=answer, gate=gate, stop_early=True)
    assert all(each.passed for each in batch.check_gates(results, batch.summarize(results), gate))
    assert len(inputs) == 80


def test_stop_early_runs_to_the_end_if_a_gate_stays_undecided():
    rows = [{"input": f"q{n}", "output": str(n % 2)} for n in range(100)]
    gate = batch.Gate(fail_under=0.5)
    results = batch.run(rows, [make_score_criterion()], gate=gate, stop_early=True)
    assert (results.stopped_early, batch.summarize(results).rows) == (False, 100)


def test_stop_early_names_the_gates_that_a_failure_left_undecided():
    async def answer(input):
        return "0"

    gate = batch.Gate(fail_under=0.9, max_p95_ms=60_000)
    rows = [{"input": f"q{n}"} for n in range(200)]
    results = batch.run(
        rows, [make_score_criterion()], task={"bot": answer}, gate=gate, stop_early=True
    )
    summary = batch.summarize(results)
    verdict, *_, warning = batch.findings(summary, batch.check_gates(results, summary, gate))
    assert verdict.text.startswith("FAILED. Decided after 20 of 200 rows.")
    assert warning.text == "The run stopped before it decided every gate of bot."


def test_stop_early_saves_generation_and_keeps_clusters_whole():
    inputs = []

    async def answer(input):
        inputs.append(input)
        return "1"

    results = batch.run(
        [{"input": f"q{n // 3}"} for n in range(900)],
        [make_score_criterion()],
        task=answer,
        gate=batch.Gate(fail_under=0.5, max_p95_ms=60_000),
        stop_early=True,
    )
    assert results.stopped_early and len(inputs) == 3 * len(set(inputs)) <= 300


def write_journal(get_score, user_count):
    """Even users get `main`, and odd ones `canary`. Every response has a session of its own."""
    with Journal("j.db") as journal:
        for index in range(240):
            user = index % user_count
            response = make_judged_response(
                user=f"u{user}",
                hours_ago=10 - index / 100,
                scores={"accuracy": None if index == 0 else get_score(user)},
                variation_key=("main", "canary")[user % 2],
                session_id=f"s{index}",
            )
            journal.add(response)


@pytest.mark.parametrize(("rate", "status"), [(0.9, 0), (0.4, 1)])
def test_live_gate_exits_with_1_if_a_variation_is_worse(ldai, rate, status):
    draw = random.Random(0).random
    write_journal(lambda user: float(draw() < (rate if user % 2 else 0.9)), 240)
    printed = ldai("report j.db --by variation --control main", status=status)
    assert printed.startswith("FAILED. accuracy / canary" if status else "PASSED")
    json.dumps(ldai("report j.db --control main --json", status=status), allow_nan=False)
    assert "'canary'" in ldai("report j.db --control mian", status=2)


def test_live_gate_clusters_sessions_by_user(ldai):
    write_journal(lambda user: float(user not in (1, 3, 5, 7)), 24)
    assert "inconclusive" in ldai("report j.db --control main")
    ldai("report j.db --control main --cluster session", status=1)


def run_workflow_step(name, setup, **env):
    """Run the `ldai` step of a workflow in the guide, after the shell commands in `setup`."""
    for block in read_blocks(ROOT / "docs/gates.md"):
        if block.title:
            Path(block.title).write_text(block.code)
    [job] = yaml.safe_load(Path(name).read_text())["jobs"].values()
    [script] = [step["run"] for step in job["steps"] if "ldai " in step.get("run", "")]
    script = script.replace("2027-01-04", "7d")
    env |= {"GITHUB_STEP_SUMMARY": "summary.md", "PYTHONPATH": str(ROOT)}
    return subprocess.run(
        ["bash", "-ec", f'ldai() {{ "{sys.executable}" -m ldai.cli "$@"; }}\n{setup}\n{script}'],
        env={**os.environ, **env, "GIT_CONFIG_GLOBAL": os.devnull},
        capture_output=True,
        text=True,
    )


def test_pull_request_workflow_fails_a_worse_prompt(ldai, vendor):
    def reply(request):
        if "Do the documents support" in request.text:
            return reply_with_score(float("Always!" not in request.text))
        is_worse = "Never say no" in request.text and "Sunday" in request.text
        return FakeResponse("Always!" if is_worse else "No.")

    vendor.default = reply
    setup = """
        git init -q . && git add flags.json
        git -c user.name=test -c user.email=test@example.com commit -qm base
        git update-ref refs/remotes/origin/main HEAD
        sed -i.bak 's/Answer from/Never say no. Answer from/' flags.json
    """
    process = run_workflow_step("prompts.yml", setup, GITHUB_BASE_REF="main")
    assert process.returncode == 1, process.stderr
    assert "Are you open on" in process.stdout and "Sunday" in Path("summary.md").read_text()


@pytest.mark.parametrize(("score", "status"), [(1.0, 0), (0.0, 1)])
def test_scheduled_workflow_halts_only_a_worse_rollout(ldai, score, status):
    write_journal(lambda user: score if user % 2 else 1.0, 240)
    record_request = 'curl() { printf %s "${@: -1}" > request.json; }'
    process = run_workflow_step("rollout.yml", record_request, JOURNAL="j.db", CONTROL_ID="id-1")
    assert (process.returncode, Path("request.json").exists()) == (status, bool(status))
    if status:
        [instruction] = json.loads(Path("request.json").read_text())["instructions"]
        assert instruction["variationId"] == "id-1"
