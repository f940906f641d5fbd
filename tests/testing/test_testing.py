import asyncio

import pytest

from ldai import Evaluator, MisuseError
from ldai.checks import Contains
from ldai.testing import ScriptedRunner, assert_passes, assert_passes_async, judge_flag
from tests.support.helpers import run_python


def test_failure_message_distinguishes_an_error_from_a_low_score(make_judge):
    criteria = [
        Contains("a"),
        make_judge(ScriptedRunner({"score": 0.2, "reasoning": "Wrong.\x1b[2J"}), sampling_rate=0),
        make_judge(ScriptedRunner(0.2), "toxicity", lower_is_better=True),
        make_judge(ScriptedRunner(OSError("down")), "tone"),
    ]
    with pytest.raises(AssertionError) as caught:
        assert_passes(criteria, "q", "a", threshold=0.7)
    assert str(caught.value).splitlines() == [
        "1 of 4 criteria missed the threshold, and 1 could not score",
        "pass  Contains: 1 (needs >= 0.7)",
        "FAIL  accuracy: 0.2 (needs >= 0.7; higher is assumed to be better)",
        "      Wrong.\\x1b[2J",
        "pass  toxicity: 0.2 (needs <= 0.7)",
        "      Scripted.",
        "ERROR tone: no score (runner failure)",
        "      OSError: down",
    ]


def test_a_pass_returns_the_results_and_nothing_passes_by_default():
    assert asyncio.run(assert_passes_async(Contains("a"), "q", "a"))[0].score == 1
    for nothing in ([], None, Evaluator.noop()):
        with pytest.raises(MisuseError):
            assert_passes(nothing, "q", "a")


def test_each_judge_uses_its_own_threshold_by_default(make_judge):
    judge = make_judge(ScriptedRunner(0.7), threshold=0.8)
    with pytest.raises(AssertionError, match=r"needs >= 0\.8"):
        assert_passes(judge, "q", "a")
    assert assert_passes(judge, "q", "a", threshold=0.6)[0].score == 0.7


def test_undeclared_inverted_direction_is_rejected(kit):
    kit.set_flag("invents", judge_flag("Rate the hallucination from 0 to 1. Lower is better."))
    runner = ScriptedRunner(1)
    with pytest.raises((MisuseError, AssertionError), match=r"lower is better|needs <="):
        assert_passes(kit.ai.create_judge("invents", kit.context, runner=runner), "q", "a")


def test_the_plugin_loads_ldai_only_for_tests_that_use_it(tmp_path):
    (tmp_path / "test_app.py").write_text(
        "import sys\n"
        "def test_unrelated():\n"
        "    assert 'ldai.pytest_plugin' in sys.modules\n"
        "    assert not {'pydantic', 'ldclient'} & set(sys.modules)\n"
        "def test_with_the_kit(ldai_kit):\n"
        "    assert not ldai_kit.ai.completion_config('x', ldai_kit.context).enabled\n"
    )
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "2 passed" in run_python("-m", "pytest", "-p", "ldai", cwd=tmp_path, env=env)
