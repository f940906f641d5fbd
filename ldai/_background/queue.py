"""The submission queue and counters of a `BackgroundEvaluator`.

Each (judge, model) pair has its own FIFO queue and concurrency limit, which prevents head-of-line
blocking.
"""

import asyncio
import contextvars
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from ldai._background.health import JudgeCounters, process_counters
from ldai._background.judged_response import (
    JudgedResponse,
    Outcome,
    build_judged_response,
    create_response_id,
)
from ldai._concurrency.bounded_queue import BoundedQueue
from ldai._evaluation.criterion import Criterion
from ldai._evaluation.evaluator import Evaluator, split_evaluator
from ldai._evaluation.results import build_failed_result
from ldai._logging import RateLimitedLogger
from ldai._messages.sample import Sample
from ldai._redaction import Redactor
from ldai.errors import RunError
from ldai.models import JudgeResult
from ldai.tracker import LDAIConfigTracker

type SubmissionStatus = Literal["skipped", "dropped", "completed", "failed"]

_SHED_MESSAGE = "not judged: the queue was full, and this judge had the longest backlog"


@dataclass(frozen=True, slots=True)
class BackgroundStats:
    """Counts of submitted responses.

    Attributes:
        submitted: The sum of the other fields.
        skipped: No judge sampled them.
        dropped: They were rejected, or were unfinished at `close`.
        completed: Every sampled judge gave a verdict.
        failed: At least one judge failed.
        pending: They are waiting or being judged.
    """

    submitted: int
    skipped: int
    dropped: int
    completed: int
    failed: int
    pending: int


@dataclass(eq=False)
class Submission:
    """One submitted response, and its results so far.

    Attributes:
        criteria: Those of `evaluator`, and then any that only name a guardrail's result. Keys can
            repeat, so a criterion is identified by its index here.
        pending_indices: The sampled criteria that have no result yet.
        results: The results by index, in the order in which they arrived.
    """

    evaluator: Evaluator
    criteria: Sequence[Criterion]
    sample: Sample
    tracker: LDAIConfigTracker | None
    session_id: str | None
    redact: Redactor | None
    context_variables: contextvars.Context
    application_loop: asyncio.AbstractEventLoop | None
    timestamp: float
    pending_indices: list[int]
    results: dict[int, JudgeResult]
    # Not fields, so that `submit` does not spend time on them
    pending_item_count = 0
    reported_count = 0
    stored_count = 0

    @cached_property
    def response_id(self) -> str:
        """The id of its journal row, and of its job if it is unfinished at `close`."""
        return create_response_id()

    def get_pending_keys(self) -> list[str]:
        """Return the keys of the sampled criteria that have no result yet."""
        return [self.criteria[index].key for index in self.pending_indices]

    def get_outcomes(self) -> list[Outcome]:
        """Return the verdicts and failures so far, in the order of `criteria`."""
        results = sorted(self.results.items())
        return [(self.criteria[index], r) for index, r in results if not is_skipped(r)]

    def build_response(self, outcomes: Sequence[Outcome]) -> JudgedResponse:
        """Return the redacted response, or raise `RunError` if redaction fails."""
        return build_judged_response(
            self.sample,
            outcomes,
            response_id=self.response_id,
            timestamp=self.timestamp,
            session_id=self.session_id,
            tracker=self.tracker,
            context=self.tracker.context if self.tracker else None,
            redact=self.redact,
        )


def is_skipped(result: JudgeResult) -> bool:
    """Return whether sampling skipped the criterion. A result built by hand may omit `sampled`."""
    return not (result.sampled or result.success or result.error_kind)


@dataclass(slots=True)
class WorkItem:
    """The criteria of one submission that belong to the same `_JudgeQueue`."""

    queue_key: Hashable
    indices: list[int]
    submission: Submission


@dataclass(slots=True)
class _JudgeQueue:
    waiting: deque[WorkItem] = field(default_factory=deque)
    running_count: int = 0


class SubmissionQueue:
    """Schedules work items and counts their outcomes. It is thread-safe, and never blocks.

    Attributes:
        ready: Submissions that are complete, and have no running item to report them.
    """

    def __init__(self, max_pending: int, max_pending_bytes: int, concurrency: int) -> None:
        self.is_closed = False
        self.pending = BoundedQueue[Submission, Submission](max_pending, max_pending_bytes)
        self.ready: deque[Submission] = deque()
        self.judge_counters = JudgeCounters(process_counters)
        # Running items cannot be shed, so no judge may start enough of them to fill the queue.
        self._concurrency = min(concurrency, max(max_pending // 2, 1))
        self._lock = self.pending.lock
        self._status_counts = dict.fromkeys(("skipped", "dropped", "completed", "failed"), 0)
        self._judge_queues: defaultdict[Hashable, _JudgeQueue] = defaultdict(_JudgeQueue)
        self._warnings = RateLimitedLogger(10)

    def get_stats(self) -> BackgroundStats:
        """Return a snapshot of the counts."""
        with self._lock:
            counts = {**self._status_counts, "pending": len(self.pending)}
        return BackgroundStats(submitted=sum(counts.values()), **counts)

    def count_rejected(self, status: SubmissionStatus) -> None:
        """Count a submission that was not queued."""
        with self._lock:
            self._status_counts[status] += 1

    def count_dropped(self, judge_keys: Sequence[str], reason: str) -> None:
        """Count and log sampled judgments that were not queued."""
        self.judge_counters.add_count("dropped", judge_keys)
        message = "Background judging dropped a response, because %s. See its stats for the count."
        self._warnings.warn(message, reason)

    def put(self, submission: Submission) -> str | None:
        """Queue `submission`. Return `None`, or the reason why it was rejected."""
        items, pending = _build_work_items(submission), self.pending
        if (size_bytes := submission.sample.size_bytes) > pending.max_bytes:
            return f"the response is larger than max_pending_bytes={pending.max_bytes}"
        with self._lock:
            if self.is_closed:
                return "it is closed"
            while not pending.put(submission, submission, size_bytes):
                if not self._shed_oldest_item(items):
                    return (
                        f"the queue is full (max_pending={pending.max_items}, "
                        f"max_pending_bytes={pending.max_bytes})"
                    )
            submission.pending_item_count = len(items)
            for item in items:
                self._judge_queues[item.queue_key].waiting.append(item)
            if not items:
                self.ready.append(submission)
            self.judge_counters.add_count("queue_depth", submission.get_pending_keys())
        return None

    def take_startable_items(self) -> list[WorkItem]:
        """Return the items that the concurrency limits allow to start now."""
        items = []
        with self._lock:
            for queue in self._judge_queues.values():
                while queue.waiting and queue.running_count < self._concurrency:
                    queue.running_count += 1
                    items.append(queue.waiting.popleft())
        return items

    def add_result(self, submission: Submission, index: int, result: JudgeResult) -> bool:
        """Add one criterion's result. Return `False` if it came too late or is a repeat."""
        key = submission.criteria[index].key
        with self._lock:
            if self.pending.get(submission) is None or index in submission.results:
                return False
            submission.pending_indices.remove(index)
            submission.results[index] = result
            self.judge_counters.add_count("queue_depth", [key], -1)
            self.judge_counters.record_result(key, result)
        return True

    def fail_item(self, item: WorkItem, error: RunError) -> None:
        """Give a failure to each criterion of `item` that has no result."""
        for index in item.indices:
            result = build_failed_result(item.submission.criteria[index], error, sampled=True)
            self.add_result(item.submission, index, result)

    def complete_item(self, item: WorkItem) -> bool:
        """Mark `item` as complete, and return whether it was the last of its submission."""
        with self._lock:
            item.submission.pending_item_count -= 1
            return item.submission.pending_item_count == 0

    def release_slot(self, item: WorkItem) -> None:
        """Allow the next item of the same judge to start."""
        with self._lock:
            queue = self._judge_queues[item.queue_key]
            queue.running_count -= 1
            if not queue.running_count and not queue.waiting:
                del self._judge_queues[item.queue_key]

    def remove(self, submission: Submission, status: SubmissionStatus) -> None:
        """Remove `submission` and count it, unless it has already been removed."""
        with self._lock:
            if self.pending.remove(submission, submission):
                self._status_counts[status] += 1
                if keys := submission.get_pending_keys():
                    self.judge_counters.add_count("queue_depth", keys, -1)
                    self.judge_counters.add_count("dropped", keys)

    def discard_waiting_items(self) -> None:
        """Start no further items. Their submissions stay pending."""
        with self._lock:
            for queue in self._judge_queues.values():
                queue.waiting.clear()

    def drop_pending(self) -> list[Submission]:
        """Remove and return all pending submissions."""
        with self._lock:
            self.discard_waiting_items()
            submissions = self.pending.peek()
            for submission in submissions:
                self.remove(submission, "dropped")
        return submissions

    def _shed_oldest_item(self, items: list[WorkItem]) -> bool:
        """Fail the oldest item of the longest queue, if one of `items` has a far shorter queue."""
        queues, empty = self._judge_queues, _JudgeQueue()
        longest = max(queues.values(), key=lambda queue: len(queue.waiting), default=empty)
        shortest = min((len(queues.get(i.queue_key, empty).waiting) for i in items), default=0)
        # A queue with nothing running is only waiting for the next dispatch.
        is_backlogged = longest.running_count and len(longest.waiting) > 2 * shortest
        # Shed submissions use no capacity, so they need a limit in case their callbacks hang.
        if not is_backlogged or len(self.pending) >= 2 * self.pending.max_items:
            return False
        item = longest.waiting.popleft()
        self.fail_item(item, RunError(_SHED_MESSAGE, "unavailable"))
        if self.complete_item(item):
            self.pending.release_capacity(item.submission)
            self.ready.append(item.submission)
        return True


def _build_work_items(submission: Submission) -> list[WorkItem]:
    """Group the sampled criteria by judge queue. Those that run together use the first one's."""
    criteria, indices = submission.criteria, submission.pending_indices
    leaders: dict[int, Criterion] = {}
    if submission.sample.workspace is not None:  # They must run in order.
        leaders = {id(criteria[index]): criteria[indices[0]] for index in indices}
    elif submission.evaluator.combine:
        units = split_evaluator(Evaluator([criteria[index] for index in indices], combine=True))
        leaders = {id(member): unit.criteria[0] for unit in units for member in unit.criteria}
    items: dict[Hashable, WorkItem] = {}
    for index in indices:
        leader = leaders[id(criteria[index])] if leaders else criteria[index]
        key = leader.key, leader.served_by
        items.setdefault(key, WorkItem(key, [], submission)).indices.append(index)
    return list(items.values())
