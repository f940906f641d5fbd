"""Queues a journal's writes, and commits them in batches on a thread of its own."""

import threading
from collections.abc import Sequence
from sys import getsizeof
from time import monotonic, sleep, time
from typing import NamedTuple

from ldai._background.judged_response import MIN_FLUSH_TIMEOUT_SECONDS, JudgedResponse
from ldai._concurrency.bounded_queue import BoundedQueue
from ldai._concurrency.lifecycle import register_for_reset_after_fork, start_daemon_thread
from ldai._logging import RateLimitedLogger, log
from ldai.errors import DataError
from ldai.journal._database import Database, RejectedRowError
from ldai.journal._schema import ResponseRows, RowValues, build_rows
from ldai.journal._statements import delete_expired, save_feedback, save_responses

DEFAULT_TIMEOUT_SECONDS = 10.0
MAX_PENDING = 50_000
MAX_PENDING_BYTES = 64 * 2**20

_BATCH_SIZE = 1000
_BATCH_BYTES = 4 * 2**20
_BATCH_INTERVAL_SECONDS = 0.05
_RETRY_INTERVAL_SECONDS = 0.5
_EXPIRY_INTERVAL_SECONDS = 600


class QueuedWrite(NamedTuple):
    """A response or a feedback row. `is_sent` means that LaunchDarkly has a job's scores."""

    key: str
    response: JudgedResponse | None = None
    is_sent: bool = False
    feedback_row: RowValues | None = None


class JournalWriter:
    """The write queue of one journal in one process. Its thread keeps it alive until `close`."""

    def __init__(self, database: Database, retention_seconds: float) -> None:
        self._database = database
        self._retention_seconds = retention_seconds
        self._warnings = RateLimitedLogger(10)
        self.reset_after_fork()
        register_for_reset_after_fork(self)

    def reset_after_fork(self) -> None:
        """Start with an empty queue and no thread."""
        self.queue = BoundedQueue[str, QueuedWrite](MAX_PENDING, MAX_PENDING_BYTES)
        self.dropped_count = 0
        self._is_closed = False
        # Held from reading a batch to removing it, so that no batch is written twice.
        self._write_lock = threading.Lock()
        self._thread_started = threading.Lock()
        self._next_expiry_time = 0.0

    def get_cutoff(self) -> float:
        """Return the Unix time before which rows have expired."""
        return time() - self._retention_seconds

    def add_response(self, response: JudgedResponse, is_sent: bool = False) -> None:
        """Queue `response`, in place of an earlier state of it."""
        size_bytes = response.sample.size_bytes
        size_bytes += sum(getsizeof(result.reasoning) for result in response.results)
        with self.queue.lock:
            if is_sent or self.get_sent_response(response.id) is None:
                self._put(QueuedWrite(response.id, response, is_sent), size_bytes)

    def get_sent_response(self, job_id: str) -> JudgedResponse | None:
        """Return a job's response, if its scores were sent and that is not committed yet."""
        write = self.queue.get(job_id)
        return write.response if write and write.is_sent else None

    def add_feedback(self, row: RowValues) -> None:
        """Queue a feedback row, unless its run has one queued already."""
        key = f"feedback {row['run_id']}"
        with self.queue.lock:
            if self.queue.get(key) is None:
                self._put(QueuedWrite(key, feedback_row=row), getsizeof(row["comment"]))

    def _put(self, write: QueuedWrite, size_bytes: int) -> None:
        if self._is_closed or not self.queue.put(write.key, write, size_bytes):
            self.dropped_count += 1
            reason = "it is closed" if self._is_closed else "its write queue is full"
            message = "The journal dropped a write, because %s. See its stats for the count."
            self._warnings.warn(message, reason)
        else:
            self._start_thread()

    def _start_thread(self) -> None:
        if self._thread_started.acquire(blocking=False):
            try:
                start_daemon_thread(self._run, "ldai-journal")
            except RuntimeError:  # Out of threads. The next call retries.
                self._thread_started.release()

    def flush(self, timeout: float) -> bool:
        """Wait until the queued writes are committed, and return whether that was in time."""
        if self.queue:
            self._start_thread()
        return self.queue.wait_until_drained(timeout)

    def close(self, timeout: float) -> bool:
        """Flush, drop what is left, and return whether everything was written."""
        deadline = monotonic() + min(timeout, threading.TIMEOUT_MAX)
        self.flush(timeout)
        with self.queue.lock:
            self._is_closed = True
            unwritten = self.queue.peek()
            self._drop_writes(unwritten)
        if unwritten:
            log.warning("The journal closed with %d responses unwritten.", len(unwritten))
        # The caller may copy the file next, so no transaction may still be open.
        if self._write_lock.acquire(timeout=max(deadline - monotonic(), 0)):
            self._write_lock.release()
        self._database.close()
        return not unwritten

    def close_at_shutdown(self, timeout: float | None) -> bool:
        """Close, with time for the last batch even if judging has used up the timeout."""
        timeout = DEFAULT_TIMEOUT_SECONDS if timeout is None else timeout
        return self.close(max(timeout, MIN_FLUSH_TIMEOUT_SECONDS))

    def write_now(self, key: str) -> None:
        """Commit one queued write on this thread, or raise `DataError`."""
        if self.queue.get(key) is None:
            return
        # Group commit: the thread that holds the lock also commits the other queued writes.
        with self._write_lock:
            if write := self.queue.get(key):
                others = self.queue.peek(_BATCH_SIZE, _BATCH_BYTES)
                self._write_batch([write, *(other for other in others if other is not write)])

    def log_retry(self, error: Exception) -> None:
        """Log an error after which the journal will retry."""
        reason = str(error) if isinstance(error, DataError) else type(error).__name__
        self._warnings.warn("The journal will try again: %s.", reason)

    def _run(self) -> None:
        delay_seconds = 0.0
        while True:
            sleep(delay_seconds)
            with self._write_lock:
                if self._is_closed:
                    break
                delay_seconds = self._write_next_batch()
        self._database.close()

    def _write_next_batch(self) -> float:
        """Delete expired rows if that is due, write a batch, and return the delay to the next."""
        try:
            # First, so that a process that writes once and exits also applies the retention.
            if monotonic() >= self._next_expiry_time:
                self._next_expiry_time = monotonic() + _EXPIRY_INTERVAL_SECONDS
                if delete_expired(self._database, self.get_cutoff()):
                    self._next_expiry_time = 0
            batch = self.queue.peek(_BATCH_SIZE, _BATCH_BYTES)
            has_more = len(batch) < len(self.queue)
            self._write_batch(batch)
        except Exception as error:
            self.log_retry(error)
            return _RETRY_INTERVAL_SECONDS
        return 0 if has_more else _BATCH_INTERVAL_SECONDS

    def _write_batch(self, batch: Sequence[QueuedWrite]) -> None:
        """Commit `batch` and remove it from the queue. A write that cannot succeed is dropped."""
        if not batch:
            return
        try:
            response_rows = [_build_rows(w.response, w.is_sent) for w in batch if w.response]
            feedback_rows = [write.feedback_row for write in batch if write.feedback_row]
            with self._database.write() as connection:
                if response_rows:
                    save_responses(self._database, connection, response_rows, self.get_cutoff())
                if feedback_rows:
                    save_feedback(self._database, connection, feedback_rows)
        except RejectedRowError as error:
            if len(batch) > 1:
                for write in batch:
                    self._write_batch([write])
            else:
                self._drop_writes(batch)
                self._warnings.warn("The journal dropped a write: %s.", str(error))
        with self.queue.lock:
            for write in batch:
                self.queue.remove(write.key, write)

    def _drop_writes(self, writes: Sequence[QueuedWrite]) -> None:
        with self.queue.lock:
            self.dropped_count += sum(self.queue.remove(write.key, write) for write in writes)


def _build_rows(response: JudgedResponse, is_sent: bool) -> ResponseRows:
    try:
        return build_rows(response, is_sent)
    except Exception as error:
        raise RejectedRowError(f"serializing it raised {type(error).__name__}") from None
