"""The journal's tables, and the conversion of a judged response to rows.

This is a stored format: every later release must open each released version of it.
"""

import json
import math
from collections import Counter
from hashlib import sha256
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    inspect,
)
from sqlalchemy.schema import CreateColumn

from ldai._background.judged_response import JudgedResponse
from ldai._json import to_data
from ldai._storage import dump_result, dump_sample, load_result
from ldai._values import escape_control_characters
from ldai.models import JudgeResult

FORMAT_VERSION = 2

# PostgreSQL refuses to index a value of more than 2,704 bytes.
_MAX_KEY_LENGTH = 512
# Marks the columns that version 1 lacks, and those that hold users' data.
_V2 = {"since_version": 2}
_PRIVATE = {"is_private": True}

type RowValues = dict[str, Any]

metadata = MetaData()

schema = Table("ldai_schema", metadata, Column("version", Integer, primary_key=True))

responses = Table(
    "ldai_responses",
    metadata,
    Column("id", Text, primary_key=True),
    Column("time", Double, nullable=False, index=True),
    Column("run_id", Text, index=True),
    Column("config_key", Text),
    Column("variation_key", Text),
    Column("model", Text),
    Column("provider", Text),
    Column("context_key", Text, info=_PRIVATE),
    # The space-separated hashes of the context keys that `forget` finds this row by.
    Column("people", Text, nullable=False, info=_PRIVATE),
    # JSON, whose escapes can hold what a text column refuses, such as a NUL.
    Column("sample", Text, nullable=False, info=_PRIVATE),
    # NULL if `sample` has the flattened text of version 1.
    Column("sample_version", Integer, info=_V2),
    Column("config_version", BigInteger, index=True, info=_V2),
    Column("session_id", Text, index=True, info=_V2 | _PRIVATE),
)

results = Table(
    "ldai_results",
    metadata,
    Column("response_id", Text, primary_key=True),
    Column("judge", Text, primary_key=True),
    # These two repeat the response's values, so that one index can rank a period's results.
    Column("time", Double, nullable=False),
    Column("config_key", Text),
    Column("model", Text),
    Column("provider", Text),
    Column("score", Double),
    # The oriented score: `score`, or `1 - score` if lower is better.
    Column("merit", Double),
    Column("lower_is_better", Boolean, nullable=False),
    Column("result", Text, nullable=False, info=_PRIVATE),
    Column("judge_fingerprint", Text, info=_V2),
    Column("threshold", Double, info=_V2),
    Index("ix_ldai_results_worst", "time", "merit", "judge", "config_key", "response_id"),
)

# The unrendered rubric behind each fingerprint, as a JSON string. It holds no user's text.
rubrics = Table(
    "ldai_rubrics",
    metadata,
    Column("judge_fingerprint", Text, primary_key=True),
    Column("rubric", Text, nullable=False),
)

# Keyed by run, since feedback can arrive before the run's response has been judged.
feedback = Table(
    "ldai_feedback",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("time", Double, nullable=False, index=True),
    Column("kind", Text, nullable=False, index=True),
    # A JSON string.
    Column("comment", Text, info=_PRIVATE),
)

# Each image or file is stored once, however many turns of a conversation repeat it.
media = Table(
    "ldai_media",
    metadata,
    Column("hash", Text, primary_key=True),
    Column("data", LargeBinary, nullable=False, info=_PRIVATE),
)

media_references = Table(
    "ldai_media_references",
    metadata,
    Column("response_id", Text, primary_key=True),
    Column("hash", Text, primary_key=True, index=True),
)

# One row for each score of a job. It holds no text, so `forget` leaves it.
claims = Table(
    "ldai_claims",
    metadata,
    Column("response_id", Text, primary_key=True),
    Column("judge", Text, primary_key=True),
    Column("time", Double, nullable=False, index=True),
    # The delivery that is sending the score to LaunchDarkly, or NULL once it has been sent.
    Column("holder", Text),
)

# A tombstone for each forgotten key's hash, so that no process writes what it still had queued.
forgotten = Table(
    "ldai_forgotten",
    metadata,
    Column("person", Text, primary_key=True),
    Column("time", Double, nullable=False),
)


def upgrade_tables(connection: Connection) -> None:
    """Create the tables, or add what version 1 lacks. Existing rows stay as they are."""
    existing_names = inspect(connection).get_table_names()
    for table in metadata.tables.values():
        if table.name in existing_names:
            for column in table.columns:
                if "since_version" in column.info:
                    definition = CreateColumn(column).compile(connection)
                    connection.exec_driver_sql(f"ALTER TABLE {table.name} ADD {definition}")
            for index in table.indexes:
                index.create(connection, checkfirst=True)
        else:
            table.create(connection)
    connection.execute(schema.delete())
    connection.execute(schema.insert().values(version=FORMAT_VERSION))


class ResponseRows(NamedTuple):
    """The rows of one response. `is_sent` means that LaunchDarkly has accepted a job's scores."""

    response: RowValues
    results: list[RowValues]
    media: dict[str, bytes]
    rubrics: dict[str, str]
    is_sent: bool

    @property
    def scored_judges(self) -> set[str]:
        """The judges that gave a score."""
        return {result["judge"] for result in self.results if result["score"] is not None}


encode_json = json.JSONEncoder(separators=(",", ":"), default=to_data).encode


def build_rows(response: JudgedResponse, is_sent: bool = False) -> ResponseRows:
    """Convert `response` to rows."""
    media_by_hash: dict[str, bytes] = {}
    names = ("run_id", "config_key", "variation_key", "model", "provider", "context_key")
    row: RowValues = {name: encode_key(getattr(response, name)) for name in (*names, "session_id")}
    version = response.config_version
    row |= {
        "id": response.id,
        "time": response.time.timestamp(),
        "people": " ".join(sorted(get_subject_hashes(response))),
        "sample": encode_json(dump_sample(response.sample, media_by_hash)),
        "sample_version": FORMAT_VERSION,
        "config_version": version if isinstance(version, int) and abs(version) < 2**63 else None,
    }
    result_rows, key_counts, rubric_by_fingerprint = [], Counter[str](), {}
    for criterion, result in zip(response.criteria, response.results, strict=True):
        key = escape_control_characters(criterion.key)
        key_counts[key] += 1
        model, provider = criterion.served_by or (None, None)
        score = result.score if result.success and criterion.returns_scores else None
        # A result that was built by hand can have any score.
        score = float(score) if score is not None and 0 <= score <= 1 else None
        lower_is_better = bool(result.lower_is_better or criterion.lower_is_better)
        rubric = getattr(getattr(criterion, "config", None), "rubric_source", None)
        if (
            rubric
            and result.judge_fingerprint
            and result.judge_fingerprint == criterion.judge_fingerprint
        ):
            rubric_by_fingerprint[result.judge_fingerprint] = rubric
        result_rows.append(
            {
                "response_id": response.id,
                "judge": key if key_counts[key] == 1 else f"{key} #{key_counts[key]}",
                "time": row["time"],
                "config_key": row["config_key"],
                "model": encode_key(model),
                "provider": encode_key(provider),
                "score": score,
                "merit": 1 - score if score is not None and lower_is_better else score,
                "lower_is_better": lower_is_better,
                "result": encode_json(dump_result(result)),
                "judge_fingerprint": result.judge_fingerprint,
                "threshold": result.threshold,
            }
        )
    return ResponseRows(row, result_rows, media_by_hash, rubric_by_fingerprint, is_sent)


def decode_result(text: str) -> JudgeResult:
    """Load the `result` column."""
    return load_result(_normalize_result(json.loads(text)))


def _normalize_result(fields: dict[str, Any]) -> dict[str, Any]:
    """Repair what an application's own results can hold, since one row must not fail a query."""
    for name in ("reasoning", "error_message", "value"):
        value: Any = fields.get(name)
        is_number = name == "value" and type(value) in (int, float) and abs(value) < math.inf
        if not (value is None or type(value) is str or is_number):
            fields[name] = encode_json(value)
    for name, maximum in (("score", 1), ("threshold", 1), ("duration_ms", 1e15)):
        if not (type(value := fields.get(name)) in (int, float) and 0 <= value <= maximum):
            fields[name] = None
    for part in fields.get("parts", ()):
        _normalize_result(part)
    return fields


def get_subject_hashes(response: JudgedResponse) -> set[str]:
    """Hash the context's fully qualified key, and each of its `KEY` and `KIND:KEY` names."""
    keys = response.context_keys
    names = {response.context_key, *keys.values(), *(f"{kind}:{keys[kind]}" for kind in keys)}
    return set(map(hash_context_key, filter(None, names)))


def hash_context_key(key: str) -> str:
    """Return the hash that stands for `key` in the `people` and `person` columns."""
    return sha256(key.encode(errors="surrogatepass")).hexdigest()[:24]


def encode_key(value: object) -> str | None:
    """Return `value` in a form that any database can store and index. It may be untrusted."""
    if value is None or value == "":
        return None
    text = escape_control_characters(str(value))
    if len(text) > _MAX_KEY_LENGTH:
        return f"{text[:_MAX_KEY_LENGTH]}...{hash_context_key(text)}"
    return text
