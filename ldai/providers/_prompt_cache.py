"""Decides when a judge's rubric is marked for the vendor's prompt cache.

A cache write costs 1.25 times the input price, and a read 0.1 times. So a rubric is marked only
once it is reused, and the judged text never is.
"""

import asyncio
import re
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache

from cachetools import LRUCache

from ldai._concurrency.call_context import Priority
from ldai._concurrency.event_loop import wrap_future
from ldai.providers._adapters.base import CacheUse, ModelRequest

# No vendor caches fewer than 512 tokens, which take more bytes than this in any language.
_MIN_CACHED_BYTES = 1400
_TTL_SECONDS = {"anthropic": 300, "converse": 300, "responses": 1800, "chat": 1800}
# Calls that a batch starts together arrive within this time.
_BURST_SECONDS = 0.005
_MAX_UNREAD_WRITES = 8
_MAX_RUBRICS = 4096

_GPT_VERSION = re.compile(r"(?:^|[/.])(?:gpt-(\d)(?:\.(\d+))?|o\d)", re.IGNORECASE)
_MIN_GPT_VERSION_WITH_MARKS = (5, 6)


@lru_cache(maxsize=1024)
def supports_cache_marks(route_name: str, api_format: str, model: str) -> bool:
    """Whether requests to `model` can control its prompt cache."""
    if api_format in ("anthropic", "converse"):
        return True
    if match := _GPT_VERSION.search(model):  # Earlier versions cache implicitly, at no charge.
        return (int(match[1] or 0), int(match[2] or 0)) >= _MIN_GPT_VERSION_WITH_MARKS
    # An Azure deployment's name does not identify its model. Other Chat servers have no marks.
    return api_format == "responses" or route_name == "azure"


def get_initial_cache_use(rubric: str, judged_text: str, *, has_media: bool) -> CacheUse | None:
    """Return a judge request's cache use, or `None` if the vendor would cache nothing anyway."""
    size = _count_bytes(rubric)
    if size >= _MIN_CACHED_BYTES:
        return CacheUse.UNMARKED
    is_cacheable = has_media or size + _count_bytes(judged_text) >= _MIN_CACHED_BYTES
    return CacheUse.OFF if is_cacheable else None


def _count_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


@dataclass(slots=True)
class _CacheEntry:
    """A rubric's recent use. `pending_write` is done when the call that writes it has ended."""

    last_used_at: float
    use_count: int = 0
    expires_at: float = 0.0
    is_unread: bool = False
    pending_write: Future[None] | None = None
    writer_priority: Priority = Priority.INTERACTIVE


class PromptCache:
    """Tracks which rubrics are in use with one model, and which are in its vendor's cache."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._entries: LRUCache[int, _CacheEntry] = LRUCache(_MAX_RUBRICS)
        # Each write that was never read makes the next write require one more use.
        self._unread_write_count = 0

    @asynccontextmanager
    async def track_request(
        self,
        request: ModelRequest,
        api_format: str,
        priority: Priority,
        wait_for_write: Callable[[asyncio.Future[None]], Awaitable[None]],
    ) -> AsyncIterator[CacheUse]:
        """Yield whether to mark `request`, which is sent inside the block.

        A vendor creates an entry only when a reply starts, so one call writes it first. The others
        wait for that call, unless it has a lower priority, and are unmarked until it succeeds.
        """
        ttl = _TTL_SECONDS[api_format]
        own_write = None
        with self._lock:
            entry = self._count_use(request, ttl)
            if entry.pending_write is None and self._clock() >= entry.expires_at:
                own_write = entry.pending_write = Future[None]()
                entry.writer_priority = priority
            pending_write = entry.pending_write
        try:
            if own_write:
                if entry.use_count == 1:
                    await asyncio.sleep(_BURST_SECONDS)
                is_marked = entry.use_count > 1 + min(self._unread_write_count, _MAX_UNREAD_WRITES)
                if not is_marked:
                    _finish_write(entry, own_write)
            else:
                if pending_write and entry.writer_priority <= priority:
                    await wait_for_write(wrap_future(pending_write))
                is_marked = self._clock() < entry.expires_at
            sent_at = self._clock()
            yield CacheUse.MARKED if is_marked else CacheUse.UNMARKED
            if is_marked:
                self._record_success(entry, sent_at + ttl, is_write=own_write is not None)
        finally:
            if own_write:
                _finish_write(entry, own_write)

    def _count_use(self, request: ModelRequest, ttl: float) -> _CacheEntry:
        # The schema is in the system prompt. The vendor's cache key also covers the parameters.
        examples = request.messages[: request.rubric_message_count]
        key = hash((request.system, f"{examples} {request.parameters} {not request.schema}"))
        entry, now = self._entries.get(key), self._clock()
        if entry is None or now > entry.last_used_at + ttl:
            entry = self._entries[key] = _CacheEntry(now)
        entry.last_used_at, entry.use_count = now, entry.use_count + 1
        return entry

    def _record_success(self, entry: _CacheEntry, expires_at: float, *, is_write: bool) -> None:
        with self._lock:
            entry.expires_at = max(entry.expires_at, expires_at)
            if is_write != entry.is_unread:
                self._unread_write_count += 1 if is_write else -1
            entry.is_unread = is_write


def _finish_write(entry: _CacheEntry, write: Future[None]) -> None:
    if entry.pending_write is write:
        entry.pending_write = None
        write.set_result(None)
