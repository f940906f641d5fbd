"""The point at which a batch run intercepts a model call.

The call builds its request and reads the response as usual, so batched and direct results are
interchangeable. Only the HTTP exchange is replaced.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol

lazy from ldai._runners.runner import ChatRequest
lazy from ldai.models import TokenUsage
lazy from ldai.providers._adapters.base import CacheUse, ModelRequest
lazy from ldai.providers._endpoint import Endpoint


class BatchCall(Protocol):
    """One model call of a batch run. It can send several requests, as fallbacks apply.

    Attributes:
        earlier_tokens: The usage of the call's requests in earlier batches. It is not in the
            responses that `get_response` returns.
    """

    earlier_tokens: TokenUsage | None

    def get_cache_use(self, request: ModelRequest) -> CacheUse | None:
        """Return whether to mark a rubric for the cache, or `None` to decide as usual."""

    def get_response(self, url: str, body: bytes) -> tuple[int, bytes] | None:
        """Return the status and content from a batch, or `None` to send the request directly.

        Raises:
            RunError: The request is deferred to the next batch, or it failed in every batch.
        """


current_interceptor: ContextVar[Callable[[Endpoint, ChatRequest], BatchCall] | None] = ContextVar(
    "ldai_batch_interceptor", default=None
)


def start_batch_call(endpoint: Endpoint, request: ChatRequest) -> BatchCall | None:
    """Return the interceptor's handle for one model call, or `None` outside a batch run."""
    intercept = current_interceptor.get()
    return intercept(endpoint, request) if intercept else None
