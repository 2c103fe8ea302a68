"""An audit's responses.jsonl: writing it, reading it, and auditing it again."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from refine_core.audit.metrics import catalog
from refine_core.audit.metrics.catalog import Catalog
from refine_core.audit.report.schema import Report
from refine_core.audit.scored import Findings, Scored
from refine_core.config.job import SCORERS
from refine_core.data.columns.code_tests import CODE_SCORER, TESTS
from refine_core.data.columns.names import RESPONSE_COLUMNS, plain_name
from refine_core.data.kinds import context_columns, gym_column
from refine_core.data.layouts.responses import CONFIDENCE_GIVEN, EPISODE, episode_in, is_audited
from refine_core.data.records import ENVIRONMENT_ROW, Message, Response
from refine_core.data.sources import SOURCE_COLUMN, source_of
from refine_core.errors import InputError, excerpt
from refine_core.grading.grader import Grade, Rules
from refine_core.grading.scorers import AUTO
from refine_core.storage.files import write_jsonl
from refine_core.user_code.functions import is_own, name_of

RESPONSES = "responses.jsonl"
_SKIPPED = "skipped_rows"
_OF_RESPONSE = ("id", "question", "gold", "response", "reasoning", "tokens", "truncated")
_OF_GRADE = ("extracted", "verdict", "confidence", "well_formed", "attempted")


def write_rows(folder: Path, rows: Sequence[Scored], report: Report) -> None:
    """These lines can be audited again, so the first also counts the rows that were skipped."""
    column, rules = report.group_by, report.rules

    def line(row: Scored) -> dict[str, Any]:
        response = row.response
        more = {
            EPISODE: (response.turns or response.fault)
            and {"turns": response.turns, "fault": response.fault},
            ENVIRONMENT_ROW: response.columns.get(ENVIRONMENT_ROW),
            "sequel": row.sequel,
            "unmeasured": sorted(row.unmeasured),
            "metrics": row.metrics,
            _SKIPPED: report.skipped_rows if row is rows[0] else 0,
            CONFIDENCE_GIVEN: response.confidence is not None,
        }
        return (
            (_own_columns(response) if row.metrics or is_own(row.grade.scorer or "") else {})
            | ({TESTS: response.columns[TESTS]} if row.grade.scorer == CODE_SCORER else {})
            | ({SOURCE_COLUMN: source} if (source := source_of(response)) else {})
            | gym_column(response)
            | ({column: response.columns.get(column)} if column else {})
            | {name: getattr(response, name) for name in _OF_RESPONSE}
            | (context_columns(response.context) if response.context else {})
            | {name: getattr(row.grade, name) for name in (*_OF_GRADE, "reason", "scorer")}
            | {"citations": sorted(row.grade.citations), "rules": rules, "scores": row.scores}
            | {name: value for name, value in more.items() if value}
        )

    write_jsonl(folder / RESPONSES, map(line, rows))


def _own_columns(response: Response) -> dict[str, Any]:
    """For the user's functions. One that a reader would take for a field of ours stays behind."""
    ours = RESPONSE_COLUMNS | {EPISODE, "sequel", "unmeasured", "metrics", _SKIPPED}
    return {name: x for name, x in response.columns.items() if plain_name(name) not in ours}


def earlier_scorer(responses: Sequence[Response]) -> str:
    """The one that judged an audit's lines. Code that a data file names is never run."""
    found = {str(r.columns.get("scorer")) if is_audited(r.columns) else AUTO for r in responses}
    if own := next(filter(is_own, found), None):
        raise InputError(
            f"These responses were judged by the scorer {excerpt(own)}. Give it as --scorer, "
            "or --scorer auto to judge them without it."
        )
    return found.pop() if len(found) == 1 and found <= {*SCORERS} else AUTO


def score_names(responses: Sequence[Response]) -> set[str]:
    """Of the scores that an audit's lines hold."""
    return {name for r in responses if is_audited(r.columns) for name in r.columns["scores"]}


def take_over_scores(rows: Sequence[Scored], rules: Rules, found: Findings, known: Catalog) -> None:
    """Keep what probes and judges found, if the rows are an audit's lines."""
    others = 0
    for row in (row for row in rows if is_audited(row.response.columns)):
        line, scorer = row.response.columns, name_of(row.grade.scorer or "")
        found.skipped_rows += int(n) if (n := str(line.get(_SKIPPED))).isdecimal() else 0
        if line["rules"] != rules or name_of(str(line.get("scorer") or scorer)) != scorer:
            others += bool(line["scores"])
            continue
        for name, value in line["scores"].items():
            if not known.allows(name, value):
                raise InputError(
                    f"The response {excerpt(row.response.id)} has the score {excerpt(name)} "
                    f"of {excerpt(value)}, which no audit gives. Remove it, "
                    "or install the method that gave it."
                )
            row.scores[name] = float(value)
        row.lack(map(str, lacking if isinstance(lacking := line.get("unmeasured"), list) else []))
    kept = {name for row in rows for name in row.scores}
    for section in catalog.SECTIONS.values():
        if kept & section.keys():
            found.explain(section.keys() & found.reasons.keys(), "the earlier audit had no figure")
    if others:
        found.warnings.append(
            f"The probes' and the judge's scores of {others} responses are left out, "
            "as they were made under other rules or with another scorer."
        )


def read_rows(folder: Path, known: Catalog) -> list[Scored]:
    path, rows = folder / RESPONSES, []
    try:
        with path.open(encoding="utf-8") as file:
            for line in file:
                rows.append(_row(json.loads(line), known))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Run the audit again.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path}, line {len(rows) + 1} is damaged. Run the audit again.") from None
    return rows


def _row(line: dict[str, Any], known: Catalog) -> Scored:
    if not all(isinstance(line[name], str) for name in ("question", "response")):
        raise TypeError
    if not all(known.allows(*score) for score in line["scores"].items()):
        raise ValueError
    grade = {name: line[name] for name in _OF_GRADE}
    grade["confidence"] = grade["confidence"] and float(grade["confidence"])
    grade |= {"reason": line["reason"], "scorer": line.get("scorer") and str(line["scorer"])}
    return Scored(
        Response(
            **{name: line[name] for name in _OF_RESPONSE},
            columns=line,
            context=_context(line),
            **episode_in(line),
        ),
        Grade(**grade, citations=frozenset(line["citations"])),
        line["scores"],
        [(str(label), str(text)) for label, text in line.get("sequel", [])],
        {*map(str, line.get("unmeasured", []))},
        {name: x and float(x) for name, x in line.get("metrics", {}).items()},
    )


def _context(line: dict[str, Any]) -> tuple[Message, ...]:
    turns = [{"role": "system", "content": line["system"]}] if "system" in line else []
    for item in line.get("history", []):
        if isinstance(item, dict):
            turns.append(item)
        else:
            roles = zip(("user", "assistant"), item, strict=True)
            turns += [{"role": role, "content": text} for role, text in roles]
    return tuple(t | {"role": str(t["role"]), "content": str(t["content"])} for t in turns)
