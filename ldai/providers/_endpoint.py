"""One model on one route: its URL, its credentials, and their redaction from error messages."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

from ldai._concurrency.event_loop import call_async
from ldai._version import __version__
from ldai.errors import MisuseError, RunError, format_error
from ldai.providers._adapters import anthropic, vertex
from ldai.providers._adapters.base import ApiAdapter, Json, ModelRequest, require_string
from ldai.providers._adapters.errors import build_retryable_error
from ldai.providers._endpoint_state import EndpointState
from ldai.providers._fallbacks import CapabilityCache
from ldai.providers._http import HttpClient
from ldai.providers._routes import Route, format_url_hint
from ldai.providers._signers import Signer
from ldai.providers._transports import HttpResponse, get_proxy_passwords

_USER_AGENT = f"ldai/{__version__}"
_CREDENTIAL_NAME = re.compile(r"key|token|secret|passw|auth|credential", re.IGNORECASE)
_MIN_SECRET_LENGTH = 6
_MIN_PATH_SECRET_LENGTH = 24


@dataclass(frozen=True, slots=True)
class Endpoint:
    """One model on one route, with everything that a request to it needs.

    Attributes:
        name: The route's name.
        missing_setting: The error message for a required setting that is missing, if any.
    """

    name: str
    route: Route
    signer: Signer | None
    missing_setting: str | None
    http: HttpClient
    capabilities: CapabilityCache
    state: EndpointState
    timeout: float
    max_attempts: int

    def build_url(self, path: str) -> str:
        """Return the URL of `path`, which is relative to the base URL and can have a query."""
        base_url, _, base_query = self.route.base_url.partition("?")
        base_url = base_url.rstrip("/")
        if path.startswith("/v1/"):
            base_url = base_url.removesuffix("/v1")
        if base_query:
            path += f"{'&' if '?' in path else '?'}{base_query}"
        return base_url + path

    def build_url_and_body(self, adapter: ApiAdapter, request: ModelRequest) -> tuple[str, Json]:
        """Return the URL and the body of a model request."""
        path, body = adapter.get_path(request), adapter.build_body(request)
        if self.route.format == "vertex":
            path, body = vertex.adapt_request(request, body)
        return self.build_url(path), _merge_fields(body, self.route.extra_body)

    async def build_headers(
        self, method: str, url: str, body: bytes, content_type: str = "application/json"
    ) -> tuple[dict[str, str], list[str]]:
        """Return all headers of a request, and the secrets to redact from its errors."""
        route, headers = self.route, {"content-type": content_type, "user-agent": _USER_AGENT}
        key = await _fetch_api_key(route.api_key) if callable(route.api_key) else route.api_key
        secrets = [key or ""]
        if route.format == "anthropic":
            headers["anthropic-version"] = anthropic.API_VERSION
        if key and route.format == "anthropic":
            headers["x-api-key"] = key
        elif key:
            headers["authorization"] = f"Bearer {key}"
        elif self.signer:
            signed_headers, secrets = await self.signer.sign_request(route, method, url, body)
            headers.update(signed_headers)
        for name, value in route.headers.items():
            headers[name.lower()] = value
        return headers, secrets

    async def send(
        self, method: str, path: str, body: bytes = b"", content_type: str = "application/json"
    ) -> HttpResponse:
        """Send one authorized request that is not a model call, without retries."""
        url = self.build_url(path)
        headers, _ = await self.build_headers(method, url, body, content_type)
        try:
            return await self.http.send(method, url, headers, body)
        except Exception as error:
            raise self.convert_transport_error(error) from None

    def convert_transport_error(self, error: Exception) -> RunError:
        """Return the `RunError` for any exception that a transport raised."""
        if isinstance(error, RunError):
            return error
        host = urlsplit(self.route.base_url).netloc
        hint = format_url_hint(self.name, self.route)
        message = f"the connection to {host} failed ({format_error(error)}){hint}"
        return build_retryable_error(self.redact(message), "connection")

    def redact(self, message: str, secrets: Iterable[str] = ()) -> str:
        """Remove `secrets` and the route's credentials from `message`, in any encoding."""
        route, url = self.route, urlsplit(self.route.base_url)
        in_url = [pair.partition("=")[2] or pair for pair in url.query.split("&")]
        in_url += [part for part in url.path.split("/") if len(part) >= _MIN_PATH_SECRET_LENGTH]
        in_headers = [*secrets, *route.headers.values()]
        if isinstance(route.api_key, str):
            in_headers.append(route.api_key)
        candidates = {
            *in_url,
            *map(unquote, in_url),
            *(value.rpartition(" ")[2] for value in in_headers),
            *get_proxy_passwords(),
            *_iter_credentials(route.extra_body),
        }
        for secret in sorted(candidates, key=len, reverse=True):
            if len(secret) >= _MIN_SECRET_LENGTH:
                pattern = "".join(map(_build_character_pattern, secret))
                message = re.sub(pattern, "[redacted]", message)
        return message


def _merge_fields(body: Json, extra_body: Mapping[str, Any]) -> Json:
    for name, value in extra_body.items():
        are_objects = isinstance(value, dict) and isinstance(body.get(name), dict)
        body[name] = _merge_fields(dict(body[name]), value) if are_objects else value
    return body


def _iter_credentials(fields: Mapping[str, Any]) -> Iterator[str]:
    """Yield the credentials in `extra_body`, where gateways such as LiteLLM accept them."""
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _iter_credentials(value)
        elif isinstance(value, str) and _CREDENTIAL_NAME.search(name):
            yield value.rpartition(" ")[2]


def _build_character_pattern(character: str) -> str:
    """Return a pattern for `character` as it is, escaped, or percent-encoded once or twice."""
    if character.isascii() and character.isalnum():
        return character
    encoded = "".join(f"%(?:25)?{byte:02x}" for byte in character.encode(errors="replace"))
    literal = "[+ ]" if character in "+ " else rf"\\?{re.escape(character)}"
    return f"(?i:{encoded}|{literal})"


async def _fetch_api_key(function: Callable[[], str]) -> str:
    try:
        return require_string(await call_async("api_key", function)).strip()
    except MisuseError:
        raise
    except Exception as error:
        raise RunError(f"the api_key function raised {type(error).__name__}", "auth") from None
