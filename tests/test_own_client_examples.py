import re

import pytest

from ldai.testing import agent_flag, completion_flag, judge_flag
from tests.support.helpers import ROOT, run_python
from tests.support.own_clients import stream_for_client
from tests.support.vendor_replies import FakeResponse

EXAMPLES_DIRECTORY = ROOT / "examples/own_client"
BOTS = ["openai_bot.py", "anthropic_bot.py", "langgraph_bot.py"]
PAGE = "Refunds are given within 30 days of delivery."


@pytest.mark.parametrize("bot", BOTS)
def test_a_bot_is_tracked_and_judged_with_its_documents(bot, vendor, launchdarkly):
    options = {"judges": {"grounded": 1}, "provider": "OpenAI", "parameters": {"maxTokens": 99}}
    launchdarkly.set_flag("support-bot", completion_flag("Answer from: {{pages}}", **options))
    launchdarkly.set_flag("support-agent", agent_flag("Search first.", **options))
    launchdarkly.set_flag("grounded", judge_flag(provider="OpenAI", metric_key="grounded"))
    is_agent = bot == "langgraph_bot.py"
    if is_agent:
        vendor.script.append(FakeResponse(calls=[("search_help", {"query": "refund"})]))
    output = FakeResponse("Within 30 days.")
    vendor.script.append(stream_for_client("anthropic", output) if "anthropic" in bot else output)
    env = {"LAUNCHDARKLY_SDK_KEY": "k", "LAUNCHDARKLY_RELAY_URL": launchdarkly.url}

    printed = run_python(
        EXAMPLES_DIRECTORY / bot, env={**vendor.env(), **env, "LANGSMITH_TRACING": "false"}
    )

    vendor.violations.clear()  # They are departures from the habits of ldai's own requests.
    assert printed.endswith("Within 30 days.\n")
    *_, requests, judged = vendor.requests
    assert PAGE in requests.text and 99 in requests.body.values()
    assert re.search(rf"DOCUMENTS:.*{PAGE}.*EVALUATE:\\nWithin 30 days.\"", judged.text)
    assert ("[calls search_help(" in judged.text) == is_agent
    (scored,) = launchdarkly.named("grounded")
    run = {
        event["key"].removeprefix("$ld:ai:"): event["metricValue"]
        for event in launchdarkly.events
        if scored["data"]["runId"] in str(event.get("data"))
    }
    assert (run["grounded"], run["generation:success"]) == (0.75, 1)
    assert (run["tokens:total"], "tool_call" in run) == ((30, True) if is_agent else (15, False))


@pytest.mark.parametrize("bot", BOTS)
def test_a_request_takes_five_lines_of_glue(bot):
    body = (
        (EXAMPLES_DIRECTORY / bot).read_text().partition("\ndef answer(")[2].partition("\n\n\n")[0]
    )
    glue = re.compile(r"\b(ai|config|tracker|background|LDAIMetrics|request_arguments)\b")
    assert len([line for line in body.splitlines() if glue.search(line)]) == 5
