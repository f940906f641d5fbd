"""A judge that is defined in code."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from typing import Any

lazy from ldclient import Context

from ldai._configs.config import Variables, parse_judge_config
from ldai._configs.template import Template
from ldai._judges.judge import Judge, build_judge
from ldai._judges.scales import ScaleSpec, parse_scale
from ldai._judges.spec import JudgeSpec, MediaMode, parse_options
from ldai._runners.runner import RunnerChoice, RunnerFactory
from ldai._values import drop_none
from ldai.errors import MisuseError, NoRunnerError, RouteError
from ldai.models import JudgeOverride, ModelRef
lazy from ldai.providers import Providers


@dataclass(frozen=True)
class Rubric:
    """A judge's instructions and scale, defined in code.

    Args:
        text: The rubric. It is a template, as a flag's is, so it can name `{{documents}}`,
            `{{expected_output}}` or variables of your own.
        key: The judge's name in results.
        scale: A range such as `[1, 5]`, or labels such as `{"yes": 1, "no": 0}`. By default it is
            the range that the text states, or else 0 to 1.
        lower_is_better: Whether a low score is better.
        threshold: The score that passes. Default: 0.5.
        media: `"omit"` replaces images and PDFs with placeholders. Default: `"send"`.
        metric_key: The metric that scores are recorded under, by default `$ld:ai:judge:` and `key`.

    Example:
        polite = Rubric("Is the reply polite?", key="polite", scale={"yes": 1, "no": 0})
        result = polite.judge("openai:gpt-6-luna").evaluate("Any refunds?", "Read the terms.")
    """

    text: str
    _: KW_ONLY
    key: str = "rubric"
    scale: ScaleSpec | None = None
    lower_is_better: bool | None = None
    threshold: float | None = None
    media: MediaMode | None = None
    metric_key: str | None = None

    def __post_init__(self) -> None:
        if not self.text.strip() or not self.key.strip():
            raise ValueError(f"a rubric needs a text and a key, got key={self.key!r}")
        Template(self.text)
        parse_options(self.scale, self.threshold, self.media)

    def judge(
        self,
        model: str | None = None,
        *,
        runner: RunnerChoice = None,
        runner_factory: RunnerChoice = None,
        parameters: Mapping[str, Any] | None = None,
        variables: Variables = None,
        context: Context | None = None,
        sampling_rate: float = 1.0,
    ) -> Judge:
        """Build the judge. It needs no LaunchDarkly client, and sends no events.

        Args:
            model: The model as `ROUTE:NAME`, such as `"anthropic:claude-sonnet-5"`, or `"local"`.
            runner: A runner, a function or a factory. Default: a shared `Providers()`.
            runner_factory: A factory, whatever its signature.
            parameters: The model's parameters, such as `{"temperature": 0}`.
            variables: Values for the rubric's `{{names}}`.
            context: The value of `{{ldctx}}`. Default: an anonymous context.
            sampling_rate: The fraction of responses that `evaluate` scores.

        Raises:
            MisuseError: There is neither a model nor a runner, or the factory gave no runner.
            RouteError: `model` is malformed, or its route is unknown or lacks credentials.
        """
        if runner is None and runner_factory is None:
            if model is None:
                raise MisuseError('a judge needs a model, such as "openai:gpt-6-luna", or runner=')
            runner_factory = _get_shared_providers()
        spec = self.to_spec(model, parameters=parameters, variables=variables, context=context)
        try:
            return build_judge(replace(spec, sampling_rate=sampling_rate), runner, runner_factory)
        except NoRunnerError as error:
            raise MisuseError(f"the judge {self.key!r} cannot be built: {error}") from error

    def to_spec(
        self,
        model: str | None = None,
        *,
        parameters: Mapping[str, Any] | None = None,
        variables: Variables = None,
        context: Context | None = None,
    ) -> JudgeSpec:
        """Return the judge's definition. The arguments are those of `judge`."""
        flag = self.to_flag(model, parameters=parameters)
        config = parse_judge_config(self.key, flag, context, variables)
        if model is not None:
            # A model that is named in code is trusted as an override is, unlike a flag's.
            name, route = _parse_model(model)
            config = config.with_override(JudgeOverride(name or None, route))
        return JudgeSpec(config)

    def to_flag(
        self, model: str | None = None, *, parameters: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Return the same judge as a flag's payload. The arguments are those of `judge`."""
        name, route = ("", "") if model is None else _parse_model(model)
        scale = self.scale and parse_scale(self.scale).to_json()
        if (route, self.key) == ("local", "faithfulness"):
            scale = None  # The local judge answers this one question, on a scale of 0 to 1.
        custom = drop_none(
            scale=scale,
            lowerIsBetter=self.lower_is_better,
            threshold=self.threshold,
            media=self.media,
        )
        settings = drop_none(parameters=parameters and dict(parameters), custom=custom or None)
        return drop_none(
            _ldMeta={"enabled": True, "mode": "judge"},
            provider={"name": route} if route else None,
            model={"name": name, **settings} if name or settings else None,
            messages=[{"role": "system", "content": self.text}],
            evaluationMetricKey=self.metric_key or f"$ld:ai:judge:{self.key}",
        )


def _parse_model(model: str) -> ModelRef:
    try:
        return ModelRef.parse(model)
    except ValueError as error:
        raise RouteError(str(error)) from None


@cache
def _get_shared_providers() -> RunnerFactory:
    return Providers()
