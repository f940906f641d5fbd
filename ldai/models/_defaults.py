"""What an application passes to a lookup: defaults, requests and overrides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ldai.models._configs import (
    JudgeConfiguration,
    LDMessage,
    LDTool,
    ModelConfig,
    ProviderConfig,
    to_payload,
)


@dataclass
class AIConfigDefault:
    """The fallback config for a flag that is missing or invalid. It is interpolated like a flag."""

    enabled: bool = False
    model: ModelConfig | None = None
    provider: ProviderConfig | None = None

    @classmethod
    def disabled(cls) -> Self:
        """Return a disabled default."""
        return cls(enabled=False)

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-compatible dict with LaunchDarkly's field names."""
        return to_payload(self, {"enabled": bool(self.enabled)})


@dataclass
class AICompletionConfigDefault(AIConfigDefault):
    """The default for `completion_config` and `create_model`."""

    messages: Sequence[LDMessage] | None = None
    judge_configuration: JudgeConfiguration | None = None
    tools: Mapping[str, LDTool] | None = None
    output_format: dict[str, Any] | None = None


@dataclass
class AIAgentConfigDefault(AIConfigDefault):
    """The default for `agent_config` and `create_agent`."""

    instructions: str | None = None
    judge_configuration: JudgeConfiguration | None = None
    tools: Mapping[str, LDTool] | None = None
    output_format: dict[str, Any] | None = None


@dataclass
class AIJudgeConfigDefault(AIConfigDefault):
    """The default for `judge_config` and `create_judge`."""

    messages: Sequence[LDMessage] | None = None
    evaluation_metric_key: str | None = None


@dataclass
class AIAgentConfigRequest:
    """One lookup in a call to `agent_configs`."""

    key: str
    default: AIAgentConfigDefault | None = None
    variables: Mapping[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class JudgeOverride:
    """Overrides the model, route or parameters of a judge, but not of the config under test.

    `parameters` are merged into the flag's by key, and a value of `None` removes a key.
    """

    model: str | None = None
    route: str | None = None
    parameters: Mapping[str, Any] | None = None

    def merge_with(self, lower: JudgeOverride | None) -> JudgeOverride:
        """Return this override with its unset fields taken from `lower`."""
        if lower is None:
            return self
        own = self.parameters or {}
        # `own` goes last, so that it also takes precedence over an alias of the same parameter.
        inherited = {k: v for k, v in (lower.parameters or {}).items() if k not in own}
        parameters = {**inherited, **own} or None
        return JudgeOverride(self.model or lower.model, self.route or lower.route, parameters)
