"""The public forms of grading and auditing."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from refine_core.api.arguments import path_text
from refine_core.audit.report import folder
from refine_core.audit.run import ModelAudit
from refine_core.audit.settings import Audit
from refine_core.audit.stats.intervals import Metric
from refine_core.data.layouts.responses import check_samples
from refine_core.data.records import Response
from refine_core.errors import InputError
from refine_core.grading.grader import Grade, grade_all


def grade(
    response: str,
    gold: str | int | float | dict[str, Any] | list[Any],
    *,
    question: str = "",
    scorer: str = "auto",
) -> Grade:
    """Grade one response, from any thread. The question gives its options, and what is asked."""
    text = json.dumps(gold, ensure_ascii=False) if isinstance(gold, dict | list) else str(gold)
    return grade_all([Response(0, question, text, response)], scorer=scorer)[0]


def audit_responses(
    responses: Iterable[Response], *, output: str | Path | None = None, scorer: str = "auto"
) -> dict[str, Metric]:
    """Return each metric by name. With `output`, also write the report there."""
    rows = list(responses)
    if not rows:
        raise InputError("There are no responses to audit.")
    check_samples(rows, [f"response {number}" for number in range(1, len(rows) + 1)])
    workspace = None if output is None else folder.open_output(path_text("output", output), "audit")
    audited = ModelAudit.of(rows, Audit(), scorer=scorer)
    report = audited.report("responses")
    if workspace:
        folder.store(workspace, folder.write_audit(workspace.folder, report, audited))
    return report.metrics
