"""Parses a flag's payload."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ldai._configs.fields import FieldError, PayloadFields
from ldai._configs.template import Template
from ldai._logging import log
from ldai._values import copy_json, drop_none, make_copy_function
from ldai.models import JudgeConfiguration, JudgeOverride, LDTool, ModelConfig, ModelRef
lazy from ldai._configs.rubric import RubricTemplate

ConfigKind = Literal["completion", "agent", "judge"]

_TOXICITY = "$ld:ai:judge:toxicity"
# What LaunchDarkly can put in each kind of config, and ldai does not act on.
_UNUSED_FIELDS = {
    "completion": ("skills", "instructions"),
    "agent": ("skills", "messages"),
    "judge": ("skills", "outputFormat", "tools", "judgeConfiguration"),
}


class PayloadError(ValueError):
    """The flag is not an AI config at all."""


class FlagMetadata(NamedTuple):
    """The `_ldMeta` of a flag. `enabled` is `None` if it is absent."""

    enabled: bool | None = None
    variation_key: str | None = None
    version: int = 1
    model_key: str | None = None
    model_version: int | str | None = None


@dataclass
class FlagPayload:
    """A parsed payload. Lookups share it, so callers get only copies of its fields."""

    key: str
    meta: FlagMetadata = field(default_factory=FlagMetadata)
    model: ModelConfig | None = None
    provider: str | None = None
    messages: list[tuple[str, Template]] | None = None
    instructions: Template | None = None
    tools: Mapping[str, LDTool] = field(default_factory=dict)
    judges: tuple[JudgeConfiguration.Judge, ...] = ()
    output_format: dict[str, Any] | None = None
    metric_key: str | None = None
    lower_is_better: bool | None = None
    has_classifiers: bool = False
    override: JudgeOverride | None = None
    graph_key: str | None = None
    problems: list[str] = field(default_factory=list)

    @cached_property
    def copy_model_fields(self) -> Callable[[], Any]:
        """A function that returns a new copy of the model's fields."""
        return make_copy_function(self.model and _get_field_values(self.model))

    @cached_property
    def copy_tool_fields(self) -> Callable[[], Any]:
        """A function that returns a new copy of each tool's key and fields."""
        return make_copy_function(
            [(key, _get_field_values(tool)) for key, tool in self.tools.items()]
        )

    @cached_property
    def rubric(self) -> RubricTemplate:
        """The messages, read as a judge's rubric."""
        return RubricTemplate(self.messages or [])

    @cached_property
    def served_by(self) -> ModelRef:
        """The flag's model and provider. A missing name is empty."""
        return ModelRef(self.model.name if self.model else "", self.provider or "")

    @cached_property
    def run_data(self) -> dict[str, Any]:
        """What each event of a run carries, besides its `runId`."""
        return self.build_run_data(*self.served_by)

    def build_run_data(self, model: str, provider: str) -> dict[str, Any]:
        """Return `run_data` for a run that this model and provider serve."""
        own_model = self.model is None or self.model.name == model
        return drop_none(
            configKey=self.key,
            variationKey=self.meta.variation_key,
            version=self.meta.version,
            modelName=model,
            providerName=provider,
            modelKey=self.meta.model_key if own_model else None,
            modelVersion=self.meta.model_version if own_model else None,
            graphKey=self.graph_key,
        )

    def with_override(self, override: JudgeOverride) -> FlagPayload:
        """Return the flag with another model, route or parameters merged into its own."""
        own = self.model or ModelConfig("")
        merged = override.merge_with(JudgeOverride(own.name, self.provider, own.parameters))
        model, meta = self.model, self.meta
        if self.model or override.model or override.parameters:
            parameters = copy_json(merged.parameters)
            if override.parameters:
                parameters = drop_none(**parameters)
            model = replace(own, name=merged.model or "", parameters=parameters)
        if merged.model != own.name:
            meta = meta._replace(model_key=None, model_version=None)
        return replace(self, meta=meta, model=model, provider=merged.route, override=override)


def _get_field_values(value: ModelConfig | LDTool) -> list[Any]:
    return [getattr(value, member.name) for member in fields(value)]


def parse_metadata(payload: object) -> FlagMetadata:
    """Read the header that every kind of flag has."""
    if not isinstance(payload, dict):
        raise PayloadError(f"wrong type: the flag holds {type(payload).__name__}, not an object")
    if (meta := PayloadFields(payload).child("_ldMeta")) is None:
        return FlagMetadata()
    model_version = meta.values.get("modelVersion")
    return FlagMetadata(
        meta.get("enabled", bool),
        meta.get("variationKey", str) or None,
        _read_version(meta),
        meta.get("modelKey", str) or None,
        model_version if type(model_version) is int else meta.get("modelVersion", str),
    )


def _read_version(meta: PayloadFields) -> int:
    if (version := meta.values.get("version")) is None:
        return 1
    with suppress(ValueError, TypeError, OverflowError):
        if int(version) == float(version):
            return int(version)
    raise meta.error("version", "expected a whole number")


def parse_flag(kind: ConfigKind, key: str, payload: object) -> FlagPayload:
    """Parse a config of this kind, and log a warning for each part that is skipped."""
    meta = parse_metadata(payload)
    try:
        flag = _read_flag(kind, FlagPayload(key, meta), PayloadFields(copy_json(payload)))
    except ValueError:
        # Disabling a config must work even if the rest of the payload is invalid.
        if not meta.enabled:
            return FlagPayload(key, meta)
        raise
    for problem in flag.problems:
        log.warning("Flag %r: %s.", key, problem)
    return flag


def _read_flag(kind: ConfigKind, flag: FlagPayload, body: PayloadFields) -> FlagPayload:
    if model := body.child("model"):
        flag.model = ModelConfig(
            model.need("name", str),
            model.get("parameters", dict),
            model.get("custom", dict),
            model.get("region", str),
        )
    if provider := body.child("provider"):
        flag.provider = provider.get("name", str)
    instructions = body.get("instructions", str)
    if kind == "agent":
        flag.instructions = None if instructions is None else Template(instructions)
    elif (messages := body.children("messages")) is not None:
        flag.messages = [(m.need("role", str), Template(m.need("content", str))) for m in messages]
    if kind == "judge":
        if instructions:
            flag.messages = [("system", Template(instructions)), *(flag.messages or ())]
        _read_judge_fields(flag, body)
    else:
        flag.output_format = body.get("outputFormat", dict)
        flag.tools = dict(_read_tools(flag, body))
        flag.judges = _read_attached_judges(flag, body)
    for name in _UNUSED_FIELDS[kind]:
        value = body.values.get(name)
        if flag.meta.enabled and value and value != {"judges": []}:
            flag.problems.append(f"ldai does not act on the field {name} in this kind of config")
    return flag


def _read_judge_fields(flag: FlagPayload, body: PayloadFields) -> None:
    keys = [body.get("evaluationMetricKey", str), *(body.get("evaluationMetricKeys", list) or ())]
    flag.metric_key = next((k.strip() for k in keys if isinstance(k, str) and k.strip()), None)
    flag.has_classifiers = bool(body.values.get("classifiers"))
    custom = flag.model.get_custom("lowerIsBetter") if flag.model else None
    # A form for custom parameters may save the value as a string.
    if custom is not None and str(custom).lower() not in ("true", "false"):
        raise FieldError("model.custom.lowerIsBetter: expected true or false")
    declared = body.get("isInverted", bool) if custom is None else str(custom).lower() == "true"
    flag.lower_is_better = True if declared is None and flag.metric_key == _TOXICITY else declared


def _read_tools(flag: FlagPayload, body: PayloadFields) -> Iterator[tuple[str, LDTool]]:
    tools = body.values.get("tools")
    if tools is None and flag.model:
        tools = flag.model.get_parameter("tools")
    if not isinstance(tools, (dict, list)):
        if tools is not None:
            flag.problems.append("skipped its tools, which are neither a map nor a list")
        return
    for index, entry in tools.items() if isinstance(tools, dict) else enumerate(tools):
        try:
            tool = _read_tool(PayloadFields(entry), index if isinstance(index, str) else "")
        except FieldError as error:
            flag.problems.append(f"skipped tool {index!r}: {error}")
        else:
            yield index if isinstance(index, str) else tool.name, tool


def _read_tool(tool: PayloadFields, default_name: str) -> LDTool:
    parsed = LDTool(
        tool.get("name", str) or default_name,
        tool.get("description", str),
        tool.get("type", str),
        tool.get("parameters", dict),
        tool.get("customParameters", dict),
    )
    if not parsed.name and not parsed.hosted:
        raise FieldError("it has no name")
    parsed.name = parsed.name or str(parsed.type)
    return parsed


def _read_attached_judges(
    flag: FlagPayload, body: PayloadFields
) -> tuple[JudgeConfiguration.Judge, ...]:
    holder = body.child("judgeConfiguration")
    rates: dict[str, float] = {}
    for index, entry in enumerate((holder and holder.get("judges", list)) or ()):
        try:
            judge = PayloadFields(entry)
            key, rate = judge.key(), judge.need("samplingRate", float)
        except FieldError as error:
            flag.problems.append(f"skipped attached judge {index}: {error}")
            continue
        if key in rates:
            flag.problems.append(f"the judge {key!r} is listed twice, and runs once")
        rates[key] = max(rate, rates.get(key, rate))
    return tuple(JudgeConfiguration.Judge(key, rate) for key, rate in rates.items())
