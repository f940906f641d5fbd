"""The SQL statements that change a journal."""

from collections.abc import Collection, Sequence
from itertools import batched
from time import time

from sqlalchemy import ColumnElement, Connection, delete, exists, func, or_, select

from ldai.journal._database import FORGET_TIMEOUT_SECONDS, Database
from ldai.journal._schema import (
    ResponseRows,
    RowValues,
    claims,
    encode_json,
    feedback,
    forgotten,
    media,
    media_references,
    responses,
    results,
    rubrics,
)

_EXPIRY_BATCH_SIZE = 2000
_MAX_OR_TERMS = 200  # SQLite limits the depth of an expression.

_IS_UNREFERENCED = ~exists().where(media_references.c.hash == media.c.hash)


def save_responses(
    database: Database, connection: Connection, batch: Sequence[ResponseRows], cutoff: float
) -> None:
    """Write responses newer than `cutoff`. A repeat only adds results and replaces failures."""
    # In the same order in every process, so that two writers cannot deadlock.
    batch = sorted(batch, key=lambda rows: rows.response["id"])
    # Past the cutoff, a response's tombstone may have expired too.
    storable = [r for r in _apply_tombstones(connection, batch) if r.response["time"] >= cutoff]
    media_by_hash = {hash: data for rows in storable for hash, data in rows.media.items()}
    if media_by_hash:
        for hash in connection.scalars(select(media.c.hash).where(media.c.hash.in_(media_by_hash))):
            del media_by_hash[hash]
    references = [{"response_id": r.response["id"], "hash": h} for r in storable for h in r.media]
    rubric_items = sorted({item for rows in storable for item in rows.rubrics.items()})
    for table, values in (
        (responses, [rows.response for rows in storable]),
        (media, [{"hash": hash, "data": media_by_hash[hash]} for hash in sorted(media_by_hash)]),
        (media_references, references),
        (rubrics, [{"judge_fingerprint": f, "rubric": encode_json(r)} for f, r in rubric_items]),
    ):
        if values:
            connection.execute(database.build_insert(table).on_conflict_do_nothing(), values)
    if result_rows := [result for rows in storable for result in rows.results]:
        insert = database.build_insert(results)
        new_values = {c.name: insert.excluded[c.name] for c in results.c if not c.primary_key}
        insert = insert.on_conflict_do_update(
            index_elements=results.primary_key, set_=new_values, where=results.c.score.is_(None)
        )
        connection.execute(insert, result_rows)
    sent_claims = [
        claim
        for rows in batch
        if rows.is_sent
        for claim in build_claim_rows(rows.response["id"], rows.scored_judges, None)
    ]
    if sent_claims:
        insert = database.build_insert(claims).on_conflict_do_update(
            index_elements=claims.primary_key, set_={"holder": None}
        )
        connection.execute(insert, sent_claims)


def _apply_tombstones(connection: Connection, batch: Sequence[ResponseRows]) -> list[ResponseRows]:
    earliest = min(rows.response["time"] for rows in batch)
    query = select(forgotten.c.person, forgotten.c.time).where(forgotten.c.time >= earliest)
    forget_times = {row.person: row.time for row in connection.execute(query)}
    return [
        rows
        for rows in batch
        if all(
            forget_times.get(subject_hash, -1) < rows.response["time"]
            for subject_hash in rows.response["people"].split()
        )
    ]


def save_feedback(database: Database, connection: Connection, rows: Sequence[RowValues]) -> None:
    """Write feedback rows, except for runs that already have one."""
    last_forget_time = connection.scalar(select(func.max(forgotten.c.time))) or 0
    rows = sorted(rows, key=lambda row: row["run_id"])
    connection.execute(database.build_insert(feedback).on_conflict_do_nothing(), rows)
    if any(row["time"] <= last_forget_time for row in rows):  # It was queued during a `forget`.
        _erase_unattributed_comments(connection, last_forget_time)


def _erase_unattributed_comments(connection: Connection, until: float) -> None:
    """Erase comments on runs with no stored response, since their author cannot be determined."""
    has_response = exists().where(responses.c.run_id == feedback.c.run_id)
    conditions = feedback.c.comment.is_not(None), feedback.c.time <= until, ~has_response
    connection.execute(feedback.update().where(*conditions).values(comment=None))


def build_claim_rows(job_id: str, judges: set[str], holder: str | None) -> list[RowValues]:
    """Return a claim for each judge. A `holder` of `None` marks the score as sent."""
    shared = {"response_id": job_id, "time": time(), "holder": holder}
    return [{**shared, "judge": judge} for judge in sorted(judges)]


def forget_subjects(database: Database, subject_hashes: Collection[str]) -> int:
    """Erase the responses of these context keys, and return how many there were."""
    # The tombstones go first, so that no other writer adds a row after the deletion.
    with database.write(FORGET_TIMEOUT_SECONDS) as connection:
        database.wait_for_writers(connection)
        now = time()
        insert = database.build_insert(forgotten).on_conflict_do_update(
            index_elements=forgotten.primary_key, set_={"time": now}
        )
        connection.execute(insert, [{"person": hash, "time": now} for hash in subject_hashes])
    deleted_count = 0
    for hashes in batched(sorted(subject_hashes), _MAX_OR_TERMS, strict=False):
        with database.write(FORGET_TIMEOUT_SECONDS) as connection:
            condition = or_(*map(responses.c.people.contains, hashes))
            deleted_count += _delete_responses(connection, condition)
    with database.write(FORGET_TIMEOUT_SECONDS) as connection:
        _delete_unreferenced_media(database, connection)
        _erase_unattributed_comments(connection, now)
    database.erase_deleted_rows()
    return deleted_count


def delete_expired(database: Database, cutoff: float) -> bool:
    """Delete one batch of the rows older than `cutoff`, and return whether there may be more."""
    has_more = False
    with database.write() as connection:
        for key in (responses.c.id, claims.c.response_id, feedback.c.run_id):
            query = select(key).where(key.table.c.time < cutoff).limit(_EXPIRY_BATCH_SIZE)
            if ids := list(connection.scalars(query)):
                has_more |= len(ids) == _EXPIRY_BATCH_SIZE
                if key.table is responses:
                    _delete_responses(connection, key.in_(ids))
                else:
                    connection.execute(delete(key.table).where(key.in_(ids)))
        connection.execute(delete(forgotten).where(forgotten.c.time < cutoff))
    if not has_more:
        with database.write() as connection:
            _delete_unreferenced_media(database, connection)
    return has_more


def _delete_responses(connection: Connection, condition: ColumnElement[bool]) -> int:
    ids, run_ids = (select(c).where(condition) for c in (responses.c.id, responses.c.run_id))
    for table in (results, media_references):
        connection.execute(delete(table).where(table.c.response_id.in_(ids)))
    connection.execute(delete(feedback).where(feedback.c.run_id.in_(run_ids)))
    return connection.execute(delete(responses).where(condition)).rowcount


def _delete_unreferenced_media(database: Database, connection: Connection) -> None:
    if connection.scalar(select(media.c.hash).where(_IS_UNREFERENCED).limit(1)):
        database.wait_for_writers(connection)  # One may be adding a reference.
        connection.execute(delete(media).where(_IS_UNREFERENCED))
