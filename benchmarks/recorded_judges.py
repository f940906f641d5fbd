"""Replays published judges' verdicts through a loopback model, and prints their statistics.

Run it with `python -m benchmarks.recorded_judges`. LDAI_TEST_DATA names a directory that has
recorded-judges/nq301-gpt4.jsonl (Kamalloo et al., github.com/ehsk/OpenQA-eval) and
recorded-judges/llmbar.jsonl (Zeng et al., github.com/princeton-nlp/LLMBar).
"""

import asyncio
import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import ldclient
import numpy as np

from ldai import batch
from ldai.batch._data.labels import build_labels
from ldai.providers import Providers
from ldai.testing import Kit, judge_flag
from tests.support.vendor import FakeVendor, reply_with_score

LABEL_COUNT = 150
DRAW_COUNT = 500
CONTEXT = ldclient.Context.create("replay")


def read_rows(name):
    path = Path(os.environ["LDAI_TEST_DATA"], "recorded-judges", name)
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def add_tag(text, *tag):
    """Mark a response, so that the loopback model can look up the verdict that it was given."""
    return f"<<{':'.join(map(str, tag))}>> {text}"


def parse_tags(request):
    return [tuple(map(int, tag.split(":"))) for tag in re.findall(r"<<([\d:]+)>>", request.text)]


def replay_nq301(judge, vendor, draw_count):
    recorded = read_rows("nq301-gpt4.jsonl")
    vendor.default = lambda request: reply_with_score(
        recorded[parse_tags(request)[0][0]]["judge_score"]
    )
    rows = [
        batch.Row(row["input"], add_tag(row["output"], n), row["id"], label=float(row["label"]))
        for n, row in enumerate(recorded)
    ]
    results = batch.run(rows, [judge])
    [(series, entries)] = results.entries.items()

    def summarize_entries(subset):
        return batch.summarize(replace(results, entries={series: subset})).judges[0]

    overall = summarize_entries(entries)
    truth = np.mean([row["label"] for row in recorded])
    votes = [tuple(float(vote == "Yes") for vote in row["annotators"][:2]) for row in recorded]
    annotators = summarize_entries(
        [replace(e, annotations=build_labels(votes[e.row - 1])) for e in entries]
    ).annotators
    print(f"NQ301: {overall.scored:,} answers, {overall.errors} errors")
    print(f"  Kappa of GPT-4 against the final label: {overall.labels.agreement.kappa:.3f}")
    print(f"  Kappa between the first two annotators: {annotators.kappa:.3f}")
    print(f"  Alpha: annotators {annotators.alpha:.3f}, GPT-4 {annotators.judge_alpha:.3f}")
    print(f"  GPT-4 passes {overall.pass_rate:.1%}, and annotators {truth:.1%}")
    print("  Interval of its pass rate: [{:.3f}, {:.3f}]".format(*overall.pass_rate_interval))

    random, outcomes = np.random.default_rng(0), []
    unlabelled = [replace(entry, annotations=()) for entry in entries]
    for _ in range(draw_count):
        indices, masked = random.choice(len(entries), LABEL_COUNT, replace=False), list(unlabelled)
        for index in indices:
            masked[index] = entries[index]
        if corrected := summarize_entries(masked).corrected_interval:
            labels_only = summarize_entries(
                [entries[index] for index in indices]
            ).corrected_interval
            outcomes.append(
                (np.ptp(corrected), np.ptp(labels_only), corrected[0] <= truth <= corrected[1])
            )
    width, labels_only_width, covered = np.mean(outcomes, axis=0)
    withheld_count, ratio = draw_count - len(outcomes), width / labels_only_width
    print(f"  With {LABEL_COUNT} labels, over {draw_count:,} draws ({withheld_count} withheld):")
    print(f"    Width {width:.3f}, against {labels_only_width:.3f} from the labels alone")
    print(f"    {1 - ratio:.0%} narrower, worth {ratio**-2:.1f}x")
    print(f"    It contained the rate of all the labels in {covered:.1%} of the draws")


def replay_llmbar(judge, vendor, model):
    pairs = [pair for pair in read_rows("llmbar.jsonl") if pair["task"] == "Natural"]

    def build_reply(request):
        index, first_side = parse_tags(request)[0]
        return reply_with_score(
            float(pairs[index]["winner"][model][first_side - 1] == str(first_side))
        )

    async def compare_all():
        return [
            await judge.compare_async(
                pair["input"], *(add_tag(pair[f"output_{side}"], n, side) for side in (1, 2))
            )
            for n, pair in enumerate(pairs)
        ]

    vendor.default = build_reply
    outcomes = asyncio.run(compare_all())
    # A tie here is right in one order and wrong in the other.
    credit = [
        0.5 if c.preference == "tie" else c.preference == "ab"[pair["label"] - 1]
        for pair, c in zip(pairs, outcomes, strict=True)
    ]
    consistency = np.mean([c.order_changed is False for c in outcomes])
    print(f"LLMBar Natural, {len(pairs)} pairs, {model}: {np.mean(credit):.1%} accurate, ", end="")
    print(f"and the same answer in {consistency:.0%} of swaps")


def main(draw_count=DRAW_COUNT):
    if "LDAI_TEST_DATA" not in os.environ:
        sys.exit(__doc__)
    flags = {"recorded": judge_flag(provider="OpenAI")}
    with FakeVendor(strict=False) as vendor:
        providers = Providers(routes={"openai": vendor.route("chat")})
        with Kit(flags, runner_factory=providers) as kit:
            judge = kit.ai.create_judge("recorded", CONTEXT)
            replay_nq301(judge, vendor, draw_count)
            for model in ("GPT-4", "ChatGPT"):
                replay_llmbar(judge, vendor, model)


if __name__ == "__main__":
    main()
