"""Builds criteria and candidates from their settings, using clients that send no events."""

import copy
import os
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

lazy from ldclient import Context, LDClient

from ldai._evaluation.criterion import Criterion
from ldai._judges.judge import build_judge
from ldai._judges.spec import JudgeSpec
from ldai._messages.sample import read_expected_tools
from ldai._values import drop_none
from ldai.batch._runner.generation import Task
from ldai.batch._runner.scorers import to_criterion
from ldai.cli._flags import create_live_client, create_static_client, get_sdk_key, read_flags
from ldai.cli._settings_merge import ResolvedCriterion
from ldai.cli._suite import (
    CriterionSettings,
    GenerateTable,
    JudgeSettings,
    PanelSettings,
    PatternSettings,
    PythonSettings,
    TextSettings,
    ToolSettings,
    split_config_name,
)
from ldai.cli._user_code import import_object
from ldai.errors import DataError, MisuseError, RunError
from ldai.models import JudgeOverride, ModelRef
from ldai.providers import Providers
from ldai.providers.local import DEFAULT_MODEL
lazy from ldai import checks, rubrics
lazy from ldai._judges.panel import Panel
lazy from ldai.cli._generate import ConfigGenerator
lazy from ldai.client import LDAIClient


class CriterionFactory(ExitStack):
    """Owns the run's clients. Credentials are not read until a model call is due.

    Args:
        flags_path: The flags file, or `None` for LaunchDarkly.
        context: The context that flags are evaluated for, as a dict, or `None` for the default.
        timeout: The timeout of a model call, in seconds.
        module_directories: Where to look first for a module that an option or suite names.

    Attributes:
        notes: What to tell the user about how the criteria were resolved.
        config_generators: The candidates built so far that are configs.
    """

    def __init__(
        self,
        flags_path: Path | None,
        context: dict[str, Any] | None,
        timeout: float,
        module_directories: list[Path],
    ) -> None:
        super().__init__()
        self._flags_path = flags_path
        self._import_object = partial(import_object, directories=module_directories)
        self._context_fields = {"key": "ldai-eval"} if context is None else context
        if context is not None and not self._context.valid:
            raise DataError(f"--context is invalid: {self._context.error}")
        self.providers = Providers(
            timeout=timeout, local_models=[DEFAULT_MODEL], defer_credentials=True
        )
        self.callback(self.providers.close)
        self.notes: list[str] = []
        self.config_generators: list[ConfigGenerator] = []
        self._attached_judge_keys: list[str] = []

    def build_criterion(self, resolved: ResolvedCriterion) -> Criterion:
        """Build a judge or a check, or raise `DataError`."""
        type_name, settings = resolved.type_name, resolved.settings
        name = settings.key or getattr(settings, "target", None) or type_name
        try:
            if isinstance(settings, JudgeSettings):
                name = settings.key or "rubric"
                return self._build_judge(name, settings)
            if isinstance(settings, PythonSettings):
                return _apply_settings(self._import_criterion(settings.target), settings)
            if isinstance(settings, PanelSettings):
                judges = [
                    self.build_criterion(ResolvedCriterion(None, "judge", m))
                    for m in resolved.members
                ]
                if not judges:
                    raise ValueError("judges must list at least one judge")
                options = drop_none(threshold=settings.threshold)
                panel = Panel(judges, settings.aggregate, settings.quorum, key=name, **options)
                return _apply_settings(panel, settings)
            return _apply_settings(_build_check(type_name, name, settings), settings)
        except (ValueError, MisuseError, RunError) as error:
            kind = "judge" if type_name == "judge" else "check"
            raise DataError(f"the {kind} {name!r} cannot run: {error}") from None

    def build_candidates(self, generate: GenerateTable) -> dict[str, Task]:
        """Build what generates the responses, by name: first the configs, then the tasks."""
        if not generate.configs and (generate.tools or generate.variables):
            raise DataError("--tools and --variables need --generate")
        tools = generate.tools and self._import_object(generate.tools)
        named: list[tuple[str, Task]] = []
        for key, path in map(split_config_name, generate.configs):
            generator = self._build_config_generator(key, path, generate.variables, tools)
            self.config_generators.append(generator)
            named.append((f"{key}@{path.name}" if path else key, generator))
            # Judges come from the run's own flags, which may have dropped another file's.
            self._attached_judge_keys += [
                judge for judge in generator.attached_judges if not path or self._get_flag(judge)
            ]
        for task in generate.tasks:
            if ":" not in task:
                raise DataError(f"--task takes MODULE:FUNCTION, such as bot:answer, not {task!r}")
            named.append((task, self._import_object(task)))
        candidates: dict[str, Task] = {}
        for number, (name, candidate) in enumerate(named, 1):
            candidates[f"{name} ({number})" if name in candidates else name] = candidate
        return candidates

    def list_attached_judges(self) -> list[str]:
        """Return the keys of the generating configs' judges, except those that are disabled."""
        configs = (self._ai.judge_config(key, self._context) for key in self._attached_judge_keys)
        return [config.key for config in configs if config.enabled or config.fallback_reason]

    def _import_criterion(self, target: str | None) -> Criterion:
        if not target or ":" not in target:
            raise ValueError(f"target must be MODULE:NAME, such as checks:is_brief, not {target!r}")
        value = self._import_object(target)
        if isinstance(value, type) and issubclass(value, Criterion):
            try:
                return value()
            except TypeError as error:
                raise ValueError(
                    f"name an instance, since the class needs arguments: {error}"
                ) from None
        return copy.copy(to_criterion(value))  # The suite's settings must not change the original.

    def _build_config_generator(
        self, key: str, path: Path | None, variables: dict[str, Any], tools: object
    ) -> ConfigGenerator:
        if not (path or self._has_flags):
            raise DataError("--generate needs --flags FILE, or LAUNCHDARKLY_SDK_KEY")
        # It is read once, so that a flag edit in mid-run cannot mix two configs in one candidate.
        payload = read_flags(path).get(key) if path else self._get_flag(key)
        if not isinstance(payload, dict):
            raise DataError(f"{path or self._flags_path or 'LaunchDarkly'} has no config {key!r}")
        meta = payload.get("_ldMeta")
        mode = meta.get("mode") if isinstance(meta, dict) else None
        if mode in ("judge", "graph") or "evaluationMetricKey" in payload:
            raise DataError(f"--generate takes a completion or agent config, which {key!r} is not")
        is_agent = mode == "agent" or (mode is None and "instructions" in payload)
        ld_client = create_static_client({key: payload})
        self.callback(ld_client.close)
        ai = LDAIClient(ld_client, runner_factory=self.providers)
        return ConfigGenerator(
            ai, key, self._context, is_agent=is_agent, variables=variables, tools=tools
        )

    def _build_judge(self, key: str, settings: JudgeSettings) -> Criterion:
        if not (settings.key if settings.rubric is None else settings.rubric.strip()):
            raise ValueError("it needs the key of a flag, or a rubric")
        name, route = ("", "") if settings.model is None else ModelRef.parse(settings.model)
        if rubric := self._find_rubric(key, settings.rubric, route):
            context = self._context if "ldctx" in rubric.text else None  # Its import is slow.
            spec = rubric.to_spec(variables=settings.variables, context=context)
        else:
            spec = JudgeSpec(
                self._ai.judge_config(key, self._context, variables=settings.variables)
            )
        if not spec.config.enabled:
            raise ValueError(spec.config.fallback_reason or "it is disabled")
        if not (route or spec.config.provider or os.environ.get("LDAI_JUDGE_ROUTE")):
            raise ValueError("it has no model; pass one with --model ROUTE:NAME")
        spec = replace(
            spec,
            override=JudgeOverride(name or None, route or None, settings.parameters or None),
            **settings.model_dump(
                include={"scale", "lower_is_better", "threshold", "media"}, exclude_none=True
            ),
        )
        return build_judge(spec, runner_factory=self.providers)

    def _find_rubric(self, key: str, text: str | None, route: str) -> rubrics.Rubric | None:
        """Return the user's own rubric, or the ready-made one if no flag has this key."""
        if text is not None:
            return rubrics.Rubric(text, key=key)
        if self._get_flag(key) is not None:
            return None
        if (rubric := rubrics.find(key)) is None:
            reason = "flag missing"
            if not self._has_flags:
                reason = "a flag needs --flags FILE or LAUNCHDARKLY_SDK_KEY"
            keys = ", ".join(ready_made.key for ready_made in rubrics.READY_MADE)
            raise ValueError(f"{reason}; the ready-made rubrics are {keys}")
        if self._has_flags:
            self.notes.append(f"No flag is named {key}, so the ready-made rubric is used.")
        if route != "local":
            return rubric
        if rubric is not rubrics.FAITHFULNESS:
            raise ValueError("the local judge scores only faithfulness; pass another --model")
        return replace(rubric, scale=None)  # It returns a probability, not a label.

    @property
    def _has_flags(self) -> bool:
        return bool(self._flags_path or get_sdk_key())

    def _get_flag(self, key: str) -> object:
        return self._ld_client.variation(key, self._context, None) if self._has_flags else None

    @cached_property
    def _context(self) -> Context:
        return Context.from_dict({"kind": "user", **self._context_fields})

    @cached_property
    def _ld_client(self) -> LDClient:
        path = self._flags_path
        ld_client = create_static_client(read_flags(path)) if path else create_live_client()
        self.callback(ld_client.close)
        return ld_client

    @cached_property
    def _ai(self) -> LDAIClient:
        return LDAIClient(self._ld_client, runner_factory=self.providers)


def _build_check(type_name: str, key: str, settings: CriterionSettings) -> Criterion:
    if isinstance(settings, TextSettings):
        if type_name == "equals":
            return checks.Equals(settings.text, ignore_case=settings.ignore_case, key=key)
        return checks.Contains(settings.text, ignore_case=settings.ignore_case, key=key)
    if isinstance(settings, PatternSettings):
        if settings.pattern is None:
            raise ValueError("pattern is missing")
        return checks.Matches(settings.pattern, key=key)
    if isinstance(settings, ToolSettings):
        calls = None if settings.calls is None else read_expected_tools(settings.calls)
        options = settings.model_dump(include={"ordered", "arguments", "forbid", "max_calls"})
        return checks.CallsTools(settings.names, calls=calls, key=key, **options)
    return checks.ValidJson(key=key)


def _apply_settings(criterion: Criterion, settings: CriterionSettings) -> Criterion:
    # The plan applies `threshold`: a user's class may have that attribute for another purpose.
    criterion.key = settings.key or criterion.key
    if settings.lower_is_better is not None:
        criterion.lower_is_better, criterion.direction = settings.lower_is_better, "declared"
    return criterion
