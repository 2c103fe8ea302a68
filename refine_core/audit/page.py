"""report.html: one file, with no script and nothing to fetch."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from refine_core.audit import tables
from refine_core.audit.metrics import Scored
from refine_core.audit.report import Report
from refine_core.grading.trace import whole_text
from refine_core.storage.files import write_text

_EXAMPLES = 3
_EXAMPLE_CHARACTERS = 6000


def write_page(report: Report, rows: Sequence[Scored], folder: Path) -> None:
    templates = Environment(
        loader=PackageLoader("refine_core.audit", "."), autoescape=True, undefined=StrictUndefined
    )
    examples = [
        (row, _shortened(whole_text(row.response.response, row.response.reasoning)))
        for verdict in ("correct", "wrong", "unscored")
        for row in [row for row in rows if row.grade.verdict == verdict][:_EXAMPLES]
    ]
    page = templates.get_template("report.html.j2").render(
        report=report,
        overview=tables.overview(report),
        groups=tables.by_group(report),
        notes=tables.notes(report),
        examples=examples,
        responses=len(rows),
        problems=len({row.problem for row in rows}),
    )
    write_text(folder / "report.html", page)


def _shortened(text: str) -> str:
    half = _EXAMPLE_CHARACTERS // 2
    if len(text) <= _EXAMPLE_CHARACTERS:
        return text
    return f"{text[:half]}\n[... the whole response is in responses.jsonl ...]\n{text[-half:]}"
