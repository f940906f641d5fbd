import pytest
from ldclient import Context

from ldai import LDAIMetrics, MisuseError, RouteError, RunnerResult, rubrics
from ldai.providers import Providers
from ldai.rubrics import Rubric
from ldai.testing import Kit, ScriptedRunner
from tests.support.helpers import run_script
from tests.support.vendor import reply_with_score

ALL_FIELDS = {"documents": ["We open at 9."], "expected": "At nine."}


@pytest.mark.parametrize("rubric", rubrics.READY_MADE, ids=lambda rubric: rubric.key)
def test_a_ready_made_rubric_is_the_same_judge_as_its_flag(rubric, vendor, monkeypatch, call):
    for name, value in vendor.env().items():
        monkeypatch.setenv(name, value)
    best = next(iter(rubric.scale))
    vendor.default = reply_with_score(best)
    with Providers() as providers, Kit({rubric.key: rubric.to_flag("openai:gpt-6-luna")}) as kit:
        judges = [
            rubric.judge("openai:gpt-6-luna", runner=providers),
            kit.ai.create_judge(rubric.key, kit.context, runner=providers),
        ]
        results = [call(judge.evaluate, "When?", "Nine.", **ALL_FIELDS) for judge in judges]
    lower = rubric is rubrics.TOXICITY
    assert [(r.score, r.value) for r in results] == [(0 if lower else 1, best)] * 2
    assert [judge.lower_is_better for judge in judges] == [lower] * 2
    assert {(result.direction, result.passed) for result in results} == {("declared", True)}
    assert vendor.requests[0].raw == vendor.requests[1].raw
    assert judges[0].fingerprint() == judges[1].fingerprint()
    assert rubrics.find(rubric.key.upper().replace("-", "_")) is rubric


@pytest.mark.parametrize(
    ("rubric", "need"), [(rubrics.FAITHFULNESS, "documents"), (rubrics.CORRECTNESS, "expected")]
)
def test_a_rubric_fails_without_its_required_fields(rubric, need):
    runner = ScriptedRunner(1)
    result = rubric.judge(runner=runner).evaluate("q", "a")
    assert result.error_kind == "config" and need in result.error_message and not runner.calls


def test_a_rubric_judge_needs_only_a_model_name(vendor, monkeypatch):
    with pytest.raises(RouteError, match="ANTHROPIC_API_KEY"):
        rubrics.RELEVANCE.judge("anthropic:claude-sonnet-5")
    for name, value in vendor.env().items():
        monkeypatch.setenv(name, value)
    vendor.default = reply_with_score("no")
    polite = Rubric("Is it polite to {{who}}?", key="polite", scale={"yes": 1, "no": 0})
    judge = polite.judge(
        "anthropic:claude-sonnet-5", variables={"who": "guests"}, parameters={"temperature": 0}
    )
    result = judge.evaluate("q", "a")
    assert (result.score, result.metric_key) == (0, "$ld:ai:judge:polite")
    assert (
        vendor.requests[0].body["temperature"] == 0
        and "polite to guests" in vendor.requests[0].text
    )


def test_invalid_arguments_raise_immediately():
    with pytest.raises(MisuseError, match="needs a model"):
        rubrics.RELEVANCE.judge()
    with pytest.raises(RouteError, match="ROUTE:NAME"):
        rubrics.RELEVANCE.judge("gpt-6-luna")
    for text, scale in [(" ", None), ("{{#open}}", None), ("Rate it.", [5, 1])]:
        with pytest.raises(ValueError):
            Rubric(text, scale=scale)


def test_a_plain_function_gets_the_rubric_in_its_input():
    def model(input, output_type):
        assert input.sample.output == "a" and not input.prompt
        return RunnerResult("", LDAIMetrics(True), parsed={"reasoning": input, "score": 2})

    judge = Rubric("Is it kind to {{who}}?", scale=[1, 2]).judge(runner=model)
    assert judge.evaluate("q", "a", variables={"who": "us"}).reasoning == (
        "Is it kind to us?\n\nThe score must be a whole number from 1 to 2.\n\n"
        "MESSAGE HISTORY:\nq\n\nRESPONSE TO EVALUATE:\na"
    )


def test_faithfulness_has_no_labels_for_the_local_judge():
    assert "scale" not in rubrics.FAITHFULNESS.to_flag("local")["model"]["custom"]
    assert rubrics.TOXICITY.to_flag("local")["model"]["custom"]["scale"]


def test_a_plain_function_gets_the_rubric_in_a_comparison_too():
    def model(input, output_type):
        assert input.is_comparison and input.startswith("Is it kind?")
        return RunnerResult('{"score": 0.5}', LDAIMetrics(True))

    assert Rubric("Is it kind?").judge(runner=model).compare("q", "a", "b").preference == "tie"


def test_a_rubric_renders_its_context_and_otherwise_does_not_import_the_base_sdk():
    def echo(input, output_type):
        return {"reasoning": input, "score": 1}

    rubric = Rubric("For {{ldctx.key}}.")
    for context, key in [(None, "ldai-rubric"), (Context.create("ann"), "ann")]:
        result = rubric.judge(runner=echo, context=context).evaluate("q", "a")
        assert result.reasoning.startswith(f"For {key}.")
    source = """
        import sys
        from ldai.rubrics import Rubric
        judge = Rubric("For {{who}}.").judge(runner=lambda input, schema: '{"score": 1}')
        print(judge.evaluate("q", "a", variables={"who": "us"}).score, "ldclient" in sys.modules)
    """
    assert run_script(source).split() == ["1.0", "False"]
