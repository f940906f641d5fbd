"""Runs the samples of a page of the docs, in order, with LaunchDarkly and the vendors on loopback.

| Fence | What is process with it |
|---|---|
| Any with `title="NAME"` | Saved as the file NAME |
| `python` | Run. A page's samples share their names |
| `py` | Run only by the integration tests, since it needs a real model |
| `toml` | Saved as suite.toml |
| `sh` | Each `ldai` and `python` command is run. It must exit with 0, or as `# exits with N` says |
"""

import functools
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import ldclient
import ldclient.async_config
from typer.testing import CliRunner

from ldai import LDAIClient, LDTool
from ldai.cli._app import app
from ldai.providers import Providers
from ldai.testing import agent_flag, completion_flag, graph_flag, judge_flag
from tests.support.helpers import ROOT
from tests.support.launchdarkly_api import FakeLaunchDarklyApi
from tests.support.vendor_replies import FakeResponse

ORDER_TOOL = LDTool("look_up_order", parameters={"type": "object", "properties": {"number": {}}})
OPENAI = {"provider": "OpenAI", "model": "gpt-6-luna"}
FLAGS = {
    "support-bot": completion_flag(judges={"accuracy": 1}, **OPENAI),
    **{key: judge_flag(**OPENAI) for key in ("accuracy", "tone", "groundedness")},
    "triage-agent": agent_flag(**OPENAI),
    "order-agent": agent_flag(tools=[ORDER_TOOL], **OPENAI),
    "support-graph": graph_flag("triage-agent", {"triage-agent": ["order-agent"]}),
}
_FENCE = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    title: str
    code: str


def read_blocks(page):
    return [Block(*found) for found in _FENCE.findall(page.read_text())]


def list_code_blocks(page):
    return [(block.language, block.code) for block in read_blocks(page)]


def parse_commands(code):
    """Give (arguments, exit status) for each `ldai` and `python` command of a shell sample."""
    for line in re.findall(r"^(?:ldai|python) .*", code.replace("\\\n", ""), re.MULTILINE):
        status = re.search(r"# exits with (\d+)", line)
        yield shlex.split(line, comments=True), int(status[1]) if status else 0


def reply_to_any_request(received, label_index=0):
    """Reply to any request. A judge gets 0.75, or a scale's label or highest number."""
    if received.output_mode == "prompt" and "submit_verdict" not in received.text:
        return FakeResponse("Soon.")
    verdict = _build_value(
        next(_find_schemas(received.body), {"properties": {"score": {}}}), label_index
    )
    if received.output_mode == "prompt":
        return FakeResponse(calls=[("submit_verdict", verdict)])
    return received.answer(verdict)


def _find_schemas(value):
    """Find the schema of a verdict, or of several, wherever the wire format puts it."""
    if isinstance(value, dict) and "properties" in value:
        if '"score"' in json.dumps(value):
            yield value
    elif isinstance(value, (dict, list)):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _find_schemas(part)


def _build_value(schema, label_index):
    if "properties" in schema:
        return {
            name: _build_value(part, label_index) for name, part in schema["properties"].items()
        }
    if options := schema.get("enum"):
        return options[label_index] if isinstance(options[0], str) else max(options)
    return "Because." if schema.get("type") == "string" else 0.75


def run_samples(page, python_fence, vendor, launchdarkly, monkeypatch):
    """Run a page in the current directory. It may assume `ai`, `context`, FLAGS and replies.csv."""
    for key, payload in FLAGS.items():
        launchdarkly.set_flag(key, payload)
    for name, value in {**vendor.env(), "LAUNCHDARKLY_SDK_KEY": "k", "GATEWAY_KEY": "k"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("LAUNCHDARKLY_STREAM_URI", launchdarkly.url)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    addresses = dict.fromkeys(("base_uri", "stream_uri", "events_uri"), launchdarkly.url)
    for module, name in ((ldclient, "Config"), (ldclient.async_config, "AsyncConfig")):
        monkeypatch.setattr(module, name, functools.partial(getattr(module, name), **addresses))

    vendor.default = reply_to_any_request
    Path("flags.json").write_text(json.dumps({"flagValues": FLAGS}))
    Path("replies.csv").write_text("input,output,ok\n2 + 2?,4,yes\n3 + 3?,7,no\n")
    with ldclient.LDClient(ldclient.Config("k")) as ld_client, FakeLaunchDarklyApi() as api:
        api.add_judge("accuracy", "$ld:ai:judge:accuracy")
        for name, value in api.get_environment_variables().items():
            monkeypatch.setenv(name, value)
        ai = LDAIClient(ld_client, runner_factory=Providers())
        names = {"os": os, "ai": ai, "context": ldclient.Context.create("user-123")}
        for language, title, code in read_blocks(page):
            if title or language == "toml":
                Path(title or "suite.toml").write_text(code)
            elif language == python_fence:
                exec(compile(code, str(page), "exec"), names)
            elif language == "sh":
                for arguments, status in parse_commands(code):
                    _run_in_process(arguments, status)
        ai.close()
        names["ai"].close()


def _run_in_process(arguments, status):
    if arguments[0] == "ldai":
        result = CliRunner().invoke(app, arguments[1:], catch_exceptions=False)
        assert result.exit_code == status, result.output
    elif Path(arguments[1]).exists():  # Only a script that the page has shown.
        run_command([sys.executable, *arguments[1:]], status)


def run_command(arguments, status=0, **options):
    """Run a command in a process of its own, and return what it output."""
    process = subprocess.run(arguments, capture_output=True, text=True, **options)
    assert process.returncode == status, f"{arguments}\n{process.stdout}{process.stderr}"
    return process.stdout + process.stderr


def follow_page(page, directory, programs, env):
    """Do only what a page says, as a reader would, and yield each command's output.

    `programs` maps `python` and `ldai` to the arguments that start them.
    """
    for language, title, code in read_blocks(page):
        if title:
            Path(directory, title).write_text(code)
        elif language == "sh":
            for (program, *arguments), status in parse_commands(code):
                yield run_command([*programs[program], *arguments], status, cwd=directory, env=env)
