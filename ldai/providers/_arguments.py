"""Builds keyword arguments for a vendor's own client, from a config or a `ChatRequest`."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from ldai._configs.config import AIConfig
from ldai._logging import RateLimitedLogger
from ldai._messages.parsing import list_entries
from ldai._runners.runner import ChatRequest
from ldai.errors import MisuseError, RunError
from ldai.models import LDMessage
from ldai.providers._adapters import API_ADAPTERS, converse
from ldai.providers._adapters.base import (
    Json,
    ModelRequest,
    get_default_max_tokens,
    get_thinking_budget,
)
from ldai.providers._adapters.conversation import build_model_request
from ldai.providers._parameters import normalize_parameters
from ldai.providers._structured import get_output_schema

# Other Chat servers accept these, but OpenAI's client has no keyword argument for them.
_EXTRA_BODY_PARAMETERS = ("top_k", "min_p", "repetition_penalty", "thinking")
# Anthropic's client uses an API version that rejects these.
_UNSUPPORTED_PARAMETERS = {"anthropic": ("temperature", "top_p", "top_k")}
# Above this `max_tokens`, Anthropic's client requires streaming or an explicit timeout.
_ANTHROPIC_MAX_UNSTREAMED_TOKENS = 21_333
_ANTHROPIC_MIN_ANSWER_TOKENS = 4096
_ANTHROPIC_LONG_TIMEOUT_SECONDS = 3600

_logger = RateLimitedLogger()


def request_arguments(
    config: AIConfig,
    format: Literal["chat", "responses", "anthropic", "converse"],
    messages: str | Iterable[Any] = (),
) -> dict[str, Any]:
    """Return a config's model, prompt, tools and parameters as arguments for a vendor's client.

        arguments = request_arguments(config, "responses", "Where is my order?")
        response = openai_client.responses.create(**arguments)

    Args:
        config: A completion, agent or judge config.
        format: "chat" for OpenAI's `chat.completions`, "responses" for its `responses`,
            "anthropic" for Anthropic's `messages`, or "converse" for boto3's `converse`.
        messages: What follows the config's prompt: the user's text, or a list. Its items can be
            `LDMessage`s, `Message`s with images and PDFs, or messages in the vendor's format,
            which are copied unchanged.

    Returns:
        The keyword arguments of the client's `create` or `converse` method.

    Raises:
        MisuseError: `format` is unknown, or `messages` is not a string or a list.
        RunError: The config is disabled or has no usable model, or the media exceeds a limit of
            the format. The cause is "config".
    """
    if not config.enabled:
        raise RunError(f"the config {config.key!r} is disabled", "config")
    if config.model is None or not config.model.name:
        raise RunError(f"the config {config.key!r} has no model", "config")
    request = ChatRequest(
        _convert_messages(messages, format),
        getattr(config, "output_format", None),
        list((getattr(config, "tools", None) or {}).values()),
        config.prompt,
        model=config.model.name,
        provider=config.provider.name if config.provider else "",
        region=config.model.region,
        parameters=config.model.parameters or {},
    )
    return build_arguments(request, format)


def build_arguments(request: ChatRequest, format: str) -> dict[str, Any]:
    """Return `request` as keyword arguments for the client of `format`."""
    if format not in API_ADAPTERS:
        raise MisuseError(f"format must be one of {', '.join(API_ADAPTERS)}, got {format!r:.100}")
    if not request.model:
        raise RunError("the config has no model, so the request has no `model` argument", "config")
    adapter, messages = API_ADAPTERS[format], (*(request.prompt or ()), *request.messages)
    parameters = _select_parameters(request, format)
    model_request = build_model_request(adapter, request.model, messages, parameters, request.tools)
    # A judge's parser accepts the schema that `Providers` sends. Other callers need their own.
    if request.sample is not None and (schema := get_output_schema(request)):
        schema.apply(model_request, "schema")
    else:
        model_request.schema = request.output_type

    arguments = adapter.build_body(model_request)
    if format == "responses" and request.sample is None:
        del arguments["store"]  # The application decides whether the vendor stores its replies.
    elif format == "chat":
        if extra_body := {n: arguments.pop(n) for n in _EXTRA_BODY_PARAMETERS if n in arguments}:
            arguments["extra_body"] = extra_body
    elif format == "anthropic":
        _allow_unstreamed_call(arguments, model_request)
    elif format == "converse":
        arguments["modelId"] = converse.build_model_id(request.model, request.region)
    return arguments


def _convert_messages(messages: str | Iterable[Any], format: str) -> list[Any]:
    if isinstance(messages, str):
        return [LDMessage("user", messages)]
    messages = list_entries(messages)
    if format not in ("anthropic", "converse"):
        return messages
    # These formats have no system message, and Converse has no string content.
    return [LDMessage(**message) if _is_text_message(message) else message for message in messages]


def _is_text_message(message: object) -> bool:
    return (
        isinstance(message, Mapping)
        and message.keys() == {"role", "content"}
        and isinstance(message["content"], str)
    )


def _select_parameters(request: ChatRequest, format: str) -> Json:
    supported = API_ADAPTERS[format].PARAMETER_PATHS.keys() - _UNSUPPORTED_PARAMETERS.get(
        format, ()
    )
    parameters, dropped_names = normalize_parameters(request.parameters, supported)
    for name in dropped_names:
        message = "Model %r: the parameter %r is not passed on to a client of the format %r."
        _logger.warn(message, request.model, name, format)
    # OpenAI's reasoning models reject `max_tokens`, which is the only name that Ollama reads.
    is_openai = request.provider.lower().startswith(("openai", "azure"))
    if format == "chat" and is_openai and "max_tokens" in parameters:
        parameters["max_completion_tokens"] = parameters.pop("max_tokens")
    return parameters


def _allow_unstreamed_call(arguments: Json, request: ModelRequest) -> None:
    """Lower a default `max_tokens` that Anthropic's client would reject, or else add a timeout."""
    if get_default_max_tokens(request) <= _ANTHROPIC_MAX_UNSTREAMED_TOKENS:
        return
    if "max_tokens" in request.parameters:
        return
    answer_tokens = _ANTHROPIC_MAX_UNSTREAMED_TOKENS - get_thinking_budget(request)
    if answer_tokens >= _ANTHROPIC_MIN_ANSWER_TOKENS:
        arguments["max_tokens"] = _ANTHROPIC_MAX_UNSTREAMED_TOKENS
    else:
        arguments["timeout"] = _ANTHROPIC_LONG_TIMEOUT_SECONDS
