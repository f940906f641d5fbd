"""Runs a command with a timeout, bounded output, and no secrets in its environment."""

import os
import re
import selectors
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep

from ldai._concurrency.event_loop import is_abandoned
from ldai._concurrency.lifecycle import ShutdownStage, register_after_fork, register_shutdown_hook
from ldai.errors import RunError

MAX_OUTPUT_BYTES = 16_384

_POLL_SECONDS = 0.02
# Git's numbered settings go together, since it fails if only some of them are there.
_SECRET_NAME = re.compile(
    r"KEY(?!B)|TOKEN(?!IZ)|SECRET|(?<![A-Z])PASS|PASSW|_PWD|_PAT$|CREDENTIAL|AUTH(?!OR(?!IZ))"
    r"|COOKIE|HEADERS|_DSN|CONNECTION_STRING|WEBHOOK|^GIT_CONFIG_(COUNT|VALUE)",
    re.IGNORECASE,
)
_URL_WITH_PASSWORD = re.compile(r"://[^/@\s]*:[^/@\s]+@")


_process_groups: set[int] = set()
register_after_fork(_process_groups.clear)


def _kill_group(group: int) -> None:
    _process_groups.discard(group)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def _kill_all_groups(timeout: float | None) -> None:
    """Kill commands at exit, when the daemon threads that monitor them may not run again."""
    for group in list(_process_groups):
        _kill_group(group)


register_shutdown_hook(ShutdownStage.SUBPROCESSES, _kill_all_groups)


def run_command(
    command: Sequence[str], directory: Path, timeout: float, env: Mapping[str, str]
) -> tuple[int, str]:
    """Return the exit status, and the end of the output."""
    # The code being run is often an agent's, and its output goes into the result.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not _SECRET_NAME.search(name) and not _URL_WITH_PASSWORD.search(value)
    }
    deadline = monotonic() + timeout
    with subprocess.Popen(
        command,
        cwd=directory,
        env={**inherited, **env},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        assert process.stdout is not None
        _process_groups.add(process.pid)
        try:
            output = _read_until_exit(process, process.stdout.fileno(), deadline)
        finally:
            # Even after a clean exit: an orphaned child could keep changing the workspace.
            _kill_group(process.pid)
    if output is None:
        raise RunError(
            f"the command was killed before it exited (timeout={timeout:g} s)", "timeout"
        )
    return process.returncode, output.decode(errors="replace")


def _read_until_exit(process: subprocess.Popen[bytes], pipe: int, deadline: float) -> bytes | None:
    tail = b""
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while monotonic() < deadline and not is_abandoned():
            has_exited = process.poll() is not None
            if selector.select(0 if has_exited else _POLL_SECONDS):
                chunk = os.read(pipe, 2**20)
                tail = (tail + chunk)[-MAX_OUTPUT_BYTES:]
                if not chunk and not has_exited:
                    sleep(0.001)
            if has_exited:
                return tail
    return None
