"""An agent config that runs its tools and tracks itself."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypedDict

from ldai._background.evaluator import BackgroundEvaluator
from ldai._concurrency.event_loop import call_blocking
from ldai._json import to_json
from ldai._json_schema import needs_object_wrapper, wrap_in_object
from ldai._managed.base import Managed
from ldai._managed.configs import AIAgentConfig
from ldai._managed.output import OutputParser, OutputType
from ldai._managed.run import ManagedRun
from ldai._runners.adapter import RunnerAdapter
from ldai._runners.runner import ChatRequest, Runner
from ldai._runners.tool_loop import TerminalTool, ToolLoop, ToolLoopResult, enforce_timeout
from ldai._runners.tools import Tool, Tools, index_tools_by_name
from ldai.errors import RunError
from ldai.models import LDAIMetrics, LDTool, RunnerResult

_ANSWER_TOOL = "submit_answer"


class AgentOptions(TypedDict, total=False):
    """The options of `create_agent`.

    `max_turns` limits the model calls of one run, and `timeout` its seconds, tools included.
    """

    max_turns: int
    timeout: float
    output_type: OutputType
    background: BackgroundEvaluator | None


class ManagedAgent(Managed[AIAgentConfig]):
    """Runs an agent config with its tools, and tracks each run. `create_agent` returns one.

    It keeps no history, so it is safe to share between users. A runner that has only `run` is
    called once, and must call its own tools.
    """

    def __init__(
        self,
        config: AIAgentConfig,
        runner: Runner | RunnerAdapter,
        tools: Tools = None,
        *,
        max_turns: int = 20,
        timeout: float = 600.0,
        output_type: OutputType = None,
        background: BackgroundEvaluator | None = None,
    ) -> None:
        super().__init__(config, runner, output_type=output_type, background=background)
        self._functions = index_tools_by_name(tools)
        self._max_turns = max_turns
        self._timeout = timeout

    def _get_reply(self, run: ManagedRun) -> RunnerResult:
        reply: RunnerResult = call_blocking(
            self._get_reply_async, run, async_method_name="run_async"
        )
        return reply

    async def _get_reply_async(self, run: ManagedRun) -> RunnerResult:
        reply, _ = await self._run_tool_loop(run, ())
        return reply

    async def _run_tool_loop(
        self, run: ManagedRun, handoffs: Sequence[TerminalTool]
    ) -> tuple[RunnerResult, ToolLoopResult | None]:
        """Return the reply, and the loop's result if it ended with one of `handoffs`."""
        tools = self._bind_tools(has_handoffs=bool(handoffs))
        if not self._adapter.supports_chat:
            async with enforce_timeout(self._timeout):
                return await self._adapter.call_async(run.build_request()), None
        parser = run.output_parser
        loop = ToolLoop(
            tools,
            [*handoffs, _build_answer_tool(parser)] if parser else handoffs,
            max_turns=self._max_turns,
            timeout=self._timeout,
            reminder=f"Give your final answer by calling {_ANSWER_TOOL}." if parser else None,
        )
        request = ChatRequest(run.build_messages(), tools=self._get_hosted_tools())
        result = await loop.run(self._adapter, request, run.transcript)
        metrics = LDAIMetrics(True, run.transcript.tokens)
        reply = RunnerResult(result.reply.content, metrics, result.reply.raw)
        if result.exit == _ANSWER_TOOL:
            reply.content, reply.parsed = to_json(result.value), result.value
        return reply, None if result.exit in (None, _ANSWER_TOOL) else result

    def _get_hosted_tools(self) -> list[LDTool]:
        tools = (self.config.tools or {}).values()
        return [tool for tool in tools if tool.hosted and tool.name not in self._functions]

    def _bind_tools(self, *, has_handoffs: bool) -> list[Tool]:
        """Return the flag's tools with their functions, or raise a `config` failure."""
        if self._adapter.config_error:
            raise RunError(self._adapter.config_error, "config")
        key = self.config.key
        hosted = self._get_hosted_tools()
        defined = [tool for tool in (self.config.tools or {}).values() if tool not in hosted]
        if not self._adapter.supports_chat:
            if has_handoffs or (defined and self._functions):
                raise RunError(
                    f"the runner of {key!r} cannot call tools or hand off; use @chat_runner",
                    "config",
                )
            return []
        if missing := [tool.name for tool in defined if tool.name not in self._functions]:
            raise RunError(f"the agent {key!r} has no function for the tools {missing}", "config")
        return [Tool(replace(tool, type=None), self._functions[tool.name]) for tool in defined]


def _build_answer_tool(parser: OutputParser) -> TerminalTool:
    """Offer the output type as a tool: not every model can follow a schema and use tools too."""
    schema = parser.schema
    is_wrapped = needs_object_wrapper(schema)

    def read_answer(arguments: dict[str, Any]) -> Any:
        value = arguments.get("value") if is_wrapped else arguments
        parser.validate(value)
        return value

    parameters = wrap_in_object(schema) if is_wrapped else schema
    definition = LDTool(
        _ANSWER_TOOL, "Give your final answer with this tool.", parameters=parameters
    )
    return TerminalTool(definition, read_answer)
