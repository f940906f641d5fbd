"""Decodes a byte stream into events, independently of its chunk boundaries."""

import json
import struct
import zlib
from collections.abc import Iterator

from ldai.errors import RunError
from ldai.providers._adapters.base import Json
from ldai.providers._adapters.errors import parse_embedded_error

DONE_EVENT: Json = {"type": "[DONE]"}

_PRELUDE = struct.Struct(">III")
_FIXED_HEADER_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


class ServerSentEventDecoder:
    """Decodes server-sent events whose data is JSON. `[DONE]` becomes `DONE_EVENT`."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._after_carriage_return = False

    def decode_chunk(self, chunk: bytes) -> Iterator[Json]:
        # `str.splitlines` would also split at U+2028 inside a JSON string.
        for fragment in chunk.splitlines(keepends=True):
            ends_crlf = self._after_carriage_return and fragment == b"\n"
            self._after_carriage_return = fragment.endswith(b"\r")
            if not ends_crlf:
                self._line += fragment
                if fragment.endswith((b"\n", b"\r")) and (event := self._finish_line()):
                    yield event

    def _finish_line(self) -> Json | None:
        line = bytes(self._line).strip()
        self._line.clear()
        if line.startswith(b"data:"):
            self._data.append(line[5:].lstrip())
        if line:
            # Some servers send no empty line after this marker.
            return DONE_EVENT if self._data == [b"[DONE]"] else None
        data, self._data = b"\n".join(self._data), []
        if data in (b"", b"[DONE]"):
            return None
        event: Json = json.loads(data)
        if event.get("error") or event.get("type") == "error":
            raise parse_embedded_error(event)
        return event


class AwsEventStreamDecoder:
    """Decodes the binary event stream format of AWS, into `{event type: payload}` objects."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def decode_chunk(self, chunk: bytes) -> Iterator[Json]:
        if self._buffer and not chunk:
            raise RunError("the stream ended within a frame", "connection")
        self._buffer += chunk
        while len(self._buffer) >= _PRELUDE.size:
            size, headers_size, checksum = _PRELUDE.unpack_from(self._buffer)
            if zlib.crc32(self._buffer[:8]) != checksum or size < headers_size + 16:
                raise ValueError("a frame's prelude is corrupt")
            if len(self._buffer) < size:
                return
            frame = bytes(self._buffer[:size])
            del self._buffer[:size]
            if zlib.crc32(frame[:-4]) != int.from_bytes(frame[-4:]):
                raise ValueError("a frame is corrupt")
            headers = dict(_iter_headers(frame[12 : 12 + headers_size]))
            payload = json.loads(frame[12 + headers_size : -4] or b"{}")
            if headers.get(":message-type") in ("exception", "error"):
                name = headers.get(":exception-type") or headers.get(":error-code")
                message = headers.get(":error-message") or payload.get("message", payload)
                raise parse_embedded_error(f"{name}: {message}")
            yield {headers.get(":event-type", ""): payload}


def _iter_headers(data: bytes) -> Iterator[tuple[str, str]]:
    position = 0
    while position < len(data):
        name_end = position + 1 + data[position]
        name, value_type, position = data[position + 1 : name_end], data[name_end], name_end + 1
        size = _FIXED_HEADER_SIZES.get(value_type)
        if size is None:
            size, position = int.from_bytes(data[position : position + 2]), position + 2
        yield name.decode(), data[position : position + size].decode(errors="replace")
        position += size
