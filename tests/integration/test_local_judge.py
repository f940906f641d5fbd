import csv
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from sklearn.metrics import cohen_kappa_score, roc_auc_score

from ldai import JudgeOverride
from ldai.providers import Providers
from ldai.providers.local import DEFAULT_MODEL, GroundednessRunner
from tests.support.docs import run_samples
from tests.support.helpers import ROOT, get_public_data_path, run_python

FACT = "The museum is closed on Mondays."
FILLER = " ".join(f"Room {number} shows old paintings of the river." for number in range(200))


@pytest.fixture
def judge(make_judge):
    return make_judge(GroundednessRunner)


# These two small samples catch a broken judge. benchmarks/local_judge.py measures how good it is.
def test_scores_agree_with_ragtruth_labels(judge):
    rows = []
    for task in ("qa", "summary", "data2txt"):
        with get_public_data_path(f"ragtruth/{task}.jsonl").open(encoding="utf-8") as file:
            rows += list(map(json.loads, file))[::45]
    scores = [judge.evaluate("", row["output"], documents=[row["input"]]).score for row in rows]
    good = [score for score, row in zip(scores, rows, strict=True) if row["label"]]
    assert roc_auc_score([row["label"] for row in rows], scores) >= 0.75
    assert sum(score < 0.5 for score in good) <= len(good) / 3


def test_scores_agree_with_begin_labels(judge):
    with get_public_data_path("begin-wow/begin_dev_wow.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[::7]
    passed = [judge.evaluate(row["knowledge"], row["response"]).score >= 0.5 for row in rows]
    good = [row["begin_label"].strip() == "Fully attributable" for row in rows]
    assert cohen_kappa_score(good, passed) >= 0.6


def test_evidence_is_found_anywhere_in_a_long_source(judge):
    for source in (f"{FILLER} {FACT}", f"{FACT} {FILLER}"):
        assert judge.evaluate(source, "It is closed on Mondays.").score > 0.5
        assert judge.evaluate(source, "The museum is open on Mondays.").score < 0.5
    assert judge.evaluate(FILLER, FACT).score < 0.5


def test_long_tokens_and_lone_surrogates(judge):
    assert judge.evaluate("x9-" * 2000, FACT).score < 0.5
    assert judge.evaluate(f"{FACT} \ud83d", f"\ud83d {FACT}").score > 0.5
    assert "too long" in judge.evaluate(FACT, "x9-" * 2000).error_message


def test_batching_does_not_change_scores(judge):
    replies = [FACT, "Entry is free for students on most days of the year.", "It is shut."] * 2
    sequential_scores = [judge.evaluate(FACT, reply).score for reply in replies]
    with ThreadPoolExecutor(6) as pool:
        concurrent_scores = list(pool.map(lambda reply: judge.evaluate(FACT, reply).score, replies))
    assert concurrent_scores == pytest.approx(sequential_scores, abs=0.03)


def test_saved_default_model_uses_fitted_weights(judge, tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    for loader in (AutoModelForSequenceClassification, AutoTokenizer):
        loader.from_pretrained(DEFAULT_MODEL).save_pretrained(tmp_path)
    stored = json.loads((ROOT / "ldai/providers/local/weights.json").read_bytes())
    assert GroundednessRunner(tmp_path).fingerprint() == judge.runner.fingerprint()
    assert stored["fitted"]["signature"] in judge.runner.fingerprint()


def test_another_entailment_model(make_judge):
    judge = make_judge(GroundednessRunner("cross-encoder/nli-MiniLM2-L6-H768"))
    assert judge.evaluate(FACT, FACT).score > 0.5 > judge.evaluate(FACT, "Entry is free.").score


def test_local_route_reports_actual_model(kit, make_judge, call):
    judge = make_judge(Providers(), override=JudgeOverride(route="local"))
    assert call(judge.evaluate, FACT, FACT).score > 0.5
    data = kit.events[-1].data
    assert (data["modelName"], data["providerName"]) == (DEFAULT_MODEL, "local")


def test_eval_command_agrees_with_demo_labels():
    options = "--flags examples/demo/flags.json --judge groundedness --label grounded --json"
    output = run_python(
        "-m", "ldai.cli", "eval", "examples/demo/replies.csv", *options.split(), timeout=600
    )
    [summary] = json.loads(output)["judges"]
    assert summary["scored"] == 12 and summary["agreement"]["kappa"] >= 0.6


def test_demo_quotes_unsupported_sentence():
    output = run_python("examples/demo/demo.py", timeout=300).splitlines()
    scores = [float(line.split()[1]) for line in output if line.startswith("Score:")]
    assert [score > 0.5 for score in scores] == [True, False]
    [quoted] = [line for line in output if "Unsupported:" in line]
    assert "discount voucher" in quoted
    assert sum("$ld:ai:judge:groundedness" in line for line in output) == 2


def test_docs_sample(vendor, launchdarkly, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run_samples(ROOT / "docs/local-judge.md", "py", vendor, launchdarkly, monkeypatch)
