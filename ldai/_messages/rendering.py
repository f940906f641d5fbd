"""Pairs tool calls with their results, and renders messages as text.

Text that imitates the notation (a role label or a tool call) is quoted with `> `, so it is never
mistaken for structure.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache

from ldai._messages.binary import has_data_url, hide_base64, hide_data_urls
from ldai._messages.types import (
    MediaPart,
    Message,
    Part,
    TextPart,
    ToolCallPart,
    ToolResultPart,
    format_part,
    get_canonical_role,
)
from ldai.models import LDMessage, ToolCall

type MediaFormatter = Callable[[MediaPart], str]
type _Turn = tuple[Message, Sequence[Part], bool]
"""A source message, the parts of one turn in it, and whether the turn is a late tool result."""

LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"

_STANDARD_ROLES = frozenset(("user", "assistant", "system", "developer", "tool"))
_ROLE_LABEL = r"(?i:user|assistant|system|developer|tool|human)(?: \([^\n]{0,200}?\))?:"
_MARKER = r"\[(?:calls [^\n(]{0,200}+\(|thinks: |failed\] |result of )"
_QUOTES = "(?:> )*+"  # Lines that are already quoted are quoted again, which keeps texts distinct.
# The first two characters of every label, marker and quote. This check rejects most lines at once.
_LINE_PREFIX = r"[>\[uUaAsSdDtThH](?i:[ ctfrsyeou])"
_has_marker = re.compile(_MARKER).search
_starts_with_marker = re.compile(_QUOTES + _MARKER).match


class _Quoter:
    """Inserts `> ` before each line that starts with a pattern, except for the first line."""

    def __init__(self, pattern: str, line_prefix: str = _LINE_PREFIX) -> None:
        lookahead = f"(?={line_prefix})(?={_QUOTES}(?:{pattern}))"
        # A pattern that starts with one literal is many times faster than with a character class.
        self._compile = cache(lambda line_break: re.compile(line_break + lookahead))

    def quote_lines(self, text: str) -> str:
        if (":" in text or "[" in text) and not text.isprintable():
            for line_break in LINE_BREAKS:
                if line_break in text:
                    text = self._compile(line_break).sub(f"{line_break}> ", text)
        return text

    def quote_text(self, text: str) -> str:
        """Also quote a first line that imitates a marker. A label cannot start it."""
        quoted = self.quote_lines(text)
        return f"> {quoted}" if _starts_with_marker(text) else quoted


_TURN_QUOTER = _Quoter(f"{_ROLE_LABEL}|{_MARKER}")
_RESPONSE_QUOTER = _Quoter(_MARKER, r"[>\[]")


@lru_cache(maxsize=64)
def _get_quoter(custom_roles: frozenset[str]) -> _Quoter:
    labels = [f"{re.escape(role)}:" for role in sorted(custom_roles)]
    return _Quoter("|".join([_ROLE_LABEL, _MARKER, *labels]), ".") if labels else _TURN_QUOTER


@dataclass(slots=True)
class _Call:
    """A tool call, and its result once that has arrived."""

    part: ToolCallPart
    message_index: int
    result: ToolResultPart | None = None
    is_late: bool = False


class _PendingCalls:
    """The tool calls that may still get a result."""

    def __init__(self) -> None:
        self._queues: dict[tuple[str, str], deque[_Call]] = defaultdict(deque)

    def add(self, call: _Call) -> None:
        # Some servers give every call the same id. It then refers to the latest message's call.
        same_id = self._queues["id", call.part.id]
        if same_id and (same_id[-1].result or same_id[-1].message_index != call.message_index):
            same_id.clear()
        same_id.append(call)
        self._queues["name", call.part.name].append(call)
        self._queues["any", ""].append(call)

    def pop(self, result: ToolResultPart) -> _Call | None:
        """Return the call of `result` by id, else the oldest by name, else the oldest."""
        if result.id and ("id", result.id) in self._queues:
            key = ("id", result.id)
        elif result.id and ("id", "") not in self._queues:
            return None
        else:
            key = ("name", result.name) if result.name else ("any", "")
        queue = self._queues.get(key)
        while queue:
            if (call := queue.popleft()).result is None:
                return call
        return None


class PairedConversation:
    """Messages whose tool calls are matched with their results.

    A result is shown directly after its call, unless a message with text came in between. Such a
    late result stays where it came, so a tool never appears to run before the user allowed it.

    Attributes:
        calls: Every tool call, in order, with its result.
    """

    def __init__(self, messages: Sequence[Message]) -> None:
        self._messages = messages
        self.calls: list[_Call] = []
        # For each result, in order: its call, if it has one.
        self._answered_calls: list[_Call | None] = []
        pending = _PendingCalls()
        last_text_index = -1
        for message_index, message in enumerate(messages):
            has_text, previous = False, None
            for part in message.parts:
                if isinstance(part, ToolCallPart):
                    self.calls.append(_Call(part, message_index))
                    if not part.is_hosted:
                        pending.add(self.calls[-1])
                elif isinstance(part, ToolResultPart):
                    # A source that holds a call together with its result needs no id for them.
                    is_adjacent = isinstance(previous, ToolCallPart) and previous.id == part.id
                    if call := self.calls[-1] if is_adjacent else pending.pop(part):
                        call.result, call.is_late = part, last_text_index > call.message_index
                    self._answered_calls.append(call)
                elif isinstance(part, MediaPart) or (isinstance(part, TextPart) and part.text):
                    has_text = True
                previous = part
            if has_text:
                last_text_index = message_index

    def iter_turns(self) -> Iterator[_Turn]:
        """Yield the turns in display order. Each tool result is a turn of its own."""
        calls, answered_calls = iter(self.calls), iter(self._answered_calls)
        for message in self._messages:
            parts: list[Part] = []
            for part in message.parts:
                result, is_late = None, False
                if not isinstance(part, ToolResultPart):
                    parts.append(part)
                    if isinstance(part, ToolCallPart) and not (own := next(calls)).is_late:
                        result = own.result
                elif (call := next(answered_calls)) is None:
                    result = part
                elif is_late := call.is_late:
                    result = replace(part, name=call.part.name)
                if result is not None:
                    if parts:
                        yield message, parts, False
                        parts = []
                    yield _TOOL_MESSAGE, (result,), is_late
            if parts or not message.parts:
                yield message, parts, False

    def render(self, format_media: MediaFormatter = format_part, *, quote_raw: bool = False) -> str:
        """Return the conversation as `role: text` lines.

        Args:
            format_media: Returns the text that stands for a media part.
            quote_raw: Also quote imitations in a raw first message, as a judge's input must.
        """
        roles = {message.role for message in self._messages}
        quoter = _get_quoter(frozenset(roles - _STANDARD_ROLES))
        is_multi_agent = len({message.name for message in self._messages} - {""}) > 1
        lines: list[str] = []
        for message, parts, is_late in self.iter_turns():
            if message.is_raw and message is self._messages[0] and not lines:
                text = message.text
                lines.append(quote_raw_input(text) if quote_raw else text)
                continue
            label = message.role
            if is_multi_agent and message.name:
                label = quoter.quote_lines(f"{label} ({message.name})")
            text = _render_parts(parts, is_late, quoter, format_media)
            lines.append(hide_data_urls(f"{label}: {text}"))
        return "\n".join(lines[1:] if lines and not lines[0] else lines)

    def get_tool_calls(self) -> tuple[ToolCall, ...]:
        """Return each call with its result."""
        return tuple([_build_tool_call(call.part, call.result) for call in self.calls])


_TOOL_MESSAGE = Message("tool", ())


def _render_parts(
    parts: Iterable[Part], is_late: bool, quoter: _Quoter, format_media: MediaFormatter
) -> str:
    texts: list[str] = []
    for part in parts:
        if isinstance(part, TextPart):
            # After another part, the text's first line starts a line too.
            text = (
                quoter.quote_lines(f"\n{part.text}")[1:] if texts else quoter.quote_text(part.text)
            )
        elif isinstance(part, ToolResultPart):
            text = quoter.quote_text(_format_result(part, format_media))
            if is_late or part.is_error:
                text = quoter.quote_lines(_format_result_label(part, is_late)) + text
        elif isinstance(part, MediaPart):
            text = format_media(part)
        else:
            text = quoter.quote_lines(format_part(part))
        texts.append(text)
    return "\n".join(texts)


def _format_result(result: ToolResultPart, format_media: MediaFormatter = format_part) -> str:
    if len(result.parts) == 1 and isinstance(part := result.parts[0], TextPart):
        return hide_base64(part.text)
    return "\n".join(
        [hide_base64(p.text) if isinstance(p, TextPart) else format_media(p) for p in result.parts]
    )


def _format_result_label(result: ToolResultPart, is_late: bool) -> str:
    label = f"[result of {result.name}] " if is_late else ""
    return f"{label}[failed] " if result.is_error else label


def _build_tool_call(call: ToolCallPart, result: ToolResultPart | None) -> ToolCall:
    arguments = call.arguments
    if isinstance(arguments, str) and arguments.startswith("{"):
        with suppress(ValueError, RecursionError):  # The model may have written invalid JSON.
            arguments = json.loads(arguments)
    text, is_error = (result.text, result.is_error) if result else (None, False)
    return ToolCall(call.name, arguments, call.id or None, text, is_error)


def quote_raw_input(text: str) -> str:
    """Quote the imitations in a `str` input. It has no label, so its first line is quoted too."""
    return _TURN_QUOTER.quote_lines(f"\n{text}")[1:] if ":" in text or "[" in text else text


def quote_response_text(text: str) -> str:
    """Quote the lines of a response's text that imitate a tool call."""
    return _RESPONSE_QUOTER.quote_text(text) if "[" in text and _has_marker(text) else text


def render_response(response: Message, format_media: MediaFormatter = format_part) -> str:
    """Render a response for a judge, without a role label."""
    return _render_parts(response.parts, False, _RESPONSE_QUOTER, format_media)


def render_messages(messages: Sequence[Message]) -> str:
    """Render `messages` as `role: text` lines, with placeholders for media."""
    return PairedConversation(messages).render()


def render_text_turns(turns: Sequence[tuple[str, str]]) -> str | None:
    """Render `(role, text)` pairs as `render_messages` would, or `None` if a text needs escaping.

    Most conversations are only text with nothing to quote, and this is ten times faster.
    """
    texts = "\n".join(["", *[text for _, text in turns]])
    if has_data_url(texts) or len(_TURN_QUOTER.quote_lines(texts)) != len(texts):
        return None
    return "\n".join([f"{role}: {text}" for role, text in turns])


def to_chat_messages(messages: Sequence[Message]) -> list[Message]:
    """Convert `messages` for an answering model: each turn has only text and media parts."""
    converted = []
    for message, parts, is_late in PairedConversation(messages).iter_turns():
        chat_parts: list[Part] = []
        for part in parts:
            if isinstance(part, ToolResultPart):
                media = [item for item in part.parts if isinstance(item, MediaPart)]
                text = _format_result(part, lambda item: f"[{item.kind}]")
                chat_parts += [TextPart(_format_result_label(part, is_late) + text), *media]
            elif isinstance(part, MediaPart):
                chat_parts.append(part)
            elif chat_parts and isinstance(last := chat_parts[-1], TextPart):
                chat_parts[-1] = TextPart(f"{last.text}\n{format_part(part)}")
            else:
                chat_parts.append(TextPart(format_part(part)))
        converted.append(Message(message.role, tuple(chat_parts)))
    return converted


def to_text_messages(messages: Sequence[Message]) -> list[LDMessage]:
    """Convert `messages` to text-only turns, with placeholders for media."""
    return [LDMessage(message.role, message.text) for message in to_chat_messages(messages)]


def get_prompt_messages(history: Sequence[Message]) -> tuple[Message, ...]:
    """Return `history` without the agent's steps after its last user or system message."""
    for index in reversed(range(len(history))):
        if is_prompt_message(history[index]):
            return tuple(history[: index + 1])
    return ()


def is_prompt_message(message: Message) -> bool:
    """Return whether `message` is from the user or the system, and carries no tool result."""
    return get_canonical_role(message.role) in ("user", "system") and not any(
        isinstance(part, ToolResultPart) for part in message.parts
    )
