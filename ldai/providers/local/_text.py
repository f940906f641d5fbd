"""Checks that text is English, and splits it into sentences and normalized terms."""

import math
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

lazy from py3langid.langid import MODEL_FILE, LanguageIdentifier

from ldai.errors import RunError, build_missing_extra_error

# Names and short phrases have no clear language, so both conditions must hold to reject a text.
_MIN_OTHER_LANGUAGE_PROBABILITY = 0.5
_MAX_ENGLISH_PROBABILITY = 0.01
_MAX_IDENTIFIED_CHARACTERS = 10_000

_STOP_WORDS_TEXT = """
    a about after all also am an and any are as at be because been before being between both but by
    can could did do does during each for from had has have having he her here him his how however i
    if in into is it its just may me might more most my of on one or other our out over own s she
    should so some such t than that the their them then there these they this those through to too
    up us very was we were what when where which while who whom why will with would you your
"""
_STOP_WORDS = frozenset(_STOP_WORDS_TEXT.split())
_NUMBER_WORDS = "two three four five six seven eight nine ten eleven twelve"
_NUMBERS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split(), 2)}
_WORD = re.compile(
    r"(?P<hour>\d{1,2})(?::(?P<minute>\d\d))? ?(?P<half>[ap])\.?m\b"
    r"|\d+(?:,\d{3})*(?:\.\d+)?"
    r"|[^\W\d_]+",
    re.IGNORECASE,
)
_SUFFIX = re.compile(r"(?<=...)(?:ing|ed|ly|ies|es|s|e|y)$")
_STEM_LENGTH = 6

_SENTENCE_END = re.compile(r"""[.!?]["'\u201d\u2019)\]]*\s+|[\u3002\uff01\uff1f]""")
_ABBREVIATION = re.compile(
    r"\b(?:[A-Z]|[a-z]\.[a-z]|Mr|Mrs|Ms|Dr|Prof|St|Jr|Sr|Lt|Gen|Gov|Sen|Rep|Sgt|Col|Capt|Rev|Mt|No"
    r"|vs|approx|Jan|Feb|Aug|Sept|Oct|Nov|Dec)$"
)
_LINE_MARKER = re.compile(r"^\s*(?:[-*+>]\s+|\u2022\s*|#+\s+|\d{1,3}[.)]\s+)+")


@cache
def load_language_identifier() -> Any:
    """Return the language classifier, which takes about half a second to load."""
    try:
        return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    except ImportError as error:
        raise build_missing_extra_error("local", "GroundednessRunner") from error


def check_english(text: str, name: str) -> None:
    """Raise `RunError` if `text`, which the message calls `name`, is in another language."""
    text = text[:_MAX_IDENTIFIED_CHARACTERS].encode(errors="replace").decode()
    ranking = load_language_identifier().rank(text)
    language, probability = ranking[0]
    characters = [character for character in text if character.isalnum()]
    is_other_script = sum(map(str.isascii, characters)) < len(characters) / 2
    is_other_language = (
        probability > _MIN_OTHER_LANGUAGE_PROBABILITY
        and dict(ranking)["en"] < _MAX_ENGLISH_PROBABILITY
        and language != "zxx"  # The code for text with no linguistic content.
    )
    if is_other_script or is_other_language:
        raise RunError(
            f"the local judge reads English only, but the {name}'s language is {language!r}"
        )


def split_sentences(text: str, max_words: int) -> Iterator[str]:
    """Yield the sentences, without Markdown's markers. A longer one is split into equal parts."""
    for line in text.splitlines():
        for sentence in _split_line(_LINE_MARKER.sub("", line).replace("**", "")):
            if any(character.isalnum() for character in sentence):
                words = sentence.split()
                size = math.ceil(len(words) / math.ceil(len(words) / max_words))
                for start in range(0, len(words), size):
                    yield " ".join(words[start : start + size])


def _split_line(line: str) -> Iterator[str]:
    start = 0
    for end in _SENTENCE_END.finditer(line):
        if end[0][0] == "." and _ABBREVIATION.search(line, max(0, end.start() - 8), end.start()):
            continue
        yield line[start : end.end()]
        start = end.end()
    yield line[start:]


def extract_terms(text: str) -> list[str]:
    """Return the stems of the content words, with numbers and times in one notation.

    "Closes at 5:30 pm" and "closing 17:30" both give ["clos", "17", "30"].
    """
    terms = []
    for match in _WORD.finditer(text):
        word = match[0].casefold()
        if match["half"]:
            terms.append(str(int(match["hour"]) % 12 + (12 if match["half"] in "pP" else 0)))
            if minute := (match["minute"] or "").lstrip("0"):
                terms.append(minute)
        elif word[0].isdigit():
            number = word.rstrip("0").rstrip(".") if "." in word else word
            terms.append(number.replace(",", "").lstrip("0") or "0")
        elif word not in _STOP_WORDS:
            terms.append(_NUMBERS.get(word) or _SUFFIX.sub("", word)[:_STEM_LENGTH])
    return terms
