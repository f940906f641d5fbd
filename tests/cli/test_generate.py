import json
import os
import random
import re
import signal
import sys
from pathlib import Path

import pytest

from ldai import BackgroundEvaluator, LDTool, batch
from ldai.providers import Providers
from ldai.testing import Kit, agent_flag, completion_flag, judge_flag
from tests.support.command import fork_command, reply_with_embedded_score
from tests.support.helpers import wait_until
from tests.support.vendor import reply_with_error
from tests.support.vendor_replies import FakeResponse

GPT = {"provider": "OpenAI", "model": "gpt-5"}
ONE = "eval questions.csv --flags flags.json --generate old"
BOTH = f"{ONE} --generate new"


def write_flags(name="flags.json", **changes):
    flags = {
        "old": completion_flag("Answer in {{lang}}.", judges={"accuracy": 0, "off": 1}, **GPT),
        "new": completion_flag("Be terse.", **GPT),
        "accuracy": judge_flag(**GPT),
        "off": judge_flag(enabled=False),
    }
    Path(name).write_text(json.dumps({"flagValues": {**flags, **changes}}))


def write_questions(count):
    Path("questions.csv").write_text(
        "question,lang\n" + "".join(f"q{n},fr\n" for n in range(count))
    )


def reply_as_model(received):
    """The terse prompt gets every other question wrong."""
    if received.output_mode != "prompt":
        return reply_with_embedded_score(received)
    wrong = "terse" in received.text and re.search(r"q\d*[02468]\b", received.text)
    return FakeResponse("s=0 is it" if wrong else "s=1 is it")


def list_generation_calls(vendor):
    return [received for received in vendor.requests if received.output_mode == "prompt"]


@pytest.fixture(autouse=True)
def working_directory(ldai, vendor, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    vendor.default = reply_as_model
    write_flags()
    write_questions(10)
    yield
    sys.modules.pop("bot", None)


def test_worse_prompt_fails_its_attached_judge(ldai, vendor):
    report = ldai(f"{BOTH} --out results.jsonl --json", status=1)
    assert [(j["judge"], j["variant"], j["mean"]) for j in report["judges"]] == [
        ("accuracy", "old", 1),
        ("accuracy", "new", 0.5),
    ]
    assert [(s["name"], s["cost_usd"] > 0) for s in report["sides"]] == [("old", 1), ("new", 1)]
    assert sum("Answer in fr." in received.text for received in list_generation_calls(vendor)) == 10
    assert ldai("report results.jsonl --json", status=1)["sides"] == report["sides"]
    ldai("eval questions.csv --flags flags.json --generate new --generate old")


def test_generated_responses_are_reused(ldai, vendor, monkeypatch):
    def count_calls(options=""):
        estimate = ldai(f"{BOTH} --out results.jsonl {options} --dry-run --json")["judges"]
        vendor.requests.clear()
        ldai(f"{BOTH} --out results.jsonl {options}", status=1)
        assert sum(each["calls"] for each in estimate) == len(vendor.requests)
        return len(list_generation_calls(vendor)), len(vendor.requests) - len(
            list_generation_calls(vendor)
        )

    assert count_calls() == (20, 20)
    assert count_calls("--model openai:other") == (0, 20)
    write_flags(new=completion_flag("Be very terse.", **GPT))
    assert count_calls() == (10, 10)
    write_flags()
    monkeypatch.delenv("OPENAI_API_KEY")
    assert count_calls() == (0, 0)
    assert "OPENAI_API_KEY" in ldai(f"{BOTH} --out results.jsonl --repeat 2", status=2)
    assert batch.load_results("results.jsonl").finished


def test_renamed_candidate_reuses_its_scores(ldai, vendor):
    write_flags("base.json")
    ldai(f"{ONE} --out results.jsonl")
    line = "eval questions.csv --flags flags.json --generate old@base.json --generate new"
    assert ldai(f"{line} --out results.jsonl --json", status=1)["reused"] == 10
    assert len(vendor.requests) == 40


def test_failed_generation_has_its_own_gate_and_is_retried(ldai, vendor):
    vendor.script.extend([reply_with_error("No."), FakeResponse("")])
    report = ldai(f"{ONE} --concurrency 1 --out results.jsonl --json", status=3)
    assert (report["sides"][0]["errors"], report["judges"][0]["mean"]) == (2, 1)
    assert len(vendor.requests) == 18
    ldai(f"{ONE} --out results.jsonl")
    assert len(vendor.requests) == 22


def test_config_prompt_replaces_the_logged_prompt(ldai, vendor):
    chat = [("system", "The logged prompt."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "q1")]
    row = {"input": [{"role": r, "content": c} for r, c in chat], "documents": ["At nine."]}
    Path("chat.jsonl").write_text(json.dumps(row))
    write_flags(old=completion_flag("{{shop}} says {{#documents}}{{.}}{{/documents}}", **GPT))
    options = "--flags flags.json --generate old --judge accuracy"
    assert "replaces" in ldai(f'eval chat.jsonl {options} --variables {{"shop":"Acme"}}')
    requests, judged = vendor.requests
    assert "Acme says At nine." in requests.text and "logged" not in requests.text + judged.text
    assert [turn["role"] for turn in requests.turns[-3:]] == ["user", "assistant", "user"]
    assert "system: Acme says" in judged.text and "DOCUMENTS" in judged.text

    write_flags(old=completion_flag([{"role": "user", "content": "Q: {{question}}"}], **GPT))
    ldai(f"eval questions.csv {options} --concurrency 1")
    assert [
        (received.text.count("q9"), len(received.turns))
        for received in list_generation_calls(vendor)
    ][-1] == (1, 1)


def test_logged_agent_steps_are_not_sent(ldai, vendor):
    call = {"id": "c", "type": "function", "function": {"name": "look_up", "arguments": "{}"}}
    chat = [
        {"role": "user", "content": "q1"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Shipped."},
        {"role": "assistant", "content": "It has shipped."},
    ]
    Path("log.jsonl").write_text(json.dumps({"messages": chat}))
    ldai("eval log.jsonl --flags flags.json --generate new --judge accuracy")
    assert [("q1" in received.text, "hipped" in received.text) for received in vendor.requests] == [
        (1, 0)
    ] * 2


def test_requests_equal_those_of_a_managed_run(ldai, vendor):
    write_flags(old=completion_flag("Use {{documents}}.", judges={"accuracy": 1}, **GPT))
    Path("questions.csv").write_text("question,documents\nWhen?,['At nine.']\n")
    ldai(ONE)
    flags, documents = json.loads(Path("flags.json").read_text())["flagValues"], ["At nine."]
    with Kit(flags, runner_factory=Providers()) as kit, BackgroundEvaluator() as background:
        bot = kit.ai.create_model("old", kit.context, variables={"documents": documents})
        bot.run("When?", documents=documents, background=background)
    sent = [received.raw for received in vendor.requests]
    assert len(sent) == 4 and sent[:2] == sent[2:]


def test_response_is_reused_after_sigkill_before_its_verdict(ldai, vendor):
    kill_plan = []

    def kill_at_the_first_verdict(received):
        if received.output_mode != "prompt" and kill_plan:
            os.kill(kill_plan.pop(), signal.SIGKILL)
        return reply_as_model(received)

    vendor.default = kill_at_the_first_verdict
    with fork_command(f"{ONE} --concurrency 1 --out results.jsonl") as run:
        assert run(kill_plan.append) == -9
    assert "no results" in ldai("report results.jsonl", status=2)
    ldai(f"{ONE} --out results.jsonl")
    assert len(list_generation_calls(vendor)) == 10


def test_an_agents_tool_calls_reach_the_judge(ldai, vendor):
    tool = LDTool("look_up", parameters={"type": "object", "properties": {"number": {}}})
    write_flags(old=agent_flag(tools=[tool], judges={"accuracy": 1}, **GPT))
    write_questions(1)
    assert "--tools" in ldai(ONE, status=2)
    Path("bot.py").write_text("def look_up(number): return f'{number} has shipped'")
    for _ in range(2):  # The tool may have changed, so the response is not reused.
        vendor.script.append(FakeResponse(calls=[("look_up", {"number": 7})]))
        assert "of old are not reused" in ldai(f"{ONE} --tools bot --out results.jsonl")
    assert "7 has shipped" in vendor.requests[2].text and vendor.requests[2].output_mode == "schema"
    assert len(list_generation_calls(vendor)) == 4


def test_trials_of_an_agent_resume_if_its_tools_have_fingerprints(ldai, vendor):
    tool = LDTool("look_up", parameters={"type": "object", "properties": {}})
    write_flags(old=agent_flag(tools=[tool], judges={"accuracy": 1}, **GPT))
    write_questions(1)
    Path("bot.py").write_text("def look_up(): return 'shipped'\nlook_up.fingerprint = 'v1'")

    def count_requests(trials):
        vendor.requests.clear()
        vendor.default = lambda received: (
            reply_as_model(received)
            if "shipped" in received.text
            else FakeResponse(calls=[("look_up", {})])
        )
        assert "not reused" not in ldai(f"{ONE} --tools bot --out r.jsonl --trials {trials}")
        assert [r.tool_calls[0].result for r in batch.load_results("r.jsonl")] == [
            "shipped"
        ] * trials
        return len(list_generation_calls(vendor)), len(vendor.requests)

    assert [count_requests(trials) for trials in (2, 3)] == [(4, 6), (2, 3)]
    sys.modules["bot"].look_up.fingerprint = "v2"
    assert count_requests(1) == (2, 2)


def test_hosted_tool_needs_no_function_and_is_part_of_the_cache_key(ldai, vendor):
    write_questions(1)
    for tool_type in ("web_search", "web_search", "code_interpreter"):
        tool = LDTool("search", type=tool_type)
        write_flags(old=agent_flag(tools=[tool], judges={"accuracy": 1}, **GPT))
        ldai(f"{ONE} --out results.jsonl")
    tool_types = [call.body["tools"][0]["type"] for call in list_generation_calls(vendor)]
    assert tool_types == ["web_search", "code_interpreter"]


def test_suite_defines_candidates_and_task_output_stays_off_stdout(ldai):
    Path("evals").mkdir()
    write_flags("evals/base.json")
    Path("evals/bot.py").write_text("print('hi')\ndef answer(q): print(q); return 's=1 '")
    Path("evals/suite.toml").write_text(
        '[data]\npath = "../questions.csv"\n[run]\nflags = "../flags.json"\nrepeat = 2\n'
        '[generate]\nconfigs = "old@base.json"\ntasks = ["bot:answer"]\n[gate]\nmargin = 0.1'
    )
    report = ldai("eval --suite evals/suite.toml --json")
    assert [(j["variant"], j["flip_rate"]) for j in report["judges"]] == [
        ("old@base.json", 0),
        ("bot:answer", 0),
    ]
    report = ldai("eval --suite evals/suite.toml --generate old --generate old --json")
    assert [side["name"] for side in report["sides"]] == ["old", "old (2)"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--generate gone", "flags.json has no config 'gone'"),
        ("--generate paused", "disabled"),
        ("--generate accuracy", "completion or agent config"),
        ("--generate new", "attach a judge"),
        ("--generate typo --judge accuracy", "needs {{language}}"),
        ("--generate lost --judge accuracy", "'lost' cannot run"),
        ("--generate old@gone.json", "gone.json"),
        ("--task bot --judge accuracy", "MODULE:FUNCTION"),
        ("--task gone:answer --judge accuracy", "No module named 'gone'"),
        ("--task os:sep --judge accuracy", "must be a function"),
    ],
)
def test_bad_input_exits_2_before_any_call(ldai, vendor, options, message):
    paused = completion_flag(enabled=False)
    write_flags(
        paused=paused, typo=completion_flag("In {{language}}.", **GPT), lost=completion_flag()
    )
    assert message in ldai(f"eval questions.csv --flags flags.json {options}", status=2)
    assert vendor.requests == []


def test_sigkill_repeats_only_in_flight_calls(ldai, vendor):
    write_questions(40)
    command, rng, kill_plan = f"{BOTH} --concurrency 2 --json --out", random.Random(0), {}

    def kill_when_due(received):
        if kill_plan and len(vendor.requests) >= kill_plan["after"]:
            os.kill(kill_plan.pop("pid"), signal.SIGKILL)
            kill_plan.clear()
        return reply_as_model(received)

    vendor.default = kill_when_due
    with fork_command(f"{command} results.jsonl") as run:
        for _ in range(8):
            after = len(vendor.requests) + rng.randint(1, 15)
            assert run(lambda pid, after=after: kill_plan.update(pid=pid, after=after)) == -9
            wait_until(lambda: vendor.open_connections == 0)
    assert not batch.load_results("results.jsonl").finished

    resumed = ldai(f"{command} results.jsonl", status=1)
    assert len(vendor.requests) <= 160 + 8 * 2
    assert [(j["scored"], j["mean"]) for j in resumed["judges"]] == [(40, 1), (40, 0.5)]
    assert len(Path("results.jsonl").read_text().splitlines()) == 80


def test_trials_of_a_config_are_separate_calls_and_resume(ldai, vendor, monkeypatch):
    monkeypatch.setenv("LDAI_CACHE", "cache")
    line = f"{ONE} --out results.jsonl --json --trials"
    ldai(f"{line} 2")
    assert len(list_generation_calls(vendor)) == 20
    assert ldai(f"{line} 3 --dry-run")["judges"][0]["calls"] == 10
    report = ldai(f"{line} 3")
    assert (report["reused"], report["rows"], report["judges"][0]["pass_all_k"]) == (20, 10, 1)
    assert len(list_generation_calls(vendor)) == 30


def test_stop_early_saves_generation_and_report_reproduces_the_verdict(ldai, vendor):
    write_questions(400)
    run = ldai(f"{BOTH} --stop-early --out results.jsonl --json", status=1)
    assert run["stopped_early"] and len(list_generation_calls(vendor)) == 2 * run["rows"] <= 160
    assert ldai("report results.jsonl --json", status=1)["gates"] == run["gates"]
    assert "baseline" in ldai(f"{ONE} --baseline results.jsonl", status=2)


def test_cost_and_latency_gates_use_the_suites_prices(ldai):
    write_flags(new=completion_flag("Answer.", provider="OpenAI", model="private"))
    Path("suite.toml").write_text('[prices."openai:private"]\ninput = 100\noutput = 100')
    line = f"{BOTH} --suite suite.toml --json --max-p95-ms 60000 --max-cost-increase 20%"
    report = ldai(line, status=1)
    assert report["sides"][1]["cost_usd"] == pytest.approx(10 * 15 * 100 / 1e6)
    gates = {gate["gate"]: gate["passed"] for gate in report["gates"]}
    assert (gates["cost"], gates["latency"]) == (False, True)


def test_record_has_the_prompt_and_image_that_each_side_was_sent(ldai, vendor):
    Path("dot.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(60))
    Path("questions.csv").write_text("question,lang,photo\nq1,fr,dot.png\nq3,fr,dot.png\n")
    ldai(f"{BOTH} --image-column photo --out results.jsonl")
    assert all("data:image/png" in received.text for received in vendor.requests)
    prompts = {(r.variant, r.sample.messages[0].text) for r in batch.load_results("results.jsonl")}
    assert prompts == {("old", "Answer in fr."), ("new", "Be terse.")}


def test_task_columns_group_the_report_and_a_crashed_row_is_exported(ldai):
    Path("bot.py").write_text(
        "def answer(question):\n"
        "    assert question != 'q3'\n"
        "    return {'output': 's=1 ', 'route': 'fast' if question < 'q5' else 'slow'}"
    )
    line = "eval questions.csv --flags flags.json --judge accuracy --task bot:answer"
    report = ldai(f"{line} --by route --failed --export failed.jsonl --json", status=3)
    groups = report["judges"][0]["groups"]
    assert (groups["fast"]["scored"], groups["slow"]["scored"]) == (4, 5)
    assert [row.input for row in batch.DataFile("failed.jsonl", outputs=False)] == ["q3"]
    assert "--by rout is ignored" in ldai(f"{line} --by rout", status=3)
