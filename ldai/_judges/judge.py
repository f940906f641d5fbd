"""The criterion that asks a model for a verdict, and the function that builds one from a spec."""

import json
import os
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, Unpack

from ldai._configs.config import AIJudgeConfig
from ldai._evaluation.criterion import Criterion, apply_sampling, compute_short_hash
from ldai._evaluation.protocols import describes_check
from ldai._evaluation.run import DEFAULT_TIMEOUT
from ldai._evaluation.sampling import clamp_sampling_rate
from ldai._judges.base import BaseJudge, build_prompt
from ldai._judges.spec import JudgeOptions, JudgeSpec
from ldai._messages.sample import Input, Output, Sample, SampleFields
from ldai._runners.adapter import accepts_override, adapt_runner
from ldai._runners.runner import RunnerChoice, UnusableRunner
from ldai._template_data import to_template_json
from ldai.errors import MisuseError, RunError
from ldai.models import JudgeOverride, JudgeResult
lazy from ldai._judges.combined import combine_judges
lazy from ldai._judges.pairwise import Comparison, PairwiseComparison
lazy from ldai._messages.redaction import redact_value

_to_canonical_json = json.JSONEncoder(sort_keys=True, default=str).encode


class Judge(BaseJudge):
    """Scores responses with a judge config and a runner. Get one from `create_judge`.

    A judge is stateless and thread-safe. It records the usage of its own model call, but never its
    score: pass the result to `track_judge_result` on the tracker of the run that was judged.

    Args:
        config: The rubric, the model and the metric key.
        runner: A runner, a function or a factory.
        sampling_rate: The fraction of responses that `evaluate` scores.
        runner_factory: A factory, which is used if there is no `runner`.
        **options: `scale`, `lower_is_better`, `threshold` and `media`, as in `create_judge`.
    """

    def __init__(
        self,
        config: AIJudgeConfig,
        runner: RunnerChoice = None,
        sampling_rate: float = 1.0,
        *,
        runner_factory: RunnerChoice = None,
        **options: Unpack[JudgeOptions],
    ) -> None:
        self.spec = spec = JudgeSpec(config, sampling_rate, **options)
        settings = spec.resolve()
        self.key, self.metric_key = config.key, config.evaluation_metric_key
        self.sampling_rate = 1.0 if sampling_rate == 1 else clamp_sampling_rate(sampling_rate)
        self.variable_names = config.variable_names
        if config.variable_names and (redact := self.redact):
            try:
                config = config.with_variables(redact_value(config.variables, redact))
            except RunError as error:  # No factory may receive the original variables.
                runner = UnusableRunner(str(error))
        prompt = build_prompt(config, settings.scale) if settings.scale.instruction else None
        self.adapter = adapter = adapt_runner(config, runner, runner_factory, prompt)
        if not adapter.reads_prompt:
            settings = spec.resolve(infers_scale=False)
        self.scale, self.threshold, self.media, self.lower_is_better, self.direction, _ = settings
        self.runner, self.served_by = adapter.runner, adapter.served_by
        is_own_model = self.served_by == config.served_by
        self.config = config if is_own_model else config.with_model(*self.served_by)
        self.config_error = adapter.config_error or settings.error or self._find_config_error()

    def _find_config_error(self) -> str | None:
        config, adapter = self.config, self.adapter
        if config.has_classifiers:
            return f"the judge {self.key!r} uses classifiers, which ldai cannot run"
        needs_rubric = adapter.takes_whole_request and not adapter.owns_model
        if needs_rubric and not config.rubric_source.strip():
            return f"the judge {self.key!r} has no rubric"
        if not self.metric_key:
            return f"judge config {self.key!r} has no evaluationMetricKey"
        return None

    def evaluate_messages(
        self, messages: Input, response: Output, sampling_rate: float | None = None, **options: Any
    ) -> JudgeResult:
        """The same as `evaluate`, under the name that LaunchDarkly's SDK uses for messages."""
        return self.evaluate(messages, response, sampling_rate, **options)

    async def evaluate_messages_async(
        self, messages: Input, response: Output, sampling_rate: float | None = None, **options: Any
    ) -> JudgeResult:
        """The async form of `evaluate_messages`."""
        return await self.evaluate_async(messages, response, sampling_rate, **options)

    def evaluate_conversation(
        self,
        messages: Input,
        sampling_rate: float | None = None,
        *,
        sampling_key: str | None = None,
        timeout: float | None = None,
        **fields: Unpack[SampleFields],
    ) -> JudgeResult:
        """Score all the assistant's turns in `messages` as a whole. The rest is as in `evaluate`.

        Raises:
            MisuseError: The conversation has no assistant turn.
        """
        sample = Sample.from_conversation(messages, **fields)
        skipped = apply_sampling(self, sampling_rate, sampling_key)
        return skipped or self.evaluate_sample(sample, timeout=timeout)

    async def evaluate_conversation_async(
        self,
        messages: Input,
        sampling_rate: float | None = None,
        *,
        sampling_key: str | None = None,
        timeout: float | None = None,
        **fields: Unpack[SampleFields],
    ) -> JudgeResult:
        """The async form of `evaluate_conversation`."""
        sample = Sample.from_conversation(messages, **fields)
        skipped = apply_sampling(self, sampling_rate, sampling_key)
        return skipped or await self.evaluate_sample_async(sample, timeout=timeout)

    def compare(
        self,
        input: Input,
        a: Output,
        b: Output,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        **fields: Unpack[SampleFields],
    ) -> Comparison:
        """Ask which of two responses is better, in both orders concurrently. It is not sampled.

        Args:
            input: The conversation that both respond to.
            a: A response, or an agent's run, whose own steps the judge then sees.
            b: The other response or run.
            timeout: The seconds for both calls.
            **fields: `expected`, `documents`, `variables` and the other fields of a `Sample`.

        Returns:
            The preference that holds in both orders.
        """
        return PairwiseComparison(self, input, a, b, timeout, fields).run()

    async def compare_async(
        self,
        input: Input,
        a: Output,
        b: Output,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        **fields: Unpack[SampleFields],
    ) -> Comparison:
        """The async form of `compare`."""
        return await PairwiseComparison(self, input, a, b, timeout, fields).run_async()

    def fingerprint(self) -> str | None:
        """Describe the request, or return `None` if the runner has no fingerprint of its own."""
        runner = self.adapter.fingerprint() if describes_check(self, "fingerprint") else None
        if runner is None:
            return None
        config, model = self.config, self.config.model
        # Stored results are keyed by this string, so a change to its form makes users pay again.
        # It excludes the flag's version: an edit that leaves these fields alone changes no score.
        messages = config.to_dict().get("messages")
        fields = [messages, model and model.parameters, model and model.region]
        if self.variable_names:  # Rendered messages do not show which variable fills a tag.
            variables = to_template_json(dict(sorted(config.variables.items())))
            fields += [config.rubric_source, variables, *config.render_nested_context_tags()]
        return self._serialize(fields, runner)

    @cached_property
    def judge_fingerprint(self) -> str | None:
        """A short hash of the rubric's template, the scale, the model and its parameters."""
        model = self.config.model
        fields = [self.config.rubric_source, model and (model.parameters or None)]
        return compute_short_hash(self._serialize(fields, type(self).__name__))

    def _serialize(self, fields: list[Any], runner: str) -> str:
        name, provider = self.served_by
        route = provider.lower().partition(":")[0]
        values = [name, route, fields, runner, self.scale.to_json()]
        return _to_canonical_json([*values, "omit"] if self.media == "omit" else values)

    def get_combine_key(self) -> Hashable:
        """Return what judges must share to share a call. A simple runner takes only one rubric."""
        adapter, model = self.adapter, self.config.model
        if self.config_error is not None or not adapter.takes_whole_request:
            return None
        settings = model and [model.parameters or None, model.region]
        name, provider = self.served_by
        owners = id(adapter.factory or adapter.runner), id(self.config.redact)
        settings_json = _to_canonical_json(settings)
        return owners, name, provider.lower(), settings_json, self.media

    def combine(self, criteria: Sequence[Judge], sample: Sample) -> Sequence[Criterion]:
        """Return a replacement for each of these judges, such that they make one call."""
        return combine_judges(criteria, sample)


def build_judge(
    spec: JudgeSpec,
    runner: RunnerChoice = None,
    runner_factory: RunnerChoice = None,
    *,
    default_override: JudgeOverride | None = None,
    judge_class: Callable[..., Any] = Judge,
) -> Judge:
    """Build the judge that `spec` defines.

    Overrides take precedence in this order: `spec.override`, one that is already in the config,
    `default_override`, and the environment. None applies to a runner that owns its model.

    Raises:
        NoRunnerError: There is no factory, or it raised or returned `None`.
    """
    config = spec.config
    if accepts_override(runner):
        model = os.environ.get("LDAI_JUDGE_MODEL", "").strip()
        route = os.environ.get("LDAI_JUDGE_ROUTE", "").strip()
        override = JudgeOverride(model or None, route or None) if model or route else None
        for layer in (default_override, config.override, spec.override):
            override = layer.merge_with(override) if layer else override
        config = config.with_override(override) if override else config
    elif spec.override is not None:
        raise MisuseError("override= needs a factory or a @chat_runner: this runner owns its model")
    judge: Judge = judge_class(
        config,
        runner,
        spec.sampling_rate,
        runner_factory=runner_factory,
        scale=spec.scale,
        lower_is_better=spec.lower_is_better,
        threshold=spec.threshold,
        media=spec.media,
    )
    judge.spec.override = spec.override
    return judge
