"""Accumulates the chunks of a vendor's own stream into the response's text and metrics."""

from contextlib import suppress
from typing import Any

from ldai._messages.field_access import Fields, get_fields, get_first_field, to_identifier, to_items
from ldai._messages.types import get_canonical_role
from ldai._messages.usage import is_natural_stop, read_billed_usage, read_usage
from ldai.errors import MisuseError
from ldai.models import LDAIMetrics, TokenUsage, sum_tokens
lazy from ldai._messages.metrics import get_tool_names, read_metrics
lazy from ldai._messages.parsing import parse_response
lazy from ldai._messages.parsing.builders import get_stop_reason

_CONVERSE_EVENTS = frozenset(
    ("message_start", "content_block_start", "content_block_delta", "message_stop")
)


class ChunkReader:
    """Collects a stream's text, token usage, tool calls and outcome. It skips unknown chunks.

    Attributes:
        has_output: Whether any text or tool call has arrived.
        has_stopped: Whether the stop reason has arrived. The token counts may still follow.
        is_over: Whether the format's final event has arrived.
    """

    def __init__(self) -> None:
        self.has_output = self.has_stopped = self.is_over = False
        self._texts: list[str] = []
        self._tool_names: dict[object, str] = {}
        self._usage: Fields = {}
        self._service_tier: object = None
        self._tokens: TokenUsage | None = None
        self._has_failed = False
        self._is_empty = True
        # A stream that ends while this is true was interrupted.
        self._expects_stop = False
        self._is_commentary = False
        # Some frameworks stream their whole result, which then takes precedence over the chunks.
        self._agent_result: object = None

    @property
    def text(self) -> str:
        """The answer so far."""
        if self._agent_result is not None:
            with suppress(MisuseError):  # A graph may store anything under `messages`.
                return parse_response(self._agent_result).response.text
        return "".join(self._texts)

    def get_metrics(self) -> LDAIMetrics:
        """Return the run's metrics, assuming that the stream ends here."""
        if self._agent_result is not None:
            with suppress(MisuseError):
                return read_metrics(self._agent_result)
        success = not (self._has_failed or self._expects_stop or self._is_empty)
        tokens = self._tokens or read_billed_usage(
            self._usage, {"service_tier": self._service_tier}
        )
        return LDAIMetrics(success, tokens, list(self._tool_names.values()) or None)

    def read(self, chunk: Any) -> str:
        """Process the next chunk, and return the text that it adds to the answer."""
        self._is_empty = False
        if text := chunk if isinstance(chunk, str) else self._read_chunk(chunk):
            self._texts.append(text)
            self.has_output = True
        return text

    def _read_chunk(self, chunk: Any) -> str:
        if type(chunk) is tuple and len(chunk) == 2:  # LangGraph adds metadata, or the mode's name.
            if isinstance(chunk[0], str):
                return self._read_chunk(chunk[1]) if chunk[0] == "messages" else ""
            return self._read_chunk(chunk[0])
        fields = get_fields(chunk)
        event_type = to_identifier(get_first_field(fields, "type", "event_type"))
        if event_type == "error" or "message" in get_fields(fields.get("error")):
            self._record_stop("error")
        elif "choices" in fields:
            return self._read_chat_chunk(fields)
        elif event_type.startswith("response."):
            return self._read_responses_event(event_type, fields)
        elif event_type.startswith(("message_", "content_block_")):
            return self._read_anthropic_event(event_type, fields)
        elif event_type.startswith(("interaction.", "step.")):
            return self._read_interactions_event(event_type, fields)
        elif event_type == "chunk":  # OpenAI's `chat.completions.stream` wraps each chunk.
            return self._read_chunk(fields.get("chunk"))
        elif "response_metadata" in fields:
            return self._read_langchain_message(get_canonical_role(event_type), fields)
        elif "candidates" in fields or "prompt_feedback" in fields or "usage_metadata" in fields:
            return self._read_gemini_chunk(fields)
        elif "done" in fields and "model" in fields:
            return self._read_ollama_chunk(fields)
        elif "event_kind" in fields:
            return self._read_pydantic_ai_event(fields)
        elif "messages" in fields:  # LangGraph's whole state, after each step
            self._agent_result = chunk
        elif len(fields) == 1:
            ((name, event),) = fields.items()
            return self._read_named_event(name, get_fields(event))
        return ""

    def _expect_stop(self) -> None:
        """Record that the stream's format always ends with a stop reason."""
        self._expects_stop = not self.has_stopped

    def _record_stop(self, reason: object) -> None:
        if reason:
            self.has_stopped, self._expects_stop = True, False
            self._has_failed = self._has_failed or not is_natural_stop(reason)

    def _record_tool_call(self, name: object, key: object = None) -> None:
        """Record a tool call, if `name` is set. The chunks of one call share `key`."""
        if name:
            self._tool_names.setdefault(object() if key is None else key, to_identifier(name))
            self.has_output = True

    def _read_chat_chunk(self, chunk: Fields) -> str:
        self._expect_stop()
        text = ""
        for choice in map(get_fields, to_items(chunk["choices"])):
            delta = get_fields(choice.get("delta"))
            for call in map(get_fields, to_items(delta.get("tool_calls"))):
                function = get_fields(get_first_field(call, "function", "custom"))
                key = (choice.get("index"), call.get("index"), call.get("id"))
                self._record_tool_call(function.get("name"), key)
            if not choice.get("index"):  # The first of several choices is the answer.
                text = _get_text(delta.get("content") or delta.get("refusal") or choice.get("text"))
                self._has_failed = self._has_failed or bool(delta.get("refusal"))
                self._record_stop(choice.get("finish_reason"))
        self._usage = get_fields(chunk.get("usage")) or self._usage
        self._service_tier = chunk.get("service_tier", self._service_tier)
        self.is_over = self.has_stopped and "usage" in chunk and not chunk["choices"]
        return text

    def _read_responses_event(self, event_type: str, event: Fields) -> str:
        self._expect_stop()
        if event_type in ("response.output_text.delta", "response.refusal.delta"):
            return "" if self._is_commentary else _get_text(event.get("delta"))
        if event_type == "response.output_item.added":
            item = event.get("item")
            self._is_commentary = get_fields(item).get("phase") == "commentary"
            for name in get_tool_names(item):
                self._record_tool_call(name)
        elif event_type in ("response.completed", "response.incomplete", "response.failed"):
            final = read_metrics({"output": [], **get_fields(event.get("response"))})
            self._tokens, self.is_over = final.tokens, True
            self._tool_names = dict(enumerate(final.tool_calls or ())) or self._tool_names
            self._record_stop(event_type.removeprefix("response.") if final.success else "failed")
        return ""

    def _read_anthropic_event(self, event_type: str, event: Fields) -> str:
        self._expects_stop = not self.is_over
        delta = get_fields(get_first_field(event, "delta", "content_block"))
        is_tool_use = to_identifier(delta.get("type")).endswith("tool_use")
        if event_type == "message_start":
            self._usage = get_fields(get_fields(event.get("message")).get("usage"))
        elif event_type == "message_delta":
            self._usage.update(get_fields(event.get("usage")))
            self._has_failed = self._has_failed or not is_natural_stop(delta.get("stop_reason"))
        elif event_type == "message_stop":
            self._expects_stop, self.is_over = False, True
        elif event_type == "content_block_start" and is_tool_use:
            self._record_tool_call(delta.get("name"))
        elif event_type != "content_block_stop":
            return _get_text(delta.get("text"))
        return ""

    def _read_gemini_chunk(self, chunk: Fields) -> str:
        self._expect_stop()
        self._usage = get_fields(chunk.get("usage_metadata")) or self._usage
        self._record_stop(get_fields(chunk.get("prompt_feedback")).get("block_reason"))
        for candidate in map(get_fields, to_items(chunk.get("candidates"))):
            if not candidate.get("index"):
                self._record_stop(candidate.get("finish_reason"))
                parts = to_items(get_fields(candidate.get("content")).get("parts"))
                for part in map(get_fields, parts):
                    self._record_tool_call(get_fields(part.get("function_call")).get("name"))
                return _get_text(parts)
        return ""

    def _read_interactions_event(self, event_type: str, event: Fields) -> str:
        self._expect_stop()
        state = get_fields(event.get("interaction")) or event
        self._usage = get_fields(state.get("usage")) or self._usage
        if event_type == "step.delta":
            delta = get_fields(event.get("delta"))
            return _get_text(delta.get("text")) if delta.get("type") == "text" else ""
        if event_type == "step.start":
            step = get_fields(event.get("step"))
            for name in get_tool_names(step):
                self._record_tool_call(name)
            return _get_text(step.get("content")) if step.get("type") == "model_output" else ""
        if event_type in ("interaction.completed", "interaction.cancelled"):
            self._record_stop(state.get("status", event_type.removeprefix("interaction.")))
            self.is_over = True
        elif state.get("status") in ("failed", "cancelled", "requires_action"):
            self._record_stop(state["status"])
        return ""

    def _read_ollama_chunk(self, chunk: Fields) -> str:
        self._expect_stop()
        message = get_fields(chunk.get("message"))
        for name in get_tool_names(message):
            self._record_tool_call(name)
        if chunk["done"]:
            self._record_stop(chunk.get("done_reason") or "stop")
            self._usage, self.is_over = chunk, True
        return _get_text(message.get("content", chunk.get("response")))

    def _read_named_event(self, name: str, event: Fields) -> str:
        """Read an event of Bedrock Converse or Mistral, or the update of one LangGraph node."""
        if name == "data" and "choices" in event:
            return self._read_chat_chunk(event)
        if name in _CONVERSE_EVENTS:
            self._expect_stop()
            self._record_stop(event.get("stop_reason"))
            tool_use = get_fields(get_fields(event.get("start")).get("tool_use"))
            self._record_tool_call(tool_use.get("name"))
            return _get_text(get_fields(event.get("delta")).get("text"))
        if name == "metadata" and self.has_stopped:
            self._usage, self.is_over = get_fields(event.get("usage")), True
            self._service_tier = event.get("service_tier")
        elif name.endswith("_exception"):
            self._record_stop("error")
        return "".join(map(self._read_chunk, to_items(event.get("messages"))))

    def _read_pydantic_ai_event(self, event: Fields) -> str:
        self._expect_stop()
        if event["event_kind"] == "agent_run_result":
            self._agent_result, self.is_over = event["result"], True
        part = get_fields(get_first_field(event, "delta", "part"))
        is_text = get_first_field(part, "part_delta_kind", "part_kind") == "text"
        is_new = is_text and event["event_kind"] in ("part_start", "part_delta")
        return _get_text(get_first_field(part, "content_delta", "content")) if is_new else ""

    def _read_langchain_message(self, role: str, message: Fields) -> str:
        if role == "tool":  # The text before a tool's result is a step, not the answer.
            self._texts.clear()
        if role != "assistant":
            return ""
        # An agent calls its model many times, so a stop reason does not end the run.
        text = _get_text(message.get("content"))
        calls = to_items(message.get("tool_call_chunks") or message.get("tool_calls"))
        if reason := get_stop_reason(message):
            self._expects_stop, self._has_failed = False, not is_natural_stop(reason)
        elif (text or calls) and "model_provider" in message["response_metadata"]:
            self._expects_stop = True
        for call in map(get_fields, calls):
            self._record_tool_call(call.get("name"))
        self._tokens = sum_tokens(self._tokens, read_usage(message.get("usage_metadata")))
        return text


def _get_text(content: object) -> str:
    """Return the text of a string or a list of parts, without thinking and commentary."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = [{"text": p} if isinstance(p, str) else get_fields(p) for p in to_items(content)]
    return "".join(
        part["text"]
        for part in parts
        if isinstance(part.get("text"), str)
        and not part.get("thought")
        and part.get("phase") != "commentary"
    )
