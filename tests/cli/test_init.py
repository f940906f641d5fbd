import json
import re
from pathlib import Path

import pytest

from ldai.providers._routes import BUILT_IN_ROUTES
from tests.support.docs import reply_to_any_request


def list_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def read_judge(directory):
    flag = json.loads(Path(directory, "flags.json").read_text())["flagValues"]["faithfulness"]
    return flag["provider"]["name"]


@pytest.fixture
def no_keys(ldai, monkeypatch):
    for row in BUILT_IN_ROUTES.values():
        for variable in row.key_variables:
            monkeypatch.delenv(variable, raising=False)


@pytest.mark.parametrize("route", ["openai", "anthropic"])
def test_the_printed_command_runs_on_the_vendor_whose_key_is_set(
    ldai, vendor, no_keys, monkeypatch, route
):
    monkeypatch.setenv(f"{route.upper()}_API_KEY", "sk-SECRET")
    vendor.default = reply_to_any_request
    printed = ldai("init evals")
    assert f"{route.upper()}_API_KEY is set" in printed
    assert (read_judge("evals"), vendor.requests) == (route, [])
    assert "SECRET" not in f"{printed}{list_files('evals')}"

    ldai(re.search("^  ldai (.*)", printed, re.MULTILINE)[1])
    assert len(vendor.requests) == 12
    assert all("DOCUMENTS:" in received.text for received in vendor.requests)
    assert "faithfulness" in Path("evals/report.html").read_text()
    ldai("check --flags evals/flags.json")
    ldai("eval --suite evals/suite.toml --generate support-bot --out new.jsonl")


def test_with_no_key_the_judge_is_local(ldai, no_keys, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", " ")
    assert "runs on this machine" in ldai("init evals")
    assert read_judge("evals") == "local"
    ldai("check --flags evals/flags.json --no-routes")


def test_route_without_a_default_model_requires_one(ldai, no_keys, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "k")
    assert "--model azure:NAME" in ldai("init evals", status=2)
    assert "ROUTE:NAME" in ldai("init evals --model gpt-6-luna", status=2)
    assert not Path("evals").exists()
    ldai("init evals --model azure:mine")
    assert read_judge("evals") == "azure"


@pytest.mark.parametrize(
    "name", ["flags.json", "suite.toml", "replies.csv", "results.jsonl", "report.html"]
)
def test_nothing_is_written_if_a_file_exists(ldai, name):
    Path("evals").mkdir()
    Path("evals", name).write_text("mine")
    assert name in ldai("init evals", status=2)
    assert list_files("evals") == {name: b"mine"}


def test_directory_is_quoted_for_the_shell(ldai):
    assert "--suite 'my evals/suite.toml'" in ldai("init", "my evals")
