"""The bill from a simulated provider that follows OpenAI's rules for caching and batches.

    python benchmarks/bill.py [PYTHON_WITH_THE_OFFICIAL_SDK]

No vendor is called: tests/support/billing.py has the rules for input. The unit is the price of one
standard input token. A verdict is 100 output tokens at 5 units each, and a batch costs half.
"""

import asyncio
import json
import math
import sys
import tempfile
from pathlib import Path
from time import monotonic

from harness import QUESTION
from simulated_vendor import LATENCY_SECONDS, build_verdict_response, get_api_format, start_judges

from ldai import batch
from ldai.providers import Providers, Route
from ldai.rubrics import Rubric
from tests.support.batch_api import API_KEY, FakeBatchVendor, build_verdict, get_output_schema
from tests.support.billing import BillingSimulator
from tests.support.vendor_replies import REPLIES, FakeResponse

VERDICT_COST = 100 * 5
BATCH_DISCOUNT = 0.5
THREE_JUDGES = {"responses": 100, "callers": 8, "judges": 3}
WORKLOADS = {
    "2,000-token rubrics, 500-token responses": {"rubric_tokens": 2000, "sizes": [500]},
    "300-token rubrics, 3,000-token responses": {"rubric_tokens": 300, "sizes": [3000]},
    "The same, combined": {"rubric_tokens": 300, "sizes": [3000], "combine": True},
    "One call, 2,000-token rubric": {
        **dict.fromkeys(THREE_JUDGES, 1),
        "rubric_tokens": 2000,
        "sizes": [500],
    },
}


async def measure_direct_bill(python, job):
    """Return the input bill and the output bill of the SDK that `python` has installed."""
    simulator = BillingSimulator()

    async def handle_request(request):
        body = await request.json()
        _, start_reply = simulator.begin(get_api_format(request), body, monotonic())
        await asyncio.sleep(LATENCY_SECONDS)
        start_reply()
        return build_verdict_response(request, body)

    async with start_judges(python, handle_request, job) as run_judges:
        verdict_count = await run_judges()
    assert verdict_count == job["responses"] * job["judges"]
    return simulator.total, verdict_count * VERDICT_COST


def measure_batch_bill(job, *, has_cache_hits):
    """Return the input bill and the output bill of `batch_api=True`, direct probes included."""
    simulator, bill = BillingSimulator(), [0, 0]

    def make_reply_function(factor):
        def reply(format, body):
            total_before = simulator.total
            _, start_reply = simulator.begin(format, body, 0 if has_cache_hits else math.inf)
            start_reply()
            content = json.dumps(build_verdict(get_output_schema(body), 0.9))
            bill[0] += factor * (simulator.total - total_before)
            bill[1] += factor * VERDICT_COST * content.count('"score"')
            return 200, {**REPLIES[format](FakeResponse(content)), "usage": None}

        return reply

    rows = [
        batch.Row(QUESTION, build_text(f"{n}: ", job["sizes"][0])) for n in range(job["responses"])
    ]
    with FakeBatchVendor() as server, tempfile.TemporaryDirectory() as directory:
        server.reply = make_reply_function(1)
        server.reply_in_batch = make_reply_function(BATCH_DISCOUNT)
        route = Route("responses", f"{server.url}/v1", API_KEY)
        with Providers(routes={"openai": route}) as providers:
            criteria = [
                Rubric(
                    build_text(f"Rubric {n}. ", job["rubric_tokens"]),
                    key=f"judge-{n}",
                ).judge("openai:gpt-6-luna", runner_factory=providers)
                for n in range(job["judges"])
            ]
            out, combine = Path(directory, "results.jsonl"), job.get("combine", False)
            results = batch.run(rows, criteria, out=out, combine=combine, batch_api=True)
    assert [record.score for record in results] == [0.9] * len(rows) * len(criteria)
    return bill


def build_text(prefix, token_count):
    return (prefix + "Check each claim. " * token_count)[: 4 * token_count]


def main(peer_python=None):
    print("A simulation. By default, 3 judges score 100 responses, 8 at a time.")
    for name, workload in WORKLOADS.items():
        job = THREE_JUDGES | workload
        peer_bill = peer_python and asyncio.run(measure_direct_bill(peer_python, job))
        bills = {
            "official SDK": peer_bill,
            "ldai": asyncio.run(measure_direct_bill(sys.executable, job)),
            "--batch-api": measure_batch_bill(job, has_cache_hits=True),
            "--batch-api, no cache hit": measure_batch_bill(job, has_cache_hits=False),
        }
        print(name)
        for label, bill in bills.items():
            if bill and peer_bill:
                ratios = f"{sum(bill) / sum(peer_bill):.3f} (input {bill[0] / peer_bill[0]:.3f})"
                print(f"  {label}: {sum(bill):,.0f}, ratio {ratios}", flush=True)
            elif bill:
                print(f"  {label}: {sum(bill):,.0f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
