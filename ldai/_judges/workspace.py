"""An agent judge's private copy of a workspace, and the tools that read it.

The copy is held in memory. So no path can lead out of it, and however a run ends, even by
`kill -9`, there is nothing on disk to clean up.
"""

import fnmatch
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from ldai._concurrency.event_loop import is_abandoned
from ldai.errors import RunError, ToolError

MAX_FILES = 20_000
MAX_TEXT_BYTES = 64 * 2**20
MAX_OUTPUT_LINES = 500

_MAX_LINE_LENGTH = 2000
_SNIFFED_BYTES = 8192

DEFAULT_EXCLUDE = (
    *(".git", ".env*", "*.env", ".ssh", ".aws", ".netrc", ".npmrc", ".pypirc", ".git-credentials"),
    *("*.pem", "*.key", "*.p12", "*.pfx", "*.jks", "*.ppk"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*"),
    *("node_modules", ".venv", "__pycache__"),
)
# A pattern already matches at any depth, and takes a directory's contents with it.
_GITIGNORE_ENDS = re.compile(r"^(\.?/|\*\*/)+|/(\*\*)?$")
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY( BLOCK)?-----(\r?\n|\\[rn])")


class Workspace:
    """The text files of a directory, copied into memory."""

    def __init__(self, directory: Path, exclude: Iterable[str]) -> None:
        """This blocks while it copies."""
        self._texts: dict[str, str] = {}
        self._unreadable: dict[str, str] = {}
        self._remaining_bytes = MAX_TEXT_BYTES
        globs = (_GITIGNORE_ENDS.sub("", pattern) for pattern in exclude)
        patterns = "|".join(map(fnmatch.translate, globs)) or "(?!)"
        self._excluded = re.compile(patterns, re.IGNORECASE).match
        for count, (path, entry) in enumerate(self._walk(directory), 1):
            if count > MAX_FILES:
                raise _build_size_error(f"{MAX_FILES:,} files and directories")
            if is_abandoned():
                raise RunError("the copy was abandoned", "timeout")
            if entry.is_file(follow_symlinks=False):
                self._add_file(path, entry)
            elif not entry.is_dir(follow_symlinks=False):
                self._unreadable[path] = "a link or a special file"

    def _walk(self, root: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
        directories = [""]
        for directory in directories:
            with os.scandir(root / directory) as entries:
                for entry in entries:
                    path = posixpath.join(directory, entry.name)
                    if not (self._excluded(entry.name) or self._excluded(path)):
                        if entry.is_dir(follow_symlinks=False):
                            directories.append(path)
                        yield path, entry

    def _add_file(self, path: str, entry: os.DirEntry[str]) -> None:
        # In case the file is swapped for a link or a pipe after it was listed.
        flags = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
        with open(entry, "rb", opener=lambda name, mode: os.open(name, mode | flags)) as file:
            content = file.read(_SNIFFED_BYTES)
            if b"\0" in content:
                self._unreadable[path] = "not UTF-8 text"
                return
            size = os.fstat(file.fileno()).st_size
            if size > self._remaining_bytes:
                raise _build_size_error(f"{MAX_TEXT_BYTES // 2**20} MiB of text")
            content += file.read(max(0, size - len(content)))
        self._remaining_bytes -= len(content)
        if not _PRIVATE_KEY.search(content):
            self._texts[path] = content.decode("utf-8-sig", errors="replace")

    # The tools' signatures and docstrings are sent to the model, and are part of cache keys.
    def list_files(self, folder: str = ".") -> str:
        """List the files in a folder of the workspace, and in the folders below it."""
        paths = sorted(self._filter_paths(folder, [*self._texts, *self._unreadable]))
        return (
            _truncate_lines(
                f"{p} ({self._unreadable[p]})" if p in self._unreadable else p for p in paths
            )
            or "No files."
        )

    def read_file(self, path: str, first_line: int = 1) -> str:
        """Read a text file of the workspace, with line numbers, from `first_line` on."""
        path = posixpath.normpath(path)
        if path not in self._texts:
            raise ToolError(
                f"{path} is {self._unreadable.get(path, 'not a file in the workspace')}"
            )
        lines = islice(_enumerate_lines(self._texts[path]), max(first_line, 1) - 1, None)
        # A long line is folded, since there is no other way to read the rest of it.
        folded = (
            f"{number}: {line[start : start + _MAX_LINE_LENGTH]}"
            for number, line in lines
            for start in range(0, len(line) or 1, _MAX_LINE_LENGTH)
        )
        return _truncate_lines(folded)

    def search_files(self, text: str, folder: str = ".") -> str:
        """Find the lines of the workspace that contain a text, ignoring case. Not a regex."""
        query = text.lower()
        hits = (
            f"{path}:{number}: {line[:_MAX_LINE_LENGTH]}"
            for path in sorted(self._filter_paths(folder, self._texts))
            if query in self._texts[path].lower()
            for number, line in _enumerate_lines(self._texts[path])
            if query in line.lower()
        )
        return _truncate_lines(hits) or "No matches."

    @staticmethod
    def _filter_paths(directory: str, paths: Iterable[str]) -> list[str]:
        directory = posixpath.normpath(directory)
        return [p for p in paths if directory in (".", p) or p.startswith(f"{directory}/")]


def _enumerate_lines(text: str) -> Iterator[tuple[int, str]]:
    return enumerate(text.replace("\r\n", "\n").removesuffix("\n").split("\n"), 1)


def _truncate_lines(lines: Iterable[str]) -> str:
    output = list(islice(lines, MAX_OUTPUT_LINES + 1))
    if len(output) > MAX_OUTPUT_LINES:
        output[-1] = "[There is more. Ask for a later line, a narrower folder or a longer text.]"
    return "\n".join(output)


def _build_size_error(limit: str) -> RunError:
    return RunError(f"the workspace has more than {limit}; omit some with exclude=", "config")
