"""The vendors' own SDKs, with strict validation, as clients of the fake batch APIs."""

import json

import anthropic
import openai
import pytest

from tests.support.batch_api import EXPIRED, build_error, reply_with_embedded_score


@pytest.fixture
def bodies(run_eval, server):
    """Three bodies that ldai batched. The server now answers, expires and fails one each."""
    run_eval()
    server.reply_in_batch = lambda format, body: {
        0: reply_with_embedded_score(format, body),
        1: EXPIRED,
        2: build_error(400, "Invalid"),
    }[bodies.index(body)]
    bodies = server.batched_bodies[:3]
    return bodies


@pytest.mark.parametrize("route", ["openai"])
def test_openai_sdk_completes_a_batch(bodies):
    items = [
        {"custom_id": str(index), "method": "POST", "url": "/v1/responses", "body": body}
        for index, body in enumerate(bodies)
    ]
    with openai.OpenAI(_strict_response_validation=True) as client:
        content = "\n".join(map(json.dumps, items)).encode()
        file = client.files.create(file=("requests.jsonl", content), purpose="batch")
        created = client.batches.create(
            input_file_id=file.id, endpoint="/v1/responses", completion_window="24h"
        )
        own, earlier = client.batches.list()
        assert (own.id, list(earlier.metadata)) == (created.id, ["ldai_batch"])
        assert [each.id for each in client.files.list(purpose="batch")] == [file.id]
        ended = client.batches.retrieve(created.id)
        assert (ended.status, ended.request_counts.failed) == ("expired", 2)
        line = json.loads(client.files.content(ended.output_file_id).text)
        reply = openai.types.responses.Response.model_validate(line["response"]["body"])
        assert (line["custom_id"], '"score"' in reply.output_text) == ("0", True)
        assert len(client.files.content(ended.error_file_id).text.splitlines()) == 2
        assert client.files.delete(file.id).deleted


@pytest.mark.parametrize("route", ["anthropic"])
def test_anthropic_sdk_completes_a_batch(bodies):
    with anthropic.Anthropic(_strict_response_validation=True) as client:
        batches = client.messages.batches
        requests = [{"custom_id": str(index), "params": body} for index, body in enumerate(bodies)]
        created = batches.create(requests=requests)
        assert [each.id for each in batches.list()] == [created.id]
        assert batches.retrieve(created.id).processing_status == "ended"
        types = {line.custom_id: line.result.type for line in batches.results(created.id)}
        assert types == {"0": "succeeded", "1": "expired", "2": "errored"}
        assert batches.delete(created.id).id == created.id
