"""One model call: a loop over `RequestFallbacks`, around a `RetryLoop` that sends each request."""

import asyncio
import base64
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import suppress
from copy import replace
from functools import partial
from typing import Any, NamedTuple

from ldai._messages.sections import OMIT_MEDIA_HINT
from ldai._messages.usage import read_response_usage
from ldai.errors import RunError, format_error
from ldai.models import LDAIMetrics, RunnerResult, TokenUsage, sum_tokens
from ldai.providers._adapters.base import (
    MALFORMED_REPLY_ERRORS,
    CacheUse,
    Json,
    ModelRequest,
    ModelResponse,
    require_string,
)
from ldai.providers._adapters.errors import ProviderError, parse_embedded_error, parse_http_error
from ldai.providers._adapters.media import estimate_media_tokens
from ldai.providers._adapters.rate_limit_headers import parse_rate_limit_headers
from ldai.providers._adapters.truncation import check_prompt_truncation, format_max_tokens_hint
from ldai.providers._batch_api.hook import BatchCall
from ldai.providers._endpoint import Endpoint
from ldai.providers._fallbacks import OutputModeIgnored, RequestFallbacks
from ldai.providers._rate_limiter import Permit
from ldai.providers._retry import RetryLoop
from ldai.providers._routes import OutputMode
from ldai.providers._structured import OutputQuality, OutputSchema
from ldai.providers._transports import HttpResponse, check_reply_size
lazy from ldai.providers._adapters import error_patterns

MAX_REPLY_BYTES = 16 * 2**20
MAX_STREAM_BYTES = 128 * 2**20
MAX_PAUSED_REPLIES = 10

_BYTES_PER_TOKEN = 4
_MAX_ERROR_LENGTH = 2100
_ONLY_REASONING_MESSAGE = (
    "the reply's content is empty, and all its text is in message.reasoning. Check the server's "
    "reasoning parser, or disable the model's thinking"
)
_encode_json = json.JSONEncoder(
    separators=(",", ":"),
    check_circular=False,
    default=lambda data: base64.b64encode(data).decode(),
).encode


class _EncodedRequest(NamedTuple):
    request: ModelRequest
    url: str
    fields: Json
    body: bytes

    def estimate_input_tokens(self) -> int:
        text_size, media_tokens = len(self.body), 0
        for part in self.request.media:
            text_size -= len(part.data or b"") * 4 // 3
            media_tokens += estimate_media_tokens(part)
        return text_size // _BYTES_PER_TOKEN + media_tokens


class _OutputCandidate(NamedTuple):
    quality: OutputQuality
    mode: OutputMode
    result: RunnerResult
    reasoning: str


class ProviderCall:
    """One call, which can take several requests.

    Every failure is a `RunError` that has the tokens of all requests, and no credentials.

    Args:
        endpoint: The model to call.
        fallbacks: Builds each request.
        billed_model: The model id in the request, if it differs from the config's model name.
        batch_call: Supplies responses from a vendor's batch API, in a run that uses one.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        fallbacks: RequestFallbacks,
        billed_model: str | None,
        batch_call: BatchCall | None = None,
    ) -> None:
        if endpoint.missing_setting:
            raise RunError(endpoint.missing_setting, "config")
        self._endpoint = endpoint
        self._fallbacks = fallbacks
        self._billed_model = billed_model
        self._batch_call = batch_call
        self._retry_loop = RetryLoop(endpoint.state, endpoint.timeout, endpoint.max_attempts)
        self._tokens = batch_call.earlier_tokens if batch_call else None
        self._secrets: list[str] = []

    async def get_text(self) -> RunnerResult:
        """Return the model's reply."""
        return self._build_result(await self._send_with_fallbacks(self._fetch_complete_response))

    async def get_json(
        self, schema: OutputSchema, is_usable: Callable[[RunnerResult], bool]
    ) -> RunnerResult:
        """Return the first reply that matches `schema` or is usable, or else the closest one."""
        candidates: list[_OutputCandidate] = []

        async def fetch_output(request: ModelRequest) -> RunnerResult:
            response = await self._fetch_complete_response(request)
            content, parsed, quality = schema.parse_response(response)
            result = RunnerResult(content, LDAIMetrics(True, self._tokens), response.raw, parsed)
            mode = self._fallbacks.output_mode
            if quality is OutputQuality.EXACT or is_usable(result):
                self._fallbacks.cache_output_mode(mode)
                return result
            candidates.append(_OutputCandidate(quality, mode, result, response.reasoning))
            raise OutputModeIgnored("the reply does not match the schema", "reply")

        try:
            return await self._send_with_fallbacks(fetch_output)
        except RunError as error:
            has_json = any(item.quality is OutputQuality.JSON_IN_PROSE for item in candidates)
            if not (has_json or isinstance(error, OutputModeIgnored)):
                raise
        quality, mode, result, _ = max(reversed(candidates), key=lambda item: item.quality)
        is_only_reasoning = not quality and all(item.reasoning for item in candidates)
        if quality or is_only_reasoning:
            self._fallbacks.cache_output_mode(mode)
        if is_only_reasoning:
            raise RunError(_ONLY_REASONING_MESSAGE, "reply", tokens=self._tokens)
        return replace(result, metrics=LDAIMetrics(True, self._tokens))

    async def stream_text(self) -> AsyncGenerator[str | RunnerResult]:
        """Yield text deltas, and then the result. A stream that has started is not retried."""
        encoded, response = await self._send_with_fallbacks(self._open_stream)
        adapter, deltas, size, is_open = self._fallbacks.adapter, [], 0, True
        decoder, state = adapter.EVENT_DECODER(), dict[str, Any]()
        try:
            try:
                while is_open:
                    chunk = await self._read_stream_chunk(response)
                    size, is_open = size + len(chunk), bool(chunk)
                    check_reply_size(size, MAX_STREAM_BYTES)
                    for event in decoder.decode_chunk(chunk):
                        if delta := adapter.read_event(event, state):
                            deltas.append(delta)
                            yield delta
            finally:
                await response.close()
            if (reply := adapter.build_streamed_reply(state, "".join(deltas))) is None:
                raise RunError("the stream ended before its terminal event", "connection")
            # The headers precede the reply, so they cannot hold its cost.
            yield self._build_result(self._parse_reply(encoded, reply, {}))
        except (RunError, TimeoutError, *MALFORMED_REPLY_ERRORS) as error:
            raise self._convert_error(error) from None

    async def _send_with_fallbacks[T](self, send: Callable[[ModelRequest], Awaitable[T]]) -> T:
        try:
            while True:
                request = self._fallbacks.build_request()
                try:
                    return await send(request)
                except ProviderError as error:
                    if not self._fallbacks.apply_next(request, error):
                        raise
        except (RunError, TimeoutError, *MALFORMED_REPLY_ERRORS) as error:
            raise self._convert_error(error) from None

    async def _fetch_complete_response(self, request: ModelRequest) -> ModelResponse:
        """Fetch a response, and resume it for as long as the server pauses its hosted tools."""
        if request.cache is CacheUse.UNMARKED:
            response = await self._fetch_with_prompt_cache(request)
        else:
            response = await self._fetch_response(request)
        self._fallbacks.cache_changes()
        for _ in range(MAX_PAUSED_REPLIES):
            if not response.is_paused:
                return response
            paused = response
            messages = [*request.messages, *paused.echo]
            response = await self._fetch_response(replace(request, messages=messages))
            blocks = [block for item in (*paused.echo, *response.echo) for block in item["content"]]
            response.text = paused.text + response.text
            response.tool_calls[:0] = paused.tool_calls
            response.echo = [{"role": "assistant", "content": blocks}] if blocks else []
        if response.is_paused:
            raise RunError(f"the reply was paused more than {MAX_PAUSED_REPLIES} times", "turns")
        return response

    async def _fetch_with_prompt_cache(self, request: ModelRequest) -> ModelResponse:
        if self._batch_call and (cache_use := self._batch_call.get_cache_use(request)):
            request.cache = cache_use
            return await self._fetch_response(request)
        loop = self._retry_loop
        async with self._endpoint.state.prompt_cache.track_request(
            request, self._fallbacks.api_format, loop.priority, loop.wait_for_cache_write
        ) as request.cache:
            return await self._fetch_response(request)

    async def _fetch_response(self, request: ModelRequest) -> ModelResponse:
        encoded = self._encode_request(request)

        async def fetch_once(permit: Permit) -> ModelResponse:
            response = await self._send_request(encoded, permit)
            reply = json.loads(await self._read_content(response))
            return self._parse_reply(encoded, reply, response.headers)

        batch_call = self._batch_call
        intercept = partial(self._get_batch_response, batch_call, encoded) if batch_call else None
        return await self._retry_loop.run(fetch_once, encoded.estimate_input_tokens(), intercept)

    def _get_batch_response(
        self, call: BatchCall, encoded: _EncodedRequest
    ) -> ModelResponse | None:
        if (response := call.get_response(encoded.url, encoded.body)) is None:
            return None
        status, content = response
        if status >= 300:
            raise _parse_error_response(encoded, status, {}, content)
        return self._parse_reply(encoded, json.loads(content), {})

    async def _open_stream(self, request: ModelRequest) -> tuple[_EncodedRequest, HttpResponse]:
        encoded = self._encode_request(request)
        token_count = encoded.estimate_input_tokens()
        response = await self._retry_loop.run(partial(self._send_request, encoded), token_count)
        self._fallbacks.cache_changes()
        return encoded, response

    def _encode_request(self, request: ModelRequest) -> _EncodedRequest:
        url, fields = self._endpoint.build_url_and_body(self._fallbacks.adapter, request)
        return _EncodedRequest(request, url, fields, _encode_json(fields).encode())

    async def _send_request(self, encoded: _EncodedRequest, permit: Permit) -> HttpResponse:
        """Send a request once, and return its response if the status is a success."""
        endpoint = self._endpoint
        headers, self._secrets = await endpoint.build_headers("POST", encoded.url, encoded.body)
        try:
            response = await endpoint.http.send("POST", encoded.url, headers, encoded.body)
        except Exception as error:
            raise endpoint.convert_transport_error(error) from None
        if rate_limits := parse_rate_limit_headers(response.headers):
            endpoint.state.rate_limiter.record_headers(permit, rate_limits)
        if response.status < 300:
            return response
        content = await self._read_content(response)
        http_error = _parse_error_response(encoded, response.status, response.headers, content)
        http_error.rate_limits = rate_limits
        raise http_error

    async def _read_content(self, response: HttpResponse) -> bytes:
        try:
            return await response.read(MAX_REPLY_BYTES)
        except Exception as error:
            raise self._endpoint.convert_transport_error(error) from None

    async def _read_stream_chunk(self, response: HttpResponse) -> bytes:
        # Each read has its own timeout: one that spans a `yield` would cancel the consumer.
        if (seconds := self._retry_loop.deadline.get_remaining_seconds()) <= 0:
            raise TimeoutError
        async with asyncio.timeout(seconds):
            try:
                return await response.read_chunk()
            except Exception as error:
                raise self._endpoint.convert_transport_error(error) from None

    def _parse_reply(
        self, encoded: _EncodedRequest, reply: Any, headers: Mapping[str, str]
    ) -> ModelResponse:
        usage = self._read_usage(reply, headers)
        self._tokens = sum_tokens(self._tokens, usage)
        if reply.get("error"):
            raise parse_embedded_error(reply, encoded.body)
        check_prompt_truncation(encoded.request, len(encoded.body), usage)
        try:
            response = self._fallbacks.adapter.parse_reply(reply, encoded.request)
        except RunError as error:
            if error.cause == "truncated":
                error.args = (f"{error}. {format_max_tokens_hint(encoded.fields)}",)
            raise
        for call in response.tool_calls:
            require_string(call.name)
        response.raw = reply
        return response

    def _read_usage(self, reply: Json, headers: Mapping[str, str]) -> TokenUsage | None:
        """Return the reply's usage, with the billing details that are not in its body."""
        usage = read_response_usage(reply)
        changes: Json = {"model": self._billed_model} if self._billed_model else {}
        if header := headers.get("x-litellm-response-cost"):
            with suppress(ValueError):
                if 0 < (cost := float(header)) < 1e6:  # LiteLLM sends 0 for an unknown price.
                    changes["cost_usd"] = cost
        if usage and changes:
            usage.requests = tuple(request._replace(**changes) for request in usage.requests)
        return usage

    def _build_result(self, response: ModelResponse) -> RunnerResult:
        metrics = LDAIMetrics(True, self._tokens)
        return RunnerResult(
            response.text, metrics, response.raw, tool_calls=response.tool_calls, echo=response.echo
        )

    def _convert_error(self, error: Exception) -> RunError:
        if isinstance(error, RunError):
            run_error = error
        elif isinstance(error, TimeoutError):
            run_error = RunError(f"timed out after {self._endpoint.timeout:g} s", "timeout")
        else:
            run_error = RunError(f"the reply is malformed ({format_error(error):.200})", "reply")
        redact = partial(self._endpoint.redact, secrets=self._secrets)
        run_error.args = (redact(str(run_error))[:_MAX_ERROR_LENGTH],)
        if isinstance(run_error, ProviderError):
            run_error.provider_message = redact(run_error.provider_message)
        run_error.tokens = self._tokens
        return run_error


def _parse_error_response(
    encoded: _EncodedRequest, status: int, headers: Mapping[str, str], content: bytes
) -> ProviderError:
    """Parse an HTTP error. If the model does not accept the request's media, it is `config`."""
    error = parse_http_error(status, headers, content, encoded.body)
    if error.cause in ("request", "server") and _rejects_media(encoded.request, error):
        message = f"the model does not accept this image or PDF{OMIT_MEDIA_HINT} ({error})"
        return ProviderError(message, "config", status=status)
    return error


def _rejects_media(request: ModelRequest, error: ProviderError) -> bool:
    message = error.provider_message
    if not request.media:
        return False
    if error_patterns.TEXT_ONLY_MODEL.search(message):
        return True
    # "response_format is not supported with images" has a fallback.
    names_other_field = (
        error_patterns.OUTPUT_MODE.search(message)
        or error_patterns.SYSTEM_MESSAGE.search(message)
        or any(name in message for name in request.parameters)
    )
    names_media = error_patterns.MEDIA.search(message)
    return bool(
        names_media and error_patterns.UNSUPPORTED.search(message) and not names_other_field
    )
