"""The journal's public interface."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from time import time
from typing import Self

from ldai._background.judged_response import JudgedResponse
from ldai._concurrency.lifecycle import ShutdownStage, register_shutdown_hook
from ldai._logging import log
from ldai._redaction import get_process_redactor
from ldai.errors import DataError, MisuseError, RunError
from ldai.journal._database import IncompatibleJournalError, SQLite, open_database
from ldai.journal._job_store import JournalJobStore
from ldai.journal._reading import (
    JournalReader,
    StoredResponse,
    TimeSpec,
    build_filter,
    parse_feedback_kind,
    to_sequence,
)
from ldai.journal._schema import encode_json, encode_key, get_subject_hashes, hash_context_key
from ldai.journal._statements import forget_subjects
from ldai.journal._writer import DEFAULT_TIMEOUT_SECONDS, JournalWriter
lazy from ldai.tracker import FeedbackKind
lazy from ldai.tracker._token import decode_token

MAX_COMMENT_LENGTH = 100_000


@dataclass(frozen=True)
class JournalStats:
    """Counts of this process's responses and feedback that are not in the database.

    Attributes:
        pending: Those that are queued to be written.
        dropped: Those that will never be written, since the queue was full or closed.
    """

    pending: int
    dropped: int


class Journal:
    """Stores each judged response with its conversation, its results and the user's feedback.

    Pass it as `journal=` to `BackgroundEvaluator` or `run_job`. It is thread-safe and fork-safe.

    Args:
        path_or_url: A SQLite file, which the processes of one machine can share, or a
            `postgresql://` URL. A journal of an earlier release is upgraded in place.
        keep_days: Older responses are deleted while this journal is being written to.

    Raises:
        DataError: The file or URL is not a journal, or is from a later release.
        ValueError: `keep_days` is not positive.

    Example:
        journal = Journal("journal.db")
        background = BackgroundEvaluator(journal=journal)
    """

    def __init__(self, path_or_url: str | os.PathLike[str], keep_days: float = 30) -> None:
        if not keep_days > 0:
            raise ValueError(f"keep_days must be > 0, got {keep_days!r}")
        self._database = open_database(path_or_url)
        self._writer = JournalWriter(self._database, keep_days * 86_400)
        self._job_store = JournalJobStore(self._database, self._writer)
        if isinstance(self._database, SQLite):
            # A wrong path raises now. A lock or a full disk may be transient, so it does not.
            self._database.create_file()
            try:
                self._database.prepare_tables()
            except IncompatibleJournalError:
                raise
            except DataError as error:
                self._writer.log_retry(error)
        register_shutdown_hook(ShutdownStage.JOURNAL, self._writer.close_at_shutdown)

    def __repr__(self) -> str:
        return f"Journal({self._database.name!r})"

    @property
    def stats(self) -> JournalStats:
        """How many writes are queued, and how many were dropped."""
        return JournalStats(len(self._writer.queue), self._writer.dropped_count)

    def add(self, response: JudgedResponse) -> None:
        """Queue a response to be written. It never blocks.

        Args:
            response: What to store. If the queue is full, it is counted in `stats` and logged.
        """
        self._writer.add_response(response)

    def add_feedback(
        self, resumption_token: str, kind: FeedbackKind | str, comment: str | None = None
    ) -> None:
        """Queue a user's feedback on a run. It never blocks, and only a run's first one is kept.

        It can arrive before the run's response is stored. It is not sent to LaunchDarkly: use
        `track_feedback` for that.

        Args:
            resumption_token: The `resumption_token` of the run's tracker.
            kind: A `FeedbackKind`, `"positive"` or `"negative"`.
            comment: The user's text. The `redact` function of every open client applies to it.

        Raises:
            DataError: An argument is invalid, or `comment` is over 100,000 characters long.

        Example:
            journal.add_feedback(token, "negative", "That is the old price.")
        """
        kind = parse_feedback_kind("kind", kind)
        try:
            run_id = encode_key(decode_token(resumption_token)["runId"])
        except ValueError as error:
            raise DataError(f"invalid resumption_token: {error}") from None
        if not isinstance(comment, str | None):
            raise DataError(f"comment must be a str or None, got {type(comment).__name__}")
        if comment and len(comment) > MAX_COMMENT_LENGTH:
            raise DataError(
                f"comment must have at most {MAX_COMMENT_LENGTH:,} characters, got {len(comment):,}"
            )
        if comment and (redact := get_process_redactor()):
            try:
                comment = redact(comment)
            except RunError as error:
                log.warning("Feedback was stored without its comment: %s.", error)
                comment = None
        encoded = encode_json(comment) if comment else None
        self._writer.add_feedback(
            {"run_id": run_id, "time": time(), "kind": kind, "comment": encoded}
        )

    def find_responses(
        self,
        *,
        since: TimeSpec | None = None,
        until: TimeSpec | None = None,
        judge: str | Iterable[str] | None = None,
        config: str | Iterable[str] | None = None,
        variation: str | Iterable[str] | None = None,
        config_version: int | Iterable[int] | None = None,
        session_id: str | Iterable[str] | None = None,
        context_key: str | Iterable[str] | None = None,
        feedback: FeedbackKind | str | None = None,
        worst: int | None = None,
    ) -> list[StoredResponse]:
        """Return the responses that match every filter, as `ldai report` selects them.

        It blocks, and first waits for this process's queued writes.

        Args:
            since: An age such as `"24h"` or a `timedelta`, or a time, by default in UTC.
            until: The end of the period, in the same forms.
            judge: Only the results of these judges.
            config: Only the responses of these configs.
            variation: Only the responses of these variations.
            config_version: Only the responses of these versions of a config.
            session_id: Only the responses of these sessions.
            context_key: Only the responses for these contexts, matched as by `forget`.
            feedback: Only the responses with this feedback.
            worst: Only this many responses, ranked by their worst score.

        Returns:
            The responses, oldest first, or worst first with `worst`.

        Raises:
            DataError: A filter is invalid, or the database cannot be read.

        Example:
            for response in journal.find_responses(since="24h", feedback="negative"):
                print(response.sample.output, response.feedback_comment)
        """
        criteria = build_filter(
            "",
            since,
            until,
            judges=to_sequence(judge),
            configs=to_sequence(config),
            variations=to_sequence(variation),
            config_versions=to_sequence(config_version),
            sessions=to_sequence(session_id),
            context_keys=to_sequence(context_key),
            feedback=feedback,
            worst=worst,
        )
        self.flush()
        with suppress(DataError):  # A journal that cannot be written to may still be readable.
            self._database.prepare_tables()
        return list(JournalReader(self._database).find_responses(criteria))

    def flush(self, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> bool:
        """Wait up to `timeout` seconds for the queued writes, and return whether they finished."""
        return self._writer.flush(timeout)

    def forget(self, context_key: str, *more: str) -> int:
        """Erase a person's responses, with their results, media and feedback.

        Responses that any process is still judging or has queued are never written. A SQLite
        file is rewritten so that no trace remains, which takes a while if it is large.

        Args:
            context_key: A context's key. It matches in every kind, and inside multi-contexts.
                `KIND:KEY` matches in one kind only.
            *more: Other keys to erase in the same pass.

        Returns:
            The number of responses that were deleted from the database.

        Raises:
            DataError: The database could not be used, so the text may still be there.

        Example:
            journal.forget("user-123")
        """
        for key in (context_key, *more):
            if not (isinstance(key, str) and key):
                raise MisuseError(f"context_key must be a non-empty str, got {type(key).__name__}")
        hashes, queue = set(map(hash_context_key, (context_key, *more))), self._writer.queue
        for write in queue.peek():
            # A job's sent marker holds no text, and must still be written.
            if (
                (response := write.response)
                and not write.is_sent
                and hashes & get_subject_hashes(response)
            ):
                queue.remove(write.key, write)
        self.flush()  # Other people's feedback keeps its comment only if its response is stored.
        return forget_subjects(self._database, hashes)

    def close(self, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> bool:
        """Write what is queued, and reject further writes. Close a `BackgroundEvaluator` first.

        Args:
            timeout: The maximum wait in seconds.

        Returns:
            Whether everything was written in time.
        """
        return self._writer.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
