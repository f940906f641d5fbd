"""What the README promises a user who has no account, with the real local model."""

import json
import re

from tests.support.docs import list_code_blocks
from tests.support.helpers import ROOT, run_python


def test_the_readme_shows_what_its_sample_prints(capsys):
    samples = dict(list_code_blocks(ROOT / "README.md"))
    exec(samples["py"], {})
    assert capsys.readouterr().out == samples["text"]


def test_what_init_writes_with_no_key_runs_as_it_is(tmp_path):
    printed = run_python("-m", "ldai.cli", "init", cwd=tmp_path)
    command = re.search("^  ldai (.*)", printed, re.MULTILINE)[1].split()
    [judge] = json.loads(run_python("-m", "ldai.cli", *command, "--json", cwd=tmp_path))["judges"]
    assert judge["scored"] == 12
    assert judge["agreement"]["accuracy"] > 0.9
