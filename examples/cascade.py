"""A criterion made of two others: a cheap check first, and the judge only if that does not match.

It needs no more code to get token budgets, cost estimates, spans, and the early stop on a bad
key. Its `fingerprint` lets a batch reuse stored results.
"""

from ldai import Criterion, Sample, Verdict
from ldai.checks import Equals


class Cascade(Criterion):
    def __init__(self, judge: Criterion) -> None:
        super().__init__(key="correct", metric_key=judge.metric_key)
        self.exact = Equals(ignore_case=True)
        self.judge = judge

    async def check_async(self, sample: Sample) -> Verdict:
        match = await self.exact.evaluate_sample_async(sample)
        if match.score == 1:
            return Verdict(1.0, "It is one of the expected answers.")
        # A miss proves nothing, since a right answer can be worded in many ways.
        return await self.judge.check_async(sample)

    def fingerprint(self) -> str | None:
        judge = self.judge.fingerprint()
        return judge and f"exact match, then {judge}"
