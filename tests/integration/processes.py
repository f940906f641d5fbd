import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest

from tests.support.helpers import wait_until


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def run_process(*command, env=None, **options):
    process = subprocess.Popen(
        list(map(str, command)),
        env={**os.environ, **(env or {})},
        start_new_session=True,
        **options,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for_http(url, process, status=200):
    def is_ready():
        assert process.poll() is None, "the server exited"
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(url, trust_env=False).status_code == status

    wait_until(is_ready, 180)


def list_child_pids(process):
    text = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
    return list(map(int, text.split()))


class PostgreSQL:
    """A private server, on loopback, from Debian's packages. It refuses to run as root."""

    PASSWORD = "hunter2"

    def __enter__(self):
        candidates = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        if not (initdb := candidates[-1] if candidates else shutil.which("initdb")):
            pytest.skip("PostgreSQL is not installed")
        self._bin_directory, self._port = Path(initdb).parent, find_free_port()
        # Not pytest's directory, which only the test's own user may enter.
        self.directory = Path(tempfile.mkdtemp(prefix="ldai-postgres-"))
        self._user = {"user": "nobody", "extra_groups": []} if os.getuid() == 0 else {}
        if self._user:
            shutil.chown(self.directory, "nobody")
        (self.directory / "password").write_text(self.PASSWORD)
        options = "-D data -U ldai -E UTF8 --no-locale --no-sync -A scram-sha-256 --pwfile password"
        self._run("initdb", *options.split())
        self.start()
        return self

    def __exit__(self, *exc_info):
        with contextlib.suppress(subprocess.CalledProcessError):
            self.crash()
        shutil.rmtree(self.directory)

    def url(self, database="postgres"):
        return f"postgresql://ldai:{self.PASSWORD}@127.0.0.1:{self._port}/{database}"

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k '' -c fsync=off"
        self._run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", options)

    def crash(self):
        self._run("pg_ctl", "stop", "-D", "data", "-m", "immediate")

    def _run(self, program, *arguments):
        command = [self._bin_directory / program, *arguments]
        subprocess.run(command, cwd=self.directory, check=True, capture_output=True, **self._user)
