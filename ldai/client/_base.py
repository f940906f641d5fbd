"""The methods of both clients. Each sends its usage event, and delegates to `ConfigService`."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Unpack

from ldclient import Context, Result

from ldai._configs.config import AIJudgeConfig, Variables
from ldai._managed.configs import AIAgentConfig, AICompletionConfig
from ldai.client._config_service import ConfigService
from ldai.errors import MisuseError, NoRunnerError
from ldai.models import (
    AIAgentConfigDefault,
    AIAgentConfigRequest,
    AICompletionConfigDefault,
    AIJudgeConfigDefault,
    JudgeOverride,
)
from ldai.tracker import LDAIConfigTracker
from ldai.tracker._token import decode_token

# An application that only looks up configs never loads these.
lazy from ldai._background.evaluator import BackgroundEvaluator
lazy from ldai._judges.agent_judge import AgentJudge, AgentJudgeOptions
lazy from ldai._judges.judge import Judge
lazy from ldai._judges.scales import ScaleSpec
lazy from ldai._judges.spec import JudgeOptions, JudgeSpec, MediaMode
lazy from ldai._managed.agent import AgentOptions, ManagedAgent
lazy from ldai._managed.agent_graph import ManagedAgentGraph
lazy from ldai._managed.graph import AgentGraphDefinition
lazy from ldai._managed.model import ManagedModel
lazy from ldai._managed.output import OutputType
lazy from ldai._runners.runner import RunnerChoice
lazy from ldai._runners.tools import Tools, index_tools_by_name


def validate_key(key: str) -> str:
    """Return `key` if it is a string. Any other type makes the base SDK drop a batch of events."""
    if not isinstance(key, str):
        raise MisuseError(f"a config's key must be a str, got {type(key).__name__}")
    return key


class BaseClient:
    """The lookups and builders of `LDAIClient` and `AsyncLDAIClient`."""

    def __init__(self, core: ConfigService) -> None:
        self._core = core
        self._resolve_config = core.resolve_config
        self._send = core.events.send

    def completion_config(
        self,
        key: str,
        context: Context,
        default: AICompletionConfigDefault | None = None,
        variables: Variables = None,
    ) -> AICompletionConfig:
        """Resolve a config whose prompt is a list of messages.

        Args:
            key: The flag's key.
            context: The context that the flag is evaluated for. Templates see it as `ldctx`.
            default: The fallback for a missing or invalid flag. Default: a disabled config.
            variables: Values for the `{{names}}` in its messages.

        Example:
            config = ai.completion_config("support-bot", context, variables={"shop": "Acme"})
        """
        self._send("$ld:ai:usage:completion-config", context, validate_key(key))
        return self._resolve_config(AICompletionConfig, key, context, default, variables or {})

    def agent_config(
        self,
        key: str,
        context: Context,
        default: AIAgentConfigDefault | None = None,
        variables: Variables = None,
    ) -> AIAgentConfig:
        """Resolve a config whose prompt is one string of instructions."""
        self._send("$ld:ai:usage:agent-config", context, validate_key(key))
        return self._resolve_config(AIAgentConfig, key, context, default, variables or {})

    def agent_configs(
        self, agent_configs: Iterable[AIAgentConfigRequest], context: Context
    ) -> dict[str, AIAgentConfig]:
        """Resolve several agent configs, by key."""
        requests = list(agent_configs)
        self._send("$ld:ai:usage:agent-configs", context, len(requests), len(requests))
        return {
            validate_key(r.key): self._resolve_config(
                AIAgentConfig, r.key, context, r.default, r.variables or {}
            )
            for r in requests
        }

    def judge_config(
        self,
        key: str,
        context: Context,
        default: AIJudgeConfigDefault | None = None,
        variables: Variables = None,
    ) -> AIJudgeConfig:
        """Resolve a judge's rubric and metric key."""
        self._send("$ld:ai:usage:judge-config", context, validate_key(key))
        return self._resolve_config(AIJudgeConfig, key, context, default, variables or {})

    def completion_config_template(
        self, key: str, context: Context, default: AICompletionConfigDefault | None = None
    ) -> AICompletionConfig:
        """Resolve a completion config, without rendering its templates."""
        self._send("$ld:ai:usage:completion-config-template", context, validate_key(key))
        return self._resolve_config(AICompletionConfig, key, context, default, None)

    def agent_config_template(
        self, key: str, context: Context, default: AIAgentConfigDefault | None = None
    ) -> AIAgentConfig:
        """Resolve an agent config, without rendering its template."""
        self._send("$ld:ai:usage:agent-config-template", context, validate_key(key))
        return self._resolve_config(AIAgentConfig, key, context, default, None)

    def judge_config_template(
        self, key: str, context: Context, default: AIJudgeConfigDefault | None = None
    ) -> AIJudgeConfig:
        """Resolve a judge config, without rendering its templates."""
        self._send("$ld:ai:usage:judge-config-template", context, validate_key(key))
        return self._resolve_config(AIJudgeConfig, key, context, default, None)

    def create_tracker(self, token: str, context: Context) -> Result:
        """Resume a run from its `resumption_token`. On success, `value` is the tracker."""
        try:
            return Result.success(
                LDAIConfigTracker(
                    self._core.events, context, decode_token(token), self._core.redact
                )
            )
        except ValueError as error:
            return Result.fail(f"invalid resumption token: {error}", error)

    def create_judge(
        self,
        key: str,
        context: Context,
        default: AIJudgeConfigDefault | None = None,
        variables: Variables = None,
        *,
        runner: RunnerChoice = None,
        runner_factory: RunnerChoice = None,
        sampling_rate: float = 1.0,
        override: JudgeOverride | None = None,
        lower_is_better: bool | None = None,
        scale: ScaleSpec | None = None,
        threshold: float | None = None,
        media: MediaMode | None = None,
    ) -> Judge | None:
        """Build a judge from its flag.

        Args:
            key: The flag's key.
            context: The context that the flag is evaluated for.
            default: The fallback for a missing or invalid flag.
            variables: Values for the rubric's `{{names}}`. A sample's own take precedence.
            runner: A runner, a function that accepts two arguments, or a factory of those.
            runner_factory: A factory, whatever its signature. Default: the client's.
            sampling_rate: The fraction of responses that `evaluate` scores.
            override: Changes the judge's model, route or parameters.
            lower_is_better: Inverts thresholds and comparisons. Default: the flag's direction.
            scale: A range such as `[1, 5]` or `[1, 5, 0.5]`, or labels such as
                `{"yes": 1, "no": 0}`. Default: the flag's `model.custom.scale`, or else the
                rubric's range.
            threshold: The score that passes. Default: `model.custom.threshold`, or else 0.5.
            media: `"omit"` replaces images and PDFs with placeholders. Default:
                `model.custom.media`, or else `"send"`.

        Returns:
            The judge, or `None` if its flag is disabled or it has no runner.

        Raises:
            ValueError: `scale`, `threshold` or `media` is invalid.

        Example:
            judge = ai.create_judge("accuracy", context, sampling_rate=0.1)
            tracker.track_judge_result(judge.evaluate(question, answer))
        """
        self._send("$ld:ai:usage:create-judge", context, validate_key(key))
        spec = JudgeSpec(
            self._resolve_config(AIJudgeConfig, key, context, default, variables or {}),
            override=override,
            sampling_rate=sampling_rate,
            scale=scale,
            lower_is_better=lower_is_better,
            threshold=threshold,
            media=media,
        )
        try:
            return self._core.build_judge(spec, runner, runner_factory)
        except NoRunnerError:
            return None

    def create_agent_judge(
        self,
        key: str,
        context: Context,
        tools: Tools = None,
        default: AIJudgeConfigDefault | None = None,
        variables: Variables = None,
        *,
        runner: RunnerChoice = None,
        runner_factory: RunnerChoice = None,
        override: JudgeOverride | None = None,
        **options: Unpack[AgentJudgeOptions],
    ) -> AgentJudge | None:
        """Build a judge that investigates before it scores. `AgentJudge` describes the options."""
        self._send("$ld:ai:usage:create-judge", context, validate_key(key))
        config = self._resolve_config(AIJudgeConfig, key, context, default, variables or {})
        agent_options: dict[str, Any] = dict(options)
        spec_names = agent_options.keys() & {"sampling_rate", *JudgeOptions.__optional_keys__}
        spec = JudgeSpec(config, override=override, **{n: agent_options.pop(n) for n in spec_names})
        judge_class = partial(AgentJudge, tools=tools, **agent_options)
        try:
            judge = self._core.build_judge(spec, runner, runner_factory, judge_class=judge_class)
        except NoRunnerError:
            return None
        assert isinstance(judge, AgentJudge)
        return judge

    def create_model(
        self,
        key: str,
        context: Context,
        default: AICompletionConfigDefault | None = None,
        variables: Variables = None,
        *,
        runner: RunnerChoice = None,
        runner_factory: RunnerChoice = None,
        output_type: OutputType = None,
        background: BackgroundEvaluator | None = None,
    ) -> ManagedModel | None:
        """Build a model that tracks its own runs, or return `None` as `create_judge` does.

        Args:
            key: The flag's key.
            context: The context that the flag is evaluated for.
            default: The fallback for a missing or invalid flag.
            variables: Values for the `{{names}}` in its messages, and in its judges' rubrics.
            runner: A runner, a function that accepts two arguments, or a factory of those.
            runner_factory: A factory, whatever its signature. Default: the client's.
            output_type: A type or a JSON Schema that replies must fit.
            background: Runs the config's attached judges on each reply. Without it, none runs.

        Example:
            reply = ai.create_model("support-bot", context, background=background).run(question)
        """
        self._send("$ld:ai:usage:create-model", context, validate_key(key))
        config = self._resolve_config(AICompletionConfig, key, context, default, variables or {})
        if (adapter := self._core.find_runner(config, runner, runner_factory)) is None:
            return None
        return ManagedModel(config, adapter, output_type=output_type, background=background)

    def create_agent(
        self,
        key: str,
        context: Context,
        tools: Tools = None,
        default: AIAgentConfigDefault | None = None,
        variables: Variables = None,
        *,
        runner: RunnerChoice = None,
        runner_factory: RunnerChoice = None,
        **options: Unpack[AgentOptions],
    ) -> ManagedAgent | None:
        """Build an agent, as `create_model` does. `tools` are matched to the config's by name."""
        self._send("$ld:ai:usage:create-agent", context, validate_key(key))
        config = self._resolve_config(AIAgentConfig, key, context, default, variables or {})
        if (adapter := self._core.find_runner(config, runner, runner_factory)) is None:
            return None
        return ManagedAgent(config, adapter, tools, **options)

    def agent_graph(
        self, key: str, context: Context, variables: Variables = None
    ) -> AgentGraphDefinition:
        """Resolve a graph and each of its agents."""
        self._send("$ld:ai:usage:agent-graph", context, validate_key(key))
        return self._core.resolve_graph(key, context, variables)

    def create_agent_graph(
        self,
        key: str,
        context: Context,
        tools: Tools = None,
        variables: Variables = None,
        *,
        runner: RunnerChoice = None,
        runner_factory: RunnerChoice = None,
        max_steps: int = 25,
        **options: Unpack[AgentOptions],
    ) -> ManagedAgentGraph | None:
        """Build a graph that runs itself, or `None` if it is disabled or an agent has no runner.

        `max_steps` bounds how many agents run. The other options apply to each of them.
        """
        self._send("$ld:ai:usage:create-agent-graph", context, validate_key(key))
        graph = self._core.resolve_graph(key, context, variables)
        functions, agents = index_tools_by_name(tools), {}
        for config in graph.traverse(lambda node, _: node.get_config()).values():
            if (adapter := self._core.find_runner(config, runner, runner_factory)) is None:
                return None
            agents[config.key] = ManagedAgent(config, adapter, functions, **options)
        return ManagedAgentGraph(graph, agents, max_steps) if graph.enabled else None
