"""300 verdicts, 64 at a time, from simulated providers that limit their rate.

    python benchmarks/rate_limits.py [PYTHON_WITH_THE_OFFICIAL_SDK]

"Of the limit" is what passed, over what the limit's rate allows in the time taken. A limit also
allows a first burst, so it can pass 100%.
"""

import asyncio
import contextlib
import math
import sys
from time import monotonic

from aiohttp import web
from simulated_vendor import LATENCY_SECONDS, build_verdict_response, start_judges

from tests.support.limits import Bucket, SlidingWindow

VERDICTS, CALLERS = 300, 64


class Provider:
    """Allows 20 calls a second, and rejects the rest with `Retry-After` in whole seconds."""

    name = "20 calls/s"
    rate, processes, sizes = 20, 1, (20,)

    def __init__(self):
        self.limit = Bucket(self.rate)
        self.calls = self.passed = self.first = self.last = 0

    async def handle(self, request):
        body, now = await request.json(), monotonic()
        self.calls, self.first = self.calls + 1, self.first or now
        cost = self.get_cost(request, now)
        wait = self.limit(now, cost)
        if wait is not None:
            error = {"error": {"message": "Rate limit reached.", "code": "rate_limit_exceeded"}}
            return web.json_response(error, status=429, headers=self.build_headers(wait))
        headers = self.build_headers(None)
        await asyncio.sleep(LATENCY_SECONDS)
        self.passed, self.last = self.passed + cost, monotonic()
        return build_verdict_response(request, body, headers)

    def get_cost(self, request, now):
        return 1

    def build_headers(self, wait):
        return {"retry-after": str(math.ceil(wait))} if wait else {}

    def get_allowed_cost(self, seconds):
        return self.rate * seconds


class NoHeaders(Provider):
    name = "20 calls/s in a sliding window, no hints"

    def __init__(self):
        super().__init__()
        self.limit = SlidingWindow(self.rate)

    def build_headers(self, wait):
        return {}


class Tokens(Provider):
    """The minute's allowance is nearly spent at the start, as it is in the middle of a long run."""

    name = "720,000 tokens/min, with OpenAI's headers"
    rate, sizes = 12_000, (100, 100, 300, 200, 1500)

    def __init__(self):
        super().__init__()
        self.limit = Bucket(self.rate, burst=60 * self.rate)
        self.limit.level = self.rate

    def get_cost(self, request, now):
        return request.content_length // 4

    def build_headers(self, wait):
        limit = self.limit
        return {
            "x-ratelimit-limit-tokens": str(limit.burst),
            "x-ratelimit-remaining-tokens": str(int(limit.level)),
            "x-ratelimit-reset-tokens": f"{(limit.burst - limit.level) / limit.rate:.3f}s",
        }


class Falling(Provider):
    name = "30 calls/s, and 12 after 5 s"
    rate, later = 30, 12

    def get_cost(self, request, now):
        if now > self.first + 5:
            self.limit.rate = self.limit.burst = self.later
        return 1

    def get_allowed_cost(self, seconds):
        return self.rate * min(seconds, 5) + self.later * max(seconds - 5, 0)


class Rising(Falling):
    name = "10 calls/s, and 30 after 5 s"
    rate, later = 10, 30


class Shared(Provider):
    name = "20 calls/s, shared by two processes"
    processes = 2


class Unlimited(Provider):
    name = "No limit"
    rate = 10**9


async def measure(sdk_name, python, provider_types):
    """Run against all these providers at once, since the judges mostly wait."""
    providers = [provider_type() for provider_type in provider_types]
    async with contextlib.AsyncExitStack() as stack:

        async def start(provider):
            totals = {"responses": VERDICTS, "callers": CALLERS}
            job = {name: count // provider.processes for name, count in totals.items()}
            job["sizes"] = provider.sizes
            started = start_judges(python, provider.handle, job, provider.processes)
            return await stack.enter_async_context(started)

        runs = await asyncio.gather(*map(start, providers))
        scores = await asyncio.gather(*(run() for run in runs))
    for provider, scored in zip(providers, scores, strict=True):
        seconds = provider.last - provider.first
        throughput = f"{provider.passed / provider.get_allowed_cost(seconds):.0%} of the limit"
        if isinstance(provider, Unlimited):
            throughput = f"{scored / seconds:.0f} verdicts/s"
        summary = f"{scored:3} scored, {provider.calls:3} calls, {seconds:4.1f} s, {throughput}"
        print(f"{sdk_name:9}{provider.name:44}{summary}", flush=True)


async def main():
    for sdk_name, python in zip(
        ("ldai", "official"), (sys.executable, *sys.argv[1:]), strict=False
    ):
        await measure(sdk_name, python, [Provider, NoHeaders, Tokens, Falling, Rising, Shared])
        await measure(sdk_name, python, [Unlimited])


asyncio.run(main())
