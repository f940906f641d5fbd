"""The rate limiter's schedule on a simulated clock, so that minutes of traffic take milliseconds."""

import heapq
import itertools
import math
import random

import pytest

from ldai._concurrency.call_context import Priority
from ldai.providers._adapters.rate_limit_headers import RateLimitStatus
from ldai.providers._rate_limiter import RateSchedule
from tests.support.limits import Bucket, FixedWindow, SlidingWindow

RETRY_AFTER = {"none": lambda wait: None, "seconds": math.ceil, "exact": lambda wait: wait + 0.001}
START_TIME, ROUND_TRIP_SECONDS, LATENCY_SECONDS = 1000.0, 0.01, 0.05


class Simulation:
    """Sends requests on a `RateSchedule` to a server whose rate limiter is `limit`."""

    def __init__(self, limit, get_retry_after):
        self.now, self.attempt_count = START_TIME, 0
        self.delays = {priority: [] for priority in Priority}
        self._limit, self._get_retry_after = limit, get_retry_after
        self._schedule, self._events, self._order = RateSchedule(), [], itertools.count()
        self._queues = {priority: [] for priority in Priority}

    def add_caller(self, priority, start_time, call_numbers):
        """Add a caller that makes one call at a time, until `call_numbers` is exhausted."""
        if next(call_numbers, None) is not None:
            self._schedule_callback(
                start_time, self._queues[priority].append, (start_time, call_numbers)
            )

    def run(self):
        while self._events or any(self._queues.values()):
            priority = next((p for p, queue in self._queues.items() if queue), None)
            send_time = math.inf
            if priority is not None:
                send_time = self._schedule.get_send_time(self.now, priority, 1)
            if not self._events or send_time < self._events[0][0]:
                was_delayed, self.now = send_time > self.now, max(self.now, send_time)
                self._send(priority, was_delayed)
            else:
                time, _, callback, args = heapq.heappop(self._events)
                self.now = max(self.now, time)
                callback(*args)

    def _schedule_callback(self, time, callback, *args):
        heapq.heappush(self._events, (time, next(self._order), callback, args))

    def _send(self, priority, was_delayed):
        start_time, call_numbers = call = self._queues[priority].pop(0)
        permit = self._schedule.record_request(self.now, priority, 1, was_delayed=was_delayed)
        self.attempt_count += 1
        if (wait := self._limit(self.now)) is None:
            self.delays[priority].append(self.now - start_time)
            self.add_caller(priority, self.now + LATENCY_SECONDS, call_numbers)
        else:
            self._schedule_callback(self.now + ROUND_TRIP_SECONDS, self._retry, permit, wait, call)

    def _retry(self, permit, wait, call):
        retry_after = self._get_retry_after(wait)
        delay = self._schedule.record_rejection(self.now, permit, retry_after, is_starved=False)
        self._schedule_callback(self.now + delay, self._queues[permit.priority].append, call)


def start_simulation(limit, get_retry_after, call_count, priority):
    simulation, call_numbers = Simulation(limit, get_retry_after), iter(range(call_count))
    for _ in range(64):
        simulation.add_caller(priority, START_TIME, call_numbers)
    return simulation


@pytest.fixture(params=Priority)
def simulate(request):
    def simulate(limit, get_retry_after, call_count=300):
        """Return the seconds until 64 callers have completed all calls, and the attempt count."""
        simulation = start_simulation(limit, get_retry_after, call_count, request.param)
        simulation.run()
        return simulation.now - START_TIME, simulation.attempt_count

    return simulate


@pytest.mark.parametrize("retry_after", RETRY_AFTER)
@pytest.mark.parametrize("rate", [7, 20, 45])
@pytest.mark.parametrize("limit", [Bucket, FixedWindow, SlidingWindow])
def test_rate_converges_to_limit(simulate, limit, rate, retry_after):
    seconds, attempt_count = simulate(limit(rate), RETRY_AFTER[retry_after], 600)
    assert 600 / seconds >= 0.85 * rate and attempt_count <= 800


@pytest.mark.parametrize("retry_after", RETRY_AFTER)
def test_initial_burst_does_not_inflate_rate(simulate, retry_after):
    seconds, attempt_count = simulate(Bucket(1, burst=60), RETRY_AFTER[retry_after])
    assert seconds <= 240 / 0.85 and attempt_count <= 420


@pytest.mark.parametrize(("before", "after"), [(40, 10), (10, 40)])
def test_rate_follows_changed_limit(simulate, before, after):
    bucket = Bucket(before)

    def limit(now):
        bucket.rate = bucket.burst = before if now < START_TIME + 5 else after
        return bucket(now)

    seconds, attempt_count = simulate(limit, math.ceil, 600)
    assert seconds <= (5 + (600 - 5 * before) / after) / 0.85 and attempt_count <= 800


@pytest.mark.parametrize("rejection_rate", [0.02, 0.1, 0.3])
def test_random_rejections_do_not_collapse_rate(simulate, rejection_rate):
    generator = random.Random(0)
    seconds, _ = simulate(
        lambda now: 0.01 if generator.random() < rejection_rate else None, RETRY_AFTER["none"], 1000
    )
    assert seconds < 60


@pytest.mark.parametrize("retry_after", RETRY_AFTER)
@pytest.mark.parametrize("limit", [Bucket, FixedWindow, SlidingWindow])
def test_background_backlog_leaves_capacity_under_unreported_limit(limit, retry_after):
    simulation = start_simulation(limit(20), RETRY_AFTER[retry_after], 2000, Priority.BACKGROUND)
    generator = random.Random(0)
    for _ in range(200):
        start_time = START_TIME + generator.uniform(0, 100)
        simulation.add_caller(Priority.INTERACTIVE, start_time, iter([0]))
    simulation.run()
    delays = simulation.delays[Priority.INTERACTIVE]
    assert sum(map(bool, delays)) <= 0.1 * len(delays) and max(delays) < 2.1
    assert 2200 / (simulation.now - START_TIME) >= 0.55 * 20


def simulate_backlog(limit, get_retry_after, interactive_rate, seconds):
    """Return the fraction of interactive calls that are delayed, and the background's rate."""
    simulation, generator = Simulation(limit, get_retry_after), random.Random(0)
    end_time = START_TIME + seconds
    call_numbers = itertools.takewhile(lambda _: simulation.now < end_time, itertools.count())
    for _ in range(64):
        simulation.add_caller(Priority.BACKGROUND, START_TIME, call_numbers)
    for _ in range(int(interactive_rate * seconds)):
        start_time = generator.uniform(START_TIME, end_time)
        simulation.add_caller(Priority.INTERACTIVE, start_time, iter([0]))
    simulation.run()
    delays = simulation.delays[Priority.INTERACTIVE]
    background_count = len(simulation.delays[Priority.BACKGROUND]) - 64
    return sum(map(bool, delays)) / len(delays), background_count / seconds


@pytest.mark.parametrize("retry_after", RETRY_AFTER)
@pytest.mark.parametrize("limit", [Bucket, FixedWindow, SlidingWindow])
@pytest.mark.parametrize(("rate", "max_delayed"), [(5, 0.05), (20, 0.02), (50, 0.02)])
def test_background_backlog_rarely_reaches_unreported_limit(limit, retry_after, rate, max_delayed):
    delayed, background_rate = simulate_backlog(
        limit(rate), RETRY_AFTER[retry_after], rate / 10, 4000 / rate
    )
    assert delayed <= max_delayed and background_rate >= 0.3 * rate


@pytest.mark.parametrize("limit", [Bucket, FixedWindow, SlidingWindow])
def test_heavy_interactive_traffic_does_not_starve_background(limit):
    _, background_rate = simulate_backlog(limit(20), math.ceil, 12, 200)
    assert background_rate >= 1


@pytest.mark.parametrize("retry_after", RETRY_AFTER)
@pytest.mark.parametrize("limit", [Bucket, FixedWindow, SlidingWindow])
def test_interactive_burst_with_backlog_is_rate_limited(limit, retry_after):
    simulation = start_simulation(limit(20), RETRY_AFTER[retry_after], 600, Priority.BACKGROUND)
    call_numbers = iter(range(300))
    for _ in range(64):
        simulation.add_caller(Priority.INTERACTIVE, START_TIME + 20, call_numbers)
    simulation.run()
    assert simulation.attempt_count <= 1.4 * 900


@pytest.mark.parametrize("rejection_rate", [0.02, 0.1, 0.3])
def test_random_rejections_do_not_collapse_yielding_background(rejection_rate):
    generator, bucket = random.Random(0), Bucket(50)

    def limit(now):
        return 0.01 if generator.random() < rejection_rate else bucket(now)

    _, background_rate = simulate_backlog(limit, RETRY_AFTER["none"], 2, 100)
    assert background_rate >= 15


@pytest.mark.parametrize("interactive_rate", [0.2, 2])
@pytest.mark.parametrize("rejection_rate", [0.9, 0.99, 1])
def test_background_rate_returns_after_overload(rejection_rate, interactive_rate):
    generator, bucket, accepted_times = random.Random(0), Bucket(20), []

    def limit(now):
        is_overloaded = 30 < now - START_TIME < 150 and generator.random() < rejection_rate
        if (wait := 1 if is_overloaded else bucket(now)) is None:
            accepted_times.append(now - START_TIME)
        return wait

    simulate_backlog(limit, RETRY_AFTER["none"], interactive_rate, 400)
    assert sum(300 < time < 400 for time in accepted_times) >= 0.7 * 20 * 100


def build_status(remaining, limit=30_000):
    return [RateLimitStatus(True, limit, remaining, (limit - remaining) * 60 / limit)]


def test_headers_delay_each_request_by_its_own_size():
    schedule = RateSchedule()
    permit = schedule.record_request(0, Priority.INTERACTIVE, 16_000, was_delayed=False)
    schedule.record_headers(0, permit, build_status(14_000))
    delays = [schedule.get_send_time(0, Priority.INTERACTIVE, size) for size in (27, 16_000)]
    assert delays == [0, pytest.approx(4)]
    # A background request also leaves a fifth of the bucket for interactive ones.
    assert schedule.get_send_time(0, Priority.BACKGROUND, 16_000) == pytest.approx(16)


def test_requests_in_flight_are_charged_and_older_headers_are_ignored():
    schedule = RateSchedule()
    first, second, _ = (
        schedule.record_request(0, Priority.INTERACTIVE, 1000, was_delayed=False) for _ in range(3)
    )
    schedule.record_headers(0, second, build_status(1000))
    schedule.record_headers(0, first, build_status(2000))
    assert schedule.get_send_time(0, Priority.INTERACTIVE, 1000) == pytest.approx(2)
