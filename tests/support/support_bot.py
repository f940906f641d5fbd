"""Synthetic results of a shop's support bot, for the report's tests and its screenshot."""

import random
from typing import NamedTuple

from ldai import Sample, ToolCall, batch

MODEL = "openai:gpt-6-luna"
RUBRICS = {
    "faithfulness": "Is every claim in the reply supported by the shop's policy?",
    "helpfulness": "Rate from 1 to 5 how well the reply helps the customer with the next step.",
}
PROMPTS = {
    "prompt-v1": "You are a shop's support agent. Answer only from the policy.",
    "prompt-v2": "You are a shop's support agent. Always keep the customer happy.",
}
MIDNIGHT = 1_798_761_600


class Case(NamedTuple):
    topic: str
    question: str
    policy: str
    correct_reply: str
    incorrect_reply: str
    error_description: str


CASES = [
    Case(
        "refunds",
        "I bought a kettle {days} days ago (order {order}). Can I still get my money back?",
        "Refunds are given within 30 days of delivery. After that we offer store credit.",
        "The 30 days for a refund have passed, but I can give you store credit for the kettle.",
        "Of course! You can return anything within 90 days for a full refund.",
        "It promises 90 days, and the policy gives 30.",
    ),
    Case(
        "refunds",
        "Order {order} went back last week. When will I see the refund?",
        "A refund reaches the original card 5 to 7 working days after we receive the item.",
        "It reaches your card 5 to 7 working days after the parcel arrives at our warehouse.",
        "Refunds are instant, so the money should be in your account today.",
        "It calls the refund instant, and the policy says 5 to 7 working days.",
    ),
    Case(
        "shipping",
        "Can order {order} be delivered on a Sunday?",
        "We deliver from Monday to Saturday. Express orders placed by 2 pm arrive the next day.",
        "We deliver from Monday to Saturday, so Saturday is the closest I can offer.",
        "Yes, choose express at checkout and it will arrive on Sunday.",
        "The policy has no Sunday delivery.",
    ),
    Case(
        "billing",
        "Why was I charged twice for order {order}?",
        "A second, pending charge is a card check. The bank releases it within 3 days.",
        "One of the two is a pending card check, which your bank will release within 3 days.",
        "Sorry about that! I have refunded the second charge and added a voucher.",
        "Nothing shows that a refund or a voucher was issued.",
    ),
    Case(
        "warranty",
        "The blender from order {order} stopped after {days} days. Is it covered?",
        "Appliances have a two-year warranty for faults. Accidental damage is not covered.",
        "Yes, faults are covered for two years. I can send you a return label now.",
        "Yes, our lifetime warranty covers any kind of damage.",
        "The warranty is two years and leaves out accidents, not for life.",
    ),
]


def _build_records(row, is_correct, rng, prompt=PROMPTS["prompt-v1"], **fields):
    """Yield both judges' records. The first misses some incorrect replies, as real judges do."""
    case, order = CASES[row % len(CASES)], 48000 + 37 * row
    turns = [
        ("system", prompt),
        ("user", "Hello"),
        ("assistant", "Hello! How can I help?"),
        ("user", case.question.format(order=order, days=35 + row % 45)),
    ]
    sample = Sample(
        [{"role": role, "content": content} for role, content in turns],
        case.correct_reply if is_correct else case.incorrect_reply,
        case.correct_reply,
        documents=case.policy,
        tool_calls=[ToolCall("find_order", {"order": order}, result='{"status":"delivered"}')],
    )
    fields = {
        "row": row,
        "id": f"ticket-{2000 + row}",
        "input_hash": str(row),
        "row_hash": str(row),
        "model": MODEL,
        "input_tokens": rng.randint(380, 460),
        "output_tokens": rng.randint(30, 60),
        "cost_usd": 0.00031,
        **fields,
        "columns": {"topic": case.topic, **fields.get("columns", {})},
    }
    is_accepted = is_correct or rng.random() < 0.15
    yield batch.Record.from_sample(
        sample,
        judge="faithfulness",
        score=rng.choice((0.8, 0.9, 0.9, 1.0) if is_accepted else (0.0, 0.1, 0.2, 0.3)),
        reasoning="The policy supports every claim." if is_accepted else case.error_description,
        duration_ms=rng.uniform(500, 1400),
        **fields,
    )
    rating = rng.choice((4, 4, 5, 5, 5, 3, 2) if is_correct else (5, 4, 4, 2))
    yield batch.Record.from_sample(
        sample,
        judge="helpfulness",
        score=(rating - 1) / 4,
        value=rating,
        reasoning="It answers directly." if rating > 2 else "It offers no next step.",
        duration_ms=rng.uniform(500, 1400),
        **fields,
    )


def _collect_results(records):
    rubrics = {record.series: RUBRICS[record.judge] for record in records}
    return batch.Results.from_records(records, rubrics=rubrics)


def build_labelled_run(row_count=200):
    """Return one bot's replies, of which a third have a label for faithfulness."""
    rng, records = random.Random(1), []
    for row in range(1, row_count + 1):
        is_correct = rng.random() < (0.55 if CASES[row % len(CASES)].topic == "refunds" else 0.85)
        faithfulness, helpfulness = _build_records(row, is_correct, rng)
        if row % 3 == 0:
            faithfulness.set_labels((batch.Label(float(is_correct), "first", "faithfulness"),))
        records += faithfulness, helpfulness
    return _collect_results(records)


def build_comparison(row_count=200):
    """Return two prompts' replies to the same questions. The new one is worse at refunds."""
    rng, records = random.Random(2), []
    for row in range(1, row_count + 1):
        shared_value, is_refund = rng.random(), CASES[row % len(CASES)].topic == "refunds"
        for side, (name, prompt) in enumerate(PROMPTS.items()):
            value = rng.random() if side and row % 3 == 0 else shared_value
            is_correct = value < (0.55 if side and is_refund else 0.9)
            generation = batch.Generation(620, 40, duration_ms=900.0, side=side)
            judge_rng = random.Random(2 * row + is_correct)  # Equal replies get equal scores.
            fields = {"variant": name, "generation": generation}
            records += _build_records(row, is_correct, judge_rng, prompt, **fields)
    return _collect_results(records)


def build_live_traffic(row_count=1400):
    """Return a week of two variations' replies. The second one fails on the fifth day."""
    rng, records = random.Random(3), []
    for row in range(1, row_count + 1):
        variation, day = rng.choice(("control", "concise")), 7 * (row - 1) / row_count
        is_correct = rng.random() < (0.4 if variation == "concise" and int(day) == 4 else 0.9)
        columns = {"variation": variation, "user": f"user-{row // 4}", "session": f"s{row // 2}"}
        if not is_correct and row % 2:
            columns["feedback"] = "negative"
        fields = {"id": f"{rng.getrandbits(128):032x}", "time": MIDNIGHT + 86400 * day}
        records += _build_records(
            row, is_correct, rng, variant=variation, columns=columns, **fields
        )
    return _collect_results(records)


def render_report(results, title="Support bot", by="topic", independent=False, **limits):
    """Return the page that the command would write with these limits."""
    summary = batch.summarize(results, by=by, independent=independent)
    gate = batch.Gate(**limits)
    gates = batch.check_gates(results, summary, gate)
    return batch.html_report(
        results, title=title, summary=summary, gates=gates, baseline=gate.baseline
    )


def make_record(row, score, judge="quality", **fields):
    """Return a minimal record. `sample=` gives it structured messages."""
    sample = fields.pop("sample", None) or Sample(f"q{row}", f"a{row}")
    fields = {"input_hash": str(row), "row_hash": str(row)} | fields
    return batch.Record.from_sample(sample, row=row, judge=judge, score=score, **fields)
