"""The runner that checks each claim of a response against its source."""

import hashlib
import json
import re
import threading
from collections.abc import Sequence
from functools import lru_cache
from os import PathLike, fspath

from ldai._configs.config import AIConfig
from ldai._messages.sample import Sample
from ldai._messages.sections import OMIT_MEDIA_HINT
from ldai._messages.types import Message, iter_media
from ldai._runners.runner import ChatRequest, ChatRunner
from ldai.errors import RunError
from ldai.models import LDAIMetrics, ModelRef, RunnerResult
from ldai.providers.local import DEFAULT_MODEL
from ldai.providers.local._claims import extract_claims
from ldai.providers.local._features import compute_features
from ldai.providers.local._model import EntailmentModel
from ldai.providers.local._scoring import load_weights
from ldai.providers.local._source import Evidence, Source
from ldai.providers.local._text import check_english, load_language_identifier

MAX_SOURCE_CHARACTERS = 1_000_000
MAX_RESPONSE_CHARACTERS = 100_000
MAX_CLAIMS = 500

# Increment this with any code change that affects scores, so that stored ones are not reused.
_ALGORITHM_VERSION = 3
_MAX_QUOTED_CLAIMS = 5
_MAX_QUOTE_LENGTH = 300
_YES_OR_NO = re.compile(r"\W*(?:yes|no)\W*", re.IGNORECASE)

_load_lock = threading.Lock()
_load_model = lru_cache(maxsize=4)(EntailmentModel)


class GroundednessRunner(ChatRunner):
    """Scores whether a response is supported by its documents, or else by its input.

    It measures only groundedness, in English, and does not read the judge's rubric. A score below
    0.5 means that a claim is probably unsupported, and the reasoning quotes that claim.

    Args:
        model: The name or directory of an entailment (NLI) model. It is loaded here, once per
            process.

    Raises:
        ImportError: The `local` extra is not installed.
        ValueError: The model has no `entailment` label.

    Example:
        judge = ai.create_judge("groundedness", context, runner=GroundednessRunner())
        result = judge.evaluate(question, answer, documents=passages)
    """

    reads_prompt = False
    runs_on_any_loop = True

    def __init__(self, model: str | PathLike[str] | AIConfig = DEFAULT_MODEL) -> None:
        # As a factory, the class receives a config, and a flag must not select what is loaded.
        name = DEFAULT_MODEL if isinstance(model, AIConfig) else fspath(model)
        self.served_by = ModelRef(name, "local")
        with _load_lock:
            self._model = _load_model(name)
            load_language_identifier()
        self._weights = load_weights(self._model.signature)

    def fingerprint(self) -> str:
        """Return text that changes whenever this runner's scores could."""
        model, weights = self._model, hashlib.sha256(repr(self._weights).encode()).hexdigest()[:16]
        return f"groundedness {_ALGORITHM_VERSION} {model.signature} {model.precision} {weights}"

    def run_chat(self, request: ChatRequest) -> RunnerResult:
        """Score `request.sample`.

        Args:
            request: A judge's request for one response.

        Returns:
            A verdict with a score from 0 to 1.

        Raises:
            RunError: The request has no sample, or the sample is one that this judge cannot score.
        """
        source, claims = _parse_sample(_get_sample(request))
        if claims:
            score, reasoning = self._score_claims(source, claims)
        else:
            score, reasoning = 1.0, "The response makes no claim that needs support."
        verdict = {"reasoning": reasoning, "score": score}
        return RunnerResult(json.dumps(verdict), LDAIMetrics(success=True), parsed=verdict)

    def _score_claims(self, source: Source, claims: list[str]) -> tuple[float, str]:
        evidence = [source.find_evidence(claim) for claim in claims]
        pairs = [(item.text, claim) for item, claim in zip(evidence, claims, strict=True)]
        check_english("\n".join(dict.fromkeys(item.text for item in evidence)), "source")
        risks = [
            self._weights.compute_risk(
                compute_features(claim, text, source, output.entailment), output.state
            )
            for (text, claim), output in zip(pairs, self._model.predict(pairs), strict=True)
        ]
        score = round(self._weights.compute_score(risks), 4)
        return score, _format_reasoning(score, claims, evidence, risks)


def _get_sample(request: ChatRequest) -> Sample:
    """Return the sample of a request that this judge supports, or raise `RunError`."""
    if request.sample is None or request.is_comparison:
        raise RunError(
            "the local judge scores one response through Judge.evaluate(); "
            "it cannot compare two responses or answer a prompt"
        )
    scale = (request.output_type or {}).get("properties", {}).get("score", {})
    if "enum" in scale or scale.get("type", "number") != "number":
        message = "the local judge scores from 0 to 1, so its judge cannot have another scale"
        raise RunError(message, "config")
    if any(iter_media(message for message in request.messages if isinstance(message, Message))):
        raise RunError(f"the local judge cannot read images or PDFs{OMIT_MEDIA_HINT}", "config")
    return request.sample


def _parse_sample(sample: Sample) -> tuple[Source, list[str]]:
    """Return the sample's source and claims, or raise `RunError` if it cannot be scored."""
    documents = sample.documents if sample.has_documents else (sample.input,)
    _check_length("source", sum(map(len, documents)), MAX_SOURCE_CHARACTERS, "characters")
    _check_length("response", len(sample.output), MAX_RESPONSE_CHARACTERS, "characters")
    # With `documents=[]`, nothing was retrieved, so every claim is unsupported.
    source = Source(documents or ["No documents were retrieved."])
    if not source.passages or not any(map(str.isalnum, sample.output)):
        raise RunError("groundedness needs both a response and a source: documents, or an input")
    check_english(sample.output, "response")
    claims = extract_claims(sample.output)
    _check_length("response", len(claims), MAX_CLAIMS, "sentences")
    statements = [claim for claim in claims if not _YES_OR_NO.fullmatch(claim)]
    if claims and not statements:
        raise RunError("the local judge cannot check a bare yes or no: it needs a statement")
    return source, statements


def _check_length(name: str, length: int, limit: int, unit: str) -> None:
    if length > limit:
        raise RunError(f"the {name} is too long: {length:,} is over {limit:,} {unit}")


def _format_reasoning(
    score: float, claims: Sequence[str], evidence: Sequence[Evidence], risks: Sequence[float]
) -> str:
    """Quote the riskiest claim and, if the response fails, the others that are probably false."""
    riskiest, *others = sorted(range(len(claims)), key=lambda index: -risks[index])
    if score >= 0.5:
        label, indices = "Least certain", [riskiest]
        lines = [f"The source supports the response. Claims checked: {len(claims)}."]
    else:
        label = "Unsupported"
        indices = [riskiest, *(index for index in others if risks[index] > 0)]
        lines = [f"The source does not seem to support {len(indices)} of {len(claims)} claims."]
    for index in indices[:_MAX_QUOTED_CLAIMS]:
        nearest = evidence[index].nearest
        lines += [
            f"{label}: {_format_quotation(claims[index])}",
            f"  Nearest evidence: {_format_quotation(nearest) if nearest else 'none'}",
        ]
    return "\n".join(lines)


def _format_quotation(text: str) -> str:
    return f'"{text}"' if len(text) <= _MAX_QUOTE_LENGTH else f'"{text[:_MAX_QUOTE_LENGTH]}..."'
