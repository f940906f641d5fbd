"""Sends one HTTP request, with no redirects, cookies, retries or `.netrc`.

aiohttp is the default, because httpx's pool is slow under concurrency. httpx is imported only for
an application's own transport, and for SOCKS proxies.
"""

import base64
import io
import os
import ssl
import urllib.request
from collections.abc import Awaitable, Callable, Mapping
from functools import cache, lru_cache, partial
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

lazy import aiohttp
lazy import certifi
lazy import httpx
lazy import yarl

from ldai.errors import MisuseError, RunError, build_missing_extra_error

_CONNECT_TIMEOUT_SECONDS = 10.0
_KEEPALIVE_SECONDS = 30.0
_MAX_SINGLE_WRITE_BYTES = 2**20


class HttpResponse(NamedTuple):
    """A response whose body has not been read.

    Attributes:
        headers: A case-insensitive mapping.
        read_chunk: Returns the next bytes of the body. At its end, it returns `b""` and releases
            the connection.
        close: Releases the connection.
    """

    status: int
    headers: Mapping[str, str]
    read_chunk: Callable[[], Awaitable[bytes]]
    close: Callable[[], Awaitable[None]]

    async def read(self, max_bytes: int) -> bytes:
        """Return the body, and release the connection. Raises `RunError` past `max_bytes`."""
        chunks, size = [], 0
        try:
            while chunk := await self.read_chunk():
                chunks.append(chunk)
                check_reply_size(size := size + len(chunk), max_bytes)
        except BaseException:
            await self.close()
            raise
        return b"".join(chunks)


def check_reply_size(size: int, max_bytes: int) -> None:
    """Raise `RunError` if `size` exceeds `max_bytes`."""
    if size > max_bytes:
        raise RunError(f"the reply is larger than {max_bytes // 2**20} MiB", "reply")


type Transport = _AiohttpTransport | HttpxTransport
"""A connection pool. Its methods can raise any exception type for a network failure."""


class _Proxy(NamedTuple):
    url: str
    user: str
    password: str


def create_transport(origin: str) -> Transport:
    """Return a transport for `origin` that follows the environment's proxy and CA settings."""
    parts = urlsplit(origin)
    proxy_urls = urllib.request.getproxies()
    proxy_url = proxy_urls.get(parts.scheme) or proxy_urls.get("all")
    proxy = None
    if proxy_url and not urllib.request.proxy_bypass(parts.netloc):
        proxy = _split_proxy_url(proxy_url)
        _validate_proxy(proxy)
    ssl_context: ssl.SSLContext | bool = True
    if parts.scheme == "https" or proxy:
        ssl_context = _load_ssl_context(os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR"))
    if proxy is None or not proxy.url.startswith("socks"):
        return _AiohttpTransport(ssl_context, proxy)
    auth = (unquote(proxy.user), unquote(proxy.password)) if proxy.user else None
    limits = httpx.Limits(max_connections=None, keepalive_expiry=_KEEPALIVE_SECONDS)
    socks_proxy = httpx.Proxy(proxy.url, auth=auth)
    try:
        transport = httpx.AsyncHTTPTransport(ssl_context, limits=limits, proxy=socks_proxy)
    except ImportError:
        error = build_missing_extra_error("socks", "The environment's SOCKS proxy")
        raise RunError(str(error), "config") from None
    return HttpxTransport(transport)


def get_proxy_passwords() -> list[str]:
    """Return the passwords of the environment's proxies, for redaction."""
    passwords = [_split_proxy_url(url).password for url in urllib.request.getproxies().values()]
    return [*passwords, *map(unquote, passwords)]


def _split_proxy_url(url: str) -> _Proxy:
    """Separate the credentials, which `urlsplit` misreads if they contain `#`, `/` or `@`."""
    scheme, _, authority = (url if "://" in url else f"http://{url}").partition("://")
    credentials, _, host = authority.rpartition("@")
    user, _, password = credentials.partition(":")
    return _Proxy(f"{scheme.lower()}://{host}", user, password)


def _validate_proxy(proxy: _Proxy) -> None:
    try:
        url = yarl.URL(proxy.url)
        is_valid = url.host and url.scheme in ("http", "https", "socks5", "socks5h")
    except ValueError:
        is_valid = False
    if not is_valid:  # The value is not quoted, because it can contain a password.
        message = "the environment's proxy must be an http://, https:// or socks5:// URL"
        raise RunError(message, "config")


@cache
def _load_ssl_context(ca_file: str | None, ca_directory: str | None) -> ssl.SSLContext:
    """Return a cached context, since loading certificates takes tens of milliseconds."""
    if ca_file:
        return ssl.create_default_context(cafile=ca_file)
    if ca_directory:
        return ssl.create_default_context(capath=ca_directory)
    context = ssl.create_default_context(cafile=certifi.where())
    context.load_default_certs()  # A company's TLS proxy is in the system's store.
    return context


class _AiohttpTransport:
    def __init__(self, ssl_context: ssl.SSLContext | bool, proxy: _Proxy | None) -> None:
        # No connection limit: callers bound their concurrency, and a queue would use up deadlines.
        connector = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=_KEEPALIVE_SECONDS, ssl=ssl_context
        )

        class Request(aiohttp.ClientRequest):
            # No `Accept` or `Accept-Encoding`. `skip_auto_headers` would cost time on each request.
            DEFAULT_HEADERS = {}  # noqa: RUF012

        self._session = aiohttp.ClientSession(
            connector=connector,
            request_class=Request,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_TIMEOUT_SECONDS),
            proxy=proxy and proxy.url,
        )
        self._proxy_headers: dict[str, str] | None = None
        if proxy and proxy.user:
            token = base64.b64encode(unquote(f"{proxy.user}:{proxy.password}").encode()).decode()
            self._proxy_headers = {"proxy-authorization": f"Basic {token}"}

    async def send(
        self, method: str, url: str, headers: dict[str, str], body: bytes
    ) -> HttpResponse:
        if self._proxy_headers and url.startswith("http:"):  # There is no CONNECT to carry them.
            headers = headers | self._proxy_headers
        response = await self._session.request(
            method,
            _parse_url(url),
            headers=headers,
            # aiohttp warns about a large `bytes` body, which it would write without yielding.
            data=io.BytesIO(body) if len(body) > _MAX_SINGLE_WRITE_BYTES else body or None,
            allow_redirects=False,
            proxy_headers=self._proxy_headers,
        )
        close = partial(response.__aexit__, None, None, None)
        return HttpResponse(response.status, response.headers, response.content.readany, close)

    async def close(self) -> None:
        await self._session.close()


@lru_cache(maxsize=1024)
def _parse_url(url: str) -> yarl.URL:
    """Parse `url` without normalizing its percent escapes, which a SigV4 signature covers."""
    parts = urlsplit(url)
    origin = yarl.URL(f"{parts.scheme}://{parts.netloc}")
    target = parts._replace(scheme="", netloc="", fragment="").geturl()
    return yarl.URL(f"{origin}{quote(target, safe="%/?:@!$&'()*+,;=")}", encoded=True)


class HttpxTransport:
    """Adapts an `httpx.AsyncBaseTransport`."""

    def __init__(self, transport: httpx.AsyncBaseTransport) -> None:
        if not isinstance(transport, httpx.AsyncBaseTransport):
            package = type(transport).__module__.partition(".")[0]
            raise MisuseError(
                "transport must be an httpx.AsyncBaseTransport, such as httpx.AsyncHTTPTransport, "
                f"got {package}.{type(transport).__name__}"
            )
        self._transport = transport

    async def send(
        self, method: str, url: str, headers: dict[str, str], body: bytes
    ) -> HttpResponse:
        """Send a request, and return when the response headers have arrived."""
        extensions = {"timeout": {"connect": _CONNECT_TIMEOUT_SECONDS}}
        request = httpx.Request(method, url, headers=headers, content=body, extensions=extensions)
        response = await self._transport.handle_async_request(request)
        read_chunk = partial(anext, response.aiter_bytes(), b"")
        return HttpResponse(response.status_code, response.headers, read_chunk, response.aclose)

    async def close(self) -> None:
        """Close all connections."""
        await self._transport.aclose()
