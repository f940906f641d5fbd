"""A loopback server that implements all four API formats, and enforces each vendor's rules."""

import asyncio
import collections
import inspect
import json
import re
from dataclasses import dataclass

from aiohttp import web

from ldai.providers import Route
from ldai.providers._circuit_breaker import TimingPolicy
from tests.support.server import LoopbackServer
from tests.support.vendor_replies import (
    REPLIES,
    SIGNATURE,
    FakeResponse,
    build_stream_chunks,
    build_stream_events,
    error_body,
)
lazy from tests.support import vendor_types

FORMATS = list(REPLIES)
KEY = "sk-test-SECRET-123"
_PATHS = {"completions": "chat", "responses": "responses", "messages": "anthropic"}


@dataclass
class ReceivedRequest:
    request: web.Request
    raw: bytes

    def __post_init__(self):
        self.body = json.loads(self.raw)
        self.text = self.raw.decode()
        self.headers = self.request.headers
        self.path = self.request.raw_path
        self.connection = self.request.transport.get_extra_info("peername")
        self.format = _PATHS.get(self.request.path.rpartition("/")[2], "converse")
        self.is_vertex = self.path.endswith("awPredict")
        if self.is_vertex:
            self.format = "anthropic"
        self.turns = self.body.get("messages") or self.body.get("input")
        self.streaming = self.body.get("stream") or self.path.endswith("-stream")

    @property
    def output_mode(self):
        if '"json_schema"' in self.text:
            return "schema"
        return "tool" if "tool_choice" in self.body or '"toolChoice"' in self.text else "prompt"

    @property
    def tool_results(self):
        """The last non-assistant messages, as JSON text."""
        return json.dumps([t for t in self.turns[-3:] if t.get("role") != "assistant"])

    def answer(self, value):
        """Return a response with `value`, in this request's output mode."""
        if self.output_mode != "tool":
            return FakeResponse(json.dumps(value))
        return FakeResponse(
            calls=[("submit_verdict" if "submit_verdict" in self.text else "submit_answer", value)]
        )


def build_timing(**settings):
    """Return a value for `Providers(_timing=...)`."""
    return TimingPolicy(**settings)


class ManualClock:
    """A clock for `build_timing` that moves only when a test adds to `now`."""

    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now


def reply_with_error(message, status=400, headers=None, **fields):
    return lambda received: web.json_response(
        error_body(received.format, message, **fields), status=status, headers=headers
    )


def reply_with_score(value):
    return lambda received: received.answer({"explanation": "Because.", "score": value})


def send_bytes(chunks, *, then_hang=False):
    async def respond(received):
        response = web.StreamResponse()
        await response.prepare(received.request)
        for chunk in chunks:
            await response.write(chunk)
            await asyncio.sleep(0)
        if then_hang:
            await asyncio.Future()
        return response

    return respond


async def hang(received):
    await asyncio.Future()


def reset_connection(received):
    received.request.transport.abort()
    return web.Response()


class FakeVendor(LoopbackServer):
    """Plays `script`, then `default`. A step is a response, or a function that returns one."""

    def __init__(self, *, strict=True):
        self.script = collections.deque()
        self.default = reply_with_score(0.75)
        self.requests = []
        self.violations = []
        self._strict = strict
        if strict:  # This takes seconds, which must not count towards the first request's timeout.
            vendor_types.load_validators()

    def route(self, format, **options):
        base_url = self.url + ("/v1" if format in ("chat", "responses") else "")
        return Route(format, base_url, **{"api_key": KEY, **options})

    def env(self):
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "ANTHROPIC_BASE_URL": self.url,
            "OPENAI_API_KEY": KEY,
            "ANTHROPIC_API_KEY": KEY,
        }

    async def handle(self, request):
        received = ReceivedRequest(request, await request.read())
        if self._strict:
            self.requests.append(received)
            self._record_violation(_check_request, received)
        step = self.script.popleft() if self.script else self.default
        while callable(step):
            step = step(received)
            step = await step if inspect.iscoroutine(step) else step
        if not isinstance(step, FakeResponse):
            return step
        if self._strict:
            self._record_violation(_check_reply, received, step)
        if received.streaming:
            return await send_bytes(build_stream_chunks(received.format, step))(received)
        return web.json_response(REPLIES[received.format](step))

    def _record_violation(self, check, *args):
        try:
            check(*args)
        except Exception as error:
            self.violations.append(error)


def _check_reply(received, response):
    vendor_types.check_reply(received.format, REPLIES[received.format](response))
    for name, event in build_stream_events(received.format, response) if received.streaming else ():
        vendor_types.check_event(received.format, name, event)


def _check_request(received):
    body, text = received.body, received.text
    if received.is_vertex:
        assert "model" not in body and body["anthropic_version"] == "vertex-2023-10-16"
        body = {"model": "m", **{n: v for n, v in body.items() if n != "anthropic_version"}}
    vendor_types.check_request(received.format, body)
    assert received.headers["content-type"] == "application/json"
    assert text.count('"call0"') % 2 == 0, "each tool call needs its result"
    assert '"call0"' not in text or SIGNATURE in text, "reasoning must be echoed"
    if received.format in ("anthropic", "converse"):
        assert '"text":""' not in text and '"content":""' not in text, "empty text"
        is_resumed = '"server_tool_use"' in json.dumps(received.turns[-1])
        assert received.turns[-1]["role"] == "user" or is_resumed, "no prefill"
        assert all(turn["role"] != "system" for turn in received.turns)
        native = json.dumps(body.get("output_config") or body.get("outputConfig")).replace("\\", "")
        assert '"minimum"' not in native and '"reasoning"' not in native
        assert native.count('"properties"') == native.count('"additionalProperties": false')
    is_vendor_client = "x-stainless-lang" in received.headers
    if received.format == "anthropic" and not (received.is_vertex or is_vendor_client):
        assert received.headers["anthropic-version"] == "2023-06-01"
    if received.format == "converse":
        assert [turn["role"] for turn in received.turns] == (["user", "assistant"] * 99)[
            : len(received.turns)
        ]
        assert '"toolUse"' not in text or "toolConfig" in body
    if received.format == "responses":
        assert is_vendor_client or body["store"] is False
        assert body.get("max_output_tokens", 16) >= 16
    if '"strict":true' in text:
        assert text.count('"properties"') == text.count('"additionalProperties":false')
        assert '"prefixItems"' not in text and '"format":"uri"' not in text
        assert not re.search(r',"\$ref"|"\$ref":"[^"]*",', text), "a $ref must stand alone"
