"""Streams in the full form that the vendors' own clients need."""

from tests.support.vendor import send_bytes
from tests.support.vendor_replies import build_stream_events, encode_event


def sse(format, events):
    """Anthropic's client also needs each event's name."""
    named = format == "anthropic"
    return [
        (f"event: {event['type']}\n".encode() if named else b"") + encode_event(format, "", event)
        for event in events
    ]


def list_stream_events(format, response):
    events = [event for _, event in build_stream_events(format, response)]
    if format == "anthropic":  # Its helper needs each block to be opened and closed.
        block = {"index": 0, "content_block": {"type": "text", "text": ""}}
        events[1] = {"type": "content_block_start", **block}
        events.insert(-2, {"type": "content_block_stop", "index": 0})
    return events


def stream_for_client(format, response):
    return send_bytes(sse(format, list_stream_events(format, response)))
