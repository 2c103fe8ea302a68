import re

import pytest

from tests import commands_page, metrics_page, settings_page
from tests.helpers import ROOT


@pytest.mark.parametrize("page", [settings_page, metrics_page, commands_page])
def test_a_generated_page_is_current(page):
    assert page.PAGE.read_text() == page.render(), page.__doc__


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        p.parent / to for p in pages for to in re.findall(r"\]\(([\w./-]+)[#)]", p.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_links_to_sections_lead_to_a_heading():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for to, section in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text()):
            headings = re.findall("^#+ (.*)", (page.parent / to if to else page).read_text(), re.M)
            names = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert section in names, (page.name, to)
