"""Computes the cost of model calls from a gateway's figure, the user's prices or list prices."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
lazy import tomllib

lazy import genai_prices

from ldai._evaluation.criterion import Criterion
from ldai._evaluation.protocols import get_members
from ldai.batch._runner.cache_keys import format_model_name
from ldai.errors import DataError
from ldai.models import BilledRequest, JudgeResult, TokenUsage
lazy from ldai.batch._data.records import read_chunks

type PriceSource = str | os.PathLike[str] | Mapping[str, Mapping[str, float]] | PriceTable
"""A TOML or JSON file, or its content: USD per million tokens for each `ROUTE:NAME`."""

BATCH_TIER = "batch"

_BATCH_DISCOUNT = 0.5
_STANDARD_TIERS = frozenset({"default", "standard", "standard_only", "auto", "on_demand"})
_MAX_PRICE = 1e6
_SECONDS_PER_DAY = 24 * 3600
# Routes, and the prefixes that gateways put before a model's name, as genai-prices names them.
_PROVIDER_IDS = frozendict(
    openai="openai",
    anthropic="anthropic",
    azure="azure",
    bedrock="aws",
    bedrock_converse="aws",
    gemini="google",
    google="google",
    vertex="google",
    vertex_ai="google",
    groq="groq",
    mistral="mistral",
    openrouter="openrouter",
    litellm=None,
)


class TokenRates(NamedTuple):
    """USD per million tokens of each kind, for requests of at least `min_input_tokens`."""

    input: float
    output: float
    cached: float
    cache_write: float
    min_input_tokens: float = 0


@dataclass(frozen=True, slots=True)
class PriceTable:
    """Prices model calls. `None` means that the price is unknown, and never that it is zero."""

    custom_rates: Mapping[str, TokenRates] = frozendict()

    def compute_request_cost(self, model: str | None, request: BilledRequest) -> float | None:
        """Return the cost in USD of `request.share` of one request to `ROUTE:NAME`."""
        if not model:
            return None
        custom_rates = self.custom_rates.get(model)
        # A gateway reports 0 for a model that it has no price for.
        if request.cost_usd or (request.cost_usd == 0 and custom_rates is None):
            return request.cost_usd * request.share
        if (rates := custom_rates or _find_list_rates(model, request)) is None:
            return None
        factor = _BATCH_DISCOUNT if custom_rates and request.service_tier == BATCH_TIER else 1
        uncached = max(request.input - request.cached - request.cache_write, 0)
        microdollars = (
            uncached * rates.input
            + request.output * rates.output
            + request.cached * rates.cached
            + request.cache_write * rates.cache_write
        )
        return round(microdollars * factor * request.share * 1e6) / 1e12

    def compute_call_cost(self, model: str | None, tokens: TokenUsage | None) -> float | None:
        """Return the cost in USD of one call to `ROUTE:NAME`, which can be several requests."""
        if tokens is None:
            return None
        requests = tokens.requests
        if len(requests) == 1 and requests[0].input == tokens.input:
            return self.compute_request_cost(model, requests[0])
        # A runner's own usage lists no request, and a sum that includes one lists too few.
        if not requests or sum(each.input * each.share + 1 for each in requests) < tokens.input:
            counts = (tokens.input, tokens.output, tokens.cached, tokens.cache_write)
            input, output, cached, cache_write = (int(count or 0) for count in counts)
            requests = (BilledRequest(input, output, cached, cache_write),)
        return sum_costs([self.compute_request_cost(model, request) for request in requests])

    def compute_result_cost(self, criterion: Criterion, result: JudgeResult) -> float | None:
        """Return the cost in USD of a result. One from several models is priced part by part."""
        if criterion.served_by:
            return self.compute_call_cost(format_model_name(criterion.served_by), result.tokens)
        if len(models := set(get_model_names(criterion))) == 1:
            # A criterion that contains a judge may not have called it.
            return self.compute_call_cost(models.pop(), result.tokens or TokenUsage(0, 0, 0))
        total_tokens = _get_total_tokens(result)
        if not total_tokens or sum(map(_get_total_tokens, result.parts)) != total_tokens:
            return None
        members, keys = get_members(criterion), [part.judge_config_key for part in result.parts]
        if [member.key for member in members] != keys:
            members_by_key: dict[str | None, Criterion] = {m.key: m for m in members}
            if len(members_by_key) < len(members) or not members_by_key.keys() >= set(keys):
                return None
            members = [members_by_key[key] for key in keys]
        pairs = zip(members, result.parts, strict=True)
        return sum_costs([self.compute_result_cost(m, part) for m, part in pairs if part.tokens])


LIST_PRICES = PriceTable()


def load_prices(*sources: PriceSource | None) -> PriceTable:
    """Return the list prices, overridden by each of `sources` in turn.

    Raises:
        DataError: A file cannot be read, or a price is not a number of at least 0.
    """
    rates: dict[str, TokenRates] = {}
    for source in sources:
        if isinstance(source, PriceTable):
            rates |= source.custom_rates
        elif isinstance(source, Mapping):
            rates |= _parse_prices(source, "prices")
        elif source is not None:
            rates |= _parse_prices(_read_prices_file(Path(source)), str(source))
    return PriceTable(rates)


def get_model_names(criterion: Criterion) -> Iterator[str | None]:
    """Yield the `ROUTE:NAME` of each judge that a criterion is or contains."""
    if criterion.served_by:
        yield format_model_name(criterion.served_by)
    else:
        for member in get_members(criterion):
            yield from get_model_names(member)


def sum_costs(costs: list[float | None]) -> float | None:
    """Return the total, or `None` if any cost is unknown."""
    return None if None in costs else round(math.fsum(costs), 12)  # type: ignore[arg-type]


def _get_total_tokens(result: JudgeResult) -> int:
    return (result.tokens and result.tokens.total) or 0


def _read_prices_file(path: Path) -> Any:
    text = "".join(read_chunks(path))
    try:
        content = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid TOML or JSON: {error}") from None
    if not content:
        raise DataError(f"{path} has no prices")
    return content.get("prices", content)


def _parse_prices(content: Any, location: str) -> dict[str, TokenRates]:
    if not isinstance(content, Mapping):
        raise DataError(f"{location}: prices must be a table of models, got {content!r:.80}")
    rates = {}
    for model, fields in content.items():
        route, _, name = (part.strip() for part in str(model).partition(":"))
        prefix = f"{location}: {model!r:.100}"
        if not (route and name and isinstance(fields, Mapping)):
            raise DataError(f'{prefix} must be a table named "ROUTE:NAME", with input and output')
        for field, price in fields.items():
            if field not in TokenRates._fields[:4]:
                raise DataError(f"{prefix} has {field!r:.40}; use {TokenRates._fields[:4]}")
            if type(price) not in (int, float) or not 0 <= price <= _MAX_PRICE:
                raise DataError(
                    f"{prefix}: {field} must be USD per million tokens, as a number from 0 to"
                    f" {_MAX_PRICE:,.0f}, got {price!r:.40}"
                )
        if missing := [field for field in ("input", "output") if field not in fields]:
            raise DataError(f"{prefix} has no {missing[0]} price")
        values = (fields.get(field, fields["input"]) for field in TokenRates._fields[:4])
        rates[f"{route.lower()}:{name}"] = TokenRates(*values)
    return rates


def _find_list_rates(model: str, request: BilledRequest) -> TokenRates | None:
    for rates in _load_rates(model, request.model, request.service_tier):
        if request.input >= rates.min_input_tokens:
            return rates
    return None


@lru_cache(maxsize=1024)
def _load_rates(model: str, model_id: str | None, tier: str | None) -> list[TokenRates]:
    """Return a model's rates through a disk cache, since genai-prices takes 90 ms to import."""
    route, _, name = model.partition(":")
    if route not in _PROVIDER_IDS:
        return []
    name, tier = model_id or name, "" if not tier or tier in _STANDARD_TIERS else tier
    spec = find_spec("genai_prices")
    day = time.time() // _SECONDS_PER_DAY  # List prices change on a date.
    version = [day, spec and spec.origin and Path(spec.origin).stat().st_mtime_ns]
    file_name = sha256(repr((route, name, tier)).encode()).hexdigest()[:32]
    path = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ldai", "prices", file_name)
    with suppress(OSError, RuntimeError, ValueError, TypeError):
        cached_version, cached_rates = json.loads(path.expanduser().read_bytes())
        if cached_version == version:
            return [TokenRates._make(map(float, row)) for row in cached_rates]
    rates = _query_rates(_PROVIDER_IDS[route], name, tier)
    with suppress(OSError, RuntimeError):  # A torn file is not JSON, so it is a cache miss.
        path.expanduser().parent.mkdir(parents=True, exist_ok=True)
        path.expanduser().write_text(json.dumps([version, rates]))
    return rates


def _query_rates(provider_id: str | None, name: str, tier: str) -> list[TokenRates]:
    """Return a model's rates by descending request size, or none if its price is unknown."""
    context = {"processing": tier} if tier == BATCH_TIER else {"service_tier": tier}
    usage = genai_prices.Usage(input_tokens=0)
    try:
        standard, price = (
            genai_prices.calc_price(usage, name, provider_id=provider_id, price_context=each)
            for each in (None, context)
        )
    except LookupError:
        prefix, _, rest = name.partition("/")  # A gateway's prefix, as in `openai/gpt-6-luna`.
        return _query_rates(_PROVIDER_IDS[prefix], rest, tier) if prefix in _PROVIDER_IDS else []
    rates, factor = price.model_price, 1.0
    if tier and rates == standard.model_price:  # The library has no price for this tier.
        if tier != BATCH_TIER:
            return []
        factor = _BATCH_DISCOUNT
    cached, written = rates.cache_read_mtok, rates.cache_write_mtok
    prices = [
        rates.input_mtok,
        rates.output_mtok,
        rates.input_mtok if cached is None else cached,
        rates.input_mtok if written is None else written,
    ]
    sizes = {0, *(step.start + 1 for each in prices for step in getattr(each, "tiers", ()))}
    return [
        TokenRates._make((*(_get_rate(each, size) * factor for each in prices), size))
        for size in sorted(sizes, reverse=True)
    ]


def _get_rate(price: Any, input_tokens: int) -> float:
    if isinstance(price, genai_prices.types.TieredPrices):
        reached = [step.price for step in price.tiers if input_tokens > step.start]
        return float(reached[-1] if reached else price.base)
    return float(price or 0)
