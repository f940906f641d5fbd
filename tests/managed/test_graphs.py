import pytest
from hypothesis import given
from hypothesis import strategies as st

from ldai import AIGraphMetrics, BackgroundEvaluator, LDTool, RunError, TokenUsage
from ldai.testing import Kit, ScriptedRunner, ToolUse, agent_flag, graph_flag, judge_flag
from tests.support.helpers import list_run_events, list_usage_events
from tests.support.strategies import corrupted
from tests.support.vendor import reply_with_error
from tests.support.vendor_replies import FakeResponse


def set_graph(kit, edges, root="a"):
    for key in {root, *edges, *(key for targets in edges.values() for key in targets)}:
        kit.set_flag(key, agent_flag(f"You are {key}{{{{mark}}}}"))
    kit.set_flag("graph", graph_flag(root, edges, version=4))


def create_graph(kit, edges, root="a"):
    set_graph(kit, edges, root)
    return kit.ai.agent_graph("graph", kit.context, {"mark": "!"})


def join_keys(nodes):
    return "".join(node.get_key() for node in nodes)


def list_graph_events(kit):
    return [(name[6:], value) for name, value in list_run_events(kit) if name.startswith("graph:")]


def test_graph_definition_lists_nodes_and_edges(kit):
    graph = create_graph(kit, {"a": "bc", "b": "d", "c": "d"})
    assert graph.enabled and graph.root().get_config().instructions == "You are a!"
    assert [edge.key for edge in graph.root().get_edges()] == ["a-b", "a-c"]
    assert (join_keys(graph.get_child_nodes("a")), join_keys(graph.get_parent_nodes("d"))) == (
        "bc",
        "bc",
    )
    assert (join_keys(graph.terminal_nodes()), graph.get_node("z")) == ("d", None)
    assert list_usage_events(kit) == ["agent-graph"]
    graph.get_node("d").get_config().create_tracker().track_success()
    assert kit.events[-1].data["graphKey"] == "graph"
    kit.ai.agent_config("d", kit.context).create_tracker().track_success()
    assert "graphKey" not in kit.events[-1].data


def test_traversal_gives_each_node_what_it_depends_on(kit):
    graph = create_graph(kit, {"a": "dbc", "b": "d", "d": "a", "unreachable": "c"})

    def join_result_keys(node, results):
        return "".join(results)

    assert list(graph.traverse(join_result_keys).items()) == [
        ("a", ""),
        ("b", "a"),
        ("c", "a"),
        ("d", "ab"),
    ]
    assert graph.reverse_traverse(join_result_keys) == {"d": "", "c": "", "b": "d", "a": "dcb"}


@given(st.dictionaries(st.sampled_from("abcde"), st.text("abcde", max_size=4)))
def test_any_graph_is_traversed_once_per_reachable_node(kit, edges):
    reachable = {"a"}
    for _ in range(5):
        reachable |= {key for source in reachable for key in edges.get(source, "")}
    graph, order = create_graph(kit, edges), []
    graph.traverse(lambda node, results: order.append(node.get_key()))
    assert sorted(order) == sorted(reachable) and order[0] == "a"
    assert len(graph.reverse_traverse(lambda node, results: len(results))) == len(reachable)
    assert graph.reverse_traverse(lambda node, results: len(results))["a"] == len(reachable) - 1


def test_a_chain_deeper_than_the_stack(kit):
    graph = create_graph(kit, {f"n{n}": [f"n{n + 1}"] for n in range(1500)}, "n0")
    assert graph.traverse(lambda node, results: len(results))["n1500"] == 1500


@pytest.mark.parametrize(
    ("key", "payload", "reason"),
    [
        ("graph", graph_flag("a", {}, enabled=False), None),
        ("graph", {"edges": {}}, "it has no root"),
        ("graph", True, "wrong type"),
        ("graph", {"root": "a", "edges": {"a": [5]}}, "bad field"),
        ("b", agent_flag(enabled=False), "its agent 'b' is disabled"),
    ],
)
def test_a_disabled_graph(kit, key, payload, reason):
    set_graph(kit, {"a": "b"})
    kit.set_flag(key, payload)
    graph = kit.ai.agent_graph("graph", kit.context)
    assert (graph.enabled, graph.root(), graph.traverse(pytest.fail)) == (False, None, {})
    assert graph.fallback_reason.startswith(reason) if reason else graph.fallback_reason is None
    assert kit.ai.create_agent_graph("graph", kit.context, runner=ScriptedRunner("")) is None


@given(corrupted(graph_flag("a", {"a": ["b"]})))
def test_no_payload_breaks_a_lookup(kit, payload):
    set_graph(kit, {"a": "b"})
    kit.set_flag("graph", payload)
    graph = kit.ai.agent_graph("graph", kit.context)
    assert bool(graph.traverse(lambda node, results: 1)) is graph.enabled


def test_graph_tracker_sends_each_event_once(kit):
    tracker = create_graph(kit, {}).create_tracker()
    metrics = AIGraphMetrics(True, ["a"], 9, TokenUsage(3, 2, 1))
    tracker.track_graph_metrics_of(lambda _: metrics, str)
    tracker.track_invocation_failure()
    tracker.track_duration(1)
    tracker.track_redirect("a", "b")
    assert tracker.get_summary() == metrics
    sent = [
        ("duration:total", 9),
        ("invocation_success", 1),
        ("path", 1),
        ("total_tokens", 3),
        ("redirect", 1),
    ]
    assert list_graph_events(kit) == sent
    data = kit.events[-1].data
    run = {"runId": data["runId"], "graphKey": "graph", "version": 4, "variationKey": "on"}
    assert data == {**run, "sourceKey": "a", "redirectedTarget": "b"}


def test_a_run_hands_off_along_edges(make_routed_kit, format, vendor, call):
    kit = make_routed_kit(format)
    set_graph(kit, {"a": ["b", "billing.v2"]})
    handoff = FakeResponse(calls=[("transfer_to_billing_v2", {"note": "Wants a refund."})])
    vendor.script.extend([handoff, FakeResponse("Refunded.")])
    result = call(kit.ai.create_agent_graph("graph", kit.context).run, "Help!")
    assert (result.content, result.metrics.path) == ("Refunded.", ["a", "billing.v2"])
    assert all(
        text in vendor.requests[1].text
        for text in ("You are billing.v2", "Help!", "Wants a refund.")
    )
    assert list_usage_events(kit) == ["create-agent-graph"]
    events = dict(list_graph_events(kit))
    assert (events["handoff_success"], events["invocation_success"], events["total_tokens"]) == (
        1,
        1,
        30,
    )
    runs = [e.data for e in kit.events if e.name == "$ld:ai:generation:success"]
    assert [(run["configKey"], run["graphKey"]) for run in runs] == [
        ("a", "graph"),
        ("billing.v2", "graph"),
    ]


def test_only_an_answer_is_judged():
    judge, agents = ScriptedRunner(1), ScriptedRunner(ToolUse("transfer_to_b"), "Done.")
    flags = {key: agent_flag(judges={"j": 1}) for key in "ab"}
    flags |= {"j": judge_flag(), "graph": graph_flag("a", {"a": "b"})}
    with (
        Kit(flags, runner_factory=lambda c: judge if c.key == "j" else agents) as kit,
        BackgroundEvaluator() as background,
    ):
        kit.ai.create_agent_graph("graph", kit.context, background=background).run("q")
    assert [received.input[-5:] for received in judge.calls] == ["Done."]


def test_a_failed_handoff_is_tracked(make_routed_kit, vendor):
    kit = make_routed_kit("chat")
    set_graph(kit, {"a": "b"})
    vendor.script.extend([FakeResponse(calls=[("transfer_to_b", {})]), reply_with_error("No.")])
    with pytest.raises(RunError, match="No"):
        kit.ai.create_agent_graph("graph", kit.context).run("q")
    events = dict(list_graph_events(kit))
    assert (events["handoff_failure"], events["invocation_failure"], events["total_tokens"]) == (
        1,
        1,
        15,
    )


def test_steps_are_bounded_and_missing_tools_are_found_first(kit):
    set_graph(kit, {"a": "ab"})
    runner = ScriptedRunner(ToolUse("transfer_to_a"))
    with pytest.raises(RunError, match="within 4 steps"):
        kit.ai.create_agent_graph("graph", kit.context, runner=runner, max_steps=4).run("q")
    kit.set_flag("b", agent_flag(tools=[LDTool("search")]))
    with pytest.raises(RunError, match="search"):
        kit.ai.create_agent_graph("graph", kit.context, runner=runner).run("q")
    assert len(runner.calls) == 4
