"""The results of a run: an index of scores in memory, and the records in a temporary file."""

import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

lazy import pandas  # type: ignore[import-untyped]

from ldai.batch._records import Generation, Label, Record, RunMetadata, Series, build_labels
from ldai.batch._results_file import parse_record, scan_lines
from ldai.errors import DataError
from ldai.models import DEFAULT_THRESHOLD, Direction, meets_threshold

__all__ = ["Generation", "Record", "RecordEntry", "Results", "Series", "load_results"]

_MAX_MEMORY_BYTES = 8 * 2**20
_INTERRUPTED = "It was interrupted, or is still running."
_NESTED_OR_INTERNAL_FIELDS = {
    *("version", "columns", "generation", "annotations", "structure", "is_partial"),
    *(name for name in Record.model_fields if name.endswith("_hash")),
}

get_sort_key = attrgetter("row", "trial", "repeat")
"""The order of the entries of a series."""


@dataclass(slots=True)
class RecordEntry:
    """A record without its texts. `offset` locates the whole record in a `RecordBuffer`."""

    offset: int
    row: int
    trial: int
    repeat: int
    id: str | None
    cluster: str | None
    time: float | None
    score: float | None
    not_applicable: bool
    error_cause: str | None
    threshold: float | None
    lower_is_better: bool
    direction: Direction
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int
    cache_write_tokens: int
    cost_usd: float | None
    duration_ms: float | None
    generation: Generation | None
    output_length: int | None
    input_hash: str
    row_hash: str
    question_hash: str
    judge_hash: str | None
    judge_fingerprint: str | None
    annotations: tuple[Label, ...]

    @property
    def passed(self) -> bool | None:
        """Whether the score meets the threshold, or `None` without a score or a known direction."""
        if self.score is None or self.direction == "suspect":
            return None
        threshold = DEFAULT_THRESHOLD if self.threshold is None else self.threshold
        return meets_threshold(self.score, threshold, self.lower_is_better)


_get_entry_fields = attrgetter(*list(RecordEntry.__dataclass_fields__)[1:])


def _build_entry(record: Record, offset: int) -> RecordEntry:
    entry = RecordEntry(offset, *_get_entry_fields(record))
    entry.question_hash = entry.question_hash or entry.input_hash
    entry.judge_hash = entry.judge_hash and sys.intern(entry.judge_hash)
    entry.judge_fingerprint = entry.judge_fingerprint and sys.intern(entry.judge_fingerprint)
    if not entry.annotations and record.label is not None:
        entry.annotations = build_labels(record.labels or (record.label,))
    return entry


class RecordBuffer(Mapping[str, bytes]):
    """A private, unnamed copy of records, which no later run can change.

    As a mapping, it gives the bytes of their media by hash.
    """

    def __init__(self) -> None:
        # Each random read fills the buffer, whose default size is 128 KB.
        self._file = SpooledTemporaryFile(_MAX_MEMORY_BYTES, buffering=8192)  # noqa: SIM115
        self._lock = threading.Lock()
        self._size = 0
        self._is_at_end = True
        self._media_spans: dict[str, tuple[int, int]] = {}
        self._media_hashes: dict[int, list[str]] = {}
        weakref.finalize(self, self._file.close)

    def add(self, record: Record, line: bytes) -> RecordEntry:
        """Store a record, given its serialized `line`, and return its index entry."""
        offset = self._append(line)
        if media_hashes := record.media_hashes:
            self.add_media({h: record.media[h] for h in media_hashes if h in (record.media or ())})
            self._media_hashes[offset] = media_hashes
        return _build_entry(record, offset)

    def add_media(self, media: Mapping[str, bytes]) -> None:
        """Store the media that is not stored yet."""
        for media_hash in media:
            if media_hash not in self._media_spans:
                data = media[media_hash]
                self._media_spans[media_hash] = self._append(data), len(data)

    def read_line(self, entry: RecordEntry) -> tuple[bytes, Collection[str]]:
        """Return the entry's line, and the hashes of the media that it refers to."""
        with self._lock:
            self._seek(entry.offset)
            return self._file.readline(), self._media_hashes.get(entry.offset, ())

    def _append(self, data: bytes) -> int:
        with self._lock:
            offset = self._size
            if not self._is_at_end:
                self._seek(offset)
            self._size += self._file.write(data)
        return offset

    def _seek(self, offset: int) -> None:
        self._file.seek(offset)
        self._is_at_end = offset == self._size

    def __getitem__(self, media_hash: str) -> bytes:
        offset, size = self._media_spans[media_hash]
        with self._lock:
            self._seek(offset)
            return self._file.read(size)

    def __contains__(self, media_hash: object) -> bool:
        return media_hash in self._media_spans

    def __iter__(self) -> Iterator[str]:
        return iter(self._media_spans)

    def __len__(self) -> int:
        return len(self._media_spans)


@dataclass(repr=False, eq=False)
class Results:
    """The results of a run, or of a results file. Iterating yields each `Record`.

    Attributes:
        entries: The index of each series, sorted by row, trial and repeat.
        stopped: The failure that ended the run, or `None` if it finished.
        reused: The number of scores that were reused from an earlier run.
        planned_rows: The number of rows that the run was to cover, if it is known.
        sides: The names of the candidates that generated the responses. The first is the baseline.
        stopped_early: Whether the run ended because its gates were decided.
        subset_of: The row count of the whole data set, if the run covered a subset.
        trials: The number of responses that each candidate generated for each row.
        run_series: The series of the latest run. A file also keeps earlier runs' other series.
        rubrics: Each series' rubric, or the description of its check.
        gate_settings: The run's gates, as JSON values.
        legacy_hashes: The hashes that each judge has in files of version 1, by its current hash.
        frame_index: The index of the pandas frame that held the rows, if one did.

    Example:
        frame = batch.load_results("results.jsonl").to_pandas()
    """

    entries: dict[Series, list[RecordEntry]]
    buffer: RecordBuffer = field(default_factory=RecordBuffer)
    stopped: str | None = None
    reused: int = 0
    planned_rows: int | None = None
    sides: tuple[str, ...] = ()
    stopped_early: bool = False
    subset_of: int | None = None
    trials: int = 1
    run_series: tuple[Series, ...] = ()
    rubrics: Mapping[Series, str] = field(default_factory=dict)
    gate_settings: Mapping[str, Any] = field(default_factory=dict)
    legacy_hashes: Mapping[str, Collection[str]] = field(default_factory=dict)
    frame_index: Any = None

    @classmethod
    def from_records(
        cls,
        records: Iterable[Record],
        *,
        stopped: str | None = None,
        planned_rows: int | None = None,
        rubrics: Mapping[Series, str] | None = None,
    ) -> Results:
        """Collect records from any source. Those with equal `row` and `trial` share a response.

        The keyword arguments set the attributes of the same names.
        """
        buffer, entries = RecordBuffer(), dict[Series, list[RecordEntry]]()
        for record in records:
            entries.setdefault(record.series, []).append(buffer.add(record, record.to_line()))
        metadata = RunMetadata(planned_rows, stopped, rubrics=tuple((rubrics or {}).items()))
        return build_results(entries, buffer, metadata)

    @property
    def finished(self) -> bool:
        """Whether the run ended normally. Some of its results may still be errors."""
        return self.stopped is None

    def __iter__(self) -> Iterator[Record]:
        return self.read(entry for entries in self.entries.values() for entry in entries)

    def read(self, entries: Iterable[RecordEntry]) -> Iterator[Record]:
        """Yield the whole record of each entry, with the entry's current labels."""
        for entry in entries:
            line, media_hashes = self.buffer.read_line(entry)
            record = parse_record(line)
            if media_hashes:
                record.media = self.buffer
            if record.annotations != entry.annotations:
                record.set_labels(entry.annotations)
            yield record

    def to_dicts(self) -> list[dict[str, Any]]:
        """Return one flat dict for each record, as a pandas or polars `DataFrame` accepts.

        A row's other columns keep their names, or get the prefix `columns.` if a field has that
        name. The fields of a generated response have the prefix `generation.`.
        """
        return [_flatten_record(record) for record in self]

    def to_pandas(self, *, wide: bool = False) -> pandas.DataFrame:
        """Return the results as a pandas frame. pandas must be installed.

        Args:
            wide: Return one row for each data row, in place of one for each record. Its index is
                the input frame's, or else counts from 0, so `frame.join(wide)` lines up. Each
                series has the columns `NAME`, its mean score over trials and repeats,
                and `NAME.passed`, `NAME.reasoning` and `NAME.error`, which are those of the first
                result that missed the threshold, else of the first error, else of the first
                result. Each candidate has `SIDE.output`.

        Example:
            scored = frame.join(batch.run(frame, [judge]).to_pandas(wide=True))
        """
        if not wide:
            return pandas.DataFrame(self.to_dicts())
        columns: dict[str, dict[int, Any]] = {}
        series_counts = Counter(series.judge for series in self.entries)
        for series, entries in self.entries.items():
            name = series.judge if series_counts[series.judge] == 1 else str(series)
            by_index: dict[int, list[RecordEntry]] = {}
            for entry in entries:
                by_index.setdefault(entry.row - 1, []).append(entry)
            for index, row_entries in by_index.items():
                for column, value in self._build_wide_cells(name, row_entries).items():
                    columns.setdefault(column, {}).setdefault(index, value)
        frame = pandas.DataFrame(columns).sort_index()
        if self.frame_index is not None:
            frame.index = self.frame_index[frame.index]
        return frame

    def _build_wide_cells(self, name: str, entries: list[RecordEntry]) -> dict[str, Any]:
        scores = [entry.score for entry in entries if entry.score is not None]
        applicable = [entry for entry in entries if not entry.not_applicable] or entries
        worst = min(applicable, key=lambda entry: (False, None, True).index(entry.passed))
        [record] = self.read([worst])
        return {
            name: sum(scores) / len(scores) if scores else float("nan"),
            f"{name}.passed": worst.passed,
            f"{name}.reasoning": record.reasoning,
            f"{name}.error": record.error_message,
            **({f"{record.variant}.output": record.output} if record.generation else {}),
        }

    def __repr__(self) -> str:
        row_count = len({entry.row for entries in self.entries.values() for entry in entries})
        lines = [f"Results of {row_count:,} row{'s' * (row_count != 1)}"]
        if self.stopped:
            lines[0] += f", not finished. {self.stopped:.200}"
        for series, entries in self.entries.items():
            scores = [entry.score for entry in entries if entry.score is not None]
            mean = f"mean {sum(scores) / len(scores):.3f}" if scores else "no scores"
            failed_count = sum(e.score is None and not e.not_applicable for e in entries)
            lines.append(f"  {series}: {mean}" + f", {failed_count:,} failed" * bool(failed_count))
        return "\n".join(lines)


def _flatten_record(record: Record) -> dict[str, Any]:
    fields = record.model_dump(mode="json", exclude=_NESTED_OR_INTERNAL_FIELDS)
    if record.generation:
        for name, value in asdict(record.generation).items():
            if not name.endswith("_hash"):
                fields[f"generation.{name}"] = value
    for name, value in record.columns.items():
        fields[f"columns.{name}" if name in fields else name] = value
    return fields


def load_results(path: str | os.PathLike[str]) -> Results:
    """Read a results file of any format version, even if its run was killed or is still running.

    Raises:
        DataError: The file has no results, or a line that is not part of the format.
        OSError: The file cannot be read.
    """
    buffer, metadata = RecordBuffer(), RunMetadata()
    latest_entries: dict[Series, dict[tuple[int, int, int], RecordEntry]] = {}
    latest_judge_hashes: dict[Series, str | None] = {}
    with Path(path).open("rb") as file:
        for _, text, line in scan_lines(file, path):
            if isinstance(line, Record):
                metadata, series = line.run or metadata, line.series
                is_verbatim = text.endswith(b"\n") and not (line.run or line.media)
                entry = buffer.add(line, text if is_verbatim else line.to_line())
                latest_entries.setdefault(series, {})[get_sort_key(entry)] = entry
                latest_judge_hashes[series] = entry.judge_hash
                continue
            buffer.add_media(line.media or {})
            if line.unfinished:
                metadata = replace(line.unfinished, stopped=line.unfinished.stopped or _INTERRUPTED)
    if not latest_entries:
        raise DataError(f"{path} holds no results")
    entries = {}
    # An unfinished run's file can also hold results for an earlier rubric or order of rows.
    for series, by_key in latest_entries.items():
        unique_entries = {
            (entry.row_hash or entry.row, entry.trial, entry.repeat): entry
            for entry in sorted(by_key.values(), key=attrgetter("offset"))
            if entry.judge_hash == latest_judge_hashes[series]
        }
        entries[series] = list(unique_entries.values())
    return build_results(entries, buffer, metadata)


def build_results(
    entries: dict[Series, list[RecordEntry]], buffer: RecordBuffer, metadata: RunMetadata
) -> Results:
    """Sort the entries, and derive from them whatever `metadata` does not state."""
    side_indices, row_count, trials = {}, 0, metadata.trials
    for series, series_entries in entries.items():
        series_entries.sort(key=get_sort_key)
        row_count = max(row_count, len({entry.row for entry in series_entries}))
        if series.variant and series_entries and (generation := series_entries[0].generation):
            side_indices[series.variant] = generation.side
            trials = max(trials, 1 + max(entry.trial for entry in series_entries))
    return Results(
        entries,
        buffer,
        metadata.stopped,
        planned_rows=metadata.planned_rows or (None if metadata.stopped else row_count),
        sides=metadata.sides or tuple(sorted(side_indices, key=side_indices.__getitem__)),
        stopped_early=metadata.stopped_early,
        subset_of=metadata.subset_of,
        trials=trials,
        run_series=metadata.series or tuple(entries),
        rubrics=dict(metadata.rubrics),
        gate_settings=metadata.gate_settings,
        legacy_hashes=metadata.legacy_hashes,
    )
