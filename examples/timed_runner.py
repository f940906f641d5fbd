"""Wraps every runner to log how long each call takes. Histories, streams and agents still work."""

import logging
import time
from contextlib import aclosing, contextmanager

from ldai import ChatRunner
from ldai.providers import Providers

log = logging.getLogger("model-calls")
providers = Providers()


class Timed(ChatRunner):
    runs_on_any_loop = True

    def __init__(self, inner):
        self.inner = inner
        self.served_by = inner.served_by
        self.fingerprint = inner.fingerprint

    async def run_chat(self, request):
        with self.log_duration():
            return await self.inner.run_chat(request)

    async def stream_chat(self, request):
        with self.log_duration():
            async with aclosing(self.inner.stream_chat(request)) as chunks:
                async for chunk in chunks:
                    yield chunk

    @contextmanager
    def log_duration(self):
        started = time.perf_counter()
        try:
            yield
        finally:
            log.info("%s took %.3f s", self.served_by, time.perf_counter() - started)


def timed_runner(config):
    """Pass this to the client as `runner_factory`."""
    return Timed(providers(config))
