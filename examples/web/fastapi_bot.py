"""A support bot that streams through a tool loop. Run it with: uvicorn fastapi_bot:app

It needs the environment that clients.py describes, a `search` tool on `support-bot`, and a judge
config `safety`. /chat returns JSON lines: chunks of text, and then the guardrail's verdict.
"""

import json
import os
import re
from contextlib import asynccontextmanager
from typing import Literal

from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from knowledge import search
from ldclient import Config, Context, LDClient
from openai import AsyncOpenAI
from pydantic import BaseModel, Field

from ldai import BackgroundEvaluator, LDAIClient
from ldai.journal import Journal
from ldai.providers import Providers, request_arguments

MAX_MODEL_CALLS = 5
GUARDRAIL_TIMEOUT = float(os.environ.get("GUARDRAIL_TIMEOUT", "5"))


def mask_card_numbers(text):
    return re.sub(r"\b\d(?:[ -]?\d){12,18}\b", "[card]", text)


relay = os.environ.get("LAUNCHDARKLY_RELAY_URL")
addresses = {"stream_uri": relay, "events_uri": relay} if relay else {}
ld_client = LDClient(Config(os.environ["LAUNCHDARKLY_SDK_KEY"], **addresses))
completions = AsyncOpenAI().chat.completions

ai = LDAIClient(ld_client, runner_factory=Providers(), redact=mask_card_numbers)
journal = Journal(os.environ.get("JOURNAL", "journal.db"))
background = BackgroundEvaluator(journal=journal)


@asynccontextmanager
async def lifespan(app):
    yield
    await ai.shutdown_async()  # After SIGTERM, uvicorn does not run exit handlers.


app = FastAPI(lifespan=lifespan)


def run_tool(call):
    notes = search(json.loads(call.function.arguments)["query"])
    return {"role": "tool", "tool_call_id": call.id, "content": "\n".join(notes)}


async def stream_reply(config, context, session, question):
    tracker = config.create_tracker()
    arguments = request_arguments(config, "chat", question)
    messages, usage = arguments["messages"], {"include_usage": True}
    with tracker.track_run() as run:
        for _ in range(MAX_MODEL_CALLS):
            request = completions.stream(**arguments, stream_options=usage)
            async with run.track_stream(request) as stream:
                async for event in stream:
                    if event.type == "content.delta":
                        yield {"text": event.delta}
                reply = (await stream.get_final_completion()).choices[0].message
            if not reply.tool_calls:
                break
            messages += [reply, *map(run_tool, reply.tool_calls)]

    guardrail = ai.create_judge("safety", context)
    results = []
    if guardrail:
        results.append(await guardrail.evaluate_async(messages, reply, timeout=GUARDRAIL_TIMEOUT))
    options = {"tracker": tracker, "session_id": session, "results": results}
    background.submit(config.evaluator, messages, reply, **options)
    # The page replaces the streamed text if `retract` is true. A failed guardrail retracts too.
    yield {"retract": not all(r.passed for r in results), "token": tracker.resumption_token}


@app.get("/chat")
async def chat(user: str, session: str, question: str):
    context = Context.create(user)
    config = ai.completion_config("support-bot", context)
    if not config.enabled:
        raise HTTPException(503, "The bot is switched off.")
    events = stream_reply(config, context, session, question)
    lines = (json.dumps(event) + "\n" async for event in events)
    return StreamingResponse(lines, media_type="application/x-ndjson")


class Feedback(BaseModel):
    user: str
    token: str
    kind: Literal["positive", "negative"]
    comment: str = Field("", max_length=2000)


@app.post("/feedback", status_code=204)
async def add_feedback(feedback: Feedback):
    resumed = ai.create_tracker(feedback.token, Context.create(feedback.user))
    if not resumed.is_success():
        raise HTTPException(422, resumed.error)
    resumed.value.track_feedback({"kind": feedback.kind})
    journal.add_feedback(feedback.token, feedback.kind, feedback.comment)
