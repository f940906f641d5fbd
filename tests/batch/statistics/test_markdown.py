import re
from html import escape

from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from ldai import batch
from tests.support.scores import compare_scores

ALLOWED_TAGS = {
    "h2",
    "p",
    "strong",
    "table",
    "thead",
    "tbody",
    "tr",
    "th",
    "td",
    "details",
    "summary",
}
FRAGMENTS = [
    *"\\`*_[]()<>|&~$#!@:-+ \n1a.",
    "<img src=x>",
    "&amp;",
    "http://x.io",
    "www.x.io",
    "```",
]


def render_report(results, by=None, title="Report"):
    summary = batch.summarize(results, by=by)
    text = batch.markdown_report(summary, batch.check_gates(results, summary, batch.Gate()), title)
    return text, MarkdownIt().enable(["table", "strikethrough"]).render(text)


def test_verdict_comes_first_and_worse_rows_are_listed():
    text, html = render_report(compare_scores([1] * 30, [0] * 12 + [1] * 18))
    assert text.startswith("## Report\n\n**FAILED. quality / new: the scores got worse")
    assert "<td>row 10</td>" in html and "Read first: Worse on quality (5 of 12)" in html
    assert text.partition("<details>")[0].count("\n") <= 24


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join))
@example("![x](http://x.io) @team #12 \\| :tada: `a` <b>")
@example("    ")
@example("1. ")
def test_user_text_creates_no_markup(fragment):
    text = f"{fragment}x"
    shared = {"judge": text, "id": text, "input": text, "output": "", "columns": {"topic": text}}
    records = [
        batch.Record(
            row=row, score=1.0 - side, variant=f"{text}{side}", generation=generation, **shared
        )
        for row in (1, 2)
        for side, generation in enumerate([batch.Generation(side=0), batch.Generation(side=1)])
    ]
    labelled = [batch.Record(row=1, score=0.0, label=1.0, reasoning=text, **shared)]
    for results in map(batch.Results.from_records, (records, labelled)):
        _, html = render_report(results, "topic", text)
        assert set(re.findall(r"<(\w+)", html)) <= ALLOWED_TAGS
        assert not re.search(r"[@#]\w|://|www\.|:tada:", html)
        assert f"<td>{escape(' '.join(text.split()))}</td>" in html.replace("\u2060", "")


def test_large_run_fits_in_a_comment():
    records = [
        batch.Record(row=1, judge=f"{n:x>200}", score=1.0, input="q", output="a")
        for n in range(300)
    ]
    text, _ = render_report(batch.Results.from_records(records))
    assert len(text) < 65_536 and text.endswith("too long to show here.\n")
