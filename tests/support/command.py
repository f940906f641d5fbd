import contextlib
import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from ldai.cli._app import app
from ldai.testing import judge_flag
from tests.support.helpers import ROOT
from tests.support.vendor import reply_with_score


def reply_with_embedded_score(received):
    """Reply with the score that is written in the judged output, as in `s=0.5`."""
    return reply_with_score(float(received.text.partition("s=")[2].partition('"')[0].split()[0]))


@pytest.fixture
def ldai(vendor, tmp_path, monkeypatch):
    """Runs the command in a directory with flags.json and replies.csv, against the fake vendor."""
    vendor.default = reply_with_embedded_score
    monkeypatch.chdir(tmp_path)
    for name, value in vendor.env().items():
        monkeypatch.setenv(name, value)
    flags = {
        "accuracy": judge_flag(provider="OpenAI", model="gpt-5"),
        "off": judge_flag(enabled=False),
    }
    (tmp_path / "flags.json").write_text(json.dumps({"flagValues": flags}), "utf-8-sig")
    (tmp_path / "replies.csv").write_text(
        "input,output,ok\nq1,s=1,yes\nq2,s=0.8,yes\nq3,s=0.6,no\nq4,s=0,no\n"
    )

    def ldai(line, *more, status=0):
        result = CliRunner().invoke(app, [*line.split(), *more], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in line and status != 2 else result.output

    return ldai


@contextlib.contextmanager
def fork_command(command):
    """Yield run(on_start), which runs the command in a new process and returns its exit status.

    One process forks the runs, so that Python starts only once. on_start gets each one's pid.
    """
    fork_server = f"""
import os, signal, sys, aiohttp, filelock, genai_prices, ldclient, rich.table
import ldai.cli._app, ldai.cli._eval, ldai.cli._generate, ldai.client
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
sys.argv = ["ldai", *{command.split()}]
for _ in sys.stdin:
    if not (pid := os.fork()):
        os.write(1, b"%d\\n" % os.getpid())
        os.read(0, 1)
        os.dup2(2, 1)
        ldai.cli.main()
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", fork_server], env=env, bufsize=0, **pipes) as runs:

        def run(on_start):
            runs.stdin.write(b"\n")
            on_start(int(runs.stdout.readline()))
            runs.stdin.write(b"!")
            return int(runs.stdout.readline())

        yield run
