import json

import pytest
from typer.testing import CliRunner

from ldai.cli._app import app
from ldai.testing import judge_flag
from tests.support.batch_api import FakeBatchVendor

MODELS = {"openai": "gpt-6-luna", "anthropic": "claude-sonnet-5"}
ROW_COUNT = 6


@pytest.fixture(params=MODELS)
def route(request):
    return request.param


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The fake vendor, in a working directory with rows.csv. Row n is scored n / 10."""
    monkeypatch.chdir(tmp_path)
    lines = "".join(f"q{n},s={n / 10} \n" for n in range(ROW_COUNT))
    (tmp_path / "rows.csv").write_text(f"input,output\n{lines}")
    with FakeBatchVendor() as server:
        for name, value in server.get_environment().items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def write_flags(tmp_path, route):
    def write_flags(rubric="Is it right?", **model_fields):
        flags = {}
        for key in ("accuracy", "tone"):
            flags[key] = judge_flag(provider=route, metric_key=f"$ld:ai:judge:{key}")
            flags[key]["messages"] = [{"role": "system", "content": f"{key}: {rubric}"}]
            flags[key]["model"] = {"name": MODELS[route], **model_fields}
        (tmp_path / "flags.json").write_text(json.dumps({"flagValues": flags}))

    write_flags()
    return write_flags


@pytest.fixture
def run_eval(server, write_flags):
    def run_eval(options="--batch-api --out out.jsonl", exit_code=0):
        command = f"eval rows.csv --flags flags.json --judge accuracy {options}"
        result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return run_eval
