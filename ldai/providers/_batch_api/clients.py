"""HTTP clients for the batch APIs of OpenAI and Anthropic, behind one interface.

Each batch has a name that ldai chooses and stores before it submits the batch. `find_batch_ids`
searches by it, for a process that was killed before it received the vendor's id.
"""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Sequence
from contextlib import aclosing
from typing import Any, ClassVar, NamedTuple
from urllib.parse import quote

lazy import httpx

from ldai.errors import RunError
from ldai.providers._adapters.errors import parse_http_error
from ldai.providers._endpoint import Endpoint
from ldai.providers._transports import HttpResponse, check_reply_size

type Json = dict[str, Any]

_MAX_RESPONSE_BYTES = 64 * 2**20
_TIMEOUT_SECONDS = 1800  # Long enough to upload the largest batch at 1.2 Mbit/s.
_FILENAME = "ldai-{}.jsonl"
_MAX_CLOCK_SKEW_SECONDS = 24 * 3600
_ANTHROPIC_ERROR_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
}


class BatchStatus(NamedTuple):
    """A batch as the vendor reports it.

    Attributes:
        error: Why the batch as a whole failed or was cancelled.
        exceeds_quota: It failed because too many tokens were enqueued.
        result_paths: The JSON Lines resources that hold its results.
        stored_paths: The resources to delete once the results are downloaded.
    """

    state: str
    has_ended: bool
    done_count: int
    error: str | None
    exceeds_quota: bool
    result_paths: Sequence[str]
    stored_paths: Sequence[str]


type BatchItemResult = tuple[str, int, Json]
"""The `custom_id`, status and body of one response. An expired request has the status 408."""


class BatchClient(ABC):
    """The batch API of one route. Methods raise `RunError`, and none retries."""

    MAX_ITEMS: ClassVar[int]
    MAX_BYTES: ClassVar[int]
    """The vendor's limit, less a margin for the envelope around the items."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    @abstractmethod
    def encode_item(self, custom_id: str, url: str, body: bytes) -> bytes:
        """Return the line that holds the request `body` unchanged."""

    @abstractmethod
    async def create_batch(self, name: str, url: str, lines: bytes) -> str:
        """Submit the requests in `lines`, and return the batch's id."""

    @abstractmethod
    async def find_batch_ids(self, name: str, item_count: int, submitted_at: float) -> list[str]:
        """Return the id of each batch that may be the one submitted as `name`, newest first."""

    async def find_upload_paths(self, name: str) -> list[str]:
        """Return the resources that were uploaded for a batch that was never created."""
        return []

    @abstractmethod
    async def get_status(self, batch_id: str) -> BatchStatus:
        """Poll a batch once."""

    @abstractmethod
    def _parse_result(self, line: Json) -> BatchItemResult: ...

    async def iter_results(self, path: str) -> AsyncGenerator[BatchItemResult]:
        """Yield the results in one of a batch's `result_paths`, as they are downloaded."""
        buffer, response = bytearray(), await self._send_request("GET", path)
        try:
            while chunk := await self._read_content(response.read_chunk()):
                buffer += chunk
                check_reply_size(len(buffer), _MAX_RESPONSE_BYTES)
                if b"\n" in chunk:
                    *lines, buffer = buffer.split(b"\n")
                    for line in filter(bytearray.strip, lines):
                        yield self._parse_result(json.loads(line))
        finally:
            await response.close()
        if buffer.strip():
            yield self._parse_result(json.loads(buffer))

    async def delete_resource(self, path: str) -> None:
        """Delete a file or a batch. One that is already deleted is no error."""
        try:
            await self._request_json("DELETE", path)
        except RunError as error:
            if error.status != 404:
                raise

    async def _request_json(
        self, method: str, path: str, body: bytes = b"", content_type: str = "application/json"
    ) -> Any:
        response = await self._send_request(method, path, body, content_type)
        return json.loads(await self._read_content(response.read(_MAX_RESPONSE_BYTES)) or b"{}")

    async def _send_request(
        self, method: str, path: str, body: bytes = b"", content_type: str = "application/json"
    ) -> HttpResponse:
        async with asyncio.timeout(_TIMEOUT_SECONDS if body else self.endpoint.timeout):
            response = await self.endpoint.send(method, path, body, content_type)
        if response.status >= 300:
            content = await self._read_content(response.read(_MAX_RESPONSE_BYTES))
            raise parse_http_error(response.status, response.headers, content)
        return response

    async def _read_content(self, read: Awaitable[bytes]) -> bytes:
        try:
            return await asyncio.wait_for(read, self.endpoint.timeout)
        except Exception as error:
            raise self.endpoint.convert_transport_error(error) from None

    async def _iter_listing(self, path: str, cursor_name: str) -> AsyncGenerator[Json]:
        cursor = ""
        while True:
            page = await self._request_json("GET", path + cursor)
            for item in page["data"]:
                yield item
            if not (page.get("has_more") and page["data"]):
                return
            cursor = f"&{cursor_name}={_quote_id(page['data'][-1]['id'])}"


class OpenAIBatchClient(BatchClient):
    """Uploads a file of requests, which all have one URL and one model."""

    MAX_ITEMS = 50_000
    MAX_BYTES = 199_000_000

    def encode_item(self, custom_id: str, url: str, body: bytes) -> bytes:
        """Return the line that holds the request `body` unchanged."""
        fields = f'"custom_id":"{custom_id}","method":"POST","url":"{_get_openai_path(url)}"'
        return b'{%s,"body":%s}\n' % (fields.encode(), body)

    async def create_batch(self, name: str, url: str, lines: bytes) -> str:
        """Upload the requests in `lines`, create a batch of them, and return its id."""
        files = {"file": (_FILENAME.format(name), lines, "application/jsonl")}
        form = httpx.Request("POST", "/files", data={"purpose": "batch"}, files=files)
        file = await self._request_json("POST", "/files", form.read(), form.headers["content-type"])
        fields = {
            "input_file_id": file["id"],
            "endpoint": _get_openai_path(url),
            "completion_window": "24h",
            "metadata": {"ldai_batch": name},
        }
        batch = await self._request_json("POST", "/batches", json.dumps(fields).encode())
        return str(batch["id"])

    async def find_batch_ids(self, name: str, item_count: int, submitted_at: float) -> list[str]:
        """Return the id of the batch that has `name` in its metadata, if there is one."""
        async with aclosing(self._iter_listing("/batches?limit=100", "after")) as batches:
            async for batch in batches:
                if (batch.get("metadata") or {}).get("ldai_batch") == name:
                    return [batch["id"]]
                if batch["created_at"] < submitted_at - _MAX_CLOCK_SKEW_SECONDS:
                    break
        return []

    async def find_upload_paths(self, name: str) -> list[str]:
        """Return the input file that was uploaded as `name`, if there is one."""
        return [
            f"/files/{_quote_id(file['id'])}"
            async for file in self._iter_listing("/files?purpose=batch", "after")
            if file["filename"] == _FILENAME.format(name)
        ]

    async def get_status(self, batch_id: str) -> BatchStatus:
        """Poll a batch once."""
        batch = await self._request_json("GET", f"/batches/{_quote_id(batch_id)}")
        state, counts = batch["status"], batch.get("request_counts") or {}
        errors = (batch.get("errors") or {}).get("data") or [{}]
        result_ids = filter(None, (batch.get("output_file_id"), batch.get("error_file_id")))
        result_files = [f"/files/{_quote_id(file_id)}" for file_id in result_ids]
        reasons = {"failed": f"failed: {errors[0].get('message')}", "cancelled": "was cancelled"}
        return BatchStatus(
            state,
            has_ended=state in ("completed", "failed", "expired", "cancelled"),
            done_count=counts.get("completed", 0) + counts.get("failed", 0),
            error=reasons.get(state),
            exceeds_quota=errors[0].get("code") == "token_limit_exceeded",
            result_paths=[f"{path}/content" for path in result_files],
            stored_paths=[*result_files, f"/files/{_quote_id(batch['input_file_id'])}"],
        )

    def _parse_result(self, line: Json) -> BatchItemResult:
        if response := line.get("response"):
            return line["custom_id"], response["status_code"], response["body"]
        return line["custom_id"], 408, {"error": line["error"]}


class AnthropicBatchClient(BatchClient):
    """Posts the requests in one body. A batch has no metadata, so only its results identify it."""

    MAX_ITEMS = 100_000
    MAX_BYTES = 255_000_000
    _PATH = "/v1/messages/batches"

    def encode_item(self, custom_id: str, url: str, body: bytes) -> bytes:
        """Return the line that holds the request `body` unchanged."""
        return b'{"custom_id":"%s","params":%s}\n' % (custom_id.encode(), body)

    async def create_batch(self, name: str, url: str, lines: bytes) -> str:
        """Submit the requests in `lines`, and return the batch's id."""
        body = b'{"requests":[%s]}' % lines.rstrip().replace(b"\n", b",")
        return str((await self._request_json("POST", self._PATH, body))["id"])

    async def find_batch_ids(self, name: str, item_count: int, submitted_at: float) -> list[str]:
        """Return the id of each batch of `item_count` requests whose results are not archived."""
        batch_ids = []
        async with aclosing(self._iter_listing(f"{self._PATH}?limit=1000", "after_id")) as batches:
            async for batch in batches:
                if batch.get("archived_at"):
                    break
                if sum(batch["request_counts"].values()) == item_count:
                    batch_ids.append(batch["id"])
        return batch_ids

    async def get_status(self, batch_id: str) -> BatchStatus:
        """Poll a batch once."""
        path = f"{self._PATH}/{_quote_id(batch_id)}"
        batch = await self._request_json("GET", path)
        state, counts = batch["processing_status"], batch["request_counts"]
        return BatchStatus(
            state,
            has_ended=state == "ended",
            done_count=sum(counts.values()) - counts["processing"],
            error="was cancelled" if batch.get("cancel_initiated_at") else None,
            exceeds_quota=False,
            # Not `results_url`: credentials go only to the route's own address.
            result_paths=[] if batch.get("archived_at") else [f"{path}/results"],
            stored_paths=[path],
        )

    def _parse_result(self, line: Json) -> BatchItemResult:
        custom_id, result = line["custom_id"], line["result"]
        if result["type"] == "succeeded":
            return custom_id, 200, result["message"]
        if result["type"] == "errored":
            status = _ANTHROPIC_ERROR_STATUSES.get(result["error"]["error"]["type"], 500)
            return custom_id, status, result["error"]
        return custom_id, 408, {"error": {"message": f"request {result['type']}"}}


BATCH_CLIENTS: frozendict[str, type[BatchClient]] = frozendict(
    openai=OpenAIBatchClient, anthropic=AnthropicBatchClient
)


def _get_openai_path(url: str) -> str:
    is_chat = url.partition("?")[0].endswith("/chat/completions")
    return "/v1/chat/completions" if is_chat else "/v1/responses"


def _quote_id(resource_id: str) -> str:
    return quote(resource_id, safe="")
