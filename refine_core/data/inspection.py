"""What a file holds, for `refine data inspect`."""

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from refine_core.config.job import Source
from refine_core.data.columns.fields import SWIFT_GOLD, Fields
from refine_core.data.columns.unread import UnreadColumnError
from refine_core.data.formats.rows import Origin, Row, UnclearError
from refine_core.data.kinds import KINDS, Values
from refine_core.data.layouts import comparisons, dialogues
from refine_core.data.layouts.conversations import decoded
from refine_core.data.layouts.eval_logs import plain_rows
from refine_core.data.locations import Split, rows_at
from refine_core.data.parsing import Parser
from refine_core.data.records import CALLS, Message
from refine_core.data.remarks import keeping_remarks
from refine_core.errors import InputError

_TRIED_ROWS = 50
_SHOWN = 3
_ASKED = ("system", "tools", "history", "passage", "question", "prompt", "choices", "text")
_BY_FIELD = {
    "story": "Moral Stories",
    "immoral_action": "Moral Stories",
    "rules": "sNLR",
    "numbers": "MAWPS",
    "equation": "SVAMP",
    "summaries": "summarize_from_feedback",
    "first": "LLMBar",
    "chosen": "TRL's preferences",
    "step_labels": "TRL's stepwise supervision",
    "right_choice": "GPQA",
    "instruction": "Alpaca",
    "messages": "OpenAI messages",
}


@dataclass
class Inspection:
    kinds: list[str]
    """All that read its first rows. The first is the one that was used."""
    parser: Parser
    layout: str = ""
    origins: list[Origin] = field(default_factory=list)
    used: dict[str, str] = field(default_factory=dict)
    columns: dict[str, None] = field(default_factory=dict)
    lengths: dict[str, "array[int]"] = field(default_factory=dict)
    repeats: Counter[str] = field(default_factory=Counter)
    first_repeat: dict[str, str] = field(default_factory=dict)
    sample: list[Values] = field(default_factory=list)


def inspect(source: Source, kind: str | None) -> Inspection:
    rows = rows_at(source, None, 0, None)
    start = [*islice(rows, _TRIED_ROWS)]
    fitting = _fitting(start, source)
    kinds = [*dict.fromkeys([kind or (fitting or ["problems"])[0], *fitting])]
    found, own = Inspection(kinds, Parser(source, counts_all=True)), KINDS[kinds[0]]
    seen: dict[bytes, tuple[bytes, int]] = {}
    for fields, record in found.parser.read(chain(start, rows), layout := own.layout()):
        values = own.write(record)
        if not found.origins or found.origins[-1] is not fields.row.origin:
            found.origins.append(fields.row.origin)
        found.layout = found.layout or _layout_name(fields)
        found.used |= fields.used
        found.columns |= dict.fromkeys(fields.columns)
        found.sample += [values] * (len(found.sample) < _SHOWN)
        for name, text in _texts(values):
            found.lengths.setdefault(name, array("L")).append(len(text))
        if repeat := _repeat(values, seen):
            found.repeats[repeat] += 1
            found.first_repeat.setdefault(repeat, fields.row.place)
    getattr(layout, "warn", list)()
    if not found.parser.records:
        found.parser.conclude()
    found.parser.note_left_out()
    return found


def kinds_of(source: Source, split: Split) -> list[str]:
    """The kinds that read its first rows, the likeliest first."""
    with keeping_remarks():
        return _fitting([*islice(rows_at(source, split, 0, _TRIED_ROWS), _TRIED_ROWS)], source)


def _fitting(rows: Sequence[Row], source: Source) -> list[str]:
    """The kinds that read at least half as many rows as the best, the likeliest first."""
    counts = {}
    for name, kind in KINDS.items():
        parser = Parser(source, counts_all=True)
        with suppress(UnclearError), keeping_remarks():
            try:
                is_read = bool([*parser.read(map(_anew, rows), kind.layout())])
            except UnreadColumnError:
                is_read, parser.rows = True, len(rows)
            if is_read:
                counts[name] = parser.rows - parser.bad
    if len(counts) > 1:  # A row that lacks its answer is bad, and not a bare prompt.
        counts.pop("prompts", None)
    fitting = [name for name, count in counts.items() if 2 * count >= max(counts.values())]
    with suppress(InputError):
        # A dialogue may end in a short reply, which would pass for a gold.
        fields = Fields(next(row for row in plain_rows(rows) if not row.fault)) if fitting else None
        if fields and fields.column("messages") and not fields.column("gold"):
            fitting.sort(key=lambda name: name == "problems")
    return fitting


def _anew(row: Row) -> Row:
    """A trial must not use up what is said only once of a file."""
    return replace(row, origin=replace(row.origin, said=set()))


def _layout_name(fields: Fields) -> str:
    used, values = fields.used, fields.row.values
    if tool := fields.row.origin.tool:
        return tool
    if used.get("gold") == SWIFT_GOLD:
        return "ms-swift"
    if fields.row.origin.is_unifiedqa:
        return "UnifiedQA"
    if isinstance(values.get("reward_model"), dict):
        return "verl"
    if comparisons.is_qa_feedback(fields):
        return "QA-Feedback"
    if comparisons.is_webgpt(fields):
        return "WebGPT"
    if "chosen" in used and dialogues.is_transcript(fields.value("chosen")):
        return "hh-rlhf"
    turns = decoded(fields.value("messages")) if "messages" in used else None
    if isinstance(turns, list) and turns and isinstance(turns[0], dict) and "from" in turns[0]:
        return "ShareGPT"
    if "gold" in used and "####" in str(fields.value("gold")):
        return "GSM8K"
    if used.get("question") == "prompt" and used.get("response") == "completion":
        return "TRL's prompt and completion"
    return next((name for own, name in _BY_FIELD.items() if own in used), "plain columns")


def _texts(values: Values) -> Iterator[tuple[str, str]]:
    """A list of turns counts as one text, and each other list's items apart."""
    for name, value in values.items():
        if name in ("messages", "prompt"):
            yield name, "".join(turn["content"] + _calls_of(turn) for turn in value)
        elif name == "answers":
            yield from ((name, answer["text"]) for answer in value)
        elif name in ("choices", "knowledge"):
            yield from ((name, text) for text in value)
        elif name != "id" and isinstance(value, str):
            yield name, value


def _calls_of(turn: Message) -> str:
    return "".join(json.dumps(call["function"], ensure_ascii=False) for call in turn.get(CALLS, ()))


def _repeat(values: Values, seen: dict[bytes, tuple[bytes, int]]) -> str | None:
    """How the record repeats an earlier one, if it does."""
    asked = [values.get(name) for name in _ASKED] + [values.get("messages", [])[:-1]]
    whole = _digest([value for name, value in values.items() if name != "id"])
    if (key := _digest(asked)) not in seen:
        seen[key] = whole, hash(values.get("gold"))
        return None
    if seen[key][0] == whole:
        return "copy an earlier one"
    is_same = seen[key][1] == hash(values.get("gold"))
    return "ask an earlier question" + ("" if is_same else ", with another gold")


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=8).digest()
