"""The public runner types: the request, and the simple and chat forms of a runner."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import update_wrapper
from typing import Any, Literal, Protocol, runtime_checkable

from ldai._concurrency.event_loop import call_async
from ldai._messages.sample import Sample
from ldai._messages.sections import JudgeInput
from ldai._runners.replies import convert_reply
from ldai.errors import MisuseError, RunError
from ldai.models import LDMessage, LDTool, ModelRef, RunnerResult, ToolCall
lazy from ldai._messages.parsing import parse_conversation
lazy from ldai._messages.rendering import render_messages
lazy from ldai.providers._arguments import build_arguments

type Schema = dict[str, Any]
type Reply = Any
"""A `str`, a vendor's response object or a `RunnerResult`, or an awaitable of one."""


@runtime_checkable
class Runner(Protocol):
    """Calls a model with one string. `run` may be `def` or `async def`.

    A function of the same two arguments works too, and its `input` starts with the config's
    prompt. A runner may also have the `served_by` and `fingerprint()` of a `ChatRunner`.
    """

    def run(self, input: str, output_type: Schema | None = None, /) -> Reply:
        """Return the model's reply to `input`. `output_type` is the reply's JSON Schema."""


type RunFunction = Callable[[str, Schema | None], Reply]
type RunnerFactory = Callable[[Any], Runner | RunFunction | None]
"""Builds a runner from a resolved config, or returns `None` if it has none for that config."""
type RunnerChoice = Runner | RunFunction | RunnerFactory | None
"""The values of `runner=`: a runner, a function that acts as one, or a factory of those."""


@dataclass(slots=True)
class ChatRequest:
    """Everything that one model call needs.

    Attributes:
        messages: The conversation. In an agent's run it also holds the runner's earlier replies,
            each followed by its tool calls with their results.
        output_type: The JSON Schema of the reply.
        tools: The tools that the model may call.
        prompt: The messages that precede the conversation. For a judge, they are the rubric with
            this sample's variables, and the scale.
        output_name: The name of the reply's schema, for vendors that require one.
        check: Raises `RunError` for a reply that the caller cannot use. A cache can call it to
            avoid storing such a reply.
        model: The config's model name, after any override.
        provider: The config's provider name, after any override.
        region: The config's model region.
        parameters: The config's model parameters.
        sample: The sample that is being judged. It is `None` outside a judge.
        is_comparison: Whether a judge compares two responses instead of scoring one.
    """

    messages: Sequence[Any]
    output_type: Schema | None = None
    tools: Sequence[LDTool] = ()
    prompt: Sequence[LDMessage] | None = None
    output_name: str = "answer"
    check: Callable[[RunnerResult], Any] | None = None
    _: KW_ONLY
    model: str = ""
    provider: str = ""
    region: str | None = None
    parameters: Mapping[str, Any] = frozendict()
    sample: Sample | None = None
    is_comparison: bool = False

    def to_arguments(
        self, format: Literal["chat", "responses", "anthropic", "converse"]
    ) -> dict[str, Any]:
        """Return the whole request as keyword arguments for a vendor's client.

        Args:
            format: `"chat"` for OpenAI's `chat.completions`, `"responses"` for its `responses`,
                `"anthropic"` for Anthropic's `messages`, or `"converse"` for boto3's `converse`.

        Raises:
            RunError: The config names no model, or the format cannot carry the request's media.
        """
        return build_arguments(self, format)

    def as_text(self) -> str:
        """Return the conversation, without `prompt`, as the one string of a simple runner.

        Raises:
            RunError: The conversation has media, which a string cannot carry.
        """
        turns = [turn for turn in self.messages if not isinstance(turn, (RunnerResult, ToolCall))]
        if len(turns) == 1 and isinstance(turns[0], LDMessage):
            return turns[0].content
        if not all(isinstance(turn, LDMessage) for turn in turns):
            raise RunError(
                "the request has an image or a PDF, which needs a @chat_runner", "config"
            )
        return render_messages(parse_conversation(turns))


class ChatRunner(ABC):
    """A runner that receives the whole `ChatRequest`. Only `run_chat` is required.

    `Providers` and `@chat_runner` build these. Subclass it to stream, or to wrap another runner.

    Attributes:
        served_by: The model that actually answers, for events, prices and reports.
        config_error: If set, the runner cannot serve its config, and this is the reason.
        runs_on_any_loop: Whether an async call may run outside the event loop that submitted it.
        stops_when_cancelled: Whether an async call always ends as soon as it is cancelled. A
            deadline then needs no asyncio task of its own, which saves CPU time.
        reads_prompt: False for a runner that scores `request.sample` without a rubric.
    """

    served_by: ModelRef | tuple[str, str] | None = None
    config_error: str | None = None
    runs_on_any_loop = False
    stops_when_cancelled = False
    reads_prompt = True

    @abstractmethod
    def run_chat(self, request: ChatRequest) -> Reply:
        """Make one model call. It may be `def` or `async def`."""

    async def stream_chat(self, request: ChatRequest) -> AsyncGenerator[str | RunnerResult]:
        """Yield each chunk of text, then the complete result. By default there is one chunk."""
        reply = await call_async(type(self).__name__, self.run_chat, request)
        result = convert_reply(reply, request.output_type)
        yield result.content
        yield result

    def run(self, input: str, output_type: Schema | None = None) -> Any:
        """Answer one user message, as a simple `Runner` does."""
        request = ChatRequest([LDMessage("user", input)], output_type)
        if isinstance(input, JudgeInput):  # A simple runner is forwarding a judge's call.
            request.sample, request.is_comparison = input.sample, input.is_comparison
        return self.run_chat(request)

    def fingerprint(self) -> str | None:
        """Return a string that changes whenever the replies to the same request could.

        A batch reuses stored results only while it is unchanged. `None` means never.
        """
        return None


class FunctionChatRunner(ChatRunner):
    """The runner that `@chat_runner` returns. It calls the model that each request names."""

    def __init__(self, function: Callable[[ChatRequest], Reply]) -> None:
        update_wrapper(self, function)
        self.run_chat = function  # type: ignore[method-assign,assignment]

    def run_chat(self, request: ChatRequest) -> Reply:
        """Replaced by the function itself, so that an async one is detected as async."""

    def __call__(self, request: ChatRequest) -> Reply:
        return self.run_chat(request)


def chat_runner(function: Callable[[ChatRequest], Reply]) -> FunctionChatRunner:
    """Turn a sync or async function of a `ChatRequest` into a runner.

    Args:
        function: Returns a `str`, a vendor's response object or a `RunnerResult`.

    Returns:
        A runner for `runner=` or `runner_factory=`.

    Example:
        @chat_runner
        def call_model(request):
            return client.chat.completions.create(**request.to_arguments("chat"))
    """
    if not callable(function):
        raise MisuseError(f"chat_runner expects a function, got {type(function).__name__}")
    return FunctionChatRunner(function)


class UnusableRunner(ChatRunner):
    """The runner of a flag that the application cannot serve. Every call fails."""

    config_error: str
    runs_on_any_loop = True

    def __init__(self, config_error: str) -> None:
        self.config_error = config_error

    async def run_chat(self, request: ChatRequest) -> RunnerResult:
        """Raise a `config` failure."""
        raise RunError(self.config_error, "config")


class ConnectionOwner(ABC):
    """A factory whose connections are released when its client closes."""

    @abstractmethod
    def close(self) -> None:
        """Close the connections."""

    @abstractmethod
    async def close_async(self) -> None:
        """The async form of `close`."""
