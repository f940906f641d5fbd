"""Grade an agent's code change with checks and an agent judge. Set ANTHROPIC_API_KEY."""

import sys
import tempfile
from pathlib import Path

from ldai import Evaluator
from ldai.checks import FileContains, RunCommand
from ldai.providers import Providers
from ldai.testing import Kit, judge_flag

TASK = "Add a slugify function to text.py."
RUBRIC = "Read the change. Score 1 if it does what the task asks, simply, and 0 if it does not."
flags = {"code-review": judge_flag(RUBRIC, provider="Anthropic", model="claude-sonnet-5")}

with tempfile.TemporaryDirectory() as workspace, Kit(flags, runner_factory=Providers()) as kit:
    Path(workspace, "text.py").write_text(
        "def slugify(s):\n    return '-'.join(s.lower().split())\n"
    )
    test = "from text import slugify; assert slugify('A b') == 'a-b'"
    evaluator = Evaluator(
        [
            # First, so that it sees the work as the agent left it, before any command runs.
            kit.ai.create_agent_judge("code-review", kit.context),
            FileContains("text.py", "def slugify", key="defined"),
            RunCommand([sys.executable, "-c", test], key="works"),
        ],
        timeout=120,
    )
    for result in evaluator.evaluate(TASK, "I added slugify.", workspace=workspace):
        print(result.judge_config_key, result.score if result.success else result.error_message)
