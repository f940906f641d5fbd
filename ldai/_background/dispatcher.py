"""Runs a background evaluator's work items and callbacks on the SDK's event loop, and ends them."""

import asyncio
import concurrent.futures
import contextvars
import os
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from threading import TIMEOUT_MAX
from time import monotonic
from typing import Any

from ldai._background.health import TokenBudget
from ldai._background.judged_response import (
    MIN_FLUSH_TIMEOUT_SECONDS,
    JudgedResponse,
    Outcome,
    ResponseStore,
)
from ldai._background.queue import Submission, SubmissionQueue, WorkItem
from ldai._concurrency.call_context import Priority, current_call
from ldai._concurrency.event_loop import (
    LoopCall,
    ThreadCall,
    call_async,
    call_on_loop,
    get_sdk_loop,
    is_async,
    mark_loop_blocked,
)
from ldai._concurrency.lifecycle import (
    ShutdownStage,
    register_for_reset_after_fork,
    register_shutdown_hook,
)
from ldai._evaluation.evaluator import Evaluator
from ldai._evaluation.observers import judged_run
from ldai._evaluation.run import DEFAULT_TIMEOUT
from ldai._logging import RateLimitedLogger, log
from ldai._redaction import submitted_redactor
from ldai.errors import RunError
from ldai.models import JudgeResult
from ldai.tracker._events import sinks

DRAIN_TIMEOUT_SECONDS = 10.0
CALLBACK_TIMEOUT_SECONDS = 30.0

_EVENT_DELIVERY_TIMEOUT_SECONDS = 5.0
_DEADLINE_MARGIN_SECONDS = 1.0
_CHECKPOINT_INTERVAL_SECONDS = 1.0
# Waking the loop from `submit` would give it the GIL in the middle of a request, so the loop polls
# the queue for as long as there is traffic.
_POLL_INTERVAL_SECONDS = 0.01
_MAX_IDLE_POLLS = 500

# The processes that have judged in the background. A forked child inherits its parent's id.
_judging_pids: set[int] = set()


@dataclass(eq=False)
class Dispatcher:
    """Consumes a queue. Its public methods can be called from any thread.

    The event loop keeps it alive while work is pending, even if its evaluator has been collected.
    """

    create_queue: Callable[[], SubmissionQueue]
    max_tokens_per_hour: int | None
    journal: ResponseStore | None
    on_result: Callable[[JudgeResult], object] | None
    on_judged: Callable[[JudgedResponse], object] | None

    def __post_init__(self) -> None:
        self._warnings = RateLimitedLogger(10)
        self.reset_after_fork()
        register_for_reset_after_fork(self)
        register_shutdown_hook(ShutdownStage.JUDGING, self.close)
        register_shutdown_hook(ShutdownStage.EVENTS, _deliver_events)

    def reset_after_fork(self) -> None:
        """Start with an empty queue and an unused budget."""
        self.queue = self.create_queue()
        self.budget = TokenBudget(self.max_tokens_per_hour)
        self.unfinished: list[Submission] = []
        self.is_polling = False
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def start_polling(self) -> None:
        """Poll the queue now, and keep polling until it has been idle for a while."""
        self.is_polling = True
        _judging_pids.add(os.getpid())
        context = contextvars.Context()
        get_sdk_loop().call_soon_threadsafe(self._poll_queue, _MAX_IDLE_POLLS, context=context)

    def flush(self, timeout: float) -> bool:
        """Implement `BackgroundEvaluator.flush`."""
        deadline = monotonic() + timeout
        is_drained = self._drain_queue(timeout)
        return self._flush_journal(max(deadline - monotonic(), 0)) and is_drained

    def close(self, timeout: float | None) -> bool:
        """Implement `BackgroundEvaluator.close`."""
        drain_timeout = DRAIN_TIMEOUT_SECONDS if timeout is None else timeout
        deadline = monotonic() + drain_timeout
        self.queue.is_closed = True
        try:
            if not self._drain_queue(drain_timeout) and timeout is None:
                self._wait_for_running_items()
        finally:  # A signal can end the wait, and must not cost the finished results.
            if unfinished := self.queue.drop_pending():
                self.unfinished += unfinished
                get_sdk_loop().call_soon_threadsafe(lambda: [task.cancel() for task in self._tasks])
                log.warning(
                    "Background judging closed with %d responses unfinished.", len(unfinished)
                )
            for submission in unfinished:
                self._store_new_outcomes(submission, submission.get_outcomes())
        journal_timeout = max(deadline - monotonic(), MIN_FLUSH_TIMEOUT_SECONDS)
        return self._flush_journal(journal_timeout) and not unfinished

    def _drain_queue(self, timeout: float) -> bool:
        if self.queue.pending:
            self.start_polling()
        with mark_loop_blocked():
            is_drained = self.queue.pending.wait_until_drained(timeout)
        _flush_events()
        return is_drained

    def _wait_for_running_items(self) -> None:
        self.queue.discard_waiting_items()
        # A judgment's own deadline excludes rate limit delays, so it does not bound this wait.
        timeouts = [s.evaluator.timeout or DEFAULT_TIMEOUT for s in self.queue.pending.peek()]
        timeout = min(max(timeouts, default=0) + _DEADLINE_MARGIN_SECONDS, TIMEOUT_MAX)
        message = "Shutdown waits up to %.0f s for %d running judgments. Interrupt it to drop them."
        log.warning(message, timeout, len(self._tasks))
        with mark_loop_blocked(), suppress(TimeoutError):
            LoopCall(self._wait_for_tasks).future.result(timeout)
        _flush_events()

    async def _wait_for_tasks(self) -> None:
        """Wait, and store the results so far, since the process may be killed in the meantime."""
        while self._tasks:
            for submission in self.queue.pending.peek():
                # The journal numbers criteria with the same key, so they are stored together.
                keys = submission.get_pending_keys()
                outcomes = [(c, r) for c, r in submission.get_outcomes() if c.key not in keys]
                self._store_new_outcomes(submission, outcomes)
            await asyncio.wait(self._tasks, timeout=_CHECKPOINT_INTERVAL_SECONDS)

    def _flush_journal(self, timeout: float) -> bool:
        return self.journal is None or self.journal.flush(timeout) is not False

    def _store_new_outcomes(self, submission: Submission, outcomes: Sequence[Outcome]) -> None:
        if self.journal is not None and len(outcomes) > submission.stored_count:
            self._store_response(submission, outcomes)

    def _store_response(
        self, submission: Submission, outcomes: Sequence[Outcome]
    ) -> JudgedResponse | None:
        """Add the redacted response to the journal. Return it, unless redaction failed."""
        submission.stored_count, response = len(outcomes), None
        try:
            response = submission.build_response(outcomes)
            if self.journal is not None:
                self.journal.add(response)
        except Exception as error:
            reason = str(error) if isinstance(error, RunError) else type(error).__name__
            self._warnings.warn("A judged response was not stored: %s.", reason)
        return response

    def _poll_queue(self, remaining_polls: int) -> None:
        if self._timer:
            self._timer.cancel()
        if self.queue.pending:
            remaining_polls = _MAX_IDLE_POLLS
        # Cleared before the last dispatch, so that a concurrent `submit` is never missed.
        self.is_polling = remaining_polls > 0 and not self.queue.is_closed
        self._start_ready_work()
        if self.is_polling:
            self._timer = get_sdk_loop().call_later(
                _POLL_INTERVAL_SECONDS, self._poll_queue, remaining_polls - 1
            )

    def _start_ready_work(self) -> None:
        for item in self.queue.take_startable_items():
            self._start_task(self._run_item(item), item.submission)
        while self.queue.ready:
            submission = self.queue.ready.popleft()
            self._start_task(self._finish_submission(submission), submission)

    def _start_task(self, coroutine: Coroutine[Any, Any, None], submission: Submission) -> None:
        context = submission.context_variables.copy()
        context.run(current_call.set, None)  # `submit` may have been called inside a check.
        task = get_sdk_loop().create_task(coroutine, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._start_ready_work()

    async def _run_item(self, item: WorkItem) -> None:
        try:
            with submitted_redactor.set(item.submission.redact):
                await self._evaluate_item(item)
            try:
                await self._report_results(item.submission)
            finally:
                if self.queue.complete_item(item):
                    await self._finish_submission(item.submission)
        finally:
            self.queue.release_slot(item)

    async def _evaluate_item(self, item: WorkItem) -> None:
        indices, submission = item.indices, item.submission
        criteria, options = [submission.criteria[index] for index in indices], submission.evaluator
        evaluator = Evaluator(criteria, timeout=options.timeout, combine=options.combine)

        # Called for each result at once, so that a hung judge cannot cost another one's score.
        def record_result(position: int, result: JudgeResult) -> None:
            is_added = self.queue.add_result(submission, indices[position], result)
            if is_added and submission.tracker is not None:
                submission.tracker.track_judge_result(result)
            self.budget.add_usage(result.tokens)

        judged_run.set(submission.tracker)
        try:
            await evaluator.evaluate_sample_async(
                submission.sample,
                on_indexed_result=record_result,
                priority=Priority.BACKGROUND,
                application_loop=submission.application_loop,
            )
        except BaseException as error:  # Such as a MisuseError. There is no caller to raise it to.
            if self.queue.pending.get(submission) is None:  # `close` cancelled the task.
                raise
            log.error("Background judging failed with %s.", type(error).__name__)
            self.queue.fail_item(item, RunError(f"judging was stopped by {type(error).__name__}"))

    async def _report_results(self, submission: Submission) -> None:
        """Pass the new results to `on_result`, without waiting for slower judges."""
        while self.on_result is not None and submission.reported_count < len(submission.results):
            result = list(submission.results.values())[submission.reported_count]
            submission.reported_count += 1
            await self._run_callback("on_result", self.on_result, result, submission)

    async def _finish_submission(self, submission: Submission) -> None:
        try:
            response = None
            if self.journal is not None or self.on_judged is not None:
                response = self._store_response(submission, submission.get_outcomes())
            await self._report_results(submission)
            if self.on_judged is not None and response is not None:
                await self._run_callback("on_judged", self.on_judged, response, submission)
        finally:
            has_failure = any(result.error_kind for result in submission.results.values())
            self.queue.remove(submission, "failed" if has_failure else "completed")

    async def _run_callback(
        self, name: str, callback: Any, argument: object, submission: Submission
    ) -> None:
        loop = submission.application_loop if is_async(callback) else None
        try:
            async with asyncio.timeout(CALLBACK_TIMEOUT_SECONDS):
                await call_on_loop(loop, call_async, name, callback, argument)
        except Exception as error:
            self._warnings.warn("%s failed with %s.", name, type(error).__name__)


def _flush_events() -> None:
    for sink in sinks:
        sink.flush()


def _deliver_events(_timeout: float | None) -> None:
    """Close the base clients at exit, in a process that has judged in the background."""
    if os.getpid() in _judging_pids:
        # On threads, because `LDClient.close` has no timeout.
        futures = [ThreadCall("exit", sink.deliver_at_exit).future for sink in sinks]
        if concurrent.futures.wait(futures, _EVENT_DELIVERY_TIMEOUT_SECONDS).not_done:
            log.warning("The last events may be lost: LaunchDarkly did not answer before exit.")
