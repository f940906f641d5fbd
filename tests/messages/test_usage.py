import pytest

from ldai import BilledRequest, LDAIMetrics, RunError, TokenUsage
from ldai._messages.usage import check_stop_reason, read_response_usage, read_usage
from tests.support.vendor_replies import REPLIES, FakeResponse


@pytest.mark.parametrize(
    ("format", "cached", "written"),
    [("chat", 4, 0), ("responses", 4, 0), ("anthropic", 3, 1), ("converse", 3, 1)],
)
def test_cached_tokens_are_part_of_the_input(format, cached, written):
    assert read_usage(REPLIES[format](FakeResponse())["usage"]) == TokenUsage(
        15, 10, 5, cached, written
    )


def test_gateway_usage_in_two_formats_is_counted_once():
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "cache_read_input_tokens": 4}
    assert read_usage(usage) == TokenUsage(15, 10, 5, 4)


def test_langchain_counts_cache_writes_by_lifetime():
    details = {"cache_creation": 0, "ephemeral_5m_input_tokens": 6, "ephemeral_1h_input_tokens": 1}
    usage = {"input_tokens": 10, "output_tokens": 5, "input_token_details": details}
    assert read_usage(usage) == TokenUsage(15, 10, 5, 0, 7)


def test_anthropic_iterations_include_compaction():
    reply = {"type": "message", "input_tokens": 22_000, "output_tokens": 1000}
    compaction = {"type": "compaction", "input_tokens": 177_000, "output_tokens": 3000}
    assert read_usage({**reply, "iterations": [compaction, reply]}) == TokenUsage(
        203_000, 199_000, 4000
    )
    assert read_usage({**reply, "iterations": []}).total == 23_000


@pytest.mark.parametrize(
    ("fields", "usage", "tier", "cost"),
    [
        ({"service_tier": "flex"}, {}, "flex", None),
        ({"serviceTier": {"type": "priority"}}, {"cost": -1}, "priority", None),
        ({}, {"service_tier": "batch", "cost": 0}, "batch", 0),
        ({}, {"cost": 1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, None, 3),
    ],
)
def test_usage_has_the_reported_tier_and_cost(fields, usage, tier, cost):
    response = {"output": [], "usage": {"input_tokens": 2, "output_tokens": 1, **usage}, **fields}
    expected = (BilledRequest(2, 1, service_tier=tier, cost_usd=cost),)
    assert read_response_usage(response).requests == expected
    assert LDAIMetrics.from_response(response).tokens.requests == expected


def test_invalid_counts_are_ignored():
    assert [read_usage(usage) for usage in (None, {}, "many", [1])] == [None] * 4
    assert read_usage({"input_tokens": "9", "output_tokens": -1}) == TokenUsage(0, 0, 0)


@pytest.mark.parametrize(
    ("reason", "cause"),
    [("MAX_TOKENS", "truncated"), ("content_filter: RECITATION", "content_filter"), ("?", "reply")],
)
def test_only_a_natural_stop_passes(reason, cause):
    check_stop_reason(None)
    check_stop_reason("STOP")
    with pytest.raises(RunError) as raised:
        check_stop_reason(reason)
    assert raised.value.cause == cause
