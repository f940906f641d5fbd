"""Dynamic batching: concurrent calls share the model's batches."""

import threading
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass

from ldai._concurrency.event_loop import is_abandoned
from ldai.errors import RunError


@dataclass(eq=False)
class _BatchItem[Item: Sized]:
    item: Item


class Batcher[Item: Sized, Result]:
    """Runs `process` on one batch at a time. One of the waiting threads runs each batch."""

    def __init__(self, process: Callable[[list[Item]], list[Result]], size: int) -> None:
        self._process = process
        self._size = size
        self._condition = threading.Condition()
        self._is_busy = False
        # Oldest first. Each job maps to the dict in which its caller collects results.
        self._pending: dict[_BatchItem[Item], dict[_BatchItem[Item], Result]] = {}

    def run(self, items: Sequence[Item]) -> list[Result]:
        """Return the result of each item, in order."""
        jobs = [_BatchItem(item) for item in items]
        results: dict[_BatchItem[Item], Result] = {}
        try:
            with self._condition:
                self._pending.update(dict.fromkeys(jobs, results))
            while batch := self._claim_batch(lambda: len(results) == len(jobs)):
                self._process_batch(batch)
        finally:
            with self._condition:
                for job in jobs:
                    self._pending.pop(job, None)
        return [results[job] for job in jobs]

    def _claim_batch(self, is_done: Callable[[], bool]) -> list[_BatchItem[Item]]:
        with self._condition:
            self._condition.wait_for(lambda: is_done() or not self._is_busy)
            if is_done():
                return []
            if is_abandoned():
                raise RunError("the call was abandoned", "timeout")
            self._is_busy = True
            # The oldest job is batched with those closest in length, to minimize padding.
            length = len(next(iter(self._pending)).item)
            return sorted(self._pending, key=lambda job: abs(len(job.item) - length))[: self._size]

    def _process_batch(self, batch: list[_BatchItem[Item]]) -> None:
        # If this raises, the other callers' jobs are still waiting, and are tried again.
        try:
            results = self._process([job.item for job in batch])
            with self._condition:
                for job, result in zip(batch, results, strict=True):
                    self._pending.pop(job, {})[job] = result
        finally:
            with self._condition:
                self._is_busy = False
                self._condition.notify_all()
