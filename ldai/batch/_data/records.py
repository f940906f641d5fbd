"""Types, limits and text decoding that the readers of all file formats share."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ldai.errors import DataError

MAX_LINE_LENGTH = 64_000_000
MAX_UNCOMPRESSED_BYTES = 1_000_000_000

_CHUNK_LENGTH = 2**16
_NUL_OR_UNDECODABLE = re.compile("[\0\udc80-\udcff]")


class TableRecord(dict[str, Any]):
    """A record from a table, whose cells can hold a list only as text. JSON gives plain dicts."""


type Records = Iterator[tuple[str, Any]]
"""Each record's location, such as "line 3", and its fields."""

type RecordSource = Callable[[], Records]
"""Each call streams the records from the start of the file."""


class HeaderMatcher(NamedTuple):
    """Identifies the header of a table, or the list of rows in a JSON file.

    Attributes:
        rank: Scores candidate column names. The highest wins, and 0 is never the header.
        get_required_columns: Returns the columns that a short row must still have.
        description: The column that is looked for, for the error message.
        hint: How to fix a missing header, for the error message.
    """

    rank: Callable[[Sequence[str]], int]
    get_required_columns: Callable[[Sequence[str]], Sequence[str]]
    description: str
    hint: str


def read_magic_bytes(path: Path) -> bytes:
    """Return the leading bytes that identify a file's format."""
    with path.open("rb") as file:
        return file.read(8)


def is_gzip(path: Path) -> bool:
    """Return whether the file is gzip-compressed."""
    return read_magic_bytes(path).startswith(b"\x1f\x8b")


def validate_gzip(path: Path) -> None:
    """Raise `DataError` if a gzip file is corrupt or too large, before any line is parsed."""
    try:
        with gzip.open(path) as file:
            while file.read(2**20):
                validate_uncompressed_size(path, file.tell())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path} is a corrupt gzip file: {error}") from None


def validate_uncompressed_size(path: Path, size: int) -> None:
    """Raise `DataError` if `size` exceeds `MAX_UNCOMPRESSED_BYTES`."""
    if size > MAX_UNCOMPRESSED_BYTES:
        raise DataError(
            f"{path} decompresses to more than {MAX_UNCOMPRESSED_BYTES:,} bytes. "
            "Split it, or save it as uncompressed CSV or JSON Lines"
        )


def read_lines(path: Path) -> Iterator[str]:
    """Yield each line of a UTF-8 file, which may be gzip-compressed."""
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
            if len(line) > MAX_LINE_LENGTH:
                raise DataError(
                    f"{path}, line {number}: longer than {MAX_LINE_LENGTH:,} characters"
                )
            _validate_encoding(line, path, number)
            yield line


def read_chunks(path: Path) -> Iterator[str]:
    """Yield the text of a UTF-8 file in chunks of a fixed size."""
    line_number = 1
    with _open_text(path) as file:
        while chunk := file.read(_CHUNK_LENGTH):
            _validate_encoding(chunk, path, line_number)
            line_number += chunk.count("\n")
            yield chunk


def _open_text(path: Path) -> TextIO:
    opener = gzip.open if is_gzip(path) else open
    return opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape")


def _validate_encoding(text: str, path: Path, first_line_number: int) -> None:
    if ("\0" in text or not text.isascii()) and (match := _NUL_OR_UNDECODABLE.search(text)):
        line_number = first_line_number + text.count("\n", 0, match.start())
        raise DataError(
            f"{path}, line {line_number}: the encoding is not UTF-8, or the text contains a NUL. "
            "Save the file as UTF-8 (in Excel, as 'CSV UTF-8')"
        )
