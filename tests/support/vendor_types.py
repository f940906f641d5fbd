"""Checks bodies against the vendors' own packages, so that the fake cannot just agree with us."""

import collections.abc
import functools
import types
import typing

import anthropic.types
import botocore.session
import botocore.validate
import openai.types.chat
import openai.types.responses
import pydantic
import typing_extensions
from anthropic.types.message_create_params import MessageCreateParams
from openai.types.chat.completion_create_params import CompletionCreateParams
from openai.types.responses.response_create_params import ResponseCreateParams

_REQUESTS = {
    "chat": CompletionCreateParams,
    "responses": ResponseCreateParams,
    "anthropic": MessageCreateParams,
}
_REPLIES = {
    "chat": openai.types.chat.ChatCompletion,
    "responses": openai.types.responses.Response,
    "anthropic": anthropic.types.Message,
}
_EVENTS = {
    "chat": openai.types.chat.ChatCompletionChunk,
    "responses": openai.types.responses.ResponseStreamEvent,
    "anthropic": anthropic.types.RawMessageStreamEvent,
}
# Real, but newer or older than the packages' types.
_UNTYPED = {"anthropic": {"temperature", "top_p", "top_k"}, "chat": {"extra_content"}}
_get_type_adapter = functools.cache(pydantic.TypeAdapter)


@functools.cache
def _get_bedrock_operation(operation):
    return (
        botocore.session.get_session()
        .get_service_model("bedrock-runtime")
        .operation_model(operation)
    )


@functools.cache
def load_validators():
    _get_bedrock_operation("Converse")
    for reply_type in _REPLIES.values():
        _get_type_adapter(reply_type).rebuild()


def _check_shape(value, shape):
    report = botocore.validate.ParamValidator().validate(value, shape)
    assert not report.has_errors(), report.generate_report()


def check_request(format, body):
    if format == "converse":
        _check_shape({**body, "modelId": "m"}, _get_bedrock_operation("Converse").input_shape)
    else:
        assert _matches_type(body, _REQUESTS[format], _UNTYPED.get(format, set())), (
            f"does not fit: {body}"
        )


def check_reply(format, body):
    if format == "converse":
        _check_shape(body, _get_bedrock_operation("Converse").output_shape)
    else:
        _get_type_adapter(_REPLIES[format]).validate_python(body)


def check_event(format, name, event):
    if format == "converse":
        _check_shape(
            {name: event}, _get_bedrock_operation("ConverseStream").output_shape.members["stream"]
        )
    else:
        _get_type_adapter(_EVENTS[format]).validate_python(event)


@functools.cache
def _get_fields(typed_dict):
    hints = typing_extensions.get_type_hints(typed_dict, include_extras=True)
    required = {n for n, h in hints.items() if typing.get_origin(h) is typing_extensions.Required}
    return hints, required


def _matches_type(value, hint, untyped):
    """Stricter than pydantic on these types: it rejects unknown keys, and walks iterables."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing_extensions.Required, typing.Annotated):
        return _matches_type(value, args[0], untyped)
    if origin in (typing.Union, types.UnionType):
        return any(_matches_type(value, arg, untyped) for arg in args)
    if origin is typing.Literal:
        return value in args
    if origin is dict:
        return isinstance(value, dict) and all(
            _matches_type(v, args[1], untyped) for v in value.values()
        )
    if origin is not None and issubclass(origin, collections.abc.Iterable):
        return isinstance(value, list) and all(
            _matches_type(item, args[0], untyped) for item in value
        )
    if typing_extensions.is_typeddict(hint):
        hints, required = _get_fields(hint)
        return (
            isinstance(value, dict)
            and required <= value.keys() <= hints.keys() | untyped
            and all(
                _matches_type(value[name], hints[name], untyped)
                for name in value.keys() & hints.keys()
            )
        )
    return isinstance(value, (int, float) if hint is float else hint)
