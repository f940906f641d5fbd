"""Builds judged responses for a journal, and reads them back."""

import base64
import contextlib
import json
import sqlite3
from datetime import UTC, datetime, timedelta

from ldai import Criterion, JudgedResponse, JudgeResult, Sample, TokenUsage
from ldai.journal._database import open_database
from ldai.journal._reading import JournalReader, ResponseFilter


class NamedCriterion(Criterion):
    served_by = ("gpt-5", "OpenAI")

    def check(self, sample):
        raise NotImplementedError


def make_judged_response(
    input="q", output="a", *, hours_ago=0, user="ada", scores=None, fields=None, **metadata
):
    """A score of None is a failure, and for the judge `toxicity` lower is better."""
    scores = {"accuracy": 1.0} if scores is None else scores
    results = [
        JudgeResult(key, key, True, error_kind="runner", error_message="It broke.")
        if score is None
        else JudgeResult(key, key, True, True, score, f"About {output}.", TokenUsage(12, 10, 2), 5)
        for key, score in scores.items()
    ]
    return JudgedResponse(
        Sample(input, output, **fields or {}),
        results,
        [NamedCriterion(key, lower_is_better=key == "toxicity") for key in scores],
        datetime.now(UTC) - timedelta(hours=hours_ago),
        **{"config_key": "bot", "context_key": user, "context_keys": {"user": user}, **metadata},
    )


def read_stored_responses(path_or_url, **filters):
    """Unlike `Journal.find_responses`, this neither creates nor upgrades the journal."""
    with contextlib.closing(open_database(path_or_url)) as database:
        return list(JournalReader(database).find_responses(ResponseFilter(**filters)))


def read_journal_files(path):
    return b"".join(file.read_bytes() for file in path.parent.glob(f"{path.name}*"))


def make_token(run_id):
    fields = {"runId": run_id, "configKey": "bot", "version": 1}
    return base64.urlsafe_b64encode(json.dumps(fields).encode()).decode()


def read_stored_outputs(path_or_url):
    return [response.sample.output for response in read_stored_responses(path_or_url)]


@contextlib.contextmanager
def lock_database(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield
