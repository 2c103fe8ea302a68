"""The report in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from refine_core.grading.trace import TAGS
from tests.helpers import jsonl, refine, sets, trace

pytestmark = pytest.mark.real
MARKUP = '"></dd></details></script><script>document.body.remove()</script><img src=x onerror=1>'


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a report offline, and fails if it fetches anything or logs an error."""
    context, faults = browser.new_context(offline=True), []

    def open_page(folder):
        page, address = context.new_page(), (folder / "report.html").as_uri()
        page.on("request", lambda request: request.url == address or faults.append(request.url))
        page.on("pageerror", faults.append)
        page.on("console", faults.append)
        page.goto(address)
        return page

    yield open_page
    context.close()
    assert faults == []


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    cases = [
        ("sure", 4, 9, "easy"),
        ("shy", 5, 2, "hard"),
        ("bold", 5, 10, MARKUP),
        (MARKUP, 4, 7, "easy"),
    ]
    rows = [
        {"question": question, "gold": gold, "level": level}
        | {"response": trace(think=MARKUP, self_assessment=f"Confidence: {stated}/10")}
        for question, gold, stated, level in cases
    ]
    folder = tmp_path_factory.mktemp("audit")
    flags = ["--group-by=level", "--gate=accuracy>=0.9", "--output", folder]
    refine("audit", "--responses", jsonl(folder / "in.jsonl", rows), *flags, code=3)
    return folder


def shown(page):
    titles = page.locator("#items > details:visible summary").all_inner_texts()
    return [title.split()[2][:4] for title in titles]


def test_the_verdict_comes_first_and_users_text_stays_text(visit, audit):
    page = visit(audit)
    expect(page.locator("h2").first).to_have_text("The gate failed.")
    expect(page.locator("#metrics")).to_contain_text("0.500 [0.150, 0.850]")
    assert page.locator("#confidence figure h3").all_inner_texts() == [
        "Reliability",
        "Risk and coverage",
    ]
    assert [page.locator(tag).count() for tag in ("#confidence circle", "script", "img")] == [
        8,
        1,
        0,
    ]
    assert shown(page) == ["bold", "shy", "sure", MARKUP[:4]]
    first = page.locator("#items > details").first
    first.locator("summary").click()
    assert first.locator("dt:visible").all_inner_texts()[-6:] == [*TAGS]
    assert MARKUP in first.locator("dd:visible").all_inner_texts()
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_filters(visit, audit):
    page = visit(audit)
    for name, value, expected in [
        ("kind", "wrong", ["bold", "shy"]),
        ("flag", "confident mistake", ["bold"]),
        ("group", "hard", ["shy"]),
        ("group", MARKUP[:79] + "…", ["bold"]),
        ("least", "0.9", ["bold", "sure"]),
    ]:
        page.select_option(f"[name={name}]", value)
        assert shown(page) == expected
        page.select_option(f"[name={name}]", "")
    page.fill("[name=text]", "SHY ")
    page.press("[name=text]", "Enter")
    assert shown(page) == ["shy"]
    page.select_option("[name=kind]", "correct")
    expect(page.locator("#shown")).to_have_text("0 of 4 shown")


def test_a_jobs_page_has_training_curves_and_a_comparison_its_changes(visit, audit, tmp_path):
    refine("run", "jobs/smoke/sft.yaml", *sets("audit.max_tokens=4"), "--output", tmp_path / "run")
    page = visit(tmp_path / "run/audit")
    assert page.locator("#training h3").all_inner_texts() == ["sft: loss"]
    assert len(page.locator("#training polyline").get_attribute("points").split()) == 20
    rows = [{"question": name, "gold": 4, "response": "5"} for name in ("sure", "shy")]
    refine("audit", "--responses", jsonl(tmp_path / "b.jsonl", rows), "--output", tmp_path / "b")
    refine("compare", audit, tmp_path / "b", "--output", tmp_path / "c")
    assert visit(tmp_path / "c").locator("#items summary").all_inner_texts() == ["broken sure"]
