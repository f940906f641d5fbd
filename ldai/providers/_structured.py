"""Requests JSON that matches a schema, in each output mode, and finds it in the reply."""

import json
from enum import IntEnum
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from ldai._json_schema import needs_object_wrapper, wrap_in_object
from ldai._messages.reply_json import MAX_OBJECTS, find_objects, parse_whole_object
from ldai._runners.runner import ChatRequest
from ldai.errors import RunError
from ldai.models import LDTool, RunnerResult
from ldai.providers._adapters.base import Json, ModelRequest, ModelResponse
from ldai.providers._adapters.schemas import CachedSchema
from ldai.providers._routes import OutputMode

# A field named `reasoning` can make Claude refuse, and any route can lead to Claude.
_FIELD_NAME, _WIRE_FIELD_NAME = "reasoning", "explanation"
_encode_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class OutputQuality(IntEnum):
    """How closely a reply follows the schema."""

    NO_JSON = 0
    INCOMPLETE = 1
    JSON_IN_PROSE = 2
    EXACT = 3


class StructuredOutput(NamedTuple):
    """The JSON in a reply. `parsed` is `None` if the caller must find it in `content`."""

    content: str
    parsed: Any
    quality: OutputQuality


class OutputSchema:
    """A caller's schema, in the form that is sent to the model."""

    def __init__(self, schema: Json, name: str) -> None:
        self._is_wrapped = needs_object_wrapper(schema)
        fields = schema.get("properties")
        self._is_renamed = (
            isinstance(fields, dict) and _FIELD_NAME in fields and _WIRE_FIELD_NAME not in fields
        )
        if self._is_renamed:
            schema = _rename_reasoning_field(schema)
        self.schema = CachedSchema(wrap_in_object(schema) if self._is_wrapped else schema)
        self.text = json.dumps(self.schema)
        self._tool_name = f"submit_{name}"
        required = self.schema.get("required")
        # A missing explanation does not justify another request.
        self._required = set(map(str, required)) if isinstance(required, list) else set()
        self._required.discard(_WIRE_FIELD_NAME)

    def apply(self, request: ModelRequest, mode: OutputMode) -> None:
        """Change `request` so that it asks for this schema in `mode`."""
        if mode == "tool":
            request.system = f"{request.system}\n\nAnswer by calling {self._tool_name}.".lstrip()
            request.tools = [LDTool(self._tool_name, "Submit your answer.", parameters=self.schema)]
            request.forced_tool = self._tool_name
        else:
            # vLLM enforces a schema without showing it to the model, so the prompt always has it.
            request.system = add_schema_instruction(request.system, self.text)
            request.schema = self.schema if mode == "schema" else None

    def parse_response(self, response: ModelResponse) -> StructuredOutput:
        """Find the JSON in `response`."""
        content = self._join_tool_arguments(response) if response.tool_calls else response.text
        # Some servers return constrained output as reasoning. Real reasoning can contain drafts.
        if response.reasoning and parse_whole_object(response.reasoning) is not None:
            content = response.reasoning
        if (value := parse_whole_object(content)) is not None and value.keys() >= self._required:
            return self._restore_output(content, value, OutputQuality.EXACT)
        matches = list(islice(find_objects(content), MAX_OBJECTS))
        complete = [m.value for m in matches if m.value and m.value.keys() >= self._required]
        if not complete:
            quality = OutputQuality.NO_JSON if value is None else OutputQuality.INCOMPLETE
            return StructuredOutput(content, None, quality)
        if len(matches) == 1:
            output = self._restore_output(matches[0].text, complete[0], OutputQuality.JSON_IN_PROSE)
            if self._is_wrapped:
                return output
            # The prose stays, since a judge's parser checks it for refusals and other scores.
            content = content.replace(matches[0].text, output.content)
        return StructuredOutput(content, None, OutputQuality.JSON_IN_PROSE)

    def _join_tool_arguments(self, response: ModelResponse) -> str:
        arguments = [call.arguments for call in response.tool_calls if call.name == self._tool_name]
        texts = [value if isinstance(value, str) else json.dumps(value) for value in arguments]
        # Conflicting tool calls are all included, so that the caller rejects the reply.
        return "\n".join(dict.fromkeys(texts)) or response.text

    def _restore_output(
        self, content: str, value: Json, quality: OutputQuality
    ) -> StructuredOutput:
        """Undo the renaming and the wrapping of the schema."""
        if self._is_wrapped:
            return StructuredOutput(json.dumps(value["value"]), value["value"], quality)
        if self._is_renamed and _WIRE_FIELD_NAME in value:
            value.setdefault(_FIELD_NAME, value.pop(_WIRE_FIELD_NAME))
            content = _encode_json(value)
        return StructuredOutput(content, value, quality)


def is_usable(request: ChatRequest, reply: RunnerResult) -> bool:
    """Return whether the caller of `request` can use `reply`."""
    if request.check is None:
        is_complete = reply.parsed is not None if request.output_type else reply.content.strip()
        return bool(is_complete or reply.tool_calls)
    try:
        request.check(reply)
    except RunError:
        return False
    return True


def get_requested_schema(request: ChatRequest) -> Json | None:
    """Return `request.output_type`, without a verdict's title, which only LangChain needs."""
    if request.sample is None or not request.output_type:
        return request.output_type
    return {key: value for key, value in request.output_type.items() if key != "title"}


def get_output_schema(request: ChatRequest) -> OutputSchema | None:
    """Return the cached `OutputSchema` of `request`, or `None` if it asks for text."""
    schema = get_requested_schema(request)
    return _build_output_schema(json.dumps(schema), request.output_name) if schema else None


@lru_cache(maxsize=256)
def _build_output_schema(schema_text: str, name: str) -> OutputSchema:
    return OutputSchema(json.loads(schema_text), name)


def add_schema_instruction(system: str, schema_text: str) -> str:
    """Return the system prompt `system`, followed by an instruction to follow a schema."""
    instruction = f"Reply with only JSON that matches this JSON Schema:\n{schema_text}"
    return f"{system}\n\n{instruction}".lstrip()


def _rename_reasoning_field(schema: Json) -> Json:
    def rename(name: Any) -> Any:
        return _WIRE_FIELD_NAME if name == _FIELD_NAME else name

    properties = {rename(name): value for name, value in schema["properties"].items()}
    schema = {**schema, "properties": properties}
    if isinstance(schema.get("required"), list):
        schema["required"] = list(map(rename, schema["required"]))
    return schema
