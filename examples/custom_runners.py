"""A sync runner and an async one, each built from the flag's model and rubric.

They call any Chat Completions server: set OPENAI_BASE_URL and OPENAI_API_KEY.
"""

import asyncio
import json
import os

import httpx

from ldai import LDAIMetrics, RunnerResult, TokenUsage
from ldai.testing import Kit, judge_flag

URL = os.environ.get("OPENAI_BASE_URL", "https://api.openai.com/v1") + "/chat/completions"
HEADERS = {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}


def build_request_body(config, input, output_type):
    format_message = {"role": "system", "content": f"Reply in JSON: {json.dumps(output_type)}"}
    rubric = [message.to_dict() for message in config.messages]
    return {
        "model": config.model.name,
        "messages": [*rubric, format_message, {"role": "user", "content": input}],
    }


def to_result(response):
    body = response.raise_for_status().json()
    usage = body["usage"]
    tokens = TokenUsage(usage["total_tokens"], usage["prompt_tokens"], usage["completion_tokens"])
    return RunnerResult(body["choices"][0]["message"]["content"], LDAIMetrics(True, tokens))


class SyncRunner:
    def __init__(self, config):
        self.config = config

    def run(self, input, output_type=None):
        body = build_request_body(self.config, input, output_type)
        return to_result(httpx.post(URL, json=body, headers=HEADERS, timeout=60))


class AsyncRunner:
    def __init__(self, config):
        self.config = config

    async def run(self, input, output_type=None):
        body = build_request_body(self.config, input, output_type)
        async with httpx.AsyncClient(headers=HEADERS, timeout=60) as http:
            return to_result(await http.post(URL, json=body))


kit = Kit({"accuracy": judge_flag("Rate the response's accuracy.", model="gpt-6-luna")})

# A class is a factory: it gets the resolved config. Either runner works with either method.
for factory in (SyncRunner, AsyncRunner):
    judge = kit.ai.create_judge("accuracy", kit.context, runner=factory)
    blocking = judge.evaluate("What is 2 + 2?", "4")
    awaited = asyncio.run(judge.evaluate_async("What is 2 + 2?", "4"))
    print(factory.__name__, blocking.score, awaited.score)
