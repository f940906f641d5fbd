"""Parses conversations and responses, as applications and their tools hold them, into messages.

Each format is recognized by its shape, so no vendor's package is imported. To add a format, write
its readers and list them in `formats.py`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import replace
from typing import Any, NamedTuple

from ldai._json import to_text
from ldai._messages.binary import hide_data_urls, to_readable_json
from ldai._messages.field_access import get_fields, to_items
from ldai._messages.parsing.base import (
    Choice,
    RefusalPart,
    StepTextPart,
    describe_shape,
    open_known_conversation,
    open_known_response,
    read_content,
    read_entries,
    read_entry,
    read_known_part,
    read_message,
)
from ldai._messages.parsing.base import list_entries as list_entries
from ldai._messages.parsing.builders import build_tool_call, convert_tool_call
from ldai._messages.parsing.frameworks import build_run
from ldai._messages.rendering import PairedConversation, is_prompt_message
from ldai._messages.types import (
    NO_ANSWER,
    MediaPart,
    Message,
    OmittedPart,
    Part,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
    get_canonical_role,
)
from ldai._messages.usage import is_natural_stop
from ldai.errors import MisuseError

type Messages = Iterable[Any]
"""A conversation: ldai's messages, or the dicts or objects of a vendor or a framework."""


class ParsedResponse(NamedTuple):
    """The answer that the user saw, and the agent's steps that led to it."""

    steps: tuple[Message, ...]
    response: Message


def parse_conversation(value: object) -> tuple[Message, ...]:
    """Parse a string, a message, a list of messages, a request or an agent's state.

    Raises:
        MisuseError: `value` or one of its messages has an unknown shape.
    """
    if isinstance(value, str):
        return (Message("user", (TextPart(str(value)),), is_raw=True),)
    is_list = type(value) in (list, tuple) and not (value and isinstance(value[0], str))  # type: ignore[index]
    if is_list or (messages := read_message(value)) is None:
        entries = None if is_list else open_known_conversation(value)
        messages = read_entries(list_entries(value) if entries is None else entries)
    return tuple(_normalize_messages(messages))


def parse_prompt(value: object) -> Message:
    """Parse one user message: a string, a list of strings and parts, or a `Message`.

    Raises:
        MisuseError: `value` has another type, or has a part of an unknown shape.
    """
    if isinstance(value, Message):
        return parse_conversation(value)[0]
    parts = read_content(value) if isinstance(value, (str, list, tuple)) else None
    if (
        parts is None
        or value == []
        or not all(type(part) in (TextPart, MediaPart) for part in parts)
    ):
        raise MisuseError(
            "prompt must be a str, or a list of str and image or PDF parts, got "
            f"{type(value).__name__}; pass earlier messages as history"
        )
    return Message("user", tuple(parts))


def _normalize_messages(messages: Iterable[Message]) -> Iterator[Message]:
    """Replace the parser's internal subclasses, and drop repeated instructions."""
    instructions = None
    for message in messages:
        if type(message) is not Message:
            if message.parts != instructions:
                yield Message(message.role, instructions := message.parts)
            continue
        for part in message.parts:
            if isinstance(part, (StepTextPart, RefusalPart)):
                parts = [TextPart(p.text) if isinstance(p, TextPart) else p for p in message.parts]
                message = Message(message.role, tuple(parts), name=message.name)
                break
        yield message


def parse_response(value: object) -> ParsedResponse:
    """Parse a string, a message, a vendor's response or an agent's result.

    Raises:
        MisuseError: `value` has an unknown shape, or has several choices.
    """
    if isinstance(value, str):
        return ParsedResponse((), Message("assistant", (TextPart(str(value)),)))
    match value:
        case Message("assistant", tuple([TextPart()]), False, ""):  # As a stored sample has it
            return ParsedResponse((), value)
    if is_runner_result(value):
        return _parse_runner_result(value)
    choice, *other_choices = open_response(value)
    if other_choices:
        raise MisuseError(
            f"the response has {len(other_choices) + 1} choices; pass the one to judge, "
            "as in response.choices[0] or response.candidates[0]"
        )
    messages = read_entries(choice.entries, "assistant")
    steps, answer = _split_answer(messages, choice)
    if choice.answer is not None:
        data = choice.answer if isinstance(choice.answer, str) else to_readable_json(choice.answer)
        answer = [TextPart(to_text(data))]
    elif not answer and not is_natural_stop(choice.stop_reason):
        reason = choice.stop_reason.replace(",", " ")
        answer = [OmittedPart(f"a reply that ended with {reason:.40}")]
    elif not answer and (steps or any(_is_thinking(p) for m in messages for p in m.parts)):
        answer = [NO_ANSWER]
    if type(value) is not Message:
        answer = [
            TextPart(hide_data_urls(p.text)) if isinstance(p, TextPart) else p for p in answer
        ]
    response = Message("assistant", tuple(answer) or (TextPart(""),))
    return ParsedResponse(tuple(_normalize_messages(steps)), response)


def _is_thinking(part: Part) -> bool:
    return isinstance(part, ThinkingPart)


def _split_answer(messages: list[Message], choice: Choice) -> tuple[list[Message], list[Part]]:
    """Separate the steps from the answer. Thinking is in neither: the user never sees it."""
    match messages:
        case [Message("assistant", [TextPart(text) as only])] if type(only) is TextPart and text:
            return [], [only]  # Most responses
    answer_start, agent_name = 0, ""
    for index, message in enumerate(messages):
        is_assistant = get_canonical_role(message.role) == "assistant"
        if not is_assistant and any(isinstance(part, ToolResultPart) for part in message.parts):
            answer_start = index + 1
        elif is_assistant and message.name not in ("", agent_name):  # Another agent takes over.
            answer_start, agent_name = index, message.name
    calls = iter(PairedConversation(messages).calls)
    steps: list[Message] = []
    answer: list[Part] = []
    for index, message in enumerate(messages):
        step_parts: list[Part] = []
        # A run may add instructions, such as retrieved passages, which the user never sees.
        is_instruction = choice.is_agent_run and get_canonical_role(message.role) == "system"
        for part in message.parts:
            if isinstance(part, ToolCallPart):
                # A call that awaits its result is what the model answered.
                is_step = bool(next(calls).result) or part.is_hosted or choice.answer is not None
            elif _is_thinking(part) or (isinstance(part, TextPart) and not part.text):
                continue
            else:
                is_step = is_instruction or isinstance(part, (StepTextPart, ToolResultPart))
            (step_parts if is_step or index < answer_start else answer).append(part)
        if step_parts and type(message) is Message:
            steps.append(Message(message.role, tuple(step_parts), name=message.name))
    return steps, answer


def is_runner_result(value: object) -> bool:
    """Return whether `value` is a `RunnerResult` or a `ManagedResult`."""
    return hasattr(value, "metrics") and hasattr(value, "content")


def _parse_runner_result(result: Any) -> ParsedResponse:
    if getattr(result.metrics, "success", None) is False:  # Its content is an error message.
        return ParsedResponse((), Message("assistant", (OmittedPart("a failed run"),)))
    content = result.content or getattr(result, "parsed", None)
    text = content if isinstance(content, str) else to_text(to_readable_json(content))
    steps = tuple(_iter_steps(result))
    pending = [convert_tool_call(call)[0] for call in getattr(result, "tool_calls", ())]
    if not steps and not pending:  # The runner reports only the names of the tools that it ran.
        names = to_items(getattr(result.metrics, "tool_calls", None))
        calls = [build_tool_call(name, None, is_hosted=True) for name in names]
        steps = (Message("assistant", tuple(calls)),) if calls else ()
    text_parts = [TextPart(text)] if text or not pending else []
    return ParsedResponse(steps, Message("assistant", (*text_parts, *pending)))


def _iter_steps(result: Any) -> Iterator[Message]:
    """Yield a managed run's steps. A graph's steps are its agents' results."""
    for step in getattr(result, "steps", ()):
        yield from [step] if isinstance(step, Message) else _iter_steps(step)


def open_response(value: Any) -> list[Choice]:
    """Return the choices of a response, each with only the messages of this run.

    Raises:
        MisuseError: `value` has an unknown shape.
    """
    if type(value) is not list and _is_message(value):
        return [replace(build_run([value]), is_agent_run=False)]
    choices = (
        [_open_list(list(value))] if type(value) in (list, tuple) else open_known_response(value)
    )
    if not choices:
        raise MisuseError(
            "output must be a str, a message or a model's response, got "
            f"{describe_shape(value)}; pass other data as JSON text"
        )
    if choices[0].is_agent_run:
        _remove_repeated_conversation(choices[0])
    return choices


def _is_message(value: object) -> bool:
    try:
        return read_message(value) is not None
    except MisuseError:  # Its content is malformed, which `parse_response` reports.
        return True


def _open_list(entries: list[Any]) -> Choice:
    """Open a list of messages, or of the parts of one message."""
    if not entries or any(map(_is_message, entries)):
        return build_run(entries)
    read_entries(entries)  # Rejects a list of anything else.
    is_typed = not get_fields(entries[0]).keys().isdisjoint(("type", "part_kind"))
    return Choice([{"role": "model", "content" if is_typed else "parts": entries}])


def _remove_repeated_conversation(choice: Choice) -> None:
    """Drop the entries up to the last user message, which a framework's result repeats."""
    entries = choice.entries
    for index in reversed(range(len(entries))):
        if any(map(_is_from_user, read_entry_leniently(entries[index]))):
            choice.entries = entries[index + 1 :]
            if len(choice.usages) == len(entries):
                choice.usages = choice.usages[index + 1 :]
            if not choice.entries and is_natural_stop(choice.stop_reason):
                choice.stop_reason = "the user's message"
            return


def _is_from_user(message: Message) -> bool:
    return get_canonical_role(message.role) == "user" and is_prompt_message(message)


def read_entry_leniently(entry: object) -> Sequence[Message]:
    """Read one entry of a response, or return no messages if it is malformed."""
    with suppress(MisuseError):
        return read_entry(entry, "assistant")
    return ()


def is_conversation(value: object) -> bool:
    """Return whether decoded JSON is a message, a list of messages or a request."""
    with suppress(MisuseError):
        if isinstance(value, (list, tuple)):
            return any(map(_is_message, value))
        return _is_message(value) or any(map(_is_message, open_known_conversation(value) or ()))
    return False


def is_response(value: object) -> bool:
    """Return whether decoded JSON is a model's response, as opposed to a structured answer."""
    try:
        choices = open_response(value)
    except MisuseError:
        return False
    messages = [m for entry in choices[0].entries for m in read_entry_leniently(entry)]
    if isinstance(value, Mapping) and not messages:  # It was blocked, or it failed.
        return (
            not get_fields(value).keys().isdisjoint(("usage", "usage_metadata", "object", "model"))
        )
    if isinstance(value, (list, tuple)) and not any(map(_is_message, value)):
        # A list of parts. An application's own records may have a `text`, or the type "file".
        is_media_only = all(isinstance(part, MediaPart) for m in messages for part in m.parts)
        return not is_media_only and all(_is_typed_part(get_fields(item)) for item in value)
    return any(get_canonical_role(message.role) == "assistant" for message in messages)


def _is_typed_part(fields: dict[str, Any]) -> bool:
    return "type" in fields and read_known_part(fields) is not None


def split_last_response(
    messages: Sequence[Message],
) -> tuple[tuple[Message, ...], Message] | None:
    """Return the messages before the last assistant turn, and that turn; `None` without one."""
    for index in reversed(range(len(messages))):
        message = messages[index]
        is_only_thinking = message.parts and all(map(_is_thinking, message.parts))
        if get_canonical_role(message.role) == "assistant" and not is_only_thinking:
            return tuple(messages[:index]), message
    return None
