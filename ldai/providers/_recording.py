"""Records model replies in a directory, so that later runs are free and deterministic.

Each reply is one JSON file, named by a hash of the `ChatRequest`. The HTTP body is not hashed,
because it depends on which fallbacks the server has accepted.
"""

import hashlib
import json
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from contextvars import ContextVar
from copy import replace
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

lazy import pydantic

from ldai._logging import RateLimitedLogger
from ldai._messages.types import MediaPart, Message, TextPart
from ldai._runners.runner import ChatRequest, ChatRunner
from ldai.errors import RunError, format_error
from ldai.models import LDAIMetrics, LDMessage, RunnerResult, TokenUsage, ToolCall
lazy from ldai.providers._runner import ModelRunner
lazy from ldai.providers._structured import get_requested_schema, is_usable

FORMAT_VERSION = 1

repeat_index: ContextVar[int] = ContextVar("ldai_repeat_index", default=0)
"""Which repetition of an identical request is running. Each one is recorded separately."""

_logger = RateLimitedLogger()


@dataclass
class _RecordedToolCall:
    name: str
    arguments: Any = None
    id: str | None = None


@dataclass
class _RecordedReply:
    content: str
    parsed: Any = None
    tool_calls: list[_RecordedToolCall] = field(default_factory=list)
    echo: list[Any] = field(default_factory=list)


@cache
def _get_reply_validator() -> pydantic.TypeAdapter[_RecordedReply]:
    return pydantic.TypeAdapter(_RecordedReply)


class RecordingRunner(ChatRunner):
    """Replays a reply from `directory`, or else calls `runner` and records its reply."""

    runs_on_any_loop = True
    stops_when_cancelled = True

    def __init__(self, runner: ModelRunner, directory: Path, *, replay_only: bool) -> None:
        self.served_by = runner.served_by
        self.endpoint = runner.endpoint
        self._runner = runner
        self._directory = directory
        self._replay_only = replay_only

    async def run_chat(self, request: ChatRequest) -> RunnerResult:
        """Return the recorded reply, or make the call and record it."""
        key = self._build_key(request)
        if (reply := self._load_reply(key)) is None:
            reply = await self._runner.run_chat(request)
            # If another caller recorded this request first, return what every replay will return.
            if not self._save_reply(key, request, reply) and (winner := self._load_reply(key)):
                return replace(winner, metrics=reply.metrics)
        return reply

    async def stream_chat(self, request: ChatRequest) -> AsyncGenerator[str | RunnerResult]:
        """Yield the recorded reply as one chunk, or stream the call and record it at its end."""
        key = self._build_key(request)
        if (reply := self._load_reply(key)) is not None:
            yield reply.content
            yield reply
            return
        async with aclosing(self._runner.stream_chat(request)) as chunks:
            async for chunk in chunks:
                if isinstance(chunk, RunnerResult):
                    self._save_reply(key, request, chunk)
                yield chunk

    def fingerprint(self) -> str:
        """Return the fingerprint of the runner whose replies are recorded."""
        return self._runner.fingerprint()

    def __repr__(self) -> str:
        return f"RecordingRunner({self._runner!r})"

    def _build_key(self, request: ChatRequest) -> dict[str, Any]:
        """Return what identifies a reply. Changing it makes existing recordings unreachable.

        It has no URL or credential, so the files can be committed and replayed anywhere.
        """
        runner = self._runner
        key = {
            "route": self.endpoint.name,
            "model": runner.model,
            "parameters": runner.parameters,
            "runner": runner.fingerprint(),
            "messages": list(map(_dump_message, (*runner.get_prompt(request), *request.messages))),
            "output_type": get_requested_schema(request),
            "tools": [[t.name, t.description, t.type, t.parameters] for t in request.tools],
        }
        return {**key, "repeat": index} if (index := repeat_index.get()) else key

    def _get_path(self, key: dict[str, Any]) -> Path:
        digest = hashlib.sha256(json.dumps(key, sort_keys=True, default=str).encode())
        return self._directory / f"{digest.hexdigest()[:32]}.json"

    def _load_reply(self, key: dict[str, Any]) -> RunnerResult | None:
        path = self._get_path(key)
        try:
            record = json.loads(path.read_bytes())
            if record["version"] != FORMAT_VERSION:
                raise ValueError(f"its version is {record['version']!r:.20}; upgrade ldai")
            reply = _get_reply_validator().validate_python(record["reply"])
        except FileNotFoundError:
            if not self._replay_only:
                return None
            message = f"no reply is recorded for this request in {self._directory}"
            raise RunError(f"{message}; run once without replay to record it", "config") from None
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            # A validation error would quote the reply.
            is_invalid = isinstance(error, pydantic.ValidationError)
            reason = "its reply is malformed" if is_invalid else format_error(error)
            message = f"the recorded reply {path} cannot be read ({reason:.200})"
            raise RunError(f"{message}; delete it to record it again", "config") from None
        calls = [ToolCall(call.name, call.arguments, call.id) for call in reply.tool_calls]
        metrics = LDAIMetrics(True, TokenUsage(0, 0, 0))
        return RunnerResult(reply.content, metrics, None, reply.parsed, calls, reply.echo)

    def _save_reply(self, key: dict[str, Any], request: ChatRequest, reply: RunnerResult) -> bool:
        """Record a usable reply. Return `False` if another reply was recorded first."""
        if not is_usable(request, reply):  # Every replay of it would fail.
            return True
        fields = {"content": reply.content, "parsed": reply.parsed}
        if request.tools:  # If the next turn is not recorded, its request includes this reply.
            fields["tool_calls"] = list(map(_dump_tool_call, reply.tool_calls))
            fields["echo"] = list(reply.echo)
        record = {"version": FORMAT_VERSION, "request": key, "reply": fields}
        text = json.dumps(record, indent=2, ensure_ascii=False, default=str) + "\n"
        path = self._get_path(key)
        # The write is atomic, so other processes never read a partial file.
        temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            temporary_path.write_bytes(text.encode(errors="backslashreplace"))
            with suppress(OSError):
                path.hardlink_to(temporary_path)  # Unlike a rename, this never overwrites.
                return True
            if path.exists():
                return False
            temporary_path.replace(path)  # The file system has no hard links.
        except OSError as error:  # The reply has been billed, so the caller still gets it.
            _logger.warn("Cannot record replies in %s: %s", self._directory, error.strerror)
        finally:
            with suppress(OSError):
                temporary_path.unlink()
        return True


def _dump_message(message: LDMessage | Message | RunnerResult | ToolCall) -> dict[str, Any]:
    match message:
        case ToolCall(id=call_id, result=result, is_error=is_error):
            return {"role": "tool", "id": call_id, "content": result, "is_error": is_error}
        case RunnerResult():
            calls = list(map(_dump_tool_call, message.tool_calls))
            return {"role": "assistant", "content": message.content, "tool_calls": calls}
        case Message(parts=(TextPart(text=text),)):
            return {"role": message.role, "content": text}
        case Message():
            return {"role": message.role, "content": list(map(_dump_part, message.parts))}
    return {"role": message.role, "content": message.content}


def _dump_part(part: object) -> object:
    if isinstance(part, MediaPart):
        return {"sha256": part.sha256, "name": part.name, "detail": part.detail}
    return part.text if isinstance(part, TextPart) else repr(part)


def _dump_tool_call(call: ToolCall) -> dict[str, Any]:
    return {"name": call.name, "arguments": call.arguments, "id": call.id}
