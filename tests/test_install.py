"""What users see when launchdarkly-server-sdk-ai has been installed over ldai, or removed."""

import os
import shutil
import sys

import pytest

from tests.support.docs import run_command
from tests.support.helpers import ROOT, run_script

REMAINING_MODULES = [
    "batch",
    "checks",
    "client",
    "journal",
    "models",
    "otel",
    "providers.local",
    "pytest_plugin",
    "rubrics",
    "testing",
    "tracker",
    "cli",
]
IMPORT_EACH = f"""
import importlib
for name in {REMAINING_MODULES}:
    try:
        importlib.import_module("ldai." + name)
    except ImportError as error:
        print(name, error)
"""


@pytest.mark.parametrize("damage", ["overwritten", "deleted"])
def test_each_remaining_module_reports_the_cause_and_the_repair(tmp_path, damage):
    package = shutil.copytree(ROOT / "ldai", tmp_path / "ldai")
    for name in ("__init__.py", "models.py", "providers/__init__.py"):
        (package / name).unlink(missing_ok=True)
        if damage == "overwritten":
            (package / name).write_text("import ldai.tracker\n" * (name == "__init__.py"))
    (tmp_path / "pytest.py").touch()
    # Without site-packages, a whole copy of ldai cannot stand in for the damaged one.
    env = {**os.environ, "PYTHONPATH": ""}
    lines = run_command(
        [sys.executable, "-S", "-c", IMPORT_EACH], cwd=tmp_path, env=env
    ).splitlines()
    assert [line.split()[0] for line in lines] == REMAINING_MODULES
    for line in lines:
        assert f"has {damage} some of ldai's files" in line
        assert "pip uninstall -y launchdarkly-server-sdk-ai" in line


def test_importing_an_official_sdk_name_explains_the_conflict():
    with pytest.raises(ImportError, match=r"ldai\.log belongs to launchdarkly.*force-reinstall"):
        from ldai import log  # noqa: F401


@pytest.mark.parametrize(
    "trigger",
    [
        "import atexit; atexit.register(evaluate)",
        "import os; os.wait() if os.fork() else (evaluate(), os._exit(0))",
        "import gevent; gevent.joinall([gevent.spawn(evaluate) for _ in 'ab'], raise_error=True)",
    ],
    ids=["exit", "fork", "gevent"],
)
def test_lazy_imports_resolve_on_first_use(trigger):
    source = f"""
        if "gevent" in {trigger!r}:
            from gevent import monkey
            monkey.patch_all()
        import sys
        import ldai
        assert [name for name in sys.modules if name.startswith("ldai.")] == ["ldai._version"]

        async def run(input, output_type):
            return '{{"score": 1}}'

        def evaluate():
            from ldai.rubrics import Rubric
            panel = ldai.Panel([Rubric("Rate it.").judge(runner=run)])
            print(ldai.Evaluator(panel).evaluate("q", "a")[0].score, flush=True)

        {trigger}
    """
    assert set(run_script(source).split()) == {"1.0"}
