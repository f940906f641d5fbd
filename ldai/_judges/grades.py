"""Detects a rubric that asks for a letter grade, and gives no number for it.

The model would invent each grade's score, so such a judge is rejected until it declares labels.
"""

import re

_OPTION = r"(?m)\(([AB])\)|^\W{0,4}([AB])[.):]"
_LETTER = r"""["']?\b[A-F]\b[+-]?["']?(?: ?\([^()]{0,40}\))?"""
_LETTER_GRADES = (
    r"(?i:letter[- ]grade|grade letter)"
    r"|(?:(?i:\b(?:from|between|scale|scale of|grades?|grade of|rate|rating|it|this|response|reply"
    r"|answer|with|an?|von|de|da|van|от|note|nota)|从|[:(])\W{0,2}|^)"
    rf"{_LETTER} ?(?:to|and|through|bis|à|al?|até|tot|до|[-\u2013\u2014~]) ?(?![AB]\b){_LETTER}"
    r"|(?<![A-Za-z])A ?(?:到|至|から|~|〜) ?[C-F](?![A-Za-z])"
    rf"|{_LETTER}(?: ?[,/] ?{_LETTER}){{3}}"
)
_NUMBERED_LETTER = r"\b[A-F]\b[+-]? ?(?:[=:(]|is|->|\u2192) ?\d|\d ?(?:[=:(]|for(?: an?)?) ?[A-F]\b"
_GRADING_WORD = r"(?i)grad|\brat(?:e|ing)\b|scale|scor|\bnot[ae]|bewert|califi|оцен|评|評"


def offers_letter_grades(rubric: str, instructions: list[str]) -> bool:
    """Return whether the rubric has lettered options or grades, such as "from A to F".

    Args:
        rubric: The rubric, in its own letter case.
        instructions: Its sentences, without the clauses that describe the response.
    """
    if {"".join(groups) for groups in re.findall(_OPTION, rubric)} == {"A", "B"}:
        return not re.search(rf"{_NUMBERED_LETTER}|\band \([B-F]\) \w", rubric)
    return any(
        re.search(_GRADING_WORD, sentence) and re.search(_LETTER_GRADES, sentence)
        for sentence in instructions
    ) and not re.search(_NUMBERED_LETTER, rubric)
