"""Checks on the directory that holds an agent's work."""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Unpack

from ldai._evaluation.criterion import Criterion, require_workspace
from ldai._evaluation.results import Verdict
from ldai._messages.sample import Sample
from ldai.checks._base import CheckOptions, build_verdict, reject_empty
from ldai.checks._command import run_command
from ldai.errors import MisuseError, RunError

MAX_FILE_BYTES = 256 * 2**20


class _WorkspaceCheck(Criterion, abstract=True):
    """It has no fingerprint, since a directory's files can change while its path stays the same."""

    variable_names = frozenset[str]()

    def validate_sample(self, sample: Sample) -> None:
        """Raise a `config` failure if the sample has no workspace."""
        if sample.workspace is None:
            raise RunError(f"{self.key} needs a workspace", "config")


class FileExists(_WorkspaceCheck):
    """Passes if `path`, relative to the workspace, exists."""

    def __init__(self, path: str | PathLike[str], **options: Unpack[CheckOptions]) -> None:
        super().__init__(**options)
        self._path = fspath(path)
        reject_empty("path", self._path)

    def check(self, sample: Sample) -> Verdict:
        """Score 1 if there is a file or directory at the path."""
        return build_verdict(
            _resolve_in_workspace(sample, self._path).exists(), f"{self._path} does not exist."
        )


class FileContains(_WorkspaceCheck):
    """Passes if the UTF-8 file at `path`, relative to the workspace, contains `text`."""

    def __init__(
        self, path: str | PathLike[str], text: str, **options: Unpack[CheckOptions]
    ) -> None:
        super().__init__(**options)
        self._path = fspath(path)
        reject_empty("path", self._path)
        reject_empty("text", text)
        self._text = text.replace("\r\n", "\n")

    def check(self, sample: Sample) -> Verdict:
        """Score 1 if the file is there and has the text."""
        file = _resolve_in_workspace(sample, self._path)
        if not file.is_file():
            return Verdict(0.0, f"{self._path} is not a file.")
        if file.stat().st_size > MAX_FILE_BYTES:
            raise RunError(f"{self._path} is larger than {MAX_FILE_BYTES // 2**20} MiB")
        is_match = self._text in file.read_text(encoding="utf-8-sig")
        return build_verdict(is_match, f"{self._path} lacks {self._text!r:.200}.")


class RunCommand(_WorkspaceCheck):
    """Passes if a command exits with 0 in the workspace. POSIX only.

    Args:
        command: The program and its arguments, as a list. There is no shell and no sandbox.
        timeout: After these seconds, or at the Evaluator's deadline, its process group is killed.
        env: More environment variables. Those that look like secrets are not inherited.

    Example:
        RunCommand(["pytest", "-q"]).evaluate(task, reply, workspace=directory)
    """

    def __init__(
        self,
        command: Sequence[str | PathLike[str]],
        *,
        timeout: float = 60.0,
        env: Mapping[str, str] | None = None,
        **options: Unpack[CheckOptions],
    ) -> None:
        super().__init__(**options)
        if isinstance(command, str) or not command:
            raise MisuseError(f"command must be a list of arguments, got {command!r:.100}")
        self._command = [fspath(argument) for argument in command]
        self._timeout = timeout
        self._env = dict(env or {})

    def check(self, sample: Sample) -> Verdict:
        """Run the command. The end of its output is the reasoning."""
        status, output = run_command(
            self._command, require_workspace(sample), self._timeout, self._env
        )
        return Verdict(float(status == 0), f"Exit status {status}.\n{output}".rstrip())


def _resolve_in_workspace(sample: Sample, path: str) -> Path:
    workspace = require_workspace(sample).resolve()
    resolved = (workspace / path).resolve()
    if not resolved.is_relative_to(workspace):
        raise RunError(f"{path} resolves outside the workspace", "config")
    return resolved
