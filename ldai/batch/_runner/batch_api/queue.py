"""Groups deferred requests into batches, and takes each batch from submission to cleanup.

A batch's state is saved in the results file before each step that cannot be repeated:

1. Before the submission: `route`, `item_count`, `size_bytes` and `submitted_at`. If the process
   is killed now, the next one searches the vendor's batches for it.
2. After the submission: `id`.
3. After the download: `downloaded`. The vendor's files are deleted next, and then the state.
"""

import asyncio
import json
import math
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

from ldai.batch._runner.batch_api.responses import BatchResponseStore
from ldai.batch._runner.store import Store
from ldai.errors import RunError, format_error
from ldai.providers._adapters.errors import ProviderError, parse_http_error
from ldai.providers._batch_api.clients import BatchClient, BatchStatus

MAX_SUBMISSIONS = 3
"""How many batches one run sends a request in, if it expires or fails on the server."""

_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.1, 60.0
_MAX_HTTP_ATTEMPTS = 14  # About 5 minutes of exponential backoff.
_RETENTION_SECONDS = 29 * 24 * 3600
_RETRYABLE_STATUSES = (408, 409, 429)
# The time that a vendor is given to list a batch whose submission was interrupted.
_LISTING_DELAY_SECONDS, _LISTING_SECONDS_PER_BYTE = 2.0, 1e-6
_MALFORMED_RESPONSE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass(slots=True)
class _BatchDraft:
    """The requests of a batch that is not submitted yet. They are spooled to disk."""

    route: str
    url: str
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    file: IO[bytes] = field(default_factory=tempfile.TemporaryFile)
    item_count: int = 0


class BatchQueue:
    """The batches of one results file.

    Attributes:
        error: Why no more batches are submitted: one was cancelled, or failed as a whole.
    """

    def __init__(
        self,
        clients: Mapping[str, BatchClient],
        store: Store,
        responses: BatchResponseStore,
        on_status: Callable[[str], object],
    ) -> None:
        self.error: RunError | None = None
        self._clients = clients
        self._store = store
        self._responses = responses
        self._on_status = on_status
        self._drafts: dict[tuple[str, str, str], list[_BatchDraft]] = {}
        self._submission_counts: Counter[str] = Counter()
        self._request_errors: dict[str, str] = {}
        self._submission_error = "the batch has no result for it"
        self._max_enqueued_items: dict[str, int] = {}

    def add_request(self, request_key: str, route: str, model: str, url: str, body: bytes) -> str:
        """Put a request in the next batch, and return that batch's name, or "" if it is full.

        Raises:
            RunError: It has failed in `MAX_SUBMISSIONS` batches.
        """
        if self._submission_counts[request_key] >= MAX_SUBMISSIONS:
            reason = self._request_errors.get(request_key, self._submission_error)
            raise RunError(f"the request failed in {MAX_SUBMISSIONS} batches: {reason}", "server")
        client, drafts = self._clients[route], self._drafts.setdefault((route, model, url), [])
        if sum(d.item_count for d in drafts) >= self._max_enqueued_items.get(route, math.inf):
            return ""  # The vendor's queue is full, so it waits for a later round.
        if (
            not drafts
            or drafts[-1].item_count >= client.MAX_ITEMS
            or drafts[-1].file.tell() + len(body) > client.MAX_BYTES
        ):
            drafts.append(_BatchDraft(route, url))
        draft = drafts[-1]
        draft.file.write(client.encode_item(f"{draft.name}-{request_key}", url, body))
        draft.item_count += 1
        self._submission_counts[request_key] += 1
        return draft.name

    async def submit_batches(self) -> None:
        """Submit every request that was added since the last call."""
        for drafts in self._drafts.values():
            for draft in drafts:
                await self._submit_batch(draft)
        self.close()

    async def collect_batches(self) -> None:
        """Wait for each batch of the results file, download its responses, and delete it."""
        tasks = [asyncio.create_task(self._collect_batch(name)) for name in self._store.batches]
        # One batch's failure must not keep the others from being collected.
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if outcome is not None:
                raise outcome

    def close(self) -> None:
        """Discard the requests that were not submitted."""
        for drafts in self._drafts.values():
            for draft in drafts:
                draft.file.close()
        self._drafts.clear()

    async def _submit_batch(self, draft: _BatchDraft) -> None:
        client = self._clients[draft.route]
        state = {
            "route": draft.route,
            "item_count": draft.item_count,
            "size_bytes": draft.file.tell(),
            "submitted_at": time.time(),
        }
        self._store.save_batch(draft.name, state)
        draft.file.seek(0)
        create = partial(client.create_batch, draft.name, draft.url, draft.file.read())
        try:
            batch_id = await _call_vendor(client, "submit a batch", create, max_attempts=1)
        except RunError as error:
            status = error.status or 500
            if status >= 500 or status in _RETRYABLE_STATUSES:
                # The batch may exist, so it is searched for before its requests are sent again.
                self._submission_error = str(error)
                return
            await self._delete_unsubmitted_batch(draft.name)
            raise
        self._store.save_batch(draft.name, {**state, "id": batch_id})

    async def _collect_batch(self, name: str) -> None:
        state = self._store.batches[name]
        if "id" in state:
            await self._download_batch(name, state["id"])
            return
        client = self._clients[state["route"]]
        find = partial(client.find_batch_ids, name, state["item_count"], state["submitted_at"])
        checked_ids = {other.get("id") for other in self._store.batches.values()}
        for delay in (0, _LISTING_DELAY_SECONDS + state["size_bytes"] * _LISTING_SECONDS_PER_BYTE):
            await asyncio.sleep(delay)
            for batch_id in await _call_vendor(client, "list the batches", find):
                if batch_id not in checked_ids and await self._download_batch(name, batch_id):
                    return
                checked_ids.add(batch_id)
        await self._delete_unsubmitted_batch(name)

    async def _download_batch(self, name: str, batch_id: str) -> bool:
        """Collect the batch `batch_id`. Return `False` if it was not submitted as `name`."""
        state = self._store.batches[name]
        client, label = self._clients[state["route"]], f"{state['route']} batch {batch_id}"
        try:
            status = await self._wait_for_batch(state, batch_id, label)
            for path in () if state.get("downloaded") else status.result_paths:
                download = partial(self._download_results, client, name, path)
                if not await _call_vendor(client, f"download batch {batch_id}", download):
                    return False
        except RunError as error:
            if error.status != 404:
                raise
            if "id" not in state:
                return False  # Another run's batch, which that run has just deleted.
            if state.get("downloaded") or time.time() > state["submitted_at"] + _RETENTION_SECONDS:
                self._store.save_batch(name, None)
                return True
            raise RunError(
                f"{error}. Use the credentials that submitted it or, to pay for its requests"
                f" again, delete the lines of {self._store.path} that contain {name!r}",
                "config",
            ) from None
        self._responses.commit()
        self._store.save_batch(name, {**state, "id": batch_id, "downloaded": True})
        await self._delete_batch(name, status.stored_paths)
        if status.exceeds_quota and state["item_count"] > 1:
            self._max_enqueued_items[state["route"]] = state["item_count"] // 2
            self._submission_counts.clear()
        elif status.error:
            self.error = RunError(client.endpoint.redact(f"{label} {status.error:.500}"), "request")
        return True

    async def _wait_for_batch(
        self, state: Mapping[str, Any], batch_id: str, label: str
    ) -> BatchStatus:
        client, delay, last_line = self._clients[state["route"]], _FIRST_DELAY_SECONDS, ""
        poll = partial(client.get_status, batch_id)
        while True:
            status = await _call_vendor(client, f"poll batch {batch_id}", poll)
            line = f"{label}: {status.state}, {status.done_count:,} of {state['item_count']:,}"
            if line != last_line:
                self._on_status(last_line := line)
            if status.has_ended:
                return status
            await asyncio.sleep(delay)
            delay = min(delay * 1.5, _MAX_DELAY_SECONDS)

    async def _download_results(self, client: BatchClient, name: str, path: str) -> bool:
        async with aclosing(client.iter_results(path)) as results:
            async for custom_id, status, body in results:
                batch_name, _, request_key = custom_id.partition("-")
                if batch_name != name:
                    return False
                if status == 200:
                    body["service_tier"] = "batch"  # OpenAI's reply names the default tier.
                content = json.dumps(body).encode()
                if status < 500 and status not in _RETRYABLE_STATUSES:
                    self._responses.add_response(request_key, name, status, content)
                else:
                    error = parse_http_error(status, {}, content)
                    self._request_errors[request_key] = client.endpoint.redact(str(error))[:500]
        return True

    async def _delete_unsubmitted_batch(self, name: str) -> None:
        client, paths = self._clients[self._store.batches[name]["route"]], []
        try:
            paths = await _call_vendor(
                client, "list files", partial(client.find_upload_paths, name)
            )
        except RunError as error:
            self._on_status(str(error))
        await self._delete_batch(name, paths)

    async def _delete_batch(self, name: str, paths: Iterable[str]) -> None:
        client = self._clients[self._store.batches[name]["route"]]
        for path in paths:
            try:
                await _call_vendor(client, f"delete {path}", partial(client.delete_resource, path))
            except RunError as error:  # A key without that permission must not block the results.
                self._on_status(str(error))
        self._store.save_batch(name, None)


async def _call_vendor[T](
    client: BatchClient,
    action: str,
    operation: Callable[[], Awaitable[T]],
    max_attempts: int = _MAX_HTTP_ATTEMPTS,
) -> T:
    """Run `operation` with exponential backoff. Raise a `RunError` that has no credential."""
    delay = _FIRST_DELAY_SECONDS
    while True:
        retry_after = None
        try:
            return await operation()
        except RunError as error:
            failure, is_retryable = error, False
            if isinstance(error, ProviderError):
                is_retryable, retry_after = error.retryable, error.retry_after
        except TimeoutError:
            failure, is_retryable = RunError("the request timed out", "timeout"), True
        except _MALFORMED_RESPONSE as error:
            message = f"the response is malformed ({format_error(error):.200})"
            failure, is_retryable = RunError(message, "reply"), False
        max_attempts -= 1
        if not (is_retryable and max_attempts):
            message = client.endpoint.redact(
                f"cannot {action} on {client.endpoint.name}: {failure}"
            )
            raise RunError(message[:1000], failure.cause, status=failure.status)
        await asyncio.sleep(min(retry_after or delay, _MAX_DELAY_SECONDS))
        delay *= 2
