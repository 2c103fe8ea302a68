"""Writing the page: one file that fetches nothing."""

import base64
import hashlib
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from refine_core.audit.hacking.figures import FIGURES
from refine_core.audit.report import tables
from refine_core.audit.report.page import plots
from refine_core.audit.report.page.listing import Listing, shorten
from refine_core.audit.report.schema import Report
from refine_core.audit.report.verdict import verdict_of
from refine_core.storage.files import write_text

PAGE = "report.html"
_HERE = Path(__file__).parent


def write_page(folder: Path, report: Report, listing: Listing) -> None:
    templates = Environment(
        loader=PackageLoader("refine_core.audit.report.page", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["shorten"] = shorten
    overview, script = tables.overview(report), (_HERE / "filters.js").read_text()
    known, sections = report.catalog, dict[str, list[list[str]]]()
    for row in overview.rows:
        sections.setdefault(known[row[0]].section, []).append(row)
    confidence = [plots.reliability(report.reliability)] if report.reliability else []
    if report.calibrated_reliability:
        confidence.append(plots.reliability(report.calibrated_reliability, "calibrated"))
    if report.abstention and report.abstention.curve:
        confidence.append(plots.risk_coverage(report.abstention))
    page = templates.get_template("report.html.j2").render(
        report=report,
        verdict=verdict_of(report),
        gains=tables.gains(report),
        header=overview.header,
        sections=sections,
        known=known,
        missing=tables.missing(report),
        groups=tables.by_group(report),
        confusion=tables.confusion(report),
        fields=tables.by_field(report),
        hacking=[(audit, tables.hacking(audit)) for audit in report.hacking],
        figures=FIGURES,
        confidence=confidence,
        training=[plots.training(curve) for curve in report.curves],
        frame=plots,
        listing=listing,
        script=script,
        # The page's policy lets this script run and no other.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_text(folder / PAGE, page)
