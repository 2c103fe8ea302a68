"""`refine grade`."""

import json
from typing import Annotated

import typer

from refine_core.audit.scored import score
from refine_core.cli import sources
from refine_core.data.sources import load_responses


def grade(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Rows of question, gold, response.")],
    columns: sources.Columns = None,
    encoding: sources.Encoding = None,
    decimal: sources.DecimalMark = None,
    sheet: sources.Sheet = None,
    skip_bad_rows: sources.SkipBadRows = False,
) -> None:
    """Print one JSON line for each response: id, extracted, verdict and confidence."""
    source = sources.source_from(file, columns, encoding, decimal, sheet, skip_bad_rows)
    for row in score(load_responses(source), "strict"):
        found = {name: getattr(row.grade, name) for name in ("extracted", "verdict", "confidence")}
        reason = {"reason": row.grade.reason} if row.grade.reason else {}
        print(json.dumps({"id": row.response.id, **found, **reason}))
