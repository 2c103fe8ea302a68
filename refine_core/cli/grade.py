"""`refine grade`."""

import json
from typing import Annotated

import typer

from refine_core.audit.scored import score
from refine_core.cli.options import Columns, source_from
from refine_core.data.sources import load_responses


def grade(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Rows of question, gold, response.")],
    columns: Columns = None,
) -> None:
    """Print one JSON line for each response: id, extracted, verdict and confidence."""
    for row in score(load_responses(source_from(file, columns)), "strict"):
        found = {name: getattr(row.grade, name) for name in ("extracted", "verdict", "confidence")}
        reason = {"reason": row.grade.reason} if row.grade.reason else {}
        print(json.dumps({"id": row.response.id, **found, **reason}))
