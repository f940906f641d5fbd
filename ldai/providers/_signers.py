"""Authorizes requests with a cloud's default credential chain: AWS for Bedrock, Google for Vertex.

The credentials are loaded on first use, because the chain reads files and can call a server.
"""

import threading
from typing import Any

lazy import botocore.auth
lazy import botocore.awsrequest
lazy import botocore.session
lazy import google.auth
lazy from google.auth import exceptions as google_exceptions
lazy from google.auth.transport.requests import Request as GoogleRequest

from ldai._concurrency.event_loop import call_async
from ldai.errors import RouteError, RunError, build_missing_extra_error
from ldai.providers._adapters.errors import build_retryable_error
from ldai.providers._routes import Route

_AWS_CREDENTIALS_MESSAGE = (
    "the route 'bedrock' needs AWS_BEARER_TOKEN_BEDROCK, or AWS credentials such as "
    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
)
_GOOGLE_CREDENTIALS_MESSAGE = (
    "the route 'vertex' needs Google credentials: set GOOGLE_APPLICATION_CREDENTIALS, or run "
    "`gcloud auth application-default login`"
)
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"

type Signer = AwsSigner | GoogleSigner
"""Authorizes requests. The constructor raises `RouteError` if its extra is not installed."""
type Authorization = tuple[dict[str, str], list[str]]
"""The headers of a request, and the secrets to redact from its error messages."""


class AwsSigner:
    """Signs Bedrock requests with SigV4."""

    def __init__(self) -> None:
        try:
            self._create_session = botocore.session.get_session
        except ImportError:
            hint = build_missing_extra_error("aws", "SigV4 signing")
            raise RouteError(f"{_AWS_CREDENTIALS_MESSAGE}. {hint}") from None
        self._credentials: Any = None
        self._lock = threading.Lock()

    def check_credentials(self) -> None:
        """Raise `RouteError` if there are no credentials. This can block."""
        if self._credentials is None:
            self._load_credentials()

    async def sign_request(self, route: Route, method: str, url: str, body: bytes) -> Authorization:
        """Return the SigV4 headers."""
        credentials = self._credentials
        # Only temporary credentials can need a refresh, which blocks.
        is_stale = hasattr(credentials, "refresh_needed") and credentials.refresh_needed()
        if credentials is not None and not is_stale:
            frozen = credentials.get_frozen_credentials()
        else:
            try:
                frozen = await call_async("aws", self._load_credentials)
            except RouteError as error:
                raise RunError(str(error), "config") from None
        request = botocore.awsrequest.AWSRequest(method, url, data=body)
        botocore.auth.SigV4Auth(frozen, "bedrock", route.aws_region).add_auth(request)
        secrets = [frozen.access_key, frozen.secret_key, frozen.token or ""]
        return dict(request.headers), secrets

    def _load_credentials(self) -> Any:
        with self._lock:
            try:
                credentials = self._credentials or self._create_session().get_credentials()
                frozen = credentials and credentials.get_frozen_credentials()
            except Exception as error:
                detail = f"botocore raised {type(error).__name__}"
                raise RouteError(f"{_AWS_CREDENTIALS_MESSAGE} ({detail})") from None
            if frozen is None:
                raise RouteError(_AWS_CREDENTIALS_MESSAGE)
            self._credentials = credentials
            return frozen


class GoogleSigner:
    """Adds an OAuth access token from Application Default Credentials, and refreshes it."""

    def __init__(self) -> None:
        try:
            self._request_type = GoogleRequest
        except ImportError:
            raise RouteError(
                str(build_missing_extra_error("vertex", "The route 'vertex'"))
            ) from None
        self._credentials: Any = None
        self._lock = threading.RLock()

    def check_credentials(self) -> None:
        """Raise `RouteError` if there are no credentials. This can block."""
        with self._lock:
            try:
                if self._credentials is None:
                    self._credentials, _ = google.auth.default(scopes=[_GOOGLE_SCOPE])
            except Exception as error:
                detail = f"google-auth raised {type(error).__name__}"
                raise RouteError(f"{_GOOGLE_CREDENTIALS_MESSAGE} ({detail})") from None

    async def sign_request(self, route: Route, method: str, url: str, body: bytes) -> Authorization:
        """Return the bearer token and quota project headers."""
        if self._credentials is None or not self._credentials.valid:
            await call_async("google", self._refresh_token)
        headers: dict[str, str] = {}
        self._credentials.apply(headers)
        return headers, [self._credentials.token]

    def _refresh_token(self) -> None:
        with self._lock:
            try:
                self.check_credentials()
                if not self._credentials.valid:
                    self._credentials.refresh(self._request_type())
            except RouteError as error:
                raise RunError(str(error), "config") from None
            except google_exceptions.GoogleAuthError as error:
                message = f"Google did not issue an access token ({type(error).__name__})"
                if error.retryable or isinstance(error, google_exceptions.TransportError):
                    raise build_retryable_error(message, "connection") from None
                raise RunError(message, "auth") from None
