import json
import re

import pytest
from genai_prices import Usage, calc_price

from ldai import DataError, batch, rubrics
from ldai.providers import Providers, Route
from tests.support.batch_api import reply_with_embedded_score
from tests.support.helpers import run_script

ROWS = [{"input": "q", "output": "s=0.5 "}]
PRICES_TOML = '[prices."ollama:qwen"]\ninput = 2\noutput = 10.0\ncached = 1\n'


def compute_list_price(model, provider_id, input_tokens, **context):
    usage = Usage(input_tokens=input_tokens, output_tokens=100)
    return float(
        calc_price(usage, model, provider_id=provider_id, price_context=context).total_price
    )


@pytest.fixture
def compute_cost(server):
    """Runs judges on one row, against a reply with this usage and these top-level fields."""

    def compute_cost(model, input_tokens=1000, usage=(), fields=(), judge_count=1, **options):
        def build_reply(format, body):
            status, content = reply_with_embedded_score(format, body)
            counts = {"input_tokens": input_tokens, "output_tokens": 100, **dict(usage)}
            return status, {**content, "usage": counts, **dict(fields)}

        server.reply = build_reply
        route = Route.from_env("anthropic" if model.startswith("anthropic") else "openai")
        with Providers(routes={model.partition(":")[0]: route}) as providers:
            judges = [
                rubrics.Rubric("Right?", key=f"j{n}").judge(model, runner_factory=providers)
                for n in range(judge_count)
            ]
            costs = [record.cost_usd for record in batch.run(ROWS, judges, combine=True, **options)]
        return None if None in costs else pytest.approx(sum(costs))

    return compute_cost


@pytest.mark.parametrize(("tier", "factor"), [("default", 1), ("flex", 0.5), ("priority", 2)])
def test_cost_follows_the_service_tier_of_the_reply(compute_cost, tier, factor):
    standard_cost = compute_list_price("gpt-6-luna", "openai", 1000)
    assert (
        compute_cost("openai:gpt-6-luna", fields={"service_tier": tier}) == standard_cost * factor
    )


def test_tier_without_a_list_price_is_unknown(compute_cost):
    assert compute_cost("openai:gpt-6.2-sol", fields={"service_tier": "flex"}) is None


@pytest.mark.parametrize("input_tokens", [98_000, 100_000, 100_001])
@pytest.mark.parametrize("judge_count", [1, 3])
def test_long_context_price_starts_at_the_real_boundary(compute_cost, input_tokens, judge_count):
    expected = compute_list_price("claude-haiku-5-5", "anthropic", input_tokens)
    assert (expected > 0.05) == (input_tokens > 100_000)
    cost = compute_cost("anthropic:claude-haiku-5-5", input_tokens, judge_count=judge_count)
    assert cost == expected


@pytest.mark.parametrize("judge_count", [1, 2])
@pytest.mark.parametrize("model", ["openrouter:acme/unlisted", "openrouter:openai/gpt-6-luna"])
def test_gateway_figure_is_the_cost(compute_cost, model, judge_count):
    assert compute_cost(model, usage={"cost": 0.125}, judge_count=judge_count) == 0.125


@pytest.mark.parametrize(("region", "model_id"), [("global", "global."), ("us", "us.")])
def test_bedrock_cost_follows_the_inference_profile(vendor, kit, region, model_id):
    name = "anthropic.claude-sonnet-5"
    flag = rubrics.Rubric("Right?").to_flag()
    kit.set_flag(
        "j", {**flag, "provider": {"name": "bedrock"}, "model": {"name": name, "region": region}}
    )
    with Providers(routes={"bedrock": vendor.route("converse")}) as providers:
        [record] = batch.run(
            ROWS, [kit.ai.create_judge("j", kit.context, runner_factory=providers)]
        )
    usage = Usage(input_tokens=10, output_tokens=5, cache_read_tokens=3, cache_write_tokens=1)
    expected = calc_price(usage, model_id + name, provider_id="aws").total_price
    assert record.cost_usd == pytest.approx(float(expected))


def test_unlisted_model_is_unknown_until_prices_are_given(compute_cost, tmp_path):
    options = {"usage": {"input_tokens_details": {"cached_tokens": 400}}, "out": "out.jsonl"}
    assert compute_cost("ollama:qwen", **options) is None
    (tmp_path / "prices.toml").write_text(PRICES_TOML, "utf-8-sig")
    expected = (600 * 2 + 400 * 1 + 100 * 10) / 1e6
    assert compute_cost("ollama:qwen", prices="prices.toml", **options) == expected


@pytest.mark.parametrize("route", ["openai"])
def test_prices_override_the_list_and_are_halved_in_a_batch(run_eval, tmp_path):
    prices = {"OpenAI:gpt-6-luna": {"input": 100_000, "output": 0}}
    (tmp_path / "prices.json").write_text(json.dumps(prices))
    run_eval("--batch-api --out out.jsonl --prices prices.json")
    assert [record.cost_usd for record in batch.load_results("out.jsonl")] == [1, *[0.5] * 5]


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        ('["qwen"]\ninput = 1\noutput = 1', "'qwen' must be a table named"),
        ('["a:b"]\ninput = 1', "no output price"),
        ('["a:b"]\ninput = -1\noutput = 1', "input must be .* got -1"),
        ('["a:b"]\ninput = nan\noutput = 1', "got nan"),
        ('["a:b"]\ninput = "$1"\noutput = 1', r"got '\$1'"),
        ('["a:b"]\ninput = 1\noutput = 1\nouptut = 1', "'ouptut'"),
        ("", "has no prices"),
        ("[a:b]", "not valid TOML or JSON"),
        ('{"prices": 3}', "got 3"),
    ],
)
def test_invalid_prices_file_names_the_file_and_the_value(
    compute_cost, server, tmp_path, content, expected_text
):
    (tmp_path / "prices.toml").write_text(content)
    with pytest.raises(DataError, match=f"prices.toml.*{expected_text}"):
        compute_cost("ollama:qwen", prices="prices.toml")
    assert server.direct_bodies == []


def test_dry_run_shows_the_cost_with_and_without_the_batch_api(run_eval, server):
    [estimate] = json.loads(run_eval("--dry-run --json").stdout)["judges"]
    expected = pytest.approx(estimate["cost_usd"] * (1 + 5 / 2) / 6)  # The probe is direct.
    assert estimate["batch_api_cost_usd"] == estimate["batch_api_min_cost_usd"] == expected
    assert "with --batch-api" in run_eval("--dry-run").stdout
    assert "without --batch-api" in run_eval("--dry-run --batch-api --out out.jsonl").stdout
    assert server.direct_bodies == []


def test_dry_run_promises_no_cache_hits_in_a_batch(run_eval, write_flags):
    write_flags("Check each claim against the policy. " * 2000)
    [estimate] = json.loads(run_eval("--dry-run --json").stdout)["judges"]
    assert (
        estimate["batch_api_min_cost_usd"] < estimate["cost_usd"] < estimate["batch_api_cost_usd"]
    )
    for options in ("--dry-run", "--dry-run --batch-api --out out.jsonl"):
        headline = " ".join(run_eval(options).stdout.split())
        assert re.search(r"\$[\d.]+ to \$[\d.]+, depending on prompt cache hits", headline)


@pytest.mark.parametrize("route", ["openai"])
def test_dry_run_shows_an_unknown_price_as_unknown(run_eval, tmp_path):
    assert "give --prices for ollama:qwen" in run_eval("--dry-run --model ollama:qwen").stdout
    (tmp_path / "prices.toml").write_text(PRICES_TOML)
    result = run_eval("--dry-run --model ollama:qwen --prices prices.toml --json")
    [estimate] = json.loads(result.stdout)["judges"]
    assert estimate["cost_usd"] == pytest.approx(
        (estimate["input_tokens"] * 2 + estimate["output_tokens"] * 10) / 1e6
    )
    assert estimate["batch_api_cost_usd"] is None


def test_estimate_counts_images_and_the_service_tier(server):
    image = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    rows = [{"input": [{"role": "user", "content": [image]}], "output": "A cat."}]
    with Providers() as providers:
        standard, flex, text_only = (
            batch.estimate(
                rows,
                [
                    rubric.judge(
                        "openai:gpt-6-luna", runner_factory=providers, parameters=parameters
                    )
                ],
            )[0]
            for rubric, parameters in (
                (rubrics.Rubric("Right?"), None),
                (rubrics.Rubric("Right?"), {"service_tier": "flex"}),
                (rubrics.Rubric("Right?", media="omit"), None),
            )
        )
    assert standard.input_tokens > text_only.input_tokens + 500
    assert flex.cost_usd == pytest.approx(standard.cost_usd / 2)


def test_second_process_reads_list_prices_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = """
import sys, time
time.time = lambda: 1.8e9  # The cache expires at midnight.
from ldai import batch, rubrics
from ldai.providers import Providers
providers = Providers(defer_credentials=True)
judge = rubrics.Rubric("Right?").judge("openai:gpt-6-luna", runner_factory=providers)
[estimate] = batch.estimate([{"input": "q", "output": "a"}], [judge])
print(estimate.cost_usd, "genai_prices" in sys.modules)
"""
    first, second = (run_script(script).split() for _ in range(2))
    assert (first[1], second) == ("True", [first[0], "False"])
    for path in (tmp_path / "ldai" / "prices").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert run_script(script).split() == first


@pytest.mark.parametrize("route", ["openai"])
def test_prices_file_overrides_the_prices_of_a_suite(run_eval, tmp_path):
    (tmp_path / "suite.toml").write_text(PRICES_TOML)
    (tmp_path / "free.toml").write_text('["ollama:qwen"]\ninput = 0\noutput = 0\n')
    options = "--suite suite.toml --model ollama:qwen --dry-run --json"
    suite_cost, file_cost = (
        json.loads(run_eval(f"{options} {more}").stdout)["judges"][0]["cost_usd"]
        for more in ("", "--prices free.toml")
    )
    assert suite_cost > file_cost == 0
