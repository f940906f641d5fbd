import csv
import json
import os
import re
import signal
from collections import Counter
from pathlib import Path

import pytest
from aiohttp import web
from typer.testing import CliRunner

from ldai.cli._app import app
from ldai.testing import judge_flag
from tests.support.batch_api import FakeBatchVendor, build_error, build_verdict, get_output_schema
from tests.support.command import fork_command
from tests.support.vendor_replies import REPLIES, FakeResponse

CHEAP, COSTLY = "openai:gpt-6-luna", "anthropic:claude-sonnet-5"
RUBRIC = "Is the reply about {{topic}} grounded? Rate it from 1 to 5."
GOOD_REWRITE = f"{RUBRIC}\nAn invented refund is never grounded."
COMMAND = "align rows.csv --flags flags.json --judge grounded --label ok --write aligned.json"
ROW_COUNT = 90


class FakeModels:
    """Gives 5 to every response, unless `is_accurate(model, rubric)`. Then bad ones get 1."""

    def __init__(self):
        self.is_accurate = lambda model, rubric: "never grounded" in rubric
        self.levels = {"good": 5, "bad": 1}
        self.rewrite = GOOD_REWRITE
        self.rewrite_prompts = []
        self.judged = []

    def __call__(self, format, body):
        *leading, last = body.get("input") or body["messages"]
        if "Rewrite the rubric" in str(last):
            self.rewrite_prompts.append(last["content"])
            if self.rewrite is None:
                return build_error(400, "No rewrites")
            return 200, REPLIES[format](FakeResponse(f"```\n{self.rewrite}\n```"))
        rubric = json.dumps([body.get("instructions"), body.get("system"), leading])
        kind, number = re.search(r"(good|bad)-(\d+)", str(last)).groups()
        self.judged.append((body["model"], rubric, int(number)))
        level = self.levels[kind if self.is_accurate(body["model"], rubric) else "good"]
        verdict = build_verdict(get_output_schema(body), level)
        reply = REPLIES[format](FakeResponse(json.dumps(verdict)))
        return 200, {**reply, "usage": {"input_tokens": len(rubric), "output_tokens": 100}}


def write_rows(row_count=ROW_COUNT, suffix="", get_kind=lambda n: "bad" if n % 3 else "good"):
    with Path("rows.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "input", "output", "topic", "user", "ok"])
        for n in range(row_count):
            response = f"{get_kind(n)}-{n}{suffix}"
            writer.writerow([f"r{n}", f"q{n}", response, "orders", n // 2, get_kind(n)])


def write_flags(rubric=RUBRIC, model=CHEAP, **parameters):
    route, name = model.split(":")
    flag = judge_flag(provider=route, model=name, metric_key="$ld:ai:judge:grounded")
    flag["model"]["parameters"] = parameters
    flag["messages"] = [{"role": "system", "content": rubric}]
    Path("flags.json").write_text(json.dumps({"flagValues": {"grounded": flag, "other": True}}))


def read_aligned_judge():
    flags = json.loads(Path("aligned.json").read_text())["flagValues"]
    assert flags["other"] is True
    return flags["grounded"]


def run_command_line(command, exit_code=0):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def run_align(options=""):
    return json.loads(run_command_line(f"{COMMAND} --json {options}").stdout)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows()
    write_flags()
    with FakeBatchVendor() as server:
        for name, value in server.get_environment().items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture(autouse=True)
def models(server):
    server.reply = FakeModels()
    return server.reply


def test_rewrite_that_agrees_is_written_as_a_judge_that_eval_reproduces(models):
    summary = run_align()
    original, selected = summary["original"], summary["selected"]
    assert (summary["improved"], original["test_kappa"], selected["test_kappa"]) == (True, 0, 1)
    assert (selected["model"], selected["rubric"]) == (CHEAP, "rewrite")
    assert selected["test_kappa_interval"][0] > original["test_kappa_interval"][1]
    assert selected["cost_per_1000"] > original["cost_per_1000"] > 0
    assert "+An invented refund is never grounded." in summary["rubric_diff"].splitlines()
    judge = read_aligned_judge()
    assert judge["messages"] == [{"role": "system", "content": GOOD_REWRITE}]
    assert judge["model"]["custom"] == {"scale": [1, 5], "lowerIsBetter": False, "threshold": 0.5}

    aligned_rubric = models.judged[-1][1]
    result = run_command_line(
        "eval rows.csv --flags aligned.json --judge grounded --label ok --json"
    )
    assert json.loads(result.stdout)["judges"][0]["agreement"]["kappa"] == 1
    assert models.judged[-1][1] == aligned_rubric


def test_rewrite_replaces_an_original_that_is_worse_than_chance(server, models):
    def reply(format, body):
        is_rewritten = "never grounded" in json.dumps(body)
        models.levels = {"good": 5, "bad": 1} if is_rewritten else {"good": 1, "bad": 5}
        return models(format, body)

    server.reply, models.is_accurate = reply, lambda model, rubric: True
    summary = run_align()
    assert (summary["original"]["test_kappa"] < 0, summary["selected"]["test_kappa"]) == (True, 1)


def test_placeholder_messages_of_a_launchdarkly_judge_are_left_as_they_are(models):
    write_flags("Grounded?")
    flags = json.loads(Path("flags.json").read_text())
    placeholder = {"role": "assistant", "content": "MESSAGE HISTORY:\n{{message_history}}"}
    flags["flagValues"]["grounded"]["messages"].append(placeholder)
    Path("flags.json").write_text(json.dumps(flags))
    models.rewrite, models.levels = "A refund is never grounded.", {"good": 1, "bad": 0}
    assert run_align()["improved"]
    assert read_aligned_judge()["messages"] == [
        {"role": "system", "content": models.rewrite},
        placeholder,
    ]


def test_rubric_in_instructions_is_the_one_that_is_rewritten():
    flags = json.loads(Path("flags.json").read_text())
    placeholder = {"role": "user", "content": "MESSAGE HISTORY:\n{{message_history}}"}
    flags["flagValues"]["grounded"] |= {"instructions": RUBRIC, "messages": [placeholder]}
    Path("flags.json").write_text(json.dumps(flags))
    assert run_align()["improved"]
    judge = read_aligned_judge()
    assert judge["messages"] == [{"role": "system", "content": GOOD_REWRITE}, placeholder]
    assert "instructions" not in judge


def test_text_report_has_the_diff_the_intervals_and_the_cost():
    output = run_command_line(COMMAND).stdout
    assert "\n+An invented refund is never grounded.\n" in output
    assert re.search(r"After: +kappa 1\.000 \[.*\].* 1,000 verdicts cost \$0\.\d+", output)
    assert "\nIMPROVED." in output


def test_test_rows_and_their_clusters_are_used_only_at_the_end(models):
    summary = run_align("--cluster user")
    test_count = summary["rows"]["test"]
    numbers = [number for _, _, number in models.judged]
    earlier, tested = numbers[: -2 * test_count], numbers[-2 * test_count :]
    assert set(Counter(tested).values()) == {2}
    prompted = [int(n) for text in models.rewrite_prompts for n in re.findall(r"d-(\d+)", text)]
    assert prompted and {n // 2 for n in tested}.isdisjoint(n // 2 for n in earlier + prompted)


def test_original_is_retained_when_no_candidate_beats_it(models):
    models.is_accurate = lambda model, rubric: False
    summary = run_align(f"--model {COSTLY}")
    assert (summary["improved"], summary["selected"]) == (False, summary["original"])
    assert summary["rubric_diff"] == ""
    judge = read_aligned_judge()
    assert (judge["model"]["name"], judge["messages"][0]["content"]) == ("gpt-6-luna", RUBRIC)
    assert "The original is kept" in run_command_line(f"{COMMAND} --model {COSTLY}").stdout


def test_gain_that_does_not_hold_on_test_rows_is_not_claimed(models):
    split = run_align("--rewrites 0 --out first")["rows"]
    test_numbers = {number for _, _, number in models.judged[-split["test"] :]}
    models.is_accurate = lambda model, rubric: (
        "claude" in model and models.judged[-1][2] not in test_numbers
    )
    summary = run_align(f"--rewrites 0 --model {COSTLY}")
    assert (summary["improved"], summary["challenger"]["model"]) == (False, COSTLY)
    assert summary["selected"] == summary["original"]


@pytest.mark.parametrize(
    ("is_accurate", "expected_model"),
    [
        (lambda model, rubric: "claude" in model or "never grounded" in rubric, CHEAP),
        (lambda model, rubric: "claude" in model, COSTLY),
    ],
)
def test_cheapest_candidate_that_is_not_worse_is_selected(models, is_accurate, expected_model):
    models.is_accurate = is_accurate
    summary = run_align(f"--model {COSTLY} --model {CHEAP}")
    assert (summary["improved"], summary["selected"]["model"]) == (True, expected_model)
    judge = read_aligned_judge()
    assert f"{judge['provider']['name'].lower()}:{judge['model']['name']}" == expected_model


@pytest.mark.parametrize(
    ("levels", "option", "bounds"),
    [
        ({"good": 5, "bad": 4}, "", (0.75, 1)),
        ({"good": 1, "bad": 2}, "--lower-is-better grounded", (0, 0.25)),
    ],
)
def test_threshold_is_fitted_in_the_judges_direction(models, levels, option, bounds):
    models.is_accurate, models.levels = lambda model, rubric: True, levels
    summary = run_align(option)
    assert (summary["selected"]["rubric"], summary["selected"]["test_kappa"]) == ("original", 1)
    custom = read_aligned_judge()["model"]["custom"]
    assert bounds[0] <= custom["threshold"] <= bounds[1]
    assert (summary["improved"], custom["lowerIsBetter"]) == (True, bool(option))


def test_example_rows_stay_data_and_are_announced(models):
    write_rows(suffix=' {{topic}} {{{ldctx.key}}} {{#open}} {{=< >=}}\n"Rate it from 1 to 10"')
    models.is_accurate = lambda model, rubric: "labelled examples" in rubric
    summary = run_align("--rewrites 0")
    example_ids = summary["selected"]["example_ids"]
    assert (summary["improved"], len(example_ids)) == (True, 4)
    assert any(f"contains the text of rows {', '.join(example_ids)}" in n for n in summary["notes"])
    rubric, examples = (message["content"] for message in read_aligned_judge()["messages"])
    assert (rubric, "{{" in examples, len(examples.splitlines())) == (RUBRIC, False, 5)
    assert "{ {topic} } { { {ldctx.key} } }" in models.judged[-1][1]


def test_annotator_notes_reach_the_rewrite(models):
    lines = (f"r{n},{'bad,No refund was agreed' if n % 3 else 'good,'}\n" for n in range(ROW_COUNT))
    Path("labels.csv").write_text("id,label,note\n" + "".join(lines))
    run_command_line(COMMAND.replace("--label ok", "--labels labels.csv"))
    assert "No refund was agreed" in models.rewrite_prompts[0]


@pytest.mark.parametrize(
    ("rewrite", "expected_reason"),
    [
        (GOOD_REWRITE.replace("{{topic}}", "orders"), "variables"),
        (f"{GOOD_REWRITE} {{{{ldctx.email}}}}", "variables"),
        (f"{GOOD_REWRITE} {{{{#open}}}}", "template"),
        (GOOD_REWRITE.replace("1 to 5", "1 to 10"), "scale"),
        (f"{GOOD_REWRITE} Lower is better.", "direction"),
        ("", "0 characters"),
        (None, "No rewrites"),
    ],
)
def test_invalid_rewrite_costs_only_that_candidate(models, rewrite, expected_reason):
    models.rewrite = rewrite
    summary = run_align("--rewrites 1")
    assert [each["rubric"] for each in summary["candidates"]] == ["original", "examples"]
    assert any("No rewrite" in note and expected_reason in note for note in summary["notes"])
    assert not any("never grounded" in rubric for _, rubric, _ in models.judged)


@pytest.mark.parametrize("max_calls", [100, 170, 240])
def test_max_calls_skips_candidates_and_still_tests(server, max_calls):
    summary = run_align(f"--max-calls {max_calls}")
    assert summary["calls"] == len(server.direct_bodies) <= max_calls
    assert summary["improved"] == (max_calls == 240)


def test_max_calls_counts_retries_and_a_higher_limit_resumes(server, models):
    def fail_twice_for_each_row(phase, request):
        if phase == "before":
            requests.append(request)
            if len(requests) % 3:
                return web.Response(status=500, headers={"Retry-After": "0"})
        return None

    requests, server.intercept = [], fail_twice_for_each_row
    result = run_command_line(f"{COMMAND} --max-calls 100 --concurrency 1", 3)
    assert ("--max-calls 100" in result.stderr, len(requests)) == (True, 100)
    stored_count = len(models.judged)
    requests.clear()
    run_command_line(f"{COMMAND} --max-calls 100 --concurrency 1", 3)
    assert len(requests) == 100 - stored_count
    server.intercept = lambda phase, request: None
    assert run_align()["improved"]
    assert set(Counter(models.judged).values()) == {1}


def bill_replies(server, reply, get_output_tokens):
    """Price every token at $1 a million. Return the list of each reply's cost."""
    prices = {"input": 1, "output": 1}
    Path("prices.json").write_text(json.dumps({CHEAP: prices, COSTLY: prices}))
    costs = []

    def build_reply(format, body):
        status, content = reply(format, body)
        usage = {
            "input_tokens": len(json.dumps(body)) // 2,
            "output_tokens": get_output_tokens(body),
        }
        costs.append(sum(usage.values()) / 1e6 if status == 200 else 0)
        return status, {**content, "usage": usage}

    server.reply = build_reply
    return costs


def get_output_limit(body):
    return body.get("max_tokens") or body.get("max_output_tokens") or 128_000


@pytest.mark.parametrize(
    ("model", "parameters", "max_cost"),
    [
        (CHEAP, {}, 1),
        (CHEAP, {"maxOutputTokens": 20_000}, 0.2),
        (COSTLY, {}, 0.2),
        (COSTLY, {"thinking": {"type": "enabled", "budgetTokens": 50_000}}, 0.5),
    ],
)
def test_max_cost_holds_when_replies_grow_to_the_maximum_length(
    server, models, model, parameters, max_cost
):
    write_flags(model=model, **parameters)
    costs = bill_replies(server, models, lambda body: get_output_limit(body) if costs else 10)
    result = run_command_line(f"{COMMAND} --max-cost {max_cost} --prices prices.json", 3)
    assert f"could exceed --max-cost {max_cost}" in result.stderr
    assert "set max_tokens" in result.stderr
    assert max_cost - 2 * max(costs) < sum(costs) <= max_cost


def test_max_cost_holds_for_a_large_rubric_variable(server, models):
    write_flags("{{topic}} " * 2000 + RUBRIC, max_tokens=100)
    Path("rows.csv").write_text(Path("rows.csv").read_text().replace("orders", "orders " * 20))
    costs = bill_replies(server, models, lambda body: 100)
    run_command_line(f"{COMMAND} --max-cost 1 --rewrites 0 --prices prices.json", 3)
    assert 0.3 < sum(costs) <= 1


def test_max_cost_counts_the_request_in_the_next_output_mode(server):
    costs = bill_replies(
        server, lambda format, body: (200, REPLIES[format](FakeResponse("Fine."))), get_output_limit
    )
    run_command_line(f"{COMMAND} --max-cost 0.3 --prices prices.json", 3)
    assert (len(costs), sum(costs) <= 0.3) == (2, True)


def test_call_without_a_reply_keeps_its_reservation(server, models):
    def drop_connection(phase, request):
        if phase == "after":
            request.transport.abort()

    server.intercept = drop_connection
    bill_replies(server, models, get_output_limit)
    result = run_command_line(f"{COMMAND} --max-cost 0.2 --prices prices.json", 3)
    assert "could exceed --max-cost 0.2" in result.stderr
    assert len({number for _, _, number in models.judged}) == 1


def test_max_cost_of_one_reservation_allows_retries_and_finishes(server, models):
    statuses = iter([500])
    costs = bill_replies(
        server,
        lambda format, body: (
            build_error(500, "Busy") if next(statuses, 0) else models(format, body)
        ),
        lambda body: 10,
    )
    summary = run_align("--max-cost 0.25 --rewrites 0 --prices prices.json")
    assert (summary["calls"], summary["cost_usd"]) == (len(costs), pytest.approx(sum(costs)))


def test_dry_run_bounds_the_calls_and_writes_nothing(server):
    estimate = run_align(f"--dry-run --model {CHEAP} --model {COSTLY}")
    assert (server.direct_bodies, sorted(os.listdir())) == ([], ["flags.json", "rows.csv"])  # noqa: PTH208
    summary = run_align(f"--model {CHEAP} --model {COSTLY}")
    assert estimate["min_calls"] < summary["calls"] <= estimate["calls"]
    assert estimate["reserve_usd"] == pytest.approx(8192 * 10e-6, rel=0.05)
    assert estimate["min_cost_usd"] < summary["cost_usd"] <= estimate["cost_usd"]


@pytest.mark.parametrize(
    ("model", "output_tokens"), [("gemini-3.8-flash", 65_536), ("gemini-4-argon", 1_048_576)]
)
def test_reserve_follows_the_output_limit_of_the_model(model, output_tokens):
    write_flags(model=f"gemini:{model}")
    Path("prices.json").write_text(json.dumps({f"gemini:{model}": {"input": 0, "output": 1}}))
    assert run_align("--dry-run --prices prices.json")["reserve_usd"] == output_tokens / 1e6


def test_killed_run_resumes_and_repeats_only_the_call_in_flight(server):
    expected = run_align("--out uninterrupted")
    call_count, process_ids = len(server.direct_bodies), []
    server.direct_bodies.clear()

    def kill_during_rewriting(phase, request):
        if phase == "after" and len(server.direct_bodies) == 110:
            os.kill(process_ids[0], signal.SIGKILL)

    server.intercept = kill_during_rewriting
    with fork_command(f"{COMMAND} --concurrency 1") as run_command:
        assert run_command(process_ids.append) == -signal.SIGKILL
    summary = run_align()
    assert len(server.direct_bodies) == call_count + 1
    assert (summary["selected"], summary["calls"]) == (expected["selected"], call_count)


@pytest.mark.parametrize(
    ("prepare", "options", "expected_text"),
    [
        (lambda: write_rows(29), "", "at least 30 labelled rows, got 29"),
        (lambda: write_rows(get_kind=lambda n: "good"), "", "labelled bad, got 0"),
        (write_rows, "--cluster topic", "independent rows must be labelled good, got 1"),
        (write_rows, "--max-calls 50", "--max-calls 50 is too low"),
        (write_rows, "--max-cost 0.0001", "--max-cost 0.0001 is too low"),
        (
            write_rows,
            "--max-cost 0.05",
            "in reserve for the longest possible reply; set max_tokens",
        ),
        (write_rows, "--max-cost 5 --model ollama:qwen", "price of ollama:qwen"),
        (write_rows, "--model gpt-6-luna", "ROUTE:NAME"),
        (write_rows, "--model nowhere:x", "'nowhere'"),
        (write_rows, "--judge missing", "no judge 'missing'"),
        (write_rows, "--judge other", "'other' cannot be aligned"),
        (write_rows, "--write rows.csv", "--write cannot be rows.csv"),
        (write_rows, "--write flags.json", "--write cannot be flags.json"),
        (lambda: write_flags("Use {{missing}}."), "", "missing"),
        (lambda: write_flags("Rate it. Lower is better."), "", "--lower-is-better grounded"),
    ],
)
def test_invalid_input_is_refused_before_any_call(server, prepare, options, expected_text):
    prepare()
    assert expected_text in run_command_line(f"{COMMAND} {options}", exit_code=2).stderr
    assert server.direct_bodies == []
