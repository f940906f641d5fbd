"""Resolved configs. Each holds its own copies of mutable values, so a caller may change them."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self

lazy from ldclient import Context

from ldai._configs.payload import ConfigKind, FlagPayload, parse_flag
from ldai._configs.template import TemplateError
from ldai._logging import RateLimitedLogger
from ldai._template_data import PrivateAttributes
from ldai._values import drop_none
from ldai.errors import RunError
from ldai.models import (
    JudgeConfiguration,
    JudgeOverride,
    LDMessage,
    ModelConfig,
    ModelRef,
    ProviderConfig,
    to_payload,
)
from ldai.tracker import LDAIConfigTracker
from ldai.tracker._run_tracker import create_run_id
lazy from ldai._messages.sample import Sample

type Variables = Mapping[str, Any] | None


class ConfigDependencies(Protocol):
    """What a config needs from the client that resolved it."""

    events: Any
    privacy: PrivateAttributes
    warnings: RateLimitedLogger
    redact: Callable[[str], str] | None
    has_flags: bool

    def build_attached_evaluator(
        self, judges: Sequence[JudgeConfiguration.Judge], context: Context, variables: Variables
    ) -> Any:
        """Build the `Evaluator` of a config's attached judges."""


class _NoClient:
    """The dependencies of a config that is defined in code, and their sink: it drops all events."""

    redact, has_flags = None, False

    def __init__(self) -> None:
        self.events, self.privacy = self, PrivateAttributes(None)

    def record(self, *args: object, **kwargs: object) -> None:
        pass


class AIConfig:
    """The base class of all configs. Get one from a lookup, such as `completion_config`.

    Attributes:
        key: The flag's key.
        enabled: Whether the config is enabled for this context.
        fallback_reason: Why the default was served instead of the flag, if it was.
        served_by: The model and the provider that its runs are recorded under.
        redact: The client's `redact` function.
        has_flag: Whether a client resolved it. It is false for the config of a `Rubric`.
    """

    KIND: ClassVar[ConfigKind]

    def __init__(
        self,
        flag: FlagPayload,
        context: Context,
        host: ConfigDependencies,
        variables: Variables,
        fallback_reason: str | None = None,
    ) -> None:
        self.key = flag.key
        self.enabled = bool(flag.meta.enabled)
        self.fallback_reason = fallback_reason
        self.served_by, self.redact, self.has_flag = flag.served_by, host.redact, host.has_flags
        self._flag = flag
        self._context = context
        self._host = host
        self._run_data = flag.run_data
        # Attached judges are built later, if at all, and the caller may reuse its dict.
        self._variables = dict(variables) if variables and flag.judges else {}
        try:
            self._render(variables)
        except TemplateError:
            if self.enabled:
                raise

    @cached_property
    def model(self) -> ModelConfig | None:
        """The model's name and parameters."""
        return self._flag.model and ModelConfig(*self._flag.copy_model_fields())

    @cached_property
    def provider(self) -> ProviderConfig | None:
        """The provider of the model."""
        name = self._flag.provider
        return None if name is None else ProviderConfig(name)

    @property
    def prompt(self) -> list[LDMessage]:
        """The messages that precede the conversation."""
        return getattr(self, "messages", None) or []

    @property
    def context(self) -> Context:
        """The context that the flag was evaluated for."""
        return self._context or _create_anonymous_context()

    @property
    def problems(self) -> list[str]:
        """The parts of the flag that were skipped, or that ldai does not act on."""
        return list(self._flag.problems)

    def create_tracker(self) -> LDAIConfigTracker:
        """Start the record of one run."""
        data = {"runId": create_run_id(), **self._run_data}
        return LDAIConfigTracker(self._host.events, self._context, data, self.redact)

    def with_model(self, model: str, provider: str) -> Self:
        """Return the config with its runs recorded under the model that actually serves it."""
        if (model, provider) == self.served_by:
            return self
        run_data = self._flag.build_run_data(model, provider)
        return self._copy(_run_data=run_data, served_by=ModelRef(model, provider))

    def with_prompt(self, prompt: Sequence[LDMessage]) -> Self:
        """Return a copy of the config whose `messages` are `prompt`."""
        return self._copy(messages=list(prompt))

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-compatible dict with the flag's field names."""
        names = ("variationKey", "version", "modelKey", "modelVersion")
        meta = drop_none(**{name: self._run_data.get(name) for name in names})
        return to_payload(self, {"enabled": self.enabled, **meta})

    def __repr__(self) -> str:
        fallback = f", fallback_reason={self.fallback_reason!r}" if self.fallback_reason else ""
        return f"{type(self).__name__}(key={self.key!r}, enabled={self.enabled}{fallback})"

    def _render(self, variables: Variables) -> None:
        """Render the prompt. With `variables=None`, its templates stay unrendered."""
        raise NotImplementedError

    def _render_messages(self, variables: Variables) -> list[LDMessage] | None:
        if (messages := self._flag.messages) is None:
            return None
        context = self._host.privacy.view(self._context)
        return [LDMessage(role, text.render(variables, context)) for role, text in messages]

    def _copy(self, **changes: object) -> Self:
        other = copy(self)
        vars(other).update(changes)
        return other


class AIJudgeConfig(AIConfig):
    """A judge's rubric and metric. `model` and `provider` already reflect `override`, if any.

    Attributes:
        messages: The rubric.
        evaluation_metric_key: The metric that the judge's scores are recorded under.
        override: The override that was applied to the flag's model, route and parameters.
        declared_lower_is_better: The direction that the flag or its metric key declares, if any.
        lower_is_better: The same, but false if the direction is undeclared.
        has_classifiers: Whether it uses LaunchDarkly's hosted classifiers, which ldai cannot run.
        custom: The flag's `model.custom`, read-only. It costs less to read than `model`.
        rubric_source: The rubric's unrendered template.
        variable_names: Every name in the rubric that a variable could fill.
    """

    KIND = "judge"
    messages: list[LDMessage] | None = None

    @property
    def variables(self) -> dict[str, Any]:
        """The variables that the lookup gave, of those that the rubric names."""
        return dict(self._variables)

    def needs(self) -> list[str]:
        """Return the names in the rubric that each sample must fill."""
        return self._flag.rubric.find_required_names(
            self._variables, self._host.privacy.view(self._context)
        )

    def with_override(self, override: JudgeOverride) -> Self:
        """Return the config with `override` applied to its model, route and parameters."""
        flag = self._flag.with_override(override)
        return type(self)(flag, self._context, self._host, self._variables, self.fallback_reason)

    def with_variables(self, variables: Mapping[str, Any]) -> Self:
        """Return the config with its rubric rendered from other lookup variables."""
        return type(self)(self._flag, self._context, self._host, variables, self.fallback_reason)

    def render_nested_context_tags(self) -> list[str]:
        """Return the context's values that the rubric renders only inside a section."""
        context = self._host.privacy.view(self._context)
        return [tag.render({}, context) for tag in self._flag.rubric.find_nested_context_tags()]

    def for_sample(self, sample: Sample) -> Self:
        """Return the config with its rubric rendered for `sample`: itself, if that is the same.

        Raises a `config` failure if the rubric names something that the sample does not have.
        """
        rubric = self._flag.rubric
        if not rubric.names:
            return self
        context = self._host.privacy.view(self._context)
        try:
            messages = rubric.render_for_sample(sample, self._variables, context)
        except TemplateError as error:
            raise RunError(f"the rubric cannot be filled in: {error}", "config") from None
        return self if messages == self._rendered else self._copy(messages=messages)

    def _render(self, variables: Variables) -> None:
        flag, rubric = self._flag, self._flag.rubric
        self.evaluation_metric_key, self.override = flag.metric_key, flag.override
        self.declared_lower_is_better = flag.lower_is_better
        self.lower_is_better, self.has_classifiers = (
            bool(flag.lower_is_better),
            flag.has_classifiers,
        )
        self.custom = frozendict((flag.model and flag.model.custom) or {})
        self.rubric_source, self.variable_names = rubric.source, rubric.names
        self._variables = {n: variables[n] for n in rubric.names if n in (variables or ())}  # type: ignore[index]
        self._rendered: list[LDMessage] = []
        if variables is None or flag.messages is None:
            self.messages = self._render_messages(None)
        elif "{{" not in rubric.source:
            self.messages = [LDMessage(role, text.source) for role, text in rubric.messages]
        else:
            self.messages = rubric.render(self._variables, self._host.privacy.view(self._context))
            self._rendered = list(map(copy, self.messages))


def parse_judge_config(
    key: str, payload: object, context: Context | None = None, variables: Variables = None
) -> AIJudgeConfig:
    """Return the judge config that `payload` defines, without a client. It sends no events."""
    flag = parse_flag("judge", key, payload)
    # Importing the base SDK is slow, so the default is created only for a rubric that reads it.
    if context is None and ("ldctx" in flag.rubric.source or "ldContext" in flag.rubric.source):
        context = _create_anonymous_context()
    return AIJudgeConfig(flag, context, _NoClient(), variables or {})  # type: ignore[arg-type]


def _create_anonymous_context() -> Context:
    return Context.builder("ldai-rubric").anonymous(True).build()
