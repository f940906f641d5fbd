import asyncio

import botocore.eventstream
import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ldai import MisuseError, RunError
from ldai.testing import completion_flag
from tests.support.helpers import list_run_event_names, wait_until
from tests.support.strategies import corrupted
from tests.support.vendor import reply_with_error, send_bytes
from tests.support.vendor_replies import (
    FakeResponse,
    build_stream_chunks,
    build_stream_error,
    build_stream_events,
    encode_event,
    get_expected_usage,
)

TEXT = "Snø 🙂\u2028\ndata: [DONE]\nend"
FLAGS = {"bot": completion_flag()}


@pytest.fixture
def read(call):
    def read(kit, texts=None, *, limit=None, **options):
        texts = [] if texts is None else texts
        model = kit.ai.create_model("bot", kit.context, **options)

        async def read_async():
            stream = model.stream_async("q")
            async for text in stream:
                texts.append(text)
                if len(texts) == limit:
                    break
            while limit and "duration:total" not in list_run_event_names(kit):
                await asyncio.sleep(0.001)
            return stream

        if call.is_async:
            return asyncio.run(read_async())
        stream = model.stream("q")
        for text in stream:
            texts.append(text)
            if len(texts) == limit:
                break
        return stream

    return read


def create_chunked_transport(chunks):
    """A socket may merge chunks, so exact boundaries need a transport."""

    async def send_chunks():
        for chunk in chunks():
            yield chunk

    return httpx.MockTransport(lambda _: httpx.Response(200, content=send_chunks()))


def test_a_stream_is_tracked(make_routed_kit, format, vendor, read):
    vendor.script.extend([reply_with_error("busy", 503, {"retry-after": "0"}), FakeResponse(TEXT)])
    kit, texts = make_routed_kit(format, FLAGS), []
    result = read(kit, texts).result
    assert texts == ["Snø 🙂\u2028", "\n", "data: [DONE]\n", "end"]
    assert (result.content, result.metrics.tokens) == (TEXT, get_expected_usage(format))
    assert list_run_event_names(kit)[:3] == ["tokens:ttf", "duration:total", "generation:success"]


def test_chunks_may_break_at_every_byte(make_routed_kit, format, vendor):
    body = b"".join(build_stream_chunks(format, FakeResponse(TEXT)))
    single_bytes = [body[n : n + 1] for n in range(len(body))]
    vendor.script.append(send_bytes(single_bytes))
    splits = [single_bytes, *([body[:n], body[n:]] for n in range(len(body)))]
    count = len(splits)

    async def read_texts(kit, times):
        model = kit.ai.create_model("bot", kit.context)
        return {"".join([text async for text in model.stream_async("q")]) for _ in range(times)}

    assert asyncio.run(read_texts(make_routed_kit(format, FLAGS), 1)) == {TEXT}
    assert asyncio.run(
        read_texts(
            make_routed_kit(format, FLAGS, transport=create_chunked_transport(splits.pop)), count
        )
    ) == {TEXT}


def test_truncated_stream_raises_run_error(make_routed_kit, format):
    chunks = build_stream_chunks(format, FakeResponse("Hello"))
    # Converse's last event has only usage, and a final CRLF is whole at its CR.
    body = b"".join(chunks[:-1] if format == "converse" else chunks).removesuffix(b"\n")
    cuts = [[body[:n]] for n in range(0, len(body), 3)]
    kit = make_routed_kit(format, FLAGS, transport=create_chunked_transport(cuts.pop))
    while cuts:
        with pytest.raises(RunError) as raised:
            list(kit.ai.create_model("bot", kit.context).stream("q"))
        assert raised.value.cause == "connection"
    assert "generation:success" not in list_run_event_names(kit)


def build_unfinished_chunks(format):
    chunks = build_stream_chunks(format, FakeResponse("Hello"))
    return chunks[: -1 if format == "responses" else -2]


@pytest.mark.parametrize("cause", ["server", "truncated", "connection"])
def test_error_in_mid_stream_is_recorded(make_routed_kit, format, vendor, read, cause):
    first_chunks, texts = build_unfinished_chunks(format), []

    async def close_after_first_text(received):
        response = await send_bytes(first_chunks)(received)
        # A connection that is lost before any text is read may be retried.
        await asyncio.to_thread(wait_until, lambda: texts)
        received.request.transport.close()
        return response

    vendor.default = {
        "server": send_bytes([*first_chunks, build_stream_error(format, "It broke.")]),
        "truncated": FakeResponse("Hello", stop="truncated"),
        "connection": close_after_first_text,
    }[cause]
    kit = make_routed_kit(format, FLAGS, timeout=60)
    with pytest.raises(RunError, match="It broke" if cause == "server" else None) as raised:
        read(kit, texts)
    assert (raised.value.cause, len(vendor.requests)) == (cause, 1)
    assert "Hello".startswith("".join(texts))
    assert "generation:error" in list_run_event_names(kit)


def test_deadline_ends_a_stream_that_hangs(make_routed_kit, format, vendor, read):
    """The outcome is the same on a machine so slow that the deadline precedes the request."""
    vendor.default = send_bytes(build_unfinished_chunks(format), then_hang=True)
    kit = make_routed_kit(format, FLAGS, timeout=0.2)
    with pytest.raises(RunError) as raised:
        read(kit)
    assert raised.value.cause == "timeout" and len(vendor.requests) <= 1
    assert "generation:error" in list_run_event_names(kit)


@pytest.mark.parametrize("sent", [-1, None], ids=["unfinished", "all sent"])
def test_early_exit_releases_the_connection(make_routed_kit, format, vendor, read, sent):
    vendor.default = send_bytes(
        build_stream_chunks(format, FakeResponse("Hello"))[:sent], then_hang=bool(sent)
    )
    kit = make_routed_kit(format, FLAGS)
    stream = read(kit, limit=1)
    wait_until(lambda: vendor.open_connections == 0 or not sent)
    assert list_run_event_names(kit) == ["tokens:ttf", "duration:total"]
    with pytest.raises(MisuseError, match="read to its end"):
        _ = stream.result


def test_a_streams_output_is_validated_at_its_end(make_routed_kit, format, vendor, read):
    vendor.default = FakeResponse("Here:\n```json\n[1, 2]\n```")
    assert read(make_routed_kit(format, FLAGS), output_type=list[int]).result.parsed == [1, 2]


def test_custom_runner_streams_one_chunk(kit, scripted, read):
    kit.set_flag("bot", completion_flag())
    texts = []
    assert read(kit, texts, runner=scripted("Whole.")).result.content == "Whole."
    assert texts == ["Whole."]


def test_botocore_decodes_the_fake_aws_frames():
    buffer = botocore.eventstream.EventStreamBuffer()
    buffer.add_data(b"".join(build_stream_chunks("converse", FakeResponse("Hi"))))
    assert [frame.headers[":event-type"] for frame in buffer][-2:] == ["messageStop", "metadata"]


@given(data=st.data())
def test_corrupted_stream_yields_text_or_raises_run_error(make_routed_kit, format, data):
    events = list(build_stream_events(format, FakeResponse("Hello")))
    index = data.draw(st.integers(0, len(events) - 1))
    chunks = build_stream_chunks(format, FakeResponse("Hello"))
    broken = encode_event(format, events[index][0], data.draw(corrupted(events[index][1])))
    chunks[index] = data.draw(st.just(broken) | st.binary(max_size=20))
    with make_routed_kit(format, FLAGS, transport=create_chunked_transport(lambda: chunks)) as kit:
        try:
            texts = list(kit.ai.create_model("bot", kit.context).stream("q"))
        except RunError as error:
            assert error.cause in ("reply", "connection", "server")
        else:
            assert all(isinstance(text, str) for text in texts)


def test_closing_an_async_stream_releases_the_connection(make_routed_kit, format, vendor):
    vendor.script.append(
        send_bytes(build_stream_chunks(format, FakeResponse(TEXT))[:-1], then_hang=True)
    )
    kit = make_routed_kit(format, FLAGS)

    async def main():
        stream = kit.ai.create_model("bot", kit.context).stream_async("q")
        assert TEXT.startswith(await anext(stream))
        await stream.aclose()
        await asyncio.to_thread(wait_until, lambda: vendor.open_connections == 0)

    asyncio.run(main())
    assert list_run_event_names(kit) == ["tokens:ttf", "duration:total"]
