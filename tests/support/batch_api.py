"""A loopback server for OpenAI's and Anthropic's batch APIs, and for direct calls beside them."""

import itertools
import json
import re
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import web

from tests.support.server import LoopbackServer
from tests.support.vendor_replies import REPLIES, FakeResponse

API_KEY = "sk-test-SECRET-456"
FORMATS_BY_PATH = {"/v1/responses": "responses", "/v1/messages": "anthropic"}
EXPIRED = "expired"


def get_output_schema(body):
    output = body.get("text") or body.get("output_config") or {}
    return (output.get("format") or body["response_format"]["json_schema"])["schema"]


def build_verdict(schema, score):
    """Return an instance of a verdict's schema, or of several combined verdicts' schema."""
    if schema.get("type") == "object":
        bounds = {"scale_min": 0, "scale_max": 1}
        fields = schema["properties"].items()
        return {name: build_verdict(each, bounds.get(name, score)) for name, each in fields}
    return "It matches the policy." if schema.get("type") == "string" else score


def reply_with_embedded_score(format, body):
    """Reply with the score that the judged text contains, as in `s=0.5`."""
    score = float(re.search(r"s=([\d.]+)", json.dumps(body))[1])
    verdict = build_verdict(get_output_schema(body), score)
    return 200, REPLIES[format](FakeResponse(json.dumps(verdict)))


def build_error(status, message):
    error_type = "invalid_request_error" if status == 400 else "api_error"
    return status, {"type": "error", "error": {"type": error_type, "message": message}}


@dataclass
class FakeBatch:
    id: str
    format: str
    bodies: dict
    fields: dict = field(default_factory=dict)
    created_at: int = field(default_factory=lambda: int(time.time()))
    poll_count: int = 0
    results: dict | None = None
    is_deleted: bool = False


class FakeBatchVendor(LoopbackServer):
    """Answers each request with `reply(format, body)`: a status and a body, or `EXPIRED`.

    Attributes:
        intercept: Called with `("before" | "after", request)`. It can return another response.
        polls_until_end: How many polls a batch stays in progress for.
        max_enqueued_items: OpenAI fails a larger batch, as it does past its token quota.
        is_cancelling: Each batch ends as cancelled.
    """

    def __init__(self):
        self.reply = self.reply_in_batch = reply_with_embedded_score
        self.intercept = lambda phase, request: None
        self.polls_until_end = 1
        self.max_enqueued_items = 50_000
        self.is_cancelling = False
        self.direct_bodies = []
        self.batches = {}
        self.files = {}
        self._numbers = itertools.count(1)

    @property
    def batched_bodies(self):
        return [body for batch in self.batches.values() for body in batch.bodies.values()]

    @property
    def stored_resources(self):
        """The ids of the files and Anthropic batches that have not been deleted."""
        batches = (b for b in self.batches.values() if b.format == "anthropic")
        return [*self.files, *(batch.id for batch in batches if not batch.is_deleted)]

    def get_environment(self):
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "ANTHROPIC_BASE_URL": self.url,
            "OPENAI_API_KEY": API_KEY,
            "ANTHROPIC_API_KEY": API_KEY,
        }

    async def handle(self, request):
        assert API_KEY in request.headers.get("x-api-key", request.headers.get("authorization"))
        is_form = request.content_type == "multipart/form-data"
        content = await (request.post() if is_form else request.read())
        if (response := self.intercept("before", request)) is not None:
            return response
        try:
            response = self._route(request, content)
        except KeyError:
            response = build_error(404, "No such resource")
        if (replacement := self.intercept("after", request)) is not None:
            return replacement
        status, body = response if isinstance(response, tuple) else (200, response)
        if isinstance(body, bytes):
            return web.Response(body=body, content_type="application/binary")
        return web.json_response(body, status=status)

    def _route(self, request, content):
        match request.method, *request.path.split("/")[2:]:
            case ("POST", "responses" | "messages"):
                self.direct_bodies.append(body := json.loads(content))
                return self.reply(FORMATS_BY_PATH[request.path], body)
            case ("POST", "files"):
                with content["file"].file as file:
                    return self._add_file(content["file"].filename, content["purpose"], file.read())
            case ("GET", "files"):
                return self._paginate([fields for fields, _ in self.files.values()], request)
            case ("GET", "files", file_id, "content"):
                return self.files[file_id][1]
            case ("DELETE", "files", file_id):
                del self.files[file_id]
                return {"id": file_id, "object": "file", "deleted": True}
            case ("POST", "batches"):
                fields = json.loads(content)
                items = list(map(json.loads, self.files[fields["input_file_id"]][1].splitlines()))
                assert {(i["method"], i["url"]) for i in items} == {("POST", fields["endpoint"])}
                assert len({item["body"]["model"] for item in items}) == 1
                return self.add_batch(
                    "responses", [(i["custom_id"], i["body"]) for i in items], fields
                )
            case ("POST", "messages", "batches"):
                items = json.loads(content)["requests"]
                return self.add_batch("anthropic", [(i["custom_id"], i["params"]) for i in items])
            case ("GET", "batches") | ("GET", "messages", "batches"):
                format = "anthropic" if "messages" in request.path else "responses"
                batches = [b for b in self.batches.values() if b.format == format]
                return self._paginate(
                    [self._describe(b) for b in batches if not b.is_deleted], request
                )
            case ("GET", "batches", batch_id) | ("GET", "messages", "batches", batch_id):
                return self._poll(self._get_batch(batch_id))
            case ("GET", "messages", "batches", batch_id, "results"):
                return _to_lines(map(_to_anthropic_line, self._get_batch(batch_id).results.items()))
            case ("DELETE", "messages", "batches", batch_id):
                assert self._get_batch(batch_id).results is not None, "it has not ended"
                self.batches[batch_id].is_deleted = True
                return {
                    "id": batch_id,
                    "message_batch_id": batch_id,
                    "type": "message_batch_deleted",
                }
        raise KeyError(request.path)

    def add_batch(self, format, items, fields=None):
        batch = FakeBatch(f"batch_{next(self._numbers)}", format, dict(items), fields or {})
        assert len(batch.bodies) == len(items), "each custom_id must be unique"
        assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", custom_id) for custom_id in batch.bodies)
        self.batches[batch.id] = batch
        return self._describe(batch)

    def _get_batch(self, batch_id):
        if self.batches[batch_id].is_deleted:
            raise KeyError(batch_id)
        return self.batches[batch_id]

    def _add_file(self, filename, purpose, content):
        file_id = f"file-{next(self._numbers)}"
        fields = {"id": file_id, "object": "file", "bytes": len(content), "created_at": 1}
        fields |= {"filename": filename, "purpose": purpose, "status": "processed"}
        self.files[file_id] = fields, content
        return fields

    def _paginate(self, items, request):
        """Return one item a page, newest first, so that every listing needs its cursor."""
        items.reverse()
        if cursor := request.query.get("after") or request.query.get("after_id"):
            items = items[[item["id"] for item in items].index(cursor) + 1 :]
        item_id = items[0]["id"] if items else None
        page = {"object": "list", "data": items[:1], "has_more": len(items) > 1}
        return {**page, "first_id": item_id, "last_id": item_id}

    def _poll(self, batch):
        batch.poll_count += 1
        if batch.results is None and batch.poll_count >= self.polls_until_end:
            self._process(batch)
        return self._describe(batch)

    def _process(self, batch):
        if len(batch.bodies) > self.max_enqueued_items:
            error = {"code": "token_limit_exceeded", "message": "Enqueued token limit reached"}
            batch.fields |= {"status": "failed", "errors": {"object": "list", "data": [error]}}
            batch.results = {}
            return
        replies = [(key, self.reply_in_batch(batch.format, b)) for key, b in batch.bodies.items()]
        batch.results = dict(reversed(replies))  # No order is guaranteed.
        if batch.format == "anthropic":
            return
        status = "expired" if EXPIRED in batch.results.values() else "completed"
        batch.fields["status"] = "cancelled" if self.is_cancelling else status
        for name, succeeded in (("output_file_id", True), ("error_file_id", False)):
            if items := [
                item for item in batch.results.items() if (item[1][0] == 200) == succeeded
            ]:
                content = _to_lines(map(_to_openai_line, items))
                batch.fields[name] = self._add_file("output.jsonl", "batch_output", content)["id"]

    def _describe(self, batch):
        results, total = list((batch.results or {}).values()), len(batch.bodies)
        succeeded, expired = sum(result[0] == 200 for result in results), results.count(EXPIRED)
        if batch.format != "anthropic":
            counts = {"total": total, "completed": succeeded, "failed": len(results) - succeeded}
            fields = {"id": batch.id, "object": "batch", "created_at": batch.created_at}
            return {**fields, "status": "in_progress", "request_counts": counts, **batch.fields}
        created_at = datetime.fromtimestamp(batch.created_at, UTC).isoformat()
        return {
            "id": batch.id,
            "type": "message_batch",
            "created_at": created_at,
            "expires_at": created_at,
            "cancel_initiated_at": created_at if self.is_cancelling else None,
            "processing_status": "ended" if results else "in_progress",
            "results_url": f"{self.url}/v1/messages/batches/{batch.id}/results"
            if results
            else None,
            "request_counts": {
                "processing": total - len(results),
                "succeeded": succeeded,
                "errored": len(results) - succeeded - expired,
                "expired": expired,
                "canceled": 0,
            },
        }


def _to_lines(values):
    return "".join(json.dumps(value) + "\n" for value in values).encode()


def _to_openai_line(item):
    custom_id, result = item
    line = {"id": "batch_req_1", "custom_id": custom_id, "response": None, "error": None}
    if result == EXPIRED:
        return {**line, "error": {"code": "batch_expired", "message": "The request expired."}}
    return {**line, "response": {"status_code": result[0], "request_id": "1", "body": result[1]}}


def _to_anthropic_line(item):
    custom_id, result = item
    if result == EXPIRED:
        return {"custom_id": custom_id, "result": {"type": "expired"}}
    if result[0] == 200:
        return {"custom_id": custom_id, "result": {"type": "succeeded", "message": result[1]}}
    return {"custom_id": custom_id, "result": {"type": "errored", "error": result[1]}}
