"""The local judge with a fake model. tests/integration runs the real one."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ldai import MediaPart, Message, RunError, TextPart
from ldai.providers.local import GroundednessRunner, _runner
from ldai.providers.local._batching import Batcher
from ldai.providers.local._claims import extract_claims
from ldai.providers.local._features import compute_features
from ldai.providers.local._model import EntailmentOutput
from ldai.providers.local._source import Source
from ldai.providers.local._text import extract_terms
from ldai.testing import judge_flag

FACT = "The museum is closed on Mondays."
UNSUPPORTED_CLAIM = "Students get free coffee in the basement."
FILLER = " ".join(f"Room {number} shows old paintings of the river." for number in range(60))


class SubstringModel:
    """Finds a claim entailed if the evidence holds it word for word."""

    precision = "float32"

    def __init__(self, name):
        self.signature = name

    def predict(self, pairs):
        return [EntailmentOutput(8 if claim in evidence else -8, []) for evidence, claim in pairs]


@pytest.fixture
def judge(make_judge, monkeypatch):
    monkeypatch.setattr(_runner, "_load_model", SubstringModel)
    return make_judge(GroundednessRunner())


def test_reasoning_quotes_unsupported_claim_and_evidence(judge, call):
    source = f"{FILLER} {FACT} Coffee costs 3 euros. {FILLER}"
    assert call(judge.evaluate, source, FACT).score > 0.5
    result = call(judge.evaluate, source, f"{FACT} {UNSUPPORTED_CLAIM}")
    assert result.score < 0.5
    assert result.reasoning.splitlines() == [
        "The source does not seem to support 1 of 2 claims.",
        f'Unsupported: "{UNSUPPORTED_CLAIM}"',
        '  Nearest evidence: "Coffee costs 3 euros."',
    ]


def test_source_is_documents_or_input_but_not_expected(judge):
    assert judge.evaluate("When?", FACT, documents=[FILLER, FACT]).score > 0.5
    assert judge.evaluate(UNSUPPORTED_CLAIM, UNSUPPORTED_CLAIM, documents=[FACT]).score < 0.5
    assert judge.evaluate(FACT, UNSUPPORTED_CLAIM, expected=UNSUPPORTED_CLAIM).score < 0.5


def test_long_response_fails_only_with_unsupported_claim(judge):
    assert judge.evaluate(FILLER, FILLER).score > 0.5
    assert judge.evaluate(FILLER, f"{FILLER} {UNSUPPORTED_CLAIM}").score < 0.5


def test_response_with_no_claim_is_grounded(judge):
    assert judge.evaluate(FACT, "Sorry, I don't know. Can I help with anything else?").score == 1


@pytest.mark.parametrize(
    ("source", "response", "message"),
    [
        ("", FACT, "needs both"),
        ("{}", FACT, "needs both"),
        (FACT, "Yes.", "bare yes or no"),
        (FACT, "博物馆周一闭馆。", "English only"),
        (FACT, "Le musée est fermé le lundi.", "response's language is 'fr'"),
        (FACT, "Das Museum ist montags geschlossen.", "response's language is 'de'"),
        ("Das Museum ist montags geschlossen.", FACT, "source's language is 'de'"),
        ("a " * 500_001, FACT, "source is too long"),
        (FACT, "a " * 50_001, "response is too long"),
        (FACT, " ".join(f"It has {count} rooms." for count in range(501)), "over 500 sentences"),
    ],
    ids=range(10),
)
def test_unsupported_sample_fails(judge, source, response, message):
    result = judge.evaluate(source, response)
    assert result.score is None and message in result.error_message


@pytest.mark.parametrize("response", ["Paris.", "12 euros", "Les Misérables opens Monday.", "4.5"])
def test_short_english_response_is_not_mistaken_for_another_language(judge, response):
    assert judge.evaluate(FACT, response).success


def test_numbers_in_rubric_do_not_affect_score(judge, kit):
    kit.set_flag("other", judge_flag("Check 3 things, with up to 10 sources."))
    judge = kit.ai.create_judge("other", kit.context, runner=judge.runner)
    assert judge.evaluate(FACT, "Sorry, I don't know.").score == 1


def test_simple_runner_can_wrap_it(judge, make_judge):
    def run(input, output_type):
        return judge.runner.run(input, output_type)

    assert make_judge(run).evaluate(FACT, FACT).score > 0.5


def test_empty_documents_support_no_claim(judge):
    assert judge.evaluate(FACT, FACT, documents=[]).score < 0.5


def test_media_fails_unless_omitted(judge, make_judge):
    question = [Message("user", (TextPart(FACT), MediaPart.from_bytes(b"%PDF-1.7")))]
    result = judge.evaluate(question, FACT)
    assert result.error_cause == "config" and 'media="omit"' in result.error_message
    assert make_judge(judge.runner, media="omit").evaluate(question, FACT).score > 0.5


def test_comparison_is_rejected(judge):
    assert judge.compare(FACT, "Closed.", "Open.").preference is None
    with pytest.raises(RunError, match="cannot compare"):
        judge.runner.run(FACT)


@pytest.mark.parametrize("scale", [[1, 5], [0, 1000], {"yes": 1, "no": 0}])
def test_other_scale_is_rejected(judge, make_judge, scale):
    result = make_judge(judge.runner, scale=scale).evaluate(FACT, FACT)
    assert result.error_kind == "config" and "from 0 to 1" in result.error_message


def test_fingerprint_depends_on_model_and_algorithm_version(judge, monkeypatch):
    first = GroundednessRunner("one").fingerprint()
    assert first == GroundednessRunner("one").fingerprint()
    assert first != GroundednessRunner("two").fingerprint()
    monkeypatch.setattr(_runner, "_ALGORITHM_VERSION", 0)
    assert first != GroundednessRunner("one").fingerprint()


@pytest.mark.parametrize(
    ("response", "claims"),
    [
        ("Sure! Dr. Lee left at 3.30. I hope this helps!", ["Dr. Lee left at 3.30."]),
        ("## Hours\n1. **Open** daily [1].\n- Free [2, 3]", ["Open daily.", "Free"]),
        ("# Entry is free for all\nCome.", ["Entry is free for all", "Come."]),
        ("| Day | Hours |\r\n|--|--|\r\n| Monday | 9 |", ["| Monday | 9 |"]),
        ("It is free. Would you like a map?", ["It is free."]),
        ("I\u2019m sorry to hear that. I understand your frustration.", []),
        ("The documents don't say when it opens.", []),
    ],
)
def test_extract_claims(response, claims):
    assert extract_claims(response) == claims


@pytest.mark.parametrize(
    "sentence",
    [
        "Sorry, refunds take 90 days.",
        "I don't know the fee, but refunds take 90 days.",
        "Let me know if you want the free upgrade.",
        "Did you know that entry is free?",
        "Do you like museums?",
    ],
)
def test_polite_phrase_with_a_fact_is_a_claim(sentence):
    assert extract_claims(sentence) == [sentence]


def test_numbers_and_times_are_normalized():
    assert extract_terms("Closes at 5:30 pm, two for 1,200.50") == extract_terms(
        "closing 17:30, 2 for 1200.5"
    )
    assert extract_terms("100") != extract_terms("1000") != extract_terms("10.00")


def test_json_is_split_into_fields_and_records():
    shop = {"shop": {"freeParking": False, "wifi": None}, "items": [{"name": "Desk", "price": 120}]}
    assert Source([json.dumps(shop, indent=2)]).passages == [
        "shop free Parking: no.",
        "shop wifi: not known.",
        "items: name: Desk, price: 120.",
    ]
    assert Source(['Result:\n{"open": true}']).passages == ["Result:", "open: yes."]
    assert Source(["[" * 100_000 + "deep"]).passages


@pytest.mark.parametrize(
    ("claim", "counts"),
    [
        ("It has no parking, but offers takeout.", (0, 0)),
        ("It has parking, but no takeout.", (2, 0)),
        ("It has Wi-Fi.", (0, 1)),
        ("There is no information on WiFi.", (0, 0)),
    ],
)
def test_claims_are_compared_with_true_false_and_null_fields(claim, counts):
    features = compute_features(
        claim, "", Source(['{"parking": false, "TakeOut": true, "WiFi": null}']), 0
    )
    assert (features["contradicted_flags"], features["null_flags"]) == counts


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.text() | JSON.map(json.dumps), st.text())
def test_features_are_computed_for_any_text(document, response):
    source = Source([document, FACT])
    for claim in extract_claims(response):
        features = compute_features(claim, source.find_evidence(claim).text, source, 0)
        assert 0 <= features["new_word_share"] <= 1


@pytest.mark.parametrize("first_fails", [False, True])
def test_concurrent_calls_share_a_batch(first_fails, monkeypatch):
    started, arrived, batches = threading.Event(), threading.Semaphore(0), []

    def process(items):
        batches.append(sorted(items))
        if items == ["first"]:
            started.set()
            assert all(arrived.acquire(timeout=30) for _ in range(3))
            if first_fails:
                raise MemoryError
        return [item.upper() for item in items]

    def claim_batch(batcher, is_done, real=Batcher._claim_batch):
        if started.is_set():
            arrived.release()
        return real(batcher, is_done)

    monkeypatch.setattr(Batcher, "_claim_batch", claim_batch)
    batcher = Batcher(process, size=8)
    with ThreadPoolExecutor(4) as pool:
        first = pool.submit(batcher.run, ["first"])
        assert started.wait(30)
        later = list(pool.map(batcher.run, [["a", "bbb"], ["cc"], ["a"]]))
    assert later == [["A", "BBB"], ["CC"], ["A"]]
    assert batches == [["first"], ["a", "a", "bbb", "cc"]]
    assert isinstance(first.exception(), MemoryError) == first_fails
