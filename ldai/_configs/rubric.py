"""A judge's rubric as a template, in which some names point to the sections of the input."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ldai._configs.template import Template
from ldai._messages.sample import Sample
from ldai._messages.sections import DOCUMENTS, EXPECTED, HISTORY, RESPONSE
from ldai.errors import RunError
from ldai.models import LDMessage


def _format_pointer(section: str) -> str:
    return f"(see the {section} section of the input)"


RESERVED = {
    "message_history": _format_pointer(HISTORY),
    "response_to_evaluate": _format_pointer(RESPONSE),
}
"""Older rubrics have these where the judged text used to go. No variable replaces them."""

_REQUIRED_SECTIONS = {
    "input": _format_pointer(HISTORY),
    "output": _format_pointer(RESPONSE),
    "response": _format_pointer(RESPONSE),
    "formatting_instructions": "",
}
# For each name that a sample may lack: what to pass, so that it has something to point to.
_REQUIREMENTS = {
    "documents": "documents",
    "expected_output": "an expected answer",
    "ground_truth_context": "documents or an expected answer",
}

_PLACEHOLDER = re.compile(rf"\{{\{{[{{&]?\s*+(?:{'|'.join(RESERVED)})\s*+\}}\}}\}}?")
_TAG = re.compile(r"\{\{\s*+([#^/{&]?)\s*+([^{}\s]++)")
_HEADING_WORD = re.compile(
    "ai|answer|assistant|be|chat|context|conversation|evaluated?|history|input|messages?|model"
    "|output|question|reply|response|the|to|user"
)


class RubricTemplate:
    """A judge's messages, without those that only marked where the judged text used to go.

    Attributes:
        messages: The role and the template of each message.
        names: Every name that a variable could fill.
        source: The unrendered template.
    """

    def __init__(self, messages: Sequence[tuple[str, Template]]) -> None:
        self.messages = [
            (role, text) for role, text in messages if not _is_placeholder_only(text.source)
        ]
        self.names = frozenset(n for _, text in self.messages for n in text.names).difference(
            RESERVED
        )
        self.source = "\n".join(text.source for _, text in self.messages)

    def render(self, variables: Mapping[str, Any], context: object) -> list[LDMessage]:
        """Render it without a sample: every pointer resolves, and a missing variable is empty."""
        scope = {**_ALL_POINTERS, **variables, **RESERVED}
        return [LDMessage(role, text.render(scope, context)) for role, text in self.messages]

    def render_for_sample(
        self, sample: Sample, variables: Mapping[str, Any], context: object
    ) -> list[LDMessage]:
        """Render it for one sample, or raise a `config` failure that names what is missing."""
        messages, unfilled = self._render_sample(sample, variables, context)
        if unfilled:
            details = "; ".join(map(_format_missing_name, unfilled))
            raise RunError(f"the rubric cannot be filled in: {details}", "config")
        return messages

    def find_required_names(self, variables: Mapping[str, Any], context: object) -> list[str]:
        """Return the names that a sample must fill, beyond its input and output."""
        return self._render_sample(Sample("", ""), variables, context)[1]

    def find_nested_context_tags(self) -> list[Template]:
        """Return a template for each context attribute that is named inside a section."""
        names, depth = [], 0
        for kind, name in _TAG.findall(self.source):
            if depth and kind != "/" and name.partition(".")[0] in ("ldctx", "ldContext"):
                # A section over the context itself puts all its attributes in scope.
                names += [name] if "." in name else [f"{name}.{n}" for n in sorted(self.names)]
            depth += (kind in ("#", "^")) - (kind == "/")
        return [Template(f"{{{{{name}}}}}") for name in names]

    def _render_sample(
        self, sample: Sample, variables: Mapping[str, Any], context: object
    ) -> tuple[list[LDMessage], list[str]]:
        scope = _build_pointers(
            documents=sample.has_documents, expected=sample.expected is not None
        )
        for layer in (variables, sample.variables):
            scope.update({name: layer[name] for name in self.names if layer.get(name) is not None})
        scope.update(RESERVED)
        unfilled: list[str] = []
        messages = [
            LDMessage(role, t.render(scope, context, unfilled)) for role, t in self.messages
        ]
        return messages, list(dict.fromkeys(unfilled))


def _build_pointers(*, documents: bool, expected: bool) -> dict[str, Any]:
    pointers = dict(_REQUIRED_SECTIONS)
    if documents:
        pointers["documents"] = pointers["ground_truth_context"] = _format_pointer(DOCUMENTS)
    if expected:
        pointers["expected_output"] = pointers["ground_truth_context"] = _format_pointer(EXPECTED)
    if documents and expected:
        pointers["ground_truth_context"] = (
            f"(see the {DOCUMENTS} and {EXPECTED} sections of the input)"
        )
    return pointers


_ALL_POINTERS = _build_pointers(documents=True, expected=True)


def _format_missing_name(name: str) -> str:
    if name in _REQUIREMENTS:
        return f"{{{{{name}}}}} needs {_REQUIREMENTS[name]}, and this sample has none"
    return f"no variable fills {{{{{name}}}}}"


def _is_placeholder_only(source: str) -> bool:
    """Whether a message is just a heading and a placeholder. Anything else may be rubric."""
    rest, count = _PLACEHOLDER.subn(" ", source)
    if not count or "{{" in rest:
        return False
    return all(map(_HEADING_WORD.fullmatch, re.findall(r"[^\W_]+", rest.lower())))
