"""Executes a plan, making only the calls whose results the store does not have."""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import batched, chain
from typing import Any

from ldai._concurrency.call_context import Priority
from ldai._concurrency.event_loop import call_blocking, get_running_loop, get_sdk_loop
from ldai.batch._records import RunMetadata
from ldai.batch._results import Results, build_results
from ldai.batch._runner.generation import generate_response, get_usage_fields
from ldai.batch._runner.plan import Plan, PlanItem
from ldai.batch._runner.scorers import Scorer
from ldai.batch._runner.store import Store, open_store
from ldai.batch._runner.tasks import GenerationTask, ScoringInput, ScoringTask
from ldai.batch._runner.workers import Job, WorkerPool
from ldai.errors import DataError, RunError, format_error
from ldai.models import BilledRequest, JudgeResult
from ldai.tracker import suppress_events
lazy from ldai.batch._runner.batch_api.run import BatchApiRun
lazy from ldai.batch._statistics.early_stopping import EarlyStopper
lazy from ldai.providers._recording import repeat_index

# After one of these, every other call would fail too.
_FATAL_CAUSES = ("auth", "quota", "model")
# An outage is fatal too, except for a panel that still has its quorum.
_FATAL_CAUSES_WITHOUT_SCORE = (*_FATAL_CAUSES, "unavailable")
_MAX_PREFETCHED_JOBS = 64
_ERROR_FIELDS = ("error_kind", "error_cause", "error_message")
_REUSED_FIELDS = (
    *("score", "value", "reasoning", "not_applicable", "duration_ms", "cost_usd", "service_tier"),
    *("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens"),
)


def execute_plan(plan: Plan) -> Results:
    """Run a plan on a new event loop, or on the SDK's if this thread is a notebook's."""
    if get_running_loop() is None:
        # On a busy loop, an async task's latency would include the run's other work.
        return asyncio.run(execute_plan_async(plan, get_sdk_loop() if plan.generators else None))
    results: Results = call_blocking(execute_plan_async, plan, async_method_name="run_async")
    return results


async def execute_plan_async(
    plan: Plan, application_loop: asyncio.AbstractEventLoop | None = None
) -> Results:
    """Run a plan. The application's async code runs on `application_loop`, or else on this one."""
    settings = plan.settings
    with suppress_events(), open_store(settings.out, writing=True) as store:
        if store.batches and not settings.batch_api:
            raise DataError(
                f"{settings.out} has unfinished batches ({len(store.batches)}); "
                "rerun with --batch-api to collect their results"
            )
        return await _Executor(plan, store, application_loop).run()


class _Executor:
    def __init__(
        self, plan: Plan, store: Store, application_loop: asyncio.AbstractEventLoop | None
    ) -> None:
        self._plan, self._settings, self._store = plan, plan.settings, store
        self._workers = WorkerPool(plan.settings.concurrency, plan.settings.rate)
        self._before_calls = plan.before_calls
        self._is_writing = self._stopped_early = False
        self._stopped: str | None = None
        self._reused_indices: dict[Scorer, set[int]] = {scorer: set() for scorer in plan.scorers}
        self._batch_api: BatchApiRun | None = None
        self._deferred_jobs: list[Job] = []
        self._application_loop = application_loop
        store.entries = {scorer.series: [] for scorer in plan.scorers}

    async def run(self) -> Results:
        plan = self._plan
        if plan.stop_early:
            await self._run_until_decided()
        elif plan.row_count is None:  # Rows that can be read only once are handled as they come.
            await self._run_jobs(plan, has_calls=True)
        elif self._store.is_empty:
            plan.validate_rows()
            has_judges = any(scorer.judge_count for scorer in plan.scorers)
            await self._run_jobs(plan, has_calls=has_judges or bool(plan.generators))
        else:
            await self._reuse_then_run(lambda: plan)
        self._store.rewrite(self._build_metadata(), is_finished=not self._stopped)
        return self._build_results()

    async def _run_until_decided(self) -> None:
        plan = self._plan
        assert plan.gate is not None
        stopper = EarlyStopper(plan.gate, plan.list_row_keys(), self._settings.seed)
        items_by_row: dict[int, list[PlanItem]] = {}
        for item in plan.iter_first_trials():
            plan.validate_item(item)
            self._register_row(item)
            items_by_row.setdefault(item.number, []).append(item)
        rows = list(items_by_row.values())
        for row_numbers in stopper.batches:
            items = [item for number in row_numbers for item in rows[number - 1]]
            await self._reuse_then_run(partial(plan.expand_trials, items))
            self._stopped_early = not self._stopped and stopper.is_decided(self._build_results())
            if self._stopped or self._stopped_early:
                return

    async def _reuse_then_run(self, get_items: Callable[[], Iterable[PlanItem]]) -> None:
        """Validate the items and reuse their stored results, before any call is made."""
        call_counts: set[int] = set()
        for item in get_items():
            self._plan.validate_item(item)
            call_counts.update(job.call_count for job in self._build_jobs(item))
        if call_counts or self._store.batches:
            await self._run_jobs(get_items(), has_calls=any(call_counts))

    async def _run_jobs(self, items: Iterable[PlanItem], *, has_calls: bool) -> None:
        if has_calls and self._before_calls:
            self._before_calls()
            self._before_calls = None
        if not self._is_writing:
            self._start_writing()
        jobs = chain.from_iterable(map(self._build_jobs, items))
        if self._plan.row_count:  # Other rows may be slow to arrive, so none is read ahead.
            # Jobs that are built one at a time, between calls, miss the CPU's caches.
            prefetch_count = min(self._settings.concurrency, _MAX_PREFETCHED_JOBS)
            jobs = chain.from_iterable(batched(jobs, prefetch_count, strict=False))
        try:
            if self._settings.batch_api:
                await self._run_with_batch_api(jobs)
            else:
                await self._workers.run(jobs)
        except Exception as error:
            self._stopped = format_error(error)
            with suppress(OSError):  # The file is already marked as unfinished.
                self._store.rewrite(self._build_metadata(), is_finished=False)
            raise

    def _start_writing(self) -> None:
        self._is_writing = True
        if self._plan.row_count and not self._store.is_empty:
            # Outdated scores are removed first, so that a killed run leaves none in its file.
            self._store.rewrite(self._build_metadata(), is_finished=False)
            self._store.load_index()
        self._store.open_for_appending(self._build_metadata())

    async def _run_with_batch_api(self, jobs: Iterator[Job]) -> None:
        criteria = [scorer.criterion for scorer in self._plan.scorers]
        with BatchApiRun(self._store, criteria, self._plan.on_batch_status) as self._batch_api:
            try:
                await self._batch_api.resume()
                await self._workers.run(jobs)
                while self._deferred_jobs and not self._stopped:
                    await self._batch_api.submit_and_wait()
                    deferred_jobs, self._deferred_jobs = self._deferred_jobs, []
                    await self._workers.run(iter(deferred_jobs))
            except RunError as error:
                self._stop(str(error))

    def _register_row(self, item: PlanItem) -> None:
        if isinstance(item, ScoringInput):
            self._store.register_row(item.hashes.row_hash, item.number, item.row.id)

    def _build_jobs(self, item: PlanItem) -> list[Job]:
        self._register_row(item)
        if isinstance(item, GenerationTask):
            if not (result := item.get_cached_result(self._store)):
                return [Job(partial(self._generate_response, item), 1)]
            item = item.to_scoring_input(result)
        return self._build_scoring_jobs(item)

    def _build_scoring_jobs(self, item: ScoringInput) -> list[Job]:
        jobs = []
        for tasks in self._plan.group_scoring_tasks(item):
            if not self._store.is_empty:
                tasks = [task for task in tasks if not self._try_reuse(task)]
            if tasks:
                run, call_count = partial(self._score_response, tasks), tasks[0].scorer.judge_count
                jobs.append(Job(run, call_count, self._settings.batch_api))
        return jobs

    def _try_reuse(self, task: ScoringTask) -> bool:
        """Add a stored score to this run, with the row's current number, labels and columns."""
        item, settings = task.scoring_input, self._settings
        index = (item.number * settings.trials + item.trial) * settings.repeat + task.repeat
        if index in self._reused_indices[task.scorer]:
            return True
        key = task.find_cache_key(self._store)
        if not key or not (stored := self._store.get_cached_score(key)):
            return False
        outcome = {name: getattr(stored, name) for name in _REUSED_FIELDS}
        if stored.cost_usd is None and stored.input_tokens is not None:
            request = BilledRequest(
                stored.input_tokens,
                stored.output_tokens or 0,
                stored.cached_tokens,
                stored.cache_write_tokens,
                stored.service_tier,
            )
            outcome["cost_usd"] = self._plan.prices.compute_request_cost(stored.model, request)
        self._reused_indices[task.scorer].add(index)
        self._add_result(task, outcome, key)
        return True

    async def _generate_response(self, task: GenerationTask) -> list[Job]:
        with _set_repeat_index(task.trial):
            result = await generate_response(
                task.request,
                task.row,
                task.generation,
                self._settings.timeout,
                self._plan.prices,
                self._application_loop,
            )
        item = task.to_scoring_input(result)
        if (error := result.error) is None:
            if task.generation.request_hash:
                item.save_response(self._store)
            return self._build_scoring_jobs(item)
        outcome = {
            "score": None,
            "error_kind": "generation",
            "error_cause": error.cause,
            "error_message": format_error(error),
        }
        for scoring_tasks in self._plan.group_scoring_tasks(item):
            for scoring_task in scoring_tasks:
                self._add_result(scoring_task, outcome)
        if error.cause in _FATAL_CAUSES_WITHOUT_SCORE:
            self._stop(f"{task.side}: {format_error(error)}")
        return []

    async def _score_response(self, tasks: list[ScoringTask]) -> list[Job]:
        """Run the tasks' evaluator whole, even if some of its scores were reused."""
        item, scorer, repeat = tasks[0]
        evaluator = scorer.evaluator
        evaluate = partial(
            evaluator.evaluate_sample_async,
            item.sample,
            priority=Priority.BACKGROUND,
            application_loop=self._application_loop,
        )
        with _set_repeat_index(repeat):
            if self._batch_api and scorer.judge_count:
                first_key = evaluator.criteria[0].key
                key = repr((first_key, *scorer.series[1:], item.hashes.row_hash, repeat))
                score_keys = [task.score_key for task in tasks]
                results = await self._batch_api.evaluate(key, evaluator, evaluate, score_keys)
            else:
                results = await evaluate()
        if results is None:
            self._deferred_jobs.append(Job(partial(self._score_response, tasks), 0))
            return []
        for task in tasks:
            result = results[task.scorer.member_index]
            self._add_result(task, self._build_outcome(task.scorer, result))
        return []

    def _build_outcome(self, scorer: Scorer, result: JudgeResult) -> dict[str, Any]:
        value = result.value
        is_json_value = type(value) in (int, str) or (type(value) is float and math.isfinite(value))
        outcome = {
            "score": result.score,
            "value": value if is_json_value else None,
            "reasoning": result.reasoning,
            "not_applicable": result.not_applicable,
            "duration_ms": result.duration_ms,
            "cost_usd": self._plan.prices.compute_result_cost(scorer.criterion, result),
            **get_usage_fields(result.tokens),
        }
        causes = _FATAL_CAUSES_WITHOUT_SCORE if result.score is None else _FATAL_CAUSES
        if fatal := _find_failure(result, causes):
            # A score that was computed without one of its judges must not be reused.
            outcome |= {"score": None, "value": None, "reasoning": None, "not_applicable": False}
            self._stop(f"{scorer.series}: {fatal.error_message}")
        if (failure := fatal or result).error_kind:
            outcome |= {name: getattr(failure, name) for name in _ERROR_FIELDS}
        return outcome

    def _add_result(
        self, task: ScoringTask, outcome: Mapping[str, Any], replaced_key: bytes | None = None
    ) -> None:
        self._store.add(task.build_record(outcome), replaced_key)
        if self._plan.on_progress:
            self._plan.on_progress()

    def _stop(self, reason: str) -> None:
        self._stopped = self._stopped or reason
        self._workers.stop()

    def _build_metadata(self) -> RunMetadata:
        plan = self._plan
        return RunMetadata(
            planned_rows=plan.row_count,
            stopped=self._stopped,
            sides=tuple(plan.generators),
            stopped_early=self._stopped_early,
            subset_of=plan.subset_of,
            trials=self._settings.trials,
            series=tuple(scorer.series for scorer in plan.scorers),
            rubrics=tuple((scorer.series, scorer.rubric) for scorer in plan.scorers),
            gate_settings=plan.gate_settings,
            legacy_hashes=plan.legacy_hashes,
        )

    def _build_results(self) -> Results:
        results = build_results(self._store.entries, self._store.buffer, self._build_metadata())
        results.reused = sum(map(len, self._reused_indices.values()))
        results.frame_index = getattr(self._plan.rows, "frame_index", None)
        return results


def _set_repeat_index(index: int) -> AbstractContextManager[object]:
    """Give each repeat and trial its own entry in LDAI_CACHE, so that it is a separate call."""
    return repeat_index.set(index) if index else nullcontext()


def _find_failure(result: JudgeResult, causes: tuple[str, ...]) -> JudgeResult | None:
    """Return the result, or the first of its nested parts, that failed with one of `causes`."""
    if result.error_cause in causes:
        return result
    for part in result.parts:
        if failure := _find_failure(part, causes):
            return failure
    return None
