import re

import pytest

from tests import metrics_page, settings_page
from tests.helpers import ROOT


@pytest.mark.parametrize("page", [settings_page, metrics_page])
def test_a_generated_page_is_current(page):
    assert page.PAGE.read_text() == page.render(), page.__doc__


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        p.parent / to for p in pages for to in re.findall(r"\]\(([\w./-]+)[#)]", p.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
