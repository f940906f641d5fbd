"""Detects a truncated prompt, and names the setting that truncated a reply."""

import re
from collections.abc import Iterator
from typing import Any

from ldai.errors import RunError
from ldai.models import TokenUsage
from ldai.providers._adapters.base import Json, ModelRequest

# No server has a smaller context window, so a lower count is a gateway's placeholder.
_MIN_CONTEXT_TOKENS = 1000
_MAX_BYTES_PER_TOKEN = 6
# Each match takes at least one token in any tokenizer.
_WORD = re.compile(r"[A-Za-z0-9_]{1,24}|\w{1,8}")
_MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxTokens")


def check_prompt_truncation(
    request: ModelRequest, body_size: int, usage: TokenUsage | None
) -> None:
    """Raise `RunError` if the server counted fewer input tokens than the prompt has words.

    Ollama drops text that exceeds its context window, the rubric included, and still replies.
    """
    if usage is None or not _MIN_CONTEXT_TOKENS <= usage.input < body_size / _MAX_BYTES_PER_TOKEN:
        return
    messages = [message for message in request.messages if message.get("role") in ("user", "tool")]
    word_count = sum(len(_WORD.findall(text)) for text in _iter_texts([request.system, messages]))
    if usage.input + usage.cached < 0.8 * word_count:
        raise RunError(
            f"the server read only {usage.input:,} tokens of a prompt of {word_count:,} words. "
            "Increase its context length (for Ollama, OLLAMA_CONTEXT_LENGTH), or shorten the input",
            "truncated",
        )


def format_max_tokens_hint(body: Json) -> str:
    """Return a sentence that names the output limit of a request whose reply was truncated."""
    fields = {**body, **body.get("inferenceConfig", {})}
    for name in _MAX_TOKENS_FIELDS:
        if name in fields:
            return f"The limit was {fields[name]} tokens, reasoning included: increase max_tokens"
    return "It reached the server's output limit or context length: set a higher max_tokens"


def _iter_texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _iter_texts(item)
    elif isinstance(value, dict):
        yield from _iter_texts(value.get("content") or value.get("text"))
