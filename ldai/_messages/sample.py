"""One response to score, with everything that a criterion may need to score it."""

from collections import deque
from collections.abc import Iterable, Mapping, MappingView, Sequence
from dataclasses import InitVar, dataclass
from functools import cached_property
from os import PathLike
from types import NoneType
from typing import Any, Self, TypedDict, Unpack, cast
lazy from pathlib import Path

from ldai._messages.field_access import get_public_fields
from ldai._messages.rendering import PairedConversation, render_messages, render_text_turns
from ldai._messages.rendering import get_prompt_messages as get_prompt_messages
from ldai._messages.types import (
    NO_ANSWER,
    MediaPart,
    Message,
    OmittedPart,
    TextPart,
    get_canonical_role,
    iter_media,
)
from ldai.errors import MisuseError
from ldai.models import LDMessage, ToolCall

# A pair of strings needs no parser.
lazy from ldai._messages.parsing import parse_conversation, parse_response
lazy from ldai._messages.parsing.history import append_tool_calls, build_history
lazy from ldai._messages.parsing.tool_calls import read_expected_tools as read_expected_tools
lazy from ldai._messages.parsing.tool_calls import read_tool_calls as read_tool_calls

type Input = str | Iterable[Any]
"""A string, or a conversation in any supported format."""
type Output = Any
"""A string, one message, or a vendor's response object."""
type TextHistory = str | Sequence[tuple[str, str]]
type Documents = Any
"""A string, or a list of strings or of objects with `page_content` or `text`."""


class SampleFields(TypedDict, total=False):
    """The keyword arguments that every `evaluate` method takes. `Sample` describes them."""

    expected: str | Iterable[str] | None
    workspace: str | PathLike[str] | None
    documents: Documents
    variables: Mapping[str, Any] | None
    tool_calls: Iterable[Any] | None
    expected_tools: Iterable[Any] | None


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Sample:
    """One response to score. It is immutable; `copy.replace` returns a modified copy.

    Args:
        input: A string, or a conversation.
        output: A string, one message, or a vendor's response object.
        expected: The correct answer, or a list of acceptable answers.
        workspace: A directory that holds an agent's work.
        documents: The retrieved passages: a string, or a list of strings or of objects with
            `page_content` or `text`. An empty list means that nothing was retrieved.
        variables: Values for a rubric's `{{names}}`.
        tool_calls: Calls to append to the conversation, unless it already has them.
        expected_tools: The calls that the agent should make, as `ToolCall`s, names or dicts. An
            empty list means that it should make none.

    Attributes:
        input: The conversation before the response, as text.
        output: The response, as text.
        tool_calls: Every tool call in `messages`, with its result.
        is_string_pair: Whether the sample is only a `str` input and a `str` output.
        has_documents: Whether `documents` was given, even as an empty list.
        is_conversation: Whether all the assistant's turns are graded; see `from_conversation`.

    Raises:
        MisuseError: An argument has an unsupported type or shape.

    Example:
        Sample("When do you open?", "At nine.", documents=["We open at 9:00."])
    """

    # `input` and `tool_calls` are fields that are computed on first access.
    input: str = cached_property(lambda self: self._render_input())  # type: ignore[assignment]
    output: str = ""
    expected: str | tuple[str, ...] | None = None
    workspace: Path | None = None
    documents: tuple[str, ...] = ()
    variables: Mapping[str, Any] = frozendict()
    expected_tools: tuple[ToolCall, ...] | None = None
    tool_calls: tuple[ToolCall, ...] = cached_property(  # type: ignore[assignment]
        lambda self: (
            () if self.is_string_pair else PairedConversation(self.messages).get_tool_calls()
        )
    )
    # `dataclasses.replace` passes this on, since `input` and `output` do not carry the structure.
    _origin: InitVar[Any] = property(lambda self: self)  # noqa: RUF009

    has_documents = False
    is_conversation = False
    is_string_pair = False
    # A history that is only text: a `str` input, or the role and text of each message. Its
    # `Message`s are built on first access, which most judge calls never make.
    text_history = cast("TextHistory | None", None)

    def __init__(
        self,
        input: Input,
        output: Output,
        expected: str | Iterable[str] | None = None,
        workspace: str | PathLike[str] | None = None,
        documents: Documents = None,
        variables: Mapping[str, Any] | None = None,
        tool_calls: Iterable[Any] | None = None,
        expected_tools: Iterable[Any] | None = None,
        *,
        _origin: Sample | None = None,
    ) -> None:
        state = self.__dict__
        if tool_calls is not None and not isinstance(tool_calls, (list, tuple)):
            tool_calls = read_tool_calls(tool_calls)  # A numpy array has no truth value.
        if _origin is not None:
            self._copy_exchange(_origin, input, output, tool_calls)
            if documents is _origin.documents and not _origin.has_documents:
                documents = None
        elif type(input) is str and type(output) is str and not tool_calls:
            state["input"] = state["text_history"] = input
            state["output"], state["is_string_pair"] = output, True
        else:
            self._set_exchange(input, output, tool_calls)
        if expected is not None:
            state["expected"] = _read_expected(expected)
        if workspace is not None:
            state["workspace"] = Path(workspace)
        if documents is not None:
            state.update(documents=read_documents(documents), has_documents=True)
        if variables is not None:
            state["variables"] = _read_variables(variables)
        if expected_tools is not None:
            state["expected_tools"] = read_expected_tools(expected_tools)

    @classmethod
    def from_conversation(cls, messages: Input, **fields: Unpack[SampleFields]) -> Self:
        """Create a sample in which all the assistant's turns are graded as a whole.

        Its `input` is what precedes the first assistant turn, and its `output` is the transcript
        from that turn on.

        Args:
            messages: The whole conversation.
            **fields: `expected`, `documents` and the constructor's other keyword arguments.

        Raises:
            MisuseError: `messages` has no assistant turn.
        """
        parsed = append_tool_calls(parse_conversation(messages), fields.pop("tool_calls", None))
        roles = [get_canonical_role(message.role) for message in parsed]
        if "assistant" not in roles:
            raise MisuseError(f"messages has no assistant turn to grade among {len(roles)} turns")
        start = roles.index("assistant")
        sample = cls([], "", **fields)
        sample._set_messages(parsed, start, render_messages(parsed[start:]))
        vars(sample)["is_conversation"] = True
        return sample

    def _copy_exchange(
        self, original: Sample, input: Input, output: Output, tool_calls: Iterable[Any] | None
    ) -> None:
        """Take what `replace` left unchanged from the structure of `original`."""
        is_same_input = isinstance(input, str) and input == original.input
        is_same_output = output is original.output
        # The calls are in the messages. Only a new `str` input needs them appended again.
        if tool_calls is vars(original).get("tool_calls") and (
            is_same_input or not isinstance(input, str)
        ):
            tool_calls = None
        if is_same_input and is_same_output and not tool_calls:
            source = original
        elif original.is_conversation and is_same_output:
            history = original.history if is_same_input else parse_conversation(input)
            turns = original.messages[len(original.history) :]
            source = Sample.from_conversation([*history, *turns], tool_calls=tool_calls)
        else:
            if not original.is_string_pair:
                input = original.history if is_same_input else input
                output = original.response if is_same_output else output
            source = Sample(input, output, tool_calls=tool_calls)
        vars(self).update({k: v for k, v in vars(source).items() if k in _EXCHANGE_ATTRIBUTES})

    def _set_exchange(self, input: Input, output: Output, tool_calls: Iterable[Any] | None) -> None:
        text_history = None if tool_calls else read_text_history(input)
        if text_history is not None and type(output) is str:
            vars(self).update(text_history=text_history, output=output)
            return
        steps, response = parse_response(output)
        if text_history is None or steps:
            history = build_history(parse_conversation(input), steps, response, tool_calls)
            self._set_messages((*history, response), len(history), response.text)
        else:
            vars(self).update(text_history=text_history, output=response.text, response=response)

    def _set_messages(
        self, messages: tuple[Message, ...], history_length: int, output: str
    ) -> None:
        history = messages[:history_length]
        vars(self).update(
            messages=messages,
            history=history,
            response=messages[-1],
            input=render_messages(history),
            output=output,
        )

    def _render_input(self) -> str:
        if isinstance(turns := self.text_history, str):
            return turns
        return render_text_turns(turns or ()) or render_messages(self.history)

    @cached_property
    def messages(self) -> tuple[Message, ...]:
        """The conversation, then the agent's steps, and last the response."""
        if isinstance(turns := self.text_history, str):
            return Message("user", (TextPart(turns),), is_raw=True), self.response
        history = [Message(role, (TextPart(text),) if text else ()) for role, text in turns or ()]
        return *history, self.response

    @cached_property
    def history(self) -> tuple[Message, ...]:
        """The messages before the graded response."""
        return self.messages[:-1]

    @cached_property
    def response(self) -> Message:
        """The last message."""
        return Message("assistant", (TextPart(self.output),))

    @property
    def has_failed_response(self) -> bool:
        """Whether the response is missing because the reply was blocked or the run failed."""
        return not self.is_string_pair and any(
            isinstance(part, OmittedPart) and part != NO_ANSWER for part in self.response.parts
        )

    @cached_property
    def media(self) -> tuple[MediaPart, ...]:
        """Every image, PDF or other attachment in `messages`."""
        if self.is_string_pair:
            return ()
        return tuple(iter_media(self.messages if self.text_history is None else [self.response]))

    @property
    def answers(self) -> tuple[str, ...]:
        """The acceptable answers in `expected`."""
        return (self.expected,) if isinstance(self.expected, str) else self.expected or ()

    @cached_property
    def size_bytes(self) -> int:
        """The approximate size of the text, media and variables, at one byte per character."""
        size = len(self.output)
        if isinstance(turns := self.text_history, str):
            size += len(turns)
        elif turns is not None:
            size += sum([len(role) + len(text) for role, text in turns])
        else:  # The parts hold the text again, with any base64 that `input` hides.
            size += len(self.input) + sum([len(message.text) for message in self.messages])
        if not self.is_string_pair:
            size += sum([len(part.data or b"") for part in self.media])
        if self.documents or self.expected:
            size += sum(map(len, self.documents + self.answers))
        if self.variables or self.expected_tools:
            size += _measure_size([self.variables, self.expected_tools])
        return size

    def __replace__(self, **changes: Any) -> Self:
        # Unlike the dataclass's own method, this computes `tool_calls` only if it is needed.
        fields = {name: getattr(self, name) for name in _PRINTED_ATTRIBUTES}
        if isinstance(changes.get("input"), str):
            fields["tool_calls"] = self.tool_calls
        return type(self)(**fields | changes, _origin=self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sample):
            return NotImplemented
        return all(getattr(self, name) == getattr(other, name) for name in _COMPARED_ATTRIBUTES)

    def __hash__(self) -> int:
        return hash((self.input, self.output, self.expected, self.documents))

    def __repr__(self) -> str:
        state = {"input": self.input, **vars(self)}
        fields = [f"{name}={state[name]!r}" for name in _PRINTED_ATTRIBUTES if name in state]
        return f"Sample({', '.join(fields)})"


_PRINTED_ATTRIBUTES = (
    *("input", "output", "expected", "workspace", "documents", "variables", "expected_tools"),
)
_EXCHANGE_ATTRIBUTES = frozenset(
    {"input", "output", "messages", "history", "response", "tool_calls", "media"}
    | {"text_history", "is_string_pair", "is_conversation"}
)
# The abstract classes come last, since they are slow to check.
_CONTAINER_TYPES = (list, dict, frozendict, tuple, set, frozenset, deque, Mapping, MappingView)
_COMPARED_ATTRIBUTES = (*_PRINTED_ATTRIBUTES, "has_documents", "is_conversation", "messages")


def read_text_history(input: Input) -> TextHistory | None:
    """Return a `str`, or each message's role and text. `None` if the messages have more."""
    if type(input) is not list:
        return input if type(input) is str else None
    turns: list[tuple[Any, Any]] = []
    for entry in input:
        if type(entry) is LDMessage:
            turn = entry.role, entry.content
        elif type(entry) is dict and len(entry) == 2:
            turn = entry.get("role", ""), entry.get("content")  # type: ignore[assignment]
        else:
            return None
        if turn[0] not in ("user", "assistant", "system") or type(turn[1]) is not str:
            return None
        turns.append(turn)
    return turns or None


def _measure_size(root: object) -> int:
    """Add up the lengths of the strings and bytes in nested containers and objects."""
    size, stack, visited = 0, [root], {}
    while stack:
        value = stack.pop()
        size += 8
        if isinstance(value, (str, bytes, bytearray)):
            size += len(value)
        elif not isinstance(value, (int, float, NoneType)) and id(value) not in visited:
            visited[id(value)] = value  # The reference keeps the id from being reused.
            if isinstance(value, _CONTAINER_TYPES):
                stack += value  # type: ignore[arg-type]
            if not isinstance(value, (list, tuple)):
                stack += get_public_fields(value).values()
    return size


def read_documents(documents: Documents) -> tuple[str, ...]:
    """Return the text of each document, without the blank ones."""
    is_single = isinstance(documents, (str, Mapping)) or _get_document_text(documents) is not None
    # Iterating over a DataFrame yields only its column names.
    is_list = isinstance(documents, Iterable) and not hasattr(type(documents), "columns")
    texts = []
    for document in documents if is_list and not is_single else [documents]:
        if (text := _get_document_text(document)) is None:
            raise MisuseError(
                "each of documents must be a str, or have page_content or text, "
                f"got {type(document).__name__}"
            )
        if text and not text.isspace():
            texts.append(text)
    return _to_ordered_tuple(texts, documents)


def _get_document_text(document: Any) -> str | None:
    if isinstance(document, str):
        return document
    for name in ("page_content", "text", "content"):
        is_mapping = isinstance(document, Mapping)
        text = document.get(name) if is_mapping else getattr(document, name, None)
        if isinstance(text, str):
            return text
    return None


def _read_expected(expected: Any) -> str | tuple[str, ...] | None:
    if isinstance(expected, str):
        return expected
    is_list = isinstance(expected, Iterable) and not isinstance(expected, (Mapping, bytes))
    answers = tuple(expected) if is_list else (expected,)
    for answer in answers:
        if not isinstance(answer, str):
            raise MisuseError(
                f"expected must be a str or a list of str, got {type(answer).__name__}"
            )
    return _to_ordered_tuple(answers, expected) or None


def _to_ordered_tuple(texts: Iterable[str], source: object) -> tuple[str, ...]:
    # A set's order differs between processes, and so would the request and its cache key.
    return tuple(sorted(texts) if isinstance(source, (set, frozenset)) else texts)


def _read_variables(variables: object) -> Mapping[str, Any]:
    if not isinstance(variables, Mapping):
        raise MisuseError(f"variables must be a mapping, got {type(variables).__name__}")
    return frozendict(variables)
