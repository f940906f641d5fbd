"""Times writing the HTML report, and using a page of 10,000 rows in Chromium.

Usage: python -m benchmarks.report_page
"""

import random
import statistics
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ldai import batch
from tests.support.browser import ReportPage, open_browser

STORED_ROW_COUNT = 10_000
WORDS = ["refund", "parcel", "late", "order", "policy", "café", "customer\u2019s", "because"]

# Each action runs in the page. Its time includes the layout that follows it.
NAVIGATE = "history.pushState(null, '', {}); dispatchEvent(new Event('popstate'))"
ACTIONS = {
    "search": NAVIGATE.format("`#view=rows&q=refund+order+n${index}`"),
    "filter and sort": NAVIGATE.format("`#view=rows&show=${index % 2 ? 'failed' : 'passed'}`"),
    "next page": "document.getElementById('next-page').click()",
    "select all": "document.getElementById('select-all').click()",
    "switch view": NAVIGATE.format("`#view=${index % 2 ? 'rows' : 'label'}`"),
    "mark": "document.body.dispatchEvent(new KeyboardEvent('keydown', {key: 'g', bubbles: true}))",
}


def build_results(row_count):
    """Return one judge's results with 1,000 characters a row. Past 10,000 rows, texts repeat."""
    rng = random.Random(0)

    def generate_text(word_count):
        return f"{' '.join(rng.choices(WORDS, k=word_count))} n{rng.randrange(100)}"

    results = batch.Results.from_records(
        batch.Record(
            row=n + 1,
            judge="quality",
            score=rng.random(),
            time=n,
            input=generate_text(28),
            output=generate_text(85),
            reasoning=generate_text(28),
        )
        for n in range(STORED_ROW_COUNT)
    )
    [entries] = results.entries.values()
    entries += [
        replace(entries[n % STORED_ROW_COUNT], row=n + 1, time=n)
        for n in range(STORED_ROW_COUNT, row_count)
    ]
    read_stored = results.read

    def read_renumbered(selected):
        for entry in selected:
            [record] = read_stored([entry])
            record.row = entry.row
            yield record

    results.read = read_renumbered
    return results


def time_browser(html):
    """Print the CPU time of Chromium's main thread, which other processes do not inflate."""
    with TemporaryDirectory() as directory, open_browser(Path(directory)) as browser:
        page = ReportPage(browser, Path(directory))

        def get_cpu_ms():
            metrics = browser.execute_cdp_cmd("Performance.getMetrics", {})["metrics"]
            return next(1000 * m["value"] for m in metrics if m["name"] == "ThreadTime")

        def time_action(statement, index):
            start = get_cpu_ms()
            page.run_script(f"const index = {index}; {statement}; document.body.offsetHeight")
            return get_cpu_ms() - start

        page.set_viewport(1280)
        page.open(html)
        browser.execute_cdp_cmd("Performance.enable", {})
        start = get_cpu_ms()
        browser.refresh()
        print(f"load: {get_cpu_ms() - start:.0f} ms")
        for action, statement in ACTIONS.items():
            times = [time_action(statement, index) for index in range(9)]
            median = statistics.median(times)
            print(f"{action}: median {median:.0f} ms, slowest {max(times):.0f} ms")


if __name__ == "__main__":
    for row_count in (1_000_000, 10_000):
        results = build_results(row_count)
        summary = batch.summarize(results)
        start = time.process_time()
        html = batch.html_report(results, summary=summary)
        seconds = time.process_time() - start
        print(f"{row_count:,} rows: {seconds:.1f} s of CPU, {len(html) / 1e6:.0f} MB")
    time_browser(html)
