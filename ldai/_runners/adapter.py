"""Adapts every form of runner, once, to one interface that takes a `ChatRequest`."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from inspect import Parameter
from typing import Any
from weakref import WeakKeyDictionary

from ldai._concurrency.call_context import current_call
from ldai._concurrency.event_loop import call_async, call_blocking, call_on_loop, is_async
from ldai._configs.config import AIConfig
from ldai._messages.sections import JudgeInput
from ldai._runners.replies import convert_reply, raise_vendor_error
from ldai._runners.runner import ChatRequest, FunctionChatRunner, RunnerChoice
from ldai._values import get_signature
from ldai.errors import MisuseError, NoRunnerError, RouteError, RunError, format_error
from ldai.models import LDMessage, ModelRef, RunnerResult

# Reading a signature takes as long as the rest of `create_judge`.
_parameters_by_function: WeakKeyDictionary[Any, Mapping[str, Parameter]] = WeakKeyDictionary()


class RunnerAdapter:
    """Calls an application's runner, and returns a successful `RunnerResult` or raises.

    Attributes:
        runner: The application's runner.
        factory: The factory that built `runner`, if any.
        supports_chat: Whether `runner` receives the request itself.
        takes_whole_request: Whether it also uses the request's prompt, tools and media.
    """

    def __init__(self, config: AIConfig, runner: Any, factory: Any = None) -> None:
        self.runner = runner
        self.factory = factory
        self.supports_chat = hasattr(runner, "run_chat")
        self.function = runner.run_chat if self.supports_chat else getattr(runner, "run", runner)
        self.is_async = is_async(self.function)
        served_by = getattr(runner, "served_by", None)
        self.served_by = ModelRef(*served_by) if isinstance(served_by, tuple) else config.served_by
        # A simple runner's attributes are its own, even if they have these names.
        options = runner if self.supports_chat else None
        self.config_error: str | None = getattr(options, "config_error", None)
        self.reads_prompt: bool = getattr(options, "reads_prompt", True)
        self.stops_when_cancelled: bool = getattr(options, "stops_when_cancelled", False)
        self._runs_on_any_loop = getattr(options, "runs_on_any_loop", False)
        self.takes_whole_request = self.supports_chat and self.reads_prompt
        self.owns_model = factory is None and type(runner) is not FunctionChatRunner
        self._config = config
        # An instance owns the flag's prompt, as in LaunchDarkly's SDKs. A function owns none.
        has_prompt = factory or (self.function is not runner and config.has_flag)
        self._own_prompt = (getattr(config, "messages", None) or []) if has_prompt else None

    def fingerprint(self) -> str | None:
        """Return the runner's fingerprint, if it has one."""
        return self.runner.fingerprint() if hasattr(self.runner, "fingerprint") else None

    def call(self, request: ChatRequest, async_method_name: str) -> RunnerResult:
        """Make one model call, and block until it ends."""
        function, arguments = self._bind_request(request)
        try:
            reply = call_blocking(function, *arguments, async_method_name=async_method_name)
        except Exception as error:
            raise_vendor_error(error)
            raise
        return convert_reply(reply, request.output_type)

    async def call_async(self, request: ChatRequest) -> RunnerResult:
        """The async form of `call`. A sync runner runs on a thread."""
        function, arguments = self._bind_request(request)
        context = None if self._runs_on_any_loop else current_call.get()
        try:
            if not self.is_async:
                reply = await call_async(self._config.key, function, *arguments)
            elif context and context.application_loop:
                reply = await call_on_loop(context.application_loop, function, *arguments)
            else:
                reply = await function(*arguments)
        except Exception as error:
            raise_vendor_error(error)
            raise
        return convert_reply(reply, request.output_type)

    async def stream(self, request: ChatRequest) -> AsyncGenerator[str | RunnerResult]:
        """Yield each chunk of text, then the complete result."""
        if not hasattr(self.runner, "stream_chat"):
            result = await self.call_async(request)
            yield result.content
            yield result
            return
        try:
            async with aclosing(self.runner.stream_chat(self._complete_request(request))) as chunks:
                async for chunk in chunks:
                    is_text = isinstance(chunk, str)
                    yield chunk if is_text else convert_reply(chunk, request.output_type)
        except Exception as error:
            raise_vendor_error(error)
            raise

    def _complete_request(self, request: ChatRequest) -> ChatRequest:
        """Set the fields of `request` that come from the config, and return it."""
        config = self._config
        if request.prompt is None:
            request.prompt = config.prompt
        if model := config.model:
            request.model, request.region = model.name, model.region
            request.parameters = frozendict(model.parameters or {})
        request.provider = config.provider.name if config.provider else ""
        return request

    def _bind_request(self, request: ChatRequest) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Return the function to call, and its arguments in the runner's own form."""
        if self.supports_chat:
            return self.function, (self._complete_request(request),)
        text: Any = getattr(request.messages[0], "content", None) if request.sample else None
        if not isinstance(text, JudgeInput):
            if self.function is self.runner and not self.factory:  # A function owns no prompt.
                prompt = self._config.prompt if request.prompt is None else request.prompt
                request = ChatRequest([*prompt, *request.messages], request.output_type)
            return self.function, (request.as_text(), request.output_type)
        function, text.prompt = self.function, request.prompt or []
        if text.prompt != self._own_prompt:
            if self.factory:
                config = self._config.with_prompt(text.prompt)
                if (adapter := _call_factory(self.factory, config)) is None:
                    raise RunError("the factory returned None for this sample's rubric", "config")
                function = adapter.function
            else:
                text = text.with_text("\n\n".join([*(m.content for m in text.prompt), text]))
                text.prompt = []
        return function, (text, request.output_type)


def adapt_runner(
    config: AIConfig,
    runner: RunnerChoice | RunnerAdapter = None,
    runner_factory: RunnerChoice = None,
    factory_prompt: Sequence[LDMessage] | None = None,
) -> RunnerAdapter:
    """Return the adapter of `runner`, or of the runner that a factory builds for `config`.

    Args:
        config: The config to serve.
        runner: A runner, a function or a factory. It takes precedence over `runner_factory`.
        runner_factory: A factory, whatever its signature.
        factory_prompt: Replaces the prompt in the config that a factory receives.

    Raises:
        NoRunnerError: There is no factory, or it raised or returned `None`.
    """
    if isinstance(runner, RunnerAdapter):
        return runner
    factory = runner_factory if runner is None else runner
    if is_runner(runner) or type(factory) is FunctionChatRunner:
        return RunnerAdapter(config, factory)
    if factory is None:
        raise NoRunnerError("pass runner=, or give the client a runner_factory", "config")
    if not callable(factory):
        kind = type(factory).__name__
        raise MisuseError(f"runner must be a runner, a function or a factory, got {kind}")
    config = config if factory_prompt is None else config.with_prompt(factory_prompt)
    try:
        adapter = _call_factory(factory, config)
    except MisuseError, RouteError:
        raise
    except Exception as error:
        # A flag edit, such as removing the model, can make any factory raise.
        hint = ". Does it need @chat_runner?" * hasattr(
            ChatRequest, str(getattr(error, "name", ""))
        )
        raise NoRunnerError(f"the factory raised {format_error(error)}{hint}", "config") from error
    if adapter is None:
        raise NoRunnerError("the factory returned None", "config")
    return adapter


def _call_factory(factory: Any, config: AIConfig) -> RunnerAdapter | None:
    if is_async(factory):
        raise MisuseError("a factory cannot be async. Does this function need @chat_runner?")
    # The official SDK's runners keep a history by default, which would leak between users.
    is_stateful = config.KIND == "judge" and "multi_turn" in _get_parameters(factory)
    runner = factory(config, multi_turn=False) if is_stateful else factory(config)
    if runner is not None and not is_runner(runner):
        raise MisuseError(f"the factory must return a runner or None, got {type(runner).__name__}")
    return None if runner is None else RunnerAdapter(config, runner, factory)


def is_runner(value: object) -> bool:
    """Return whether `value` is a runner, or a function that accepts two positional arguments."""
    if value is None or isinstance(value, type):
        return False
    if callable(getattr(value, "run", None)):
        return True
    parameters = _get_parameters(value)
    kinds = [parameter.kind for parameter in parameters.values()]
    positional_count = sum(kind <= Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    accepts_two = positional_count >= 2 or Parameter.VAR_POSITIONAL in kinds
    return accepts_two and "multi_turn" not in parameters


def accepts_override(runner: object) -> bool:
    """Return whether the config decides the model: true for all but a runner that owns one."""
    return type(runner) is FunctionChatRunner or not is_runner(runner)


def validate_factory(factory: Any) -> Any:
    """Return `factory`, or raise `MisuseError` if it cannot be a `runner_factory`."""
    if factory is None or isinstance(factory, (type, FunctionChatRunner)):
        return factory
    parameters = list(_get_parameters(factory).values())[1:]
    needs_more = any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    if not callable(factory) or (needs_more and is_runner(factory)):
        kind = type(factory).__name__
        raise MisuseError(f"runner_factory must be a function of a config, got {kind}; use runner=")
    return factory


def _get_parameters(function: Any) -> Mapping[str, Parameter]:
    with suppress(KeyError, TypeError):
        return _parameters_by_function[function]
    parameters: Mapping[str, Parameter] = {}
    with suppress(TypeError, ValueError):  # It has no signature, or cannot be a weak key.
        parameters = _parameters_by_function[function] = get_signature(function).parameters
    return parameters
