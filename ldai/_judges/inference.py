"""Infers the scale of a judge that declares none, without ever guessing a score's meaning.

A range is used only if the rubric states it beyond doubt; otherwise the model reports it.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from ldai._judges.grades import offers_letter_grades
from ldai._judges.scales import REPORTED_SCALE, UNIT_SCALE, RangeScale, Scale

_TAG = re.compile(r"\{\{[^{}]*+\}\}\}?")
_SENTENCE_END = re.compile(r"[.!?;]\s|\n")
_NUMBER = re.compile(r"(?:(?<![\w)])[-\u2212])?\d++(?:\.\d++)?")
# Numbers that are not digits: in words, in several languages, or supplied by a variable.
_SPELLED_NUMBER = re.compile(
    r"\b(?:three|four|five|six|seven|ten|hundred)[- ](?:point|star|level)"
    r"|\b(?:to|and|out of|bis|à|al?|sur|até|tot|до|из) "
    r"(?:five|seven|ten|(?:a |one )?hundred|fünf|zehn|cinq|dix|cinco|diez|dez|cinque|dieci|vijf"
    r"|tien|пяти|десяти)\b"
    r"|\b(?:zero|one|0|1) to (?:two|three|four|six|eight|nine)\b"
    r"|(?:\d\s?-|\d to|\d and|out of)\s?\0|\0(?: to |-)\0|\0[- ]point"
    r"|[五七十百](?:分|点|點|段階|星)|[一零][到至][三四五七十百]|балльн|\bpercent|\bstars\b|likert"
    # Points that add up
    r"|\b(?:another|additional|second|third) point\b|\bpoints? (?:for each|for every|per)\b"
)
_FRACTIONS_ALLOWED = re.compile(r"half[- ](?:point|star|step|mark)|decimal|fractional|\bfloat")

# These patterns are slow to compile, so `re` does that on first use.
_BOUND = r"(?<![\w.$])([-+]?\d{1,3}(?:\.0+)?)(?![\w]|[.,]\d)"
_DESCRIPTION = r"(?:\s?\([^()]{0,80}\)|\s?(?:=|,? (?:meaning|being|for|is)) [^\d.]{1,40}?)?"
_RANGE = rf"{_BOUND}{_DESCRIPTION},?\s?(?:to|and|through|bis|à|[-\u2013\u2014])\s?{_BOUND}"
# A range that is followed by any other word is a count, as in "1 to 3 sentences".
_CLAUSE_END = (
    r"(?=\s?(?:$|[^\w\s%-])| (?:points|stars|where|with|for|based|on|according|depending|how"
    r"|inclusive|whether|using|considering|reflecting|indicating|representing|only|by|against|in"
    r"|to|as|and|if)\b)"
)
_SCORING_WORD = (
    r"(?:\b(?:rate|ratings?|score|grade)|^how|^(?:respond with|output) an? (?:number|integer))\b"
)
_EXPLICIT_RANGE = (
    rf"\b(?:scale(?: of| from|:)?|skala von|échelle de) {_RANGE}"
    rf"|{_RANGE}(?: point)? (?:\w+ )?scale\b"
    rf"|^give (?:a )?{_RANGE} (?:points|(?:\w+ )?(?:rating|score))\b"
    rf"|^\W*(?:(?:evaluate|assess|rate|score) (?:the )?\w+"
    rf"|\w+(?:ncy|nce|ness|ity|acy)) \({_RANGE}\)"
    rf"|{_SCORING_WORD}(?: it| this| the (?:reply|response|answer))?(?: of)? {_RANGE}{_CLAUSE_END}"
)
_RANGE_AFTER_SCORING_WORD = rf"\b(?:from|between) {_RANGE}{_CLAUSE_END}"
_POINT_SCALE = rf"{_BOUND}[- ](?:point|star) (?:likert |rating )?scale"
_OUT_OF = rf"(?<!\d )\bout of {_BOUND}{_CLAUSE_END}"
# Such a clause describes the response, and not the score.
_CONDITION = re.compile(r"\b(?:if|whether|that|when|explains?)\b.*?(?=,|\bon a scale\b|$)", re.I)


@lru_cache(maxsize=1024)
def infer_scale(rubric: str) -> Scale:
    """Return the scale of a judge that declares none.

    Raises:
        ValueError: The rubric offers letters as grades, which need labels.
    """
    rubric = strip_markup(rubric)
    text = rubric.lower()
    numbers = {float(number.replace("\u2212", "-")) for number in _NUMBER.findall(text)}
    instructions = [_CONDITION.sub("", sentence) for sentence in _SENTENCE_END.split(rubric)]
    stating = instructions if numbers else ()
    ranges = {bounds for sentence in stating for bounds in _find_ranges(sentence.lower())}
    # "1 to 10, so out of 10" states one range.
    ranges -= {(None, high) for low, high in ranges if low is not None}
    if len(ranges) == 1:
        low, high = ranges.pop()
        bottom, top = int(float(low or 0)), int(float(high))
        if (bottom, top) == (0, 1):
            return UNIT_SCALE
        has_fractions = any(bottom < n < top and not n.is_integer() for n in numbers)
        is_continuous = "." in high or has_fractions or _FRACTIONS_ALLOWED.search(text)
        return RangeScale(bottom, top, 0 if is_continuous else 1)
    if not (ranges or numbers >= {0, 1}) and offers_letter_grades(rubric, instructions):
        raise ValueError(
            "the rubric offers lettered options or grades, so declare a scale with a score "
            'for each label, such as {"A": 1, "B": 0.5, "C": 0}, or state a range in numbers'
        )
    has_other_number = any(not 0 <= n <= 1 for n in numbers) or _SPELLED_NUMBER.search(text)
    return REPORTED_SCALE if has_other_number else UNIT_SCALE


def _find_ranges(sentence: str) -> Iterator[tuple[str | None, str]]:
    """Yield the bounds, as written, of each score range. "Out of 10" has no lower bound."""
    matches = list(re.finditer(_EXPLICIT_RANGE, sentence))
    yield from (("1", high) for high in re.findall(_POINT_SCALE, sentence) if float(high) > 1)
    if scoring_word := re.search(_SCORING_WORD, sentence):
        matches += re.finditer(_RANGE_AFTER_SCORING_WORD, sentence[scoring_word.end() :])
        yield from ((None, high) for high in re.findall(_OUT_OF, sentence) if float(high) >= 1)
    for match in matches:
        low, high = sorted(filter(None, match.groups()), key=float)
        if float(low) <= 1 and float(low) < float(high) <= 100:
            yield low, high


def strip_markup(rubric: str) -> str:
    """Remove emphasis, and replace each template tag with a NUL."""
    return _TAG.sub("\0", rubric).replace("**", "")
