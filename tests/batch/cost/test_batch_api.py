import asyncio
import json
import os
import signal
from collections import Counter
from pathlib import Path

import pytest
from aiohttp import web

from ldai import AgentJudge, DataError, Panel, batch, rubrics
from ldai.checks import Contains
from ldai.providers import Providers
from ldai.providers._batch_api.clients import BATCH_CLIENTS
from ldai.testing import ScriptedRunner, completion_flag
from tests.batch.cost.conftest import MODELS, ROW_COUNT
from tests.support.batch_api import API_KEY, EXPIRED, build_error, reply_with_embedded_score
from tests.support.command import fork_command
from tests.support.vendor_replies import REPLIES, FakeResponse

EXPECTED_SCORES = [n / 10 for n in range(ROW_COUNT)]
LONG_RUBRIC = "Check each claim against the policy. " * 200


def read_scores(path="out.jsonl"):
    return [record.score for record in batch.load_results(path)]


def count_bodies(bodies):
    return Counter(json.dumps(body) for body in bodies)


def get_batch_sizes(server):
    return [len(each.bodies) for each in server.batches.values()]


def assert_clean(server):
    assert server.stored_resources == []
    assert [path.name for path in Path().glob("out.jsonl.batch*")] == []
    assert len(Path("out.jsonl").read_text().splitlines()) == len(read_scores())


def is_batch_creation(request):
    return request.method == "POST" and request.path.endswith("/batches")


@pytest.mark.parametrize("options", ["", "--judge tone --combine", "--judge tone --repeat 2"])
def test_batch_run_sends_the_bodies_of_a_direct_run_at_half_the_cost(
    run_eval, server, write_flags, options
):
    write_flags(LONG_RUBRIC)
    run_eval(f"--out direct.jsonl {options}")
    direct_bodies, server.direct_bodies = server.direct_bodies, []
    run_eval(f"--batch-api --out out.jsonl {options}")

    probe_count = 2 if "--repeat" in options else 1
    assert len(server.direct_bodies) == probe_count
    assert count_bodies(server.direct_bodies + server.batched_bodies) == count_bodies(direct_bodies)
    assert all("cache_" in json.dumps(body) for body in server.batched_bodies)
    direct, batched = (list(batch.load_results(name)) for name in ("direct.jsonl", "out.jsonl"))
    assert [(r.score, r.judge_hash) for r in batched] == [(r.score, r.judge_hash) for r in direct]
    assert batched[0].cost_usd == direct[0].cost_usd > 0
    assert batched[-1].cost_usd == pytest.approx(direct[-1].cost_usd / 2)
    assert_clean(server)


def test_batched_results_are_reused_by_either_kind_of_run(run_eval, server):
    run_eval()
    run_eval()
    run_eval("--out out.jsonl")
    assert (len(server.direct_bodies), get_batch_sizes(server)) == (1, [ROW_COUNT - 1])
    assert read_scores() == EXPECTED_SCORES


def test_progress_names_the_batch_on_stderr(run_eval, server, route):
    server.polls_until_end = 3
    result = run_eval("--batch-api --out out.jsonl --json")
    [batch_id] = server.batches
    assert result.stderr.count(f"{route} batch {batch_id}: in_progress, 0 of 5") == 1
    assert "5 of 5" in result.stderr and "no score" not in result.stderr
    assert json.loads(result.stdout)["judges"]


@pytest.mark.parametrize("kill_signal", [signal.SIGKILL, signal.SIGINT])
def test_rerun_after_a_signal_at_each_request_pays_for_each_row_once(run_eval, server, kill_signal):
    steps, process_ids = [], []
    server.intercept = lambda phase, request: steps.append((phase, request))
    run_eval()
    # The first two steps are the direct call, whose reply a killed process cannot store.
    step_numbers = [
        number
        for number, (phase, request) in enumerate(steps[2:], 3)
        if (phase == "after" and kill_signal == signal.SIGKILL) or is_batch_creation(request)
    ]

    def kill_at_step(phase, request):
        steps.append(phase)
        if len(steps) != step_number:
            return None
        os.kill(process_ids[-1], kill_signal)
        return web.Response(status=500)

    server.intercept = kill_at_step
    command = "eval rows.csv --flags flags.json --judge accuracy --batch-api --out out.jsonl"
    with fork_command(command) as run_command:
        for step_number in step_numbers:
            Path("out.jsonl").unlink()
            for history in (server.direct_bodies, server.batches, steps):
                history.clear()
            assert run_command(process_ids.append) in (-signal.SIGKILL, 130)
            run_eval()
            sent_bodies = count_bodies(server.direct_bodies + server.batched_bodies)
            assert list(sent_bodies.values()) == [1] * ROW_COUNT, step_number
            assert read_scores() == EXPECTED_SCORES
            assert_clean(server)


def test_lost_submission_response_finds_its_batch_among_others(run_eval, server, route):
    format = "anthropic" if route == "anthropic" else "responses"
    other_batch_ids = []

    def lose_response(phase, request):
        if phase == "after" and is_batch_creation(request):
            [own] = server.batches.values()
            items = [(f"other-{n}", body) for n, body in enumerate(own.bodies.values())]
            other_batch_ids.append(server.add_batch(format, items)["id"])
            return web.Response(status=504)
        return None

    server.intercept = lose_response
    run_eval()
    assert read_scores() == EXPECTED_SCORES
    assert len(server.batches) == 2
    assert server.stored_resources == (other_batch_ids if route == "anthropic" else [])


def stop_while_polling(run_eval, server, status=401):
    def refuse_polls(phase, request):
        if request.method == "GET":
            return web.json_response({"error": {"message": f"Bad key {API_KEY}"}}, status=status)
        return None

    server.intercept = refuse_polls
    result = run_eval(exit_code=3)
    server.intercept = lambda phase, request: None
    return result


@pytest.mark.parametrize("status", [401, 404])
def test_failed_poll_keeps_the_batch_id_and_refuses_a_direct_run(run_eval, server, status):
    result = stop_while_polling(run_eval, server, status)
    [batch_id] = server.batches
    assert batch_id in Path("out.jsonl").read_text()
    assert API_KEY not in result.output + Path("out.jsonl").read_text()
    assert "--batch-api" in run_eval("--out out.jsonl", exit_code=2).stderr
    run_eval()
    assert (len(server.direct_bodies), len(server.batches)) == (1, 1)
    assert read_scores() == EXPECTED_SCORES


def test_unused_responses_are_stored_for_a_later_run(run_eval, server, write_flags):
    stop_while_polling(run_eval, server)
    write_flags("An edited rubric.")
    run_eval()
    assert server.stored_resources == []
    write_flags()
    run_eval()
    assert (len(server.direct_bodies), get_batch_sizes(server)) == (2, [5, 5])
    assert read_scores() == EXPECTED_SCORES
    assert_clean(server)


def test_dry_run_excludes_submitted_and_downloaded_requests(run_eval, server, write_flags):
    def estimate_work():
        [estimate] = json.loads(run_eval(f"{options} --json").stdout)["judges"]
        return estimate["reused"], estimate["submitted"], estimate["calls"]

    options = "--batch-api --out out.jsonl --dry-run"
    stop_while_polling(run_eval, server)
    assert estimate_work() == (1, 5, 0)
    assert "5 results in submitted batches" in " ".join(run_eval(options).stdout.split())
    with Path("rows.csv").open("a") as file:
        file.write("q6,s=0.6 \n")
    assert estimate_work() == (1, 5, 1)
    write_flags("An edited rubric.")
    assert estimate_work() == (0, 0, 7)
    run_eval()  # It downloads the first rubric's responses.
    write_flags()
    assert estimate_work() == (1, 5, 1)


def test_transient_poll_failure_is_retried(run_eval, server):
    failures = [web.Response(status=503)]
    server.intercept = lambda _, request: (
        failures.pop() if failures and request.method == "GET" else None
    )
    run_eval()
    assert (failures, read_scores()) == ([], EXPECTED_SCORES)


def test_interrupted_download_is_retried(run_eval, server):
    class TruncatedResponse(web.StreamResponse):
        async def write_eof(self, data=b""):
            await self.write(b'{"custom_id": ')
            requests[0].transport.close()

    def truncate_first_download(phase, request):
        if not requests and request.path.endswith(("/content", "/results")):
            requests.append(request)
            return TruncatedResponse(headers={"Content-Length": "1000"})
        return None

    requests, server.intercept = [], truncate_first_download
    run_eval()
    assert (len(requests), get_batch_sizes(server), read_scores()) == (1, [5], EXPECTED_SCORES)


def test_only_expired_and_failed_items_are_sent_again(run_eval, server):
    failures = {"s=0.2": EXPIRED, "s=0.4": build_error(500, "Overloaded")}

    def build_reply(format, body):
        key = next((key for key in failures if key in json.dumps(body)), None)
        return failures.pop(key) if key else reply_with_embedded_score(format, body)

    server.reply_in_batch = build_reply
    run_eval()
    assert (len(server.direct_bodies), get_batch_sizes(server)) == (1, [5, 2])
    assert read_scores() == EXPECTED_SCORES
    assert_clean(server)


@pytest.mark.parametrize(
    ("failure", "batch_sizes", "cause"),
    [(EXPIRED, [5, 1, 1], "server"), (build_error(400, "prompt is too long"), [5], "request")],
)
def test_item_that_keeps_failing_is_an_error_and_no_score(
    run_eval, server, failure, batch_sizes, cause
):
    server.reply_in_batch = lambda format, body: (
        failure if "s=0.3" in json.dumps(body) else reply_with_embedded_score(format, body)
    )
    run_eval(exit_code=3)
    assert get_batch_sizes(server) == batch_sizes
    [failed] = [record for record in batch.load_results("out.jsonl") if record.score is None]
    assert (failed.row, failed.error_cause) == (4, cause)
    assert_clean(server)


def test_refused_parameter_is_found_by_the_direct_call(run_eval, server, write_flags):
    write_flags(parameters={"temperature": 0})
    server.reply = lambda format, body: (
        build_error(400, "Unsupported parameter: 'temperature' is not supported with this model")
        if "temperature" in body
        else reply_with_embedded_score(format, body)
    )
    stop_while_polling(run_eval, server)
    run_eval()  # It has not learned the fallback, and must still recognize the responses.
    assert ["temperature" in body for body in server.direct_bodies] == [True, False]
    assert ["temperature" in body for body in server.batched_bodies] == [False] * 5
    assert read_scores() == EXPECTED_SCORES


def test_invalid_parameter_stops_the_run_before_any_batch(run_eval, server):
    server.reply = lambda format, body: build_error(400, "top_p must be at most 1")
    assert "top_p must be at most 1" in " ".join(run_eval(exit_code=3).output.split())
    assert (len(server.direct_bodies), server.batches) == (3, {})


def test_prose_reply_is_retried_in_the_next_output_mode(run_eval, server):
    def build_reply(format, body):
        if "tools" in body:
            call = ("submit_verdict", {"explanation": "Fine.", "score": 0.3})
            return 200, REPLIES[format](FakeResponse(calls=[call]))
        if "s=0.3" in json.dumps(body):
            return 200, REPLIES[format](FakeResponse("It looks fine to me."))
        return reply_with_embedded_score(format, body)

    server.reply_in_batch = build_reply
    run_eval()
    assert (get_batch_sizes(server), read_scores()) == ([5, 1], EXPECTED_SCORES)
    costs = [record.cost_usd for record in batch.load_results("out.jsonl")]
    assert costs[3] == pytest.approx(2 * costs[2])


def test_cost_of_a_row_that_fails_in_every_output_mode_counts_each_reply_once(run_eval, server):
    server.reply_in_batch = lambda format, body: (
        (200, REPLIES[format](FakeResponse("It looks fine to me.")))
        if "s=0.3" in json.dumps(body)
        else reply_with_embedded_score(format, body)
    )
    run_eval(exit_code=3)
    costs = [record.cost_usd for record in batch.load_results("out.jsonl")]
    assert (get_batch_sizes(server), costs[3]) == ([5, 1, 1], pytest.approx(3 * costs[2]))


@pytest.mark.parametrize("limit", ["MAX_ITEMS", "MAX_BYTES"])
def test_requests_are_split_at_the_vendor_limit(
    run_eval, server, write_flags, route, monkeypatch, limit
):
    write_flags(LONG_RUBRIC)
    value = 2 if limit == "MAX_ITEMS" else 3 * len(LONG_RUBRIC)
    monkeypatch.setattr(BATCH_CLIENTS[route], limit, value)
    run_eval()
    assert (get_batch_sizes(server), read_scores()) == ([2, 2, 1], EXPECTED_SCORES)


@pytest.mark.parametrize("route", ["openai"])
def test_batch_over_the_enqueued_token_quota_is_sent_in_smaller_rounds(run_eval, server):
    server.max_enqueued_items = 2
    run_eval()
    assert (get_batch_sizes(server), read_scores()) == ([5, 2, 2, 1], EXPECTED_SCORES)
    assert_clean(server)


def test_cancelled_batch_keeps_its_results_and_is_not_sent_again(run_eval, server):
    server.is_cancelling = True
    server.reply_in_batch = lambda format, body: (
        reply_with_embedded_score(format, body) if "s=0.1" in json.dumps(body) else EXPIRED
    )
    assert "cancelled" in run_eval(exit_code=3).output
    assert (get_batch_sizes(server), read_scores()) == ([5], [0, 0.1])


def test_rejected_submission_stops_the_run_and_deletes_the_upload(run_eval, server):
    error = {"error": {"message": "Batches are disabled"}}
    server.intercept = lambda _, request: (
        web.json_response(error, status=403) if is_batch_creation(request) else None
    )
    assert "Batches are disabled" in " ".join(run_eval(exit_code=3).output.split())
    assert server.stored_resources == []
    run_eval("--out out.jsonl")


@pytest.mark.parametrize("route", ["openai"])
@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ("--batch-api", "--out"),
        ("--batch-api --out out.jsonl --model ollama:qwen", "'ollama'"),
        ("--batch-api --out out.jsonl --dry-run --model ollama:qwen", "'ollama'"),
        ("--batch-api --out out.jsonl --stop-early --fail-under 0.5", "--stop-early"),
    ],
)
def test_command_that_cannot_be_batched_is_refused_before_any_call(
    run_eval, server, options, expected_text
):
    assert expected_text in run_eval(options, exit_code=2).stderr
    assert (server.direct_bodies, server.batches) == ([], {})


def test_custom_runner_and_agent_judge_are_refused_before_any_call(server, kit):
    with Providers() as providers:
        hosted = rubrics.Rubric("Right?").judge("openai:gpt-6-luna", runner_factory=providers)
        scripted = kit.ai.create_judge("accuracy", kit.context, runner=ScriptedRunner(0.5))
        agent = AgentJudge(hosted.config, runner_factory=providers)
        for criterion in (scripted, Panel([hosted, scripted]), agent):
            with pytest.raises(DataError, match="cannot use the batch API"):
                batch.run(batch.DataFile("rows.csv"), [criterion], out="out.jsonl", batch_api=True)
    assert server.direct_bodies == []


def test_panel_across_vendors_and_a_check_run_from_async_code(server):
    async def run():
        async with Providers() as providers:
            models = [f"{route}:{name}" for route, name in MODELS.items()]
            rubric = rubrics.Rubric("Right?")
            judges = [rubric.judge(m, runner_factory=providers) for m in (*models, models[0])]
            criteria = [Panel(judges, quorum=1), Contains("s=0.1")]
            rows = batch.DataFile("rows.csv")
            return await batch.run_async(rows, criteria, out="out.jsonl", batch_api=True)

    records = list(asyncio.run(run()))
    assert [r.score for r in records if r.judge == "panel"] == EXPECTED_SCORES
    assert sum(r.score for r in records if r.judge != "panel") == 1
    assert (len(server.direct_bodies), sorted(get_batch_sizes(server))) == (3, [5, 10])


@pytest.mark.parametrize("route", ["openai"])
def test_generated_responses_are_direct_calls_that_a_resumed_run_reuses(run_eval, server):
    flags = json.loads(Path("flags.json").read_text())
    flags["flagValues"]["bot"] = completion_flag(provider="openai", model="gpt-6.1-terra")
    Path("flags.json").write_text(json.dumps(flags))
    server.reply = lambda format, body: (
        (200, REPLIES[format](FakeResponse(f"s=0.5 in call {len(server.direct_bodies)}")))
        if body["model"] == "gpt-6.1-terra"
        else reply_with_embedded_score(format, body)
    )
    options = "--generate bot --batch-api --out out.jsonl"
    server.intercept = lambda _, request: (
        web.Response(status=401) if request.method == "GET" else None
    )
    run_eval(options, exit_code=3)
    server.intercept = lambda phase, request: None
    run_eval(options)
    assert (len(server.direct_bodies), get_batch_sizes(server)) == (ROW_COUNT + 1, [5])
    assert read_scores() == [0.5] * ROW_COUNT
