"""Gets several judges' verdicts from one model call, which sends the conversation once."""

import asyncio
import re
from collections.abc import Sequence
from copy import replace

from ldai._concurrency.call_context import CallContext, Deadline, current_call, get_call_context
from ldai._evaluation.criterion import Criterion
from ldai._evaluation.protocols import PlannedCall, find_sample_error
from ldai._evaluation.results import Verdict
from ldai._json import to_data
from ldai._judges.base import BaseJudge, JudgeProxy, ModelCall
from ldai._judges.verdict_parser import parse_verdict_object, raise_if_refusal
from ldai._messages.reply_json import parse_whole_object, strip_all_thinking
from ldai._messages.sample import Sample
from ldai._runners.runner import ChatRequest
from ldai.errors import MisuseError, RunError, format_error, get_error_tokens
from ldai.models import LDAIMetrics, LDMessage, RunnerResult, TokenUsage

_INSTRUCTION = (
    "Grade the response once for each rubric below. Apply each rubric on its own, as if the others "
    "were not there, and give its verdict under its name."
)


def combine_judges(judges: Sequence[BaseJudge], sample: Sample) -> list[Criterion]:
    """Return a member of one call for each judge. One that rejects `sample` fails separately."""
    valid = [judge for judge in judges if find_sample_error(judge, sample) is None]
    if len(valid) < 2:
        return list(judges)
    call = _SharedCall(valid, sample)
    members = (_CombinedJudgeMember(call, index) for index in range(len(valid)))
    return [next(members) if judge in valid else judge for judge in judges]


class _SharedCall:
    """One call for several judges. The last member to start sends it, and the others wait."""

    def __init__(self, judges: Sequence[BaseJudge], sample: Sample) -> None:
        self.judges = judges
        # Field names are limited to the characters that every vendor allows.
        keys = (re.sub(r"[^A-Za-z0-9_]", "_", judge.key)[:50] for judge in judges)
        self._field_names = [f"{number}_{key}" for number, key in enumerate(keys, 1)]
        self._sample = sample
        self._deadlines: list[Deadline] = []
        self._done = asyncio.Event()
        self._outcome: RunnerResult | Exception = RunError("the shared call timed out", "timeout")

    async def get_outcome(self) -> RunnerResult | Exception:
        own = get_call_context()
        self._deadlines.append(own.deadline)
        if len(self._deadlines) == len(self.judges):
            deadline = Deadline(
                own.deadline.get_remaining_seconds(),
                excludes_throttle_time=own.deadline.excludes_throttle_time,
                parents=self._deadlines,
            )
            try:
                with current_call.set(CallContext(deadline, own.priority, own.application_loop)):
                    self._outcome = await self.judges[0].adapter.call_async(self._build_request())
            except Exception as error:
                self._outcome = error
            finally:
                self._done.set()
        await self._done.wait()
        return self._outcome

    def _build_request(self) -> ChatRequest:
        rubrics, properties = [_INSTRUCTION], {}
        for name, judge in zip(self._field_names, self.judges, strict=True):
            request = judge.build_request(self._sample)
            text = "\n\n".join(map(_format_rubric_message, request.prompt or ()))
            rubrics.append(f'<rubric name="{name}">\n{text}\n</rubric>')
            properties[name] = judge.scale.build_schema("explanation")
        assert request.output_type
        request.output_type |= {"properties": properties, "required": list(properties)}
        request.prompt = [LDMessage("system", "\n\n".join(rubrics))]
        request.check = lambda reply: [self.parse(reply, i) for i in range(len(self.judges))]
        return request

    def parse(self, reply: RunnerResult, index: int) -> Verdict:
        verdicts = to_data(reply.parsed) if reply.parsed else parse_whole_object(reply.content)
        try:
            verdicts = verdicts or parse_whole_object(strip_all_thinking(reply.content))
        except ValueError as error:
            raise RunError(str(error), "verdict") from None
        if not isinstance(verdicts, dict):
            raise RunError("the reply is not exactly one JSON object of verdicts", "verdict")
        raise_if_refusal({n: v for n, v in verdicts.items() if n not in self._field_names})
        verdict = verdicts.get(self._field_names[index])
        return parse_verdict_object(verdict, self.judges[index].scale)


class _CombinedJudgeMember(JudgeProxy):
    """One judge of a shared call, with that judge's own scale, run and result."""

    def __init__(self, call: _SharedCall, index: int) -> None:
        super().__init__(call.judges[index])
        self._call, self._index = call, index

    async def check_async(self, sample: Sample) -> Verdict:
        with ModelCall(self.config) as call:
            outcome = await self._call.get_outcome()
            if isinstance(outcome, Exception):
                raise self._copy_error(outcome)
            call.metrics = LDAIMetrics(True, self._divide_tokens(outcome.metrics.tokens))
            return replace(self._call.parse(outcome, self._index), tokens=call.metrics.tokens)

    def estimate_calls(self, sample: Sample) -> list[PlannedCall]:
        [own] = self._call.judges[self._index].estimate_calls(sample)
        sample_tokens = (own.input_tokens - own.prefix_tokens) // len(self._call.judges)
        return [replace(own, input_tokens=own.prefix_tokens + sample_tokens)]

    def _copy_error(self, error: Exception) -> Exception:
        if isinstance(error, MisuseError):
            return error
        source = error if isinstance(error, RunError) else RunError("")
        tokens = self._divide_tokens(get_error_tokens(error))
        return RunError(format_error(error), source.cause, status=source.status, tokens=tokens)

    def _divide_tokens(self, tokens: TokenUsage | None) -> TokenUsage | None:
        """Return this member's even fraction, such that the fractions sum to `tokens`."""
        if tokens is None:
            return None
        size, input, output = len(self._call.judges), tokens.input or 0, tokens.output or 0
        other = (tokens.total or 0) - input - output
        counts = (other, input, output, tokens.cached or 0, tokens.cache_write or 0)
        other, input, output, *cache = (n // size + (self._index < n % size) for n in counts)
        requests = tuple(r._replace(share=r.share / size) for r in tokens.requests)
        return TokenUsage(other + input + output, input, output, *cache, requests=requests)


def _format_rubric_message(message: LDMessage) -> str:
    return message.content if message.role == "system" else f"{message.role}: {message.content}"
