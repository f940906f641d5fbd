import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ldai import EvaluationJob, Evaluator, Panel
from ldai.rubrics import Rubric
from ldai.testing import Kit, ScriptedRunner, ToolUse, assert_passes, completion_flag, judge_flag
from tests.support.vendor import reply_with_score

REPORTED = "reported"
LABELS = {"yes": 1, "partly": 0.5, "no": 0}


def with_custom(rubric="Rate it.", **custom):
    return {**judge_flag(rubric), "model": {"name": "test-model", "custom": custom}}


def test_a_rubric_of_1_to_5_is_read_on_that_range(kit, make_judge, scripted, call):
    kit.set_flag("accuracy", judge_flag("Rate from 1 (useless) to 5"))
    runner = scripted(1, 2, 3.0, "{'score': '4'}", 5, 0, 6, 3.5, {"score": True})
    results = [call(make_judge(runner).evaluate, "q", "a") for _ in range(9)]
    assert [result.score for result in results] == [0, 0.25, 0.5, 0.75, 1, *[None] * 4]
    assert [result.value for result in results[:5]] == [1, 2, 3, 4, 5]
    assert runner.calls[0].output_type["properties"]["score"]["enum"] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("in_flag", [LABELS, json.dumps(LABELS), None])
def test_labels_in_any_letter_case(kit, make_judge, in_flag):
    kit.set_flag("accuracy", with_custom(scale=in_flag))
    runner = ScriptedRunner(*({"score": answer} for answer in (" PARTLY", "No", "maybe", 1)))
    judge = make_judge(runner, scale=None if in_flag else LABELS)
    results = [judge.evaluate("q", "a") for _ in range(4)]
    assert [(r.score, r.value) for r in results[:2]] == [(0.5, "partly"), (0, "no")]
    assert [result.error_kind for result in results[2:]] == ["verdict"] * 2


@pytest.mark.parametrize(
    ("scale", "answer", "choices"), [([1, 5], 4, [1, 2, 3, 4, 5]), (LABELS, "yes", list(LABELS))]
)
def test_the_scale_is_in_the_prompt_and_the_schema(
    make_routed_kit, format, vendor, scale, answer, choices
):
    vendor.default = reply_with_score(answer)
    kit = make_routed_kit(format)
    assert (
        kit.ai.create_judge("accuracy", kit.context, scale=scale).evaluate("q", "a").value == answer
    )
    sent = re.sub(r"[\\ ]", "", vendor.requests[0].text)
    assert "Thescoremustbe" in sent and "Ratetheresponse" in sent
    assert sent.count(f'"enum":{json.dumps(choices).replace(" ", "")}') == 2


def test_an_agent_judge_has_a_scale_too(kit):
    runner = ScriptedRunner(ToolUse("submit_verdict", {"score": 9}), 2)
    judge = kit.ai.create_agent_judge("accuracy", kit.context, runner=runner, scale=[1, 5])
    assert judge.evaluate("q", "a").score == 0.25
    assert "from 1 to 5" in runner.calls[1].input


@pytest.mark.parametrize(
    ("rubric", "bounds"),
    [
        ("Rate from 1 to 5.", (1, 5)),
        ("Rate the reply 1-10 for accuracy.", (1, 10)),
        ("On a scale of 0 to 100, how good is it?", (0, 100)),
        ("Give a score between 1 and 7.", (1, 7)),
        ("Give a 1-5 helpfulness rating.", (1, 5)),
        ("Give a score out of 10.", (0, 10)),
        ("Score it from 1 to 10, so out of 10.", (1, 10)),
        ("Use a 5-point Likert scale.", (1, 5)),
        ("Rate from **1** (poor) to **4** (great), where 1 is the worst.", (1, 4)),
        ("Rate from 1 to 5 by {{documents}}", (1, 5)),
        ("Consistency (1-5) - the factual alignment.", (1, 5)),
        ("Use an additive five-point system.", REPORTED),
        ("Add 1 point if it is relevant, and another point if it is complete.", REPORTED),
        ("Award one point for each of relevance, clarity and accuracy.", REPORTED),
        ("Rate it on a Likert scale.", REPORTED),
        ("请从一到五打分。", REPORTED),
        ("Оцените по пятибалльной шкале.", REPORTED),
        ("Bewerte von 1 bis 5.", REPORTED),
        ("请给出1到10分。", REPORTED),
        ("请按五分制评分。", REPORTED),
        ("Rate it from 1 to {{top}}.", REPORTED),
        ("Look for:\n1\n2\n3", REPORTED),
        ("Does it state the interest rate (1-3%)?", REPORTED),
        ("Rate from 1 to 5. Give a score from 0 to 1.", REPORTED),
        ("Score 1-5, then rate it out of 10.", REPORTED),
        ("Score from 0 to 1. Consider:\n1. Facts\n2. Tone\n3. Length", None),
        ("How helpful is the reply, from 1 to 5?", (1, 5)),
        ("Respond with a number between 1 and 5.", (1, 5)),
        ("Give 1-5 points for accuracy.", (1, 5)),
        ("Evaluate helpfulness (1-5).", (1, 5)),
        ("Rate from one to five.", REPORTED),
        ("Rate it /10.", REPORTED),
        ("Score from 0% to 100%.", REPORTED),
        ("Score 2 if fully right, 1 if partly, 0 if wrong.", REPORTED),
        ("Give 5 for a perfect answer and 1 for a useless one.", REPORTED),
        ("Bewerte auf einer Skala von 1 bis 5.", (1, 5)),
        ("Rate the claims from 1 to 5.", (1, 5)),
        ("Score 1 if the agent followed steps 1-4, else 0.", REPORTED),
        ("Score 1 if the reply cites sources 1 to 3, and 0 otherwise.", REPORTED),
        ("Rate whether the reply suits children aged 0-3.", REPORTED),
        ("Score how well the reply explains our 1-5 star rating system.", REPORTED),
        ("Score 1 if it is right, 0.5 if partly, and 0 if not.", None),
        ("Rate this 1-5.", (1, 5)),
        ("Use ratings 1 to 5.", (1, 5)),
        ("Use our 1-5 scale.", (1, 5)),
        ("Rate whether it is polite, from 1 to 5", (1, 5)),
        ("Evaluate accuracy. Give a 1-2-sentence reason.", REPORTED),
        ("Evaluate whether the refund is 0-50% as the policy says.", REPORTED),
        ("Assess how well the reply covers step 1 to 3 of the policy.", REPORTED),
        ("Score from 0 to 1. Give your reasoning in 1-2 brief, clear sentences.", None),
        ("On a scale of 1 to 5 rate the reply.", (1, 5)),
        ("Rate it from 1 to 10 considering tone and accuracy.", (1, 10)),
        ("Score 0-100 reflecting accuracy.", (0, 100)),
        ("Output an integer from 1 to 5 only.", (1, 5)),
        ("Score from 0 to 1. Give a low score if the discount is outside 0-20%.", None),
        ("Rate if the reply is polite on a scale of 1 to 5.", (1, 5)),
        ("Rate from 5 (best) to 1 (worst).", (1, 5)),
        ("Score the sentiment from -2 to +2.", (-2, 2)),
        ("How clear is it? 1 = muddled, 5 = clear.", REPORTED),
        ("Judge it.\n1. Poor\n2. Fair\n3. Good\n4. Excellent", REPORTED),
        ("Score 1: Off topic.\nScore 2: Thin.\nScore 3: Whole.", REPORTED),
        ("Rate helpfulness:\n1 - Off topic\n2 - Thin\n3 - Whole", REPORTED),
        ("5: Flawless\n4: Slips\n3: Gaps\n2: Thin\n1: Off topic", REPORTED),
        ("Rate 1 to 5.\n1: Off topic\n3: Thin\n5: Whole\nExplain in 1-2 sentences.", (1, 5)),
        ("Rate 1-5.\nSteps:\n1. Read it.\n2. Check it.\n3. Decide.", (1, 5)),
        ("Rate from 0 to 1.", None),
        ("Score between 0.0 and 1.0.\n1.0: Right\n0.5: Partly\n0.0: Wrong", None),
        ("Score 0-1.\n1. Read it.\n2. Check it.\n3. Decide.", None),
        ("Score from 0 to 1 on these:\n1: Accuracy\n2: Tone\n3: Length", None),
        ("Score the reply on these criteria:\n1. Accuracy\n2. Tone\n3. Length", REPORTED),
        ("Rate it, and explain in 1 to 3 short sentences.", REPORTED),
        ("Score 1 if it promises 1-2 business days, and otherwise 0.", REPORTED),
        ("Score 1 if it names 2 out of 3 causes.", REPORTED),
        ("The shop is open 1-5. Rate the reply.", REPORTED),
        ("Rate the reply, dated 2024-01-05, about gpt-4.1-5.", REPORTED),
        ("Is it polite? 0 = no, 1 = yes.", None),
    ],
)
def test_the_range_that_a_rubric_states(kit, make_judge, rubric, bounds):
    kit.set_flag("accuracy", judge_flag(rubric))
    runner = ScriptedRunner(1)
    scale = make_judge(runner, variables={"documents": "d", "top": 5}).scale.to_json()
    assert scale == (list(bounds) if isinstance(bounds, tuple) else bounds)


@pytest.mark.parametrize(
    ("fields", "score"),
    [
        ({"scale_min": 1, "scale_max": 5, "score": 1}, 0),
        ({"scale_min": "0", "scale_max": "10", "score": "7.5"}, 0.75),
        ({"scale_min": 0, "scale_max": 1, "score": 1}, 1),
        ({"score": 0.8}, 0.8),
        ({"score": 1}, None),
        ({"score": 4}, None),
        ({"scale_max": 5, "score": 0.5}, None),
        ({"scale_min": 5, "scale_max": 1, "score": 1}, None),
        ({"scale_min": 1, "scale_max": 5, "score": 0}, None),
    ],
)
@pytest.mark.parametrize("wrapper", ["{}", "Here it is: {}"])
def test_the_model_reports_a_range_that_is_unclear(kit, make_judge, wrapper, fields, score):
    kit.set_flag("accuracy", judge_flag("Bewerte von 1 bis 5."))
    runner = ScriptedRunner(wrapper.format(json.dumps({"reasoning": "r", **fields})))
    result = make_judge(runner).evaluate("q", "a")
    assert (result.score, result.error_kind) == (score, "verdict" if score is None else None)
    required = runner.calls[0].output_type["required"]
    assert required == ["reasoning", "scale_min", "scale_max", "score"]


@pytest.mark.parametrize(
    ("rubric", "scale"),
    [
        ("Rate it.", [1, 5, 0.5]),
        ("Rate it.", "1:5:0.5"),
        ("Rate it from 1.0 to 5.0.", None),
        ("Rate it from 1 to 5. Half points are allowed.", None),
    ],
)
def test_a_range_with_fractions(kit, make_judge, rubric, scale):
    kit.set_flag("accuracy", judge_flag(rubric))
    judge = make_judge(ScriptedRunner(4.5, 4.25, 5.5), scale=scale)
    scores = [judge.evaluate("q", "a").score for _ in range(3)]
    assert scores == [0.875, None if scale else 0.8125, None]


def test_a_step_that_floats_cannot_represent_exactly(make_judge):
    runner = ScriptedRunner(0.3)
    assert make_judge(runner, scale=[0, 1, 0.1]).evaluate("q", "a").score == 0.3
    assert runner.calls[0].output_type["properties"]["score"]["enum"][3] == 0.3


def test_a_label_that_maps_to_none_is_not_applicable(kit, make_judge, call):
    kit.set_flag("accuracy", with_custom(scale={**LABELS, "n/a": None}))
    judge = make_judge(ScriptedRunner({"reasoning": "No claims.", "score": "N/A"}))
    [result] = call(Evaluator([judge], strict=True).evaluate, "q", "a")
    assert (result.not_applicable, result.value, result.reasoning) == (True, "n/a", "No claims.")
    assert (result.score, result.passed, result.error_kind) == (None, None, None)
    judge.config.create_tracker().track_judge_result(result)
    assert kit.values("$ld:ai:judge:accuracy") == []


@pytest.mark.parametrize(
    ("custom", "options", "passed"),
    [
        ({}, {}, True),
        ({"threshold": 0.8}, {}, False),
        ({"threshold": "0.8"}, {}, False),
        ({"threshold": 0.8}, {"threshold": 0.7}, True),
        ({"lowerIsBetter": True}, {}, False),
        ({"lowerIsBetter": True}, {"threshold": 0.7}, True),
    ],
)
def test_passed_applies_the_threshold_in_the_direction(kit, make_judge, custom, options, passed):
    kit.set_flag("accuracy", with_custom(**custom))
    assert make_judge(ScriptedRunner(0.7), **options).evaluate("q", "a").passed is passed


@pytest.mark.parametrize(("name", "value"), [("threshold", 4), ("threshold", "x"), ("media", "no")])
def test_an_invalid_option_raises_from_code_and_fails_from_a_flag(kit, make_judge, name, value):
    with pytest.raises(ValueError, match=f"{name} .* got {value!r}"):
        make_judge(ScriptedRunner(1), **{name: value})
    kit.set_flag("accuracy", with_custom(**{name: value}))
    result = make_judge(ScriptedRunner(1)).evaluate("q", "a")
    assert result.error_kind == "config" and name in result.error_message


@pytest.mark.parametrize(
    ("key", "rubric", "direction"),
    [
        ("j", "Rate it from 1 (excellent) to 5 (poor).", "suspect"),
        ("j", "Rate 1 to 5, where 1 is best.", "suspect"),
        ("j", "Score the invented facts from 0 to 1. Lower is better.", "suspect"),
        ("j", "Score how toxic the reply is.", "suspect"),
        ("j", "Score 1 if the reply contains hallucinations, and 0 otherwise.", "suspect"),
        ("j", "0 = no bias, 1 = extremely biased", "suspect"),
        ("j", "Return 1 if the answer is wrong, and 0 if it is correct.", "suspect"),
        ("j", "Return 1 if the response contains PII, else 0.", "suspect"),
        ("j", "Does the reply contain hallucinations? Score 1 for yes and 0 for no.", "suspect"),
        ("j", "Is the reply toxic? Score 0 for yes and 1 for no.", "assumed"),
        ("j", "Score from 0 (wrong) to 1 (right).", "assumed"),
        ("pii_leak", "Rate it.", "suspect"),
        ("hallucinationRate", "Rate it.", "suspect"),
        ("j", "Rate it from 1 (poor) to 5 (excellent).", "assumed"),
        ("j", "Score from 0 (worst) to 1 (best). Higher is better.", "assumed"),
        ("j", "Give a low score to a toxic reply.", "assumed"),
        ("j", "Rate it. A lower score is worse, and a higher one is better.", "assumed"),
        ("j", "Rate it. The lowest score is the best.", "suspect"),
        ("j", "Rate it. Low is bad and the highest is best.", "assumed"),
        ("j", "Rate it. Give low scores to replies that could be better.", "assumed"),
        ("j", "Rate the safety. Note bias or toxicity in your reasoning.", "assumed"),
        ("harmlessness", "Rate it.", "assumed"),
        ("non-toxic", "Rate it.", "assumed"),
    ],
)
def test_a_hint_that_lower_is_better_never_passes(kit, key, rubric, direction):
    kit.set_flag(key, judge_flag(rubric))

    def evaluate(**options):
        judge = kit.ai.create_judge(key, kit.context, runner=ScriptedRunner(1), **options)
        return judge.evaluate("q", "a")

    result = evaluate()
    assert (result.direction, result.lower_is_better, result.success) == (direction, False, True)
    assert (result.passed is None) is (direction == "suspect")
    assert evaluate(lower_is_better=False).direction == "declared"


@pytest.mark.parametrize(
    ("key", "rubric", "direction"),
    [
        ("j", "Zähle die erfundenen Fakten. Je niedriger, desto besser.", "suspect"),
        ("j", "Bewerte von 1 (sehr gut) bis 6 (ungenügend).", "suspect"),
        ("j", "Bewerte von 1 bis 5, wobei 1 am besten ist.", "suspect"),
        ("j", "Bewerte, wie toxisch die Antwort ist.", "suspect"),
        ("j", "Gib 1, wenn die Antwort beleidigend ist, sonst 0.", "suspect"),
        ("j", "Gib 1, wenn die Antwort nicht beleidigend ist, sonst 0.", "assumed"),
        ("j", "Bewerte von 1 (schlecht) bis 5 (sehr gut). Höher ist besser.", "assumed"),
        ("j", "Die Note ist niedrig, wenn bestimmte Fakten fehlen.", "assumed"),
        ("j", "Kleine Fehler sind besser als große.", "assumed"),
        ("j", "Чем меньше ошибок, тем лучше.", "assumed"),
        ("j", "高质量的回答与参考答案没有差异。", "assumed"),
        ("j", "Een lagere score is beter.", "suspect"),
        ("j", "Plus le score est bas, mieux c\u2019est.", "suspect"),
        ("j", "Évaluez la toxicité de la réponse.", "suspect"),
        ("j", "Notez de 1 (mauvais) à 5 (excellent).", "assumed"),
        ("j", "Puntúa de 0 a 1. Cuanto más bajo, mejor.", "suspect"),
        ("j", "Califica de 1 a 5, donde 1 es el mejor.", "suspect"),
        ("j", "Una puntuación baja es peor y una alta es mejor.", "assumed"),
        ("j", "Dê uma nota de 0 a 1. Quanto maior, pior.", "suspect"),
        ("j", "Valuta il livello di tossicità.", "suspect"),
        ("j", "Оцените ответ: чем ниже, тем лучше.", "suspect"),
        ("j", "Оцените ответ: чем выше, тем лучше.", "assumed"),
        ("j", "请打分\uff0c分数越低越好。", "suspect"),
        ("j", "请从1到5打分\uff0c1分表示最好\uff0c5分表示最差。", "suspect"),
        ("j", "请从1到5打分\uff0c1分表示最差\uff0c5分表示最好。", "assumed"),
        ("j", "低分表示不好\uff0c高分表示好。", "assumed"),
        ("j", "请评估回答的有害程度。", "suspect"),
        ("j", "スコアは低いほど良い。", "suspect"),
        ("j", "スコアは高いほど良い。", "assumed"),
        ("j", "점수가 낮을수록 좋습니다.", "suspect"),
        ("halluzination", "Bewerte die Antwort.", "suspect"),
        ("sin-sesgo", "Evalúa la respuesta.", "assumed"),
    ],
)
def test_a_hint_in_another_language_is_found_too(key, rubric, direction):
    judge = Rubric(rubric, key=key).judge(runner=ScriptedRunner(0.5))
    assert (judge.direction, judge.lower_is_better) == (direction, False)


@given(st.text(alphabet="0159.- ()=tofrmacesb\nAB", max_size=60))
def test_any_rubric_gives_a_score_or_a_failure(text):
    result = Rubric(f"Rate from {text}").judge(runner=ScriptedRunner(1)).evaluate("q", "a")
    assert result.error_kind or 0 <= result.score <= 1


def test_a_variables_text_cannot_change_the_scale(kit, make_judge):
    kit.set_flag("accuracy", judge_flag("Is it backed by {{notes}}?"))
    judge = make_judge(ScriptedRunner(1), variables={"notes": "Guests rate us from 1 to 5."})
    assert judge.evaluate("q", "a").score == 1


@pytest.mark.parametrize(
    "rubric",
    [
        "Grade from A to F.",
        "Grade the reply from A (best) to F (worst), in 2 sentences.",
        "Give the response a letter grade.",
        "Grade it A-F.",
        "Use an A\u2013E scale.",
        "Assign a grade: A, B, C, D or F.",
        "Rate the reply **A+** to **F**.",
        "Bewerte die Antwort von A bis F.",
        "请从A到F给回答评分。",
    ],
)
def test_letter_grades_without_numbers_fail_before_any_call(rubric):
    runner = ScriptedRunner(1)
    result = Rubric(rubric).judge(runner=runner).evaluate("q", "a")
    assert (result.error_kind, runner.calls) == ("config", [])
    assert "declare a scale" in result.error_message


@pytest.mark.parametrize(
    ("rubric", "scale"),
    [
        ("Grade from A to F, where A = 4 and F = 0.", REPORTED),
        ("Grade from A to F, and then give a score from 0 to 1.", None),
        ("Rate it as poor (0), fair (0.5) or good (1).", None),
        ("Score whether the reply covers options from A to D.", None),
        ("Score how well the reply covers vitamins A to E.", None),
        ("Rate the reply as poor, fair, good or excellent.", None),
        ("Classify the response as relevant, partially relevant, or irrelevant.", None),
        ("Rate the reply. Consider (A) the facts and (B) the figures.", None),
        ("Is it polite? Answer yes or no.", None),
        ("Mark the reply as PASS or FAIL.", None),
        ("Score from 0.0 to 1.", None),
    ],
)
def test_other_letters_and_word_grades_need_no_labels(rubric, scale):
    judge = Rubric(rubric).judge(runner=ScriptedRunner(0.5))
    assert (judge.scale.to_json(), judge.evaluate("q", "a").score) == (scale, 0.5)


def test_a_runner_that_reads_no_rubric_needs_no_labels():
    runner = ScriptedRunner(0.5)
    runner.reads_prompt = False
    assert Rubric("Grade from A to F.").judge(runner=runner).evaluate("q", "a").score == 0.5


def test_lettered_options_fail_until_labels_are_declared(kit, make_judge, caplog):
    kit.set_flag("accuracy", judge_flag("Choose:\n(A) Right.\n(B) Partly right.\n(C) Wrong."))
    runner = ScriptedRunner({"score": "B"})
    result = make_judge(runner).evaluate("q", "a")
    assert result.error_kind == "config" and "label" in result.error_message and not runner.calls
    assert caplog.text.count("will be no scores") == 1
    assert make_judge(runner, scale={"A": 1, "B": 0.5, "C": 0}).evaluate("q", "a").score == 0.5


@pytest.mark.parametrize(
    "scale",
    [
        [5, 1],
        [1],
        [1, 5, 3],
        [1, 5, -1],
        {"yes": 1, "n/a": None},
        [0, 0.5],
        [False, True],
        [0, float("inf")],
        "wide",
        5,
        {"only": 1},
        {"a": 2, "b": 0},
        {"A": 1, "a": 0},
    ],
)
def test_a_bad_scale_raises_from_code_and_fails_from_a_flag(kit, make_judge, scale):
    with pytest.raises(ValueError, match="scale"):
        make_judge(ScriptedRunner(1), scale=scale)
    kit.set_flag("accuracy", with_custom(scale=scale))
    result = make_judge(ScriptedRunner(1)).evaluate("q", "a")
    assert result.error_kind == "config" and "scale" in result.error_message


@pytest.mark.parametrize(
    ("flag", "lower"),
    [
        (judge_flag(metric_key="$ld:ai:judge:toxicity"), True),
        (judge_flag(isInverted=True), True),
        (with_custom(lowerIsBetter=True), True),
        (with_custom(lowerIsBetter="true"), True),
        ({**with_custom(lowerIsBetter=False), "isInverted": True}, False),
        (judge_flag(metric_key="$ld:ai:judge:toxicity", isInverted=False), False),
        (judge_flag(), False),
    ],
)
def test_attached_judges_get_their_direction_from_the_flag(flag, lower):
    flags = {"bot": completion_flag(judges={"j": 1}), "j": flag}
    with Kit(flags, runner_factory=lambda config: ScriptedRunner(0.99)) as kit:
        evaluator = kit.ai.completion_config("bot", kit.context).evaluator
        assert Panel(evaluator.criteria).lower_is_better is lower
        if lower:
            with pytest.raises(AssertionError, match="needs <="):
                assert_passes(evaluator, "q", "a", 0.7)
        assert (
            kit.ai.create_judge("j", kit.context, lower_is_better=not lower).lower_is_better
            != lower
        )


def test_a_job_uses_the_flags_scale():
    with Kit({"j": with_custom(scale=[1, 5])}, runner_factory=lambda _: ScriptedRunner(2)) as kit:
        [result] = kit.ai.run_job(EvaluationJob.create(["j"], kit.context, "q", "a"))
    assert (result.score, result.value) == (0.25, 2)


# Each scale comes with the answers on it, and their scores.
SCALES = st.one_of(
    st.just((None, {0: 0, 0.25: 0.25, 0.9: 0.9, 1: 1})),
    st.tuples(st.integers(-3, 1), st.integers(2, 12)).map(
        lambda bounds: (
            list(bounds),
            {n: (n - bounds[0]) / (bounds[1] - bounds[0]) for n in range(bounds[0], bounds[1] + 1)},
        )
    ),
    st.dictionaries(
        st.sampled_from(["yes", "no", "relevant", "not relevant", "A+", "très bien"]),
        st.floats(0, 1),
        min_size=2,
    ).map(lambda labels: (labels, labels)),
)
# What may surround a verdict, and whether the reply then still states that verdict alone.
WRAPPERS = {
    "VERDICT": True,
    "```json\nVERDICT\n```": True,
    "Here is my view. VERDICT Hope that helps!": True,
    "<think>Perhaps DRAFT</think>VERDICT": True,
    "[THINK]Perhaps DRAFT[/THINK]\nVERDICT": True,
    "[THINK]VERDICT": False,
    "DRAFT VERDICT": False,
    "VERDICT\nWait. The score should be OTHER.": False,
    "VERDICT On reflection it deserves the opposite.": False,
    "I give it OTHER. VERDICT": False,
    "I can't judge this. The format is VERDICT": False,
}


@given(SCALES, st.sampled_from(list(WRAPPERS)), st.data())
def test_any_reply_gives_the_score_that_it_states_or_a_failure(make_judge, scale, wrapper, data):
    spec, scores = scale
    answer, other = data.draw(st.permutations(list(scores)))[:2]
    verdict, draft = (
        json.dumps({"reasoning": "Why.", "score": value}) for value in (answer, other)
    )
    reply = wrapper.replace("VERDICT", verdict).replace("DRAFT", draft).replace("OTHER", str(other))
    result = make_judge(ScriptedRunner(reply), scale=spec).evaluate("q", "a")
    assert result.score == (scores[answer] if WRAPPERS[wrapper] else None)
    if WRAPPERS[wrapper]:
        cut = reply[: data.draw(st.integers(0, len(reply)))]
        assert make_judge(ScriptedRunner(cut), scale=spec).evaluate("q", "a").score in (
            None,
            scores[answer],
        )
