"""`ldai check`: finds the errors that a flags file would cause in production."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ldclient import Context

from ldai._configs.config import AIConfig
from ldai._json_schema import find_schema_violation
from ldai._judges.judge import Judge
from ldai._judges.scales import UnitScale
from ldai._logging import log
from ldai._managed.configs import AIAgentConfig, AICompletionConfig
from ldai._values import escape_control_characters
from ldai.cli._flags import create_static_client, read_flags
from ldai.client import LDAIClient
from ldai.errors import DataError, RunError
from ldai.providers import Providers
from ldai.providers.local import DEFAULT_MODEL

_CONTEXT = Context.create("ldai-check")
_CONFIG_FIELDS = {"_ldMeta", "messages", "instructions", "evaluationMetricKey", "edges"}
_DIRECTION_NOTES = {
    "declared": "",
    "assumed": " (assumed)",
    "suspect": " (assumed, but it may be the reverse: gates need model.custom.lowerIsBetter)",
}
_METRIC_KEY_PREFIX = "$ld:ai:judge:"


def check_flags(path: Path, *, routes: bool) -> int:
    """Print each config's errors, and each judge's scale and direction. Return the exit status."""
    flags = read_flags(path)
    keys = [
        k for k, value in flags.items() if isinstance(value, dict) and _CONFIG_FIELDS & {*value}
    ]
    if not keys:
        raise DataError(f"{path} holds no AI configs")
    invalid_count = 0
    with (
        Providers(local_models=[DEFAULT_MODEL]) as providers,
        _open_checker(flags, providers if routes else None) as checker,
    ):
        for key in keys:
            errors, judge = checker.check(key)
            invalid_count += bool(errors)
            for line in errors or [f"ok{_describe_judge(judge) if judge else ''}"]:
                print(escape_control_characters(f"{key}: {line}"))
    skipped = f" Skipped {len(flags) - len(keys)} other flags." if len(keys) < len(flags) else ""
    print(f"{invalid_count} of {len(keys)} AI configs have problems.{skipped}")
    return 1 if invalid_count else 0


def check_judge(key: str, payload: object) -> Judge:
    """Return the judge that `payload` defines, with no model. Raises `DataError` if invalid."""
    with _open_checker({key: payload}, None) as checker:
        errors, judge = checker.check(key) if isinstance(payload, dict) else ([], None)
    if errors or judge is None:
        raise DataError(f"{key}: {'; '.join(errors) or 'it is disabled, or is not a judge'}")
    return judge


@contextmanager
def _open_checker(flags: dict[str, Any], providers: Providers | None) -> Iterator[_FlagChecker]:
    level = log.level
    log.setLevel(logging.ERROR)  # The warnings would duplicate the reported errors.
    try:
        with create_static_client(flags) as ld_client:
            yield _FlagChecker(LDAIClient(ld_client), flags, providers)
    finally:
        log.setLevel(level)


class _FlagChecker:
    def __init__(self, ai: LDAIClient, flags: dict[str, Any], providers: Providers | None) -> None:
        self._ai = ai
        self._flags = flags
        self._providers = providers

    def check(self, key: str) -> tuple[list[str], Judge | None]:
        """Return the flag's errors and, for an enabled judge, the judge."""
        payload, kind = self._flags[key], _get_kind(self._flags[key])
        if kind == "graph":
            reason = self._ai.agent_graph(key, _CONTEXT).fallback_reason
            return [f"it is disabled: {reason}"] if reason else [], None
        config = getattr(self._ai, f"{kind}_config")(key, _CONTEXT)
        if config.fallback_reason:
            return [config.fallback_reason], None
        if (payload.get("_ldMeta") or {}).get("enabled") is None:
            return ["it has no _ldMeta.enabled, so it is disabled"], None
        if not config.enabled:
            return [], None
        if kind != "judge":
            errors = [*self._find_attachment_errors(config), *_find_schema_errors(config)]
            return [*self._find_config_errors(config), *errors], None
        judge = self._create_judge(key)
        assert judge is not None
        errors = [*self._find_config_errors(judge.config), *filter(None, [judge.config_error])]
        if judge.metric_key and not judge.metric_key.startswith(_METRIC_KEY_PREFIX):
            errors.append(
                f"evaluationMetricKey is {judge.metric_key!r}, but LaunchDarkly requires the "
                f"prefix {_METRIC_KEY_PREFIX}"
            )
        return errors, judge

    def _create_judge(self, key: str) -> Judge | None:
        # The runner is never called, so the judge can be inspected without its route.
        return self._ai.create_judge(
            key, _CONTEXT, runner_factory=lambda _: lambda input, output_type: NotImplemented
        )

    def _find_config_errors(self, config: AIConfig) -> list[str]:
        return [*config.problems, *(self._providers.problems(config) if self._providers else ())]

    def _find_attachment_errors(self, config: AICompletionConfig | AIAgentConfig) -> Iterator[str]:
        metric_keys: Counter[str | None] = Counter()
        for attached in config.judge_configuration.judges if config.judge_configuration else ():
            payload = self._flags.get(attached.key)
            if not isinstance(payload, dict):
                yield f"its judge {attached.key!r} is missing, or is not an object"
            elif _get_kind(payload) != "judge" and payload.keys() != {"_ldMeta"}:
                yield f"its judge {attached.key!r} has no evaluationMetricKey"
            else:
                metric_keys[
                    self._ai.judge_config(attached.key, _CONTEXT).evaluation_metric_key
                ] += 1
        for metric_key, count in metric_keys.items():
            if metric_key and count > 1:
                yield f"{count} of its judges share {metric_key!r}, which LaunchDarkly rejects"


def _find_schema_errors(config: AICompletionConfig | AIAgentConfig) -> Iterator[str]:
    schemas = {f"the tool {n!r}": tool.parameters for n, tool in (config.tools or {}).items()}
    for name, schema in {"outputFormat": config.output_format, **schemas}.items():
        try:
            if schema:
                find_schema_violation(schema, None)
        except RunError as error:
            yield f"{name}: {error}"


def _describe_judge(judge: Judge) -> str:
    is_stated = judge.spec.get_option("scale") is None and not isinstance(judge.scale, UnitScale)
    source = ", as its rubric states" if is_stated else ""
    direction = "lower" if judge.lower_is_better else "higher"
    note = _DIRECTION_NOTES[judge.direction]
    description = f". Its score is {judge.scale}{source}, and {direction} is better{note}."
    required = ", ".join(f"{{{{{name}}}}}" for name in judge.config.needs())
    return f"{description} Each sample must fill {required}." if required else description


def _get_kind(payload: dict[str, Any]) -> str:
    metadata = payload.get("_ldMeta")
    mode = metadata.get("mode") if isinstance(metadata, dict) else None
    if "root" in payload or "edges" in payload:
        return "graph"
    if mode == "judge" or payload.get("evaluationMetricKey") or payload.get("evaluationMetricKeys"):
        return "judge"
    return "agent" if mode == "agent" or payload.get("instructions") else "completion"
