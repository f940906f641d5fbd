"""A loopback model and the judge processes that call it, for `rate_limits.py` and `bill.py`."""

import asyncio
import contextlib
import json
import os
import sys
from pathlib import Path

from aiohttp import web

BENCHMARKS_DIRECTORY = Path(__file__).parent
sys.path.append(str(BENCHMARKS_DIRECTORY.parent))

from tests.support.batch_api import build_verdict, get_output_schema  # noqa: E402
from tests.support.vendor_replies import REPLIES, FakeResponse  # noqa: E402

LATENCY_SECONDS = 0.05


def get_api_format(request):
    return "responses" if request.path.endswith("/responses") else "chat"


def build_verdict_response(request, body, headers=None):
    """Return a response with each verdict that the request's schema asks for."""
    content = json.dumps(build_verdict(get_output_schema(body), 0.9))
    reply = REPLIES[get_api_format(request)](FakeResponse(content))
    return web.json_response({**reply, "usage": None}, headers=headers)


@contextlib.asynccontextmanager
async def start_judges(python, handle_request, job, process_count=1):
    """Start the server and judge processes. Yield a function that runs them and counts scores."""
    server = web.ServerRunner(web.Server(handle_request, access_log=None))
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0, backlog=1024).start()
    env = {
        **os.environ,
        "OPENAI_BASE_URL": f"http://127.0.0.1:{server.addresses[0][1]}/v1",
        "OPENAI_API_KEY": "unused",
        "no_proxy": "127.0.0.1",
        # The official SDK has the same import name.
        "PYTHONPATH": str(BENCHMARKS_DIRECTORY.parent) if python == sys.executable else "",
    }
    command = (python, BENCHMARKS_DIRECTORY / "judging.py", json.dumps(job))
    pipe = asyncio.subprocess.PIPE
    workers = [
        await asyncio.create_subprocess_exec(*command, env=env, stdin=pipe, stdout=pipe)
        for _ in range(process_count)
    ]

    async def run_judges():
        for worker in workers:
            worker.stdin.write(b"go\n")
        return sum([int(await worker.stdout.readline()) for worker in workers])

    try:
        for worker in workers:
            assert await worker.stdout.readline() == b"ready\n"
        yield run_judges
    finally:
        for worker in workers:
            with contextlib.suppress(ProcessLookupError):
                worker.kill()
            await worker.wait()
        await server.cleanup()
