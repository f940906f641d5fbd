"""Runs the entailment model. This is the only module that uses torch."""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

lazy import torch
lazy from transformers import AutoModelForSequenceClassification, AutoTokenizer
lazy from transformers.utils.logging import set_tqdm_hook

from ldai.errors import RunError, build_missing_extra_error
from ldai.providers.local import DEFAULT_MODEL
from ldai.providers.local._batching import Batcher

# The weights were fitted to this revision.
_DEFAULT_REVISION = "8e7e5af5983a0ddb1a5b45a38b129ab69e2258e8"
# On a CPU, larger batches lose more to padding than they save.
_BATCH_SIZE = 4
_MAX_TOKENS = 512
_MAX_CLAIM_TOKENS = 400
_STATE_LAYERS = (-3, -1)


@dataclass(frozen=True)
class EntailmentOutput:
    """The log-odds that the evidence entails a claim, and the mean hidden state of its tokens."""

    entailment: float
    state: Sequence[float]


@dataclass(frozen=True)
class _EncodedPair:
    inputs: dict[str, list[int]]
    claim_tokens: slice

    def __len__(self) -> int:
        return len(self.inputs["input_ids"])


class EntailmentModel:
    """An entailment (NLI) model that many threads can share.

    `signature` identifies its parameters, whatever name or directory they were loaded from.
    """

    def __init__(self, name: str) -> None:
        try:
            # bfloat16 is twice as fast on a CPU that has it, and far slower on one that does not.
            cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
            load_tokenizer = AutoTokenizer.from_pretrained
        except ImportError as error:
            raise build_missing_extra_error("local", "GroundednessRunner") from error
        self.precision = "bfloat16" if cpu.get("avx512_bf16") else "float32"
        revision = _DEFAULT_REVISION if name == DEFAULT_MODEL else "main"
        self._tokenizer = load_tokenizer(name, revision=revision)
        self._tokenizer.padding_side = "right"  # So that padding does not move a claim's tokens.
        # This hides the "Loading weights" bar. The Hub's download bar does not use the hook.
        previous_hook = set_tqdm_hook(
            lambda create_bar, args, options: create_bar(*args, **{**options, "disable": True})
        )
        try:
            self._network = AutoModelForSequenceClassification.from_pretrained(
                name, revision=revision, dtype=getattr(torch, self.precision)
            ).eval()
        finally:
            set_tqdm_hook(previous_hook)
        labels = {label.lower(): index for index, label in self._network.config.id2label.items()}
        if "entailment" not in labels or len(labels) < 2:
            raise ValueError(f"{name} is not an entailment model: its labels are {list(labels)}")
        self._entailment = labels.pop("entailment")
        self._other_labels = list(labels.values())
        self.signature = self._compute_signature()
        self._tokenizer_lock = threading.Lock()
        self._batcher = Batcher(self._predict_batch, _BATCH_SIZE)

    def predict(self, pairs: Sequence[tuple[str, str]]) -> list[EntailmentOutput]:
        """Run the model on each pair of evidence and claim."""
        return self._batcher.run([self._encode_pair(*pair) for pair in pairs])

    def _compute_signature(self) -> str:
        # Training changes every tensor, so their first values identify a model.
        digest = hashlib.sha256()
        for tensor in self._network.parameters():
            digest.update(repr(tensor.detach().flatten()[:64].bfloat16().tolist()).encode())
        return digest.hexdigest()[:16]

    def _encode_pair(self, *pair: str) -> _EncodedPair:
        # The tokenizer rejects a lone surrogate, such as half of a truncated emoji.
        evidence, claim = (text.encode(errors="replace").decode() for text in pair)
        with self._tokenizer_lock:
            if len(self._tokenizer(claim, verbose=False)["input_ids"]) > _MAX_CLAIM_TOKENS:
                raise RunError(
                    f"a sentence of the response is too long: over {_MAX_CLAIM_TOKENS} tokens"
                )
            encoded = self._tokenizer(
                evidence, claim, truncation="only_first", max_length=_MAX_TOKENS
            )
        indices = [index for index, part in enumerate(encoded.sequence_ids()) if part == 1] or [0]
        return _EncodedPair(dict(encoded), slice(indices[0], indices[-1] + 1))

    def _predict_batch(self, pairs: list[_EncodedPair]) -> list[EntailmentOutput]:
        with self._tokenizer_lock:
            inputs = self._tokenizer.pad([pair.inputs for pair in pairs], return_tensors="pt")
        with torch.inference_mode():
            output = self._network(**inputs, output_hidden_states=True)
            logits = output.logits.float()
            log_odds = logits[:, self._entailment] - logits[:, self._other_labels].logsumexp(-1)
            return [
                EntailmentOutput(
                    float(log_odds[row]), _compute_mean_state(output, row, pair.claim_tokens)
                )
                for row, pair in enumerate(pairs)
            ]


def _compute_mean_state(output: Any, row: int, tokens: slice) -> list[float]:
    # An encoder-decoder model reports its layers under other names, and needs no state.
    layers = getattr(output, "hidden_states", None) or ()
    if len(layers) < -min(_STATE_LAYERS):
        return []
    means = (layers[layer][row, tokens].float().mean(0) for layer in _STATE_LAYERS)
    return [value for mean in means for value in mean.tolist()]
