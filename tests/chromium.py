import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright


@contextmanager
def open_chromium():
    """Yield a browser, or skip the test if Chromium is not installed."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    with sync_playwright() as playwright:
        if not (executable or Path(playwright.chromium.executable_path).exists()):
            pytest.skip("no Chromium")
        yield playwright.chromium.launch(executable_path=executable)
