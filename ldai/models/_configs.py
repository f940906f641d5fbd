"""The components of a config: its messages, model, tools and attached judges."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from ldai._values import copy_json, drop_none


class ModelRef(NamedTuple):
    """The names of a model and of the provider or route that serves it."""

    name: str
    provider: str

    @classmethod
    def parse(cls, model: str) -> Self:
        """Parse `ROUTE:NAME`, or `"local"`.

        Raises:
            ValueError: The route or the name is missing.
        """
        route, _, name = model.partition(":")
        if not (route and (name or route == "local")):
            raise ValueError(f"model must be ROUTE:NAME, such as openai:gpt-6-luna, got {model!r}")
        return cls(name, route)


@dataclass(slots=True)
class LDMessage:
    """One message of a prompt or a conversation, such as `LDMessage("user", "Hello")`."""

    role: str
    content: str

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-compatible dict with LaunchDarkly's field names."""
        return {"role": self.role, "content": self.content}


@dataclass(slots=True)
class ModelConfig:
    """A config's model. `parameters` are for the model, and `custom` is the application's data."""

    name: str
    parameters: dict[str, Any] | None = None
    custom: dict[str, Any] | None = None
    region: str | None = None

    def get_parameter(self, key: str) -> Any:
        """Return one of the parameters, or `None`. The key `"name"` gives the model's name."""
        return self.name if key == "name" else (self.parameters or {}).get(key)

    def get_custom(self, key: str) -> Any:
        """Return one of the custom values, or `None`."""
        return (self.custom or {}).get(key)

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-compatible dict with LaunchDarkly's field names."""
        return drop_none(
            name=self.name,
            parameters=copy_json(self.parameters),
            custom=copy_json(self.custom),
            region=self.region,
        )


@dataclass(slots=True)
class ProviderConfig:
    """The provider of a config's model, such as `ProviderConfig("OpenAI")`."""

    name: str

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-compatible dict with LaunchDarkly's field names."""
        return {"name": self.name}


@dataclass(slots=True)
class LDTool:
    """A tool's definition. `parameters` is the JSON Schema of its arguments."""

    name: str
    description: str | None = None
    type: str | None = None
    parameters: dict[str, Any] | None = None
    custom_parameters: dict[str, Any] | None = None

    @property
    def hosted(self) -> bool:
        """Whether the vendor runs this tool itself, as it does `web_search`."""
        return self.type not in (None, "", "function", "custom")

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-compatible dict with LaunchDarkly's field names."""
        return drop_none(
            name=self.name,
            description=self.description,
            type=self.type,
            parameters=copy_json(self.parameters),
            customParameters=copy_json(self.custom_parameters),
        )


@dataclass(slots=True)
class JudgeConfiguration:
    """The judges attached to a config, and the lookup's `variables` for their rubrics."""

    @dataclass(frozen=True, slots=True)
    class Judge:
        """An attached judge's flag key, and the fraction of responses that it scores."""

        key: str
        sampling_rate: float

        def to_dict(self) -> dict[str, Any]:
            """Return a JSON-compatible dict with LaunchDarkly's field names."""
            return {"key": self.key, "samplingRate": self.sampling_rate}

    judges: list[JudgeConfiguration.Judge] = field(default_factory=list)
    variables: Mapping[str, Any] = field(
        default=frozendict(), compare=False, repr=False, kw_only=True
    )

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-compatible dict with LaunchDarkly's field names."""
        return {"judges": [judge.to_dict() for judge in self.judges]}


_FLAG_FIELD_NAMES = {
    "model": "model",
    "provider": "provider",
    "messages": "messages",
    "instructions": "instructions",
    "tools": "tools",
    "judge_configuration": "judgeConfiguration",
    "evaluation_metric_key": "evaluationMetricKey",
    "output_format": "outputFormat",
}


def to_payload(config: object, meta: dict[str, Any]) -> dict[str, Any]:
    """Serialize a config or a default as a flag payload."""
    fields = {name: getattr(config, field, None) for field, name in _FLAG_FIELD_NAMES.items()}
    return {"_ldMeta": meta, **_serialize_value(drop_none(**fields))}


def _serialize_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _serialize_value(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_serialize_value(item) for item in value]
    return value.to_dict() if hasattr(value, "to_dict") else value
