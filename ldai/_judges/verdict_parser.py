"""Parses a verdict from a reply. An ambiguous reply fails, since a wrong score is worse than none.

A reply that is not exactly one verdict is accepted only if nothing else in it could be a score or
a refusal.
"""

import re
from collections.abc import Mapping
from typing import Any

from ldai._evaluation.results import Verdict, parse_number
from ldai._json import to_data, to_json, to_text
from ldai._judges.scales import REASONING_DESCRIPTION, RangeScale, ReportedScale, Scale
from ldai._messages.reply_json import find_objects, parse_whole_object, strip_all_thinking
from ldai.errors import RunError
from ldai.models import RunnerResult, TokenUsage

_REASONING_NAMES = ("reasoning", "explanation", "reason")
_STANDARD_FIELDS = {"reasoning", "score"}
_WRAPPERS = ("verdict", "evaluation", "result", "arguments", "parameters", "properties")
_PLACEHOLDER = re.compile(rf"\.\.\.|\u2026|<[^<>]+>|{re.escape(REASONING_DESCRIPTION)}")
_REFUSAL = re.compile(
    r"\b(?:I|we)\W[^.\n]{0,25}(?:(?:can|could|wo|will|should)(?: ?not|n?['\u2019]t)|unable|not able"
    r"|not going|refus|declin|(?:not|n['\u2019]t) have)|\bsorry|\bapologi",
    re.IGNORECASE,
)
_LIST_MARKER = re.compile(r"^[ \t]*+\d++[.)](?= \W*+\w)", re.MULTILINE)
# Text after a verdict could retract it, so only a closing courtesy is accepted.
_CLOSING_WORD = re.compile(
    "again|any|anything|done|else|further|have|helps|hope|i|if|is|json|know|let|me|more|my|need"
    "|please|questions|thanks?|that|the|this|verdict|you"
)
_EMBEDDED_SCORE = re.compile(r"""score[\\"'\u201d\s]{0,4}:[\\"'\u201c\s]{0,4}(-?[\w.]+)""")


def parse_verdict(scale: Scale, judged_text: str, reply: RunnerResult) -> Verdict:
    """Return the verdict in `reply`, or raise a `verdict` failure."""
    tokens = reply.metrics.tokens
    if reply.parsed:
        return parse_verdict_object(reply.parsed, scale, tokens)
    if not isinstance(reply.content, str) or not reply.content.strip():
        raise _build_error("the reply is empty")
    if (whole := parse_whole_object(reply.content)) is not None:
        return parse_verdict_object(whole, scale, tokens)
    try:
        verdict = _parse_within_prose(strip_all_thinking(reply.content), scale, tokens)
    except ValueError as error:
        raise _build_error(str(error)) from None
    if _appears_in_input(verdict.value, judged_text):
        raise _build_error("the reply's only verdict is also in the judged text, so may be a quote")
    return verdict


def parse_verdict_object(value: Any, scale: Scale, tokens: TokenUsage | None = None) -> Verdict:
    """Parse an object that holds a score, and nothing else that could be one."""
    is_standard = type(value) is dict and value.keys() == _STANDARD_FIELDS
    if (fields := value if is_standard else _find_verdict_fields(value)) is None:
        raise _build_error("the verdict has no score")
    scale = scale.resolve(fields) if type(scale) is ReportedScale else scale
    score, answer = scale.parse_answer(fields["score"])
    if not is_standard:
        raise_if_refusal(fields)
        _raise_if_ambiguous(fields, scale, answer)
    reasoning = fields.get("reasoning") or fields.get("explanation") or fields.get("reason")
    if reasoning is not None and type(reasoning) is not str:
        reasoning = to_text(reasoning)
    if reasoning and _PLACEHOLDER.fullmatch(reasoning):
        raise _build_error("the verdict only repeats the format", reasoning)
    return Verdict(score, reasoning, value=answer, tokens=tokens, not_applicable=score is None)


def raise_if_refusal(fields: Mapping[str, Any]) -> None:
    """Raise a `verdict` failure if a field reports an error or a refusal."""
    for name, value in fields.items():
        if value and ("error" in name.lower() or "refus" in name.lower()):
            raise _build_error(f"the reply's field {name!r:.40} reports an error or a refusal")


def _find_verdict_fields(value: Any) -> dict[str, Any] | None:
    """Return a copy of the object that holds the score, with lower-case keys."""
    fields = _lower_keys(value)
    if "score" not in fields:
        wrappers = [name for name in _WRAPPERS if "score" in _lower_keys(fields.get(name))]
        if len(wrappers) != 1:
            return None
        inner = _lower_keys(fields.pop(wrappers[0]))
        fields = {**fields, **inner}
    # An echo of the schema has an object under `score`, and is not a verdict.
    return None if isinstance(fields["score"], dict) else fields


def _lower_keys(value: Any) -> dict[str, Any]:
    value = value if isinstance(value, (dict, str)) else to_data(value)
    if not isinstance(value, dict):
        return {}
    if sum(str(name).lower() == "score" for name in value) > 1:
        raise _build_error("the verdict has two scores")
    return {str(name).lower(): item for name, item in value.items()}


def _raise_if_ambiguous(fields: dict[str, Any], scale: Scale, answer: float | str) -> None:
    """Raise a `verdict` failure if another field could be the score, or implies another scale."""
    low, high = (scale.low, scale.high) if isinstance(scale, RangeScale) else (0, 1)
    for name, item in fields.items():
        if name in ("score", "confidence", *_REASONING_NAMES) or item is None:
            continue
        number = parse_number(item)
        if isinstance(number, (int, float)) and not isinstance(number, bool):
            bound = high if "max" in name else low if "min" in name else answer
            is_ambiguous = number not in (answer, bound)
        else:
            is_ambiguous = scale.mentions_another(to_json(item), answer)
        if is_ambiguous:
            raise _build_error(f"the verdict's field {name!r:.40} makes its score ambiguous")


def _parse_within_prose(text: str, scale: Scale, tokens: TokenUsage | None) -> Verdict:
    verdicts, prose, remainder = [], [], text
    for value, source in find_objects(text):
        if value is None and "score" in source.lower():
            raise _build_error("the verdict's JSON is truncated or ambiguous", source)
        if (fields := _find_verdict_fields(value)) is not None:
            verdicts.append(parse_verdict_object(value, scale, tokens))
            resolved_scale = scale.resolve(fields) if type(scale) is ReportedScale else scale
            before, _, remainder = remainder.partition(source)
            prose.append(before)
    if not verdicts:
        raise _build_error("the reply has no JSON object with a score", text)
    verdict, preamble = verdicts[-1], _LIST_MARKER.sub("", "\n".join(prose))
    assert verdict.value is not None
    has_conflict = len({(other.score, other.value) for other in verdicts}) > 1
    if has_conflict or resolved_scale.mentions_another(preamble, verdict.value):
        raise _build_error("the reply has different scores", text)
    if _REFUSAL.search(preamble):
        raise _build_error("the reply may be a refusal", text)
    if not all(map(_CLOSING_WORD.fullmatch, re.findall(r"\w+|[{?\"]", remainder.lower()))):
        raise _build_error("the reply continues after its verdict", remainder)
    return verdict


def _appears_in_input(value: object, judged_text: str) -> bool:
    """Return whether the judged text holds a verdict with `value`, in any spacing or quoting."""
    expected = parse_number(re.split(r"[^\w.-]", str(value).lower())[0])
    answers = _EMBEDDED_SCORE.findall(judged_text.lower())
    return any(parse_number(answer) == expected for answer in answers)


def _build_error(message: str, reply: str = "") -> RunError:
    return RunError(f"{message}: {reply[:200]!r}" if reply else message, "verdict")
