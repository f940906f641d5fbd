"""The lines of a results file in format version 3."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Final, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import PydanticSerializationError

from ldai._json import to_json
from ldai._messages.sample import Sample
from ldai.errors import DataError
from ldai.models import Direction, ToolCall
lazy from ldai._storage import dump_sample, get_media_hashes, load_sample

FORMAT_VERSION: Final = 3

_EXCERPT_LENGTH = 1000
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Count = Annotated[int, Field(ge=0, lt=10**15)]
_Amount = Annotated[float, Field(ge=0, lt=1e18)]
_Strings = Annotated[tuple[str, ...], Field(strict=False)]
_ToolCalls = Annotated[tuple[ToolCall, ...], Field(strict=False)]


class Series(NamedTuple):
    """One judge on one model, in one variant or for one candidate. A check has no model."""

    judge: str
    model: str | None = None
    variant: str | None = None

    def __str__(self) -> str:
        return " / ".join(filter(None, self))


@dataclass(frozen=True, slots=True)
class Label:
    """One annotator's rating of one response.

    Attributes:
        value: From 0 (bad) to 1 (good), whatever the judge's direction.
        annotator: The annotator's name, or else the column or file that holds the label.
        judge: The key of the judge whose question it answers, or `None` if it is unbound.
        note: The annotator's comment.
        column: The column that it was read from.
    """

    value: _Fraction
    annotator: str = ""
    judge: str | None = None
    note: str | None = None
    column: str = ""


def build_labels(
    values: Iterable[float | None], column: str = "", judge: str | None = None
) -> tuple[Label, ...]:
    """Convert positional values to labels, whose annotators are named by column and index."""
    return tuple(
        Label(value, f"{column}[{index}]" if index else column, judge, None, column)
        for index, value in enumerate(values)
        if value is not None
    )


@dataclass(frozen=True, slots=True)
class Generation:
    """The usage, cost and latency of one generated response.

    Attributes:
        failed: Whether generation failed. The record's `error_message` has the reason.
        side: The index of the candidate that generated it. Candidate 0 is the baseline.
        model: The generating model as `ROUTE:NAME`, if it is known.
        request_hash: The response's cache key, or `None` if it is never reused.
        service_tier: The service tier that the provider reported.
    """

    input_tokens: _Count | None = None
    output_tokens: _Count | None = None
    cost_usd: _Amount | None = None
    duration_ms: _Amount | None = None
    failed: bool = False
    cached_tokens: _Count = 0
    cache_write_tokens: _Count = 0
    side: _Count = 0
    model: str | None = None
    request_hash: str | None = None
    service_tier: str | None = None


@dataclass(frozen=True, slots=True)
class RunMetadata:
    """The state and settings of a run. `Results` documents the fields."""

    planned_rows: _Count | None = None
    stopped: str | None = None
    sides: tuple[str, ...] = ()
    stopped_early: bool = False
    subset_of: _Count | None = None
    trials: _Count = 1
    series: tuple[Series, ...] = ()
    rubrics: tuple[tuple[Series, str], ...] = ()
    gate_settings: Mapping[str, Any] = field(default_factory=dict)
    legacy_hashes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


class _Line(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    version: Literal[1, 2, 3] = FORMAT_VERSION
    # The bytes of media files by hash. `LineWriter` writes each file on only one line.
    media: Any = Field(default=None, exclude=True, repr=False)

    def to_line(self) -> bytes:
        """Serialize to one line of JSON."""
        try:
            return format_line(self.__pydantic_serializer__.to_json(self))
        except PydanticSerializationError:  # A lone surrogate, which JSON logs do contain.
            return format_line(to_json(self.model_dump()).encode(errors="replace"))


def format_line(data: bytes) -> bytes:
    """End JSON with a newline, and escape the characters that `str.splitlines` splits at."""
    if not data.isascii():
        for line_break in "\x85\u2028\u2029":
            data = data.replace(line_break.encode(), b"\\u%04x" % ord(line_break))
    return data + b"\n"


class Record(_Line):
    """One criterion's result for one response. docs/batch.md describes the fields."""

    row: Annotated[_Count, Field(ge=1)]
    id: str | None = None
    judge: str
    model: str | None = None
    variant: str | None = None
    trial: _Count = 0
    repeat: _Count = 0

    score: _Fraction | None
    value: int | float | str | None = None
    reasoning: str | None = None
    not_applicable: bool = False
    error_kind: str | None = None
    error_cause: str | None = None
    error_message: str | None = None
    threshold: _Fraction | None = None
    lower_is_better: bool = False
    direction: Direction = "declared"
    judge_fingerprint: str | None = None

    label: _Fraction | None = None
    labels: Annotated[tuple[_Fraction | None, ...], Field(strict=False)] = ()
    annotations: Annotated[tuple[Label, ...], Field(strict=False)] = ()

    input_tokens: _Count | None = None
    output_tokens: _Count | None = None
    cached_tokens: _Count = 0
    cache_write_tokens: _Count = 0
    service_tier: str | None = None
    cost_usd: _Amount | None = None
    duration_ms: _Amount | None = None
    generation: Generation | None = None
    time: _Amount | None = None

    input: str
    output: str
    expected: str | _Strings | None = None
    documents: _Strings = ()
    tool_calls: _ToolCalls = ()
    structure: dict[str, Any] | None = Field(default=None, repr=False)
    columns: dict[str, Any] = Field(default_factory=dict)
    cluster: str | None = None
    is_partial: bool = False

    input_hash: str = ""
    question_hash: str = ""
    row_hash: str = ""
    variables_hash: str | None = None
    judge_hash: str | None = None

    run: RunMetadata | None = Field(default=None, exclude=True, repr=False)

    @classmethod
    def from_sample(cls, sample: Sample, **fields: Any) -> Record:
        """Create a record of `sample`. `fields` are the others, such as `row`, `judge`, `score`."""
        return cls(**dump_sample_fields(sample) | fields)

    @property
    def sample(self) -> Sample:
        """What the criterion scored, with the row's columns as its variables."""
        fields = {"input": self.input, "output": self.output, "documents": self.documents or None}
        fields |= self.structure or {}
        has_media = all(media_hash in (self.media or ()) for media_hash in self.media_hashes)
        try:
            return load_sample(
                {**fields, "expected": self.expected, "variables": self.columns},
                self.media if has_media else None,
            )
        except ValueError as error:
            raise DataError(f"the record of row {self.row} is invalid: {error}") from None

    @property
    def media_hashes(self) -> list[str]:
        """The hashes of the media files in its sample."""
        return get_media_hashes(self.structure) if self.structure else []

    @property
    def series(self) -> Series:
        """The judge, model and variant of this result."""
        return Series(self.judge, self.model, self.variant)

    @property
    def is_excerpt(self) -> bool:
        """Whether `input` or `output` is truncated, which is possible only if `is_partial`."""
        return self.is_partial and max(len(self.input), len(self.output)) > _EXCERPT_LENGTH

    @property
    def output_length(self) -> int | None:
        """The response's character count, or `None` if it is missing or truncated."""
        is_truncated = self.is_partial and len(self.output) > _EXCERPT_LENGTH
        is_missing = self.generation is not None and self.generation.failed
        return None if is_truncated or is_missing else len(self.output)

    def set_labels(self, annotations: tuple[Label, ...]) -> None:
        """Set `annotations`, and the `labels` and mean `label` that derive from them."""
        self.annotations = annotations
        self.labels = values = tuple(annotation.value for annotation in annotations)
        self.label = math.fsum(values) / len(values) if values else None


def dump_sample_fields(sample: Sample) -> dict[str, Any]:
    """Return the fields of a `Record` that hold its sample.

    `structure` is the stored form of the sample, less what other fields hold. It is `None` if the
    texts alone describe the sample.
    """
    media: dict[str, bytes] = {}
    structure = None
    has_empty_documents = sample.has_documents and not sample.documents
    if not sample.is_string_pair or sample.expected_tools is not None or has_empty_documents:
        stored = dump_sample(sample, media)
        omitted = ("expected", "variables", "" if has_empty_documents else "documents")
        structure = {name: value for name, value in stored.items() if name not in omitted}
    return {
        "input": sample.input,
        "output": sample.output,
        "expected": sample.expected,
        "documents": sample.documents,
        "tool_calls": sample.tool_calls,
        "structure": structure,
        "media": media or None,
    }


@dataclass(frozen=True, slots=True)
class GeneratedResponse:
    """A generated response, as it is stored until it has been scored."""

    output: str
    generation: Generation
    documents: tuple[str, ...] = ()
    structure: dict[str, Any] | None = None
    columns: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class BatchState:
    """The state of a provider's batch job. A `state` of `None` deletes the earlier one."""

    name: str
    state: dict[str, Any] | None


class CheckpointRecord(_Line):
    """A line with the state of an unfinished run. A finished run's file has none.

    Attributes:
        unfinished: Written before the first call, so that it is there even after SIGKILL.
        response: A generated response whose records have not been written yet.
        batch: The state of a provider's batch job.
    """

    unfinished: RunMetadata | None = None
    response: GeneratedResponse | None = None
    batch: BatchState | None = None

    @property
    def media_hashes(self) -> list[str]:
        """The hashes of the media files in its response's sample."""
        return get_media_hashes((self.response and self.response.structure) or {})
