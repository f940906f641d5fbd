import dataclasses
import json
import re

import pytest
from hypothesis import given

from ldai import LDMessage, Message, Sample, ThinkingPart, ToolCall
from ldai._messages.redaction import redact_sample
from ldai._messages.sections import build_judge_input
from ldai._storage import dump_sample
from tests.messages.fixtures import PNG, samples

NAME = "Zoë"
CARD = 4111111111111111


@dataclasses.dataclass
class Customer:
    name: str


def redact(text):
    return re.sub(f"{NAME}|{CARD}", "X", text)


@pytest.mark.parametrize("create", [Sample, lambda h, o, **f: Sample.from_conversation(h, **f)])
def test_every_text_is_redacted(create):
    escaped = json.dumps({"name": NAME})
    history = [
        LDMessage("user", NAME),
        Message("assistant", (ThinkingPart(NAME), dataclasses.replace(PNG, name=NAME))),
        ToolCall("find", escaped, result=escaped),
        ToolCall("pay", {"card": CARD, "by": {NAME: 1}, "count": 2}, result={"name": NAME}),
    ]
    sample = create(
        history,
        NAME,
        expected=[NAME, "b"],
        documents=NAME,
        variables={"customer": Customer(NAME), "names": {NAME}},
        expected_tools=[ToolCall("find", {"name": NAME})],
    )
    redacted = redact_sample(sample, redact)
    assert not re.search(
        "Zo|4111", json.dumps(dump_sample(redacted, {})) + build_judge_input(redacted)
    )
    assert redacted.tool_calls[1].arguments == {"card": "X", "by": {"X": 1}, "count": 2}
    assert redacted.variables == {"customer": {"name": "X"}, "names": ["X"]}
    assert redacted.media[0].data == PNG.data and NAME in sample.input


@given(samples)
def test_redactor_that_changes_nothing_returns_an_equal_sample(sample):
    assert redact_sample(sample, str) == sample


def test_redactor_must_return_a_string():
    with pytest.raises(TypeError, match="redact must return a str, got NoneType"):
        redact_sample(Sample("q", "a"), lambda text: None)
