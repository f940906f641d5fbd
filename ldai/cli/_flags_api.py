"""A client for the AI config routes of LaunchDarkly's REST API."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

import httpx

from ldai.errors import DataError

MAX_ATTEMPTS = 6
MAX_RETRY_DELAY_SECONDS = 120
_PAGE_SIZE = 100
_TIMEOUT_SECONDS = 30
_RESET_HEADERS = ("X-Ratelimit-Reset", "X-Ratelimit-Auth-Token-Reset")
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class NotFoundError(DataError):
    """LaunchDarkly responded with HTTP 404."""


@contextmanager
def open_api(project: str) -> Iterator[AIConfigsApi]:
    """Yield a project's API. In the block, a response of an unexpected shape is a `DataError`."""
    token, url = _read_token(), f"{_read_base_url()}/api/v2/projects/{_quote_segment(project)}"
    headers = {"Authorization": token, "LD-API-Version": "20240415"}
    try:
        with httpx.Client(headers=headers, timeout=_TIMEOUT_SECONDS) as client:
            yield AIConfigsApi(client, f"{url}/ai-configs")
    except (LookupError, TypeError, AttributeError) as error:
        raise DataError(f"LaunchDarkly's response has an unexpected shape: {error!r}") from None


class AIConfigsApi:
    """The `ai-configs` routes of one project. No error message contains the access token."""

    def __init__(self, client: httpx.Client, url: str) -> None:
        self._client, self._url = client, url

    def list_configs(self) -> list[dict[str, Any]]:
        """Return every config. The server may use a smaller page size than the requested one."""
        configs: dict[str, dict[str, Any]] = {}
        offset = 0
        while True:
            page = self._request("GET", (), params={"limit": _PAGE_SIZE, "offset": offset})
            known_count = len(configs)
            configs |= {config["key"]: config for config in page["items"]}
            offset += len(page["items"])
            if len(configs) >= page["totalCount"]:
                return list(configs.values())
            if len(configs) == known_count:
                raise DataError(
                    f"LaunchDarkly listed {known_count} of {page['totalCount']} AI configs; "
                    "run the command again"
                )

    def get(self, *path: str) -> Any:
        """Return the resource at these path segments."""
        return self._request("GET", path)

    def post(self, *path: str, body: dict[str, Any]) -> Any:
        """Create a resource under these path segments."""
        return self._request("POST", path, json=body)

    def _request(self, method: str, path: tuple[str, ...], **options: Any) -> Any:
        url = "/".join([self._url, *map(_quote_segment, path)])
        for attempt in range(1, MAX_ATTEMPTS + 1):
            try:
                response = self._client.request(method, url, **options)
            except httpx.HTTPError as error:
                raise DataError(f"{method} {url} failed: {self._redact(str(error))}") from None
            # A POST that got a server error may have been applied, so it is not repeated.
            can_retry = response.status_code == 429 or (
                method == "GET" and response.is_server_error
            )
            delay = _get_retry_delay(response, attempt)
            if not can_retry or attempt == MAX_ATTEMPTS or delay > MAX_RETRY_DELAY_SECONDS:
                break
            time.sleep(delay)
        if response.is_success:
            with suppress(ValueError):
                return response.json()
        error_class = NotFoundError if response.status_code == 404 else DataError
        hint = "; check LAUNCHDARKLY_API_TOKEN" if response.status_code in (401, 403) else ""
        body = self._redact(response.text)
        raise error_class(f"{method} {url} returned HTTP {response.status_code}: {body:.300}{hint}")

    def _redact(self, text: str) -> str:
        return text.replace(self._client.headers["Authorization"], "[token]")


def _quote_segment(segment: str) -> str:
    if not segment.strip("."):
        raise DataError(f"{segment!r} is not a LaunchDarkly key")
    return quote(segment, safe="")


def _read_token() -> str:
    token = os.environ.get("LAUNCHDARKLY_API_TOKEN", "").strip()
    if (
        not token
        or token.startswith(("sdk-", "mob-"))
        or not (token.isascii() and token.isprintable())
    ):
        raise DataError(
            "set LAUNCHDARKLY_API_TOKEN to an API access token. An SDK key does not work here"
        )
    return token


def _read_base_url() -> str:
    text = os.environ.get("LAUNCHDARKLY_API_URL", "").strip() or "https://app.launchdarkly.com"
    with suppress(httpx.InvalidURL):
        url = httpx.URL(text)
        is_secure = url.scheme == "https" or (url.scheme == "http" and url.host in _LOOPBACK_HOSTS)
        if is_secure and url.host and not url.userinfo:
            return text.rstrip("/").removesuffix("/api/v2")
    raise DataError(
        "LAUNCHDARKLY_API_URL must be an https:// URL without credentials, "
        "such as https://app.eu.launchdarkly.com"
    )


def _get_retry_delay(response: httpx.Response, attempt: int) -> float:
    """Return the seconds until the rate limit resets, or else an exponential backoff."""
    delays = []
    if response.status_code == 429:
        for name in ("Retry-After", *_RESET_HEADERS):
            with suppress(KeyError, ValueError):
                value = float(response.headers[name])
                delays.append(value / 1000 - time.time() if name in _RESET_HEADERS else value)
    return max((delay for delay in delays if delay > 0), default=0.25 * 2.0**attempt)
