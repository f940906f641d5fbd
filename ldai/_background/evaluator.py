"""The public interface of background judging."""

from collections.abc import Callable, Iterable, Mapping
from contextvars import copy_context
from functools import partial
from time import time
from typing import Any, Self, Unpack

from ldai._background.dispatcher import DRAIN_TIMEOUT_SECONDS, Dispatcher
from ldai._background.health import JudgeStats
from ldai._background.judged_response import JudgedResponse, ResponseStore
from ldai._background.queue import BackgroundStats, Submission, SubmissionQueue, is_skipped
from ldai._concurrency.event_loop import call_async, get_running_loop
from ldai._concurrency.lifecycle import INTERRUPTED_TIMEOUT_SECONDS
from ldai._evaluation.criterion import Criterion
from ldai._evaluation.evaluator import Evaluator
from ldai._evaluation.results import Verdict, build_skipped_result
from ldai._evaluation.sampling import clamp_sampling_rate, compute_sampling_value
from ldai._messages.sample import Input, Output, Sample, SampleFields
from ldai._redaction import find_redactor
from ldai.errors import MisuseError
from ldai.models import JudgeResult
from ldai.tracker import LDAIConfigTracker
from ldai.tracker._base_client import get_event_loss_count
lazy from ldai._background.job import EvaluationJob, build_unfinished_jobs


class BackgroundEvaluator:
    """Judges submitted responses on the SDK's event loop, and records each score on its tracker.

    Args:
        max_pending: The maximum number of responses that are waiting or being judged.
        concurrency: The maximum number of responses that each judge works on at a time.
        on_result: A sync or async function that gets each result of a queued response.
        max_tokens_per_hour: `submit` drops responses once the last hour has used this many tokens.
        max_pending_bytes: The maximum total size of the pending responses.
        on_judged: A sync or async function that gets each `JudgedResponse`.
        journal: Stores each judged response, for `ldai report`.

    Raises:
        ValueError: A limit is less than 1.
        MisuseError: `journal` is not a `Journal`.

    Example:
        background = BackgroundEvaluator()
        background.submit(config.evaluator, question, answer, tracker=tracker, documents=passages)
    """

    def __init__(
        self,
        max_pending: int = 1000,
        concurrency: int = 64,
        on_result: Callable[[JudgeResult], object] | None = None,
        max_tokens_per_hour: int | None = None,
        *,
        max_pending_bytes: int = 64 * 2**20,
        on_judged: Callable[[JudgedResponse], object] | None = None,
        journal: ResponseStore | None = None,
    ) -> None:
        limits = {
            "max_pending": max_pending,
            "max_pending_bytes": max_pending_bytes,
            "concurrency": concurrency,
        }
        for name, limit in limits.items():
            if limit < 1:
                raise ValueError(f"{name} must be >= 1, got {limit!r}")
        if journal is not None and not (hasattr(journal, "add") and hasattr(journal, "flush")):
            raise MisuseError(f"journal must be a Journal, got {type(journal).__name__}")
        self._dispatcher = Dispatcher(
            partial(SubmissionQueue, **limits), max_tokens_per_hour, journal, on_result, on_judged
        )

    @property
    def stats(self) -> BackgroundStats:
        """The number of submitted responses in each state."""
        return self._dispatcher.queue.get_stats()

    @property
    def shed(self) -> dict[str, int]:
        """For each judge, the number of failures with the cause `unavailable`."""
        counts = {key: s.failures.get("unavailable") for key, s in self.get_judge_stats().items()}
        return {key: count for key, count in counts.items() if count}

    @property
    def event_loss_count(self) -> int:
        """How often ldai or LaunchDarkly's SDK has logged dropped events in this process."""
        return get_event_loss_count()

    def get_judge_stats(self) -> dict[str, JudgeStats]:
        """Return the health of each judge that was submitted so far, by key."""
        return self._dispatcher.queue.judge_counters.get_stats()

    def get_unfinished_jobs(self) -> list[EvaluationJob]:
        """Return the responses that `close` dropped, as jobs for `run_job`.

        A job names only the judges that have no result yet. A worker builds them from their
        flags, so these are left out with a warning: other criteria, judges with options set in
        code or with a conflicting context or variables, and samples with a workspace.
        """
        return build_unfinished_jobs(self._dispatcher.unfinished)

    def submit(
        self,
        evaluator: Evaluator | Criterion | Iterable[Criterion],
        input: Input,
        output: Output,
        *,
        tracker: LDAIConfigTracker | None = None,
        sampling_key: str | None = None,
        session_id: str | None = None,
        results: Iterable[JudgeResult] = (),
        **fields: Unpack[SampleFields],
    ) -> bool:
        """Apply sampling, and queue the response if a judge samples it.

        It never blocks, and can be called from any thread or coroutine.

        Args:
            evaluator: The criteria, such as `config.evaluator` or one judge.
            input: A string or a conversation.
            output: A string, one message, or a vendor's response object.
            tracker: The run that gets the scores.
            sampling_key: Responses with the same key get the same sampling decision in every
                judge and process. The default is `session_id`.
            session_id: The conversation's id, which is stored with the response.
            results: Results that a guardrail already has. They are recorded on `tracker` at once
                and stored with the response, and their judges do not run again.
            **fields: `expected`, `documents`, `variables` and the other fields of a `Sample`.

        Returns:
            Whether the response was queued.

        Raises:
            MisuseError: An argument has the wrong type.
        """
        if not isinstance(evaluator, Evaluator):
            evaluator = Evaluator(evaluator)
        if tracker is not None and not isinstance(tracker, LDAIConfigTracker):
            raise MisuseError(
                f"tracker must come from config.create_tracker(), got {type(tracker).__name__}"
            )
        session_id = None if session_id is None else str(session_id)
        criteria = list(evaluator.criteria)
        known_results = _index_results(results, criteria) if results else {}
        sampling_value = compute_sampling_value(
            session_id if sampling_key is None else sampling_key
        )
        sampled: list[int] = []
        skipped: list[int] = []
        for index, criterion in enumerate(criteria):
            if index not in known_results:
                is_sampled = sampling_value < clamp_sampling_rate(criterion.sampling_rate)
                (sampled if is_sampled else skipped).append(index)
        if fields and (sampled or known_results) and isinstance(fields.get("variables"), Mapping):
            fields["variables"] = _copy_variables(fields["variables"])
        sample = Sample(input, output, **fields)

        # The arguments are valid, so the side effects start here.
        dispatcher, has_results = self._dispatcher, False
        queue = dispatcher.queue
        for index, result in known_results.items():
            has_results |= not is_skipped(result)
            queue.judge_counters.record_result(criteria[index].key, result)
            if tracker is not None:
                tracker.track_judge_result(result)
        if skipped:
            queue.judge_counters.add_count("skipped", [criteria[index].key for index in skipped])
        is_over_budget = bool(sampled) and dispatcher.budget.is_exhausted()
        if is_over_budget:
            reason = f"max_tokens_per_hour={dispatcher.max_tokens_per_hour} is used up"
            queue.count_dropped([criteria[index].key for index in sampled], reason)
            sampled = []
        if not sampled and not has_results:
            queue.count_rejected("dropped" if is_over_budget else "skipped")
            return False

        for index in skipped:
            if skipped_result := build_skipped_result(criteria[index], sampled=False):
                known_results[index] = skipped_result
        submission = Submission(
            evaluator,
            criteria,
            sample,
            tracker,
            session_id,
            find_redactor((tracker, *criteria)),
            copy_context(),
            get_running_loop(),
            time(),
            sampled,
            known_results,
        )
        if rejection := queue.put(submission):
            queue.count_dropped(submission.get_pending_keys(), rejection)
            queue.count_rejected("dropped")
            return False
        if not dispatcher.is_polling:
            dispatcher.start_polling()
        return True

    def flush(self, timeout: float = DRAIN_TIMEOUT_SECONDS) -> bool:
        """Wait until the responses that are pending now have been judged and stored.

        Args:
            timeout: The maximum wait in seconds.

        Returns:
            Whether they were judged, and written to the journal, in time.
        """
        return self._dispatcher.flush(timeout)

    async def flush_async(self, timeout: float = DRAIN_TIMEOUT_SECONDS) -> bool:
        """The async form of `flush`."""
        return bool(await call_async("flush", self.flush, timeout))

    def close(self, timeout: float | None = None) -> bool:
        """Reject new responses, wait for the pending ones, and drop what is left.

        Args:
            timeout: The maximum wait in seconds. By default the queue gets 10 seconds, and the
                judgments that are running by then get the rest of their own timeouts.

        Returns:
            Whether every response was judged and written to the journal. See
            `get_unfinished_jobs` for those that were not judged.
        """
        return self._dispatcher.close(timeout)

    async def close_async(self, timeout: float | None = None) -> bool:
        """The async form of `close`."""
        return bool(await call_async("close", self.close, timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *exc_info: object) -> None:
        self.close(INTERRUPTED_TIMEOUT_SECONDS if error_type is KeyboardInterrupt else None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *exc_info: object) -> None:
        await call_async("close", self.__exit__, error_type)


class _ExternalCriterion(Criterion):
    """Names a result of `submit(results=)` whose criterion is not in the evaluator."""

    def check(self, sample: Sample) -> Verdict:
        raise MisuseError(f"{self.key!r} only names a result that was passed to submit")


def _index_results(results: Any, criteria: list[Criterion]) -> dict[int, JudgeResult]:
    """Return the caller's results by the index of their criteria, and append the missing ones."""
    results_by_index: dict[int, JudgeResult] = {}
    for result in results if isinstance(results, Iterable) else [results]:
        if not isinstance(result, JudgeResult):
            raise MisuseError(f"results must hold JudgeResults, got {type(result).__name__}")
        key = result.judge_config_key or result.metric_key or "result"
        indices = [i for i, c in enumerate(criteria) if c.key == key and i not in results_by_index]
        if not indices:
            indices = [len(criteria)]
            criteria.append(_ExternalCriterion(key))
        elif len(indices) > 1:
            indices.sort(key=lambda i: criteria[i].judge_fingerprint != result.judge_fingerprint)
        results_by_index[indices[0]] = result
    return results_by_index


def _copy_variables(variables: Any) -> dict[str, Any]:
    """Copy the nested lists, dicts and sets, which the caller may change while they are queued."""
    root = dict(variables)
    stack: list[Any] = [root]
    copies: dict[int, Any] = {}
    while stack:
        container = stack.pop()
        for key, value in container.items() if type(container) is dict else enumerate(container):
            if type(value) in (list, dict, set):
                if id(value) not in copies:
                    copies[id(value)] = value.copy()
                    stack.append(copies[id(value)])
                container[key] = copies[id(value)]
    return root
