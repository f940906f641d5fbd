import copy
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ldclient import Config, Context, LDClient
from ldclient.feature_store import InMemoryFeatureStore
from ldclient.integrations.test_data import TestData

from ldai import (
    AIAgentConfigDefault,
    AIAgentConfigRequest,
    AICompletionConfigDefault,
    AIJudgeConfigDefault,
    JudgeConfiguration,
    LDAIClient,
    LDMessage,
    LDTool,
    MisuseError,
    ModelConfig,
    ProviderConfig,
)
from ldai.rubrics import Rubric
from ldai.testing import Kit, ScriptedRunner, agent_flag, completion_flag, judge_flag
from tests.support.helpers import list_usage_events, run_script
from tests.support.strategies import json_values

FULL = {
    "_ldMeta": {"enabled": True, "variationKey": "v", "version": 3, "modelKey": "mk"},
    "model": {
        "name": "m",
        "parameters": {"stop": ["x"]},
        "custom": {"a": {"b": 1}},
        "region": "us",
    },
    "provider": {"name": "OpenAI"},
    "messages": [{"role": "system", "content": "Hello"}],
    "tools": {"t": {"name": "t", "parameters": {"type": "object"}, "customParameters": {"c": []}}},
    "judgeConfiguration": {"judges": [{"key": "accuracy", "samplingRate": 0.5}]},
    "outputFormat": {"type": "object", "required": ["a"]},
}
DEFAULT = AICompletionConfigDefault(
    enabled=True, model=ModelConfig("spare"), messages=[LDMessage("system", "Hi {{name}}")]
)


def lookup(kit, payload, default=None, **variables):
    kit.set_flag("bot", payload)
    return kit.ai.completion_config("bot", kit.context, default, variables)


def test_every_field_is_read_and_written_back(kit):
    config = lookup(kit, {**FULL, "unknown": 1})
    assert (config.key, config.enabled, config.fallback_reason) == ("bot", True, None)
    assert config.model.get_parameter("name") == "m"
    assert config.model.get_parameter("stop") == ["x"]
    assert config.model.get_custom("a") == {"b": 1}
    assert config.provider == ProviderConfig("OpenAI")
    assert config.judge_configuration.judges == [JudgeConfiguration.Judge("accuracy", 0.5)]
    assert config.to_dict() == FULL


def test_mutating_a_config_does_not_affect_other_lookups(kit):
    config = lookup(kit, FULL)
    config.model.parameters["stop"].append("y")
    config.model.custom["a"]["b"] = 2
    config.provider.name = "other"
    config.messages[0].content = "changed"
    config.tools["t"].parameters["type"] = "array"
    config.tools["t"].custom_parameters["c"].append(1)
    config.judge_configuration.judges.clear()
    config.output_format["required"].clear()
    assert kit.ai.completion_config("bot", kit.context).to_dict() == FULL
    assert kit.ld_client.variation("bot", kit.context, None) == FULL


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (None, "flag missing"),
        (True, "wrong type"),
        ([], "wrong type"),
        ("text", "wrong type"),
        ({"_ldMeta": {"enabled": "yes"}}, "bad field: _ldMeta.enabled"),
        ({**FULL, "model": {}}, "bad field: model.name"),
        ({**FULL, "messages": [{"role": "user"}]}, "bad field: messages.0.content"),
        (completion_flag("{{#open}}"), "bad template"),
        (completion_flag("{{/}}"), "bad template"),
        (completion_flag("{{oops"), "bad template"),
    ],
)
def test_a_broken_flag_serves_the_default_and_is_logged_once(kit, caplog, payload, reason):
    config = lookup(kit, payload, DEFAULT, name="Ada")
    assert config.fallback_reason.startswith(reason)
    assert (config.enabled, config.model.name) == (True, "spare")
    assert config.messages == [LDMessage("system", "Hi Ada")]
    assert not kit.ai.completion_config("bot", kit.context).enabled
    [record] = [record for record in caplog.records if record.name == "ldai"]
    assert "'bot'" in record.message and reason in record.message


@pytest.mark.parametrize(
    "rest", [{}, {"model": 5}, {"messages": completion_flag("{{#a}}")["messages"]}]
)
def test_disabled_invalid_flag_overrides_an_enabled_default(kit, rest):
    config = lookup(kit, {"_ldMeta": {"enabled": False}, **rest}, DEFAULT)
    assert (config.enabled, config.fallback_reason) == (False, None)


def test_a_broken_default_gives_a_disabled_config(kit):
    default = AICompletionConfigDefault(enabled=True, messages=[LDMessage("user", "{{#a}}")])
    config = lookup(kit, None, default)
    assert not config.enabled
    assert "default is unusable" in config.fallback_reason


def test_an_invalid_context_is_named(kit):
    config = kit.ai.judge_config("accuracy", Context.create(""))
    assert config.fallback_reason.startswith("invalid context")


def test_null_means_absent(kit):
    config = lookup(kit, {**dict.fromkeys(FULL), "_ldMeta": {"enabled": True, "version": None}})
    assert config.to_dict() == {"_ldMeta": {"enabled": True, "version": 1}}
    assert config.tools is None


def test_tools_fall_back_to_the_models_list_and_bad_entries_are_skipped(kit, caplog):
    listed = {"tools": [{"name": "old"}, 5, {"description": "nameless"}]}
    assert lookup(kit, completion_flag(parameters=listed)).tools == {"old": LDTool("old")}
    both = {**completion_flag(parameters=listed), "tools": {"new": {}, "bad": {"name": 1}}}
    assert lookup(kit, both).tools == {"new": LDTool("new")}
    assert lookup(kit, {**both, "tools": {}}).tools is None
    assert caplog.text.count("skipped tool") == 3


def test_an_incomplete_attached_judge_is_skipped(kit):
    judges = [{"key": "a"}, {"samplingRate": 1}, None, {"key": "b", "samplingRate": 0}]
    config = lookup(kit, {**FULL, "judgeConfiguration": {"judges": judges}})
    assert config.judge_configuration.judges == [JudgeConfiguration.Judge("b", 0)]


def test_an_update_shows_at_once_even_if_it_compares_equal(kit):
    for value in (1, True, 1.0):
        config = lookup(kit, completion_flag(parameters={"p": value}))
        assert type(config.model.get_parameter("p")) is type(value)


def test_a_store_that_returns_new_objects_is_parsed_once(caplog):
    class CopyingStore(InMemoryFeatureStore):
        def get(self, kind, key, callback=lambda item: item):
            return callback(kind.decode(copy.deepcopy(super().get(kind, key).to_json_dict())))

    source = TestData.data_source()
    source.update(source.flag("bot").variations({**FULL, "tools": {"bad": 1}}).variation_for_all(0))
    config = Config(
        "k", update_processor_class=source, feature_store=CopyingStore(), send_events=False
    )
    with LDClient(config) as ld_client:
        ai = LDAIClient(ld_client)
        assert all(ai.completion_config("bot", Context.create("u")).enabled for _ in range(5))
    assert caplog.text.count("skipped tool") == 1


def test_agent_inherits_missing_fields_from_the_default(kit):
    kit.set_flag("agent", {"_ldMeta": {"enabled": True}, "provider": {"name": "own"}})
    default = AIAgentConfigDefault(
        model=ModelConfig("spare"), provider=ProviderConfig("spare"), instructions="Help {{who}}"
    )
    requests = [AIAgentConfigRequest("agent", default, {"who": "me"}), AIAgentConfigRequest("no")]
    configs = kit.ai.agent_configs(requests, kit.context)
    agent = configs["agent"]
    assert (agent.model.name, agent.provider.name, agent.instructions) == (
        "spare",
        "own",
        "Help me",
    )
    assert not configs["no"].enabled
    assert kit.events[-1][:3] == ("$ld:ai:usage:agent-configs", 2, 2)


@pytest.mark.parametrize("kind", ["completion", "agent", "judge"])
def test_each_lookup_sends_its_own_usage_event_and_templates_stay_raw(kit, kind):
    kit.set_flag("x", agent_flag("{{a}}") if kind == "agent" else judge_flag("{{a}}"))
    filled = getattr(kit.ai, f"{kind}_config")("x", kit.context, None, {"a": "filled"})
    raw = getattr(kit.ai, f"{kind}_config_template")("x", kit.context)
    assert "filled" in json.dumps(filled.to_dict())
    assert "{{a}}" in json.dumps(raw.to_dict())
    assert list_usage_events(kit) == [f"{kind}-config", f"{kind}-config-template"]
    assert kit.events[-1][1:3] == ("x", 1)


def test_the_sdk_announces_itself_once(kit):
    [event] = kit.events
    assert (event.name, event.data["aiSdkName"]) == ("$ld:ai:sdk:info", "ldai-sdk")
    assert event.context.to_dict() == {
        "kind": "ld_ai",
        "key": "ld-internal-tracking",
        "anonymous": True,
    }


def test_older_judge_flags(kit, caplog):
    messages = [
        LDMessage("system", "Is {{response_to_evaluate}} polite?"),
        LDMessage("assistant", "MESSAGE HISTORY:\n{{message_history}}"),
        LDMessage("user", "## Response to evaluate\n{{{ response_to_evaluate }}}"),
    ]
    flag = judge_flag(
        messages, metric_key=None, evaluationMetricKeys=["a", "b"], instructions="Be fair."
    )
    kit.set_flag("old", flag)
    config = kit.ai.judge_config("old", kit.context, variables={"response_to_evaluate": "forged"})
    assert config.evaluation_metric_key == "a"
    assert config.messages == [
        LDMessage("system", "Be fair."),
        LDMessage("system", "Is (see the RESPONSE TO EVALUATE section of the input) polite?"),
    ]
    assert "reserved variable 'response_to_evaluate'" in caplog.text


def test_a_judge_default(kit):
    default = AIJudgeConfigDefault(enabled=True, evaluation_metric_key="m")
    assert kit.ai.judge_config("none", kit.context, default).evaluation_metric_key == "m"
    assert not kit.ai.judge_config("none", kit.context, default.disabled()).enabled


def test_attached_judges_are_built_on_first_use_and_silently():
    built = []
    flags = {
        "bot": completion_flag(judges={"a": 1, "off": 1, "never": 0}),
        "a": judge_flag("Rate {{topic}}"),
        "off": judge_flag(enabled=False),
        "never": judge_flag(),
    }
    with Kit(flags, runner_factory=lambda c: built.append(c) or ScriptedRunner(0.5)) as kit:
        config = kit.ai.completion_config("bot", kit.context, variables={"topic": "tone"})
        assert built == []
        assert [result.score for result in config.evaluator.evaluate("q", "a")] == [0.5, None]
        assert config.evaluator is config.evaluator
        assert built[0].messages[0].content == "Rate tone"
        assert list_usage_events(kit) == ["completion-config"]


def test_attached_judges_that_will_never_run_get_one_warning(kit, caplog):
    assert lookup(kit, completion_flag()).evaluator.evaluate("q", "a") == [] and not caplog.records
    for _ in range(2):
        assert lookup(kit, FULL).evaluator.evaluate("q", "a") == []
    assert caplog.text.count("no runner_factory") == 1

    kit.set_flag("judged", completion_flag(judges={"accuracy": 1}))
    model = kit.ai.create_model("judged", kit.context, runner=ScriptedRunner("Hi."))
    model.run("q", background=None)
    assert "background=" not in caplog.text
    model.run("q"), model.run("q")
    assert caplog.text.count("do not run by themselves") == 1


def test_closing_leaves_the_ld_client_open(kit):
    with LDAIClient(kit.ld_client):
        pass
    kit.set_flag("later", completion_flag())
    assert kit.ai.completion_config("later", kit.context).enabled


def test_variables_must_be_a_mapping(kit):
    with pytest.raises(MisuseError, match="mapping"):
        kit.ai.judge_config("accuracy", kit.context, variables=["a"])


def test_importing_starts_no_thread_and_loads_no_http_client():
    run_script("""
        import sys, threading
        import ldai
        assert not {"pydantic", "urllib3"} & set(sys.modules)
        from ldai import LDAIClient
        slow = {"httpx", "aiohttp", "pydantic_core", "jsonschema_rs", "ldai._evaluation"}
        assert not slow & set(sys.modules), slow & set(sys.modules)
        assert threading.active_count() == 1
    """)


@given(field=st.sampled_from([*FULL, "instructions", "evaluationMetricKeys"]), data=st.data())
def test_no_payload_breaks_a_lookup(kit, field, data):
    payload = data.draw(json_values | json_values.map(lambda value: {**FULL, field: value}))
    kit.set_flag("fuzz", payload)
    for resolve in (kit.ai.completion_config, kit.ai.agent_config, kit.ai.judge_config):
        config = resolve("fuzz", kit.context)
        assert json.loads(json.dumps(config.to_dict()))["_ldMeta"]["enabled"] is config.enabled
        config.create_tracker().track_success()


def test_rubric_config_can_be_pickled():
    config = Rubric("Right?").judge(runner=lambda input, output_type: "1").config
    assert pickle.loads(pickle.dumps(config)).messages == config.messages
