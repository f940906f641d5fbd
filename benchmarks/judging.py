"""Runs judges against a loopback model, on ldai or on the official SDK, whichever is installed.

`rate_limits.py` and `bill.py` start it with a job as JSON. It prints "ready", waits for a line,
and then prints how many scores it got.
"""

import asyncio
import json
import logging
import sys

from harness import QUESTION, USER, flag, ld_client

import ldai

IS_LDAI = hasattr(ldai, "Criterion")


def make_answer(number, tokens):
    """Return a text of that many tokens, at four characters each. No two start alike."""
    return (f"{number}: " + "The refund is due. " * tokens)[: 4 * tokens]


def make_judge_function(rubric_tokens, judges, combine):
    """Return a function that judges one response, and counts its scores."""
    model = {"name": "gpt-6-luna"}
    flags = {
        f"judge-{n}": flag(
            (f"Rubric {n}. " + "Check each claim. " * rubric_tokens)[: 4 * rubric_tokens],
            evaluationMetricKey=f"$ld:ai:judge:{n}",
            model=model,
        )
        for n in range(judges)
    }
    if IS_LDAI:
        from ldai.providers import Providers

        ai = ldai.LDAIClient(ld_client(flags), runner_factory=Providers())
        evaluator = ldai.Evaluator([ai.create_judge(key, USER) for key in flags], combine=combine)
        evaluate = evaluator.evaluate_async
    else:
        ai = ldai.LDAIClient(ld_client(flags))
        evaluate = ldai.Evaluator([ai.create_judge(key, USER) for key in flags]).evaluate

    async def judge(text):
        return sum(result.score is not None for result in await evaluate(QUESTION, text))

    return judge


async def main(responses, callers, sizes, rubric_tokens=12, judges=1, combine=False):
    judge, numbers = make_judge_function(rubric_tokens, judges, combine), iter(range(responses))

    async def run_caller():
        return sum([await judge(make_answer(n, sizes[n % len(sizes)])) for n in numbers])

    print("ready", flush=True)
    sys.stdin.readline()
    print(sum(await asyncio.gather(*(run_caller() for _ in range(callers)))), flush=True)


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    asyncio.run(main(**json.loads(sys.argv[1])))
