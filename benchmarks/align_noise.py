"""How often `ldai align` claims an improvement, with simulated judges and labels.

    python benchmarks/align_noise.py [RUNS]

The splits, candidates, `gepa` search, threshold fitting, selection and test are the real ones. Only
the model calls are simulated: three models, whose every rubric gives its own random scores.
"""

import math
import random
import sys
from pathlib import Path

from ldai.batch import Row
from ldai.batch._align.candidates import JudgeFlag
from ldai.batch._align.limits import Budget, Usage
from ldai.batch._align.run import AlignmentRun
from ldai.batch._align.scoring import CandidateScorer, RowScore
from ldai.batch._align.splits import LabelledRow, split_rows
from ldai.batch._runner.prices import LIST_PRICES
from ldai.errors import DataError
from ldai.providers import Providers
from ldai.testing import judge_flag

MODELS = ["openai:gpt-6-luna", "openai:gpt-6.1-terra", "anthropic:claude-sonnet-5"]
SCENARIOS = {
    "Noise, 30 rows": {"row_count": 30},
    "Noise, 100 rows": {"row_count": 100},
    "Noise, 100 rows, 85% good": {"row_count": 100, "good_rate": 0.85},
    "Noise, 40 rows, the original passes all": {"row_count": 40, "accuracies": (None, 0.5, 0.5)},
    "Noise, 300 rows in clusters of 5": {"row_count": 300, "cluster_size": 5},
    "Real gain, 100 rows": {"row_count": 100, "accuracies": (0.7, 0.7, 0.95)},
    "Real gain, 300 rows": {"row_count": 300, "accuracies": (0.7, 0.7, 0.95)},
}


class SimulatedScorer(CandidateScorer):
    """A model's verdict matches the label with its accuracy. A cluster's rows share one score."""

    def score_rows(self, candidate, rows):
        index, rubric = MODELS.index(candidate.model), f"{self.seed} {candidate!r}"
        results = []
        for row in rows:
            generator = random.Random(rubric + row.cluster)
            accuracy = self.accuracies[index]
            passes = accuracy is None or row.is_good == (generator.random() < accuracy)
            score = (passes + generator.random()) / 2
            results.append(RowScore(score, "", (index + 1) / 1000, 100))
        return results

    def complete_prompt(self, model, prompt):
        generator = random.Random(prompt)
        return f"Is it right? Consider {''.join(generator.choices('abcdefg', k=9))}."

    def validate_rows(self, candidate, rows):
        pass

    def estimate_usage(self, candidate, rows):
        return Usage()


def simulate_run(seed, row_count, good_rate=0.5, cluster_size=1, accuracies=(0.5, 0.5, 0.5)):
    """Return whether the run claims an improvement, or `None` if it refuses the labels."""
    rows = []
    for number in range(row_count):
        cluster = str(number // cluster_size)
        is_good = random.Random(f"{seed} {cluster}").random() < good_rate
        rows.append(LabelledRow(Row(f"q{number}", "a"), str(number), is_good, (), cluster))
    try:
        splits = split_rows(rows, seed)
    except DataError:
        return None
    flag = JudgeFlag("accuracy", judge_flag(provider="openai", model="gpt-6-luna"))
    scorer = SimulatedScorer(
        flag, Providers(), Path(), LIST_PRICES, Budget(Usage(math.inf, math.inf))
    )
    scorer.seed, scorer.accuracies = seed, accuracies
    return AlignmentRun(scorer, splits, MODELS, rewrite_count=4, seed=seed).run().improved


def main(run_count=500):
    for name, scenario in SCENARIOS.items():
        outcomes = [simulate_run(seed, **scenario) for seed in range(int(run_count))]
        claim_count, total = outcomes.count(True), len(outcomes) - outcomes.count(None)
        print(
            f"{name}: improved in {claim_count} of {total} ({claim_count / total:.1%})", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
