"""Server-side rate limiters. Each returns the seconds to wait, or None if it accepts a request."""

import collections


class Bucket:
    """A token bucket whose capacity is `burst`."""

    def __init__(self, rate, burst=None):
        self.rate, self.burst = rate, burst or rate
        self.level, self.updated_at = self.burst, None

    def __call__(self, now, cost=1):
        self.level = min(self.burst, self.level + (now - (self.updated_at or now)) * self.rate)
        self.updated_at = now
        if self.level < cost:
            return (cost - self.level) / self.rate
        self.level -= cost
        return None


class FixedWindow:
    def __init__(self, calls, seconds=1):
        self.calls, self.seconds = calls, seconds
        self.used = collections.Counter()

    def __call__(self, now, cost=1):
        window = now // self.seconds
        if self.used[window] >= self.calls:
            return (window + 1) * self.seconds - now
        self.used[window] += 1
        return None


class SlidingWindow:
    def __init__(self, calls, seconds=1):
        self.seconds = seconds
        self.times = collections.deque(maxlen=calls)

    def __call__(self, now, cost=1):
        if len(self.times) == self.times.maxlen and now < self.times[0] + self.seconds:
            return self.times[0] + self.seconds - now
        self.times.append(now)
        return None
