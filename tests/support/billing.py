"""Bills input tokens by the vendors' published rules for prompt caching.

Prices are multiples of the model's standard input price, and a token is four characters.
"""

import json

CACHE_WRITE_PRICE, CACHE_READ_PRICE = 1.25, 0.1
MIN_CACHED_TOKENS = 1024
CACHE_LIFETIME_SECONDS = {"anthropic": 300, "converse": 300, "responses": 1800, "chat": 1800}
_CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint", "cachePoint")


def split_prompt(body):
    """Return each text part of the prompt in order, as [text, whether a cache mark follows it]."""
    parts = []
    turns = body.get("messages") or body.get("input")
    turns = [{"content": turns}] if isinstance(turns, str) else turns
    for content in (body.get("system"), body.get("instructions"), *(t["content"] for t in turns)):
        for block in [{"text": content}] if isinstance(content, str) else content or ():
            if "text" in block:
                parts.append([block["text"], False])
            parts[-1][1] |= any(mark in block for mark in _CACHE_MARKS)
    return parts


class BillingSimulator:
    """One model's prompt cache and bill.

    Attributes:
        total: The bill.
        plain: What the bill would be with no caching.
        written: Each prefix that was written to the cache.
    """

    def __init__(self):
        self.total = self.plain = 0.0
        self.written = []
        self._expiry_times = {}

    def begin(self, format, body, now):
        """Bill a request. Return its token counts, and a callback for the start of its reply."""
        parts = split_prompt(body)
        is_explicit = body.get("prompt_cache_options", {}).get("mode") == "explicit"
        if format in ("responses", "chat") and not is_explicit:
            parts[-1][1] = True
        schema = json.dumps([body.get(name) for name in ("text", "response_format", "tools")])
        prefix, marked_keys = "", []
        for text, is_marked in parts:
            prefix += text
            if is_marked and len(prefix) // 4 >= MIN_CACHED_TOKENS:
                marked_keys.append((schema, prefix))
        tokens = len(prefix) // 4
        cached_keys = [key for key in marked_keys if now < self._expiry_times.get(key, 0)]
        read = max((len(text) // 4 for _, text in cached_keys), default=0)
        written = max((len(text) // 4 for _, text in marked_keys), default=0) - read
        self.written += [marked_keys[-1][1]] if written else []
        self.plain += tokens
        self.total += (
            tokens - read - written + CACHE_WRITE_PRICE * written + CACHE_READ_PRICE * read
        )
        renewed = dict.fromkeys(marked_keys, now + CACHE_LIFETIME_SECONDS[format])
        return (tokens, read, written), lambda: self._expiry_times.update(renewed)
