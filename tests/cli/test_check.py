import json
from pathlib import Path

from ldai.testing import agent_flag, completion_flag, judge_flag


def run_check(ldai, flags, status):
    Path("flags.json").write_text(json.dumps({"flagValues": flags}))
    return ldai("check --flags flags.json --no-routes", status=status).splitlines()


def test_check_prints_each_judges_scale_and_direction(ldai):
    flags = {
        "plain": judge_flag(),
        "stated": judge_flag("Rate from 1 to 5, using {{documents}}, {{policy}} and {{input}}."),
        "toxic": judge_flag(metric_key="$ld:ai:judge:toxicity"),
    }
    assert run_check(ldai, flags, 0)[:3] == [
        "plain: ok. Its score is a number from 0 to 1, and higher is better (assumed).",
        "stated: ok. Its score is a whole number from 1 to 5, as its rubric states, and higher is "
        "better (assumed). Each sample must fill {{documents}}, {{policy}}.",
        "toxic: ok. Its score is a number from 0 to 1, and lower is better.",
    ]


def test_check_reports_unsupported_fields(ldai):
    flags = {
        "format": judge_flag(outputFormat={"type": "object"}),
        "skilled": agent_flag(skills=[{"key": "refunds"}]),
        "hosted": judge_flag(classifiers=[{"key": "c"}]),
        "ambiguous": judge_flag("Choose (A) or (B)."),
    }
    lines = run_check(ldai, flags, 1)
    words = ["outputFormat", "skills", "classifiers", "lettered options", "4 of 4"]
    assert all(word in line for word, line in zip(words, lines, strict=True))


def test_unsupported_field_logs_one_warning(kit, caplog):
    kit.set_flag("skilled", agent_flag(skills=[{"key": "refunds"}]))
    assert all(kit.ai.agent_config("skilled", kit.context).enabled for _ in range(3))
    assert caplog.text.count("skills") == 1


def test_check_reports_metric_keys_that_launchdarkly_rejects(ldai):
    flags = {
        "bot": completion_flag(judges={"first": 1, "second": 1}),
        "bare": judge_flag(metric_key="accuracy"),
        "first": judge_flag(),
        "second": judge_flag(),
    }
    bot, bare, *_ = run_check(ldai, flags, 1)
    assert "2 of its judges share '$ld:ai:judge:accuracy'" in bot
    assert "'accuracy'" in bare and "prefix $ld:ai:judge:" in bare


def test_check_reports_an_invalid_schema(ldai):
    [line, _] = run_check(ldai, {"bot": completion_flag(outputFormat={"type": "text"})}, 1)
    assert "outputFormat: invalid JSON Schema" in line
