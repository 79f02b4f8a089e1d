"""Headless Chromium that reaches nothing but loopback."""

import contextlib
import importlib.util
import shutil

from support import unavailable

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium")
    if not (program and importlib.util.find_spec("playwright")):
        unavailable("the page tests need chromium on the PATH and the playwright package")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        browser.close()


@contextlib.contextmanager
def new_page(browser, **options):
    """Fails if a script throws or breaks the content security policy."""
    problems = []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on(
            "console", lambda line: "Security Policy" in line.text and problems.append(line.text)
        )
        yield page
    assert not problems
