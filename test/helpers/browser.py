"""Pages as Chromium draws them, where it is installed."""

import shutil
import subprocess
from html.parser import HTMLParser

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
in_browser = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")


class Document(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text, self.inside = [], [], "", None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        self.inside = tag

    def handle_data(self, data):
        self.text += "" if self.inside in ("script", "style") else data


def drawn(address, tmp_path):
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--enable-logging=stderr"]
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--user-data-dir={tmp_path}", "--virtual-time-budget=5000", "--dump-dom"]
    command = [CHROMIUM, *flags, address]
    browser = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    # The page's policy forbids every request, so an attempt would show on the console too.
    assert "CONSOLE" not in browser.stderr
    return browser.stdout
