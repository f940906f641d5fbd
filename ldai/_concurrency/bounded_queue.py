"""The bounded queue of the background evaluator and of the journal's writer."""

import threading
from collections import OrderedDict
from collections.abc import Hashable


class BoundedQueue[K: Hashable, V]:
    """A thread-safe FIFO queue that is bounded by item count and total size.

    An item stays in the queue while it is processed, until `remove`, so the limits also cover
    work in progress.

    Attributes:
        lock: Guards the queue. Hold it to make several calls atomic. It is reentrant, because a
            signal handler may close the queue's owner.
    """

    def __init__(self, max_items: int, max_bytes: int) -> None:
        self.lock = threading.RLock()
        self.max_items = max_items
        self.max_bytes = max_bytes
        self._removed = threading.Condition(self.lock)
        # Each item with its sequence number
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        # The sizes of the items that count towards the limits
        self._sizes: dict[K, int] = {}
        self._used_bytes = self._last_sequence_number = 0

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, key: K, item: V, size_bytes: int) -> bool:
        """Append `item`, and return whether there was capacity. It never blocks.

        An item with the same `key` is always replaced, and keeps its position.
        """
        with self.lock:
            if previous := self._entries.get(key):
                self.release_capacity(key)
                sequence_number = previous[1]
            elif (
                len(self._sizes) >= self.max_items or self._used_bytes + size_bytes > self.max_bytes
            ):
                return False
            else:
                sequence_number = self._last_sequence_number = self._last_sequence_number + 1
            self._entries[key] = item, sequence_number
            self._sizes[key] = size_bytes
            self._used_bytes += size_bytes
        return True

    def get(self, key: K) -> V | None:
        """Return the item with `key`, without removing it."""
        entry = self._entries.get(key)
        return entry[0] if entry else None

    def peek(self, max_items: float = float("inf"), max_bytes: float = float("inf")) -> list[V]:
        """Return the oldest items until a limit is reached, without removing them."""
        items, size_bytes = list[V](), 0
        with self.lock:
            for key, (item, _) in self._entries.items():
                if len(items) >= max_items or size_bytes >= max_bytes:
                    break
                items.append(item)
                size_bytes += self._sizes.get(key, 0)
        return items

    def release_capacity(self, key: K) -> None:
        """Stop counting an item towards the limits. It stays in the queue until `remove`."""
        with self.lock:
            self._used_bytes -= self._sizes.pop(key, 0)

    def remove(self, key: K, item: V) -> bool:
        """Remove `item`. Return `False` if it has already been removed or replaced."""
        with self.lock:
            if self.get(key) is not item:
                return False
            self.release_capacity(key)
            del self._entries[key]
            self._removed.notify_all()
        return True

    def wait_until_drained(self, timeout: float) -> bool:
        """Block until the items queued so far are removed, and return whether that was in time."""

        def is_drained() -> bool:
            oldest = next(iter(self._entries.values()), None)
            return oldest is None or oldest[1] > last_sequence_number

        with self.lock:
            last_sequence_number = self._last_sequence_number
            return self._removed.wait_for(is_drained, min(timeout, threading.TIMEOUT_MAX))
