"""Computes a claim's features: the entailment score, and its term overlap with the source."""

import math
import re
from itertools import groupby, pairwise

from ldai.providers.local._claims import split_clauses
from ldai.providers.local._source import Source
from ldai.providers.local._text import extract_terms

_NAME = re.compile(r"(?<=\s)[A-Z]\w+")
_QUOTATION = re.compile(r'"[^"]*"')
_FIRST_PERSON = re.compile(r"\b(?:i|my|me)\b", re.IGNORECASE)
_NEGATION = re.compile(
    r"\b(?:no|not|never|without|nor|neither|none|lacks?|cannot|unavailable|false)\b|n['\u2019]t\b",
    re.IGNORECASE,
)
_UNCERTAINTY = re.compile(
    r"\b(?:unknown|unclear|information|specif\w+|unspecified|mention\w*|known|listed)\b",
    re.IGNORECASE,
)


def compute_features(
    claim: str, evidence: str, source: Source, entailment: float
) -> dict[str, float]:
    """Return the inputs of the fitted layer. `entailment` is the model's log-odds."""
    words = extract_terms(claim)
    word_count = max(len(words), 1)
    in_evidence = set(extract_terms(evidence))
    new = [word for word in words if not source.has_term(word)]
    uncovered = [word for word in words if word not in in_evidence]
    new_names = [
        name for name in extract_terms(" ".join(_NAME.findall(claim))) if not source.has_term(name)
    ]
    new_runs = [len(list(run)) for known, run in groupby(words, source.has_term) if not known]
    new_pairs = [pair for pair in pairwise(words) if pair not in source.term_pairs]
    null, contradicted, confirmed = _count_boolean_mentions(claim, source)
    length = math.log1p(len(words))
    scaled_entailment = entailment / 3  # About the range of the other features.
    return {
        "entailment": scaled_entailment,
        # The model is most reliable on a short claim whose words are all in the evidence.
        "entailment_by_coverage": scaled_entailment * (1 - len(uncovered) / word_count),
        "entailment_by_length": scaled_entailment * (length - 2),
        "entailment_if_structured": scaled_entailment * source.is_structured,
        "structured": source.is_structured,
        "length": length,
        "lead_in": claim.endswith(":"),
        "first_person": bool(_FIRST_PERSON.search(_QUOTATION.sub("", claim))),
        "new_word_share": len(new) / word_count,
        "new_words": math.log1p(len(new)),
        "longest_new_run": math.log1p(max(new_runs, default=0)),
        "new_pair_share": len(new_pairs) / max(len(words) - 1, 1),
        "new_numbers": min(2, sum(word[0].isdigit() for word in new)),
        "new_names": min(2, len(new_names)),
        "uncovered_share": len(uncovered) / word_count,
        "uncovered_numbers": min(2, sum(word[0].isdigit() for word in uncovered)),
        "best_passage_share": source.count_max_overlap(set(words)) / max(len(set(words)), 1),
        "any_null_flag": min(null, 1),
        "null_flags": min(null, 3),
        "any_contradicted_flag": min(contradicted, 1),
        "contradicted_flags": min(contradicted, 3),
        "any_confirmed_flag": min(confirmed, 1),
    }


def _count_boolean_mentions(claim: str, source: Source) -> tuple[int, int, int]:
    """Count the null fields that `claim` asserts, and those that it contradicts and confirms."""
    null = contradicted = confirmed = 0
    for clause in split_clauses(claim):
        words = re.findall(r"\w+", clause.lower())
        names = {*extract_terms(clause), *words, *map("".join, pairwise(words))}
        is_negated = bool(_NEGATION.search(clause))
        for field in source.boolean_fields:
            if field.names.isdisjoint(names):
                continue
            if field.value is None:
                null += not _UNCERTAINTY.search(clause)
            elif field.value == is_negated:
                contradicted += 1
            else:
                confirmed += 1
    return null, contradicted, confirmed
