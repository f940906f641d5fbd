"""Merges an agent's steps and separately listed tool calls into a conversation, each once."""

from collections import Counter
from collections.abc import Iterable, Sequence
from copy import replace
from typing import Any

from ldai._json import to_text
from ldai._messages.parsing import parse_conversation
from ldai._messages.parsing.tool_calls import read_tool_calls
from ldai._messages.rendering import PairedConversation, get_prompt_messages
from ldai._messages.types import (
    Message,
    Part,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
    format_part,
)
from ldai.models import ToolCall

_EMPTY_TEXT = TextPart("")


def build_history(
    history: tuple[Message, ...],
    steps: tuple[Message, ...],
    response: Message,
    tool_calls: Iterable[Any] | None,
) -> tuple[Message, ...]:
    """Return `history`, then the `steps` and `tool_calls` that it does not have yet."""
    if steps:
        history += _remove_repeated_steps(steps, history[len(get_prompt_messages(history)) :])
    # An application may append a reply to its history before it evaluates the reply.
    if history and (calls := _get_call_ids(response)) and calls == _get_call_ids(history[-1]):
        history = history[:-1]
    return append_tool_calls(history, tool_calls, response)


def _get_call_ids(message: Message) -> list[str]:
    return [part.id for part in message.parts if isinstance(part, ToolCallPart) and part.id]


def _remove_repeated_steps(
    steps: tuple[Message, ...], known_steps: Sequence[Message]
) -> tuple[Message, ...]:
    """Drop the parts of `steps` that the input holds too, as a framework's full history does."""
    if not known_steps:
        return steps

    def get_key(part: Part) -> tuple[object, ...]:
        id = part.id if isinstance(part, (ToolCallPart, ToolResultPart)) else ""
        return type(part), id, format_part(part)

    def count_parts(messages: Sequence[Message]) -> Counter[tuple[object, ...]]:
        parts = (part for message in messages for part in message.parts)
        return Counter(
            get_key(p) for p in parts if not isinstance(p, ThinkingPart) and p != _EMPTY_TEXT
        )

    known, new = count_parts(known_steps), count_parts(steps)
    if not (known <= new or new <= known):  # A different run, in which some parts look the same
        return steps
    new_steps = []
    for message in steps:
        parts = []
        for part in message.parts:
            known[key := get_key(part)] -= 1
            if known[key] < 0:
                parts.append(part)
        if parts:
            new_steps.append(replace(message, parts=tuple(parts)))
    return tuple(new_steps)


def append_tool_calls(
    history: tuple[Message, ...], tool_calls: Iterable[Any] | None, *response: Message
) -> tuple[Message, ...]:
    """Append each of `tool_calls` that neither `history` nor `response` has."""
    if tool_calls is None or not (steps := parse_conversation(read_tool_calls(tool_calls))):
        return history
    known = _count_calls(PairedConversation((*history, *response)).get_tool_calls())
    calls = PairedConversation(history).get_tool_calls()
    pending = {_get_call_key(call) for call in calls if call.id and call.result is None}
    added = []
    for step, call in zip(steps, PairedConversation(steps).get_tool_calls(), strict=True):
        known[key := _get_call_key(call)] -= 1
        if known[key] >= 0:
            continue
        # If the history has the call but not its result, only the result is new.
        is_new = (pending_key := (*key[:-1], None)) not in pending or call.result is None
        pending.discard(pending_key)
        added.append(step if is_new else Message("tool", step.parts[1:]))
    return *history, *added


def _count_calls(calls: Iterable[ToolCall]) -> Counter[tuple[object, ...]]:
    """Count each call under every key by which a separate list of calls may identify it."""
    counts = Counter(map(_get_call_key, calls))
    for (name, arguments, id, result), count in list(counts.items()):
        if id and result:  # Either one tells the call from a repetition of it.
            counts[name, arguments, None, result] += count
            counts[name, arguments, id, None] += count
    return counts


def _get_call_key(call: ToolCall) -> tuple[object, ...]:
    result = None if call.result is None else (call.result, call.is_error)
    return call.name, to_text(call.arguments), call.id, result
