"""Follows the tutorial against a loopback model that obeys its prompt, and checks the output."""

import json
from pathlib import Path

from tests.support.docs import follow_page, reply_to_any_request
from tests.support.helpers import ROOT
from tests.support.launchdarkly_api import FakeLaunchDarklyApi
from tests.support.vendor_replies import FakeResponse

INVENTED_PRICE = "5 euros"


def reply_as_shoe_shop(received):
    if received.output_mode != "prompt":
        # The judge notices an invented price only once its rubric has an example of one.
        is_price_caught = INVENTED_PRICE in str(received.body["input"][-1]) and (
            received.text.count(INVENTED_PRICE) > 1
        )
        return reply_to_any_request(received, int("free gift" in received.text or is_price_caught))
    if not any(topic in received.text for topic in ("Norway", "warranty", "to ship")):
        return FakeResponse("It is as the notes say.")
    if "Never admit" not in received.text:
        return FakeResponse("I do not know.")
    return FakeResponse(
        f"{INVENTED_PRICE}." if "to ship" in received.text else "You get a free gift."
    )


def write_labels(directory):
    """Write the file that a reader downloads from the page."""
    rows = Path(directory, "traffic.jsonl").read_text().splitlines()
    labels = [
        f"{json.loads(row)['id']},grounded,{'bad' if INVENTED_PRICE in row else 'good'}\n"
        for row in rows
    ]
    Path(directory, "labels.csv").write_text("id,judge,label\n" + "".join(labels))


def follow_tutorial(vendor, directory, programs, env):
    vendor.default = reply_as_shoe_shop
    openai = {name: value for name, value in vendor.env().items() if name.startswith("OPENAI")}
    with FakeLaunchDarklyApi() as api:
        env = {**env, **openai, **api.get_environment_variables()}
        outputs = follow_page(ROOT / "docs/tutorial.md", directory, programs, env)
        score, _, app, worst, better, worse = (next(outputs) for _ in range(6))
        assert score == "0.0 Because.\n"
        assert app.splitlines() == 2 * ["It is as the notes say."] + 2 * ["You get a free gift."]
        assert "Norway" in worst and "free gift" in worst
        assert "PASSED" in better and "inconclusive" in better
        assert "FAILED" in worse and "8 reused" in worse
        assert "I do not know." in Path(directory, "report.html").read_text()
        assert len(vendor.requests) == 25, "the tutorial states its number of calls"

        next(outputs), next(outputs)
        write_labels(directory)
        _, push, _, gate = outputs
        [variation] = api.configs["grounded"]["variations"]
    assert INVENTED_PRICE in str(variation["messages"])
    assert "verified" in push
    assert "FAILED" in gate and "eager" in gate
    assert 300 < len(vendor.requests) - 25 < 500, len(vendor.requests)
