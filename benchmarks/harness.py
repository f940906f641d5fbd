"""What every worker shares: the flags, the timers, and the loop that answers the driver."""

import asyncio
import json
import logging
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from ldclient import Config, Context, LDClient
from ldclient.integrations.test_data import TestData
from ldclient.interfaces import EventProcessor

CASES = {}
USER = Context.builder("user-1").name("Customer").set("plan", "pro").build()
QUESTION = "What is the refund window for annual plans, and how do I ask for one?"
ANSWER = "Annual plans can be refunded within 30 days. Open Billing and choose Request a refund."


class Discard(EventProcessor):
    def send_event(self, event):
        pass

    def flush(self):
        pass

    def stop(self):
        pass


def flag(prompt, **fields):
    return {
        "_ldMeta": {"enabled": True, "variationKey": "on", "version": 3},
        "model": {"name": "gpt-4o", "parameters": {"temperature": 0.2}},
        "provider": {"name": "OpenAI"},
        "messages": [{"role": "system", "content": prompt}],
        **fields,
    }


def judge_flags(count):
    rubric = "Rate the accuracy of the response from 0 to 1."
    return {
        f"judge-{n}": flag(rubric, evaluationMetricKey=f"$ld:ai:judge:{n}") for n in range(count)
    }


def ld_client(flags):
    source = TestData.data_source()
    for key, payload in flags.items():
        source.update(source.flag(key).variations(payload).variation_for_all(0))
    return LDClient(
        Config("key", update_processor_class=source, event_processor_class=lambda _: Discard())
    )


def case(function):
    CASES[function.__name__] = function
    return function


def microseconds(operation, seconds=0.15):
    """Mean time of one call."""
    operation()
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        for _ in range(batch := min(count + 1, 50)):
            operation()
        count += batch
    return elapsed / count * 1e6


def microseconds_async(operation, seconds=0.15):
    async def timed():
        await operation()
        count, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            for _ in range(batch := min(count + 1, 50)):
                await operation()
            count += batch
        return elapsed / count * 1e6

    return asyncio.run(timed())


def per_second_async(make_operation, callers, seconds=2.5):
    """Calls a second, after one round to open the connections. `operation` must return true."""

    async def caller(operation, end):
        count = 0
        while time.perf_counter() < end:
            assert await operation()
            count += 1
        return count

    async def timed():
        operation = make_operation()
        await asyncio.gather(*(operation() for _ in range(callers)))
        started = time.perf_counter()
        counts = await asyncio.gather(
            *(caller(operation, started + seconds) for _ in range(callers))
        )
        return sum(counts) / (time.perf_counter() - started)

    return asyncio.run(timed())


def per_second_threads(operation, threads, seconds=2.5):
    def caller(end):
        count = 0
        while time.perf_counter() < end:
            assert operation()
            count += 1
        return count

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda _: operation(), range(threads)))
        started = time.perf_counter()
        total = sum(pool.map(caller, [started + seconds] * threads))
        return total / (time.perf_counter() - started)


def serve():
    """Read a case's name, print its figure or null, and repeat."""
    logging.disable(logging.CRITICAL)
    for line in sys.stdin:
        function = CASES.get(line.strip())
        print(json.dumps(function and function()), flush=True)
