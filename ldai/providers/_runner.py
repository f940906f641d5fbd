"""The runner that `Providers` builds: one config's prompt and parameters, on one endpoint."""

import hashlib
import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from ldai._messages.types import Message
from ldai._runners.runner import ChatRequest, ChatRunner
from ldai._values import copy_json
from ldai.models import LDMessage, ModelRef, RunnerResult
from ldai.providers._adapters import API_ADAPTERS, responses
from ldai.providers._adapters.base import CacheUse, ModelRequest
from ldai.providers._adapters.conversation import build_model_request
from ldai.providers._batch_api.hook import start_batch_call
from ldai.providers._call import ProviderCall
from ldai.providers._endpoint import Endpoint
from ldai.providers._fallbacks import RequestFallbacks
from ldai.providers._prompt_cache import get_initial_cache_use, supports_cache_marks
from ldai.providers._routes import get_api_format
from ldai.providers._structured import (
    OutputSchema,
    add_schema_instruction,
    get_output_schema,
    is_usable,
)


class ModelRunner(ChatRunner):
    """Calls one model. It has no per-call state, and a failed call raises `RunError`."""

    runs_on_any_loop = True
    stops_when_cancelled = True

    def __init__(
        self,
        endpoint: Endpoint,
        model: str,
        parameters: Mapping[str, Any],
        prompt: Sequence[LDMessage],
        served_by: ModelRef,
    ) -> None:
        self.served_by = served_by
        self.endpoint = endpoint
        self.model = model
        self.parameters = parameters
        self._billed_model = None if model == served_by.name else model
        self._prompt = tuple(prompt)
        self._api_format = get_api_format(endpoint.route, model)
        self._verdict_schema: tuple[object, OutputSchema | None] = (None, None)

    async def run_chat(self, request: ChatRequest) -> RunnerResult:
        """Make one call, with retries and fallbacks."""
        schema = self._get_output_schema(request)
        fallbacks = self._create_fallbacks(request, schema, is_stream=False)
        batch_call = start_batch_call(self.endpoint, request)
        call = ProviderCall(self.endpoint, fallbacks, self._billed_model, batch_call)
        if schema is None:
            return await call.get_text()
        return await call.get_json(schema, partial(is_usable, request))

    async def stream_chat(self, request: ChatRequest) -> AsyncGenerator[str | RunnerResult]:
        """Yield text deltas, and then the result."""
        fallbacks = self._create_fallbacks(request, None, is_stream=True)
        call = ProviderCall(self.endpoint, fallbacks, self._billed_model)
        async with aclosing(call.stream_text()) as chunks:
            async for chunk in chunks:
                yield chunk

    def get_prompt(self, request: ChatRequest) -> Sequence[LDMessage]:
        """Return the request's prompt, or else the config's."""
        return self._prompt if request.prompt is None else request.prompt

    def fingerprint(self) -> str:
        """Return text that changes with the route's `extra_body`, which the config lacks."""
        if not (extra_body := self.endpoint.route.extra_body):
            return "ldai.providers"
        # It is hashed, because it can contain a gateway's credential.
        digest = hashlib.sha256(json.dumps(extra_body, sort_keys=True).encode()).hexdigest()
        return f"ldai.providers {digest[:16]}"

    def __repr__(self) -> str:
        return f"ModelRunner({self.endpoint.capabilities.label})"

    def _get_output_schema(self, request: ChatRequest) -> OutputSchema | None:
        if request.sample is None:
            return get_output_schema(request)
        # A judge repeats its schema, and comparing that is much faster than serializing it.
        last_key, schema = self._verdict_schema
        if last_key != (request.output_name, request.output_type):
            schema = get_output_schema(request)
            self._verdict_schema = (request.output_name, copy_json(request.output_type)), schema
        return schema

    def _create_fallbacks(
        self, request: ChatRequest, schema: OutputSchema | None, *, is_stream: bool
    ) -> RequestFallbacks:
        endpoint, api_format = self.endpoint, self._api_format
        # On Chat, Azure's reasoning models accept tools only with reasoning disabled.
        is_azure_agent = endpoint.name == "azure" and api_format == "chat" and request.tools
        if is_azure_agent and self.parameters.keys() <= responses.PARAMETER_PATHS.keys():
            api_format = "responses"
        build_request = partial(self._build_request, request, is_stream=is_stream)
        pinned_mode = endpoint.route.structured_output
        return RequestFallbacks(
            endpoint.capabilities, api_format, self.parameters, build_request, schema, pinned_mode
        )

    def _build_request(
        self, request: ChatRequest, api_format: str, *, is_stream: bool
    ) -> ModelRequest:
        adapter, messages = API_ADAPTERS[api_format], (*self.get_prompt(request), *request.messages)
        result = build_model_request(adapter, self.model, messages, self.parameters, request.tools)
        result.stream = is_stream
        if is_stream and request.output_type:  # Streamed text cannot be requested again.
            result.system = add_schema_instruction(result.system, json.dumps(request.output_type))
        elif request.sample is not None and not request.tools:
            self._set_cache_use(request, result, api_format)
        return result

    def _set_cache_use(self, request: ChatRequest, result: ModelRequest, api_format: str) -> None:
        """Set how a judge's request uses the prompt cache, and where its rubric ends."""
        if not supports_cache_marks(self.endpoint.name, api_format, self.model):
            return
        prompt = self.get_prompt(request)
        judged_texts = [
            message.content if isinstance(message, LDMessage) else message.text
            for message in request.messages
            if isinstance(message, (LDMessage, Message))
        ]
        result.cache = get_initial_cache_use(
            "".join([message.content or "" for message in prompt]),
            "".join(judged_texts),
            has_media=bool(result.media),
        )
        if result.cache is CacheUse.UNMARKED:
            # Responses accepts no mark on an assistant message, so the last user message gets it.
            examples = build_model_request(API_ADAPTERS[api_format], "", prompt, {}).messages
            counts = (n for n, message in enumerate(examples, 1) if message["role"] == "user")
            result.rubric_message_count = max(counts, default=0)
