"""Runs an agent graph from its root, letting each agent hand off along its edges."""

# A graph drives its agents through methods that are private to this package.
# ruff: noqa: SLF001

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, Unpack

from ldai._concurrency.event_loop import call_blocking
from ldai._managed.agent import ManagedAgent
from ldai._managed.base import Prompt, RunOptions, build_conversation
from ldai._managed.graph import AgentGraphDefinition, Edge
from ldai._managed.run import ManagedResult
from ldai._messages.rendering import render_messages
from ldai._messages.types import Message, TextPart
from ldai._runners.tool_loop import TerminalTool
from ldai.errors import RunError
from ldai.models import LDTool, sum_tokens
from ldai.tracker import AIGraphMetrics, AIGraphTracker
from ldai.tracker._run_tracker import get_elapsed_ms
lazy from ldai._messages.parsing import Messages

_NOTE_SCHEMA = {"type": "string", "description": "What the next agent needs to know."}


@dataclass(frozen=True, slots=True)
class ManagedGraphResult:
    """The last agent's answer. `steps` has each agent's own result and tracker, in order."""

    content: str
    parsed: Any
    raw: Any = field(repr=False)
    metrics: AIGraphMetrics
    tracker: AIGraphTracker = field(repr=False)
    steps: list[ManagedResult] = field(repr=False)


class ManagedAgentGraph:
    """Runs a graph of agents from its root. `create_agent_graph` returns one.

    It keeps no history, so it is safe to share between users.
    """

    def __init__(
        self, graph: AgentGraphDefinition, agents: Mapping[str, ManagedAgent], max_steps: int
    ) -> None:
        """`agents` has the agents that are reachable from the root, with the root first."""
        self.graph = graph
        self._agents = agents
        self._max_steps = max_steps

    def run(
        self, prompt: Prompt, history: Messages | None = None, **options: Unpack[RunOptions]
    ) -> ManagedGraphResult:
        """Run agents from the root until one answers, and record the run.

        Args:
            prompt: The user's message: a string, or a list of strings and image or PDF parts.
            history: The conversation before it.
            **options: The options of `ManagedAgent.run`.

        Returns:
            The last agent's answer, with each agent's own result.

        Raises:
            RunError: An agent failed, or the run exceeded `max_steps`. This has been recorded.
        """
        result: ManagedGraphResult = call_blocking(
            lambda: self.run_async(prompt, history, **options), async_method_name="run_async"
        )
        return result

    async def run_async(
        self, prompt: Prompt, history: Messages | None = None, **options: Unpack[RunOptions]
    ) -> ManagedGraphResult:
        """The async form of `run`."""
        messages = build_conversation(prompt, history)
        tracker, start_time = self.graph.create_tracker(), perf_counter()
        metrics = AIGraphMetrics(success=False)
        try:
            steps = await self._run_steps(messages, options, tracker, metrics)
        except RunError as error:
            error.tokens = metrics.tokens = sum_tokens(metrics.tokens, error.tokens)
            tracker.track_metrics(metrics, get_elapsed_ms(start_time))
            raise
        metrics.success = True
        tracker.track_metrics(metrics, get_elapsed_ms(start_time))
        last = steps[-1]
        return ManagedGraphResult(
            last.content, last.parsed, last.raw, tracker.get_summary(), tracker, steps
        )

    async def _run_steps(
        self,
        messages: Sequence[Message],
        options: RunOptions,
        tracker: AIGraphTracker,
        metrics: AIGraphMetrics,
    ) -> list[ManagedResult]:
        for key, agent in self._agents.items():
            agent._bind_tools(has_handoffs=bool(self._get_edges(key)))
        steps: list[ManagedResult] = []
        source, key = None, next(iter(self._agents))
        while True:
            try:
                if len(steps) >= self._max_steps:
                    raise RunError(f"the graph did not finish within {len(steps)} steps", "turns")
                metrics.path.append(key)
                result, target, messages = await self._run_agent(key, messages, options)
            except RunError:
                if source is not None:
                    tracker.track_handoff_failure(source, key)
                raise
            if source is not None:
                tracker.track_handoff_success(source, key)
            steps.append(result)
            metrics.tokens = sum_tokens(metrics.tokens, result.metrics.tokens)
            if target is None:
                return steps
            source, key = key, target

    async def _run_agent(
        self, key: str, messages: Sequence[Message], options: RunOptions
    ) -> tuple[ManagedResult, str | None, Sequence[Message]]:
        """Return an agent's result, the key of the next agent, and that agent's conversation."""
        agent = self._agents[key]
        with agent._create_run(messages, options) as run, run.observation.active():
            reply, handoff = await agent._run_tool_loop(
                run, _build_handoff_tools(self._get_edges(key))
            )
            if handoff is None:
                return run.finish(reply), None, messages
            target, note = handoff.value
            reply.content = f"[hands off to {target}] {note}".rstrip()
            result = run.finish(reply, is_answer=False)
        # As text, since the next agent may run on another vendor's model.
        work = render_messages([*result.steps, Message("assistant", (TextPart(reply.content),))])
        handoff_message = (
            f"The agent {key} has worked on this, and you take over from here:\n{work}"
        )
        return result, target, [*messages, Message("user", (TextPart(handoff_message),))]

    def _get_edges(self, key: str) -> list[Edge]:
        node = self.graph.get_node(key)
        return node.get_edges() if node else []


def _build_handoff_tools(edges: list[Edge]) -> list[TerminalTool]:
    tools: dict[str, TerminalTool] = {}
    for index, edge in enumerate(edges):
        target = edge.target_config
        name = f"transfer_to_{re.sub(r'[^A-Za-z0-9_-]', '_', target)}"[:58]
        name = f"{name}_{index}" if name in tools else name
        description = edge.handoff.get("description")
        definition = LDTool(
            name,
            description
            if isinstance(description, str)
            else f"Hand this over to the agent {target}.",
            parameters={"type": "object", "properties": {"note": _NOTE_SCHEMA}},
        )
        tools[name] = TerminalTool(definition, partial(_read_handoff, target))
    return list(tools.values())


def _read_handoff(target: str, arguments: dict[str, Any]) -> tuple[str, str]:
    return target, str(arguments.get("note") or "")
