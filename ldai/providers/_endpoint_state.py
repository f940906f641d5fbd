"""The state that all calls to one model share within a process, across `Providers` objects."""

import threading
from collections.abc import Hashable
from weakref import WeakValueDictionary

from ldai._concurrency.lifecycle import register_after_fork, register_for_reset_after_fork
from ldai.providers._circuit_breaker import CircuitBreaker, TimingPolicy
from ldai.providers._prompt_cache import PromptCache
from ldai.providers._rate_limiter import RateLimiter


class EndpointState:
    """One model's rate limiter, circuit breaker and prompt cache."""

    def __init__(self, label: str, timing: TimingPolicy) -> None:
        self.label = label
        self.timing = timing
        self.reset_after_fork()
        register_for_reset_after_fork(self)

    def reset_after_fork(self) -> None:
        """Create new state, because the queued requests and the locks belong to the parent."""
        self.rate_limiter = RateLimiter(self.timing.clock)
        self.circuit_breaker = CircuitBreaker(self.label, self.timing)
        self.prompt_cache = PromptCache(self.timing.clock)


_states: WeakValueDictionary[Hashable, EndpointState] = WeakValueDictionary()
_lock = threading.Lock()


def get_endpoint_state(key: Hashable, label: str, timing: TimingPolicy) -> EndpointState:
    """Return the state of the endpoint `key`. It exists as long as it is referenced."""
    with _lock:
        return _states.setdefault((key, timing), EndpointState(label, timing))


def _replace_lock() -> None:
    global _lock
    _lock = threading.Lock()


register_after_fork(_replace_lock)
