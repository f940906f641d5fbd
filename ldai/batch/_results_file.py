"""Writes and parses the lines of a results file, and migrates those of earlier versions."""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict
from typing import IO

from pydantic import ValidationError

from ldai._json import to_json
from ldai._values import format_validation_error
from ldai.batch._hashes import hash_question
from ldai.batch._records import (
    FORMAT_VERSION,
    CheckpointRecord,
    Record,
    RunMetadata,
    dump_sample_fields,
    format_line,
)
from ldai.errors import DataError
lazy from ldai._storage import decode_media, encode_media, migrate_sample

MAX_LINE_BYTES = 128 * 2**20

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_LINE_PREFIX = b'{"version":'
# These have defaults for records made in code, but a file without them is not a results file.
_REQUIRED_FIELDS = {"version", "row_hash"}


class LineWriter:
    """Writes lines, adding each media file to the first line that refers to it.

    So a finished file has exactly one line for each result.

    Attributes:
        pending_metadata: Run metadata to add to the next line.
    """

    def __init__(self, file: IO[bytes], media: Mapping[str, bytes], written: set[str]) -> None:
        self.file = file
        self.pending_metadata: RunMetadata | None = None
        self._media, self._written_hashes = media, written

    def write(self, line: Record | CheckpointRecord) -> None:
        """Serialize and write a record or checkpoint."""
        self.write_line(line.to_line(), line.media_hashes)

    def write_line(self, line: bytes, media_hashes: Collection[str]) -> None:
        """Write a serialized line that refers to these media files."""
        extras: dict[str, object] = {}
        if self.pending_metadata:
            extras["run"], self.pending_metadata = asdict(self.pending_metadata), None
        if hashes := [
            h for h in media_hashes if h not in self._written_hashes and h in self._media
        ]:
            extras["media"] = encode_media({each: self._media[each] for each in hashes})
            self._written_hashes.update(hashes)
        if extras:
            suffix = format_line(to_json(extras).encode(errors="replace"))
            line = line.rstrip().removesuffix(b"}") + b"," + suffix[1:]
        while line:  # An unbuffered write to a nearly full disk is partial before it raises.
            line = line[self.file.write(line) :]

    def sync(self) -> None:
        """Flush the file to disk."""
        self.file.flush()
        os.fsync(self.file.fileno())


def parse_line(line: bytes) -> Record | CheckpointRecord:
    """Parse one line of any format version.

    Raises:
        ValueError: The line is neither a record nor a checkpoint, or its media is corrupt.
    """
    parsed: Record | CheckpointRecord
    try:
        parsed = parse_record(line)
    except ValidationError as error:
        try:
            parsed = CheckpointRecord.model_validate_json(line)
        except ValidationError:
            raise error from None
        if not (parsed.unfinished or parsed.response or parsed.batch):
            raise
    if parsed.media is not None:
        parsed.media = decode_media(parsed.media)
    return parsed


def parse_record(line: bytes) -> Record:
    """Parse a record of any format version, without decoding its media."""
    record = Record.model_validate_json(line)
    if missing := _REQUIRED_FIELDS - record.model_fields_set:
        raise ValidationError.from_exception_data(
            "Record", [{"type": "missing", "loc": (name,), "input": None} for name in missing]
        )
    if record.version < FORMAT_VERSION:
        _migrate_record(record)
    return record


def _migrate_record(record: Record) -> None:
    """Upgrade a record of version 1 or 2. Both have a subset of the current fields."""
    record.is_partial = record.version == 1
    record.version = FORMAT_VERSION
    sample = migrate_sample(record.input, record.output, tool_calls=record.tool_calls)
    record.structure = dump_sample_fields(sample)["structure"]
    has_turns = record.structure and not record.is_excerpt
    record.question_hash = (has_turns and hash_question(sample.history)) or record.input_hash
    if record.model and not record.lower_is_better:
        record.direction = "assumed"


def scan_lines(
    file: IO[bytes], path: object
) -> Iterator[tuple[int, bytes, Record | CheckpointRecord]]:
    """Yield each line's offset, bytes and content, leaving `file` after the last complete line.

    Raises:
        DataError: A line is invalid, other than a last line whose write was interrupted.
    """
    file.seek(0)
    offset = len(_BYTE_ORDER_MARK) if file.read(len(_BYTE_ORDER_MARK)) == _BYTE_ORDER_MARK else 0
    file.seek(offset)
    for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
        if not line.isspace():
            try:
                yield offset, line, parse_line(line)
            except ValueError as error:
                if isinstance(error, ValidationError) and _is_torn_write(line, error):
                    file.seek(offset)
                    return
                raise DataError(f"{path}, line {line_number}: {_format_error(error)}") from None
        offset += len(line)


def _is_torn_write(line: bytes, error: ValidationError) -> bool:
    return (
        error.errors()[0]["type"] == "json_invalid"
        and not line.endswith(b"\n")
        and b'}\r{"version"' not in line  # Complete lines whose endings an editor changed to CR.
        and len(line) < MAX_LINE_BYTES
        and _LINE_PREFIX.startswith(line[: len(_LINE_PREFIX)])
    )


def _format_error(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first_error = error.errors()[0]
    version = first_error["input"] if first_error["loc"] == ("version",) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        return f"the format is version {version}; upgrade ldai to read it"
    return f"this is not a line of an ldai results file ({format_validation_error(error):.120})"
