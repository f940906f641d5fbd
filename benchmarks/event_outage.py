"""A FastAPI app's latency at 1,500 requests a second, while the event endpoint is degraded.

usage: event_outage.py [healthy] [failing] [slow] [hung]

It needs fastapi, uvicorn[standard] and two idle cores.

Each request looks up a config and records a run and a score, through ldai or as the same seven
events through the base SDK alone. Requests leave on a fixed schedule, and are timed from when they
were due, so a stall counts against every request that it delays.
"""

import asyncio
import contextlib
import logging
import re
import socket
import statistics
import sys
import time
import uuid

from harness import flag
from ldclient import Config, Context, LDClient
from ldclient.integrations.test_data import TestData

PER_SECOND, CONNECTIONS = 1500, 64
# Five seconds is the base SDK's flush interval, so each run has three of its own flushes.
WARM_SECONDS, SECONDS, GRACE_SECONDS = 0.5, 15, 3
# The endpoint's status, and the seconds that it takes to answer.
ENDPOINTS = {"healthy": (202, 0.1), "failing": (500, 0), "slow": (202, 2), "hung": (202, 3600)}
SCORE_KEY = "$ld:ai:judge:accuracy"


def through_ldai(ld_client):
    from ldai import JudgeResult, LDAIClient, LDAIMetrics, TokenUsage

    ai = LDAIClient(ld_client)

    def handle(context):
        tracker = ai.completion_config("bot", context).create_tracker()
        tracker.track_metrics_of(lambda _: LDAIMetrics(True, TokenUsage(30, 25, 5)), str)
        tracker.track_judge_result(JudgeResult("accuracy", SCORE_KEY, True, True, 0.9))

    return handle


def through_base_sdk(ld_client):
    names = [
        "duration:total",
        "generation:success",
        "tokens:total",
        "tokens:input",
        "tokens:output",
    ]
    run = {"configKey": "bot", "variationKey": "on", "version": 3}
    run |= {"modelName": "gpt-4o", "providerName": "OpenAI"}

    def handle(context):
        ld_client.track("$ld:ai:usage:completion-config", context, "bot", 1)
        ld_client.variation("bot", context, None)
        data = {"runId": str(uuid.uuid4()), **run}
        for name in names:
            ld_client.track(f"$ld:ai:{name}", context, data, 1)
        ld_client.track(SCORE_KEY, context, {**data, "judgeConfigKey": "accuracy"}, 0.9)

    return handle


def serve_app(side, events_url, descriptor):
    import uvicorn
    from fastapi import FastAPI

    logging.disable(logging.CRITICAL)
    source = TestData.data_source()
    source.update(source.flag("bot").variations(flag("Help {{ldctx.key}}.")).variation_for_all(0))
    config = Config(
        "key", events_uri=events_url, update_processor_class=source, diagnostic_opt_out=True
    )
    handle = {"ldai": through_ldai, "base": through_base_sdk}[side](LDClient(config))
    app = FastAPI()

    @app.get("/{user}")
    async def chat(user: str):
        handle(Context.create(user))
        return "ok"

    listener = socket.socket(fileno=int(descriptor))
    uvicorn.Server(uvicorn.Config(app, log_level="critical", access_log=False)).run([listener])


async def read_message(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    return await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))


class Endpoint:
    def __init__(self, state):
        self.status, self.delay = ENDPOINTS[state]
        self.scores = 0

    async def answer(self, reader, writer):
        ended = (EOFError, ConnectionError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ended):
            while True:
                body = await read_message(reader)
                await asyncio.sleep(self.delay)
                self.scores += body.count(SCORE_KEY.encode()) if self.status == 202 else 0
                writer.write(b"HTTP/1.1 %d -\r\ncontent-length: 0\r\n\r\n" % self.status)


async def send_load(port):
    """Return the milliseconds of each request that was answered."""
    due, latencies = asyncio.Queue(), []
    warm_ups = int(WARM_SECONDS * PER_SECOND)

    async def send_request(connection, number):
        connection[1].write(b"GET /user-%d HTTP/1.1\r\nhost: app\r\n\r\n" % number)
        assert await read_message(connection[0]) == b'"ok"'

    async def caller(connection):
        while True:
            number, when = await due.get()
            await send_request(connection, number)
            if number >= warm_ups:
                latencies.append((time.perf_counter() - when) * 1000)
            due.task_done()

    connections = [await asyncio.open_connection("127.0.0.1", port) for _ in range(CONNECTIONS)]
    await asyncio.wait_for(asyncio.gather(*(send_request(each, 0) for each in connections)), 30)
    callers = [asyncio.create_task(caller(each)) for each in connections]
    started = time.perf_counter()
    for number in range(warm_ups + SECONDS * PER_SECOND):
        when = started + number / PER_SECOND
        if (early := when - time.perf_counter()) > 0:
            await asyncio.sleep(early)
        due.put_nowait((number, when))
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(due.join(), GRACE_SECONDS)
    for task, (_, writer) in zip(callers, connections, strict=True):
        task.cancel()
        writer.close()
    return latencies


async def measure(side, state):
    endpoint = Endpoint(state)
    server = await asyncio.start_server(endpoint.answer, "127.0.0.1", 0)
    events_url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    with socket.create_server(("127.0.0.1", 0), backlog=CONNECTIONS) as listener:
        arguments = (__file__, "--app", side, events_url, str(listener.fileno()))
        app = await asyncio.create_subprocess_exec(
            sys.executable, *arguments, pass_fds=[listener.fileno()]
        )
        try:
            return await send_load(listener.getsockname()[1]), endpoint.scores
        finally:
            app.kill()
            await app.wait()
            server.close()


def main(states):
    print("| Event endpoint | Through | p50 | p99 | Unanswered | Scores accepted so far |")
    print("|---|---|--:|--:|--:|--:|")
    for state in states:
        for side, title in (("base", "The base SDK alone"), ("ldai", "ldai")):
            latencies, scores = asyncio.run(measure(side, state))
            cuts = statistics.quantiles(latencies, n=100)
            unanswered = SECONDS * PER_SECOND - len(latencies)
            results = f"{cuts[49]:.1f} ms | {cuts[98]:.1f} ms | {unanswered:,} | {scores:,}"
            print(f"| {state.capitalize()} | {title} | {results} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--app"]:
        serve_app(*sys.argv[2:])
    else:
        main(sys.argv[1:] or ["failing", "slow", "hung"])
