"""Runners that answer from a script."""

import asyncio
import json
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from ldai._messages.types import Message
from ldai._runners.runner import ChatRequest, ChatRunner
from ldai.errors import MisuseError
from ldai.models import (
    LDAIMetrics,
    RunnerResult,
    TokenUsage,
    ToolCall,
)

type Reply = (
    float
    | str
    | dict[str, Any]
    | RunnerResult
    | Exception
    | ToolUse
    | Delayed
    | Callable[[str], Any]
)


@dataclass(frozen=True)
class Delayed:
    """A reply that comes after `seconds`. With `math.inf`, the runner hangs."""

    seconds: float
    reply: Reply = 1.0


@dataclass(frozen=True)
class ToolUse:
    """A reply that calls a tool. The next call's input is the tool's result."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)


class Call(NamedTuple):
    """The arguments of one call of a scripted runner."""

    input: str
    output_type: dict[str, Any] | None


class _BaseScriptedRunner(ChatRunner):
    def __init__(self, *replies: Reply, tokens: TokenUsage | None = None) -> None:
        if not replies:
            raise MisuseError("a scripted runner needs at least one reply")
        self.calls: list[Call] = []
        self._replies = replies
        self._tokens = tokens
        self._lock = threading.Lock()

    def fingerprint(self) -> str:
        """Describe the script, so that a batch reuses its results. A function counts by name."""
        return repr([getattr(reply, "__qualname__", reply) for reply in self._replies])

    def _record_call(self, call: Call) -> Delayed:
        with self._lock:
            reply = self._replies[min(len(self.calls), len(self._replies) - 1)]
            self.calls.append(call)
        return reply if isinstance(reply, Delayed) else Delayed(0, reply)

    def _build_result(self, reply: Reply, input: str) -> RunnerResult:
        if callable(reply):
            reply = reply(input)
        if isinstance(reply, BaseException):
            raise reply
        if isinstance(reply, RunnerResult):
            return reply
        metrics = LDAIMetrics(True, self._tokens)
        if isinstance(reply, ToolUse):
            return RunnerResult("", metrics, tool_calls=[ToolCall(reply.name, reply.arguments)])
        if isinstance(reply, str):
            return RunnerResult(reply, metrics)
        parsed = reply if isinstance(reply, dict) else {"reasoning": "Scripted.", "score": reply}
        return RunnerResult(json.dumps(parsed), metrics, parsed=parsed)


def _get_input_text(request: ChatRequest) -> str:
    """Return what is new to the model: the last tool results, or else the messages."""
    results = list(takewhile(lambda turn: isinstance(turn, ToolCall), reversed(request.messages)))
    if results:
        return "\n".join(call.result or "" for call in results[::-1] if isinstance(call, ToolCall))
    last = request.messages[-1]
    if request.tools or any(isinstance(message, Message) for message in request.messages):
        return last.text if isinstance(last, Message) else str(last.content)
    return request.as_text()


def _to_submission(reply: RunnerResult, request: ChatRequest) -> RunnerResult:
    """Convert structured output to a call of the tool that an agent has for it."""
    for tool in request.tools:
        if tool.name in ("submit_verdict", "submit_answer") and reply.parsed is not None:
            return RunnerResult("", reply.metrics, tool_calls=[ToolCall(tool.name, reply.parsed)])
    return reply


class ScriptedRunner(_BaseScriptedRunner):
    """A sync runner that returns its replies in order, then repeats the last. See `calls`.

    A number is a verdict's score, a string is the model's text, and a dict is structured output.
    An exception is raised, a `RunnerResult` is returned as it is, and a function is called with
    the input to give the reply. `ToolUse` calls an agent's tool. `Delayed` delays any of these.
    """

    def run(self, input: str, output_type: dict[str, Any] | None = None) -> RunnerResult:
        """Return the next reply."""
        step = self._record_call(Call(input, output_type))
        if math.isinf(step.seconds):
            threading.Event().wait()
        elif step.seconds:
            time.sleep(step.seconds)
        return self._build_result(step.reply, input)

    def run_chat(self, request: ChatRequest) -> RunnerResult:
        """Return the next reply."""
        return _to_submission(self.run(_get_input_text(request), request.output_type), request)


class AsyncScriptedRunner(_BaseScriptedRunner):
    """The same as `ScriptedRunner`, with an async `run`."""

    async def run(self, input: str, output_type: dict[str, Any] | None = None) -> RunnerResult:
        """Return the next reply."""
        step = self._record_call(Call(input, output_type))
        if step.seconds:
            await asyncio.sleep(step.seconds)
        return self._build_result(step.reply, input)

    async def run_chat(self, request: ChatRequest) -> RunnerResult:
        """Return the next reply."""
        return _to_submission(
            await self.run(_get_input_text(request), request.output_type), request
        )
