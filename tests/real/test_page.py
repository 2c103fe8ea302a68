import os
import shutil
import subprocess

import pytest

from refine_core import Response, audit_responses
from tests.helpers import trace

pytestmark = pytest.mark.real


def test_a_browser_shows_the_diagram_and_keeps_users_text_as_text(tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    markup = "</pre></details><script>document.body.remove()</script>"
    rows = [
        Response(n, markup, "4", trace(think=markup, self_assessment=f"Confidence: {n}/10"))
        for n in (2, 5, 9)
    ]
    audit_responses(rows, output=tmp_path)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" if os.geteuid() == 0 else ""
    command = [chromium, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    page = subprocess.run(
        [*command, (tmp_path / "report.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    ).stdout
    assert page.count("<circle") == page.count("<details>") == 3
    assert "<script" not in page
