"""Runs judges in passes, with their HTTP exchanges replaced by batches.

In the first pass each judge builds its request, which is queued, and its call is aborted. In the
next pass it builds the request again and gets the batch's response. A call that needs another
request, because the first expired or a fallback applies, is deferred again.
"""

import asyncio
import json
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic
from typing import Self

from ldai._evaluation.criterion import Criterion
from ldai._evaluation.evaluator import Evaluator
from ldai._logging import log
from ldai._messages.usage import read_response_usage
from ldai._runners.runner import ChatRequest
from ldai.batch._hashes import hash_values
from ldai.batch._runner.batch_api.queue import BatchQueue
from ldai.batch._runner.batch_api.responses import BatchResponseStore
from ldai.batch._runner.batch_api.validation import get_batch_endpoints
from ldai.batch._runner.store import Store
from ldai.errors import DataError, RunError
from ldai.models import JudgeResult, TokenUsage, sum_tokens
from ldai.providers._adapters.base import CacheUse, ModelRequest
from ldai.providers._arguments import build_arguments
from ldai.providers._batch_api.clients import BATCH_CLIENTS
from ldai.providers._batch_api.hook import current_interceptor
from ldai.providers._endpoint import Endpoint

# The providers forget a fallback after an hour, and only a direct call finds it again at once.
_PROBE_LIFETIME_SECONDS = 1800
# More than one, so that a single oversized row does not stop the run.
_MAX_FAILED_PROBES = 3
_ROW_SPECIFIC_CAUSES = (None, "verdict", "refusal", "content_filter")


@dataclass(slots=True)
class _Probe:
    """The direct call that validates the parameters of one judge, or of combined judges."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    valid_until: float = -math.inf
    failure_count: int = 0


@dataclass(slots=True)
class _Pass:
    """One evaluation of one response. A probe sends directly what has no stored response."""

    key: str
    score_keys: Sequence[bytes]
    is_probe: bool = False
    call_counts: Counter[str] = field(default_factory=Counter)
    request_keys: list[str] = field(default_factory=list)
    has_sent: bool = False
    is_deferred: bool = False


_current_pass: ContextVar[_Pass] = ContextVar("ldai_batch_pass")


@dataclass(slots=True)
class _InterceptedCall:
    """Implements `BatchCall`."""

    current_pass: _Pass
    responses: list[tuple[int, bytes]]
    enqueue: Callable[[str, bytes], None]
    rubric_hashes: set[int]
    earlier_tokens: TokenUsage | None = None

    def __post_init__(self) -> None:
        # An earlier reply was billed, even if the call now succeeds without reading it.
        for index, (status, content) in enumerate(self.responses[:-1]):
            if status == 200:
                reply = json.loads(content)
                self.earlier_tokens = sum_tokens(self.earlier_tokens, read_response_usage(reply))
                self.responses[index] = status, json.dumps(reply | {"usage": None}).encode()

    def get_cache_use(self, request: ModelRequest) -> CacheUse:
        """Mark a rubric from its second use, as a direct run does. The probe primes the cache."""
        rubric_hash = hash(
            (request.model, request.system, str(request.messages[: request.rubric_message_count]))
        )
        is_reused = self.current_pass.is_probe or rubric_hash in self.rubric_hashes
        self.rubric_hashes.add(rubric_hash)
        return CacheUse.MARKED if is_reused else CacheUse.UNMARKED

    def get_response(self, url: str, body: bytes) -> tuple[int, bytes] | None:
        """Return the newest unread response, since it answers the last fallback that was tried."""
        if self.responses:
            return self.responses.pop()
        if self.current_pass.is_probe:
            self.current_pass.has_sent = True
            return None
        self.enqueue(url, body)
        self.current_pass.is_deferred = True
        raise RunError("the request is deferred to a batch", "config")


class BatchApiRun:
    """The batch API's side of one run. Use it as a context manager.

    Args:
        store: The open results file.
        criteria: Every criterion of the run.
        on_status: Called with one line of text when the status of a batch changes.

    Raises:
        DataError: A criterion cannot be batched, or no judge has the route of a stored batch.
    """

    def __init__(
        self,
        store: Store,
        criteria: Iterable[Criterion],
        on_status: Callable[[str], object] | None = None,
    ) -> None:
        endpoints = get_batch_endpoints(criteria)
        assert store.path is not None
        for state in store.batches.values():
            if state["route"] not in endpoints:
                raise DataError(
                    f"{store.path} has an unfinished batch on the route {state['route']!r}, which"
                    " no judge of this run uses; rerun the command that submitted it"
                )
        clients = {name: BATCH_CLIENTS[name](endpoint) for name, endpoint in endpoints.items()}
        self._store, self._responses = store, BatchResponseStore(store.path)
        self._queue = BatchQueue(clients, store, self._responses, on_status or (lambda line: None))
        self._probes: defaultdict[Evaluator, _Probe] = defaultdict(_Probe)
        self._probe_error: RunError | None = None
        self._rubric_hashes: set[int] = set()

    def __enter__(self) -> Self:
        log.addFilter(self._is_outside_deferred_pass)
        return self

    def __exit__(self, error_type: object, *exc_info: object) -> None:
        log.removeFilter(self._is_outside_deferred_pass)
        self._queue.close()
        try:
            if error_type is None:  # Otherwise a result may be missing from the results file.
                self._responses.commit()
        finally:
            self._responses.close(has_batches=bool(self._store.batches))

    async def resume(self) -> None:
        """Collect the batches that an earlier process submitted. Raises `RunError`."""
        await self._queue.collect_batches()
        self._queue.error = None  # Rerunning the command is the request to send those again.

    async def submit_and_wait(self) -> None:
        """Submit the deferred requests and collect their responses. Raises `RunError`."""
        self._responses.commit()
        if error := self._probe_error or self._queue.error:
            raise error
        await self._queue.submit_batches()
        await self._queue.collect_batches()

    async def evaluate(
        self,
        key: str,
        unit: Evaluator,
        evaluate: Callable[[], Awaitable[Sequence[JudgeResult]]],
        score_keys: Sequence[bytes | None],
    ) -> Sequence[JudgeResult] | None:
        """Run `evaluate`, and return its results, or `None` if it must wait for a batch.

        Args:
            key: Identifies the response and the repeat, in this process and the next.
            unit: The judges that `evaluate` runs.
            evaluate: Scores the response.
            score_keys: The cache keys of the results, by which an estimate finds them.

        Raises:
            RunError: The direct calls that validate the parameters failed.
        """
        probe, current_pass = self._probes[unit], _Pass(key, list(filter(None, score_keys)))
        if monotonic() > probe.valid_until:
            async with probe.lock:
                if self._probe_error:
                    raise self._probe_error
                if monotonic() > probe.valid_until:
                    current_pass.is_probe = True
                    results = await self._run_pass(current_pass, evaluate)
                    if current_pass.has_sent:
                        self._record_probe(probe, _find_failure(results or ()))
                    return results
        return await self._run_pass(current_pass, evaluate)

    def _record_probe(self, probe: _Probe, failure: JudgeResult | None) -> None:
        probe.failure_count = probe.failure_count + 1 if failure else 0
        if failure is None:
            probe.valid_until = monotonic() + _PROBE_LIFETIME_SECONDS
        elif probe.failure_count >= _MAX_FAILED_PROBES:
            self._probe_error = RunError(
                f"no batch was submitted, because {failure.judge_config_key!r} fails in a"
                f" direct call: {failure.error_message}",
                "request",
            )

    async def _run_pass(
        self, current_pass: _Pass, evaluate: Callable[[], Awaitable[Sequence[JudgeResult]]]
    ) -> Sequence[JudgeResult] | None:
        with _current_pass.set(current_pass), current_interceptor.set(self._start_call):
            results = await evaluate()
        if current_pass.is_deferred:
            return None
        self._responses.delete_responses(current_pass.request_keys)
        return results

    def _is_outside_deferred_pass(self, record: object) -> bool:
        """Filter the log, in which an aborted call would appear as a judge's failure."""
        current_pass = _current_pass.get(None)
        return current_pass is None or not current_pass.is_deferred

    def _start_call(self, endpoint: Endpoint, request: ChatRequest) -> _InterceptedCall:
        current_pass = _current_pass.get()
        # The body is no part of the key: it varies with the fallbacks that this process has found.
        arguments = build_arguments(request, endpoint.route.format)
        digest = hash_values([endpoint.name, endpoint.route.extra_body, arguments])
        current_pass.call_counts[digest] += 1  # A panel can hold the same judge twice.
        request_key = hash_values([current_pass.key, digest, current_pass.call_counts[digest]])
        current_pass.request_keys.append(request_key)

        def enqueue(url: str, body: bytes) -> None:
            name = self._queue.add_request(request_key, endpoint.name, request.model, url, body)
            self._responses.add_request(request_key, current_pass.score_keys, name)

        responses = self._responses.get_responses(request_key)
        return _InterceptedCall(current_pass, responses, enqueue, self._rubric_hashes)


def _find_failure(results: Sequence[JudgeResult]) -> JudgeResult | None:
    """Return a failure, among the results and their parts, that other rows could have too."""
    for result in results:
        if failure := _find_failure(result.parts):
            return failure
        if not result.parts and result.error_cause not in _ROW_SPECIFIC_CAUSES:
            return result
    return None
