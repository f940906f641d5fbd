import asyncio
import contextlib
import json

from aiohttp import web
from ldclient import Config

from tests.support.server import LoopbackServer


class FakeLaunchDarkly(LoopbackServer):
    """LaunchDarkly's streaming and event endpoints.

    For an outage, set `status` to 500, raise `latency`, or clear `answering`. `events` holds
    what was posted, whatever the status.
    """

    def __init__(self):
        self.events = []
        self.summaries = []
        self.posts = 0
        self.latency = 0
        self.status = 202
        self.answering = asyncio.Event()
        self.answering.set()
        self._flags = {}
        self._listeners = set()

    def config(self, cls=Config, **options):
        return cls(
            "sdk-key", base_uri=self.url, stream_uri=self.url, events_uri=self.url, **options
        )

    def set_flag(self, key, payload):
        self.run(self._set_flag(key, payload))

    def named(self, name):
        return [event for event in self.events if event.get("key") == name]

    def count_evaluations(self):
        flags = [flag for summary in self.summaries for flag in summary["features"].values()]
        return sum(counter["count"] for flag in flags for counter in flag["counters"])

    async def _set_flag(self, key, payload):
        version = self._flags.get(key, {}).get("version", 0) + 1
        flag = self._flags[key] = {
            "key": key,
            "version": version,
            "on": True,
            "salt": "",
            "fallthrough": {"variation": 0},
            "variations": [payload],
        }
        for listener in self._listeners:
            listener.put_nowait(("patch", {"path": f"/flags/{key}", "data": flag}))

    async def handle(self, request):
        if request.method == "POST":
            if request.path == "/bulk":
                self.posts += 1
                batch = await request.json()
                self.events.extend(event for event in batch if event["kind"] == "custom")
                self.summaries.extend(event for event in batch if event["kind"] == "summary")
                await asyncio.sleep(self.latency)
                await self.answering.wait()
                return web.Response(status=self.status)
            return web.Response(status=202)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        updates = asyncio.Queue()
        updates.put_nowait(("put", {"path": "/", "data": {"flags": self._flags, "segments": {}}}))
        self._listeners.add(updates)
        try:
            with contextlib.suppress(ConnectionError):
                while True:
                    name, data = await updates.get()
                    await response.write(f"event: {name}\ndata: {json.dumps(data)}\n\n".encode())
        finally:
            self._listeners.discard(updates)
        return response
