import re
import shlex
from pathlib import Path

import pytest

from tests import commands_page, metrics_page, settings_page
from tests.helpers import ROOT, call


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


@pytest.mark.parametrize(
    ("title", "code"),
    [("Intent labels", 3), ("JSON extraction", 3), ("Code", 3), ("Your own scorer", 0)],
)
def test_an_example_of_a_scorer_prints_what_the_page_shows(
    tmp_path, monkeypatch, request, title, code
):
    if title == "Code":
        request.getfixturevalue("sandbox")
    monkeypatch.chdir(tmp_path)
    section = (ROOT / "docs/scorers.md").read_text().split(f"\n## {title}")[1].split("\n## ")[0]
    for name, content in re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", section, re.DOTALL):
        Path(name).write_text(content)
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL))
    _, *arguments = shlex.split(blocks["sh"].replace("\\\n", ""))
    printed = call(*arguments, code=code).stdout.splitlines()
    assert [line for line in blocks["text"].splitlines() if line not in printed] == [], printed
