import os
import re
import sys

import pytest

from ldai import rubrics
from tests.support.docs import run_samples
from tests.support.helpers import ROOT
from tests.support.tutorial import follow_tutorial

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
WITH_SAMPLES = [
    page
    for page in PAGES
    if "```python\n" in page.read_text() or page.name in ("README.md", "flags.md")
]


@pytest.mark.parametrize("page", WITH_SAMPLES, ids=lambda page: page.name)
def test_the_samples_run(page, vendor, launchdarkly, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run_samples(page, "python", vendor, launchdarkly, monkeypatch)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def test_links_resolve():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken, "\n".join(broken)


def test_tutorial_is_self_contained(vendor, tmp_path):
    programs = {"python": [sys.executable], "ldai": [sys.executable, "-m", "ldai.cli"]}
    follow_tutorial(vendor, tmp_path, programs, {**os.environ, "PYTHONPATH": str(ROOT)})


def test_the_table_of_rubrics_has_their_labels_and_scores():
    page = (ROOT / "docs/rubrics.md").read_text()
    for rubric in rubrics.READY_MADE:
        labels = ", ".join(f"{label} {score:g}" for label, score in rubric.scale.items())
        assert re.search(
            rf"^\| `{rubric.key.upper().replace('-', '_')}` .* {labels} \|", page, re.M
        )


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text(), re.M)
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))
