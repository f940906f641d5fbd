"""The queries behind `Journal.find_responses` and `ldai report`.

The database filters and ranks, so memory use does not grow with the journal's size.
"""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import batched, groupby
from operator import itemgetter
from time import time
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Select, false, func, null, or_, select

from ldai._messages.sample import Sample
from ldai._storage import get_media_hashes, load_sample, migrate_sample
from ldai.errors import DataError
from ldai.journal._database import Database
from ldai.journal._schema import (
    FORMAT_VERSION,
    decode_result,
    encode_key,
    feedback,
    hash_context_key,
    media,
    responses,
    results,
    rubrics,
)
from ldai.models import JudgeResult, ModelRef, ToolCall

MAX_WORST = 10_000

_FETCH_SIZE = 200
# In the order of the fields of `StoredResponse`
_METADATA_COLUMNS = (
    *("id", "time", "run_id", "config_key", "variation_key", "config_version", "model"),
    *("provider", "context_key", "session_id"),
)
_RESULT_COLUMN_COUNT = 6
_SECONDS_PER_UNIT = frozendict(s=1, m=60, h=3600, d=86_400, w=604_800)

type TimeSpec = str | datetime | timedelta
"""An age such as `"24h"` or a `timedelta`, or a time, which is in UTC unless it has an offset."""


class StoredJudge(NamedTuple):
    """The criterion of a stored result.

    Attributes:
        key: Its key. A second criterion with the same key has ` #2` appended.
        served_by: The model and the provider that it called, or empty strings.
    """

    key: str
    served_by: ModelRef


@dataclass(frozen=True)
class StoredResponse:
    """A response in a journal. `JudgedResponse` describes the attributes that are not listed here.

    Attributes:
        judges: The criterion of each result.
        feedback: `"positive"` or `"negative"`, if the user gave feedback on the run.
        feedback_comment: The user's comment.
    """

    id: str
    time: datetime
    run_id: str | None
    config_key: str | None
    variation_key: str | None
    config_version: int | None
    model: str | None
    provider: str | None
    context_key: str | None
    session_id: str | None
    feedback: str | None
    feedback_comment: str | None = field(repr=False)
    sample: Sample = field(repr=False)
    results: Sequence[JudgeResult] = field(repr=False)
    judges: Sequence[StoredJudge]


@dataclass(frozen=True)
class ResponseFilter:
    """Selects results. Times are in Unix seconds, and an empty sequence matches everything."""

    since: float | None = None
    until: float | None = None
    judges: Sequence[str] = ()
    configs: Sequence[str] = ()
    variations: Sequence[str] = ()
    config_versions: Sequence[int] = ()
    sessions: Sequence[str] = ()
    context_keys: Sequence[str] = ()
    feedback: str | None = None
    worst: int | None = None


def build_filter(
    name_prefix: str, since: TimeSpec | None, until: TimeSpec | None, **fields: Any
) -> ResponseFilter:
    """Validate a query's arguments. An error names each with `name_prefix`, such as `--`."""
    criteria = ResponseFilter(
        _parse_time(f"{name_prefix}since", since),
        _parse_time(f"{name_prefix}until", until),
        **fields,
    )
    if None not in (criteria.since, criteria.until) and criteria.since >= criteria.until:  # type: ignore[operator]
        raise DataError(
            f"{name_prefix}since must be earlier than {name_prefix}until, got {since} and {until}"
        )
    if criteria.worst is not None and not 1 <= criteria.worst <= MAX_WORST:
        raise DataError(f"{name_prefix}worst must be from 1 to {MAX_WORST:,}, got {criteria.worst}")
    if criteria.feedback is not None:
        kind = parse_feedback_kind(f"{name_prefix}feedback", criteria.feedback)
        return copy.replace(criteria, feedback=kind)
    return criteria


def parse_feedback_kind(name: str, kind: object) -> str:
    """Return `"positive"` or `"negative"`, for that string or a `FeedbackKind`."""
    value = str(getattr(kind, "value", kind)).strip().casefold()
    if value not in ("positive", "negative"):
        raise DataError(f"{name} must be 'positive' or 'negative', got {kind!r:.40}")
    return value


def _parse_time(name: str, value: TimeSpec | None) -> float | None:
    if value is None:
        return None
    if isinstance(value, timedelta):
        return time() - value.total_seconds()
    if not isinstance(value, datetime):
        text = str(value).strip()
        if age := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text):
            return time() - float(age[1]) * _SECONDS_PER_UNIT[age[2]]
        try:
            value = datetime.fromisoformat(text)
        except ValueError:
            raise DataError(
                f"{name} takes an age such as 30m, 24h or 7d, or a time such as 2027-01-04 or "
                f"2027-01-04T09:00, got {text!r:.40}"
            ) from None
    return value.replace(tzinfo=value.tzinfo or UTC).timestamp()


class JournalReader:
    """Reads a journal of any released version, and changes nothing in it.

    Args:
        database: The journal's database.
        loads_media: Whether samples get the bytes of their images and files.
    """

    def __init__(self, database: Database, loads_media: bool = True) -> None:
        self._database = database
        self.name = database.name
        self._loads_media = loads_media
        self._responses: Any = responses
        self._feedback: Any = feedback
        self._is_version_1 = database.get_version() < FORMAT_VERSION
        if self._is_version_1:  # Read what is missing as NULL.
            columns = (_as_null(c) if "since_version" in c.info else c for c in responses.c)
            self._responses = select(*columns).subquery()
            self._feedback = select(*map(_as_null, feedback.c)).where(false()).subquery()

    def find_responses(self, criteria: ResponseFilter) -> Iterator[StoredResponse]:
        """Yield the responses that have a matching result, oldest first, with those results.

        With `criteria.worst`, yield that many with all their results, ranked by their worst
        matching score and then newest first. A failure has no score, so it ranks nothing.
        """
        query = self._select_responses()
        if criteria.worst is None:
            query = query.where(*self._build_conditions(criteria))
            yield from self._fetch_responses(query.order_by(results.c.time, results.c.response_id))
            return
        for ids in batched(self._rank_worst(criteria, criteria.worst), _FETCH_SIZE, strict=False):
            page = query.where(results.c.response_id.in_(ids)).order_by(results.c.response_id)
            yield from sorted(
                self._fetch_responses(page), key=lambda response: ids.index(response.id)
            )

    def list_keys(
        self, criteria: ResponseFilter, column: Literal["judge", "config_key"]
    ) -> list[str]:
        """Return the distinct values of `column` among the matching results."""
        query = select(results.c[column]).where(*self._build_conditions(criteria)).distinct()
        with self._database.read() as connection:
            return sorted(filter(None, connection.scalars(query)))

    def read_rubrics(self) -> dict[str, str]:
        """Return the unrendered rubric of each judge fingerprint."""
        if self._is_version_1:
            return {}
        with self._database.read() as connection:
            return {key: json.loads(text) for key, text in connection.execute(select(rubrics))}

    def get_newest_time(self) -> datetime | None:
        """Return the time of the newest response, if there is one."""
        with self._database.read() as connection:
            newest = connection.scalar(select(func.max(responses.c.time)))
        return None if newest is None else datetime.fromtimestamp(newest, UTC)

    def _rank_worst(self, criteria: ResponseFilter, count: int) -> list[str]:
        ranking = (
            select(results.c.response_id)
            .where(*self._build_conditions(criteria), results.c.merit.is_not(None))
            .order_by(results.c.merit, results.c.time.desc())
        )
        limit = count * 4  # A response is in the ranking once for each of its judges.
        with self._database.read() as connection:
            while True:
                ranked_ids = list(connection.scalars(ranking.limit(limit)))
                ids = list(dict.fromkeys(ranked_ids))[:count]
                if len(ids) == count or len(ranked_ids) < limit:
                    return ids
                limit *= 4

    def _select_responses(self) -> Select[Any]:
        """Select what `_load_response` unpacks, with one row for each result."""
        response, result, rating = self._responses.c, results.c, self._feedback.c
        return (
            select(
                *(response[name] for name in _METADATA_COLUMNS),
                *(rating.kind, rating.comment, response.sample, response.sample_version),
                *(result.judge, result.model, result.provider),
                *(result.lower_is_better, result.score, result.result),
            )
            .join_from(results, self._responses, result.response_id == response.id)
            .outerjoin(self._feedback, rating.run_id == response.run_id)
        )

    def _build_conditions(self, criteria: ResponseFilter) -> Iterator[ColumnElement[bool]]:
        if criteria.since is not None:
            yield results.c.time >= criteria.since
        if criteria.until is not None:
            yield results.c.time < criteria.until
        if criteria.judges:
            yield results.c.judge.in_(criteria.judges)
        if criteria.configs:
            yield results.c.config_key.in_(criteria.configs)
        response, rating = self._responses.alias().c, self._feedback.alias().c
        conditions = []
        if criteria.variations:
            conditions.append(response.variation_key.in_(criteria.variations))
        if criteria.config_versions:
            conditions.append(response.config_version.in_(criteria.config_versions))
        if criteria.sessions:
            conditions.append(response.session_id.in_(list(map(encode_key, criteria.sessions))))
        if criteria.context_keys:
            hashes = map(hash_context_key, criteria.context_keys)
            conditions.append(or_(*map(response.people.contains, hashes)))
        if criteria.feedback:
            rated_runs = select(rating.run_id).where(rating.kind == criteria.feedback)
            conditions.append(response.run_id.in_(rated_runs))
        if conditions:
            yield results.c.response_id.in_(select(response.id).where(*conditions))

    def _fetch_responses(self, query: Select[Any]) -> Iterator[StoredResponse]:
        with self._database.read() as connection:
            rows = connection.execute(query.execution_options(yield_per=_FETCH_SIZE))
            for _, group in groupby(rows, key=itemgetter(0)):
                yield self._load_response(connection, list(group))

    def _load_response(self, connection: Connection, rows: Sequence[Row[Any]]) -> StoredResponse:
        # By position, since reading a row's attributes takes as long as parsing its JSON.
        id, timestamp, *metadata, comment, sample, sample_version = rows[0][:-_RESULT_COLUMN_COUNT]
        judges, judge_results = [], []
        for key, model, provider, lower_is_better, score, text in sorted(
            row[-_RESULT_COLUMN_COUNT:] for row in rows
        ):
            result = decode_result(text)
            result.score = score
            if lower_is_better:  # Version 1 has the direction only in this column.
                result.lower_is_better, result.direction = True, "declared"
            judge_results.append(result)
            judges.append(StoredJudge(key, ModelRef(model or "", provider or "")))
        values: list[Any] = [id, datetime.fromtimestamp(timestamp, UTC), *metadata]
        values.append(comment and json.loads(comment))
        values += self._load_sample(connection, sample, sample_version), judge_results, judges
        return StoredResponse(*values)

    def _load_sample(self, connection: Connection, text: str, version: int | None) -> Sample:
        fields = json.loads(text)
        if version is None:
            calls = [ToolCall(**call) for call in fields.pop("tool_calls", ())]
            return migrate_sample(**fields, tool_calls=calls)
        if self._loads_media and '"sha256"' in text and (hashes := get_media_hashes(fields)):
            query = select(media.c.hash, media.c.data).where(media.c.hash.in_(hashes))
            media_by_hash = {hash: bytes(data) for hash, data in connection.execute(query)}
            if len(media_by_hash) == len(hashes):  # Otherwise the row has just been deleted.
                return load_sample(fields, media_by_hash)
        return load_sample(fields, None)


def _as_null(column: ColumnElement[Any]) -> ColumnElement[Any]:
    return null().cast(column.type).label(column.name)


def to_sequence[T](value: T | Iterable[T] | None) -> Sequence[T]:
    """Return the values of a filter that takes one value or several."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]
