"""A run uses only the public contract of criteria, so a user's own has every feature."""

import json
import shutil

import pytest

from examples.cascade import Cascade
from ldai import DataError, Panel, RunError, RunnerResult, TokenUsage, batch
from ldai.checks import Contains
from ldai.models import LDAIMetrics
from ldai.providers import Providers
from ldai.testing import AsyncScriptedRunner, Kit, judge_flag
from tests.stored.test_release_0_1_0 import FLAGS, STORED
from tests.support.vendor import reply_with_error, reply_with_score

ROWS = [{"input": f"q{n}", "output": f"a{n}", "expected": "a0", "topic": "sums"} for n in range(4)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def judges_by_key(vendor, monkeypatch):
    """Judges on the fake vendor, by key, whose models have list prices."""
    for name, value in vendor.env().items():
        monkeypatch.setenv(name, value)
    flags = {
        "gpt": judge_flag(provider="OpenAI", model="gpt-5"),
        "mini": judge_flag(provider="OpenAI", model="gpt-5-mini"),
        "claude": judge_flag(provider="Anthropic", model="claude-sonnet-5"),
    }
    with Kit(flags, runner_factory=Providers()) as kit:
        yield {key: kit.ai.create_judge(key, kit.context) for key in flags}


def test_cascade_is_estimated_priced_and_reused(judges_by_key, vendor, out):
    cascade = Cascade(judges_by_key["gpt"])
    [estimate] = batch.estimate(ROWS, [cascade], out=out)
    assert (estimate.calls, estimate.cost_usd > 0) == (4, True)
    results = batch.run(ROWS, [cascade], out=out)
    assert [(r.score, r.cost_usd > 0) for r in results] == [(1, False), *[(0.75, True)] * 3]
    assert (batch.run(ROWS, [cascade], out=out).reused, len(vendor.requests)) == (4, 3)
    assert batch.estimate(ROWS, [cascade], out=out)[0].calls == 0


def test_panel_cost_is_the_sum_of_its_judges(judges_by_key):
    panel, judges = Panel(judges_by_key.values()), list(judges_by_key.values())
    [estimate] = batch.estimate(ROWS, [panel])
    assert estimate.calls == 3 * len(ROWS)
    assert estimate.cost_usd == pytest.approx(sum(e.cost_usd for e in batch.estimate(ROWS, judges)))
    together, *separate = batch.run(ROWS[:1], [panel, *judges])
    assert together.cost_usd == pytest.approx(sum(record.cost_usd for record in separate))


@pytest.mark.parametrize("compose", [lambda j: Cascade(j["claude"]), lambda j: Panel(j.values())])
def test_auth_error_of_one_member_stops_the_run_without_a_score(
    judges_by_key, vendor, compose, out
):
    vendor.default = lambda received: (
        reply_with_error("Bad key.", 401) if "claude" in received.text else reply_with_score(1)
    )
    criteria = [compose(judges_by_key)]
    results = batch.run(ROWS[1:], criteria, concurrency=1, out=out)
    assert [record.score for record in results] == [None]
    assert "Bad key" in results.stopped and batch.load_results(out).stopped == results.stopped
    vendor.default = reply_with_score(1)
    assert batch.run(ROWS[1:], criteria, out=out).reused == 0
    assert batch.load_results(out).finished


@pytest.mark.parametrize("cause", ["auth", "quota", "model", "unavailable", "timeout"])
def test_fatal_error_causes_stop_the_run(make_judge, cause):
    judge = make_judge(AsyncScriptedRunner(RunError("No.", cause)))
    assert batch.run(ROWS, [judge], concurrency=1).finished is (cause == "timeout")


def test_reuse_depends_only_on_columns_in_the_rubric(kit, out):
    kit.set_flag("accuracy", judge_flag("Is it about {{topic}}?"))
    judge = kit.ai.create_judge("accuracy", kit.context, runner=lambda _: AsyncScriptedRunner(1))
    batch.run(ROWS, [judge], out=out)
    results = batch.run([{**row, "team": "web", "label": 1} for row in ROWS], [judge], out=out)
    assert results.reused == 4
    assert [(r.columns["team"], r.label) for r in batch.load_results(out)] == [("web", 1)] * 4
    for change in ({"topic": "maps"}, {"documents": ["New."]}, {"expected": ["a0", "a1"]}):
        assert batch.run([{**ROWS[0], **change}, *ROWS[1:]], [judge], out=out).reused == 3


def test_unscorable_row_is_rejected_before_any_call(kit, out):
    kit.set_flag("accuracy", judge_flag("Is it about {{topic}}?"))
    runner = AsyncScriptedRunner(1)
    judge = kit.ai.create_judge("accuracy", kit.context, runner=lambda _: runner)
    with pytest.raises(DataError, match=r"row 5: .*\{\{topic\}\}"):
        batch.run([*ROWS, {"input": "q", "output": "a"}], [judge], out=out)
    assert (runner.calls, out.exists()) == ([], False)


def test_a_runner_without_a_fingerprint_is_never_reused(make_judge, out):
    def run_judge(input, output_type):
        return RunnerResult('{"score": 1}', LDAIMetrics(True))

    assert [batch.run(ROWS, [make_judge(run_judge)], out=out).reused for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("options", "change", "calls"),
    [({}, {}, 0), ({"scale": [0, 1]}, {}, 4), ({}, {"documents": "A passage."}, 4)],
)
def test_version_1_is_not_reused_for_another_request(
    judges_by_key, vendor, out, options, change, calls
):
    shutil.copy(STORED / "results.jsonl", out)
    rows = map(json.loads, (STORED / "replies.jsonl").read_text(encoding="utf-8").splitlines())
    vendor.default = reply_with_score(1)
    with Kit(FLAGS, runner_factory=Providers()) as kit:
        judge = kit.ai.create_judge("accuracy", kit.context, **options)
        results = batch.run([{**row, **change} for row in rows], [judge], out=out)
    assert len(vendor.requests) == calls
    assert max(record.output_length for record in results) > 1000


def test_no_event_is_sent(kit, make_judge, scripted):
    judge = make_judge(scripted(1))
    before = len(kit.events)
    batch.run(ROWS, [judge], task=lambda question: judge.config.create_tracker().track_success())
    batch.run(ROWS, [judge])
    assert len(kit.events) == before


def test_repeats_resume_and_do_not_count_as_rows(make_judge, out):
    runner = AsyncScriptedRunner(1, 0, 1)
    criteria = [make_judge(runner)]
    batch.run(ROWS, criteria, out=out, repeat=2, concurrency=1)
    assert batch.estimate(ROWS, criteria, out=out, repeat=3)[0].calls == 4
    assert batch.run(ROWS, criteria, out=out, repeat=3).reused == 8
    results = batch.load_results(out)
    assert [(r.row, r.repeat, r.score) for r in results][:3] == [(1, 0, 1), (1, 1, 0), (1, 2, 1)]
    assert (results.planned_rows, batch.summarize(results).rows) == (4, 4)
    assert [len(list(batch.run(ROWS, criteria, out=out, repeat=n))) for n in (1, 3)] == [4, 12]
    assert len(runner.calls) == 12


@pytest.mark.parametrize(
    ("route", "model"),
    [("openai", "gpt-6-luna"), ("litellm", "gpt-6-luna"), ("litellm", "openai/gpt-6-luna")],
)
def test_cost_includes_cached_tokens_on_any_route(kit, route, model):
    from genai_prices import Usage, calc_price

    kit.set_flag("accuracy", judge_flag(provider=route, model=model))
    tokens = TokenUsage(5100, 5000, 100, cached=3000, cache_write=1500)
    runner = AsyncScriptedRunner(1, tokens=tokens)
    [record] = batch.run(ROWS[:1], [kit.ai.create_judge("accuracy", kit.context, runner=runner)])
    usage = Usage(
        input_tokens=5000, output_tokens=100, cache_read_tokens=3000, cache_write_tokens=1500
    )
    assert record.cost_usd == pytest.approx(float(calc_price(usage, "gpt-6-luna").total_price))


def test_estimate_counts_one_cache_write_for_a_long_rubric(kit):
    kit.set_flag("accuracy", judge_flag("word " * 4000, provider="openai", model="gpt-6-luna"))
    judge = kit.ai.create_judge("accuracy", kit.context, runner=AsyncScriptedRunner(1))
    [estimate] = batch.estimate(ROWS, [judge, Contains("a")])
    assert estimate.cached_tokens == 3 * estimate.cache_write_tokens > 15_000
