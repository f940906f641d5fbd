"""Resumption tokens, in the format that LaunchDarkly's SDKs share."""

import base64
import json
from collections.abc import Mapping
from functools import cache
from typing import Any

lazy from pydantic_core import SchemaValidator, ValidationError
lazy from pydantic_core import core_schema as schema

from ldai._values import drop_none, format_validation_error

MAX_TOKEN_LENGTH = 4096

_FIELDS = ("runId", "configKey", "variationKey", "version", "graphKey")


def encode_token(run: Mapping[str, Any]) -> str:
    """Encode the fields that identify a run as a token."""
    fields = {name: run[name] for name in _FIELDS if name in run}
    text = json.dumps(fields, separators=(",", ":"))
    return base64.urlsafe_b64encode(text.encode()).rstrip(b"=").decode()


def decode_token(token: object) -> dict[str, Any]:
    """Return the run's event data. Tokens come back from browsers, so they are untrusted."""
    if not isinstance(token, str):
        raise ValueError(f"token must be a str, got {type(token).__name__}")
    if len(token) > MAX_TOKEN_LENGTH:
        raise ValueError(f"token has {len(token)} characters; the limit is {MAX_TOKEN_LENGTH}")
    # Not `altchars`, with which a `+` or `/` in the token would raise a DeprecationWarning.
    token = token.strip().rstrip("=").replace("-", "+").replace("_", "/")
    decoded = base64.b64decode(token + "=" * (-len(token) % 4), validate=True)
    try:
        fields = _get_validator().validate_json(decoded, strict=True)
    except ValidationError as error:
        raise ValueError(format_validation_error(error)) from None
    return {**drop_none(**fields), "modelName": "", "providerName": ""}


@cache
def _get_validator() -> SchemaValidator:
    """Built on first use, since importing pydantic's core would slow every program's start."""
    name = schema.typed_dict_field(schema.str_schema(min_length=1))
    optional = schema.typed_dict_field(schema.nullable_schema(schema.str_schema()), required=False)
    fields = {
        "runId": name,
        "configKey": name,
        "variationKey": optional,
        "version": schema.typed_dict_field(schema.int_schema()),
        "graphKey": optional,
    }
    return SchemaValidator(schema.typed_dict_schema(fields))
