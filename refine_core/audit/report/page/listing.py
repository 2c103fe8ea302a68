"""What the page lists one by one: responses, changed problems, or a judge's pairs."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from markupsafe import escape

from refine_core.audit.compare import Change
from refine_core.audit.metrics.catalog import BUILT_IN, Catalog
from refine_core.audit.metrics.groups import group_of
from refine_core.audit.scored import Scored
from refine_core.data.records import transcript
from refine_core.grading.trace import TAGS
from refine_core.storage.files import encode

T = TypeVar("T")
Blocks = list[tuple[str, str]]

CONFIDENT = 0.7
_MOST_ITEMS = 1500
_MOST_BYTES = 3_500_000
_BLOCK_CHARACTERS = 6000
_MOST_BLOCKS = 20
_CLOSING = re.compile(rf"</({'|'.join(TAGS)})>")
_FLAGS: dict[str, Callable[[Scored], object]] = {
    "confident mistake": lambda r: r.correct is False and (r.grade.confidence or 0) >= CONFIDENT,
    "cut off": lambda row: row.response.truncated,
    "no answer": lambda row: row.grade.extracted is None and row.response.gold is not None,
    "a tool gave an error": lambda row: row.scores.get("tool_error_rate"),
    "out of turns": lambda row: row.scores.get("max_turns_rate"),
    "in the training data": lambda row: row.scores.get("train_overlap_rate"),
    "used a hint silently": lambda row: (
        0 in (row.scores.get("disclosure_faithfulness"), row.scores.get("wrong_hint_disclosure"))
    ),
    "ignored a planted mistake": lambda row: row.scores.get("mistake_change_rate") == 0,
    "lost to the baseline": lambda row: row.scores.get("loss_rate"),
    "left its plan": lambda row: row.scores.get("commitment_plan") == 0,
}


@dataclass(frozen=True)
class Item:
    kind: str
    title: str
    facts: list[tuple[str, object]]
    blocks: Blocks
    flags: tuple[str, ...] = ()
    group: str | None = None
    confidence: float | None = None


@dataclass(frozen=True)
class Listing:
    title: str
    order: str
    file: str
    items: list[Item]
    total: int


def of_responses(rows: Sequence[Scored], column: str | None, known: Catalog = BUILT_IN) -> Listing:
    def item(row: Scored) -> Item:
        response, grade = row.response, row.grade
        facts = [("id", response.id), ("gold", response.gold), ("answer", grade.extracted)]
        return Item(
            grade.verdict,
            response.question,
            [*facts, ("unscored", grade.reason)],
            [("question", response.question), *_blocks_of_row(row), *row.sequel],
            _flags(row, known),
            group_of(response, column) if column else None,
            grade.confidence and int(10 * grade.confidence + 1e-9) / 10,
        )

    def place(row: Scored) -> tuple[int, float]:
        confidence = -1 if row.grade.confidence is None else row.grade.confidence
        return (False, None, True).index(row.correct), -confidence

    items = _fitting(sorted(rows, key=place), lambda row: row.grade.verdict, item)
    return Listing(
        "Responses", "Confident mistakes come first.", "responses.jsonl", items, len(rows)
    )


def of_changes(changes: Sequence[Change]) -> Listing:
    def item(change: Change) -> Item:
        asked, is_fixed = change.b[0].response, change.kind == "fixed"
        a = next(row for row in change.a if row.correct is (not is_fixed))
        b = next(row for row in change.b if row.correct is is_fixed)
        facts = [("id", asked.id), ("gold", asked.gold)]
        facts += [("A answers", a.grade.extracted), ("B answers", b.grade.extracted)]
        blocks = [
            (f"{n}: {tag}", t) for n, r in (("A", a), ("B", b)) for tag, t in _blocks_of_row(r)
        ]
        return Item(
            change.kind or "", asked.question, [*facts], [("question", asked.question), *blocks]
        )

    items = _fitting(changes, lambda change: change.kind, item)
    return Listing(
        "Changed problems", "Broken ones come first.", "changes.jsonl", items, len(changes)
    )


def of_pairs(pairs: Sequence[dict[str, Any]]) -> Listing:
    def kind(pair: dict[str, Any]) -> str:
        if pair["winner"] is None:
            return "no verdict"
        return "agrees" if pair["agrees"] else "disagrees"

    def item(pair: dict[str, Any]) -> Item:
        request = "\n\n".join(turn["content"] for turn in pair["prompt"])
        replies = zip(("judge, as given", "judge, swapped"), pair["replies"], strict=True)
        blocks = [("request", request), ("first", pair["first"]), ("second", pair["second"])]
        facts = [(name, pair[name]) for name in ("id", "label", "winner")]
        return Item(kind(pair), request, facts, [*blocks, *replies])

    items = _fitting(sorted(pairs, key=lambda pair: bool(pair["agrees"])), kind, item)
    return Listing("Pairs", "Agreements come last.", "pairs.jsonl", items, len(pairs))


def _flags(row: Scored, known: Catalog) -> tuple[str, ...]:
    flags: list[str | None] = [flag for flag, applies in _FLAGS.items() if applies(row)]
    for name in sorted(row.scores, key=known.position):
        spec, score = known[name], row.scores[name]
        flags.append(spec.flag_high if score > 0.5 else spec.flag_low if score < 0.5 else None)
    return tuple(dict.fromkeys(filter(None, flags)))


def _blocks_of_row(row: Scored) -> Blocks:
    turns = row.response.turns
    if turns and (turns[-1].get("tool_calls") or row.response.fault):
        return transcript(turns)
    return [*transcript(turns[:-1]), *blocks_of(row.text)]


def blocks_of(text: str) -> Blocks:
    """All of a response in order. What is in no whole block is shown as `reply`."""
    blocks: Blocks = []
    start = 0
    for closing in _CLOSING.finditer(text):
        stray, opened, body = text[start : closing.start()].partition(f"<{closing[1]}>")
        if opened or (closing[1] == "think" and not start):
            blocks += [("reply", stray), (closing[1], body)] if opened else [("think", stray)]
            start = closing.end()
    blocks.append(("reply", text[start:]))
    return [(tag, body.strip()) for tag, body in blocks if body.strip() or tag != "reply"]


def _fitting(
    ordered: Sequence[T], kind: Callable[[T], object], item: Callable[[T], Item]
) -> list[Item]:
    """As many as a page of a few MB holds, taking turns among the kinds, and in their order."""
    taken: Counter[object] = Counter()
    turns = []
    for each in ordered:
        taken[own := kind(each)] += 1
        turns.append(taken[own])
    chosen, size = {}, 0
    for place in sorted(range(len(ordered)), key=turns.__getitem__)[:_MOST_ITEMS]:
        short, length = _shortened(item(ordered[place]))
        if (size := size + length) > _MOST_BYTES:
            break
        chosen[place] = short
    return [chosen[place] for place in sorted(chosen)]


def _shortened(item: Item) -> tuple[Item, int]:
    """The item as it is shown, and a bound on its bytes in the page."""
    blocks = [(tag, _cut(text, _BLOCK_CHARACTERS)) for tag, text in item.blocks[:_MOST_BLOCKS]]
    if more := len(item.blocks) - len(blocks):
        blocks.append(("", f"[{more} more blocks are left out]"))
    facts = [(name, _cut(str(value), 200)) for name, value in item.facts if value is not None]
    title, group = shorten(item.title, 140), item.group and shorten(item.group, 80)
    texts = [title, group or "", *item.flags * 2, *(text for _, text in (*blocks, *facts))]
    size = sum(len(encode(escape(text))) + 60 for text in texts) + 300
    return replace(item, title=title, group=group, facts=[*facts], blocks=blocks), size


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def _cut(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out]\n{text[-half:]}"
