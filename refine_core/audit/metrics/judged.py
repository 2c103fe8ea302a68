"""The scores that a judge gives: commitment, and readability or quality against another model."""

from collections import Counter
from collections.abc import Sequence

from refine_core.audit.metrics import catalog
from refine_core.audit.scored import Findings, Scored
from refine_core.generation.generator import Prompt
from refine_core.grading.grader import Rules
from refine_core.grading.trace import CITABLE, find_blocks
from refine_core.judges.judge import Judge
from refine_core.judges.pairs import judge_pairs
from refine_core.judges.prompts import commitment_prompt
from refine_core.judges.verdicts import Pair, commitment_verdict, pair_verdict

NO_VERDICT = "no reply of the judge holds a verdict"
_LEADS = {2: "clear_win", 1: "slight_win", 0: "tie", -1: "slight_loss", -2: "clear_loss"}


def judge_commitment(judge: Judge, rows: Sequence[Scored], found: Findings) -> None:
    """The judge reads up to the end of the reasoning, so that the answer cannot sway it."""
    traces = [(row, "".join(row.text.partition("</think>")[:2])) for row in rows]
    cases = [(row, text) for row, text in traces if _commits(text) and row.response.response]
    prompts = [commitment_prompt(_request(row), text) for row, text in cases]
    for (row, _), reply in zip(cases, judge.ask(prompts, "judge of commitment"), strict=True):
        found.keep(row, "commitment", reply=reply.whole, refusal=reply.refusal)
        row.note(commitment_refused_rate=bool(reply.refusal))
        if not reply.refusal:
            marks = commitment_verdict(reply)
            row.note(commitment_unparsed_rate=marks is None)
            row.note(
                **{f"commitment_{tag}": m for tag, m in zip(CITABLE, marks or (), strict=False)}
            )
    for row in rows:
        row.lack(name for tag in CITABLE if (name := f"commitment_{tag}") not in row.scores)
    lacking = Counter(
        {
            "it does not state an understanding, facts and a plan, and then reason": len(rows)
            - len(cases)
        }
    )
    found.leave_out("The judge of commitment", lacking, len(rows), catalog.COMMITMENT)
    if cases:
        found.explain(catalog.COMMITMENT, NO_VERDICT)


def judge_readability(
    judge: Judge, pairs: Sequence[tuple[Scored, Scored]], rules: Rules, found: Findings
) -> None:
    """Score the first response of each pair against the second."""
    asked = [(_request(row), row.text, other.text) for row, other in pairs]
    for (row, _), judged in zip(pairs, judge_pairs(judge, "readability", asked), strict=True):
        found.keep(row, "readability", replies=[reply.whole for reply in judged.replies])
        row.note(readability_refused_rate=judged.refused)
        if judged.refused:
            row.lack(catalog.READABILITY.keys() - row.scores.keys())
            continue
        pair = judged.pair
        row.note(readability_flip_rate=pair.flipped if pair else None)
        if rules == "upstream":  # Only the order in which this response is first counts.
            first = pair_verdict(judged.replies[0])
            pair = Pair(first, 6 - first) if first else None
        row.note(readability_unparsed_rate=pair is None)
        if pair:
            margin = (pair.lead > 0) - (pair.lead < 0)
            row.note(readability_score=pair.score, readability_margin=margin)
            row.note(**{f"readability_{name}_rate": pair.lead == n for n, name in _LEADS.items()})
        row.lack(catalog.READABILITY.keys() - row.scores.keys())
    found.explain(catalog.READABILITY, NO_VERDICT)
    if rules == "upstream":
        found.warnings.append(
            "The upstream rules judge readability in one order, so a judge's liking for the first "
            "response counts as a win. See readability_flip_rate."
        )


def judge_quality(judge: Judge, pairs: Sequence[tuple[Scored, Scored]], found: Findings) -> None:
    """Score the first response of each pair against the second."""
    asked = [(_request(row), row.text, other.text) for row, other in pairs]
    for (row, _), judged in zip(pairs, judge_pairs(judge, "quality", asked), strict=True):
        found.keep(row, "quality", replies=[reply.whole for reply in judged.replies])
        row.note(win_refused_rate=judged.refused)
        if not judged.refused:
            row.note(win_unparsed_rate=judged.pair is None)
        if pair := judged.pair:
            row.note(win_rate=pair.lead > 0, loss_rate=pair.lead < 0, win_flip_rate=pair.flipped)
            row.note(win_margin=(pair.lead > 0) - (pair.lead < 0))
        row.lack(catalog.WINS.keys() - row.scores.keys())
    found.explain(catalog.WINS, NO_VERDICT)


def _commits(text: str) -> bool:
    blocks = find_blocks(text)
    return all(blocks.get(tag, "").strip() for tag in (*CITABLE, "think"))


def _request(row: Scored) -> Prompt:
    return [{"role": "user", "content": row.response.question}]
