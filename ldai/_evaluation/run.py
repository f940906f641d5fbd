"""One criterion's run on one sample: its call context, its deadline and its accounting."""

import asyncio
import math
import threading
from collections.abc import Callable, Coroutine
from typing import Any, ClassVar, Protocol

from ldai._concurrency.call_context import CallContext, Priority, current_call, get_call_context
from ldai._concurrency.event_loop import (
    call_async,
    call_blocking,
    call_on_loop,
    get_running_loop,
    is_abandoned,
    raise_if_in_event_loop,
    run_inline,
)
from ldai._concurrency.scheduler import AsyncioScheduler, ThreadScheduler
from ldai._evaluation.observers import observers
from ldai._evaluation.results import (
    ResultSource,
    build_config_failure,
    build_failed_result,
    build_verdict_result,
)
from ldai._logging import log
from ldai._messages.sample import Sample
from ldai._messages.sections import check_answer
from ldai.errors import MisuseError, RunError
from ldai.models import JudgeResult, sum_tokens

DEFAULT_TIMEOUT = 60.0

# Nested criteria time out before the enclosing check does. Otherwise one hung member would
# discard the results of all the others.
_NESTED_TIMEOUT_FRACTION = 0.9


class Checker(ResultSource, Protocol):
    """The members of a `Criterion` that a run calls."""

    runs_on_any_loop: ClassVar[bool]

    def check(self, sample: Sample) -> Any: ...
    async def check_async(self, sample: Sample) -> Any: ...
    def is_native_async(self) -> bool: ...


class CriterionRun:
    """One criterion's run on one sample. The check runs anywhere; only the caller completes it.

    A check that ends after its deadline therefore records nothing. The run's context collects the
    model calls and results of nested criteria, so a composed criterion needs no accounting code.
    """

    result: JudgeResult
    is_exclusive = False
    on_result: Callable[[JudgeResult], object] | None = None

    def __init__(
        self, criterion: Checker, sample: Sample, parent: CallContext | None, timeout: float | None
    ) -> None:
        self.key = criterion.key
        self.is_async = criterion.is_native_async()
        self._criterion = criterion
        self._sample = sample
        self._parent = parent
        self.context = parent.create_child(timeout) if parent else CallContext()
        self._observation = observers.begin_check(criterion) if observers.installed else None

    @property
    def stops_when_cancelled(self) -> bool:
        """Whether the check is async, and is known to end as soon as it is cancelled."""
        return self.is_async and getattr(self._criterion, "stops_when_cancelled", False)

    def run(self) -> Any:
        """Call the sync check."""
        sample = self._sample
        if not sample.is_string_pair and sample.has_failed_response:
            check_answer(sample)
        try:
            with current_call.set(self.context):
                if self._observation is None:
                    return self._criterion.check(sample)
                with self._observation.active():
                    return self._criterion.check(sample)
        except SystemExit as error:
            raise self._convert_exit(error) from None

    def run_async(self) -> Coroutine[Any, Any, Any]:
        """Return the async check, which runs on the application's event loop if bound to that."""
        loop = None if self._criterion.runs_on_any_loop else self.context.application_loop
        return call_on_loop(loop, self._check_async) if loop else self._check_async()

    async def _check_async(self) -> Any:
        sample = self._sample
        if not sample.is_string_pair and sample.has_failed_response:
            check_answer(sample)
        try:
            with current_call.set(self.context):
                if self._observation is None:
                    return await self._criterion.check_async(sample)
                with self._observation.active():
                    return await self._criterion.check_async(sample)
        except SystemExit as error:
            raise self._convert_exit(error) from None

    def _convert_exit(self, error: SystemExit) -> BaseException:
        """Return a failure, since an exit would stop all other calls and could pass a CI gate."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and self.context.priority is Priority.INTERACTIVE:
            return error  # It may come from the application's signal handler.
        return RunError(f"the check called sys.exit({error.code!r:.80})")

    def set_value(self, value: object) -> JudgeResult:
        """Complete the run with the check's return value."""
        try:
            result = build_verdict_result(self._criterion, value)
        except ValueError as error:
            return self.set_exception(RunError(str(error), "verdict"))
        return self._complete(result)

    def set_exception(self, error: BaseException) -> JudgeResult:
        """Complete the run as a failure. Cancellation and `MisuseError` are raised again."""
        is_background = self.context.priority is Priority.BACKGROUND
        if is_background and isinstance(error, asyncio.CancelledError) and not _is_cancelled():
            error = RunError("the check was cancelled from within")  # No caller would receive it.
        if isinstance(error, MisuseError) or not isinstance(error, Exception):
            self.cancel()
            raise error
        result = build_failed_result(self._criterion, error, sampled=True)
        detail = type(error).__name__
        if isinstance(error, RunError):
            detail = f"{error.cause}, status {error.status}" if error.status else error.cause
        log.warning("%r gave no score: %s failure (%s)", self.key, result.error_kind, detail)
        return self._complete(result)

    def cancel(self) -> None:
        """End the run without a result."""
        self.context.is_finished = True
        if self._observation:
            self._observation.end(None, None)

    def _complete(self, result: JudgeResult) -> JudgeResult:
        context, self.result = self.context, result
        context.is_finished = True
        result.duration_ms = duration_ms = context.deadline.get_active_ms()
        tokens = None
        for call in context.model_calls[:]:
            call_tokens = call.record(duration_ms)
            tokens = sum_tokens(tokens, call_tokens) if tokens else call_tokens
        if parts := context.results or result.parts:
            result.parts = result.parts or tuple(parts)
            tokens = sum_tokens(tokens, *(part.tokens for part in parts))
        if tokens and tokens is not result.tokens:
            # A check may report its total usage, or only that of its last judge.
            result.tokens = max(result.tokens or tokens, tokens, key=lambda usage: usage.total or 0)
        if self._parent:
            self._parent.results.append(result)
        if self._observation:
            calls = context.model_calls
            self._observation.end(result, calls[0].tracker if calls else None)
        if self.on_result:
            self.on_result(result)
        return result


def run_criterion(criterion: Checker, sample: Sample, timeout: float | None) -> JudgeResult:
    """Run one check and return its result. Without a timeout, a sync one runs on this thread."""
    if criterion.config_error is not None:
        return build_config_failure(criterion)
    run = _create_run(criterion, sample, timeout)
    if timeout is not None:
        if run.is_async:
            raise_if_in_event_loop("evaluate_async")
        run_inline(ThreadScheduler().run([run]))
        return run.result
    try:
        verdict = run.run_async() if run.is_async else run.run()
        if hasattr(verdict, "__await__"):
            verdict = call_blocking(lambda: verdict, async_method_name="evaluate_async")
    except BaseException as error:
        return run.set_exception(error)
    return run.set_value(verdict)


async def run_criterion_async(
    criterion: Checker, sample: Sample, timeout: float | None
) -> JudgeResult:
    """The async form of `run_criterion`. A sync check runs on a thread."""
    if criterion.config_error is not None:
        return build_config_failure(criterion)
    run = _create_run(criterion, sample, timeout)
    if timeout is not None:
        await AsyncioScheduler().run([run])
        return run.result
    try:
        verdict = await (run.run_async() if run.is_async else call_async(criterion.key, run.run))
    except BaseException as error:
        return run.set_exception(error)
    return run.set_value(verdict)


def _is_cancelled() -> bool:
    """Return whether the current task or thread call has been asked to stop."""
    task = asyncio.current_task() if get_running_loop() else None
    return bool(task and task.cancelling()) or is_abandoned()


def _create_run(criterion: Checker, sample: Sample, timeout: float | None) -> CriterionRun:
    if timeout is None and current_call.get() is None:
        return CriterionRun(criterion, sample, None, None)
    parent = get_call_context()
    if timeout is not None:
        timeout = limit_timeout(validate_timeout(timeout), parent)
    return CriterionRun(criterion, sample, parent, timeout)


def limit_timeout(timeout: float | None, parent: CallContext) -> float:
    """Return `timeout`, limited to the time that remains for the enclosing call."""
    limit = max(parent.deadline.get_remaining_seconds() * _NESTED_TIMEOUT_FRACTION, 1e-6)
    if timeout is None:
        return DEFAULT_TIMEOUT if math.isinf(limit) else limit
    return min(timeout, limit)


def validate_timeout(timeout: float) -> float:
    """Return `timeout`, or raise `ValueError` if it is not positive."""
    if not timeout > 0:
        raise ValueError(f"timeout must be > 0 seconds, got {timeout!r}")
    return timeout
