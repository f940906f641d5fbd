"""One rubric and one response, graded by two vendors. Set OPENAI_API_KEY and ANTHROPIC_API_KEY."""

from ldai import JudgeOverride, Panel
from ldai.providers import Providers
from ldai.testing import Kit, judge_flag

overrides = [JudgeOverride("gpt-6-luna", "openai"), JudgeOverride("claude-haiku-5-5", "anthropic")]

with Kit({"accuracy": judge_flag()}, runner_factory=Providers()) as kit:
    judges = [
        kit.ai.create_judge("accuracy", kit.context, override=override) for override in overrides
    ]
    result = Panel(judges, aggregate="mean").evaluate("What is the capital of Norway?", "Oslo.")

for override, member in zip(overrides, result.members, strict=True):
    print(override.route, member.score, member.reasoning or member.error_message)
print("mean", result.score)
