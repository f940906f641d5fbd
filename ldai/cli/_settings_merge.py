"""Merges a suite's defaults, its variants and the command line into each criterion's settings."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ldai._values import drop_none
from ldai.batch._statistics.gate_settings import parse_limits
from ldai.cli._suite import (
    SETTINGS_BY_TYPE,
    CriterionSettings,
    PanelSettings,
    Suite,
    validate_table,
)
from ldai.errors import DataError

_STRING_SETTINGS = ("key", "text", "rubric", "model", "pattern", "target")


class ResolvedCriterion(NamedTuple):
    """One criterion to build.

    Attributes:
        members: The settings of a panel's judges.
        inherits_fail_under: Whether `fail_under` is a default, and not in the criterion's table.
    """

    variant: str | None
    type_name: str
    settings: CriterionSettings
    members: Sequence[CriterionSettings] = ()
    inherits_fail_under: bool = False


def resolve_criteria(suite: Suite, options: Mapping[str, Any]) -> Iterator[ResolvedCriterion]:
    """Yield each criterion of each variant, for each model.

    The precedence, lowest first, is: `[gate]`, `[defaults]`, the variant, `-D`, the other options,
    and the criterion's own table.
    """
    declarations = _list_declarations(suite, options)
    variants: list[str | None] = [*dict.fromkeys(options.get("variants", ()))]
    if unknown := [name for name in variants if name not in suite.variants]:
        raise DataError(f"there is no variant {unknown[0]!r}; the suite has {list(suite.variants)}")
    defines = _parse_defines(options.get("defines", ()))
    models = [*dict.fromkeys(options.get("models", ()))]
    common_options = drop_none(threshold=options.get("threshold"))
    for name in ("fail_under", "fail_over"):
        if "*" in (parse_limits(name, options.get(name)) or ()):
            common_options[name] = None  # The gate has this limit, which replaces the defaults'.
    media = "omit" if suite.run.omit_media else None
    judge_options = drop_none(scale=options.get("scale"), media=media)

    def resolve_settings(
        variant: str | None, type_name: str, own: dict[str, Any]
    ) -> CriterionSettings:
        is_judge = type_name == "judge"
        layers: list[Any] = [suite.defaults, suite.variants.get(variant or "", {}), defines]
        settings = _merge_settings(
            drop_none(threshold=suite.gate.threshold),
            # As in production, a config's judges get the variables that it gets.
            {"variables": suite.generate.variables} if is_judge else {},
            *(layer.get(type_name, {}) for layer in layers),
            common_options,
            judge_options if is_judge else {},
            own,
        )
        location = f"{type_name} {own.get('key', '')}".strip()
        return validate_table(SETTINGS_BY_TYPE[type_name], settings, location)

    for variant in variants or [None]:
        for type_name, own in declarations:
            takes_model = type_name == "judge" and "model" not in own
            for model in models if takes_model and models else [None]:
                settings = resolve_settings(variant, type_name, own | drop_none(model=model))
                members = [
                    resolve_settings(variant, "judge", _declare_member(member, models))
                    for member in (settings.judges if isinstance(settings, PanelSettings) else ())
                ]
                yield ResolvedCriterion(
                    variant, type_name, settings, members, "fail_under" not in own
                )


def _declare_member(member: str | dict[str, Any], models: list[str]) -> dict[str, Any]:
    own = {"key": member} if isinstance(member, str) else member
    if unused := own.keys() & {"fail_under", "fail_over", "label"}:
        raise DataError(f"a panel's judge cannot have {min(unused)}; set it on the panel")
    if len(models) > 1 and "model" not in own:
        raise DataError(f"a panel's judge takes one model, but --model gives {models}")
    return {"model": models[0], **own} if models else own


def _list_declarations(
    suite: Suite, options: Mapping[str, Any]
) -> list[tuple[str, dict[str, Any]]]:
    """Return the type and own settings of each criterion."""
    declarations = [("judge", own) for own in suite.judges]
    declarations += [("judge", {"key": key}) for key in dict.fromkeys(options.get("judges", ()))]
    for number, rubric in enumerate(dict.fromkeys(options.get("rubrics", ())), 1):
        key = {"key": f"rubric-{number}"} if number > 1 else {}
        declarations.append(("judge", {"rubric": rubric, **key}))
    check_types = [name for name in SETTINGS_BY_TYPE if name != "judge"]
    for check in suite.checks:
        own = dict(check)
        if (type_name := own.pop("type", None)) not in check_types:
            raise DataError(f"a check's type must be one of {check_types}, not {type_name!r}")
        declarations.append((type_name, own))
    declarations += [("python", {"target": t}) for t in dict.fromkeys(options.get("checks", ()))]
    if not declarations:
        hint = ", or attach a judge to the config" if suite.generate.configs else ""
        raise DataError(
            f"there is nothing to score with: pass --judge, --rubric, --check or --suite{hint}"
        )
    return declarations


def _parse_defines(defines: Sequence[str]) -> dict[str, dict[str, Any]]:
    layer: dict[str, Any] = {}
    for define in defines:
        name, separator, text = define.partition("=")
        type_name, *keys = name.strip().split(".")
        if not separator or not keys or type_name not in SETTINGS_BY_TYPE:
            raise DataError(
                f"-D takes TYPE.KEY=VALUE with a type from {list(SETTINGS_BY_TYPE)}, got {name!r}"
            )
        value: Any = text
        if keys[0] not in _STRING_SETTINGS:
            with suppress(ValueError):
                value = tomllib.loads(f"value = {text}")["value"]
        for key in reversed(keys):
            value = {key: value}
        validate_table(SETTINGS_BY_TYPE[type_name], value, f"-D {type_name}")
        layer[type_name] = _merge_settings(layer.get(type_name, {}), value)
    return layer


def _merge_settings(*layers: dict[str, Any]) -> dict[str, Any]:
    """Merge tables recursively. A scale is replaced whole, since its labels belong together."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            are_tables = isinstance(value, dict) and isinstance(merged.get(name), dict)
            is_recursive = are_tables and name != "scale"
            merged[name] = _merge_settings(merged[name], value) if is_recursive else value
    return merged
