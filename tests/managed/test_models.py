import pickle

import pydantic
import pytest

from ldai import (
    BackgroundEvaluator,
    FeedbackKind,
    LDMessage,
    MediaPart,
    Message,
    MisuseError,
    RunError,
    TextPart,
    TokenUsage,
    ToolCall,
)
from ldai.testing import Kit, ScriptedRunner, completion_flag, judge_flag
from tests.messages.fixtures import PDF, PHOTO_QUESTION, PNG
from tests.support.helpers import list_run_event_names, list_usage_events
from tests.support.vendor import reply_with_error
from tests.support.vendor_replies import FakeResponse, get_expected_usage

VERDICT = {"explanation": "Fine.", "score": 1}
CITY = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


class Rating(pydantic.BaseModel):
    stars: int = pydantic.Field(ge=1, le=5)
    note: str | None = None


def create_model(kit, **options):
    return kit.ai.create_model("bot", kit.context, **options)


def test_a_run_is_tracked_and_keeps_no_history(make_routed_kit, format, vendor, call):
    vendor.default = FakeResponse("Hello.")
    kit = make_routed_kit(format, {"bot": completion_flag("Be {{mood}}.")})
    model = create_model(kit, variables={"mood": "kind"})
    history = [LDMessage("user", "first"), {"role": "assistant", "content": "second"}]
    result = call(model.run, "third", history)
    assert (result.content, result.parsed, result.raw is None) == ("Hello.", None, False)
    assert (result.metrics.success, result.metrics.tokens) == (True, get_expected_usage(format))
    result.tracker.track_feedback({"kind": FeedbackKind.Positive})
    assert list_run_event_names(kit)[:2] == ["duration:total", "generation:success"]
    assert len({event.data["runId"] for event in kit.events[2:]}) == 1
    assert list_usage_events(kit) == ["create-model"]
    call(model.run, "another user")
    assert all(word in vendor.requests[0].text for word in ("Be kind.", "first", "second", "third"))
    assert "third" not in vendor.requests[1].text


@pytest.mark.parametrize(
    ("output_type", "sent", "parsed"),
    [
        (None, {"name": "Oslo"}, {"name": "Oslo"}),
        (Rating, {"stars": 4}, Rating(stars=4)),
        (list[Rating], {"value": [{"stars": 1}]}, [Rating(stars=1)]),
    ],
)
def test_structured_output(make_routed_kit, format, vendor, output_type, sent, parsed):
    vendor.script.extend(
        [
            lambda received: received.answer(sent),
            FakeResponse("Prose."),
            lambda received: received.answer(sent),
        ]
    )
    model = create_model(make_routed_kit(format, {"bot": completion_flag(outputFormat=CITY)}))
    assert [model.run("q", output_type=output_type).parsed for _ in range(2)] == [parsed, parsed]
    assert [received.output_mode for received in vendor.requests] == ["schema", "schema", "tool"]


@pytest.mark.parametrize(
    ("output_type", "reply", "cause"),
    [
        (CITY, {"name": 5}, "reply"),
        (CITY, '{"name": "cut', "reply"),
        (Rating, {"stars": 9}, "reply"),
        ({"type": "nonsense"}, {"a": 1}, "config"),
    ],
)
def test_invalid_output_is_a_recorded_failure(kit, output_type, reply, cause):
    kit.set_flag("bot", completion_flag())
    runner = ScriptedRunner(reply, tokens=TokenUsage(3, 2, 1))
    with pytest.raises(RunError) as raised:
        create_model(kit, runner=runner, output_type=output_type).run("q")
    assert raised.value.cause == cause
    assert list_run_event_names(kit)[1:3] == ["generation:error", "tokens:total"]


@pytest.mark.parametrize(
    ("output_type", "reply", "parsed"),
    [(list[int], 'Here: {"value": [1]}', [1]), (int | None, '{"value": null}', None)],
)
def test_output_that_is_not_an_object(make_routed_kit, vendor, output_type, reply, parsed):
    vendor.default = FakeResponse(reply)
    model = create_model(make_routed_kit("chat", {"bot": completion_flag()}))
    assert (model.run("q", output_type=output_type).parsed, len(vendor.requests)) == (parsed, 1)


def test_a_schema_in_a_flag_cannot_fetch_anything(kit, vendor):
    kit.set_flag("bot", completion_flag(outputFormat={"$ref": f"{vendor.url}/schema"}))
    with pytest.raises(RunError, match="invalid JSON Schema"):
        create_model(kit, runner=ScriptedRunner({"a": 1})).run("q")
    assert vendor.open_connections == 0


def test_a_failed_run_raises_after_it_is_recorded(make_routed_kit, format, vendor, call):
    vendor.default = reply_with_error("Bad key.", 401)
    with pytest.raises(RunError, match="Bad key") as raised:
        call(create_model(make_routed_kit(format, {"bot": completion_flag()})).run, "q")
    assert (raised.value.cause, raised.value.status) == ("auth", 401)
    assert raised.value.tracker.get_summary().success is False
    assert pickle.loads(pickle.dumps(raised.value)).cause == "auth"


def test_custom_runner_receives_rendered_conversation(kit, scripted, call):
    assert create_model(kit, runner=scripted("")) is None
    kit.set_flag("bot", completion_flag(outputFormat=CITY))
    runner = scripted('Here: {"name": "Oslo"}', OSError("down"))
    model = create_model(kit, runner=runner)
    assert call(model.run, "b", [LDMessage("assistant", "a")]).parsed == {"name": "Oslo"}
    with pytest.raises(RunError, match="OSError: down"):
        call(model.run, "c")
    assert runner.calls == [("assistant: a\nuser: b", CITY), ("c", CITY)]


def test_attached_judges_run_only_with_background_and_only_after_success(call):
    runners = {"bot": ScriptedRunner("Hi.", "Hi.", OSError()), "accuracy": ScriptedRunner(0.5)}
    flags = {"bot": completion_flag("Rules.", judges={"accuracy": 1}), "accuracy": judge_flag()}
    with Kit(flags, runner_factory=lambda config: runners[config.key]) as kit:
        call(create_model(kit).run, "unjudged")
        with BackgroundEvaluator() as background:
            model = create_model(kit, background=background)
            result = call(model.run, "now", [LDMessage("user", "earlier")])
            with pytest.raises(RunError):
                call(model.run, "fails")
        [(received, _)] = runners["accuracy"].calls
        assert "system: Rules.\nuser: earlier\nuser: now\n\nRESPONSE TO EVALUATE:\nHi." in received
        [score] = [event for event in kit.events if event.name == "$ld:ai:judge:accuracy"]
        resumed = kit.ai.create_tracker(result.metrics.resumption_token, kit.context).value
        resumed.track_success()
        assert score.data["runId"] == kit.events[-1].data["runId"]


@pytest.mark.parametrize("as_history", [False, True])
def test_media_reaches_the_model_and_its_judge(make_routed_kit, format, vendor, call, as_history):
    vendor.script.extend([FakeResponse("A dot."), lambda received: received.answer(VERDICT)])
    kit = make_routed_kit(format, {"bot": completion_flag(judges={"accuracy": 1})})
    arguments = ("Well?", PHOTO_QUESTION) if as_history else (["What is this?", PNG],)
    with BackgroundEvaluator() as background:
        call(create_model(kit).run, *arguments, background=background)
    assert [PNG.base64 in received.text for received in vendor.requests] == [True, True]
    assert "not shown" not in vendor.requests[0].text


def test_media_that_cannot_be_sent_fails_unless_the_flag_omits_it(kit):
    inputs = []

    def run_text(input, output_type):
        inputs.append(input)
        return "A dot."

    kit.set_flag("bot", completion_flag())
    for runner, media in ((run_text, PNG), (ScriptedRunner(""), MediaPart("audio"))):
        with pytest.raises(RunError, match=r'model\.custom\.media to "omit"') as raised:
            create_model(kit, runner=runner).run(["What is this?", media])
        assert raised.value.cause == "config"
    flag = completion_flag()
    flag["model"]["custom"] = {"media": "omit"}
    kit.set_flag("bot", flag)
    create_model(kit, runner=run_text).run(["What is this?", PNG])
    assert inputs == ["system: Be helpful.\nuser: What is this?\n[image, not shown]"]


@pytest.mark.parametrize("prompt", [None, {"text": "q"}, [{"role": "user", "content": "q"}], []])
def test_prompt_of_another_type_raises_misuse_error(kit, prompt):
    kit.set_flag("bot", completion_flag())
    with pytest.raises(MisuseError, match="prompt must be"):
        create_model(kit, runner=ScriptedRunner("")).run(prompt)


def test_media_in_a_tool_result_and_an_earlier_reply_reaches_the_model(
    make_routed_kit, format, vendor
):
    vendor.default = FakeResponse("A dot.")
    history = [
        LDMessage("user", "Draw it."),
        ToolCall("scan", {}, result=PDF),
        Message("assistant", (TextPart("Here:"), PNG)),
    ]
    create_model(make_routed_kit(format, {"bot": completion_flag()})).run("Well?", history)
    assert PNG.base64 in vendor.requests[0].text and PDF.base64 in vendor.requests[0].text
