import asyncio
import datetime
import inspect
import threading

import pytest
from ldclient import Config, Context, LDClient
from ldclient.async_client import AsyncLDClient
from ldclient.async_config import AsyncConfig

from ldai import (
    AIAgentConfigRequest,
    AICompletionConfigDefault,
    AsyncLDAIClient,
    BackgroundEvaluator,
    EvaluationJob,
    JudgeConfiguration,
    LDAIClient,
    MisuseError,
)
from ldai.testing import ScriptedRunner, agent_flag, completion_flag, graph_flag, judge_flag

USER = Context.create("user")


@pytest.fixture
def run_scenario(launchdarkly):
    launchdarkly.set_flag("bot", completion_flag("Hi {{name}}", judges={"accuracy": 1}))
    launchdarkly.set_flag("agent", agent_flag())
    launchdarkly.set_flag("accuracy", judge_flag())

    async def main(scenario):
        threads = set()

        class RecordingClient(AsyncLDClient):
            def track(self, *event):
                threads.add(threading.current_thread())
                super().track(*event)

        ld_client = RecordingClient(launchdarkly.config(AsyncConfig))
        await ld_client.start()
        async with AsyncLDAIClient(ld_client, runner_factory=lambda _: ScriptedRunner(0.5)) as ai:
            await scenario(ai)
        await ld_client.close()
        assert threads == {threading.current_thread()}

    return lambda scenario: asyncio.run(main(scenario))


def test_methods_match_blocking_client():
    names = {name for name in dir(LDAIClient) if name[0] != "_" and not name.endswith("_async")}
    for name in names:
        async_method = getattr(AsyncLDAIClient, name)
        assert inspect.iscoroutinefunction(async_method)
        assert (
            inspect.signature(async_method).parameters
            == inspect.signature(getattr(LDAIClient, name)).parameters
        )


def test_lookups_resolve_flags(run_scenario, launchdarkly):
    async def scenario(ai):
        config = await ai.completion_config(key="bot", context=USER, variables={"name": "you"})
        assert config.messages[0].content == "Hi you"
        assert (await ai.agent_configs([AIAgentConfigRequest("agent")], USER))["agent"].enabled
        assert (
            await (await ai.create_judge("accuracy", USER)).evaluate_async("q", "a")
        ).score == 0.5
        attached = JudgeConfiguration([JudgeConfiguration.Judge("accuracy", 1)])
        default = AICompletionConfigDefault(enabled=True, judge_configuration=attached)
        assert len((await ai.completion_config("missing", USER, default)).evaluator.criteria) == 1

    run_scenario(scenario)
    assert len(launchdarkly.named("$ld:ai:sdk:info")) == 1
    assert len(launchdarkly.named("$ld:ai:usage:completion-config")) == 2


def test_graph_prefetches_agents_and_judges(run_scenario, launchdarkly):
    launchdarkly.set_flag("judged", agent_flag(judges={"accuracy": 1}))
    launchdarkly.set_flag("graph", graph_flag("agent", {"agent": ["judged"]}))

    async def scenario(ai):
        graph = await ai.agent_graph("graph", USER)
        assert list(graph.traverse(lambda node, _: None)) == ["agent", "judged"]
        [judge] = graph.get_node("judged").get_config().evaluator.criteria
        assert judge.key == "accuracy"
        managed = await ai.create_agent_graph("graph", USER)
        assert (await managed.run_async("q")).metrics.path == ["agent"]

    run_scenario(scenario)


def test_scores_from_other_threads_reach_owning_loop(run_scenario, launchdarkly):
    async def scenario(ai):
        config = await ai.completion_config("bot", USER)
        resumed = await ai.create_tracker(config.create_tracker().resumption_token, USER)
        await ai.run_job(EvaluationJob.create(["accuracy"], USER, "q", "a", tracker=resumed.value))
        async with BackgroundEvaluator() as background:
            for _ in range(500):
                background.submit(config.evaluator, "q", "a", tracker=config.create_tracker())

    run_scenario(scenario)
    assert len(launchdarkly.named("$ld:ai:judge:accuracy")) == 501


def test_wrong_base_client_raises_misuse_error(kit, launchdarkly):
    with pytest.raises(MisuseError, match="use LDAIClient"):
        AsyncLDAIClient(kit.ld_client)
    with pytest.raises(MisuseError, match="use AsyncLDAIClient"):
        LDAIClient(AsyncLDClient(launchdarkly.config(AsyncConfig)))


def test_context_with_date_attribute_loses_no_events(run_scenario, launchdarkly):
    context = Context.builder("ada").set("born", datetime.date(1990, 1, 2)).build()

    async def scenario(ai):
        (await ai.completion_config("bot", context)).create_tracker().track_success()

    run_scenario(scenario)
    assert len(launchdarkly.named("$ld:ai:generation:success")) == 1


@pytest.mark.parametrize("is_async", [False, True])
def test_private_attributes_are_read_from_base_client(launchdarkly, is_async):
    launchdarkly.set_flag("bot", completion_flag("{{ldctx.address}}"))
    context = Context.builder("ada").set("address", {"city": "Oslo", "street": "PRIVATE"}).build()
    url = launchdarkly.url
    options = {"stream_uri": url, "events_uri": url, "private_attributes": ["/address/street"]}

    async def look_up_async():
        ld_client = AsyncLDClient(AsyncConfig("sdk-key", **options))
        await ld_client.start()
        ai = AsyncLDAIClient(ld_client)
        config = await ai.completion_config("bot", context)
        await ai.shutdown()
        return config

    if is_async:
        config = asyncio.run(look_up_async())
    else:
        with LDClient(Config("sdk-key", **options)) as ld_client:
            config = LDAIClient(ld_client).completion_config("bot", context)
    assert config.messages[0].content == '{"city":"Oslo"}'
