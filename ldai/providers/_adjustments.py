"""Finds the change to a request that addresses a server's error message.

The changes follow from the message, since a list of model names would go stale.
"""

import re
from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

from ldai.providers._adapters import error_patterns
from ldai.providers._adapters.base import (
    ApiAdapter,
    CacheUse,
    Json,
    ModelRequest,
    get_default_max_tokens,
)
from ldai.providers._adapters.errors import ProviderError

# What an error message can call a parameter, apart from its name with any word separator.
_PARAMETER_ALIASES = {
    "frequency_penalty": "penalt(y|ies)",
    "presence_penalty": "penalt(y|ies)",
    "repetition_penalty": "penalt(y|ies)",
    "reasoning_effort": "effort|reasoning|thinking.?(level|budget|config)?",
}


class Adjustment(NamedTuple):
    """A change to a request.

    Attributes:
        description: What the server rejected and what is sent instead, or "" for no warning.
        function: Assigns new values to the fields of a request, given its adapter and `arguments`.
    """

    description: str
    function: Callable[..., None]
    arguments: tuple[Any, ...] = ()

    def apply(self, request: ModelRequest, adapter: ApiAdapter) -> None:
        """Change `request` in place."""
        self.function(request, adapter, *self.arguments)

    def changes_body(self, request: ModelRequest, adapter: ApiAdapter) -> bool:
        """Return whether this would change the body of `request`."""
        self.apply(adjusted := copy(request), adapter)
        return adapter.build_body(adjusted) != adapter.build_body(request)


def _replace_parameter(
    request: ModelRequest, adapter: ApiAdapter, name: str, value: Any, replacement: Json
) -> None:
    parameters = dict(request.parameters)
    if parameters.pop(name, None) == value:
        # The default limit includes the thinking budget, which may be the parameter to remove.
        request.default_max_tokens = get_default_max_tokens(request)
        request.parameters = parameters | replacement


def _disable_reasoning_with_tools(request: ModelRequest, adapter: ApiAdapter) -> None:
    if request.tools and "reasoning_effort" in adapter.PARAMETER_PATHS:
        request.parameters = {**request.parameters, "reasoning_effort": "none"}


def _merge_system_message(request: ModelRequest, adapter: ApiAdapter) -> None:
    if not request.system:
        return
    # Such models also require alternating roles.
    texts, messages = [request.system], list(request.messages)
    blocks: list[Any] = []
    while messages and messages[0].get("role") == "user" and not blocks:
        if isinstance(content := messages.pop(0)["content"], str):
            texts.append(content)
        else:
            blocks = content
    text = "\n\n".join(texts)
    merged = {"role": "user", "content": [adapter.build_text_block(text), *blocks]}
    request.messages = [merged if blocks else adapter.build_text_message("user", text), *messages]
    # The rubric now shares a message with the judged text, which must not be cached.
    request.system, request.cache = "", request.cache and CacheUse.OFF


def _lower_default_max_tokens(request: ModelRequest, adapter: ApiAdapter) -> None:
    if "max_tokens" not in request.parameters:
        request.default_max_tokens = 0


def _disable_prompt_cache(request: ModelRequest, adapter: ApiAdapter) -> None:
    request.cache = None


_NO_REASONING_WITH_TOOLS = Adjustment(
    "reasoning_effort with tools, so it is set to 'none' for those calls",
    _disable_reasoning_with_tools,
)
_NO_SYSTEM_MESSAGE = Adjustment(
    "a system message, so it is sent as part of the first user message", _merge_system_message
)
_LOWER_MAX_TOKENS = Adjustment(
    "the default max_tokens, so a lower value is used", _lower_default_max_tokens
)
_NO_PROMPT_CACHE = Adjustment("", _disable_prompt_cache)


def find_adjustment(
    request: ModelRequest, adapter: ApiAdapter, error: ProviderError
) -> Adjustment | None:
    """Return the adjustment that `error` calls for, if any."""
    message = error.provider_message
    if error.status in (400, 403, 422) and error_patterns.PROMPT_CACHE.search(message):
        return _NO_PROMPT_CACHE
    if error.status not in (400, 422) or error.cause != "request":
        return None
    if error_patterns.EFFORT_WITH_TOOLS.search(message):
        return _NO_REASONING_WITH_TOOLS
    if error_patterns.SYSTEM_MESSAGE.search(message):
        return _NO_SYSTEM_MESSAGE
    if error_patterns.MAX_TOKENS_TOO_HIGH.search(message) or (
        str(get_default_max_tokens(request)) in re.findall(r"\d+", message)
        and _LOWER_MAX_TOKENS.changes_body(request, adapter)
    ):
        return _LOWER_MAX_TOKENS
    if (
        error_patterns.UNSUPPORTED.search(message)
        and not error_patterns.FORCED_TOOLS.search(message)
        and (name := _find_rejected_parameter(request, adapter, message))
        and (replacement := _build_replacement(name, request.parameters[name], adapter, message))
    ):
        return replacement
    if error_patterns.OUTPUT_MODE.search(message) or error_patterns.CONTEXT_LENGTH.search(message):
        return None
    # ldai added the cache fields, so they are removed if the message names no other cause.
    return _NO_PROMPT_CACHE


def _find_rejected_parameter(
    request: ModelRequest, adapter: ApiAdapter, message: str
) -> str | None:
    """Return the first parameter that `message` names, or the last if two of them conflict."""
    # An alias is ambiguous, so it counts only if the message names nothing else.
    may_use_alias = not error_patterns.OUTPUT_MODE.search(message)
    for uses_alias in (False, True) if may_use_alias else (False,):
        offsets = {}
        for name in request.parameters:
            pattern = _PARAMETER_ALIASES.get(name) if uses_alias else None
            pattern = pattern or _build_name_pattern(name, request, adapter)
            if match := re.search(rf"\b({pattern})\b", message, re.IGNORECASE):
                offsets[name] = match.start()
        if offsets:
            return sorted(offsets, key=offsets.__getitem__)[-1 if "both" in message else 0]
    return None


def _build_name_pattern(name: str, request: ModelRequest, adapter: ApiAdapter) -> str:
    parent, _, key = adapter.PARAMETER_PATHS[name].rpartition(".")
    names = [name, key]
    # A server can reject this whole object, which holds only the effort and the schema.
    if parent in ("outputConfig", "output_config") and not request.schema:
        names.append(parent)
    return "|".join(names).replace("_", "[_ -]?")


def _build_replacement(
    name: str, value: Any, adapter: ApiAdapter, message: str
) -> Adjustment | None:
    description, replacement = f"{name}, so it is omitted", {}
    if name in ("max_tokens", "max_completion_tokens"):
        # This parameter bounds the cost, so it is renamed but never removed.
        new_name = "max_completion_tokens"
        if name == new_name or new_name not in message or new_name not in adapter.PARAMETER_PATHS:
            return None
        description, replacement = f"{name}, so it is sent as {new_name}", {new_name: value}
    elif name == "thinking" and "adaptive" in message and "budget_tokens" in str(value):
        description = "a thinking budget, so thinking is adaptive"
        replacement = {name: {"type": "adaptive"}}
    return Adjustment(description, _replace_parameter, (name, value, replacement))
