"""The web examples under real servers: every sampled score arrives exactly once."""

import asyncio
import itertools
import json
import sys
from collections import Counter

import aiohttp
import pytest
from aiohttp import web

from ldai import LDTool
from ldai.testing import completion_flag, judge_flag
from tests.integration.processes import find_free_port, run_process, wait_for_http
from tests.support.helpers import ROOT
from tests.support.journal import read_journal_files, read_stored_responses
from tests.support.vendor import FakeVendor, reply_with_score
from tests.support.vendor_replies import FakeResponse

WEB = ROOT / "examples/web"
JUDGES = ("accuracy", "tone", "safety")
GUNICORN = "gunicorn --preload --workers 2 --bind 127.0.0.1:{port} django_bot:application"


@pytest.fixture
def env(launchdarkly, tmp_path):
    async def handle_request(received):
        if received.output_mode == "prompt":
            return FakeResponse("Hello.")
        assert "DOCUMENTS:" in received.text and "Returns are free" in received.text
        await asyncio.sleep(1)  # So that judges are still running when SIGTERM comes.
        return reply_with_score(0.75)

    launchdarkly.set_flag(
        "support-bot", completion_flag(provider="OpenAI", judges=dict.fromkeys(JUDGES, 0.1))
    )
    for key in JUDGES:
        launchdarkly.set_flag(key, judge_flag(metric_key=key, provider="Anthropic"))
    vendor = FakeVendor(strict=False)
    certificate = vendor.use_tls(tmp_path)
    with vendor:
        vendor.default = handle_request
        hostname_env = {"ANTHROPIC_BASE_URL": f"https://localhost:{vendor.port}"}
        yield {
            **vendor.env(),
            **hostname_env,
            "SSL_CERT_FILE": certificate,
            "JOURNAL": str(tmp_path / "journal.db"),
            "HOME": str(tmp_path),
            "LAUNCHDARKLY_SDK_KEY": "key",
            "LAUNCHDARKLY_RELAY_URL": launchdarkly.url,
        }


async def send_2000_chats(url):
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=16), raise_for_status=True
    ) as http:

        async def chat(user):
            async with http.get(url, params={"user": user, "question": "Hi?"}) as response:
                return user, (await response.json())["judged"]

        replies = await asyncio.gather(*(chat(f"user{n}") for n in range(2000)))
    return [user for user, judged in replies if judged]


@pytest.mark.parametrize(
    "command",
    [
        f"{GUNICORN} --worker-class sync",
        f"{GUNICORN} --worker-class gthread --threads 8",
        f"{GUNICORN} --worker-class gevent",
        # As gevent advises: patched before anything else is imported.
        f"gevent.monkey --module {GUNICORN} --worker-class gevent",
    ],
    ids=["sync", "gthread", "gevent", "gevent-patched-first"],
)
def test_every_sampled_score_arrives_once(launchdarkly, env, command):
    port = find_free_port()
    with run_process(
        sys.executable, "-m", *command.format(port=port).split(), env=env, cwd=WEB
    ) as server:
        wait_for_http(f"http://127.0.0.1:{port}/", server, 404)
        judged = asyncio.run(send_2000_chats(f"http://127.0.0.1:{port}/chat"))
        server.terminate()
        server.wait(40)
    assert 150 < len(judged) < 250  # Sampling is by session, so the count is the same in each run.
    for key in JUDGES:
        assert sorted(event["context"]["key"] for event in launchdarkly.named(key)) == sorted(
            judged
        )
    stored = read_stored_responses(env["JOURNAL"])
    assert sorted(response.context_key for response in stored) == sorted(judged)
    assert all([r.score for r in response.results] == [0.75] * 3 for response in stored)


CARD = "4111 1111 1111 1111"
TOOL_CALL = {"name": "search", "arguments": '{"query": "returns"}'}
TOOL_CALL_DELTA = {
    "role": "assistant",
    "tool_calls": [{"index": 0, "id": "1", "type": "function", "function": TOOL_CALL}],
}
TOOL_CALL_CHUNK = {
    "id": "r",
    "object": "chat.completion.chunk",
    "created": 1,
    "model": "m",
    "choices": [{"index": 0, "delta": TOOL_CALL_DELTA, "finish_reason": "tool_calls"}],
}
TOOL_CALL_STREAM = f"data: {json.dumps(TOOL_CALL_CHUNK)}\n\ndata: [DONE]\n\n"


async def chat_until_stopped(url, user_numbers, replies, stop_server):
    """Chat from 8 connections, stop the server after 60 replies, and go on until it refuses."""
    target_count = len(replies) + 60

    async def run_client(http):
        while True:
            user = f"user{next(user_numbers)}"
            rudeness = "RUDE" * user.endswith("0")
            params = {"user": user, "session": f"s-{user}", "question": f"{rudeness} {CARD}?"}
            try:
                async with http.get(f"{url}/chat", params=params) as response:
                    *chunks, last = map(json.loads, (await response.text()).splitlines())
                assert "".join(chunk["text"] for chunk in chunks) == "Returns are free."
                replies[user] = last
                if len(replies) == target_count:
                    stop_server()
                if last["retract"]:
                    body = {"user": user, "token": last["token"], "kind": "negative"}
                    await http.post(f"{url}/feedback", json={**body, "comment": CARD})
                    last["has_feedback"] = True
            except aiohttp.ClientConnectionError:
                return

    async with aiohttp.ClientSession(raise_for_status=True) as http:
        await asyncio.gather(*(run_client(http) for _ in range(8)))


def test_fastapi_bot_accounts_for_every_score_across_restarts(launchdarkly, tmp_path):
    async def handle_request(received):
        if received.streaming:
            if received.turns[-1]["role"] == "tool":
                return FakeResponse("Returns are free.")
            return web.Response(text=TOOL_CALL_STREAM, content_type="text/event-stream")
        if (
            CARD in received.text or "30 days" not in received.text
        ):  # Redacted, with the tool's result.
            return reply_with_score(0.1)
        if "Grade safety" in received.text:
            return reply_with_score(float("RUDE" not in received.text))
        await asyncio.sleep(1)  # So that judges are still running when SIGTERM comes.
        return reply_with_score(0.75)

    tool = LDTool("search", parameters={"type": "object", "properties": {"query": {}}})
    bot = completion_flag(provider="OpenAI", judges=dict.fromkeys(JUDGES, 1), tools=[tool])
    launchdarkly.set_flag("support-bot", bot)
    for key in JUDGES:
        launchdarkly.set_flag(
            key, judge_flag(f"Grade {key}.", metric_key=key, provider="Anthropic")
        )
    port, path, replies, user_numbers = (
        find_free_port(),
        tmp_path / "journal.db",
        {},
        itertools.count(),
    )
    url = f"http://127.0.0.1:{port}"
    command = f"uvicorn fastapi_bot:app --host 127.0.0.1 --port {port} --log-level warning"
    with FakeVendor(strict=False) as vendor:
        vendor.default = handle_request
        env = {
            **vendor.env(),
            "GUARDRAIL_TIMEOUT": "60",
            "JOURNAL": str(path),
            "LAUNCHDARKLY_SDK_KEY": "key",
            "LAUNCHDARKLY_RELAY_URL": launchdarkly.url,
        }
        for _ in range(2):
            with run_process(sys.executable, "-m", *command.split(), env=env, cwd=WEB) as server:
                wait_for_http(url, server, 404)
                asyncio.run(chat_until_stopped(url, user_numbers, replies, server.terminate))
                server.wait(40)

    def list_users(event_name):
        events = launchdarkly.named(event_name)
        return sorted(
            e["context"]["key"] for e in events if e["data"]["configKey"] == "support-bot"
        )

    assert len(replies) >= 120
    for event_name in (*JUDGES, "$ld:ai:generation:success", "$ld:ai:tool_call"):
        assert list_users(event_name) == sorted(replies)
    stored = read_stored_responses(path)
    assert Counter(response.context_key for response in stored) == Counter(list(replies))
    for response in stored:
        user = response.context_key
        is_rude = user.endswith("0")
        assert [result.score for result in response.results] == [0.75, not is_rude, 0.75]
        assert (replies[user]["retract"], response.session_id) == (is_rude, f"s-{user}")
        assert response.feedback_comment == ("[card]" if "has_feedback" in replies[user] else None)
    rated_users = sorted(user for user in replies if "has_feedback" in replies[user])
    assert rated_users and list_users("$ld:ai:feedback:user:negative") == rated_users
    assert CARD.encode() not in read_journal_files(path)
