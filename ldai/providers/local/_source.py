"""Indexes the source text, and finds the evidence for a claim in it."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from ldai.providers.local._text import extract_terms, split_sentences

# Entailment models are trained on short premises: more evidence is slower and no more accurate.
_MAX_EVIDENCE_WORDS = 90
_MAX_EVIDENCE_PASSAGES = 8
_MAX_PASSAGE_WORDS = 50
_MAX_RECORD_WORDS = 30
_ADJACENCY_WEIGHT = 0.3
_COVERED_DISCOUNT = 0.25
_YES_OR_NO = {"yes": True, "no": False, "none": False}


@dataclass(frozen=True)
class Evidence:
    """The passages to check a claim against, joined, and the one that matches it best."""

    text: str
    nearest: str | None


@dataclass(frozen=True)
class BooleanField:
    """A JSON field that is true, false or null, and the terms that can refer to it in a claim."""

    names: frozenset[str]
    value: bool | None


class Source:
    """The documents as short passages: sentences of prose, and fields of JSON."""

    def __init__(self, documents: Iterable[str]) -> None:
        self.is_structured = False
        self._terms: dict[str, set[str]] = {}
        self._boolean_values: dict[str, set[bool | None]] = defaultdict(set)
        for document in documents:
            self._add_document(document)
        self.passages = list(self._terms)
        self._lengths = [len(passage.split()) for passage in self.passages]
        self._inverted_index: dict[str, list[int]] = {}
        for index, passage in enumerate(self.passages):
            for term in self._terms[passage]:
                self._inverted_index.setdefault(term, []).append(index)
        self.term_pairs = set(pairwise(extract_terms(" ".join(self.passages))))
        # A key whose value differs between records has no single truth value.
        self.boolean_fields = [
            _build_boolean_field(key, *values)
            for key, values in self._boolean_values.items()
            if len(values) == 1
        ]

    def has_term(self, term: str) -> bool:
        """Return whether the term occurs anywhere in the source."""
        return term in self._inverted_index

    def count_max_overlap(self, terms: set[str]) -> int:
        """Return the largest number of `terms` that one passage contains."""
        return max(len(terms & passage_terms) for passage_terms in self._terms.values())

    def find_evidence(self, claim: str) -> Evidence:
        """Choose passages that together cover the claim's rare words."""
        weights = {
            term: math.log(1 + len(self.passages) / len(self._inverted_index[term]))
            for term in extract_terms(claim)
            if self.has_term(term)
        }
        selected: list[int] = []
        remaining_words = _MAX_EVIDENCE_WORDS
        while len(selected) < _MAX_EVIDENCE_PASSAGES:
            best = self._select_passage(weights, selected, remaining_words)
            if best is None:
                break
            selected.append(best)
            remaining_words -= self._lengths[best]
            for term in self._terms[self.passages[best]] & weights.keys():
                weights[term] *= _COVERED_DISCOUNT
        nearest = self.passages[selected[0]] if selected else None
        if sum(self._lengths) <= _MAX_EVIDENCE_WORDS:
            return Evidence(" ".join(self.passages), nearest)
        return Evidence(
            " ".join(self.passages[index] for index in sorted(selected or [0])), nearest
        )

    def _select_passage(
        self, weights: dict[str, float], selected: list[int], remaining_words: int
    ) -> int | None:
        gains: dict[int, float] = defaultdict(float)
        for term, weight in weights.items():
            for index in self._inverted_index[term]:
                gains[index] += weight
        # An adjacent sentence often resolves a pronoun.
        for index in selected:
            for neighbour in (index - 1, index + 1):
                if 0 <= neighbour < len(self.passages):
                    gains[neighbour] += _ADJACENCY_WEIGHT
        return max(
            (
                index
                for index in gains
                if index not in selected and self._lengths[index] <= remaining_words
            ),
            key=lambda index: (gains[index] / (self._lengths[index] + 10) ** 0.25, -index),
            default=None,
        )

    def _add_document(self, document: str) -> None:
        if (fields := _parse_json_fields(document)) is not None:
            self.is_structured = True
            for path, value in fields:
                self._add_field(path, value)
        elif len(lines := document.splitlines()) > 1:
            # JSON Lines, or a tool's result within a conversation.
            for line in lines:
                self._add_document(line)
        else:
            for passage in split_sentences(document, _MAX_PASSAGE_WORDS):
                self._terms.setdefault(passage, set(extract_terms(passage)))

    def _add_field(self, path: tuple[str, ...], value: object) -> None:
        for index, passage in enumerate(split_sentences(_format_value(value), _MAX_PASSAGE_WORDS)):
            names: set[str] = set()
            if path and index == 0:
                label = " ".join(map(_format_key, path[-2:]))
                passage = f"{label}: {passage}{'' if passage[-1] in '.!?' else '.'}"
                # A claim may write the key "TakeOut" as "take out" or as "takeout".
                words = _split_key(path[-1])
                names = set(extract_terms(" ".join([*words, *map("".join, pairwise(words))])))
            self._terms.setdefault(passage, names.union(extract_terms(passage)))
        if path and (value is None or _format_value(value).lower() in _YES_OR_NO):
            self._boolean_values[path[-1]].add(_YES_OR_NO.get(_format_value(value).lower()))


def _parse_json_fields(text: str) -> list[tuple[tuple[str, ...], object]] | None:
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        return list(_iter_fields(json.loads(text), ()))
    except ValueError, RecursionError:
        return None


def _iter_fields(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _iter_fields(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            record = _format_record(item)
            yield from [(path, record)] if record else _iter_fields(item, path)
    else:
        yield path, value


def _format_record(item: object) -> str | None:
    """Format a small record as one passage, so that a price stays with its product."""
    if not isinstance(item, dict) or any(isinstance(value, dict) for value in item.values()):
        return None
    record = ", ".join(f"{_format_key(key)}: {_format_value(value)}" for key, value in item.items())
    is_one_passage = len(list(split_sentences(record, _MAX_RECORD_WORDS))) == 1
    return record if is_one_passage else None


def _format_value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "not known" if value is None else str(value)


def _format_key(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z]{2})|_", " ", key)


def _split_key(key: str) -> list[str]:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", key).split()


def _build_boolean_field(key: str, value: bool | None) -> BooleanField:
    words = _split_key(key)
    return BooleanField(
        frozenset([*extract_terms("".join(words[-1:])), "".join(words[-2:]).lower()]), value
    )
