"""The sync and async clients."""

import ldai._install  # noqa: F401
from ldai.client._blocking import LDAIClient
lazy from ldai.client._async import AsyncLDAIClient

__all__ = ["AsyncLDAIClient", "LDAIClient"]
