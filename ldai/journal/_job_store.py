"""Uses the journal to decide which delivery of a job sends its scores to LaunchDarkly."""

import threading
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from time import monotonic, sleep
from typing import NamedTuple

from sqlalchemy import Connection, select

from ldai._background.judged_response import JobState, JudgedResponse
from ldai._concurrency.lifecycle import register_for_reset_after_fork
from ldai.journal._database import Database
from ldai.journal._schema import ResponseRows, build_rows, claims, decode_result, results
from ldai.journal._statements import build_claim_rows, save_responses
from ldai.journal._writer import JournalWriter
from ldai.models import JudgeResult

_CLAIM_BATCH_SIZE = 500
_INITIAL_BACKOFF_SECONDS = 0.05


class _ClaimStatus(NamedTuple):
    state: JobState
    holders: set[str]


class _ClaimRequest(NamedTuple):
    job_id: str
    rows: ResponseRows
    holder: str
    expired_holders: Collection[str]
    future: Future[_ClaimStatus]


class JournalJobStore:
    """The `JobStore` of one journal in one process. Concurrent claims share a transaction."""

    def __init__(self, database: Database, writer: JournalWriter) -> None:
        self._database = database
        self._writer = writer
        self.reset_after_fork()
        register_for_reset_after_fork(self)

    def reset_after_fork(self) -> None:
        """Discard the parent process's requests."""
        self._requests: deque[_ClaimRequest] = deque()
        self._commit_lock = threading.Lock()

    def get_state(self, job_id: str) -> JobState:
        """Return the progress of earlier deliveries."""
        if response := self._writer.get_sent_response(job_id):  # The database may be down.
            return JobState().merge_response(response, is_sent=True)
        self._database.prepare_tables()
        return self._read_status(job_id).state

    def save_response(self, response: JudgedResponse, is_sent: bool = False) -> None:
        """Queue the results so far."""
        self._writer.add_response(response, is_sent)

    def claim_scores(self, response: JudgedResponse, holder: str, timeout: float) -> JobState:
        """Save `response`, and return once no other delivery holds a claim on its scores."""
        self._writer.write_now(response.id)
        rows, expired_holders = build_rows(response), set[str]()
        while True:
            request = _ClaimRequest(response.id, rows, holder, expired_holders, Future())
            self._requests.append(request)
            with self._commit_lock:
                while not request.future.done():
                    self._commit_requests()
            state, holders = request.future.result()
            if not (other_holders := holders - {holder}):
                return state
            # Measured by this machine's clock alone, since other clocks may be skewed.
            deadline, backoff = monotonic() + timeout, _INITIAL_BACKOFF_SECONDS
            while other_holders and monotonic() < deadline:
                sleep(max(0, min(backoff, deadline - monotonic())))
                backoff *= 2
                other_holders &= self._read_status(response.id).holders
            # Claim again: a holder that failed to send has deleted its claim.
            expired_holders = other_holders

    def release_claim(self, job_id: str, holder: str) -> None:
        """Commit the job's queued state, and delete the claims that it did not mark as sent."""
        sent_response = self._writer.get_sent_response(job_id)
        self._writer.write_now(job_id)
        if sent_response is None:
            is_held = (claims.c.response_id == job_id) & (claims.c.holder == holder)
            with self._database.write() as connection:
                connection.execute(claims.delete().where(is_held))

    def _read_status(self, job_id: str) -> _ClaimStatus:
        with self._database.read() as connection:
            return _read_statuses(connection, [job_id])[job_id]

    def _commit_requests(self) -> None:
        batch_size = min(len(self._requests), _CLAIM_BATCH_SIZE)
        batch = [self._requests.popleft() for _ in range(batch_size)]
        try:
            with self._database.write() as connection:
                rows = [request.rows for request in batch]
                save_responses(self._database, connection, rows, self._writer.get_cutoff())
                self._insert_claims(connection, batch)
                statuses = _read_statuses(connection, [request.job_id for request in batch])
        except BaseException as error:
            for request in batch:
                request.future.set_exception(error)
        else:
            for request in batch:
                request.future.set_result(statuses[request.job_id])

    def _insert_claims(self, connection: Connection, batch: Sequence[_ClaimRequest]) -> None:
        """Claim the scores that have no holder, or an expired one."""
        # An earlier delivery may have saved a score where this one has a failure.
        statuses = _read_statuses(connection, [request.job_id for request in batch])
        claim_rows = []
        for request in sorted(batch, key=lambda request: request.job_id):
            saved = statuses[request.job_id].state.results
            judges = request.rows.scored_judges | {key for key in saved if saved[key].success}
            claim_rows += build_claim_rows(request.job_id, judges, request.holder)
        if claim_rows:
            insert = self._database.build_insert(claims).on_conflict_do_nothing()
            connection.execute(insert, claim_rows)
        for request in batch:
            if request.expired_holders:
                update = claims.update().where(
                    claims.c.response_id == request.job_id,
                    claims.c.holder.in_(request.expired_holders),
                )
                connection.execute(update.values(holder=request.holder))


def _read_statuses(connection: Connection, job_ids: Sequence[str]) -> dict[str, _ClaimStatus]:
    sent, holders = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for claim in connection.execute(select(claims).where(claims.c.response_id.in_(job_ids))):
        if claim.holder is None:
            sent[claim.response_id].add(claim.judge)
        else:
            holders[claim.response_id].add(claim.holder)
    columns = results.c.response_id, results.c.judge, results.c.result
    verdicts = defaultdict[str, dict[str, JudgeResult]](dict)
    for job_id, judge, text in connection.execute(select(*columns).where(columns[0].in_(job_ids))):
        if not (result := decode_result(text)).error_kind:
            verdicts[job_id][judge] = result
    return {id: _ClaimStatus(JobState(verdicts[id], sent[id]), holders[id]) for id in job_ids}
