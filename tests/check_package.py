"""Installs ldai as users do, from the wheel and from a git URL, and uses it outside the checkout.

Run it with `make test-package`.
"""

import os
import re
import shlex
import shutil
import tempfile
import venv
from pathlib import Path

import tests.conftest  # noqa: F401  It takes a developer's own keys out of the environment.
from tests.support.docs import reply_to_any_request, run_command
from tests.support.helpers import ROOT
from tests.support.tutorial import follow_tutorial
from tests.support.vendor import FakeVendor

NEEDS_EXTRA = {
    "cli": "import ldai.batch",
    "journal": "from ldai.journal import Journal; Journal('journal.db')",
    "otel": "import ldai.otel",
    "local": "from ldai.providers.local import GroundednessRunner as G; G()",
    "aws": "from ldai.providers import *; "
    "Providers(route='b', routes={'b': Route('converse', 'http://127.0.0.1', aws_region='r')})",
}
OFFICIAL = "launchdarkly-server-sdk-ai"


def run_pip(*arguments):
    run_command(["uv", "pip", *arguments, "--python", "env"])


def run_python(*arguments, status=0):
    return run_command(["env/bin/python", *arguments], status)


def check_without_extras():
    shutil.copy(ROOT / "examples/manual_flow.py", ".")
    assert "$ld:ai:judge:accuracy 0.9" in run_python("manual_flow.py")
    assert "pip install '.[cli]'" in run_command(["env/bin/ldai", "--help"], status=2)
    for extra, source in NEEDS_EXTRA.items():
        assert f"pip install '.[{extra}]'" in run_python("-c", source, status=1)


def check_first_steps(directory):
    """Run `ldai init`, the command that it prints, and the tutorial."""
    programs = {name: [Path("env/bin", name).absolute()] for name in ("python", "ldai")}
    Path(directory).mkdir()
    with FakeVendor() as vendor:
        vendor.default = reply_to_any_request
        options = {"cwd": directory, "env": {**os.environ, **vendor.env()}}
        output = run_command([*programs["ldai"], "init", "evals"], **options)
        command = shlex.split(re.search("^  ldai (.*)", output, re.MULTILINE)[1])
        assert "faithfulness" in run_command([*programs["ldai"], *command], **options)
        assert "faithfulness" in Path(directory, "evals/report.html").read_text()
        vendor.requests.clear()
        follow_tutorial(vendor, directory, programs, os.environ)
    assert vendor.violations == []


def check_clash_with_the_official_sdk():
    """Leave ldai damaged, as installing and removing that SDK does."""
    run_pip("install", "--no-deps", f"{OFFICIAL}==1.2.0", "chevron")
    assert "has overwritten some of ldai's files" in run_python("-c", "import ldai", status=1)
    run_pip("uninstall", OFFICIAL, "chevron")
    assert "has deleted some of ldai's files" in run_command(["env/bin/ldai", "--help"], status=1)


def create_git_url():
    """Commit the checkout as it stands to a repository of its own."""
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "--git-dir=ldai.git"]
    run_command(["git", "init", "--bare", "ldai.git"])
    run_command([*git, f"--work-tree={ROOT}", "add", "--all"])
    run_command(
        [*git, f"--work-tree={ROOT}", "commit", "--no-gpg-sign", "--no-verify", "-m", "Test"]
    )
    return f"git+{Path('ldai.git').absolute().as_uri()}"


def main():
    run_command(["uv", "build", "--wheel", "--out-dir", "dist", ROOT])
    [wheel] = Path("dist").glob("*.whl")
    venv.create("env", symlinks=True)
    run_pip("install", wheel)
    check_without_extras()
    run_pip("install", f"{wheel}[cli,journal]")
    check_first_steps("from-wheel")
    print("The wheel works.")

    check_clash_with_the_official_sdk()
    run_pip("install", "--force-reinstall", "--no-deps", create_git_url())
    check_first_steps("from-git")
    print("A git URL works, and repairs what the official SDK broke.")


if __name__ == "__main__":
    os.environ.pop("PYTHONPATH", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        main()
