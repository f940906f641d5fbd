"""Resolve a config, track your own model call, judge the reply, and record the score.

The test kit stands in for LaunchDarkly and for the models, so this runs as it is.
"""

from ldai import LDAIMetrics, TokenUsage
from ldai.testing import Kit, ScriptedRunner, completion_flag, judge_flag

flags = {"support-bot": completion_flag("You help with {{product}}."), "accuracy": judge_flag()}
kit = Kit(flags, runner_factory=lambda config: ScriptedRunner(0.9))
ai, context = kit.ai, kit.context


def call_your_model(config, question):
    return {"text": "Within 30 days.", "usage": TokenUsage(total=30, input=25, output=5)}


question = "When can I get a refund?"
config = ai.completion_config("support-bot", context, variables={"product": "billing"})
tracker = config.create_tracker()
reply = tracker.track_metrics_of(
    lambda reply: LDAIMetrics(success=True, tokens=reply["usage"]),
    lambda: call_your_model(config, question),
)

judge = ai.create_judge("accuracy", context)
if judge is not None:
    tracker.track_judge_result(judge.evaluate(question, reply["text"]))

for event in kit.events:
    print(event.name, event.value)
