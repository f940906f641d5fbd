import asyncio
import datetime
import functools
import math

import pytest

from ldai import (
    BackgroundEvaluator,
    LDAIMetrics,
    LDTool,
    MisuseError,
    RunError,
    RunnerResult,
    Sample,
    ToolError,
)
from ldai.testing import Kit, ScriptedRunner, ToolUse, agent_flag, judge_flag
from tests.support.helpers import list_run_event_names, list_usage_events
from tests.support.vendor_replies import FakeResponse, get_expected_usage


def define_tool(name, **properties):
    schema = {"type": "object", "properties": {k: {"type": t} for k, t in properties.items()}}
    return LDTool(name, f"Does {name}.", parameters={**schema, "required": list(properties)})


FLAGS = {"agent": agent_flag(tools=[define_tool("add", a="integer", b="integer"), LDTool("now")])}


def add(a, b):
    return {"sum": a + b}


async def now():
    return datetime.date(2020, 1, 2)


def create_agent(kit, tools=(add, now), **options):
    return kit.ai.create_agent("agent", kit.context, tools, **options)


def test_tool_loop_sends_results_and_sums_usage(make_routed_kit, format, vendor, call):
    vendor.script.extend(
        [FakeResponse(calls=[("add", {"a": 1, "b": 2}), ("now", {})]), FakeResponse("Three.")]
    )
    kit = make_routed_kit(format, FLAGS)
    result = call(create_agent(kit).run, "1+2?")
    assert (result.content, result.metrics.tokens) == ("Three.", get_expected_usage(format, 2))
    assert result.metrics.tool_calls == ["add", "now"]
    assert (
        '{\\"sum\\":3}' in vendor.requests[1].tool_results
        and "2020-01-02" in vendor.requests[1].tool_results
    )
    assert vendor.requests[1].turns[: len(vendor.requests[0].turns)] == vendor.requests[0].turns
    assert list_usage_events(kit) == ["create-agent"]
    assert list_run_event_names(kit).count("tool_call") == 2


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (("add", {"a": "one", "b": 2}), "is not of type"),
        (("add", {"a": 1}), "is a required property"),
        (("add", {"a": 1, "b": 2, "admin": True}), "'admin' was unexpected"),
        (("add", {"a": 1, "b": 0}), "ZeroDivisionError"),
        (("hidden", {}), "there is no tool 'hidden'"),
    ],
)
def test_errors_go_back_to_the_model(make_routed_kit, format, vendor, use, expected):
    vendor.script.extend([FakeResponse(calls=[use]), FakeResponse("Sorry.")])
    tools = {"add": lambda a, b, admin=False: a / b, "now": now, "hidden": pytest.fail}
    assert create_agent(make_routed_kit(format, FLAGS), tools).run("q").content == "Sorry."
    assert expected in vendor.requests[1].tool_results


def test_truncated_arguments_are_rejected(make_routed_kit, vendor):
    vendor.script.extend([FakeResponse(calls=[("add", '{"a": 1, "b": 2')]), FakeResponse("Sorry.")])
    create_agent(make_routed_kit("chat", FLAGS)).run("q")
    assert "not a JSON object" in vendor.requests[1].tool_results


def test_type_hints_convert_and_bound_arguments_stay_bound(kit):
    def book(day: datetime.date, user: str):
        return f"{user} {day.year}"

    schema = {"type": "object", "properties": {"day": {}, "user": {}}}
    kit.set_flag("agent", agent_flag(tools=[LDTool("book", parameters=schema)]))
    uses = [{"day": "2020-01-02"}, {"day": "soon"}, {"day": "2020-01-02", "user": "other"}]
    runner = ScriptedRunner(*(ToolUse("book", arguments) for arguments in uses), "Done.")
    create_agent(kit, {"book": functools.partial(book, user="me")}, runner=runner).run("q")
    results = [received.input for received in runner.calls[1:]]
    assert results[0] == "me 2020" and "valid date" in results[1] and "cannot be set" in results[2]


def test_without_a_schema_only_required_parameters_can_be_set(kit):
    kit.set_flag("agent", agent_flag(tools=[LDTool("find")]))
    runner = ScriptedRunner(
        ToolUse("find", {"q": "a"}), ToolUse("find", {"q": "a", "user": "b"}), ""
    )
    create_agent(kit, {"find": lambda q, user="me": f"{q} {user}"}, runner=runner).run("q")
    assert [received.input for received in runner.calls[1:]] == [
        "a me",
        "Error: ['user'] cannot be set",
    ]


def test_a_missing_tool_is_reported_before_any_model_call(make_routed_kit, vendor, call):
    with pytest.raises(RunError, match=r"no function for the tools \['now'\]"):
        call(create_agent(make_routed_kit("chat", FLAGS), [add]).run, "q")
    assert vendor.requests == []


def test_turns_are_bounded_and_their_cost_is_recorded(make_routed_kit, format, vendor):
    vendor.default = FakeResponse(calls=[("now", {})])
    kit = make_routed_kit(format, FLAGS)
    with pytest.raises(RunError, match="within 3 turns") as raised:
        create_agent(kit, max_turns=3).run("q")
    summary = raised.value.tracker.get_summary()
    assert (summary.success, summary.tokens.total, summary.tool_calls) == (False, 45, ["now"] * 2)


def test_time_is_bounded(kit, call):
    kit.set_flag("agent", FLAGS["agent"])
    tools = {"add": add, "now": functools.partial(asyncio.sleep, math.inf)}
    with pytest.raises(RunError) as raised:
        call(create_agent(kit, tools, runner=ScriptedRunner(ToolUse("now")), timeout=0.05).run, "q")
    assert raised.value.cause == "timeout"


def test_misuse_in_a_tool_reaches_the_caller(kit):
    def raise_misuse_error():
        raise MisuseError("wrong")

    kit.set_flag("agent", FLAGS["agent"])
    with pytest.raises(MisuseError, match="wrong"):
        create_agent(
            kit, {"add": add, "now": raise_misuse_error}, runner=ScriptedRunner(ToolUse("now"))
        ).run("q")


def test_structured_output(make_routed_kit, format, vendor):
    answers = [FakeResponse(calls=[("submit_answer", {"value": value})]) for value in (["x"], [3])]
    vendor.script.extend([FakeResponse(""), *answers])
    assert create_agent(make_routed_kit(format, FLAGS), output_type=list[int]).run("q").parsed == [
        3
    ]
    assert "calling submit_answer" in vendor.requests[1].tool_results
    assert "valid integer" in vendor.requests[2].tool_results


def test_judges_see_the_tool_calls():
    runners = {"agent": ScriptedRunner(ToolUse("now"), "Done."), "accuracy": ScriptedRunner(1)}
    flags = {
        "agent": agent_flag(tools=[LDTool("now")], judges={"accuracy": 1}),
        "accuracy": judge_flag(),
    }
    with (
        Kit(flags, runner_factory=lambda c: runners[c.key]) as kit,
        BackgroundEvaluator() as background,
    ):
        create_agent(kit).run("When?", background=background)
    history = "system: Be helpful.\nuser: When?\nassistant: [calls now({})]\ntool: 2020-01-02\n"
    assert history in runners["accuracy"].calls[0].input


def test_a_simple_runner_answers_for_an_agent_but_cannot_call_its_tools(kit, call):
    class Simple:
        def run(self, input, output_type=None):
            return RunnerResult(f"Heard {input}", LDAIMetrics(True))

    kit.set_flag("agent", FLAGS["agent"])
    assert call(create_agent(kit, None, runner=Simple()).run, "q").content == "Heard q"
    with pytest.raises(RunError, match="cannot call tools"):
        call(create_agent(kit, runner=Simple()).run, "q")


def test_a_tools_plain_object_reaches_the_model(kit):
    class Order:
        def __init__(self):
            self.status, self.due, self._secret = "sent", datetime.date(2020, 1, 2), "hidden"

    kit.set_flag("agent", FLAGS["agent"])
    runner = ScriptedRunner(ToolUse("now"), "Done.")
    create_agent(kit, {"add": add, "now": lambda: Order()}, runner=runner).run("q")
    assert runner.calls[1].input == '{"status":"sent","due":"2020-01-02"}'


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ConnectionError("postgres://app:PASSWORD@db"), "Error: the tool raised ConnectionError"),
        (ToolError("There is no such order."), "Error: There is no such order."),
    ],
)
def test_tool_exception_message_is_hidden_unless_tool_error(kit, caplog, error, expected):
    def raise_error():
        raise error

    kit.set_flag("agent", FLAGS["agent"])
    runner = ScriptedRunner(ToolUse("now"), "Sorry.")
    create_agent(kit, {"add": add, "now": raise_error}, runner=runner).run("q")
    assert runner.calls[1].input == expected and "PASSWORD" not in caplog.text


def test_tool_with_function_is_not_hosted(make_routed_kit, vendor):
    vendor.script.extend([FakeResponse(calls=[("find", {})]), FakeResponse("Found.")])
    kit = make_routed_kit("chat", {"agent": agent_flag(tools=[LDTool("find", type="web_search")])})
    assert create_agent(kit, {"find": lambda: "it"}).run("q").metrics.tool_calls == ["find"]


def test_result_as_output_carries_the_agents_steps(kit):
    kit.set_flag("agent", FLAGS["agent"])
    result = create_agent(kit, runner=ScriptedRunner(ToolUse("now"), "Done.")).run("When?")
    sample = Sample("When?", result)
    assert sample.input == "When?\nassistant: [calls now({})]\ntool: 2020-01-02"
    assert sample.output == "Done."
