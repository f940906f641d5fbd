"""Converts a `ChatRequest` into a `ModelRequest` for one API format."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from ldai._messages.rendering import to_chat_messages
from ldai._messages.sections import OMIT_MEDIA_HINT
from ldai._messages.types import MediaPart, Message, TextPart, check_media, get_canonical_role
from ldai.errors import RunError
from ldai.models import LDMessage, LDTool, RunnerResult, ToolCall
from ldai.providers._adapters.base import MALFORMED_REPLY_ERRORS, ApiAdapter, Json, ModelRequest


def build_model_request(
    adapter: ApiAdapter,
    model: str,
    messages: Iterable[Any],
    parameters: Mapping[str, Any],
    tools: Sequence[LDTool] = (),
) -> ModelRequest:
    """Return a request with `messages` split into a system prompt and the API's messages.

    A message of an unknown type is assumed to be in the API's format, and is copied as it is.

    Raises:
        RunError: The media exceeds a limit. The cause is `config`.
    """
    converter = _MessageConverter(adapter)
    request = ModelRequest(model, "", converter.messages, parameters, tools, converter.media)
    for message_type, group in groupby(messages, type):
        if issubclass(message_type, LDMessage):
            for message in group:
                converter.add_text(message.role, message.content)
        elif issubclass(message_type, Message):
            converter.add_structured_messages(list(group))
        elif issubclass(message_type, ToolCall):
            converter.messages += adapter.build_tool_result_messages(list(group))
        elif issubclass(message_type, RunnerResult):
            for reply in group:
                converter.messages += reply.echo or _rebuild_echo(adapter, reply, request)
        else:
            converter.messages += group
    if converter.media:
        check_media(converter.media, OMIT_MEDIA_HINT)
        adapter.validate_media(converter.media)
    request.system = "\n\n".join(converter.system_texts)
    return request


class _MessageConverter:
    def __init__(self, adapter: ApiAdapter) -> None:
        self._adapter = adapter
        self.system_texts: list[str] = []
        self.messages: list[Json] = []
        self.media: list[MediaPart] = []

    def add_text(self, role: str, text: str) -> None:
        if not text or text.isspace():  # Claude rejects empty text.
            return
        role = role.lower()
        if role in ("system", "developer"):
            self.system_texts.append(text)
        elif role in ("user", "assistant"):
            self.messages.append(self._adapter.build_text_message(role, text))
        else:
            self.messages.append(self._adapter.build_text_message("user", f"{role}: {text}"))

    def add_structured_messages(self, messages: list[Message]) -> None:
        parts = (part for message in messages for part in message.parts)
        if not all(isinstance(part, (TextPart, MediaPart)) for part in parts):
            messages = to_chat_messages(messages)
        for message in messages:
            media = [part for part in message.parts if isinstance(part, MediaPart)]
            if media and get_canonical_role(message.role) == "user":
                self._add_user_parts(message.parts)
                continue
            texts = [part.text for part in message.parts if isinstance(part, TextPart)]
            self.add_text(get_canonical_role(message.role), "\n".join(texts))
            if media:  # The APIs accept media only in a user message.
                caption = TextPart(f"Attachments of the preceding {message.role} message:")
                self._add_user_parts([caption, *media])

    def _add_user_parts(self, parts: Iterable[object]) -> None:
        blocks = []
        for part in parts:
            if isinstance(part, MediaPart):
                blocks.append(self._adapter.build_media_block(part, len(self.media)))
                self.media.append(part)
            elif isinstance(part, TextPart) and part.text.strip():
                blocks.append(self._adapter.build_text_block(part.text))
        self.messages.append({"role": "user", "content": blocks})


def _rebuild_echo(adapter: ApiAdapter, reply: RunnerResult, request: ModelRequest) -> list[Json]:
    """Return the messages for a reply that an application's own client received.

    The vendor's response is preferred, because only it has the reasoning signatures.
    """
    raw = reply.raw
    with suppress(RunError, *MALFORMED_REPLY_ERRORS):
        body = raw if isinstance(raw, dict) else raw.model_dump(mode="json", exclude_unset=True)
        return adapter.parse_reply(body, request).echo
    text = reply.content if reply.content.strip() else ""
    if reply.tool_calls:
        return adapter.build_tool_call_messages(text, reply.tool_calls)
    return [adapter.build_text_message("assistant", text)] if text else []
