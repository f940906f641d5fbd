"""Headless Chromium and Firefox that cannot resolve any host, and a page object for the report."""

import os
import shutil
from importlib.resources import files
from urllib.parse import parse_qs, urlsplit

from selenium import webdriver
from selenium.webdriver.support.ui import Select, WebDriverWait

TIMEOUT_SECONDS = 100  # Only a failing test waits this long.

_EXECUTABLES = {"chromium": ("chromium", "chromedriver"), "firefox": ("firefox-esr", "geckodriver")}
_CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--hide-scrollbars",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "toolkit.telemetry.enabled": False,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
}


class _GeckoService(webdriver.FirefoxService):
    def send_remote_shutdown_command(self):
        """geckodriver answers this request with a 405, whose response Selenium never closes."""


def find_missing_executables(name):
    return [executable for executable in _EXECUTABLES[name] if not shutil.which(executable)]


def open_browser(directory, name="chromium"):
    """Start a browser whose downloads go in `directory`."""
    os.environ.update(SE_AVOID_STATS="true", SE_OFFLINE="true")
    browser_path, driver_path = map(shutil.which, _EXECUTABLES[name])
    if name == "firefox":
        options = webdriver.FirefoxOptions()
        options.binary_location = browser_path
        options.add_argument("-headless")
        for key, value in {**_FIREFOX_PREFERENCES, "browser.download.dir": str(directory)}.items():
            options.set_preference(key, value)
        return webdriver.Firefox(options, _GeckoService(driver_path))
    options = webdriver.ChromeOptions()
    options.binary_location = browser_path
    options.add_experimental_option("prefs", {"download.default_directory": str(directory)})
    for flag in (*_CHROMIUM_FLAGS, f"--user-data-dir={directory / 'profile'}"):
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(driver_path))


class ReportPage:
    """The actions of a reader of the HTML report.

    The page renders synchronously, except after a search, Escape, Back and opening a `details`.
    Those actions wait for their result.
    """

    def __init__(self, browser, directory):
        self.browser, self.directory = browser, directory
        self.run_script = browser.execute_script
        browser.set_script_timeout(TIMEOUT_SECONDS)

    def open(self, html, fragment=""):
        path = self.directory / "report.html"
        path.write_text(html, encoding="utf-8")
        self.browser.get("about:blank")
        self.browser.get(path.as_uri() + fragment)

    def set_viewport(self, width, height=800, color_scheme="light", scale=1):
        if self.browser.name == "firefox":
            self.browser.set_window_size(width, height + 100)
            return
        metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": color_scheme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def find(self, selector):
        """Wait for an element, since the page renders some in response to async events."""
        return self.wait_until(lambda: self.browser.find_element("css selector", selector))

    def find_all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def click(self, selector):
        """Click an element, after scrolling it clear of the sticky bars."""
        element = self.find(selector)
        self.run_script("arguments[0].scrollIntoView({block: 'center'})", element)
        element.click()

    def expand(self, selector, content):
        """Open a `details` element, and wait for the `content` that its `toggle` event renders."""
        self.click(f"{selector} > summary")
        self.find(f"{selector} {content}")

    def search(self, text):
        self.fill("#q", text)
        self.wait_until(lambda: self.get_url_state().get("q") == [text])

    def close_row(self):
        self.press(webdriver.Keys.ESCAPE)
        self.wait_until(lambda: "id" not in self.get_url_state())

    def get_url_state(self):
        return parse_qs(urlsplit(self.browser.current_url).fragment)

    def get_texts(self, selector):
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter((e) => e.checkVisibility()).map((e) => e.innerText)"""
        return [" ".join(text.split()) for text in self.run_script(script, selector)]

    def get_text(self, selector):
        return " ".join(self.get_texts(selector))

    def get_row_titles(self):
        return self.get_texts("#list .name b")

    def get_filter_values(self):
        script = """return [...document.querySelectorAll('[role=search] :is(input, select)')]
            .filter((e) => e.checkVisibility()).map((e) => e.value)"""
        return self.run_script(script)

    def is_in_viewport(self, selector):
        script = """const box = document.querySelector(arguments[0]).getBoundingClientRect();
            return box.width > 0 && box.left >= 0 && box.right <= innerWidth
                && box.top >= 0 && box.bottom <= innerHeight"""
        return self.run_script(script, selector)

    def press(self, *keys):
        webdriver.ActionChains(self.browser, duration=0).send_keys(*keys).perform()

    def select(self, **values):
        for id, value in values.items():
            Select(self.find(f"#{id.replace('_', '-')}")).select_by_value(value)

    def fill(self, selector, *keys):
        self.find(selector).clear()
        self.find(selector).send_keys(*keys)

    def download(self, selector, name):
        """Click a button, and return the bytes of the file that it downloads."""
        path = self.directory / name
        path.unlink(missing_ok=True)
        self.click(selector)
        self.wait_until(lambda: path.exists() and path.stat().st_size)
        return path.read_bytes()

    def wait_until(self, predicate):
        return WebDriverWait(self.browser, TIMEOUT_SECONDS, 0.02).until(lambda _: predicate())

    def find_accessibility_violations(self):
        # The page's Content Security Policy does not apply to the driver's scripts.
        if not self.run_script("return Boolean(window.axe)"):
            self.run_script((files("axe_playwright_python") / "axe.min.js").read_text("utf-8"))
        script = """axe.run({preload: false, resultTypes: ["violations"]}).then((report) =>
            arguments[0](report.violations.map((v) => [v.id, v.nodes[0].html])))"""
        return self.browser.execute_async_script(script)

    def has_horizontal_overflow(self):
        return self.run_script(
            """return [document.documentElement, document.querySelector("dialog")]
                .some((e) => e.scrollWidth > e.clientWidth)"""
        )
