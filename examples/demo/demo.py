"""Judges two RAG replies with a local model, and finds the sentence that is made up.

It needs no account and no API key. The first run downloads the model.
"""

import textwrap
from pathlib import Path

from ldclient import Config, Context, LDClient
from ldclient.integrations import Files
from ldclient.interfaces import EventProcessor

from ldai import LDAIClient
from ldai.providers.local import GroundednessRunner

HERE = Path(__file__).parent

QUESTION = "I bought an annual plan last week. Can I get my money back?"
DOCUMENTS = [
    "Annual plans can be refunded in full within 30 days of purchase. After 30 days, we refund "
    "the unused months, less a fee of 10 euros. Monthly plans are not refunded, but can be "
    "cancelled at any time.",
    "To ask for a refund, open Settings, choose Billing and select Request refund. Only the owner "
    "of the workspace can do this. Refunds go back to the original payment method and arrive in "
    "5 to 10 business days.",
    "When a plan ends, the workspace becomes read-only. We keep its data for 90 days, and you can "
    "export it as CSV during that time.",
]
ANSWER = (
    "Yes, you can get a full refund on an annual plan within 30 days of buying it. The workspace "
    "owner can request it under Billing in Settings. The money goes back to your original payment "
    "method in 5 to 10 business days. "
)
UNSUPPORTED_CLAIM = "We will also send you a 20% discount voucher for your next purchase. "
ENDING = "Your data is kept for 90 days after the plan ends. Let me know if you have any questions!"


class PrintEvents(EventProcessor):
    """Shows the scores that would go to LaunchDarkly."""

    def __init__(self, config):
        pass

    def send_event(self, event):
        if getattr(event, "key", "").startswith("$ld:ai:judge:"):
            print(f"Event:    {event.key} = {event.metric_value:.2f} on {event.data['configKey']}")

    def flush(self):
        pass

    def stop(self):
        pass


def print_field(label, text):
    for line in text.splitlines():
        print(textwrap.fill(line, 100, initial_indent=f"{label:10}", subsequent_indent=" " * 12))
        label = ""


flags = Files.new_data_source(paths=[str(HERE / "flags.json")])
config = Config("no-key-needed", update_processor_class=flags, event_processor_class=PrintEvents)
context = Context.create("demo-user")

with LDClient(config) as ld_client:
    ai = LDAIClient(ld_client)
    judge = ai.create_judge("groundedness", context, runner=GroundednessRunner())
    bot = ai.completion_config("support-bot", context, variables={"source": "\n".join(DOCUMENTS)})
    print_field("Question:", QUESTION)
    print_field("Sources:", "\n".join(DOCUMENTS))

    # An application would get each reply from the model that `bot` names.
    for reply in (ANSWER + ENDING, ANSWER + UNSUPPORTED_CLAIM + ENDING):
        result = judge.evaluate(QUESTION, reply, documents=DOCUMENTS)
        if not result.success:
            raise SystemExit(f"The judge failed: {result.error_message}")
        print()
        print_field("Reply:", reply)
        print_field("Score:", f"{result.score:.2f}")
        print_field("Why:", result.reasoning)
        bot.create_tracker().track_judge_result(result)
