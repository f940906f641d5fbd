"""Decides which responses are scored."""

import math
from hashlib import sha256
from random import SystemRandom

from ldai.errors import MisuseError

# Not the global generator, which applications seed and forked workers can share.
_random = SystemRandom().random


def is_sampled(rate: float, sampling_key: str | None) -> bool:
    """Return whether a call of `evaluate` with this rate and key must run."""
    if isinstance(rate, (str, list)):
        raise MisuseError(
            f"the third argument, sampling_rate, must be a number, got {type(rate).__name__}; "
            "pass a reference answer as expected="
        )
    return compute_sampling_value(sampling_key) < clamp_sampling_rate(rate)


def clamp_sampling_rate(rate: float) -> float:
    """Clamp `rate` to the range from 0 to 1. A rate that is not finite becomes 1."""
    if 0 <= rate <= 1:
        return rate
    return 0.0 if rate < 0 and math.isfinite(rate) else 1.0


def compute_sampling_value(sampling_key: object) -> float:
    """Return a number in [0, 1): a hash of `sampling_key`, or a random one if that is `None`."""
    if sampling_key is None:
        return _random()
    digest = sha256(str(sampling_key).encode(errors="surrogatepass")).digest()
    return (int.from_bytes(digest[:8]) >> 11) / 2**53
