"""The schema of a suite file. A command line without one is loaded as a suite too."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from ldai._values import format_validation_error
from ldai.batch._runner.settings import DEFAULT_CONCURRENCY, RunSettings
from ldai.batch._statistics.gate_settings import parse_limits
from ldai.errors import DataError


def _parse_json(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"it is not JSON: {error}") from None


def _parse_scale(scale: object) -> object:
    """Parse `yes=1,no=0,n/a=null`, which is easier to type in a shell than JSON."""
    if isinstance(scale, str) and "=" in scale and not scale.startswith("{"):
        pairs = (part.rpartition("=") for part in scale.split(","))
        scale = {label.strip(): score.strip() for label, _, score in pairs}
    if not isinstance(scale, dict):
        return scale
    # TOML has no null, so a not-applicable label's score is a string there too.
    return {
        label: (None if score.lower() in ("null", "none") else float(score))
        if isinstance(score, str)
        else score
        for label, score in scale.items()
    }


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Join a path to the suite's directory, which is the context. An option has no context."""
    return Path(info.context or "", path)


def _resolve_config(config: str, info: ValidationInfo) -> str:
    key, file = split_config_name(config)
    return f"{key}@{_resolve_path(file, info)}" if file else key


_to_list = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Positive = Annotated[float, Field(gt=0)]
_Path = Annotated[Path, Field(strict=False), AfterValidator(_resolve_path)]
_Strings = Annotated[list[str], _to_list]
_Object = Annotated[dict[str, Any], BeforeValidator(_parse_json)]
_Limits = Annotated[
    dict[str, _Fraction], BeforeValidator(lambda v: v if isinstance(v, dict) else {"*": v})
]
_Scale = Annotated[
    str | list[int | float] | dict[str, float | None] | None, BeforeValidator(_parse_scale)
]
_SECRET_NAME = re.compile(
    r"api.?key|secret|password|authorization|(auth|access|bearer).?token", re.I
)


class _Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, defer_build=True, validate_assignment=True
    )


class CriterionSettings(_Table):
    """The settings that every type of criterion has."""

    key: str | None = None
    lower_is_better: bool | None = None
    threshold: _Fraction | None = None
    fail_under: _Fraction | None = None
    fail_over: _Fraction | None = None
    label: _Strings = Field(default_factory=list)


class JudgeSettings(CriterionSettings):
    """A judge from a flag, a ready-made rubric, or a rubric of its own."""

    rubric: str | None = None
    scale: _Scale = None
    media: Literal["send", "omit"] | None = None
    model: str | None = None
    parameters: dict[str, Any] = Field(default_factory=dict)
    variables: dict[str, Any] = Field(default_factory=dict)

    @field_validator("parameters")
    @classmethod
    def _reject_secrets(cls, parameters: dict[str, Any]) -> dict[str, Any]:
        if any(map(_SECRET_NAME.search, parameters)):
            raise ValueError("credentials come only from the environment")
        return parameters


class PanelSettings(CriterionSettings):
    """A panel. Each member is a judge's key or a table of `JudgeSettings`."""

    judges: list[str | dict[str, Any]] = Field(default_factory=list)
    aggregate: Literal["median", "mean", "majority"] = "median"
    quorum: int | None = None


class TextSettings(CriterionSettings):
    """A check that compares the response with a text."""

    text: str | None = None
    ignore_case: bool = False


class PatternSettings(CriterionSettings):
    """A check that searches the response for a pattern."""

    pattern: re.Pattern[str] | None = None


class ToolSettings(CriterionSettings):
    """A check of the tool calls, with the arguments of `CallsTools`."""

    names: _Strings | None = None
    calls: list[dict[str, Any]] | None = None
    ordered: bool = False
    arguments: Literal["ignore", "subset", "exact"] = "subset"
    forbid: _Strings = Field(default_factory=list)
    max_calls: int | None = None


class PythonSettings(CriterionSettings):
    """A criterion, a criterion class or a function, named as `MODULE:NAME`."""

    target: str | None = None


CriterionType = Literal[
    "judge", "panel", "equals", "contains", "matches", "valid_json", "calls_tools", "python"
]
SETTINGS_BY_TYPE: dict[str, type[CriterionSettings]] = {
    "judge": JudgeSettings,
    "panel": PanelSettings,
    "equals": TextSettings,
    "contains": TextSettings,
    "matches": PatternSettings,
    "valid_json": CriterionSettings,
    "calls_tools": ToolSettings,
    "python": PythonSettings,
}
_Layer = dict[CriterionType, dict[str, Any]]


class _DataTable(_Table):
    path: _Path | None = None
    rows: str | None = None
    sheet: str | None = None
    skip_empty: bool = False
    input_column: str | None = None
    output_column: str | None = None
    id_column: str | None = None
    expected_column: str | None = None
    documents_column: str | None = None
    expected_tools_column: str | None = None
    image_column: _Strings = Field(default_factory=list)
    label: _Strings = Field(default_factory=list)
    labels: Annotated[list[_Path], _to_list] = Field(default_factory=list)
    label_scale: str | Annotated[tuple[float, float], Field(strict=False)] | None = None
    positive: _Strings = Field(default_factory=list)
    by: str | None = None
    cluster: str | None = None


class GenerateTable(_Table):
    """The candidates that generate the responses, if the data's own are not judged."""

    configs: Annotated[list[Annotated[str, AfterValidator(_resolve_config)]], _to_list] = Field(
        default_factory=list
    )
    tasks: _Strings = Field(default_factory=list)
    variables: _Object = Field(default_factory=dict)
    tools: str | None = None


class _RunTable(_Table, RunSettings):
    flags: _Path | None = None
    context: _Object | None = None
    omit_media: bool = False
    out: _Path | None = None
    concurrency: Annotated[int, Field(ge=1, le=10_000)] = DEFAULT_CONCURRENCY


class _GateTable(_Table):
    threshold: _Fraction | None = None
    fail_under: _Limits = Field(default_factory=dict)
    fail_over: _Limits = Field(default_factory=dict)
    min_kappa: Annotated[float, Field(ge=-1, le=1)] | None = None
    max_error_rate: _Fraction = 0
    baseline: _Path | None = None
    margin: _Fraction = 0.05
    conclusive: bool = False
    max_cost_increase: str | float | None = None
    max_p95_ms: _Positive | None = None
    stop_early: bool = False


class Suite(_Table):
    """Everything about a run except where its reports are written."""

    data: _DataTable
    generate: GenerateTable
    run: _RunTable
    gate: _GateTable
    prices: dict[str, Any] = Field(default_factory=dict)
    defaults: _Layer = Field(default_factory=dict)
    variants: dict[str, _Layer] = Field(default_factory=dict)
    judges: list[dict[str, Any]] = Field(default_factory=list)
    checks: list[dict[str, Any]] = Field(default_factory=list)

    def list_input_paths(self) -> list[Path]:
        """Return the files that the run reads."""
        paths = [self.data.path, *self.data.labels, self.run.flags, self.gate.baseline]
        paths += [split_config_name(config)[1] for config in self.generate.configs]
        return list(filter(None, paths))


_TABLE_NAMES = ("data", "generate", "run", "gate")


def split_config_name(config: str) -> tuple[str, Path | None]:
    """Split `KEY`, or `KEY@FILE` for a config from another flags file."""
    key, _, file = config.partition("@")
    return key, Path(file) if file else None


def load_suite(path: Path | None, options: Mapping[str, Any]) -> Suite:
    """Load a suite, whose paths are relative to it, and override it with the command's options."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path else {}
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid TOML in UTF-8: {error}") from None
    document = {name: {} for name in _TABLE_NAMES} | document
    suite = validate_table(Suite, document, str(path), path and path.parent)
    for name, layer in {"defaults": suite.defaults, **suite.variants}.items():
        for type_name, settings in layer.items():
            validate_table(SETTINGS_BY_TYPE[type_name], settings, f"{path}: {name}.{type_name}")
    if options.keys() & {"configs", "tasks"}:
        suite.generate.configs, suite.generate.tasks = [], []
    for table in (getattr(suite, name) for name in _TABLE_NAMES):
        for key in options.keys() & type(table).model_fields.keys():
            _apply_option(table, key, options[key])
    return suite


def _apply_option(table: _Table, key: str, value: Any) -> None:
    option = f"--{key.replace('_', '-')}"
    if key in ("fail_under", "fail_over"):  # One judge's limit leaves the others' in place.
        value = {**getattr(table, key), **(parse_limits(option, value) or {})}
    try:
        setattr(table, key, getattr(table.model_validate({key: value}), key))
    except ValidationError as error:
        message = error.errors()[0]["msg"].removeprefix("Value error, ")
        suffix = "" if key in ("context", "variables") else f", got {value!r}"
        raise DataError(f"{option}: {message}{suffix}") from None


def validate_table[M: BaseModel](
    model: type[M], fields: dict[str, Any], location: str, directory: Path | None = None
) -> M:
    """Validate `fields`, whose paths are relative to `directory`. Errors start with `location`."""
    try:
        return model.model_validate(fields, context=directory)
    except ValidationError as error:
        message = format_validation_error(error)
        message = message.replace("Extra inputs are not permitted", "unknown key")
        raise DataError(f"{location}: {message}") from None
