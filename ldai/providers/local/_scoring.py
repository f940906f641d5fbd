"""Combines the features of all claims into one score, with fitted weights.

benchmarks/local_judge.py fits the weights and writes weights.json.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

# Many small risks must not add up to a failure, so only the highest few count.
_MAX_COUNTED_RISKS = 5
# The largest claim count in the training data. The length feature is clamped to it.
_MAX_CLAIM_COUNT = 16


@dataclass(frozen=True)
class Weights:
    """Two logistic layers: one for a claim, and one for the response.

    `state` weighs the model's hidden state, so it suits only the model whose `signature` this is.
    Weights with no signature leave the state out, and serve any other entailment model.
    """

    signature: str | None
    features: Mapping[str, float]
    state: Sequence[float]
    claim_bias: float
    response: Sequence[float]
    response_bias: float

    def compute_risk(self, features: Mapping[str, float], state: Sequence[float]) -> float:
        """Return the log-odds that a claim is unsupported."""
        return (
            self.claim_bias
            + sum(weight * features[name] for name, weight in self.features.items())
            + sum(weight * value for weight, value in zip(self.state, state, strict=False))
        )

    def compute_score(self, risks: Sequence[float]) -> float:
        """Return the score, from 0 to 1, of a response whose claims have these risks."""
        inputs = zip(self.response, compute_response_features(risks), strict=True)
        log_odds = self.response_bias + sum(weight * value for weight, value in inputs)
        return (1 + math.tanh(log_odds / 2)) / 2


def compute_response_features(risks: Sequence[float]) -> tuple[float, float]:
    """Return the inputs of the second layer: the worst claims' joint risk, and the length."""
    worst = sorted(risks, reverse=True)[:_MAX_COUNTED_RISKS]
    negative_log_likelihood = sum(math.log1p(math.exp(risk)) for risk in worst)
    return math.log(negative_log_likelihood), math.log(min(len(risks), _MAX_CLAIM_COUNT))


@cache
def load_weights(signature: str) -> Weights:
    """Return the weights that were fitted to this model, or else the general ones."""
    stored = json.loads(files(__package__).joinpath("weights.json").read_bytes())
    return Weights(**stored["fitted" if stored["fitted"]["signature"] == signature else "general"])
