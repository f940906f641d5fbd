import threading

from ldai._concurrency.bounded_queue import BoundedQueue


def test_put_enforces_item_and_byte_limits():
    queue = BoundedQueue(max_items=2, max_bytes=10)
    accepted = [queue.put(key, key, size) for key, size in zip("abcd", (6, 5, 4, 0), strict=True)]
    assert accepted == [True, False, True, False]
    queue.release_capacity("a")
    assert queue.put("b", "b", 5)
    assert queue.peek() == ["a", "c", "b"]
    assert queue.peek(max_items=2) == queue.peek(max_bytes=4) == ["a", "c"]


def test_remove_ignores_replaced_item():
    queue = BoundedQueue(max_items=1, max_bytes=10)
    queue.put("key", "old", 10)
    assert queue.put("key", "new", 10)
    assert not queue.remove("key", "old")
    assert queue.remove("key", "new")
    assert queue.put("other", "other", 10)


def test_wait_until_drained_waits_only_for_earlier_items():
    queue = BoundedQueue(max_items=9, max_bytes=9)
    assert queue.wait_until_drained(0)
    queue.put("a", "a", 1)
    queue.put("b", "b", 1)
    queue.remove("b", "b")
    assert not queue.wait_until_drained(0)

    def replace_and_remove():
        queue.put("c", "c", 1)
        queue.put("a", "replacement", 1)
        queue.remove("a", "replacement")

    thread = threading.Thread(target=replace_and_remove)
    with queue.lock:  # The wait releases it, as it must when a signal interrupts a `put`.
        thread.start()
        assert queue.wait_until_drained(60)
    thread.join()
    assert not queue.wait_until_drained(0)
