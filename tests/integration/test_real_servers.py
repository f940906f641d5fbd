"""Runs real_servers.py in a network namespace that has only loopback, so nothing can call out."""

import subprocess
import sys

import pytest

from tests.support.helpers import ROOT

ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


def test_llama_cpp_and_litellm():
    if sys.platform != "linux" or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("this machine cannot make a network namespace")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--timeout=600",
        "tests/integration/real_servers.py",
    ]
    assert subprocess.run([*ISOLATED, *command], cwd=ROOT).returncode == 0
