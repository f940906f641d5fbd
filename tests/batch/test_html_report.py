"""The content of the HTML report. tests/integration/test_report_page.py uses it in a browser."""

import html
import json
import re

import pytest

from ldai import MediaPart, Message, Sample, batch
from ldai.batch._reports.page import data as page_data
from ldai.batch._reports.page import selection
from ldai.testing import AsyncScriptedRunner, completion_flag, judge_flag
from tests.support.command import ldai  # noqa: F401
from tests.support.support_bot import make_record, render_report
from tests.support.vendor import reply_with_score


def make_results(scores, **fields):
    return batch.Results.from_records(make_record(n, s, **fields) for n, s in enumerate(scores, 1))


def get_static_text(page):
    """Return the text of the page before any script runs."""
    body = page.partition("<main")[2].partition("</main>")[0].partition(">")[2]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


def get_page_data(page):
    return json.loads(re.search('<script id="data"[^>]*>(.*?)</script>', page)[1])


def render_gated_text(results, **limits):
    return get_static_text(render_report(results, by=None, **limits))


@pytest.mark.parametrize(
    ("score", "lower_is_better", "limit", "verdict", "line"),
    [
        (0.6, False, 0.1, "Passed", "0.600 at least 0.1"),
        (0.6, False, 0.9, "Failed", "0.600 at least 0.9"),
        (0.6, True, 0.1, "Failed", "0.600 at most 0.1"),
        (0.69996, False, 0.7, "Failed", "0.69996 at least 0.7"),
        (0.7, False, 0.7, "Passed", "0.700 at least 0.7"),
    ],
)
def test_page_opens_with_verdict_and_gates(score, lower_is_better, limit, verdict, line):
    text = render_gated_text(
        make_results([score] * 3, lower_is_better=lower_is_better), fail_under=limit
    )
    assert text.startswith(verdict)
    assert f"Mean score quality {line}" in text
    assert "Failed calls quality 0.0% at most 0%" in text


def test_command_passes_gates_groups_and_baseline(ldai, tmp_path):  # noqa: F811
    run = "eval replies.csv --flags flags.json --judge accuracy --html report.html"
    page = tmp_path / "report.html"
    ldai(f"{run} --fail-under 0.1 --out old.jsonl")
    assert get_static_text(page.read_text("utf-8")).startswith("Passed")
    ldai(f"{run} --fail-under 0.9 --baseline old.jsonl --by ok", status=1)
    assert re.match("Failed .* By ok, weakest first", get_static_text(page.read_text("utf-8")))
    responses = get_page_data(page.read_text("utf-8"))["rows"][0]["responses"]
    assert [(r["side"], json.loads(r["line"])["output"]) for r in responses] == [
        ("the baseline", "s=1"),
        ("this run", "s=1"),
    ]


def test_failed_generation_has_no_output(make_judge):
    def task(*arguments):
        raise OSError("The bot is down.")

    results = batch.run([{"input": "q"}], [make_judge(AsyncScriptedRunner(1))], task=task)
    data = get_page_data(render_report(results, by=None))
    [response] = data["rows"][0]["responses"]
    assert (json.loads(response["line"]).get("output"), response["results"][0]["error"]) == (
        None,
        "generation",
    )
    assert "hash" not in response  # It cannot be labelled or downloaded.


def test_gate_that_fails_within_its_limit_is_explained():
    text = render_gated_text(
        make_results([0.78, 0.79] * 100), baseline=make_results([0.8] * 200), margin=0.1
    )
    assert re.search(r"Change in mean quality .*worse beyond doubt\. -0.015 at least -0.1", text)


def test_incomplete_run_is_reported_first():
    records = [make_record(n, 0.9) for n in range(1, 22)]
    results = batch.Results.from_records(records, stopped="The quota is spent.", planned_rows=200)
    reason = "The run stopped early, at 21 of 200 rows. The quota is spent."
    assert get_static_text(batch.html_report(results)).startswith(f"Incomplete {reason}")
    assert render_gated_text(results, fail_under=0.1).startswith(f"Failed {reason}")


@pytest.mark.parametrize("scores", [[], [None], [1.0]])
def test_empty_or_tiny_run_renders(scores):
    assert len(get_page_data(batch.html_report(make_results(scores)))["rows"]) == len(scores)


def test_page_has_full_texts_without_a_results_file(make_judge):
    judge = make_judge(AsyncScriptedRunner(0.6))
    results = batch.run([batch.Row("q", "a" * 3000)], [judge])
    [row] = get_page_data(batch.html_report(results, 0.7, "Title"))["rows"]
    [response] = row["responses"]
    fields = json.loads(response["line"])
    assert (fields["input"], fields["output"]) == ("q", "a" * 3000)
    assert [result["passed"] for result in response["results"]] == [False]


def test_timed_scores_are_averaged_by_period():
    times = {0.0: 1.0, 3599.0: 0.5, 86_400.0: 0.25}
    records = [make_record(n, times[time], time=time) for n, time in enumerate(times, 1)]
    text = get_static_text(batch.html_report(batch.Results.from_records(records)))
    assert "every hour" in text
    assert "1970-01-01 00:00 UTC quality 2 0.750" in text
    assert "1970-01-02 00:00 UTC quality 1 0.250" in text
    assert "over time" not in get_static_text(batch.html_report(make_results([1.0])))


def test_large_run_includes_worst_rows_and_a_random_sample(monkeypatch):
    monkeypatch.setattr(selection, "MAX_ROWS", 120)
    numbers = range(1, 2001)
    results = batch.Results.from_records(
        [make_record(n, None if n == 777 else n / 2000) for n in numbers]
        + [make_record(n, n / 2000, "toxicity", lower_is_better=True) for n in numbers]
    )
    summary, read, original_read = batch.summarize(results), [], results.read
    monkeypatch.setattr(results, "read", lambda e: (read.append(r) or r for r in original_read(e)))
    data = get_page_data(batch.html_report(results, summary=summary))
    included = {row["number"] for row in data["rows"]}
    sampled = {row["number"] for row in data["rows"] if row.get("isSampled")}
    worst = {*range(1, 31), 777, *range(1972, 2001)}
    assert included == worst | sampled
    assert len(sampled) == 60
    assert len(sampled & worst) < 8
    assert len(read) == 2 * 120


def test_text_length_limits_the_row_count(monkeypatch):
    monkeypatch.setattr(selection, "MAX_CHARACTERS", 100_000)
    page = batch.html_report(make_results([n / 100 for n in range(100)], output="x" * 10_000))
    assert "of 100 rows: the 5 worst, and a random sample of 5" in get_static_text(page)


def test_row_keys_are_unique_and_independent_of_row_numbers():
    def get_keys(ids, first_row):
        records = (
            make_record(row, 1.0, id=id, input_hash=f"hash {index}")
            for index, (row, id) in enumerate(enumerate(ids, first_row))
        )
        page = batch.html_report(batch.Results.from_records(records))
        return [row["key"] for row in get_page_data(page)["rows"]]

    keys = get_keys(["same", "same", None, None], 1)
    assert (keys[0], len(set(keys))) == ("same", 4)
    assert get_keys(["same", "same", None, None], 2) == keys


def test_errors_are_counted_by_cause():
    causes = ["server"] + ["rate_limit"] * 3 + ["content_filter"] * 2
    records = [make_record(n, None, error_cause=cause) for n, cause in enumerate(causes, 1)]
    text = get_static_text(batch.html_report(batch.Results.from_records(records)))
    assert "6 errors : 3 rate_limit , 2 content_filter , 1 server" in text


def test_agreement_is_explained_beside_its_cost():
    records = [
        make_record(n, float(n % 2), model="m", cost_usd=0.002, label=float(n % 2 or n < 7))
        for n in range(1, 21)
    ]
    text = get_static_text(batch.html_report(batch.Results.from_records(records)))
    assert re.search(r"on 17 of 20 labelled rows Agreement 85% .{,60} verdicts \$2.00", text)


def test_each_judge_uses_its_own_threshold():
    records = [make_record(1, 0.6, judge, threshold=t) for judge, t in [("a", 0.5), ("b", 0.7)]]
    [row] = get_page_data(batch.html_report(batch.Results.from_records(records)))["rows"]
    assert [result["passed"] for result in row["responses"][0]["results"]] == [True, False]


def test_live_judge_versions_are_separate_series():
    records = [make_record(n, 1.0, time=n, judge_fingerprint=f"v{n}") for n in (1, 2)]
    page = render_report(batch.Results.from_records(records), by=None, independent=True)
    assert len(get_page_data(page)["series"]) == 2


def test_media_is_embedded_once_up_to_the_size_limit(monkeypatch):
    def build_sample(index):
        return Sample([Message("user", (MediaPart.from_bytes(b"GIF89a%d" % index),))], "a")

    records = [make_record(n, 1.0, sample=build_sample(n % 3)) for n in range(1, 10)]
    results = batch.Results.from_records(records)
    assert len(get_page_data(batch.html_report(results))["media"]) == 3
    monkeypatch.setattr(page_data, "MAX_MEDIA_CHARACTERS", 1)
    data = get_page_data(batch.html_report(results))
    assert (len(data["media"]), len(data["rows"])) == (1, 9)


def test_content_security_policy_allows_no_request():
    page = batch.html_report(make_results([1.0]))
    policy = html.unescape(re.search('Content-Security-Policy" content="(.*?)"', page)[1])
    assert policy.startswith("default-src 'none'; style-src 'sha256-")
    assert "unsafe" not in policy


def test_each_side_shows_the_prompt_that_it_was_sent(ldai, vendor, tmp_path):  # noqa: F811
    model = {"provider": "OpenAI", "model": "gpt-5"}
    flags = {name: completion_flag(f"Be {name}.", **model) for name in ("kind", "terse")}
    (tmp_path / "flags.json").write_text(
        json.dumps({"flagValues": flags | {"j": judge_flag(**model)}})
    )
    messages = [{"role": "system", "content": "Be outdated."}, {"role": "user", "content": "Hi"}]
    batch.write_rows("d.jsonl", [{"input": messages, "output": "Hello"}])
    vendor.default = reply_with_score(1)
    command = "eval d.jsonl --flags flags.json --judge j --generate kind --generate terse"
    ldai(f"{command} --html r.html", status=1)
    data = get_page_data((tmp_path / "r.html").read_text("utf-8"))
    prompts = [json.loads(r["line"])["input"][0]["content"] for r in data["rows"][0]["responses"]]
    assert prompts == ["Be kind.", "Be terse."]
    assert data["rubrics"]["j"]
