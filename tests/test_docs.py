import re

from tests import settings_page
from tests.helpers import ROOT


def test_the_settings_page_is_current():
    assert settings_page.PAGE.read_text() == settings_page.render(), settings_page.__doc__


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        p.parent / to for p in pages for to in re.findall(r"\]\(([\w./-]+)[#)]", p.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
