import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from ldai import LDAIMetrics, RunnerResult

ROOT = Path(__file__).parents[2]


def make_verdict_reply(score):
    return RunnerResult("", LDAIMetrics(success=True), parsed={"score": score})


def list_run_events(kit):
    """(short name, value) of each event, less those about the SDK's own usage."""
    names = [(event.name.removeprefix("$ld:ai:"), event.value) for event in kit.events]
    return [pair for pair in names if not pair[0].startswith(("usage:", "sdk:"))]


def list_run_event_names(kit):
    return [name for name, _ in list_run_events(kit)]


def list_usage_events(kit):
    prefix = "$ld:ai:usage:"
    return [e.name.removeprefix(prefix) for e in kit.events if e.name.startswith(prefix)]


def run_python(*args, env=None, cwd=ROOT, timeout=60):
    """Run Python in a new process, and return what it output."""
    process = subprocess.run(
        [sys.executable, *map(str, args)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def run_script(source, **options):
    return run_python("-c", textwrap.dedent(source), **options)


def wait_until(condition, timeout=20):
    """Poll for a state that no event signals."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


def count_open_descriptors():
    return len(os.listdir("/dev/fd"))  # noqa: PTH208


def get_public_data_path(relative):
    """A file of a public data set. CONTRIBUTING.md says where to get them."""
    directory = os.environ.get("LDAI_TEST_DATA")
    if not directory or not Path(directory, relative).exists():
        pytest.skip(f"public data set missing: set LDAI_TEST_DATA to a directory with {relative}")
    return Path(directory, relative)
