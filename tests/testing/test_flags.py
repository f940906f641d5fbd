import pytest

from ldai.testing import agent_flag, completion_flag, graph_flag, judge_flag


@pytest.mark.parametrize(
    ("build", "wrong", "right"),
    [
        (judge_flag, "prompt", "rubric"),
        (judge_flag, "evaluationMetricKey", "metric_key"),
        (completion_flag, "messages", "prompt"),
        (completion_flag, "output_format", "outputFormat"),
        (agent_flag, "prompt", "instructions"),
        (lambda **options: graph_flag("a", {}, **options), "enable", "enabled"),
    ],
)
def test_an_unknown_keyword_is_refused_and_the_right_one_is_named(build, wrong, right):
    with pytest.raises(TypeError, match=rf"^[a-z]+_flag\(\) has no argument '{wrong}'.* {right}"):
        build(**{wrong: "text"})


def test_parameters_are_not_dropped_without_a_model():
    with pytest.raises(ValueError, match="require a model"):
        judge_flag(model=None, parameters={"temperature": 0})


def test_other_fields_keep_their_own_spelling():
    assert judge_flag(isInverted=True)["isInverted"] is True
