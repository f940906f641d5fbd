"""Flag sources for commands. Their clients send no events, so production metrics are unaffected."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

lazy from ldclient import Config, LDClient
lazy from ldclient.integrations.test_data import TestData

from ldai.errors import DataError

_CONNECT_TIMEOUT_SECONDS = 10


def read_flags(path: Path) -> dict[str, Any]:
    """Return the flag values of a flags file, by key.

    The base SDK's file source is not used: it ignores a file with a byte-order mark.
    """
    try:
        document = json.loads(path.read_bytes(), strict=False)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}") from None
    match document:
        case {"flagValues": dict(values)}:
            return values
    raise DataError(f'{path} must hold {{"flagValues": {{"key": config, ...}}}}')


def create_static_client(flags: Mapping[str, Any]) -> LDClient:
    """Create a client that serves these flag values to every context."""
    source = TestData.data_source()
    for key, payload in flags.items():
        source.update(source.flag(key).variations(payload).variation_for_all(0))
    return LDClient(Config("local", update_processor_class=source, send_events=False))


def get_sdk_key() -> str:
    """Return LAUNCHDARKLY_SDK_KEY, or an empty string if it is not set."""
    return os.environ.get("LAUNCHDARKLY_SDK_KEY", "").strip()


def create_live_client() -> LDClient:
    """Connect to LaunchDarkly, or to the relay at LAUNCHDARKLY_STREAM_URI, and wait for flags."""
    relay_options: dict[str, Any] = {}
    if stream_uri := os.environ.get("LAUNCHDARKLY_STREAM_URI"):
        relay_options["stream_uri"] = stream_uri
    config = Config(get_sdk_key(), send_events=False, **relay_options)
    client = LDClient(config, start_wait=_CONNECT_TIMEOUT_SECONDS)
    if not client.is_initialized():
        client.close()  # type: ignore[no-untyped-call]
        raise DataError(
            f"LaunchDarkly sent no flags within {_CONNECT_TIMEOUT_SECONDS} s; "
            "check LAUNCHDARKLY_SDK_KEY and the network"
        )
    return client
