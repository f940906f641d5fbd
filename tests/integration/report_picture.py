"""Takes the screenshot of the report in the docs. It uses the font Inter if that is installed.

Run it from the repository's root: python -m tests.integration.report_picture
"""

import tempfile
from pathlib import Path

from tests.support import support_bot
from tests.support.browser import ReportPage, open_browser
from tests.support.helpers import ROOT

if __name__ == "__main__":
    title = "Support bot: prompt-v2 against prompt-v1"
    html = support_bot.render_report(support_bot.build_comparison(), title, fail_under=0.7)
    with tempfile.TemporaryDirectory() as directory, open_browser(Path(directory)) as browser:
        page = ReportPage(browser, Path(directory))
        page.open(html)
        page.set_viewport(1280)
        page.set_viewport(1280, int(page.find("#judges").rect["y"]) - 4, scale=1.5)
        browser.save_screenshot(ROOT / "docs/report.png")
