"""Appends each result to the results file at once, and finds it again on a rerun."""

import heapq
import io
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import IO, Any

lazy from filelock import FileLock, Timeout

from ldai.batch._records import (
    BatchState,
    CheckpointRecord,
    GeneratedResponse,
    Record,
    RunMetadata,
    Series,
)
from ldai.batch._results import RecordBuffer, RecordEntry, get_sort_key
from ldai.batch._results_file import LineWriter, parse_line, scan_lines
from ldai.errors import DataError

type _Line = Record | CheckpointRecord


def compute_score_key(
    series: Series, judge_hash: str, row_hash: str, variables_hash: str | None, repeat: int
) -> bytes:
    """Return the cache key of a score."""
    return _compute_key(repr((*series, judge_hash, row_hash, variables_hash, repeat)))


def _compute_key(text: str) -> bytes:
    # A digest keeps the index of a large file small.
    return blake2b(text.encode(errors="replace"), digest_size=16).digest()


def _iter_keys(line: _Line, *, with_aliases: bool = False) -> Iterator[bytes]:
    """Yield the cache key of the line's score and of its response, if they are reusable.

    An alias omits the candidate's name, since one run's challenger is the next run's baseline.
    """
    response = line if isinstance(line, Record) else line.response
    generation = response and response.generation
    if generation and generation.request_hash and not generation.failed:
        yield _compute_key(generation.request_hash)
    if not isinstance(line, Record) or (line.score is None and not line.not_applicable):
        return
    if line.judge_hash:
        hashes = line.judge_hash, line.row_hash, line.variables_hash, line.repeat
        yield compute_score_key(line.series, *hashes)
        if with_aliases and generation:
            yield compute_score_key(Series(line.judge, line.model), *hashes)


class _IndexedFile:
    """A results file that is open for reading, with the offset of each cache key's line."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.file: IO[bytes] = path.open("rb") if path and path.exists() else io.BytesIO()
        self.offsets: dict[bytes, int] = {}
        self.media_hashes: set[str] = set()
        self.end_offset = 0

    def index_lines(self, buffer: RecordBuffer) -> Iterator[_Line]:
        """Index and yield each line, and copy its media to `buffer`."""
        for offset, _, line in scan_lines(self.file, self.path):
            self.offsets.update(dict.fromkeys(_iter_keys(line, with_aliases=True), offset))
            if line.media:
                buffer.add_media(line.media)
                self.media_hashes.update(line.media)
            yield line
        self.end_offset = self.file.tell()

    @contextmanager
    def open_writer(self, buffer: RecordBuffer) -> Iterator[LineWriter]:
        """Open the file for unbuffered appending after its last complete line."""
        assert self.path is not None
        with self.path.open("a+b", buffering=0) as file:
            file.truncate(self.end_offset)
            file.seek(max(self.end_offset - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                file.write(b"\n")
            yield LineWriter(file, buffer, self.media_hashes)


class Store(ExitStack):
    """A results file, and beside it an archive of the reusable results that no longer apply.

    Both are only appended to or replaced atomically, so a killed run loses no line that it wrote.

    Attributes:
        entries: This run's results so far. Their records are in `buffer`.
        batches: The state of each unfinished provider batch job, by name.
    """

    def __init__(self, path: Path | None) -> None:
        super().__init__()
        self.path = path
        self.entries: dict[Series, list[RecordEntry]] = {}
        self.buffer = RecordBuffer()
        self.batches: dict[str, dict[str, Any]] = {}
        self._open_files = self.enter_context(ExitStack())
        self._results, self._archive = _IndexedFile(), _IndexedFile()
        self._writer: LineWriter | None = None
        self._used_keys: set[bytes] = set()
        self._row_locations: dict[str, tuple[int, str | None]] = {}
        self._earlier_rubrics: dict[Series, str] = {}
        self._had_lines = self._has_responses = self._was_unfinished = False

    @property
    def is_empty(self) -> bool:
        """Whether earlier runs left nothing."""
        return not (self._had_lines or self._archive.offsets)

    def load_index(self) -> None:
        """Index the results file and its archive.

        Raises:
            DataError: Either of them is not a results file.
        """
        if self.path is None:
            return
        self._results = _IndexedFile(self.path)
        self._open_files.enter_context(self._results.file)
        self._archive = _IndexedFile(self.path.with_name(f"{self.path.name}.superseded"))
        self._open_files.enter_context(self._archive.file)
        for _ in self._archive.index_lines(self.buffer):
            pass
        for line in self._results.index_lines(self.buffer):
            self._had_lines = True
            if metadata := line.run if isinstance(line, Record) else line.unfinished:
                self._earlier_rubrics.update(metadata.rubrics)
            if isinstance(line, CheckpointRecord) and not self.entries:  # Not this run's own.
                self._was_unfinished = True
                if line.batch:
                    self._set_batch(line.batch)

    def has_key(self, key: bytes) -> bool:
        """Return whether a score or response is stored under this cache key."""
        return key in self._results.offsets or key in self._archive.offsets

    def get_cached_score(self, key: bytes) -> Record | None:
        """Return the record with this cache key, if there is one."""
        line = self._find_line(key)
        return line if isinstance(line, Record) else None

    def get_cached_response(self, request_hash: str) -> GeneratedResponse | None:
        """Return the stored response to this request, if there is one."""
        line = self._find_line(_compute_key(request_hash))
        if isinstance(line, Record) and line.generation:
            return GeneratedResponse(
                line.output, line.generation, line.documents, line.structure, line.columns
            )
        return line.response if isinstance(line, CheckpointRecord) else None

    def _find_line(self, key: bytes) -> _Line | None:
        for indexed in (self._results, self._archive):
            if (offset := indexed.offsets.get(key)) is not None:
                return _read_line(indexed.file, offset)
        return None

    def register_row(self, row_hash: str, number: int, id: str | None) -> None:
        """Record a row's current number and id, for the results of judges outside this run."""
        if self._had_lines:
            self._row_locations[row_hash] = (number, id)

    def open_for_appending(self, metadata: RunMetadata) -> None:
        """Mark the file as unfinished. From here on, each result is written as it is added."""
        if self.path is not None:
            self._has_responses = bool(metadata.sides)
            self._writer = self._open_files.enter_context(self._results.open_writer(self.buffer))
            self._writer.write(CheckpointRecord(unfinished=metadata))

    def save_response(self, response: GeneratedResponse, media: Mapping[str, bytes]) -> None:
        """Write a generated response that has no result yet, with its media files by hash."""
        if self._writer:
            self.buffer.add_media(media)
            self._writer.write(CheckpointRecord(response=response))

    def save_batch(self, name: str, state: dict[str, Any] | None) -> None:
        """Write a provider batch job's state durably. `None` deletes it."""
        assert self._writer is not None, "call open_for_appending() first"
        self._writer.write(CheckpointRecord(batch=BatchState(name, state)))
        self._writer.sync()
        self._set_batch(BatchState(name, state))

    def _set_batch(self, batch: BatchState) -> None:
        if batch.state is None:
            self.batches.pop(batch.name, None)
        else:
            self.batches[batch.name] = batch.state

    def add(self, record: Record, replaced_key: bytes | None = None) -> None:
        """Add a result to this run. `replaced_key` is the cache key that it was reused from."""
        line = record.to_line()
        entry = self.buffer.add(record, line)
        if self._writer:
            self._writer.write_line(line, record.media_hashes)
        self.entries[record.series].append(entry)
        if self._had_lines or self._has_responses:
            self._used_keys.update(_iter_keys(record), [replaced_key] if replaced_key else ())

    def rewrite(self, metadata: RunMetadata, *, is_finished: bool) -> None:
        """Replace the file with the results that apply, and archive the other reusable lines."""
        if self.path is None:
            return
        temporary_path = self.path.with_name(f".{self.path.name}.ldai-draft")
        try:
            with temporary_path.open("wb") as file:
                if self.path.exists():  # First, so that private texts are never readable.
                    shutil.copymode(self.path, temporary_path)
                self._write_results(LineWriter(file, self.buffer, set()), metadata, is_finished)
            self._writer = None
            self._open_files.close()
            temporary_path.replace(self.path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def _write_results(self, writer: LineWriter, metadata: RunMetadata, is_finished: bool) -> None:
        with ExitStack() as stack:
            retained: dict[tuple[Series, str, int], int] = {}
            # In a new file without generated responses, every line is one of this run's results.
            if self.path and self.path.exists() and (self._had_lines or self._has_responses):
                old_file = stack.enter_context(self.path.open("rb"))
                retained = self._archive_superseded_lines(old_file)
            other_series = {series for series, _, _ in retained}
            rubrics = [item for item in self._earlier_rubrics.items() if item[0] in other_series]
            metadata = replace(metadata, rubrics=(*metadata.rubrics, *rubrics))
            writer.pending_metadata = metadata if is_finished else None
            for offset in retained.values():
                record = _read_line(old_file, offset)
                assert isinstance(record, Record)
                record.row, record.id = self._row_locations[record.row_hash]
                writer.write(record)
        for entries in self.entries.values():
            entries.sort(key=get_sort_key)
        for entry in heapq.merge(*self.entries.values(), key=get_sort_key):
            writer.write_line(*self.buffer.read_line(entry))
        if not is_finished:
            writer.write(CheckpointRecord(unfinished=metadata))
        for name, state in self.batches.items():
            writer.write(CheckpointRecord(batch=BatchState(name, state)))
        writer.sync()

    def _archive_superseded_lines(self, file: IO[bytes]) -> dict[tuple[Series, str, int], int]:
        """Archive unused lines, and return the offsets of other series' results that remain."""
        retained: dict[tuple[Series, str, int], int] = {}
        unused: dict[bytes, int] = {}
        for offset, _, line in scan_lines(file, self.path):
            unused.update((key, offset) for key in _iter_keys(line) if key not in self._used_keys)
            if isinstance(line, CheckpointRecord) or line.series in self.entries:
                continue
            if line.row_hash in self._row_locations:
                retained[line.series, line.row_hash, line.repeat] = offset
        if self._was_unfinished:
            # A stopped run's partial series would look complete once this run has finished.
            row_counts = Counter(series for series, _, repeat in retained if not repeat)
            row_count = len(self._row_locations)
            retained = {k: v for k, v in retained.items() if row_counts[k[0]] == row_count}
        offsets = {offset for key, offset in unused.items() if key not in self._archive.offsets}
        if offsets := offsets - set(retained.values()):
            with self._archive.open_writer(self.buffer) as writer:
                shutil.copymode(file.name, writer.file.name)
                for offset in sorted(offsets):
                    writer.write(_read_line(file, offset))
                writer.sync()
        return retained


def _read_line(file: IO[bytes], offset: int) -> _Line:
    file.seek(offset)
    return parse_line(file.readline())


@contextmanager
def open_store(out: str | os.PathLike[str] | None, *, writing: bool) -> Iterator[Store]:
    """Open the results file `out`, or with `None` a store that persists nothing.

    Raises:
        DataError: `out` cannot be a results file, or another run is writing it.
    """
    path = None if out is None else Path(out).resolve()
    if path and path.exists() and not path.is_file():
        raise DataError(f"results cannot be written to out={str(out)!r}, which is not a file")
    with ExitStack() as stack:
        if path and writing:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(path.with_name(f".{path.name}.lock"), timeout=0))
            except Timeout:
                raise DataError(f"{out} is in use by another run") from None
        store = stack.enter_context(Store(path))
        store.load_index()
        yield store
