"""Restores the structure of the flattened text that releases 0.1.0 and 0.2.0 stored.

This is the only place where rendered text is parsed back. That text did not quote imitations, so
a `[calls ...]` line counts as a tool call only if the stored list of calls has it next.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from ldai._messages.rendering import PairedConversation, render_messages
from ldai._messages.sample import Sample
from ldai._messages.types import (
    Message,
    Part,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
)
from ldai.models import ToolCall
lazy from ldai._messages.parsing import parse_conversation

_PROMPT_ROLES = ("system", "developer")
_TURN_START = re.compile(r"\n(system|developer|user|assistant|tool): ")
_MARKER_START = re.compile(r"^\[(?:calls ([^\n(]{1,200}+)\(|thinks: )", re.MULTILINE)
_CALL_END = re.compile(r"\)\]$", re.MULTILINE)
_THINKING_END = re.compile(r"\]$", re.MULTILINE)
_RESULT_LABEL = re.compile(r"(?:\[result of ([^\]\n]{1,200}+)\] )?(\[failed\] )?")


def migrate_sample(
    input: str | list[Any], output: str, *, tool_calls: Iterable[ToolCall] = (), **fields: Any
) -> Sample:
    """Build a sample from the text and the tool calls that an earlier release stored.

    Args:
        input: The flattened conversation, or the messages that an export kept in its place.
        output: The response's text.
        tool_calls: Every call of the sample. Those that neither text shows are appended.
        **fields: The other arguments of `Sample`. Those releases stored no documents as `[]`.
    """
    calls = deque(tool_calls)
    fields["documents"] = fields.get("documents") or None
    if not isinstance(input, str):
        history = list(parse_conversation(input))
        calls = deque(islice(calls, len(PairedConversation(history).calls), None))
    elif calls:
        history = list(_parse_history(input, calls))
    else:
        history = list(_parse_history(input, calls))
        is_transcript = any(m.role == "user" and not m.is_raw for m in history)
        is_same = is_transcript and render_messages(history) == input
        return Sample(history if is_same else input, output, **fields)
    parts = _parse_turn(output, calls)
    has_calls = any(isinstance(part, ToolCallPart) for part in parts)
    response = Message("assistant", parts) if has_calls else output
    return Sample(history, response, tool_calls=list(calls), **fields)


def _parse_history(text: str, calls: deque[ToolCall]) -> Iterator[Message]:
    if not _TURN_START.match(f"\n{text}"):
        # A string input, which the agent's steps may follow.
        first_call = text.find(f"[calls {calls[0].name}(") if calls else -1
        end = text.rfind("\nassistant: ", 0, first_call) if first_call >= 0 else -1
        yield Message("user", (TextPart(text if end < 0 else text[:end]),), is_raw=True)
        if end < 0:
            return
        text = text[end + 1 :]
    last_call = None
    for role, content in _split_turns(text):
        if role != "tool":
            parts = _parse_turn(content, calls) if role == "assistant" else (TextPart(content),)
            last_call = parts[-1] if isinstance(parts[-1], ToolCallPart) else None
            yield Message(role, parts)
            continue
        label = _RESULT_LABEL.match(content)
        assert label  # Both groups are optional.
        id, name = (last_call.id, last_call.name) if last_call else ("", label[1] or "tool")
        result = ToolResultPart((TextPart(content[label.end() :]),), id, name, bool(label[2]))
        last_call = None
        yield Message("tool", (result,))


def _split_turns(text: str) -> Iterator[tuple[str, str]]:
    """Yield the role and text of each turn.

    Anyone can type a line that starts with `system: `. After the prompt, such a line stays in the
    turn that holds it, so it never becomes an instruction to a model.
    """
    _, *segments = _TURN_START.split(f"\n{text}")
    turns: list[tuple[str, list[str]]] = []
    for role, content in zip(segments[::2], segments[1::2], strict=True):
        if role in _PROMPT_ROLES and turns and turns[-1][0] not in _PROMPT_ROLES:
            turns[-1][1].append(f"{role}: {content}")
        else:
            turns.append((role, [content]))
    return ((role, "\n".join(lines)) for role, lines in turns)


def _parse_turn(text: str, calls: deque[ToolCall]) -> tuple[Part, ...]:
    """Split an assistant's turn into text, thinking and the calls that `calls` lists next."""
    parts: list[Part] = []
    position = 0
    for start in _MARKER_START.finditer(text):
        name = start[1]
        if start.start() < position or (name and not (calls and calls[0].name == name)):
            continue
        if not (end := (_CALL_END if name else _THINKING_END).search(text, start.end())):
            break
        if start.start() > position:
            parts.append(TextPart(text[position : start.start() - 1]))
        content = text[start.end() : end.start()]
        if name:
            parts.append(ToolCallPart(name, content or None, calls.popleft().id or ""))
        else:
            parts.append(ThinkingPart(content))
        position = end.end() + 1
    if position <= len(text):
        parts.append(TextPart(text[position:]))
    return tuple(parts)
