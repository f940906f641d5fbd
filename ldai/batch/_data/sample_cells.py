"""Parses the cells that make up a sample: messages, images, expected answers and documents."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ldai._json import to_text
from ldai._messages.sample import Sample, get_prompt_messages, read_documents
from ldai._messages.types import (
    MAX_MEDIA_BYTES,
    MediaPart,
    Message,
    TextPart,
    ToolCallPart,
    ToolResultPart,
    check_media,
    get_canonical_role,
)
from ldai.batch._data.cells import (
    format_cell,
    is_blank,
    normalize_cell,
    parse_cell,
    parse_list,
    to_json_value,
)
from ldai.errors import MisuseError, RunError
from ldai.models import ToolCall
lazy from ldai._messages.parsing import (
    is_conversation,
    is_response,
    parse_conversation,
    split_last_response,
)
lazy from ldai._messages.parsing.tool_calls import read_expected_tools, read_tool_calls

_CURLY_QUOTED_LIST = re.compile(r"\s*\[\s*[\u2018\u201c].*[\u2019\u201d]\s*\]\s*", re.DOTALL)
_TOOL_NAMES = re.compile(r"[\w.:/-]+(?:\s*[,;\n]\s*[\w.:/-]+)*")
_URL_PREFIX = re.compile(r"data:|https?://", re.IGNORECASE)


class InputCell(NamedTuple):
    """A parsed input cell.

    Attributes:
        content: A plain string, or the messages of a conversation.
        raw_messages: The conversation as the data set has it, if that is a list.
    """

    content: str | tuple[Message, ...]
    raw_messages: Sequence[Any] | None = None

    def get_messages(self) -> tuple[Any, ...] | None:
        """Return the conversation for a task: as the data set has it, or in OpenAI's format."""
        if self.raw_messages is not None:
            return tuple(self.raw_messages)
        if isinstance(self.content, str) or _is_plain_text(self.content):
            return None
        return tuple(chat for message in self.content for chat in _to_openai_messages(message))

    def get_legacy_key(self, cell: Any) -> str | None:
        """Return a serialized `cell` if the results that 0.2.0 stored under its hash still apply.

        They do not for the formats that 0.2.0 read incompletely: deepeval's turns with tools or
        documents, and OpenTelemetry's typed parts.
        """
        if not isinstance(cell, str) or self.raw_messages is None:
            return None
        for message in self.raw_messages:
            keys = message if isinstance(message, Mapping) else {}
            has_typed_parts = any("type" in part for part in keys.get("parts") or ())
            if has_typed_parts or keys.get("tools_called") or keys.get("retrieval_context"):
                return None
        return cell

    def ends_with_response(self) -> bool:
        """Return whether the last message is an assistant turn."""
        return not isinstance(self.content, str) and bool(split_last_response(self.content[-1:]))

    def split_response(self) -> tuple[InputCell, Message] | None:
        """Return the messages before the last assistant turn, and that turn."""
        split = None if isinstance(self.content, str) else split_last_response(self.content)
        return split and (self._keep_prefix(split[0]), split[1])

    def drop_response(self) -> InputCell:
        """Return the cell without the closing response and the steps that led to it."""
        if isinstance(self.content, str):
            return self
        return self._keep_prefix(get_prompt_messages(self.content))

    def _keep_prefix(self, history: Sequence[Message]) -> InputCell:
        """Return the cell with only `history`, which is a prefix of its messages."""
        if len(history) == len(self.content):
            return self
        raw = self.raw_messages
        is_aligned = raw is not None and len(raw) == len(self.content)
        raw = raw[: len(history)] if raw and is_aligned else None
        return InputCell(tuple(history), raw)

    def add_media(self, media: Sequence[MediaPart]) -> InputCell:
        """Return the cell with `media` appended to its last user message."""
        if isinstance(self.content, str):
            text = (TextPart(self.content),) if self.content else ()
            return InputCell((Message("user", (*text, *media)),))
        messages = list(self.content)
        for index, message in reversed(list(enumerate(messages))):
            if get_canonical_role(message.role) == "user":
                messages[index] = Message(message.role, (*message.parts, *media), name=message.name)
                return InputCell(tuple(messages))
        raise ValueError("the conversation has no user message to add the image to")


def _is_plain_text(messages: Sequence[Message]) -> bool:
    return len(messages) == 1 and messages[0].is_raw and len(messages[0].parts) == 1


def _to_openai_messages(message: Message) -> Iterator[dict[str, Any]]:
    content: list[dict[str, Any]] = []
    calls = []
    for part in message.parts:
        match part:
            case TextPart(text):
                content.append({"type": "text", "text": text})
            case MediaPart() if part.is_pdf:
                file = {"filename": part.name or "document.pdf", "file_data": part.data_url}
                content.append({"type": "file", "file": file})
            case MediaPart() if part.is_supported:
                content.append({"type": "image_url", "image_url": {"url": part.data_url}})
            case ToolCallPart(name, arguments, id):
                function = {"name": name, "arguments": to_text(arguments) or "{}"}
                calls.append({"id": id, "type": "function", "function": function})
            case ToolResultPart():
                yield {"role": "tool", "tool_call_id": part.id, "content": part.text}
    if content or calls:
        is_text = all("text" in item for item in content)
        chat = {"content": "\n".join(item["text"] for item in content) if is_text else content}
        yield {"role": message.role, **chat, **({"tool_calls": calls} if calls else {})}


def parse_input(cell: Any, *, parses_text: bool) -> InputCell:
    """Parse an input cell. With `parses_text`, a serialized conversation is decoded."""
    if isinstance(cell, Sample):
        return InputCell(cell.history)
    value = parse_cell(cell) if parses_text else cell
    if isinstance(value, str) or value is None:
        return InputCell(value or "")
    if _is_text_message(value):
        return InputCell(value["content"])
    if not (isinstance(cell, (list, tuple)) or is_conversation(value)):
        return InputCell(format_cell(cell))
    raw_messages = value if isinstance(value, (list, tuple)) else None
    return InputCell(parse_conversation(value), raw_messages)


def parse_output(cell: Any, *, parses_text: bool) -> Any:
    """Return a vendor's response for `Sample` to parse, or else the text of the cell.

    A structured answer, such as `{"name": "Ada"}`, is judged as JSON text.
    """
    value = parse_cell(cell) if parses_text else cell
    if isinstance(value, str):
        return value
    if _is_text_message(cell):
        return cell["content"]
    return value if is_response(value) else format_cell(cell)


def format_content(cell: Any) -> str:
    """Return the content of a message, and any other cell as text."""
    if cell is None or type(cell) is str:
        return cell or ""
    if isinstance(cell, Mapping) and cell.keys() >= {"role", "content"}:
        return "\n".join(message.text for message in parse_conversation([cell]))
    return format_cell(cell)


def _is_text_message(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and value.keys() == {"role", "content"}
        and isinstance(value["content"], str)
    )


def parse_expected(cell: Any, output: Any, *, parses_text: bool) -> str | tuple[str, ...] | None:
    """Return the expected answer, or the acceptable answers if `cell` is a list of strings.

    A list of numbers or objects is one JSON answer. So is any list if `output` is a list too, as
    in an extraction task.
    """
    if cell is None:
        return None
    if isinstance(cell, tuple):
        cell, output = list(cell), None
    answers = parse_list(cell) if parses_text else cell
    if isinstance(answers, str) and parses_text and _CURLY_QUOTED_LIST.fullmatch(answers):
        raise ValueError("the expected answer is a list with curly quotes; use straight quotes")
    if isinstance(answers, list) and not isinstance(parse_list(output), (list, tuple)):
        answers = [answer for answer in map(normalize_cell, answers) if not is_blank(answer)]
        are_scalars = all(isinstance(answer, (str, int, float)) for answer in answers)
        if not answers or (are_scalars and any(isinstance(answer, str) for answer in answers)):
            return tuple(map(format_cell, answers)) or None
    return format_content(cell) or None


def parse_documents(cell: Any) -> tuple[str, ...]:
    """Return the text of each retrieved document."""
    cell = parse_list(cell)
    if isinstance(cell, (int, float)):
        raise ValueError(f"documents must be a string or a list, got {cell!r:.50}")
    if type(cell) is list and all(type(item) is str for item in cell):
        return tuple(filter(str.strip, cell))
    items = map(normalize_cell, cell if isinstance(cell, (list, tuple)) else [cell])
    return tuple(text for item in items if item is not None for text in _parse_document(item))


def _parse_document(item: Any) -> tuple[str, ...]:
    try:
        return read_documents([item])
    except MisuseError:  # The judge can still read an unknown object as JSON.
        return (format_cell(item),)


def parse_tool_calls(cell: Any) -> tuple[ToolCall, ...]:
    """Parse a list of tool names or tool calls."""
    return read_tool_calls(_parse_call_list(cell, "tool_calls"))


def parse_expected_tools(cell: Any) -> tuple[ToolCall, ...] | None:
    """Parse a list of expected calls, or tool names that are separated by commas."""
    if is_blank(cell):
        return None
    if isinstance(cell, str) and _TOOL_NAMES.fullmatch(text := cell.strip()):
        if text.casefold() in ("none", "null", "nan", "n/a", "-"):
            raise ValueError(
                f"expected_tools is {text!r}, which is ambiguous; write [] if no call is expected, "
                "or leave the cell blank"
            )
        cell = re.split(r"\s*[,;\n]\s*", text)
    return read_expected_tools(_parse_call_list(cell, "expected_tools"))


def _parse_call_list(cell: Any, field: str) -> list[Any]:
    calls = parse_cell(cell)
    if not isinstance(calls, (list, tuple)):
        kind = "text that is not valid JSON" if isinstance(calls, str) else type(calls).__name__
        raise ValueError(f'{field} must be a list, such as ["search"] or [], got {kind}')
    return [to_json_value(call) if isinstance(call, Mapping) else call for call in calls]


def load_images(cell: Any, directory: Path) -> list[MediaPart]:
    """Load the images or PDFs of a cell. A path must resolve to a file under `directory`."""
    items = value if isinstance(value := parse_cell(cell), (list, tuple)) else [value]
    media = [_load_image(item, directory) for item in items if not is_blank(item)]
    try:
        check_media(media)
    except RunError as error:
        raise ValueError(str(error)) from None
    return media


def _load_image(item: Any, directory: Path) -> MediaPart:
    if isinstance(item, Mapping):  # Hugging Face's image type.
        item = item.get("bytes") or item.get("path")
    if isinstance(item, bytes):
        return MediaPart.from_bytes(item)
    if not isinstance(item, (str, Path)):
        raise ValueError(f"an image must be a path, a URL or bytes, got {type(item).__name__}")
    location = str(item).strip()
    if _URL_PREFIX.match(location):
        return MediaPart.from_url(location)
    try:
        # Symbolic links are resolved first, so that none can lead out of the directory.
        path = (directory / location.replace("\\", "/")).resolve()
        if not path.is_relative_to(directory):
            raise ValueError(f"the image {location!r:.200} is outside the directory {directory}")
        if not path.is_file():
            raise ValueError(f"the image {location!r:.200} is not a file in {directory}")
        if (size := path.stat().st_size) > MAX_MEDIA_BYTES:
            raise ValueError(
                f"the image {location!r:.200} has {size:,} bytes; the limit is {MAX_MEDIA_BYTES:,}"
            )
        return MediaPart.from_bytes(path.read_bytes())
    except OSError as error:
        raise ValueError(f"the image {location!r:.200} cannot be read: {error.strerror}") from None
