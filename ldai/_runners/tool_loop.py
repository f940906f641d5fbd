"""The tool loop of agents, graphs and agent judges."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ldai._runners.adapter import RunnerAdapter
from ldai._runners.runner import ChatRequest
from ldai._runners.tools import Tool, build_error_result, parse_arguments
from ldai.errors import RunError
from ldai.models import LDMessage, LDTool, RunnerResult, TokenUsage, ToolCall, sum_tokens


class TerminalTool(NamedTuple):
    """A tool that ends the loop. If `read` raises `ValueError`, the loop continues."""

    definition: LDTool
    read: Callable[[dict[str, Any]], Any]


class ToolLoopResult(NamedTuple):
    """The model's last reply and, if it called a terminal tool, that tool's name and value."""

    reply: RunnerResult
    exit: str | None = None
    value: Any = None


@dataclass
class Transcript:
    """The usage and the steps so far, which remain available if the loop fails."""

    tokens: TokenUsage | None = None
    tool_names: list[str] = field(default_factory=list)
    steps: list[LDMessage | ToolCall] = field(default_factory=list)


@asynccontextmanager
async def enforce_timeout(seconds: float) -> AsyncIterator[None]:
    """Raise a `timeout` failure if the block takes more than `seconds`."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise RunError(f"the agent timed out after {seconds:g} s", "timeout") from None


class ToolLoop:
    """Alternates model calls and tool calls until the model answers or calls a terminal tool.

    With `reminder`, a reply without tool calls gets that message, and the loop continues.
    `redact` is applied to each tool result before the model receives it.
    """

    def __init__(
        self,
        tools: Iterable[Tool],
        exits: Iterable[TerminalTool] = (),
        *,
        max_turns: int,
        timeout: float,
        reminder: str | None = None,
        redact: Callable[[str], str] | None = None,
    ) -> None:
        self._redact = redact
        self._tools = {tool.definition.name: tool for tool in tools}
        self._exits = {exit.definition.name: exit for exit in exits}
        self._max_turns = max_turns
        self._timeout = timeout
        self._reminder = reminder

    async def run(
        self, runner: RunnerAdapter, request: ChatRequest, transcript: Transcript
    ) -> ToolLoopResult:
        """Run the loop from `request`. A failure carries the tokens of every turn."""
        definitions = [tool.definition for tool in self._tools.values()]
        definitions += [exit.definition for exit in self._exits.values()]
        request = replace(request, tools=[*request.tools, *definitions])
        try:
            async with enforce_timeout(self._timeout):
                return await self._run_turns(runner, request, transcript)
        except RunError as error:
            error.tokens = sum_tokens(transcript.tokens, error.tokens)
            raise

    async def _run_turns(
        self, runner: RunnerAdapter, request: ChatRequest, transcript: Transcript
    ) -> ToolLoopResult:
        for remaining_turns in reversed(range(self._max_turns)):
            reply = await runner.call_async(request)
            transcript.tokens = sum_tokens(transcript.tokens, reply.metrics.tokens)
            if not reply.tool_calls and not self._reminder:
                return ToolLoopResult(reply)
            terminal_calls = [call for call in reply.tool_calls if call.name in self._exits]
            if not remaining_turns and not terminal_calls:
                break  # Tools have side effects, and no turn remains to use their results.
            if reply.content.strip():
                transcript.steps.append(LDMessage("assistant", reply.content))
            results = [
                await self._call_tool(c, transcript)
                for c in reply.tool_calls
                if c not in terminal_calls
            ]
            if terminal_calls:
                try:
                    return ToolLoopResult(
                        reply, terminal_calls[0].name, self._parse_terminal_call(terminal_calls)
                    )
                except ValueError as error:
                    results += [build_error_result(call, error) for call in terminal_calls]
            next_turns: Sequence[LDMessage | ToolCall]
            next_turns = results or [LDMessage("user", self._reminder or "")]
            # Append only: Claude rejects its thinking blocks if an earlier turn has changed.
            request = replace(request, messages=[*request.messages, reply, *next_turns])
        raise RunError(f"the agent did not finish within {self._max_turns} turns", "turns")

    async def _call_tool(self, call: ToolCall, transcript: Transcript) -> ToolCall:
        if call.name not in self._tools:
            return build_error_result(call, f"there is no tool {call.name!r}")
        transcript.tool_names.append(call.name)
        completed = await self._tools[call.name].call(call)
        if self._redact:
            completed = replace(completed, result=self._redact(completed.result or ""))
        transcript.steps.append(completed)
        return completed

    def _parse_terminal_call(self, calls: list[ToolCall]) -> Any:
        first = calls[0]
        if any((call.name, call.arguments) != (first.name, first.arguments) for call in calls):
            raise ValueError(f"make just one call to {' or '.join(self._exits)}")
        return self._exits[first.name].read(parse_arguments(first))
