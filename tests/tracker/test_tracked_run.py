import asyncio

import pytest

from ldai import LDAIMetrics, TokenUsage
from ldai.testing import completion_flag
from tests.support.helpers import list_run_event_names

USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
TOOL_CALL = {"id": "1", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
TOOL_RESPONSE = {
    "choices": [
        {"finish_reason": "tool_calls", "message": {"role": "assistant", "tool_calls": [TOOL_CALL]}}
    ],
    "usage": USAGE,
}
CHUNKS = [
    {"choices": [{"index": 0, "delta": {"content": "Done."}}]},
    {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "usage": USAGE},
]


@pytest.fixture
def tracker(kit):
    kit.set_flag("bot", completion_flag())
    return kit.ai.completion_config("bot", kit.context).create_tracker()


def test_tool_loop_is_recorded_as_one_run(kit, tracker, caplog):
    with tracker.track_run() as run:
        assert run.add_response(TOOL_RESPONSE) is TOOL_RESPONSE
        for _ in range(2):
            assert list(run.track_stream(iter(CHUNKS)).text_stream) == ["Done."]
        assert list_run_event_names(kit) == ["tokens:ttf"]
    summary = tracker.get_summary()
    assert (summary.success, summary.tool_calls) == (True, ["refund"])
    assert summary.tokens == TokenUsage(45, 30, 15)
    assert list_run_event_names(kit).count("duration:total") == 1
    assert not caplog.records


def test_exception_records_an_error_with_the_tokens_so_far(tracker):
    with pytest.raises(ZeroDivisionError), tracker.track_run() as run:
        run.add_response(TOOL_RESPONSE)
        raise ZeroDivisionError
    assert (tracker.get_summary().success, tracker.get_summary().tokens.total) == (False, 15)


@pytest.mark.parametrize("outcomes", [(False, True), (True, False)])
def test_last_call_decides_the_outcome(tracker, outcomes):
    with tracker.track_run() as run:
        for success in outcomes:
            run.add_response(LDAIMetrics(success))
    assert tracker.get_summary().success is outcomes[-1]


def test_abandoned_stream_records_no_outcome(tracker):
    with tracker.track_run() as run:
        run.add_response(TOOL_RESPONSE)
        next(run.track_stream(iter(CHUNKS)))
    assert (tracker.get_summary().success, tracker.get_summary().tokens.total) == (None, 15)


def test_cancelled_run_records_its_tokens_and_no_outcome(tracker):
    async def generate_chunks():
        for chunk in CHUNKS:
            yield chunk

    async def serve():
        async with tracker.track_run() as run:
            async for _ in run.track_stream(generate_chunks()):
                pass
            raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(serve())
    assert (tracker.get_summary().success, tracker.get_summary().tokens.total) == (None, 15)
