"""`refine grade`."""

import json
import logging
from typing import Annotated

import typer

from refine_core.audit.report.responses_file import earlier_scorer
from refine_core.audit.scored import score, why_unscored
from refine_core.cli import sources
from refine_core.config.job import check_scorer
from refine_core.data.sources import load_responses
from refine_core.grading.scorers import AUTO

logger = logging.getLogger(__name__)


def grade(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Rows of question, gold, response.")],
    scorer: sources.Scorer = None,
    columns: sources.Columns = None,
    ignored: sources.Ignored = None,
    encoding: sources.Encoding = None,
    decimal: sources.DecimalMark = None,
    sheet: sources.Sheet = None,
    skip_bad_rows: sources.SkipBadRows = False,
) -> None:
    """Print one JSON line for each response: id, extracted, verdict and confidence."""
    source = sources.source_from(file, columns, ignored, encoding, decimal, sheet, skip_bad_rows)
    responses = load_responses(source, check_scorer(scorer or AUTO))
    rows = score(responses, scorer or earlier_scorer(responses), "strict")
    for warning in why_unscored(rows):
        logger.warning(warning)
    for row in rows:
        found = {name: getattr(row.grade, name) for name in ("extracted", "verdict", "confidence")}
        reason = {"reason": row.grade.reason} if row.grade.reason else {}
        print(json.dumps({"id": row.response.id, **found, **reason}))
