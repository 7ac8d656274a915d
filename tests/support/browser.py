"""A real browser. A test module imports the fixture with: from tests.support.browser import browser"""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.prerequisites import skip_or_fail

CHROMIUM_EXECUTABLES = ("chromium", "chromium-browser", "google-chrome")


# Not session-scoped: Playwright's running event loop prevents other tests from starting one.
@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, CHROMIUM_EXECUTABLES)), None)
    if program is None:
        skip_or_fail("There is no chromium on PATH. Install it to test the pages.")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program)
        yield chromium
        chromium.close()
