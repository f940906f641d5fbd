"""Runs several criteria concurrently on one response, under one deadline."""

import asyncio
import json
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any, TypedDict, Unpack

from ldai._concurrency.call_context import Priority, create_call_context, get_call_context
from ldai._concurrency.event_loop import raise_if_in_event_loop, run_inline
from ldai._concurrency.scheduler import AsyncioScheduler, Scheduler, ThreadScheduler
from ldai._evaluation.criterion import Criterion
from ldai._evaluation.protocols import (
    PlannedCall,
    changes_workspace,
    estimate_calls,
    get_combine_key,
    get_fingerprint,
)
from ldai._evaluation.results import build_failed_result, build_skipped_result
from ldai._evaluation.run import DEFAULT_TIMEOUT, CriterionRun, limit_timeout, validate_timeout
from ldai._evaluation.sampling import clamp_sampling_rate, compute_sampling_value
from ldai._messages.sample import Input, Output, Sample, SampleFields
from ldai.errors import EvaluationError, MisuseError, RunError
from ldai.models import JudgeResult


class SampleOptions(TypedDict, total=False):
    """The options of `Evaluator.evaluate_sample`.

    Attributes:
        sampling_value: A number from 0 to 1. Criteria whose rate is not above it are skipped.
        on_result: Called with each result as soon as it is available.
        on_indexed_result: The same, called with the criterion's index and its result.
        priority: With `Priority.BACKGROUND`, requests yield to interactive ones under a rate
            limit, and the time spent waiting does not count towards the timeout.
        application_loop: The event loop for the application's async runners and checks,
            if it is not the current one.
        timeout: Overrides the evaluator's timeout for this call.
    """

    sampling_value: float | None
    on_result: Callable[[JudgeResult], object] | None
    on_indexed_result: Callable[[int, JudgeResult], object] | None
    priority: Priority
    application_loop: asyncio.AbstractEventLoop | None
    timeout: float | None


class Evaluator:
    """Runs criteria concurrently, and returns their results in order. It is thread-safe.

    With a workspace, each sync check runs alone and has its own timeout, since it may write files.

    Args:
        criteria: One or more judges, checks or other criteria.
        timeout: The seconds that they share. Inside another criterion's check, it is limited to
            the time that remains there. `None` means all of that time, or else 60 seconds.
        strict: Raise `EvaluationError` if any criterion failed, after all have finished.
        combine: Sampled judges with the same route, model and parameters share one call. That
            costs less, but can shift their scores.

    Example:
        results = Evaluator([accuracy, tone], timeout=30).evaluate("2 + 2?", "4")
    """

    def __init__(
        self,
        criteria: Criterion | Iterable[Criterion],
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        strict: bool = False,
        combine: bool = False,
    ) -> None:
        self.criteria = tuple(criteria) if isinstance(criteria, Iterable) else (criteria,)
        self.timeout = None if timeout is None else validate_timeout(timeout)
        self.strict = strict
        self.combine = combine
        for criterion in self.criteria:
            if not isinstance(criterion, Criterion):
                hint = "; create_judge gives None for a disabled config" * (criterion is None)
                raise MisuseError(f"expected a Criterion, got {type(criterion).__name__}{hint}")

    @classmethod
    def noop(cls) -> Evaluator:
        """Return an evaluator with no criteria."""
        return cls(())

    def evaluate(
        self,
        input: Input,
        output: Output,
        *,
        sampling_key: str | None = None,
        timeout: float | None = None,
        **fields: Unpack[SampleFields],
    ) -> list[JudgeResult]:
        """Score `output` as a response to `input`, with the arguments of `Criterion.evaluate`.

        All criteria share one sampling value, so those with equal rates score the same responses.

        Returns:
            One result for each criterion, in order.

        Raises:
            EvaluationError: The evaluator is `strict`, and a criterion failed.
        """
        raise_if_blocking_event_loop(self.criteria, "evaluate_async")
        sample, value = Sample(input, output, **fields), compute_sampling_value(sampling_key)
        results = self.evaluate_sample(sample, sampling_value=value, timeout=timeout)
        return self._raise_if_strict(results)

    async def evaluate_async(
        self,
        input: Input,
        output: Output,
        *,
        sampling_key: str | None = None,
        timeout: float | None = None,
        **fields: Unpack[SampleFields],
    ) -> list[JudgeResult]:
        """The async form of `evaluate`. Cancelling it cancels the criteria."""
        sample, value = Sample(input, output, **fields), compute_sampling_value(sampling_key)
        results = await self.evaluate_sample_async(sample, sampling_value=value, timeout=timeout)
        return self._raise_if_strict(results)

    def evaluate_sample(
        self, sample: Sample, **options: Unpack[SampleOptions]
    ) -> list[JudgeResult]:
        """Score a `Sample` with every criterion. Failures are returned, even if it is `strict`."""
        raise_if_blocking_event_loop(self.criteria, "evaluate_sample_async")
        return run_inline(self._run(sample, ThreadScheduler(), **options))

    async def evaluate_sample_async(
        self, sample: Sample, **options: Unpack[SampleOptions]
    ) -> list[JudgeResult]:
        """The async form of `evaluate_sample`."""
        return await self._run(sample, AsyncioScheduler(), **options)

    def _raise_if_strict(self, results: list[JudgeResult]) -> list[JudgeResult]:
        if self.strict and any(result.error_kind for result in results):
            raise EvaluationError(results)
        return results

    async def _run(
        self,
        sample: Sample,
        scheduler: Scheduler,
        sampling_value: float | None = None,
        on_result: Callable[[JudgeResult], object] | None = None,
        on_indexed_result: Callable[[int, JudgeResult], object] | None = None,
        priority: Priority | None = None,
        application_loop: asyncio.AbstractEventLoop | None = None,
        timeout: float | None = None,
    ) -> list[JudgeResult]:
        timeout = self.timeout if timeout is None else validate_timeout(timeout)
        parent = get_call_context() if priority is None else create_call_context(priority)
        parent.application_loop = application_loop or parent.application_loop
        results: dict[int, JudgeResult] = {}

        def set_result(index: int, result: JudgeResult) -> None:
            results[index] = result
            if on_result:
                on_result(result)
            if on_indexed_result:
                on_indexed_result(index, result)

        pending: dict[int, Criterion] = {}
        for index, criterion in enumerate(self.criteria):
            rate = criterion.sampling_rate
            is_sampled = sampling_value is None or sampling_value < clamp_sampling_rate(rate)
            if skipped := build_skipped_result(criterion, is_sampled):
                set_result(index, skipped)
            else:
                pending[index] = criterion

        for stage, is_exclusive in _split_into_stages(pending, sample):
            if parent.hung_keys and sample.workspace is not None:
                reason = "timed out and may still be changing the workspace"
                error = RunError(f"not run: {parent.hung_keys[0]!r} {reason}", "timeout")
                for index, criterion in stage.items():
                    set_result(index, build_failed_result(criterion, error, sampled=True))
                continue
            runs, stage_timeout = [], limit_timeout(timeout, parent)
            criteria = _combine_criteria(stage, sample) if self.combine else stage
            for index, criterion in criteria.items():
                runs.append(run := CriterionRun(criterion, sample, parent, stage_timeout))
                run.is_exclusive, run.on_result = is_exclusive, partial(set_result, index)
            await scheduler.run(runs)
        return [results[index] for index in range(len(self.criteria))]


def raise_if_blocking_event_loop(criteria: Iterable[Criterion], async_method_name: str) -> None:
    """Raise `MisuseError` if waiting here for async criteria would block a running event loop."""
    if any(criterion.is_native_async() for criterion in criteria):
        raise_if_in_event_loop(async_method_name)


def split_evaluator(evaluator: Evaluator) -> list[Evaluator]:
    """Return an evaluator for each unit of work: one criterion, or judges that share a call."""
    criteria = dict(enumerate(evaluator.criteria))
    return [
        Evaluator(unit.values(), timeout=evaluator.timeout, combine=evaluator.combine)
        for unit in _group_by_call(criteria, combine=evaluator.combine)
    ]


def get_fingerprints(evaluator: Evaluator) -> list[str | None]:
    """Return each criterion's fingerprint. That of a combined judge covers the whole call."""
    fingerprints = list(map(get_fingerprint, evaluator.criteria))
    for unit in _group_by_call(dict(enumerate(evaluator.criteria)), combine=evaluator.combine):
        if len(unit) > 1:
            members = [fingerprints[index] for index in unit]
            for position, index in enumerate(unit):
                fingerprints[index] = None if None in members else json.dumps([position, members])
    return fingerprints


def estimate_evaluator_calls(evaluator: Evaluator, sample: Sample) -> list[list[PlannedCall]]:
    """Return each criterion's model calls. A combined judge gets its fraction of one call."""
    criteria = dict(enumerate(evaluator.criteria))
    criteria = _combine_criteria(criteria, sample) if evaluator.combine else criteria
    return [estimate_calls(criterion, sample) for criterion in criteria.values()]


def _group_by_call(criteria: dict[int, Criterion], *, combine: bool) -> Iterable[dict[int, Any]]:
    units: dict[Hashable, dict[int, Criterion]] = {}
    for index, criterion in criteria.items():
        key = get_combine_key(criterion) if combine else None
        units.setdefault(index if key is None else (key,), {})[index] = criterion
    return units.values()


def _combine_criteria(criteria: dict[int, Criterion], sample: Sample) -> dict[int, Criterion]:
    combined = dict(criteria)
    for unit in _group_by_call(criteria, combine=True):
        if len(members := list(unit.values())) > 1:
            combined.update(zip(unit, members[0].combine(members, sample), strict=True))
    return combined


def _split_into_stages(
    criteria: dict[int, Criterion], sample: Sample
) -> Iterator[tuple[dict[int, Criterion], bool]]:
    """Yield the criteria that run concurrently, and whether they may write to the workspace."""
    readers: dict[int, Criterion] = {}
    for index, criterion in criteria.items():
        if sample.workspace is not None and changes_workspace(criterion):
            yield readers, False
            yield {index: criterion}, True
            readers = {}
        else:
            readers[index] = criterion
    yield readers, False
