"""A question about a photo is judged with the same request through every interface."""

import pytest

from ldai import BackgroundEvaluator, EvaluationJob, ToolCall, batch
from ldai.journal import Journal
from tests.messages.fixtures import PDF, PHOTO_QUESTION, PNG

REPLY = "A green dot."
HISTORY = [
    {"role": "system", "content": "For example:\nuser: What is this?\nassistant: A cat."},
    *PHOTO_QUESTION,
    {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "a", "name": "scan", "input": {}}],
    },
    {
        "role": "tool",
        "tool_call_id": "a",
        "content": [{"type": "document", "source": {"type": "base64", "data": PDF.base64}}],
    },
]


@pytest.fixture
def routed_kit(make_routed_kit, format, vendor):
    vendor.default = lambda received: received.answer({"explanation": "Fine.", "score": 1})
    return make_routed_kit(format)


def test_photo_question_has_the_same_bytes_on_every_path(routed_kit, vendor, tmp_path):
    ai, context = routed_kit.ai, routed_kit.context
    judge = ai.create_judge("accuracy", context)

    assert judge.evaluate(HISTORY, REPLY).score == 1
    with BackgroundEvaluator() as background:
        background.submit(judge, HISTORY, REPLY)
    job = EvaluationJob.create(["accuracy"], context, HISTORY, REPLY)
    ai.run_job(EvaluationJob.from_json(job.to_json()))
    rows = [{"input": HISTORY, "output": REPLY}]
    batch.run(rows, [judge], out=tmp_path / "results.jsonl")
    batch.run(batch.DataFile(tmp_path / "results.jsonl"), [judge])
    for name in ("export.jsonl", "export.csv"):
        batch.write_rows(tmp_path / name, rows)
        batch.run(batch.DataFile(tmp_path / name), [judge])

    assert len(vendor.requests) == 7 and len({received.raw for received in vendor.requests}) == 1
    request = vendor.requests[0].raw.decode()
    assert request.count(PNG.base64) == request.count(PDF.base64) == 1
    assert request.count("[calls scan(") == 1 and "> assistant: A cat." in request


def test_journal_export_is_judged_again_identically(ldai, routed_kit, vendor, tmp_path):
    judge = routed_kit.ai.create_judge("accuracy", routed_kit.context)
    with Journal(tmp_path / "journal.db") as journal, BackgroundEvaluator(journal=journal) as queue:
        queue.submit(judge, HISTORY, REPLY, tool_calls=[ToolCall("log", result={"ok": True})])
    ldai("report journal.db --export export.jsonl")
    batch.run(batch.DataFile(tmp_path / "export.jsonl"), [judge])
    assert len(vendor.requests) == 2 and vendor.requests[0].raw == vendor.requests[1].raw


def test_stored_result_is_reused_only_for_the_same_photo(routed_kit, vendor, tmp_path):
    judge = routed_kit.ai.create_judge("accuracy", routed_kit.context)
    call_counts = []
    for data in (PNG.data, PNG.data, PNG.data + b"\0"):
        question = {"role": "user", "content": ["What is this?", PNG.from_bytes(data)]}
        rows = [{"input": [question], "output": REPLY}]
        batch.run(rows, [judge], out=tmp_path / "results.jsonl")
        call_counts.append(len(vendor.requests))
    assert call_counts == [1, 1, 2]
