"""Enforces `--max-calls` and `--max-cost` by reserving each request's maximum cost before it."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from ldai._judges.judge import Judge
from ldai._messages.types import Message, iter_media
from ldai._runners.runner import ChatRequest
from ldai.errors import RunError
from ldai.models import TokenUsage
from ldai.providers._adapters.base import ModelRequest, get_default_max_tokens
from ldai.providers._adapters.media import estimate_media_tokens
from ldai.providers._parameters import normalize_parameters
from ldai.providers._routes import get_api_format

MAX_TOKENS_HINT = "set max_tokens in the judge's model parameters to reserve less for each reply"

# Token estimates assume 4 bytes a token, and a token has at least 1.
ESTIMATE_MARGIN = 4

_CACHE_WRITE_FACTOR = 1.25
# The highest output limits in LiteLLM's model list, with reasoning. They apply without max_tokens.
_MAX_OPENAI_OUTPUT_TOKENS = 128_000
_MAX_GEMINI_3_OUTPUT_TOKENS = 65_536
_MAX_OUTPUT_TOKENS = 1_048_576


@dataclass(frozen=True, slots=True)
class Usage:
    """Model calls and their cost in USD, which is NaN if a price is unknown."""

    calls: float = 0
    cost_usd: float = 0.0

    def __add__(self, other: Usage) -> Usage:
        return Usage(self.calls + other.calls, self.cost_usd + other.cost_usd)

    def __mul__(self, factor: float) -> Usage:
        return Usage(self.calls * factor, self.cost_usd * factor)


@dataclass
class Budget:
    """The limits of one alignment, and its usage so far.

    Attributes:
        spent: A stored result counts too, so that a resumed run makes the same decisions.
        unreported_usd: The maximum cost of the calls that got no reply, but may have been billed.
    """

    limit: Usage
    spent: Usage = Usage()
    unreported_usd: float = 0.0

    @property
    def has_cost_limit(self) -> bool:
        """Whether `--max-cost` was given."""
        return self.limit.cost_usd < math.inf

    @property
    def remaining_usd(self) -> float:
        """The cost that remains. It is NaN after a reply that has no price."""
        return self.limit.cost_usd - self.spent.cost_usd - self.unreported_usd

    def find_exceeded_limit(self, usage: Usage) -> str | None:
        """Return the option that a further `usage` would exceed, with its value."""
        if self.spent.calls + usage.calls > self.limit.calls:
            return f"--max-calls {self.limit.calls:.0f}"
        if self.has_cost_limit and not usage.cost_usd <= self.remaining_usd:
            return f"--max-cost {self.limit.cost_usd:g}"
        return None


@dataclass
class RequestLimiter:
    """Refuses an HTTP request unless it fits in the budget, even if all in flight cost the most.

    Attributes:
        compute_max_cost: Returns the maximum cost of a request with this many input tokens.
        reserved: The requests so far, retries included, and their maximum cost.
        refusal: Why a request was refused, if one was.
    """

    budget: Budget
    compute_max_cost: Callable[[int], float]
    reserved: Usage = Usage()
    refusal: str | None = None

    def start_call(self, endpoint: object, request: ChatRequest) -> _LimitedCall:
        """Return the handle for one model call. It is a value for `current_interceptor`."""
        media = list(iter_media(each for each in request.messages if isinstance(each, Message)))
        media_tokens = ESTIMATE_MARGIN * sum(map(estimate_media_tokens, media))
        base64_size = sum(len(part.data or b"") * 4 // 3 for part in media)
        return _LimitedCall(self, media_tokens - base64_size)

    def reserve_request(self, cost_usd: float) -> None:
        """Count one request that costs at most `cost_usd`, or raise a `quota` failure."""
        reserved = self.reserved + Usage(1, cost_usd)
        if option := self.budget.find_exceeded_limit(reserved):
            self.refusal = f"the next request could exceed {option}"
            raise RunError(self.refusal, "quota")
        self.reserved = reserved


@dataclass
class _LimitedCall:
    """Implements `BatchCall`. A body has at most one token for each byte, plus `token_offset`."""

    limiter: RequestLimiter
    token_offset: int
    last_body: bytes = b""
    earlier_tokens: TokenUsage | None = None

    def get_cache_use(self, request: object) -> None:
        """Leave prompt caching to the provider."""

    def get_response(self, url: str, body: bytes) -> None:
        """Let the request be sent, or raise `RunError`."""
        # The same body is sent again only after an HTTP error, which is not billed.
        is_retry, self.last_body = body == self.last_body, body
        input_tokens = math.ceil((len(body) + self.token_offset) * _CACHE_WRITE_FACTOR)
        self.limiter.reserve_request(0 if is_retry else self.limiter.compute_max_cost(input_tokens))


def get_max_output_tokens(judge: Judge) -> int:
    """Return the output limit of the judge's request, or else the highest one of its model."""
    raw_parameters = (judge.config.model and judge.config.model.parameters) or {}
    parameters, _ = normalize_parameters(raw_parameters, ("max_tokens", "thinking"))
    if isinstance(max_tokens := parameters.get("max_tokens"), int | float) and max_tokens > 0:
        return math.ceil(max_tokens)
    endpoint, model = getattr(judge.runner, "endpoint", None), judge.served_by.name
    if endpoint and get_api_format(endpoint.route, model) in ("anthropic", "converse"):
        return get_default_max_tokens(ModelRequest(model, "", [], parameters))
    if re.search(r"\bgemini-[1-3]\b", model):
        return _MAX_GEMINI_3_OUTPUT_TOKENS
    is_openai = endpoint and endpoint.name in ("openai", "azure") and "gpt-5-pro" not in model
    return _MAX_OPENAI_OUTPUT_TOKENS if is_openai else _MAX_OUTPUT_TOKENS
