"""The batch peer: pydantic-evals' LLMJudge."""

import asyncio
import time

from harness import ANSWER, QUESTION, case
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import LLMJudge


@case
def batch_256():
    return batch(256)


@case
def batch(concurrency=64):
    # One model object, since a name would make the peer build a client for each row.
    model = OpenAIChatModel("gpt-4o")
    judge = LLMJudge("Rate the accuracy of the response.", model, include_input=True)
    cases = [Case(name=str(n), inputs=f"{QUESTION} {n}") for n in range(1000)]
    dataset = Dataset(name="benchmark", cases=cases, evaluators=[judge])

    async def reply(question):
        return ANSWER

    started = time.perf_counter()
    report = asyncio.run(dataset.evaluate(reply, max_concurrency=concurrency, progress=False))
    assert sum(bool(row.assertions) for row in report.cases) == 1000
    return 1000 / (time.perf_counter() - started)
