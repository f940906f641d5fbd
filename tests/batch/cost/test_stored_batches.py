"""An interrupted `--batch-api` run as 0.3.0 stored it: one batch downloaded, and one pending."""

import json
import shutil

from typer.testing import CliRunner

from ldai import batch
from ldai.cli._app import app
from tests.support.batch_api import FakeBatch
from tests.support.helpers import ROOT


def test_stored_run_resumes_with_no_new_request(server, tmp_path):
    shutil.copytree(ROOT / "tests/stored/batch_api_1", tmp_path, dirs_exist_ok=True)
    pending = json.loads((tmp_path / "vendor_batch.json").read_text())
    server.batches[pending["id"]] = FakeBatch(
        pending["id"], "responses", pending["bodies"], {"input_file_id": "file-0"}
    )
    command = "eval rows.csv --flags flags.json --judge accuracy --judge tone --out out.jsonl"
    result = CliRunner().invoke(app, [*command.split(), "--batch-api"])
    assert result.exit_code == 0, result.output
    scores = sorted(record.score for record in batch.load_results("out.jsonl"))
    assert scores == [0.25, 0.25, 0.5, 0.5, 0.75, 0.75]
    assert (server.direct_bodies, list(server.batches)) == ([], [pending["id"]])
