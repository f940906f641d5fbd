"""Uses the HTML report in Chromium, and its main flows in Firefox too."""

import base64
import csv
import hashlib
import io
import json
import random

import pytest
from selenium.webdriver import ActionChains, Keys

from ldai import MediaPart, Message, Sample, TextPart, ToolCall, batch
from ldai.batch._reports.page import selection
from ldai.testing import judge_flag
from tests.support import support_bot
from tests.support.browser import ReportPage, find_missing_executables, open_browser
from tests.support.command import ldai  # noqa: F401
from tests.support.support_bot import make_record, render_report
from tests.support.vendor import reply_with_score

MARKUP = "</script><img src=x onerror=\"document.title='changed'\"><!--"
GIF = base64.b64decode("R0lGODlhAQABAIAAAP8AAAAAACwAAAAAAQABAAACAkQBADs=")
in_both_browsers = pytest.mark.parametrize("browser_page", ["chromium", "firefox"], indirect=True)
in_chromium = pytest.mark.parametrize("browser_page", ["chromium"], indirect=True)


@pytest.fixture(scope="module")
def browser_page(request, tmp_path_factory):
    if missing := find_missing_executables(request.param):
        pytest.skip(f"{' and '.join(missing)} not installed")
    directory = tmp_path_factory.mktemp("browser")
    with open_browser(directory, request.param) as browser:
        yield ReportPage(browser, directory)


@pytest.fixture
def page(browser_page):
    browser_page.set_viewport(1280)
    yield browser_page
    browser_page.run_script("localStorage.clear()")
    if browser_page.browser.name != "firefox":
        assert browser_page.browser.get_log("browser") == []


def render_records(*records, **options):
    return batch.html_report(batch.Results.from_records(records, **options))


def render_rows(row_count, judges=("quality",), first_row=1):
    rows = range(first_row, first_row + row_count)
    return render_records(*(make_record(n, 1.0, j, id=f"t{n}") for n in rows for j in judges))


def get_question_number(page):
    return int(page.get_text("#label-row .user .text").removeprefix("q"))


def download_labels(page, button="#download-labels", name="labels.csv"):
    return list(csv.DictReader(io.StringIO(page.download(button, name).decode("utf-8-sig"))))


def make_sides(old, new):
    return [
        make_record(1, score, sample=sample, variant=name, generation=batch.Generation(side=side))
        for side, (name, sample, score) in enumerate([("old", old, 0.9), ("new", new, 0.2)])
    ]


@in_chromium
@pytest.mark.parametrize(("width", "color_scheme"), [(1280, "light"), (390, "dark")])
def test_every_view_is_accessible_and_fits(page, width, color_scheme):
    page.set_viewport(width, color_scheme=color_scheme)

    def check_view():
        assert page.find_accessibility_violations() == []
        assert not page.has_horizontal_overflow()

    page.open(render_report(support_bot.build_comparison(6), fail_under=0.99))
    check_view()
    page.click("#list a")
    page.expand("#row-marks", ".good")
    page.click("#row-marks .good")
    check_view()
    page.open(render_report(support_bot.build_labelled_run(6), fail_under=0.1))
    check_view()
    page.click("nav a[data-view=label]")
    page.press("g", "b")
    page.expand("#marks", "li")
    check_view()
    page.open(render_report(support_bot.build_live_traffic(6), by=None, independent=True))
    page.click("#list input")
    check_view()


@in_chromium
def test_phone_shows_text_and_scores_together(page):
    page.set_viewport(390)
    page.open(render_records(make_record(1, 0.25, id="i" * 300, output="w" * 3000)), "#view=rows")
    assert all(map(page.is_in_viewport, ("#list .question", "#list .answer", "#list .badge")))
    page.click("#list a")
    assert "0.25 fail" in page.get_text("dialog")
    assert not page.has_horizontal_overflow()


@in_chromium
def test_each_judge_has_its_own_order_and_filters(page):
    scores = (0.9, 0.4996, 0.1, None)
    quality = [make_record(n, score, label=1.0) for n, score in enumerate(scores, 1)]
    toxicity = [
        make_record(n, score, "toxicity", lower_is_better=True, label=1.0)
        for n, score in enumerate((0.8, 0.1, 0.5, 0.95), 1)
    ]
    page.open(render_records(*quality, *toxicity))
    assert page.get_row_titles() == ["Row 4", "Row 3", "Row 1", "Row 2"]
    page.select(judge="quality")
    assert page.get_row_titles() == ["Row 3", "Row 2", "Row 1", "Row 4"]
    assert "quality 0.4996 fail labelled good" in page.get_texts("#list .scores p")
    page.select(show="errors")
    assert page.get_row_titles() == ["Row 4"]
    page.select(judge="toxicity", show="failed")
    assert page.get_row_titles() == ["Row 4", "Row 1"]
    assert page.get_texts("#list .scores p")[0].startswith("toxicity (lower is better) 0.95 fail")
    page.select(show="passed", sort="best")
    assert page.get_row_titles() == ["Row 2", "Row 3"]
    page.click(".matrix a[href*='quality'][href*='wrongly-failed']")
    assert page.get_row_titles() == ["Row 3", "Row 2"]


@in_chromium
def test_wrongly_passed_rows_are_listed_worst_first(page):
    page.open(render_records(*(make_record(n, n / 10, label=0.0) for n in (6, 9, 7))))
    page.click(".matrix a[href*='wrongly-passed']")
    assert page.get_row_titles() == ["Row 9", "Row 7", "Row 6"]


@in_chromium
def test_model_disagreements_and_flipped_verdicts_are_filters(page):
    first = [make_record(n, 1.0, model="a") for n in (1, 2, 3)]
    second = [make_record(n, float(n != 2), model="b") for n in (1, 2, 3)]
    page.open(render_records(*first, *second, make_record(3, 0.0, model="a", repeat=1)))
    page.select(show="models")
    assert page.get_row_titles() == ["Row 2"]
    page.select(show="flipped")
    assert page.get_row_titles() == ["Row 3"]


@in_chromium
def test_error_filters_include_repeats_and_name_the_cause(page):
    records = [
        make_record(1, None, error_cause="server"),
        make_record(2, 1.0),
        make_record(2, None, error_cause="rate_limit", repeat=1),
        make_record(3, None, not_applicable=True),
    ]
    page.open(render_records(*records))
    page.select(show="errors")
    assert page.get_texts("#list .badge.error") == ["error: rate_limit", "error: server"]
    page.click(".causes a[href*='rate_limit']")
    assert page.get_row_titles() == ["Row 2"]


@in_both_browsers
def test_search_is_normalized_and_shows_the_match(page):
    long_text = "Lorem ipsum. " * 2000 + "The late\nparcel (a+b)."
    records = [
        make_record(1, 1.0, id="t-1", output=long_text),
        make_record(2, 1.0, id="t-2", input="parcel", reasoning="It is late."),
        make_record(
            3, 1.0, id="t-3", documents=("Étude",), output="\ufb01ne customer\u2019s \uff14\uff12"
        ),
    ]
    page.open(render_records(*records))
    for search, titles, matches in [
        ("t-2 ", ["t-2"], ["t-2"]),
        ("PARCEL late", ["t-1", "t-2"], ["late", "parcel", "parcel"]),
        ("étude", ["t-3"], []),
        ("nowhere", [], []),
        ("customer's 42", ["t-3"], ["customer\u2019s", "\uff14\uff12"]),
        ("\u201clate parcel\u201d (a+b", ["t-1"], ["late parcel", "(a+b"]),
    ]:
        page.search(search)
        assert (page.get_row_titles(), page.get_texts("#list mark")) == (titles, matches)
    page.click("#list a")
    assert page.is_in_viewport("dialog mark")
    page.click("dialog .response button")
    assert page.find("dialog .response .text").get_attribute("textContent") == long_text


@in_both_browsers
def test_link_reload_and_back_give_the_same_view(page):
    def get_view():
        return page.get_filter_values(), page.get_row_titles(), page.get_text("#count")

    html = render_report(support_bot.build_labelled_run(150))
    page.open(html)
    page.select(judge="faithfulness", group="refunds", sort="best")
    page.search("order")
    page.click("#next-page")
    view = get_view()
    assert view[0] == ["order", "faithfulness", "", "refunds", "best"]
    assert view[2] == "51 to 60 of 60 rows"

    page.select(show="failed")
    page.browser.back()
    page.wait_until(lambda: get_view() == view)
    page.browser.refresh()
    assert get_view() == view
    page.open(html, "#" + page.browser.current_url.partition("#")[2])
    assert get_view() == view

    page.open(html, "#judge=gone&show=constructor&sort=drop&page=99&id=0&group=x&view=toString")
    assert page.get_filter_values() == ["", "", "", "", "worst"]
    assert page.get_text("#count") == "101 to 150 of 150 rows"
    assert "not on this page" in page.get_text("#missing-row")


@in_both_browsers
def test_back_restores_the_scroll_position(page):
    page.open(render_report(support_bot.build_labelled_run(20)))
    page.run_script("document.querySelector('.groups a').scrollIntoView({block: 'center'})")
    scroll_position = page.run_script("return scrollY")
    page.find(".groups a").click()
    assert page.run_script("return scrollY") > scroll_position > 0
    page.browser.back()
    page.wait_until(lambda: page.run_script("return scrollY") == scroll_position)


@in_chromium
def test_row_link_is_stable_after_a_row_is_inserted(page):
    page.open(render_records(make_record(1, 1.0, id="a"), make_record(2, 0.0, id="b&c")))
    page.click("#list a")
    fragment = "#" + page.browser.current_url.partition("#")[2]
    records = [make_record(n, 1.0, id=id) for n, id in enumerate(["new", "a", "b&c"], 1)]
    page.open(render_records(*records), fragment)
    assert page.get_text("#row-heading") == "b&c"


@in_both_browsers
def test_comparison_is_read_by_keyboard_worst_first(page):
    results = support_bot.build_comparison(40)
    worse = batch.summarize(results).changes[0].worse
    page.open(render_report(results))
    page.find("a[href*='faithfulness'][href*='show=worse']").send_keys(Keys.ENTER)
    assert page.get_row_titles() == [pair.new.id for pair in worse]

    page.press(Keys.TAB * 9, Keys.ENTER)
    assert page.get_text("#row-heading") == worse[0].new.id
    old, new = page.find_all(".verdicts > .part")
    assert old.rect["y"] == new.rect["y"] < page.find("dialog .turn").rect["y"]
    assert old.rect["x"] < new.rect["x"]
    records = list(results.read(worse[0][:2]))
    for record, element in zip(records, (old, new), strict=True):
        for text in (record.variant, record.reasoning, f"{record.score:.2f}", "answered"):
            assert text in element.text
    assert page.get_texts("dialog .response") == [record.output for record in records]
    prompts = [f"system {prompt}" for prompt in support_bot.PROMPTS.values()]
    assert page.get_texts("dialog .turn")[:2] == prompts
    assert page.get_texts("dialog .role")[2:] == ["user", "assistant", "user", "Step 1", "result"]
    assert f"Documents {records[1].documents[0]}" in page.get_texts("dialog .part")
    assert f"Expected answer {records[1].expected}" in page.get_texts("dialog .part")
    assert page.get_text("dialog").count('{"status":"delivered"}') == 1

    page.press("j", "j", "k")
    assert page.get_text("#row-heading") == worse[1].new.id
    page.close_row()
    assert worse[1].new.id in page.browser.switch_to.active_element.text


@in_chromium
def test_diff_marks_one_digit_in_long_replies_on_a_phone(page):
    page.set_viewport(390, 844)
    old, new = (
        Sample("q", f"{'Lorem ipsum. ' * 300}Pay {n} euros. {'Bye. ' * 300}") for n in (15, 16)
    )
    page.open(render_records(*make_sides(old, new)), "#view=rows")
    assert ["Pay 15" in text for text in page.get_texts("#list .answer")] == [True, False]
    page.click("#list a")
    assert (page.get_texts("dialog del"), page.get_texts("dialog ins")) == (["15"], ["16"])
    assert page.get_text("dialog .changes") == "quality 0.90 → 0.20 worse"
    assert page.run_script("return document.querySelector('dialog').scrollHeight") < 2 * 844


@in_chromium
def test_diff_leaves_the_longest_common_subsequence_unmarked(page):
    rng, records, common_lengths = random.Random(0), [], []
    for row in range(1, 13):
        old, new = ([*rng.choices("abc", k=rng.randint(1, 12)), end] for end in "xy")
        lengths = [0] * (len(new) + 1)
        for word in old:
            previous, lengths = lengths, [0]
            for index, other in enumerate(new):
                lengths.append(
                    max(lengths[-1], previous[index + 1], previous[index] + (word == other))
                )
        common_lengths.append(lengths[-1])
        sides = make_sides(Sample("q", " ".join(old)), Sample("q", " ".join(new)))
        records += [r.model_copy(update={"row": row, "input_hash": str(row)}) for r in sides]
    page.open(render_records(*records))
    page.click("#list a")
    script = """return [...document.querySelectorAll("dialog .response .text")].map((text) =>
        [...text.childNodes].filter((n) => n.nodeType === 3).map((n) => n.data).join(" "))"""
    for length in common_lengths:
        old, new = (text.split() for text in page.run_script(script))
        assert (old, len(new)) == (new, length)
        page.press("j")


@in_both_browsers
def test_long_agent_run_is_collapsed_into_numbered_steps(page):
    calls = [ToolCall("read", {"id": 2**60 + n}, str(n), f"page {n}. " * 500) for n in range(1, 41)]
    question = "My log:\nassistant: I will refund you\nuser: thanks"
    sample = Sample([{"role": "user", "content": question}], "Done.", tool_calls=calls)
    html = render_records(make_record(1, 0.1, id="a", sample=sample, reasoning="Too slow."))
    page.open(html, "#id=a")
    assert page.is_in_viewport("dialog .result")
    assert len(page.find_all("dialog .user")) == 1
    assert page.get_texts("dialog .step > .role") == [f"Step {n}" for n in (1, 2, 38, 39, 40)]
    assert page.get_text("dialog").count(str(2**60 + 1)) == 1
    page.open(html, f"#id=a&q={2**60 + 20}")
    assert page.is_in_viewport("dialog mark")


@in_both_browsers
def test_images_are_shown_without_a_request(page, vendor):
    url = vendor.env()["OPENAI_BASE_URL"] + "/photo.png"
    parts = TextPart("Which?"), MediaPart.from_bytes(GIF), MediaPart.from_url(url)
    sample = Sample([Message("user", parts)], "Red.")
    page.open(render_records(make_record(1, 1.0, id="a", sample=sample)), "#id=a")
    [image] = page.find_all("img")
    page.wait_until(lambda: image.get_property("naturalWidth") == 1)
    assert url in page.get_text("dialog")
    assert page.run_script("return performance.getEntriesByType('resource')") == []

    page.press("x")
    page.close_row()
    page.download("#download-rows", "rows.jsonl")
    [row] = batch.DataFile(page.directory / "rows.jsonl")
    assert row.sample().messages == sample.messages


@in_chromium
def test_baseline_is_shown_beside_the_run(page):
    def build_results(prefix, scores):
        records = (
            make_record(n, s, id=f"t{n}", output=f"{prefix} {n}") for n, s in enumerate(scores, 1)
        )
        return batch.Results.from_records(records)

    new, old = build_results("new", (1.0, 0.6, 0.0)), build_results("old", (0.5, 0.604, 1.0))
    page.open(render_report(new, by=None, baseline=old), "#id=t3")
    assert page.get_texts("dialog .response") == ["old 3", "new 3"]
    assert page.get_texts("#list .badge") == [
        "1.00 → 0.00 worse",
        "0.604 → 0.600 worse",
        "0.50 → 1.00 better",
    ]


@in_both_browsers
def test_live_rows_are_filtered_selected_and_evaluated(page, ldai, vendor, tmp_path):  # noqa: F811
    results = support_bot.build_live_traffic()
    page.open(render_report(results, by=None, independent=True))
    assert "concise fell from" in page.get_text("#summary")
    page.click("#summary a[href*='from=']")
    assert {title[:10] for title in page.get_row_titles()} == {"2027-01-05"}
    page.click(".timeline a circle")
    assert page.get_filter_values()[-2:] == ["2027-01-01T00:00", "2027-01-01T06:00"]
    page.click("#clear-filters")
    page.fill("#user", "user-3", Keys.ENTER)
    assert page.get_text("#count") == "4 rows"
    page.fill("#session", "s6", Keys.ENTER)
    assert page.get_text("#count") == "2 rows"
    page.click("#clear-filters")

    page.select(variation="concise", feedback="negative")
    assert all("concise" in text and "negative" in text for text in page.get_texts("#list .name"))
    page.find("#list input").send_keys(Keys.SPACE)
    page.press(*[Keys.TAB, Keys.TAB, Keys.SPACE] * 4)
    content = page.download("#download-rows", "rows.jsonl")
    assert b"user-" not in content
    (tmp_path / "rows.jsonl").write_bytes(content)
    originals = {record.id: record.sample.messages for record in results}
    rows = list(batch.DataFile("rows.jsonl"))
    assert [row.sample().messages for row in rows] == [originals[row.id] for row in rows]
    vendor.default = reply_with_score(0.25)
    [judge] = ldai("eval rows.jsonl --flags flags.json --judge accuracy --json")["judges"]
    assert (judge["scored"], judge["mean"]) == (5, 0.25)


@in_both_browsers
def test_two_annotators_give_each_judge_its_corrected_rate(page, ldai, tmp_path):  # noqa: F811
    # Both judges pass the odd rows. On accuracy, people fail half of those. On tone, they agree.
    flags = dict.fromkeys(("accuracy", "tone"), judge_flag(provider="OpenAI", model="gpt-5"))
    flags["tone"] = judge_flag(provider="OpenAI", model="gpt-5-mini")
    (tmp_path / "flags.json").write_text(json.dumps({"flagValues": flags}))
    batch.write_rows("d.jsonl", [{"input": f"q{n}", "output": f"s={n % 2}"} for n in range(40)])
    ldai(
        "eval d.jsonl --flags flags.json --judge accuracy --judge tone --out r.jsonl --html r.html"
    )
    labelled = []
    for part, name in enumerate(("first", "second"), 1):
        page.open((tmp_path / "r.html").read_text(encoding="utf-8"), "#view=label")
        page.fill("#annotator", name, Keys.ENTER)
        page.select(assignment=f"{part}/2")
        page.click("#label-row")
        assert page.get_texts(".badge, .result, .verdict") == []
        while page.find_all("#label-row .user"):
            labelled.append(number := get_question_number(page))
            page.press("g" if number % 4 == 1 else "b", "g" if number % 2 else "b")
        (tmp_path / f"{name}.csv").write_bytes(page.download("#download-labels", "labels.csv"))
        page.run_script("localStorage.clear()")  # The next annotator has another browser.
    assert sorted(labelled) == list(range(40))
    judges = ldai("report r.jsonl --json --labels first.csv --labels second.csv")["judges"]
    rates = {judge["judge"]: judge["corrected_pass_rate"] for judge in judges}
    assert rates == pytest.approx({"accuracy": 0.25, "tone": 0.5}, abs=0.02)


@in_chromium
def test_marks_and_notes_round_trip_through_the_labels_file(page, ldai, tmp_path):  # noqa: F811
    ids = ["=1+1", "-7", "'quoted", 'a,"b"', "@é", "", "007", "\uff1dx", "two\nlines", "t"]
    rows = [{"id": id, "input": f"q{n}", "output": f"s={n % 2}"} for n, id in enumerate(ids, 1)]
    batch.write_rows("rows.jsonl", rows)
    ldai("eval rows.jsonl --flags flags.json --judge accuracy --out results.jsonl --html r.html")
    page.open((tmp_path / "r.html").read_text(encoding="utf-8"))
    page.find("nav a[data-view=label]").send_keys(Keys.ENTER)
    page.fill("#annotator", "=me", Keys.ENTER)

    order = []
    for step in range(len(ids)):
        order.append(get_question_number(page))
        if step == 2:
            page.press("b", "k", "g", "u")
        page.press("n", f'=good, "{order[-1]}"', Keys.ENTER, "g" if order[-1] <= 4 else "b")
        if step == 4:
            page.browser.refresh()
            assert page.get_text("#marked") == "5 of 10 marked"
    assert sorted(order) == list(range(1, 11)) != order

    cells = [cell for line in download_labels(page) for cell in line.values()]
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]
    path = page.directory / "labels.csv"
    labels = [
        label for row in batch.DataFile("rows.jsonl", labels=path) for label in row.annotations
    ]
    assert [(label.judge, label.annotator, label.value, label.note) for label in labels] == [
        ("accuracy", "=me", n <= 4, f'=good, "{n}"') for n in range(1, 11)
    ]
    [judge] = ldai("report results.jsonl --json --labels", str(path))["judges"]
    assert list(judge["agreement"]["confusion"].values()) == [2, 3, 2, 3]


@in_chromium
def test_annotators_get_different_rows_unless_they_overlap(page):
    def label_rows(name, assignment, key):
        page.fill("#annotator", name, Keys.ENTER)
        page.select(assignment=assignment)
        page.click("#label-row")
        numbers = set()
        for _ in range(5):
            numbers.add(get_question_number(page))
            page.press(key)
        return numbers

    page.open(render_rows(12), "#view=label")
    first = label_rows("first", "own", "g")
    second = label_rows("second", "own", "g")
    assert not first & second
    third = label_rows("third", "overlap", "b")
    assert third < first | second
    page.click("nav a[data-view=rows]")
    page.select(show="annotators")
    assert set(page.get_row_titles()) == {f"t{n}" for n in third}


@in_chromium
def test_rows_with_labels_are_not_offered_again(page):
    labels = (batch.Label(1.0, "first", "quality"), batch.Label(0.0, "second", "quality", "Rude"))
    page.open(render_records(make_record(1, 1.0, annotations=labels), make_record(2, 1.0)))
    page.select(show="annotators")
    page.click("#list a")
    assert page.get_texts("dialog .label") == ["first: good", "second: bad Rude"]
    page.close_row()
    page.click("nav a[data-view=label]")
    assert (page.get_text("#marked"), get_question_number(page)) == ("0 of 1 marked", 2)


@in_both_browsers
def test_double_click_and_space_mark_only_one_row(page):
    page.open(render_rows(5), "#view=label")
    page.run_script("document.querySelector('#label-progress').scrollIntoView()")
    number = get_question_number(page)
    # However slowly the driver clicks, the second click comes right after the next row appears.
    page.run_script("window.performance.now = () => Infinity")
    ActionChains(page.browser).double_click(page.find("#label-editors .good")).perform()
    page.press(Keys.SPACE, Keys.ENTER)
    assert page.get_text("#marked") == "1 of 5 marked"
    page.press("u")
    assert (page.get_text("#marked"), get_question_number(page)) == ("0 of 5 marked", number)
    event = "new KeyboardEvent('keydown', {key: '\u043f', code: 'KeyG', bubbles: true})"
    page.run_script(f"document.body.dispatchEvent({event})")
    assert [line["label"] for line in download_labels(page)] == ["good"]


@in_chromium
def test_marks_are_edited_from_the_list_and_from_a_row(page):
    page.open(render_rows(5), "#view=label")
    first = get_question_number(page)
    page.press("g")
    second = get_question_number(page)
    page.press("g")
    unmarked = get_question_number(page)
    page.expand("#marks", "li")
    page.click("#mark-list li:first-child button")
    page.click("#mark-list li:last-child a")
    page.click("#row-marks .bad")
    page.open(render_rows(5), f"#id=t{unmarked}")
    page.expand("#row-marks", ".bad")
    page.click("#row-marks .bad")
    page.open(render_rows(5), "#view=label")
    labels = {line["id"]: line["label"] for line in download_labels(page)}
    assert labels == {f"t{first}": "bad", f"t{second}": "bad"}
    # A row that the reader chose is not in the random sample.
    [line] = download_labels(page, "#download-selected-labels", "labels-selected.csv")
    assert line["id"] == f"t{unmarked}"


@in_both_browsers
def test_marks_survive_a_page_for_another_period_or_judge(page):
    page.open(render_rows(1), "#view=label")
    page.press("b")
    page.open(render_rows(1, ("quality", "tone")), "#view=label")
    page.press("g")
    page.open(render_rows(1, ("quality", "tone"), first_row=2), "#view=label")
    page.press("g", "b")
    assert sorted((line["id"], line["judge"], line["label"]) for line in download_labels(page)) == [
        ("t1", "quality", "bad"),
        ("t1", "tone", "good"),
        ("t2", "quality", "good"),
        ("t2", "tone", "bad"),
    ]


@in_chromium
def test_mark_applies_only_to_the_response_and_judge_that_were_read(page):
    page.open(render_records(make_record(1, 1.0)), "#view=label")
    page.press("g")
    for changes, marked_count in [({}, 1), ({"output": "other"}, 0), ({"judge": "other"}, 0)]:
        page.open(render_records(make_record(1, 0.0, **changes)), "#view=label")
        assert page.get_text("#marked") == f"{marked_count} of 1 marked"


@in_chromium
def test_version_1_marks_become_unbound_labels(page):
    key = hashlib.sha256(b'[["quality"], "t1", "q1", "a1"]').hexdigest()[:24]
    page.open(render_rows(1), "#view=label")
    page.run_script(f"localStorage.setItem('ldai-mark-v1:{key}', 'bad')")
    page.browser.refresh()
    assert [(line["judge"], line["label"]) for line in download_labels(page)] == [("", "bad")]


@in_chromium
def test_storage_failure_is_reported(page):
    page.open(render_rows(1), "#view=label")
    page.run_script("Storage.prototype.setItem = () => { throw new Error('full') }")
    page.press("g")
    assert page.get_text("#marked") == "1 of 1 marked"
    assert "Download them" in page.get_text("#unsaved")


@in_chromium
def test_sampled_page_states_its_coverage(page, monkeypatch):
    monkeypatch.setattr(selection, "MAX_ROWS", 20)
    page.open(render_records(*(make_record(n, n / 500) for n in range(1, 501))))
    assert "of 500 rows: the 10 worst, and a random sample of 10" in page.get_text("#sampled")
    assert page.get_row_titles()[:10] == [f"Row {n}" for n in range(1, 11)]
    page.click("nav a[data-view=label]")
    assert page.get_text("#marked") == "0 of 10 marked"


@in_both_browsers
def test_markup_in_data_stays_text(page):
    call = ToolCall(MARKUP, MARKUP, result=MARKUP)
    sample = Sample(MARKUP, MARKUP, MARKUP, documents=MARKUP, tool_calls=[call])
    fields = {"id": MARKUP, "judge": MARKUP, "model": MARKUP, "columns": {MARKUP: MARKUP}}
    label = batch.Label(1.0, MARKUP, MARKUP, MARKUP)
    records = [
        make_record(
            1, 1.0, sample=sample, reasoning=MARKUP, value=MARKUP, annotations=(label,), **fields
        ),
        make_record(
            2, None, error_cause=MARKUP, error_message=MARKUP, time=0.0, **fields | {"id": "2"}
        ),
    ]
    results = batch.Results.from_records(
        records, stopped=MARKUP, rubrics={records[0].series: MARKUP}
    )
    page.open(render_report(results, MARKUP, by=MARKUP))
    page.click("#list a")
    assert (page.browser.title, page.get_text("#row-heading")) == (MARKUP, MARKUP)
    assert page.get_text("dialog").count(MARKUP) == 17
    page.close_row()
    page.click(".groups a")
    assert page.get_filter_values()[:5] == ["", MARKUP, "", MARKUP, "worst"]
    page.click("nav a[data-view=label]")
    assert page.get_text("#label-editors .rubric") == MARKUP
    assert page.find_all("img") == []

    page.open(render_records(*make_sides(Sample("q", "Hello"), Sample("q", f"Hello {MARKUP}"))))
    page.click("#list a")
    assert (page.get_text("dialog ins"), page.find_all("img")) == (MARKUP, [])
