"""The client for an `AsyncLDClient`. It awaits the flags, and then runs the blocking lookups."""

from collections.abc import Callable, Coroutine, Iterable
from functools import wraps
from typing import Any, Concatenate, Literal, Self

lazy from ldclient import Context, Result
lazy from ldclient.async_client import AsyncLDClient
lazy from ldclient.async_config import AsyncConfig

from ldai._concurrency.event_loop import call_async, is_async
from ldai._concurrency.lifecycle import finish_pending_work
from ldai._configs.payload import ConfigKind
from ldai._managed.configs import AIAgentConfig
from ldai._redaction import ClientRedactor, Redactor
from ldai._template_data import PrivateAttributes
from ldai.client._base import BaseClient, validate_key
from ldai.client._config_service import ConfigService
from ldai.errors import MisuseError
from ldai.models import AIAgentConfigRequest, AIConfigDefault, JudgeOverride, JudgeResult
from ldai.tracker._async_sink import LoopSink
from ldai.tracker._base_client import get_base_config
lazy from ldai._background.job import EvaluationJob
lazy from ldai._background.judged_response import JobJournal, JudgedResponse
lazy from ldai._background.run_job import JobRun
lazy from ldai._runners.runner import ConnectionOwner, RunnerFactory

type _FlagRequest = tuple[ConfigKind | Literal["graph"], str, AIConfigDefault | None]


class AsyncLDAIClient:
    """The async form of `LDAIClient`, with the same arguments. Experimental, like its base client.

    Use it on the event loop that owns `ld_client`. Its trackers work from any thread.

    Example:
        async with AsyncLDAIClient(async_ld_client) as ai:
            config = await ai.completion_config("support-bot", context)
    """

    def __init__(
        self,
        ld_client: AsyncLDClient,
        *,
        runner_factory: RunnerFactory | None = None,
        judge_override: JudgeOverride | None = None,
        combine_judges: bool = False,
        ld_config: AsyncConfig | None = None,
        redact: Redactor | None = None,
    ) -> None:
        if not is_async(ld_client.variation):
            raise MisuseError("ld_client is a blocking LDClient; use LDAIClient with it")
        self._ld_client = ld_client
        self._events = LoopSink.for_client(ld_client)
        self._redactor = None if redact is None else ClientRedactor(redact)
        self._service = ConfigService(
            ld_client.variation,
            self._events,
            PrivateAttributes(ld_config or get_base_config(ld_client)),
            runner_factory,
            judge_override,
            combine_judges,
            self._redactor,
        )

    @staticmethod
    def _wrap_lookup[**P, R](
        kind: ConfigKind | Literal["graph"], method: Callable[Concatenate[BaseClient, P], R]
    ) -> Callable[Concatenate[AsyncLDAIClient, P], Coroutine[Any, Any, R]]:
        """Return the async form of a method whose first arguments are `key` and `context`."""
        # Not `inspect.signature`, which would resolve every lazily imported annotation.
        parameter_names = method.__code__.co_varnames[3:]

        @wraps(method)
        async def lookup_async(
            self: AsyncLDAIClient, key: str, context: Context, *args: Any, **kwargs: Any
        ) -> R:
            default = dict(zip(parameter_names, args, strict=False), **kwargs).get("default")
            client = BaseClient(await self._fetch_flags([(kind, key, default)], context))
            return method(client, key, context, *args, **kwargs)  # type: ignore[arg-type]

        return lookup_async  # type: ignore[return-value]

    completion_config = _wrap_lookup("completion", BaseClient.completion_config)
    agent_config = _wrap_lookup("agent", BaseClient.agent_config)
    judge_config = _wrap_lookup("judge", BaseClient.judge_config)
    completion_config_template = _wrap_lookup("completion", BaseClient.completion_config_template)
    agent_config_template = _wrap_lookup("agent", BaseClient.agent_config_template)
    judge_config_template = _wrap_lookup("judge", BaseClient.judge_config_template)
    create_judge = _wrap_lookup("judge", BaseClient.create_judge)
    create_agent_judge = _wrap_lookup("judge", BaseClient.create_agent_judge)
    create_model = _wrap_lookup("completion", BaseClient.create_model)
    create_agent = _wrap_lookup("agent", BaseClient.create_agent)
    agent_graph = _wrap_lookup("graph", BaseClient.agent_graph)
    create_agent_graph = _wrap_lookup("graph", BaseClient.create_agent_graph)

    async def agent_configs(
        self, agent_configs: Iterable[AIAgentConfigRequest], context: Context
    ) -> dict[str, AIAgentConfig]:
        """Resolve several agent configs, by key."""
        requests = list(agent_configs)
        service = await self._fetch_flags([("agent", r.key, r.default) for r in requests], context)
        return BaseClient(service).agent_configs(requests, context)

    async def create_tracker(self, token: str, context: Context) -> Result:
        """Resume a run from its `resumption_token`."""
        return BaseClient(await self._fetch_flags([], context)).create_tracker(token, context)

    async def run_job(
        self,
        job: EvaluationJob,
        *,
        journal: JobJournal | None = None,
        on_judged: Callable[[JudgedResponse], object] | None = None,
    ) -> list[JudgeResult]:
        """Run a queued job, as `LDAIClient.run_job` does."""
        requests: list[_FlagRequest] = [("judge", key, None) for key in job.judges]
        evaluator = (await self._fetch_flags(requests, job.context)).build_job_evaluator(job)
        run = JobRun(job, evaluator, self._events, self._redactor, journal, on_judged)
        return await run.run_async()

    async def shutdown(self, timeout: float | None = None) -> bool:
        """Close everything, including `ld_client`, as `LDAIClient.shutdown` does."""
        try:
            return bool(await call_async("shutdown", finish_pending_work, timeout))
        finally:
            await self.close()
            await self._ld_client.close()

    async def close(self) -> None:
        """Release the connections of a `Providers` factory. The `AsyncLDClient` stays open."""
        if self._redactor is not None:
            self._redactor.close()
        if isinstance(factory := self._service.factory, ConnectionOwner):
            await factory.close_async()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def _fetch_flags(self, requests: list[_FlagRequest], context: Context) -> ConfigService:
        """Await these flags and those that they refer to, and return a service that reads them."""
        await self._events.wait_until_ready()
        resolver, context = self._service.resolver, self._events.get_event_context(context)
        payloads: dict[str, object] = {}
        for kind, key, default in requests:
            if validate_key(key) not in payloads:
                payloads[key] = await self._ld_client.variation(key, context, None)
            if kind == "graph":
                if not isinstance(graph := resolver.graphs.get(key, payloads[key]), str):
                    requests += [("agent", node, None) for node in graph.node_keys()]
            elif kind != "judge" and self._service.factory is not None:
                judges = resolver.attached_judges(kind, key, payloads[key], default)
                requests += [("judge", judge, None) for judge in judges]
        return self._service.over(payloads)
