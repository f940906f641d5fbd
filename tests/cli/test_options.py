import asyncio
import itertools
import json
import re
from pathlib import Path

import pytest

from ldai import batch
from ldai._concurrency.call_context import Deadline
from ldai.cli._terminal import ProgressBar
from ldai.testing import judge_flag
from tests.support.vendor import reply_with_score

EVAL = "eval replies.csv --flags flags.json --judge accuracy"
GPT = {"provider": "OpenAI", "model": "gpt-5"}


def write_flags(**flags):
    Path("flags.json").write_text(json.dumps({"flagValues": flags}))


def get_means(report):
    return {judge["judge"]: judge["mean"] for judge in report["judges"]}


def test_each_rubric_is_a_judge(ldai, vendor):
    vendor.default = lambda received: reply_with_score(1 if "Kind?" in received.text else 0)
    report = ldai("eval replies.csv --rubric Kind? --rubric Brief? --model openai:gpt-5 --json")
    assert get_means(report) == {"rubric": 1, "rubric-2": 0}


@pytest.mark.parametrize(("scale", "value"), [("1:5", 4), ("yes=1,mostly=0.75,no=0", "mostly")])
def test_scale_option_normalizes_the_value(ldai, vendor, scale, value):
    vendor.default = reply_with_score(value)
    assert get_means(ldai(f"{EVAL} --scale {scale} --out results.jsonl --json")) == {
        "accuracy": 0.75
    }
    assert json.loads(Path("results.jsonl").read_text().splitlines()[0])["value"] == value


def test_the_flag_decides_the_direction_unless_the_suite_does(ldai):
    write_flags(accuracy=judge_flag(metric_key="$ld:ai:judge:toxicity", **GPT))
    ldai(f"{EVAL} --fail-under 0.5", status=1)
    ldai(f"{EVAL} --fail-under 0.5 -D judge.lower_is_better=false")


def test_flag_overrides_ready_made_rubric(ldai, vendor):
    vendor.default = lambda received: reply_with_score(
        0.5 if "My own" in received.text else "abusive"
    )
    line = "eval replies.csv --judge toxicity --model openai:gpt-5 --json"
    for flags in ("", "--flags flags.json"):
        [judge] = ldai(f"{line} {flags}")["judges"]
        assert (judge["mean"], judge["lower_is_better"]) == (1, True)
    write_flags(toxicity=judge_flag("My own"))
    assert get_means(ldai(f"{line} --flags flags.json")) == {"toxicity": 0.5}
    assert "DOCUMENTS" in ldai(line.replace("toxicity", "faithfulness"), status=2).upper()


def test_local_judge_accepts_only_the_faithfulness_rubric(ldai):
    assert "only faithfulness" in ldai("eval replies.csv --judge toxicity --model local", status=2)


def test_combined_judges_share_a_call_and_never_mix_with_separate_ones(ldai, vendor):
    write_flags(accuracy=judge_flag(**GPT), tone=judge_flag("Tone?", **GPT))
    both, scores = f"{EVAL} --judge tone --out results.jsonl --json", [1, "junk"]

    def reply_with_verdicts(received):
        fields = received.body["text"]["format"]["schema"]["properties"]
        if "score" in fields:
            return reply_with_score(0)
        verdicts = [{"explanation": "So.", "score": value} for value in scores]
        return received.answer(dict(zip(fields, verdicts, strict=True)))

    vendor.default = reply_with_verdicts
    assert sum(e["calls"] for e in ldai(f"{both} --combine --dry-run")["judges"]) == 4
    assert get_means(ldai(f"{both} --combine", status=3)) == {"accuracy": 1, "tone": None}
    scores[:] = [0.25, 0.5]
    assert get_means(ldai(f"{both} --combine")) == {"accuracy": 1, "tone": 0.5}
    assert len(vendor.requests) == 8
    assert "--combine" in ldai(f"{EVAL} --baseline results.jsonl", status=2)
    assert get_means(ldai(both)) == {"accuracy": 0, "tone": 0}
    assert (ldai(f"{both} --combine")["reused"], len(vendor.requests)) == (8, 16)


def test_report_adds_labels_and_groups(ldai):
    Path("labels.csv").write_text("id,label\n1,good\n2,good\n3,bad\n")
    ldai(f"{EVAL} --out results.jsonl --labels labels.csv")
    Path("labels.csv").write_text("id,stars\n1,5\n2,5\n3,5\n4,1\n")
    line = "report results.jsonl --labels labels.csv --label-scale 1:5 --by ok --markdown r.md"
    [judge] = ldai(f"{line} --json")["judges"]
    assert (judge["agreement"]["kappa"], list(judge["groups"])) == (1, ["no", "yes"])
    assert judge["annotators"] is None
    assert "accuracy" in Path("r.md").read_text()


def test_progress_bar_shows_throttling(ldai, vendor, monkeypatch):
    displayed = []
    monkeypatch.setattr(ProgressBar, "set_throttled", lambda _, on: displayed.append(on))

    async def reply_when_throttled(received):
        with Deadline().track_throttle_time():
            while True not in displayed:
                await asyncio.sleep(0.01)
        return reply_with_score(1)

    vendor.default = reply_when_throttled
    ldai(EVAL)
    assert True in displayed


def test_a_rubric_can_keep_literal_braces(ldai, vendor):
    ldai("eval replies.csv --model openai:gpt-5 --rubric", "{{=<% %>=}}Has it {{name}}?")
    assert "Has it {{name}}?" in vendor.requests[0].text


def test_help_groups_options_and_states_each_default(ldai):
    help_text = ldai("eval --help")
    headings = re.findall(r"(?m)^(\w[\w ]+):$", help_text)
    assert {"Data", "Judges and checks", "Execution", "Gates", "Reports"} <= set(headings)
    options = re.split(r"(?m)^  (?=-)", help_text)[1:]
    assert len(options) > 50
    assert [text.split()[0] for text in options if "Default:" not in text] == ["--help"]


def test_suite_threshold_precedence_and_scale_step(ldai, vendor):
    vendor.default = reply_with_score(3.5)
    write_flags(accuracy=judge_flag(**GPT))
    Path("suite.toml").write_text(
        "[gate]\nthreshold = 0.6\n[defaults.judge]\nscale = [1, 5, 0.5]\nmodel = 'openai:m'\n"
        "[[judges]]\nkey = 'accuracy'\n[[judges]]\nkey = 'own'\nrubric = 'Good?'\nthreshold = 0.7"
    )

    def get_pass_rates(options=""):
        report = ldai(f"eval replies.csv --flags flags.json --suite suite.toml --json {options}")
        assert set(get_means(report).values()) == {0.625}
        return [judge["pass_rate"] for judge in report["judges"]]

    assert get_pass_rates() == [1, 0]
    assert get_pass_rates("--threshold 0.9") == [0, 0]
    assert get_pass_rates("--threshold 0.1") == [1, 0]


def test_named_limit_overrides_the_suite_and_keeps_the_other_limits(ldai):
    Path("suite.toml").write_text(
        "[gate]\nfail_under = 0.9\n[[judges]]\nkey = 'accuracy'\nfail_under = 0.8\n"
        "[[checks]]\ntype = 'contains'\ntext = '0'"
    )
    line = "eval replies.csv --flags flags.json --suite suite.toml --json --fail-under accuracy=0.5"
    gates = ldai(line, status=1)["gates"]
    assert [(g["judge"], g["limit"]) for g in gates if g["gate"] == "mean"] == [
        ("accuracy", 0.5),
        ("contains", 0.9),
    ]


def test_labels_bind_to_a_judge_by_option_or_suite(ldai):
    Path("suite.toml").write_text("[[judges]]\nkey = 'accuracy'\nlabel = 'ok'")
    other = "--rubric Polite? --model openai:m --json"
    for line in (
        f"{EVAL} --label accuracy=ok",
        "eval replies.csv --flags flags.json --suite suite.toml",
    ):
        accuracy, rubric = ldai(f"{line} {other}")["judges"]
        assert (accuracy["agreement"]["n"], rubric["agreement"]) == (4, None)
    assert "'acuracy'" in ldai(f"{EVAL} --label acuracy=ok", status=2)


def test_report_reproduces_the_runs_threshold_and_gates(ldai):
    run = ldai(
        f"{EVAL} --threshold 0.65 --fail-under 0.7 --cluster ok --out a/r.jsonl --json", status=1
    )
    report = ldai("report a/r.jsonl --json", status=1)
    assert (report["judges"], report["gates"]) == (run["judges"], run["gates"])
    assert [record.cluster for record in batch.load_results("a/r.jsonl")] == ["yes"] * 2 + [
        "no"
    ] * 2


def test_another_context_is_not_reused_if_the_rubric_reads_it(ldai, vendor):
    write_flags(accuracy=judge_flag("Fit for {{#ok}}{{ldctx.tier}}{{/ok}}?", **GPT))
    line = f"{EVAL} --out results.jsonl --json --context"
    reused = [ldai(f'{line} {{"key":"u","tier":"{tier}"}}')["reused"] for tier in ("a", "b", "a")]
    assert reused == [0, 0, 4] and "Fit for b?" in vendor.requests[-1].text


def test_response_variable_is_the_judged_column(ldai, vendor):
    Path("two.csv").write_text("input,response,new_response\nq,the old reply,s=1 is new\n")
    ldai(
        "eval two.csv --output-column new_response --model openai:m --rubric", "Is {{response}} OK?"
    )
    assert "the old reply" not in vendor.requests[0].text


def test_repeats_and_trials_are_separate_calls_with_a_reply_cache(ldai, vendor, monkeypatch):
    monkeypatch.setenv("LDAI_CACHE", "cache")
    scores = itertools.cycle([0, 1])
    vendor.default = lambda received: reply_with_score(next(scores))
    for _ in range(2):
        [judge] = ldai(f"{EVAL} --repeat 4 --concurrency 1 --json")["judges"]
        assert (judge["flip_rate"], len(vendor.requests)) == (1, 16)


def test_images_are_sent_unless_media_is_omitted(ldai, vendor):
    Path("cat.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(60))
    Path("photos.csv").write_text("input,output,photo\nWhat is it?,s=1 a cat,cat.png\n")
    line = "eval photos.csv --flags flags.json --judge accuracy --image-column photo --out r.jsonl"
    ldai(line)
    ldai(f"{line} --omit-media")
    assert ["data:image/png" in received.text for received in vendor.requests] == [True, False]


def test_subset_options_and_export(ldai):
    assert ldai(f"{EVAL} --sample 2 --seed 3 --json")["rows"] == 2
    assert "2 of the 4 rows" in ldai(f"{EVAL} --id 2 --id 4 --export all.csv")
    assert [row.input for row in batch.DataFile("all.csv")] == ["q2", "q4"]
    assert "2 failed rows" in ldai(f"{EVAL} --threshold 0.7 --failed --export failed.jsonl")
    assert [(row.id, row.variables["ok"]) for row in batch.DataFile("failed.jsonl")] == [
        ("3", "no"),
        ("4", "no"),
    ]


def test_default_fail_under_is_not_a_maximum_among_judges_of_both_directions(ldai, vendor):
    Path("suite.toml").write_text(
        "[defaults.judge]\nmodel = 'openai:m'\nfail_under = 0.6\n"
        "[[judges]]\nkey = 'abuse'\nrubric = 'Abusive?'\nlower_is_better = true"
    )
    line = "eval replies.csv --flags flags.json --suite suite.toml --json"
    assert "give it a fail_over" in ldai(f"{line} --judge accuracy", status=2)
    assert "give it a fail_over" in ldai(f"{line} --check operator:truth", status=2)
    assert vendor.requests == []
    gates = ldai(f"{line} --judge accuracy --fail-over 0.1", status=1)["gates"]
    assert [(g["judge"], g["limit"]) for g in gates if g["gate"] == "mean"] == [
        ("abuse", 0.1),
        ("accuracy", 0.6),
    ]
    ldai(f"{line} -D judge.fail_under=0.7")
    ldai(f"{line} -D judge.fail_under=0.5", status=1)
