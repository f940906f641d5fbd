"""User code that must pass strict mypy. It is checked, and never run."""

from typing import Any, assert_type

from ldclient import Context, LDClient

import ldai
from ldai.checks import Contains, criterion
from ldai.providers import Providers


class Blocking:
    def __init__(self, config: ldai.AIJudgeConfig) -> None:
        self.rubric = config.messages

    def run(self, input: str, output_type: dict[str, Any] | None = None) -> ldai.RunnerResult:
        return ldai.RunnerResult("", ldai.LDAIMetrics(success=True))


class Awaiting:
    async def run(self, text: str, schema: dict[str, Any] | None = None) -> ldai.RunnerResult:
        return ldai.RunnerResult("", ldai.LDAIMetrics(success=True))


class Short(ldai.Criterion):
    def check(self, sample: ldai.Sample) -> ldai.Verdict:
        return ldai.Verdict(1)


@criterion(key="polite")
async def polite(sample: ldai.Sample) -> bool:
    return "please" in sample.output


def blocking(ld_client: LDClient, context: Context) -> None:
    with ldai.LDAIClient(ld_client, runner_factory=Providers()) as ai:
        config = ai.completion_config("bot", context, variables={"n": 1})
        assert_type(config.model, ldai.ModelConfig | None)
        assert_type(config.create_tracker().track_metrics_of(lambda _: None, lambda: 1), int)
        if judge := ai.create_judge("accuracy", context, runner=Blocking):
            panel = ldai.Panel([judge, Short(), polite, Contains("a", key="has-a")])
            assert_type(judge.evaluate("q", "a").score, float | None)
            assert_type(panel.evaluate("q", "a").spread, float | None)
            assert_type(ldai.Evaluator([judge, panel]).evaluate("q", "a"), list[ldai.JudgeResult])


async def awaiting(ai: ldai.AsyncLDAIClient, context: Context) -> None:
    assert_type(await ai.create_judge("accuracy", context, runner=Awaiting()), ldai.Judge | None)
    await ai.create_judge("accuracy", context, no_such_option=1)  # type: ignore[call-arg]
    if model := await ai.create_model("bot", context):
        async for text in model.stream_async("q", [{"role": "user", "content": "Hi"}]):
            assert_type(text, str)
