"""Routes to model servers. URLs and credentials come only from code or the environment."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal, NamedTuple, get_args
from urllib.parse import urlsplit

lazy import botocore.session

from ldai.errors import RouteError
from ldai.providers._adapters import vertex

RouteFormat = Literal["chat", "responses", "anthropic", "converse", "vertex"]
OutputMode = Literal["schema", "tool", "prompt"]


@dataclass(frozen=True)
class Route:
    """A model server's URL, credentials and API format.

        Route("chat", "https://llm.example.com/v1", api_key=os.environ["GATEWAY_KEY"])

    Attributes:
        format: "chat" or "responses" for OpenAI's two APIs, "anthropic" for Messages, "converse"
            for Bedrock, or "vertex" for a project and location on Vertex AI.
        base_url: The URL to which the format's path is appended.
        api_key: The key, or a function for a token that expires. The function is called on a
            thread for each request.
        headers: Additional headers for every request.
        structured_output: Pins the output mode for JSON: "schema", "tool" or "prompt".
        aws_region: With this and no `api_key`, requests are signed with SigV4.
        extra_body: Server-specific fields, which are merged into every request body.

    Raises:
        RouteError: A field is invalid.
    """

    format: RouteFormat
    base_url: str = field(repr=False)
    api_key: str | Callable[[], str] | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    structured_output: OutputMode | None = None
    aws_region: str | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.format not in get_args(RouteFormat):
            raise RouteError(f"format must be one of {get_args(RouteFormat)}, got {self.format!r}")
        if self.structured_output not in (None, *get_args(OutputMode)):
            raise RouteError(
                f"structured_output must be one of {get_args(OutputMode)} or None, "
                f"got {self.structured_output!r}"
            )
        _check_url(self.base_url, "base_url")
        for name, value in self.headers.items():
            _check_header(value, f"the header {name!r}")
        if isinstance(self.api_key, str):
            _check_header(self.api_key, "api_key")
        if self.extra_body != {}:
            object.__setattr__(self, "extra_body", _validate_extra_body(self.extra_body))

    @staticmethod
    def from_env(name: str, **changes: Any) -> Route:
        """Return a built-in route, read from its environment variables, with optional changes.

            Route.from_env("vllm", extra_body={"chat_template_kwargs": {"enable_thinking": False}})

        Args:
            name: The name of a built-in HTTP route, such as "openai".
            **changes: The fields to replace.

        Returns:
            The route.

        Raises:
            RouteError: `name` is unknown, or a required variable is missing or invalid.
        """
        if name not in BUILT_IN_ROUTES:
            raise RouteError(f"there is no built-in HTTP route {name!r}")
        route = _read_route(name, BUILT_IN_ROUTES[name], has_api_key="api_key" in changes)
        return replace(route, **changes) if changes else route


class _BuiltInRoute(NamedTuple):
    format: RouteFormat
    url_variables: tuple[str, ...]
    default_url: str | None
    key_variables: tuple[str, ...]
    key_required: bool = True
    url_suffix: str = ""
    header_variables: Mapping[str, str] = {}
    cloud_variables: tuple[str, ...] = ()


_AWS_REGION_VARIABLES = ("AWS_REGION", "AWS_DEFAULT_REGION")
_AWS_PROFILE_VARIABLES = ("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_CONFIG_FILE")
_PROJECT_VARIABLES = ("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID")
_LOCATION_VARIABLES = ("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION")

BUILT_IN_ROUTES = {
    "openai": _BuiltInRoute(
        "responses",
        ("OPENAI_BASE_URL",),
        "https://api.openai.com/v1",
        ("OPENAI_API_KEY",),
        header_variables={
            "openai-organization": "OPENAI_ORG_ID",
            "openai-project": "OPENAI_PROJECT_ID",
        },
    ),
    "anthropic": _BuiltInRoute(
        "anthropic",
        ("ANTHROPIC_BASE_URL",),
        "https://api.anthropic.com",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    ),
    "bedrock": _BuiltInRoute(
        "converse",
        ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_ENDPOINT_URL"),
        "https://bedrock-runtime.{region}.{domain}",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        key_required=False,
        cloud_variables=(*_AWS_REGION_VARIABLES, *_AWS_PROFILE_VARIABLES),
    ),
    "azure": _BuiltInRoute(
        "chat",
        ("AZURE_OPENAI_ENDPOINT",),
        None,
        ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
        url_suffix="/openai/v1",
        header_variables={"api-key": "AZURE_OPENAI_API_KEY"},
    ),
    "gemini": _BuiltInRoute(
        "chat",
        ("GEMINI_BASE_URL",),
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    ),
    "vertex": _BuiltInRoute(
        "vertex",
        ("VERTEX_BASE_URL",),
        None,
        (),
        key_required=False,
        cloud_variables=(*_PROJECT_VARIABLES, *_LOCATION_VARIABLES),
    ),
    "groq": _BuiltInRoute(
        "chat", ("GROQ_BASE_URL",), "https://api.groq.com", ("GROQ_API_KEY",), True, "/openai/v1"
    ),
    "mistral": _BuiltInRoute(
        "chat", ("MISTRAL_BASE_URL",), "https://api.mistral.ai", ("MISTRAL_API_KEY",), True, "/v1"
    ),
    "openrouter": _BuiltInRoute(
        "chat", ("OPENROUTER_BASE_URL",), "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",)
    ),
    "litellm": _BuiltInRoute(
        "chat",
        ("LITELLM_BASE_URL",),
        "http://localhost:4000",
        ("LITELLM_AUTH_TOKEN", "LITELLM_API_KEY"),
        False,
        "/v1",
    ),
    "ollama": _BuiltInRoute(
        "chat", ("OLLAMA_BASE_URL",), "http://localhost:11434", ("OLLAMA_API_KEY",), False, "/v1"
    ),
    "vllm": _BuiltInRoute(
        "chat", ("VLLM_BASE_URL",), "http://localhost:8000", ("VLLM_API_KEY",), False, "/v1"
    ),
}

ROUTE_ALIASES = {
    "google": "gemini",
    "googleai": "gemini",
    "azureopenai": "azure",
    "vertexai": "vertex",
    "googlevertex": "vertex",
    "googlevertexai": "vertex",
    "mistralai": "mistral",
}

# The domains of the AWS partitions other than amazonaws.com, by region prefix.
_AWS_DOMAINS = {
    "cn-": "amazonaws.com.cn",
    "eusc-": "amazonaws.eu",
    "eu-isoe-": "cloud.adc-e.uk",
    "us-iso-": "c2s.ic.gov",
    "us-isob-": "sc2s.sgov.gov",
    "us-isof-": "csp.hci.ic.gov",
}
_RESERVED_FIELDS = ("model", "messages", "input", "system", "instructions", "stream")


def get_api_format(route: Route, model: str) -> str:
    """Return the API format that `route` uses for `model`."""
    return vertex.get_api_format(model) if route.format == "vertex" else route.format


def read_route_variables(name: str) -> tuple[str | None, ...]:
    """Return the values of the environment variables that determine a built-in route."""
    route = BUILT_IN_ROUTES[name]
    variables = route.url_variables + route.key_variables + route.cloud_variables
    return tuple(map(os.environ.get, (*variables, *route.header_variables.values())))


def _read_route(name: str, definition: _BuiltInRoute, *, has_api_key: bool) -> Route:
    def build_missing_error(*variables: str) -> RouteError:
        return RouteError(f"the route {name!r} needs {' or '.join(variables)} to be set")

    key_variable, key = _get_first_variable(*definition.key_variables)
    if not key and definition.key_required and not has_api_key:
        raise build_missing_error(*definition.key_variables)
    _check_header(key, key_variable)
    url_variable, url = _get_first_variable(*definition.url_variables)

    region = None
    if definition.format == "converse" and not (url and key):
        region_variable, region = _get_first_variable(*_AWS_REGION_VARIABLES)
        if not region:
            profile = map(os.environ.get, _AWS_PROFILE_VARIABLES)
            region_variable, region = "the AWS profile's region", _read_profile_region(*profile)
        if not region:
            suffix = "" if key else ", and AWS_BEARER_TOKEN_BEDROCK or AWS credentials"
            raise RouteError(f"{build_missing_error('AWS_REGION')}{suffix}")
        if not re.fullmatch(r"[a-z0-9-]+", region):
            raise RouteError(f"{region_variable} must be an AWS region, got {region!r:.50}")

    if url:
        _check_url(url, url_variable)
    if definition.format == "vertex":
        url = _build_vertex_url(url)
    elif not url and definition.default_url:
        url = definition.default_url.format(
            region=region, domain=region and _get_aws_domain(region)
        )
    elif not url:
        raise build_missing_error(*definition.url_variables)
    parts = urlsplit(url)
    path = parts.path.rstrip("/").removesuffix(definition.url_suffix) + definition.url_suffix

    headers = {
        header: _get_first_variable(source)[1]
        for header, source in definition.header_variables.items()
    }
    if key_variable == "ANTHROPIC_AUTH_TOKEN":
        headers["authorization"], key = f"Bearer {key}", ""
    headers = {header: value for header, value in headers.items() if value}
    return Route(
        definition.format, parts._replace(path=path).geturl(), key or None, headers, None, region
    )


def _get_aws_domain(region: str) -> str:
    domains = (domain for prefix, domain in _AWS_DOMAINS.items() if region.startswith(prefix))
    return next(domains, "amazonaws.com")


@cache
def _read_profile_region(*settings: str | None) -> str:
    """Return the AWS profile's region. It is cached, since it takes tens of milliseconds."""
    try:
        return botocore.session.get_session().get_config_variable("region") or ""
    except Exception:  # No botocore, no such profile, or a broken file.
        return ""


def _build_vertex_url(origin: str) -> str:
    project_variable, project = _get_first_variable(*_PROJECT_VARIABLES)
    location_variable, location = _get_first_variable(*_LOCATION_VARIABLES)
    if not project:
        raise RouteError("the route 'vertex' needs GOOGLE_CLOUD_PROJECT to be set")
    if not re.fullmatch(r"[a-z0-9][a-z0-9.:-]*", project):
        raise RouteError(
            f"{project_variable} must be a Google Cloud project id, got {project!r:.50}"
        )
    if not re.fullmatch(r"[a-z0-9-]*", location):
        raise RouteError(
            f"{location_variable} must be a Google Cloud location, got {location!r:.50}"
        )
    location = location or "global"
    origin = origin.rstrip("/").removesuffix("/v1") or f"https://{vertex.get_host(location)}"
    return f"{origin}/v1/projects/{project}/locations/{location}"


def format_url_hint(name: str, route: Route) -> str:
    """Return a suffix for a connection error, naming the variable that sets the route's URL."""
    definition = BUILT_IN_ROUTES.get(name)
    if definition is None or route.format != definition.format:
        return ""
    return f". The route {name!r} reads its URL from {definition.url_variables[0]}"


def _get_first_variable(*variables: str) -> tuple[str, str]:
    for variable in variables:
        if value := os.environ.get(variable, "").strip():
            return variable, value
    return "", ""


# These messages name the setting and never its value, which may be a credential.


def _check_url(url: str, setting: str) -> None:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise RouteError(f"{setting} must be a URL that starts with http:// or https://")
    if "@" in parts.netloc:
        raise RouteError(f"{setting} must not contain a user name or password; use headers instead")


def _check_header(value: str, setting: str) -> None:
    if not (value.isascii() and value.isprintable()):
        raise RouteError(f"{setting} must contain only printable ASCII characters")


def _validate_extra_body(extra_body: Mapping[str, Any]) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = json.loads(json.dumps({**extra_body}, allow_nan=False))
    except TypeError, ValueError:
        raise RouteError("extra_body must be a dict of JSON values") from None
    if reserved_names := [name for name in _RESERVED_FIELDS if name in fields]:
        raise RouteError(
            f"extra_body cannot set {reserved_names[0]!r}, which comes from the config"
        )
    return fields
