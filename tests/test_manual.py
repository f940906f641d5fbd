"""What the manual shows outside its runnable samples is what the product does."""

import json
import re
from pathlib import Path

import pytest

from ldai.testing import ScriptedRunner, judge_flag
from tests.support.docs import read_blocks
from tests.support.helpers import ROOT, run_python

DOCS = ROOT / "docs"


def read_table(page, first_heading):
    """The first two cells of each row of the table that has this heading."""
    rows = (DOCS / page).read_text().partition(f"| {first_heading} |")[2].partition("\n\n")[0]
    found = re.findall(r"^\| `(.*?)`.*? \| (.*?) \|", rows, re.MULTILINE)
    assert found
    return found


def read_block(page, language, title=""):
    return next(b.code for b in read_blocks(DOCS / page) if b[:2] == (language, title))


def test_the_judge_gets_the_sections_shown(make_judge):
    runner = ScriptedRunner(1)
    documents = ["We open at 9:00.", "We are closed on Sundays."]
    make_judge(runner).evaluate(
        "When do you open?", "At nine.", expected="At 9:00.", documents=documents
    )
    assert runner.calls[0].input == read_block("judges.md", "text").rstrip()


@pytest.mark.parametrize("reply", [reply for reply, _ in read_table("judges.md", "Reply")])
def test_the_replies_shown_fail(make_judge, reply):
    assert make_judge(ScriptedRunner(reply)).evaluate("q", "a").error_kind == "verdict"


@pytest.mark.parametrize(("rubric", "scale"), read_table("rubrics.md", "The rubric says"))
def test_the_rubrics_shown_state_their_scales(kit, make_judge, rubric, scale):
    kit.set_flag("accuracy", judge_flag(rubric))
    assert str(make_judge(ScriptedRunner(1)).scale).endswith(scale)


def test_ldai_check_prints_what_is_shown(tmp_path):
    Path(tmp_path, "flags.json").write_text(read_block("rubrics.md", "json", "flags.json"))
    _, *arguments = read_block("rubrics.md", "sh").split()
    assert run_python("-m", "ldai.cli", *arguments, cwd=tmp_path) == read_block(
        "rubrics.md", "text"
    )


def test_the_flags_shown_resolve(kit):
    kit.set_flag("triage-agent", {"_ldMeta": {"enabled": True}, "instructions": "Help."})
    for page in ("configs.md", "managed.md"):
        for shown in read_blocks(DOCS / page):
            if shown.language == "json":
                kit.set_flag(Path(shown.title).stem, json.loads(shown.code))
    bot = kit.ai.completion_config("support-bot", kit.context)
    assert bot.enabled and not bot.problems and bot.judge_configuration.judges[0].key == "accuracy"
    agent = kit.ai.agent_graph("support-graph", kit.context).get_node("order-agent").get_config()
    assert list(agent.tools) == ["look_up_order"] and not agent.problems


def test_the_cascade_shown_is_the_example():
    source = (ROOT / "examples/cascade.py").read_text()
    assert source[source.index("class Cascade") :] in (DOCS / "criteria.md").read_text()
