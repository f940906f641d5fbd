"""Fits, measures and times the local judge. It needs the `local` extra and scikit-learn.

    python benchmarks/local_judge.py time      # Seconds a row, through the public API.
    python benchmarks/local_judge.py validate  # Cross-validation on the fitting sources.
    python benchmarks/local_judge.py fit       # Rewrites the package's weights.json.
    python benchmarks/local_judge.py measure   # The package's weights, on the held-out sources.

LDAI_TEST_DATA names the data directory; docs/local-judge.md describes it. The model's outputs are
cached in .cache/, so only the first run is slow. Tune with `validate`, and run `measure` last.
"""

import argparse
import csv
import hashlib
import json
import os
import re
import sqlite3
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import cohen_kappa_score, roc_auc_score

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from ldai.providers.local import DEFAULT_MODEL, GroundednessRunner  # noqa: E402
from ldai.providers.local._claims import extract_claims  # noqa: E402
from ldai.providers.local._features import compute_features  # noqa: E402
from ldai.providers.local._model import EntailmentModel  # noqa: E402
from ldai.providers.local._scoring import Weights, compute_response_features, load_weights  # noqa: E402
from ldai.providers.local._source import Source  # noqa: E402
from ldai.testing import Kit, judge_flag  # noqa: E402

RAG_TASKS = ("qa", "summary", "data2txt")
FOLDS = 5
# The hidden state has 1,536 numbers. Shrinking them holds their weights back more than the rest.
STATE_SCALE = 0.02
# Most replies in production are good, so failing a good one counts for a little more.
GOOD_WEIGHT = 1.2


@dataclass
class Claim:
    features: dict[str, float]
    state: np.ndarray
    unsupported: bool


@dataclass
class LabelledRow:
    task: str
    source_id: str
    input: str
    output: str
    good: bool
    spans: list | None  # The unsupported characters; None if only the whole reply has a label.
    claims: list[Claim] = field(default_factory=list)

    @property
    def source_hash(self):
        """A number that is random, but the same for all rows of one source."""
        return int(hashlib.sha256(self.source_id.encode()).hexdigest(), 16)

    @property
    def held_out(self):
        return self.task != "cases" and self.source_hash % 3 == 0

    @property
    def fold(self):
        return self.source_hash // 3 % FOLDS


def load_public_rows(directory):
    for task in RAG_TASKS:
        with (directory / "ragtruth" / f"{task}.jsonl").open(encoding="utf-8") as file:
            for row in map(json.loads, file):
                texts = row["source_id"], row["input"], row["output"]
                yield LabelledRow(task, *texts, row["label"] == 1, row["unsupported_spans"])
    with (directory / "begin-wow" / "begin_dev_wow.tsv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
            good = row["begin_label"].strip() == "Fully attributable"
            yield LabelledRow(
                "begin", row["knowledge"], row["knowledge"], row["response"], good, None
            )


def load_case_rows():
    """Yield the project's own model-labelled claims, each alone and after supported ones.

    The public sets hold few flat contradictions. Fitted without these, the judge lets them pass.
    """
    cases = json.loads(Path(__file__).with_name("local_judge_cases.json").read_bytes())
    for number, case in enumerate(cases):
        supported = case["supported"]
        for good, bad in zip(supported, case["unsupported"], strict=True):
            others = "".join(f"{claim} " for claim in supported if claim != good)
            for start in ("", others):
                source = "cases", f"c{number}", case["source"]
                yield LabelledRow(*source, start + good, True, [])
                yield LabelledRow(*source, start + bad, False, [[len(start), len(start + bad)]])


def is_marked(row, claim):
    """Return whether the claim overlaps a span that is labelled as unsupported."""
    if row.spans is None:
        return not row.good
    words = map(re.escape, claim.split())
    match = re.search(r"(?:[\s*]|\[[\d, ]+\])+".join(words), row.output)
    return bool(match) and any(
        min(match.end(), end) - max(match.start(), start) > 1 for start, end in row.spans
    )


def add_claims(rows, model):
    """Fill in each row's claims, asking the model only about pairs that it has not read before."""
    (ROOT / ".cache").mkdir(exist_ok=True)
    cache = sqlite3.connect(ROOT / ".cache" / f"readings-{model.signature}-{model.precision}.db")
    cache.execute("CREATE TABLE IF NOT EXISTS readings (pair TEXT PRIMARY KEY, numbers BLOB)")

    def load_output(pair):
        query = "SELECT numbers FROM readings WHERE pair = ?"
        return cache.execute(query, [json.dumps(pair)]).fetchone()

    for index, row in enumerate(rows):
        source = Source([row.input])
        pairs = [(source.find_evidence(claim).text, claim) for claim in extract_claims(row.output)]
        if missing := [pair for pair in pairs if not load_output(pair)]:
            print(f"Reading row {index + 1} of {len(rows)}", end="\r", file=sys.stderr)
            with cache:
                for pair, output in zip(missing, model.predict(missing), strict=True):
                    numbers = np.float32([output.entailment, *output.state]).tobytes()
                    cache.execute(
                        "REPLACE INTO readings VALUES (?, ?)", [json.dumps(pair), numbers]
                    )
        for evidence, claim in pairs:
            numbers = np.frombuffer(load_output((evidence, claim))[0], np.float32)
            features = compute_features(claim, evidence, source, float(numbers[0]))
            row.claims.append(Claim(features, numbers[1:], is_marked(row, claim)))
    cache.close()


def compute_sample_weights(rows):
    """Weigh good and bad replies of each task equally, so that no task's base rate is learnt."""
    sizes = Counter((row.task, row.good) for row in rows)
    return np.array([len(rows) / len(sizes) / sizes[row.task, row.good] for row in rows])


def fit_claim_layer(rows, signature):
    claims = [claim for row in rows for claim in row.claims]
    names = list(claims[0].features)
    state = np.array([claim.state if signature else [] for claim in claims], float)
    mean, scale = state.mean(0), STATE_SCALE / state.std(0)
    layer = LogisticRegression(max_iter=1000).fit(
        np.c_[[list(claim.features.values()) for claim in claims], (state - mean) * scale],
        [claim.unsupported for claim in claims],
        np.repeat(compute_sample_weights(rows), [len(row.claims) for row in rows]),
    )
    named, of_state = np.split(layer.coef_[0], [len(names)])
    of_state = (of_state * scale).round(6)
    bias = round(layer.intercept_[0] - of_state @ mean, 4)
    named = dict(zip(names, named.round(4).tolist(), strict=True))
    return Weights(signature, named, of_state.tolist(), bias, (), 0)


def compute_risks(row, weights):
    return [weights.compute_risk(claim.features, claim.state.tolist()) for claim in row.claims]


def cross_validate_risks(rows, signature):
    """Return each row's risks under a claim layer that was fitted without its source."""
    layers = [
        fit_claim_layer([row for row in rows if row.fold != fold], signature)
        for fold in range(FOLDS)
    ]
    return [compute_risks(row, layers[row.fold]) for row in rows]


def fit(rows, signature):
    """Return the weights, and the cross-validated risks that the response layer was fitted on."""
    risks = cross_validate_risks(rows, signature)
    usable = [index for index, row in enumerate(rows) if row.claims]
    layer = LogisticRegression(class_weight={True: GOOD_WEIGHT, False: 1}).fit(
        [compute_response_features(risks[index]) for index in usable],
        [rows[index].good for index in usable],
        compute_sample_weights(rows)[usable],
    )
    response, bias = layer.coef_[0].round(4).tolist(), round(layer.intercept_[0], 4)
    return replace(fit_claim_layer(rows, signature), response=response, response_bias=bias), risks


def compute_metrics(good, scores):
    passed = scores >= 0.5
    good_failed, bad_passed = 1 - passed[good].mean(), passed[~good].mean()
    accuracy = 1 - (good_failed + bad_passed) / 2
    auc, kappa = roc_auc_score(good, scores), cohen_kappa_score(good, passed)
    return accuracy, auc, good_failed, bad_passed, kappa


def print_report(rows, risks, weights, resamples):
    """Print the metrics, with 95% intervals from resampling whole sources."""
    scores = np.array([weights.compute_score(values) if values else 1.0 for values in risks])
    good = np.array([row.good for row in rows])
    rag = np.array([row.task in RAG_TASKS for row in rows])
    lengths = np.array([len(row.claims) for row in rows])
    groups = {task: np.array([row.task == task for row in rows]) for task in RAG_TASKS}
    groups |= {"pooled": rag, "1-5 claims": rag & (lengths <= 5), "6+ claims": rag & (lengths > 5)}
    groups |= {task: np.array([row.task == task for row in rows]) for task in ("begin", "cases")}
    random = np.random.default_rng(0)
    print("Rows | Good/all | Balanced accuracy | AUC | Good failed | Bad passed | Kappa")
    for name, mask in groups.items():
        sources = {}
        for index in np.flatnonzero(mask):
            sources.setdefault(rows[index].source_id, []).append(index)
        if not sources:
            continue
        members = list(sources.values())
        draws = random.integers(len(members), size=(resamples, len(members)))
        samples = (np.concatenate([members[index] for index in draw]) for draw in draws)
        spread = [
            compute_metrics(good[index], scores[index])
            for index in samples
            if len(set(good[index])) == 2
        ]
        bounds = np.percentile(spread, [2.5, 97.5], axis=0)
        cells = zip(compute_metrics(good[mask], scores[mask]), *bounds, strict=True)
        text = " | ".join(f"{value:.3f} ({low:.2f}-{high:.2f})" for value, low, high in cells)
        print(f"{name} | {good[mask].sum()}/{mask.sum()} | {text}")
    caught = np.flatnonzero(rag & ~good & (scores < 0.5))
    right = sum(rows[index].claims[np.argmax(risks[index])].unsupported for index in caught)
    print(f"The first claim quoted is a marked one in {right} of {len(caught)} bad replies caught.")


def time_rows(rows, seconds=12):
    """Judge rows of each task in turn, first one at a time and then four at once."""
    by_task = [
        sorted((r for r in rows if r.task == t), key=lambda r: r.source_hash) for t in RAG_TASKS
    ]
    mixed = [
        row
        for trio in zip(*(task_rows[::7] for task_rows in by_task), strict=False)
        for row in trio
    ]
    with Kit({"groundedness": judge_flag()}) as kit:
        runner = GroundednessRunner()
        judge = kit.ai.create_judge("groundedness", kit.context, runner=runner)
        print(runner.fingerprint())

        def score_row(row):
            result = judge.evaluate(row.input, row.output)
            assert result.success, result.error_message

        def print_timing(name, count, wall, cpu):
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            print(f"{name}: {wall / count:.2f} s a row, {cpu / count:.2f} s of CPU ({count} rows)")

        score_row(mixed.pop())
        start, count = (time.perf_counter(), time.process_time()), 0
        while count < len(mixed) and (count % 3 or time.perf_counter() < start[0] + seconds):
            score_row(mixed[count])
            count += 1
        print_timing("One at a time", count, *start)
        start = time.perf_counter(), time.process_time()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(score_row, mixed[:count]))
        print_timing("Four at once", count, *start)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mode", choices=["time", "validate", "fit", "measure"])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="to validate, fit or measure")
    options = parser.parse_args()
    if "LDAI_TEST_DATA" not in os.environ:
        parser.error("set LDAI_TEST_DATA to the directory that holds ragtruth/ and begin-wow/")
    rows = [*load_public_rows(Path(os.environ["LDAI_TEST_DATA"])), *load_case_rows()]
    if options.mode == "time":
        time_rows(rows)
        return
    rows = [row for row in rows if row.held_out == (options.mode == "measure")]
    model = EntailmentModel(options.model)
    add_claims(rows, model)
    if options.mode == "measure":
        weights = load_weights(model.signature)
        print_report(rows, [compute_risks(row, weights) for row in rows], weights, resamples=1000)
        return
    weights, risks = fit(rows, model.signature)
    print_report(rows, risks, weights, resamples=100)
    if options.mode == "fit":
        stored = {"fitted": asdict(weights), "general": asdict(fit(rows, None)[0])}
        (ROOT / "ldai/providers/local/weights.json").write_text(json.dumps(stored) + "\n")


if __name__ == "__main__":
    main()
