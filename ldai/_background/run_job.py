"""Runs one delivery of a job. A redelivery pays for no verdict and records no score again."""

import copy
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import time

from ldai._background.health import process_counters
from ldai._background.job import EvaluationJob
from ldai._background.judged_response import (
    JobJournal,
    JobState,
    JobStore,
    JudgedResponse,
    build_judged_response,
    create_response_id,
)
from ldai._concurrency.call_context import Priority
from ldai._concurrency.event_loop import ThreadCall, call_async, call_blocking
from ldai._concurrency.lifecycle import register_after_fork
from ldai._evaluation.evaluator import Evaluator, raise_if_blocking_event_loop
from ldai._evaluation.observers import judged_run
from ldai._logging import RateLimitedLogger
from ldai._redaction import Redactor
from ldai.errors import DataError, MisuseError, RunError
from ldai.models import JudgeResult
from ldai.tracker import LDAIConfigTracker
from ldai.tracker._events import EventSink
from ldai.tracker._token import decode_token

MAX_CACHED_JOBS = 10_000
DATABASE_TIMEOUT_SECONDS = 5.0
CLAIM_TIMEOUT_SECONDS = 10.0
"""When another worker takes over a claim. `post_scores` blocks for at most 9 seconds."""

_warnings = RateLimitedLogger(10)


class JobRun:
    """One delivery of a job.

    The results are saved and claimed, posted to LaunchDarkly, and marked as sent if it accepted
    them. A later delivery reads that state and does only the remaining steps.
    """

    def __init__(
        self,
        job: EvaluationJob,
        evaluator: Evaluator,
        events: EventSink,
        redact: Redactor | None,
        journal: JobJournal | None,
        on_judged: Callable[[JudgedResponse], object] | None,
    ) -> None:
        if journal is None:
            self._store: JobStore = _memory_stores.setdefault(events, _MemoryJobStore())
        elif hasattr(journal, "_job_store"):
            self._store = journal._job_store  # noqa: SLF001  # Not part of the journal's public API.
        else:
            raise MisuseError(f"journal must be a Journal, got {type(journal).__name__}")
        self._job = job
        self._evaluator = evaluator
        self._events = events
        self._redact = redact
        self._on_judged = on_judged
        self._keys = [judge.key for judge in evaluator.criteria]
        self._results: dict[str, JudgeResult] = {}
        self._state = JobState()
        self._is_sent = True
        self._timestamp = time() if job.time is None else job.time
        self._tracker = None
        if job.resumption_token is not None:
            run_data = decode_token(job.resumption_token)
            self._tracker = LDAIConfigTracker(events, job.context, run_data, redact)

    def run(self) -> list[JudgeResult]:
        """Return one result for each judge that the job sampled."""
        raise_if_blocking_event_loop(self._evaluator.criteria, "run_job_async")
        if evaluator := self._load_state():
            with judged_run.set(self._tracker):
                evaluator.evaluate_sample(
                    self._job.sample, on_result=self._add_result, priority=Priority.BACKGROUND
                )
            if (response := self._commit_results()) and self._on_judged:
                with _log_callback_error():
                    call_blocking(self._on_judged, response, async_method_name="run_job_async")
        return self._get_results_or_raise()

    async def run_async(self) -> list[JudgeResult]:
        """The async form of `run`."""
        if evaluator := await call_async("job", self._load_state):
            with judged_run.set(self._tracker):
                await evaluator.evaluate_sample_async(
                    self._job.sample, on_result=self._add_result, priority=Priority.BACKGROUND
                )
            if (response := await call_async("job", self._commit_results)) and self._on_judged:
                with _log_callback_error():
                    await call_async("on_judged", self._on_judged, response)
        return self._get_results_or_raise()

    def _get_results_or_raise(self) -> list[JudgeResult]:
        if not self._is_sent:  # A task queue redelivers only a task that failed.
            raise RunError(
                f"LaunchDarkly did not accept {len(self._get_unsent_results())} scores of job "
                f"{self._job.identity}; run the job again to send them",
                "unavailable",
            )
        return [self._results[key] for key in self._keys]

    def _load_state(self) -> Evaluator | None:
        """Return an evaluator of the judges with no saved result, or `None` if the job is done."""
        get_state = partial(self._store.get_state, self._job.identity)
        self._merge_state(_call_store(get_state, DATABASE_TIMEOUT_SECONDS))
        missing = [judge for judge in self._evaluator.criteria if judge.key not in self._results]
        if not missing and not self._get_unsent_results():
            return None
        return Evaluator(missing, combine=self._evaluator.combine)

    def _merge_state(self, state: JobState | None) -> None:
        if state is not None:
            self._state = state
            self._results.update(state.results)

    def _get_unsent_results(self) -> list[JudgeResult]:
        unsent = (self._results[key] for key in self._keys if key not in self._state.sent)
        return [result for result in unsent if result.success]

    def _add_result(self, result: JudgeResult) -> None:
        key = result.judge_config_key or ""
        self._results[key] = result
        process_counters.record_result(key, result)
        # So that a verdict survives a worker that dies while it waits for a slower judge.
        is_waiting = not self._results.keys() >= set(self._keys)
        if is_waiting and not result.error_kind and (response := self._build_response()):
            self._store.save_response(response)

    def _commit_results(self) -> JudgedResponse | None:
        """Store the results and send the scores. Return the response if anything in it is new."""
        holder, response = create_response_id(), self._build_response()
        claimed_state = None
        if response is not None:
            claimed_state = _call_store(
                partial(self._store.claim_scores, response, holder, CLAIM_TIMEOUT_SECONDS),
                CLAIM_TIMEOUT_SECONDS + DATABASE_TIMEOUT_SECONDS,
            )
        # Without an answer from the database the scores are sent anyway: a repeat beats a loss.
        self._merge_state(claimed_state)
        if self._tracker is not None and (unsent := self._get_unsent_results()):
            self._is_sent = self._events.post_scores(
                self._job.context, self._tracker.run_data, unsent
            )
        # Built again, since another delivery's saved results replace this one's.
        if response := self._build_response():
            self._store.save_response(response, self._is_sent)
        if claimed_state is not None:
            release = partial(self._store.release_claim, self._job.identity, holder)
            _call_store(release, DATABASE_TIMEOUT_SECONDS)
        return None if self._state.sent >= set(self._keys) else response

    def _build_response(self) -> JudgedResponse | None:
        job, results = self._job, self._results
        try:
            response = build_judged_response(
                job.sample,
                [(j, results[j.key]) for j in self._evaluator.criteria if j.key in results],
                response_id=job.identity,
                timestamp=self._timestamp,
                session_id=job.session_id,
                tracker=self._tracker,
                context=job.context,
                redact=self._redact,
            )
        except RunError as error:
            _warnings.warn("A job's response was not stored: %s.", str(error))
            return None
        model, provider = job.served_by or ("", "")
        return copy.replace(response, model=model or None, provider=provider or None)


def _call_store[T](function: Callable[[], T], timeout: float) -> T | None:
    """Call a `JobStore` method on a thread. Log a failure or a timeout, and return `None`."""
    try:
        call = ThreadCall("journal", function)
        try:
            value: T = call.future.result(timeout)
            return value
        finally:
            call.cancel()
    except Exception as error:
        # Only the journal's own errors are known to quote no text.
        reason = str(error) if isinstance(error, DataError) else type(error).__name__
        _warnings.warn("A job continued without its journal: %s.", reason)
        return None


@contextmanager
def _log_callback_error() -> Iterator[None]:
    """Suppress an error of `on_judged`, which would make the task queue retry a finished job."""
    try:
        yield
    except Exception as error:
        _warnings.warn("on_judged failed with %s.", type(error).__name__)


class _MemoryJobStore:
    """The `JobStore` without a journal. It has this process's last `MAX_CACHED_JOBS` jobs."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._states: OrderedDict[str, JobState] = OrderedDict()
        self._claimed_ids: set[str] = set()

    def get_state(self, job_id: str) -> JobState:
        return self._states.get(job_id) or JobState()

    def save_response(self, response: JudgedResponse, is_sent: bool = False) -> None:
        with self._condition:
            self._states[response.id] = self.get_state(response.id).merge_response(
                response, is_sent
            )
            if len(self._states) > MAX_CACHED_JOBS:
                self._states.popitem(last=False)

    def claim_scores(self, response: JudgedResponse, holder: str, timeout: float) -> JobState:
        with self._condition:
            self.save_response(response)
            self._condition.wait_for(lambda: response.id not in self._claimed_ids, timeout)
            self._claimed_ids.add(response.id)
            return self.get_state(response.id)

    def release_claim(self, job_id: str, holder: str) -> None:
        with self._condition:
            self._claimed_ids.discard(job_id)
            self._condition.notify_all()


# One for each base client, since each sends its scores to its own environment.
_memory_stores: weakref.WeakKeyDictionary[EventSink, _MemoryJobStore] = weakref.WeakKeyDictionary()
register_after_fork(_memory_stores.clear)
