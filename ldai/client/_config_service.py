"""The implementation that both clients share: it builds configs, judges and graphs from flags."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy, replace
from functools import partial
from typing import Any, Self

from ldclient import Context

from ldai._configs.config import AIConfig, AIJudgeConfig, Variables
from ldai._configs.payload import FlagMetadata, FlagPayload
from ldai._configs.resolver import ConfigResolver
from ldai._managed.configs import AIAgentConfig
from ldai._template_data import PrivateAttributes
from ldai._values import copy_json, drop_none
from ldai.errors import MisuseError, NoRunnerError
from ldai.models import AIConfigDefault, JudgeConfiguration, JudgeOverride
from ldai.tracker._events import EventSink
from ldai.tracker._run_tracker import create_run_id
lazy from ldai._background.job import EvaluationJob
lazy from ldai._configs.graph_payload import GraphPayload
lazy from ldai._evaluation.evaluator import Evaluator
lazy from ldai._judges.judge import Judge, build_judge
lazy from ldai._judges.spec import JudgeSpec
lazy from ldai._managed.graph import AgentGraphDefinition, AgentGraphNode, Edge
lazy from ldai._runners.adapter import RunnerAdapter, adapt_runner, validate_factory
lazy from ldai._runners.runner import RunnerChoice, UnusableRunner
lazy from ldai.tracker import AIGraphTracker


class ConfigService:
    """Does a client's work. It sends no usage events, so its methods can call one another."""

    has_flags = True

    def __init__(
        self,
        variation: Callable[[str, Context, None], Any],
        events: EventSink,
        privacy: PrivateAttributes,
        factory: RunnerChoice,
        override: JudgeOverride | None,
        combine: bool = False,
        redact: Callable[[str], str] | None = None,
    ) -> None:
        self.variation = variation
        self.events = events
        self.privacy = privacy
        self.factory = None if factory is None else validate_factory(factory)
        self.redact = redact
        self.resolver = ConfigResolver()
        self.warnings = self.resolver.warnings
        self._override = override
        self._combine = combine

    def over(self, payloads: Mapping[str, object]) -> Self:
        """Return a service that shares this one's caches, and reads flags already fetched."""
        other = copy(self)
        other.variation = lambda key, *_: payloads.get(key)
        return other

    def resolve_config[C: AIConfig](
        self,
        cls: type[C],
        key: str,
        context: Context,
        default: AIConfigDefault | None,
        variables: Variables,
        adjust: Callable[[FlagPayload], FlagPayload] | None = None,
    ) -> C:
        """Resolve one config. `variables=None` leaves its templates as they are."""
        payload = self.variation(key, self.events.get_event_context(context), None)
        return self.resolver.resolve(cls, key, payload, context, self, default, variables, adjust)

    def find_runner(
        self, config: AIConfig, runner: RunnerChoice, runner_factory: RunnerChoice
    ) -> RunnerAdapter | None:
        """Return the config's runner, or `None` if the config is disabled or has none."""
        if not config.enabled:
            return None
        try:
            adapter = adapt_runner(config, runner, self._choose_factory(runner, runner_factory))
        except NoRunnerError as error:
            self.warnings.warn("No runner for AI config %r: %s", config.key, str(error))
            return None
        if adapter.config_error:
            self.warnings.warn("AI config %r cannot run: %s", config.key, adapter.config_error)
        return adapter

    def build_judge(
        self,
        spec: JudgeSpec,
        runner: RunnerChoice = None,
        runner_factory: RunnerChoice = None,
        **options: Any,
    ) -> Judge:
        """Build a judge with the client's defaults, and log why if it will give no scores.

        Raises:
            NoRunnerError: The config is disabled, or has no runner.
        """
        config, factory = spec.config, self._choose_factory(runner, runner_factory)
        if not config.enabled:
            raise NoRunnerError(config.fallback_reason or "it is disabled", "config")
        try:
            judge = build_judge(spec, runner, factory, default_override=self._override, **options)
        except NoRunnerError as error:
            self.warnings.warn("No runner for AI config %r: %s", config.key, str(error))
            raise
        if judge.adapter.config_error:
            self.warnings.warn("AI config %r cannot run: %s", config.key, judge.config_error)
        elif judge.config_error:
            self.warnings.warn("There will be no scores: %s.", judge.config_error)
        return judge

    def build_attached_evaluator(
        self, judges: Sequence[JudgeConfiguration.Judge], context: Context, variables: Variables
    ) -> Evaluator:
        """Build the evaluator of a config's attached judges, without those that are disabled."""
        if judges and self.factory is None:
            message = "The attached judges %s will never run: the client has no runner_factory."
            self.warnings.warn(message, ", ".join(judge.key for judge in judges))
            return Evaluator.noop()
        criteria = []
        for judge in judges:
            config = self.resolve_config(AIJudgeConfig, judge.key, context, None, variables or {})
            if config.enabled or config.fallback_reason:
                criteria.append(self._build_required_judge(config, judge.sampling_rate))
        return Evaluator(criteria, combine=self._combine)

    def build_job_evaluator(self, job: EvaluationJob) -> Evaluator:
        """Build the evaluator of the judges that a job sampled."""
        if self.factory is None:
            raise MisuseError("running a job needs a client with a runner_factory")
        keys = [key for key, is_sampled in job.judges.items() if is_sampled]
        variables = job.lookup_variables
        configs = (
            self.resolve_config(AIJudgeConfig, key, job.context, None, variables) for key in keys
        )
        return Evaluator(map(self._build_required_judge, configs), combine=self._combine)

    def _build_required_judge(self, config: AIJudgeConfig, sampling_rate: float = 1.0) -> Judge:
        """Build a judge. One that cannot be built gives failures, so that they are counted."""
        try:
            return self.build_judge(JudgeSpec(config, sampling_rate=sampling_rate))
        except NoRunnerError as error:
            runner = UnusableRunner(f"{config.key!r} cannot run: {error}")
            return Judge(config, runner, sampling_rate)

    def _choose_factory(self, runner: RunnerChoice, runner_factory: RunnerChoice) -> Any:
        if runner_factory is None:
            return self.factory
        if runner is not None:
            raise MisuseError("pass either runner= or runner_factory=, not both")
        return validate_factory(runner_factory)

    def resolve_graph(
        self, key: str, context: Context, variables: Variables
    ) -> AgentGraphDefinition:
        """Resolve a graph and each of its agents."""
        flag = self.resolver.graphs.get(
            key, self.variation(key, self.events.get_event_context(context), None)
        )
        meta = FlagMetadata() if isinstance(flag, str) else flag.meta
        run = drop_none(graphKey=key, variationKey=meta.variation_key, version=meta.version)

        def create_tracker() -> AIGraphTracker:
            return AIGraphTracker(self.events, context, {"runId": create_run_id(), **run})

        nodes = flag if isinstance(flag, str) else self._build_nodes(key, flag, context, variables)
        if isinstance(nodes, str):
            self.warnings.warn("The agent graph %r is disabled: %s", key, nodes)
            return AgentGraphDefinition(key, [], create_tracker, nodes)
        return AgentGraphDefinition(key, nodes, create_tracker)

    def _build_nodes(
        self, graph_key: str, graph: GraphPayload, context: Context, variables: Variables
    ) -> list[AgentGraphNode] | str:
        """Return the nodes, root first, or why the graph cannot be used."""
        if not graph.root:
            return [] if graph.meta.enabled is False else "it has no root"
        nodes, set_graph_key = [], partial(replace, graph_key=graph_key)
        for key in graph.node_keys():
            config = self.resolve_config(
                AIAgentConfig, key, context, None, variables or {}, set_graph_key
            )
            if not config.enabled:
                return f"its agent {key!r} is disabled"
            edges = [
                Edge(f"{key}-{link.key}", key, link.key, copy_json(link.handoff))
                for link in graph.edges.get(key, ())
            ]
            nodes.append(AgentGraphNode(config, edges))
        return nodes
