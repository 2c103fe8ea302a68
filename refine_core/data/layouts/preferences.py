"""Rows that say which of some answers is better."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from refine_core.data.columns.fields import Fields
from refine_core.data.columns.unread import check_prompt
from refine_core.data.formats.rows import Row
from refine_core.data.layouts import comparisons, dialogues, rankings
from refine_core.data.layouts.conversations import (
    complete_turns,
    decoded,
    read_prompt,
    read_reply,
    read_turns,
    without_tool_turns,
)
from refine_core.data.layouts.problems import gold_and_solution, row_id
from refine_core.data.records import Answer, Message, Preference, unmarked
from refine_core.data.remarks import remark
from refine_core.errors import InputError, excerpt

_RANKS = {"1": (0, 1), "2": (1, 0), "tie": (0, 0)}
_REMARKS = {
    "dropped_diverged": "are left out, as their two sides differ before the last turn",
    "dropped_empty": "are left out, as one of their two answers is empty",
    "dropped_alone": "are left out, as no other row rates an answer to their prompt",
    "dropped_tied": "are left out, as no answer is better than another",
    "dropped_same_text": "are left out, as the better and the worse answer are the same",
    "lost_answers": "lose answers that are empty, or that stand at two ranks",
    "gold_as_reference": "have prose as their gold, which serves ROUGE and is not graded",
    "split_into_pairs": "have votes that fit no ranking, so each pair stands alone",
}
_PROMPT_FIELDS = ("question", "instruction", "messages", "input")
_MOST_LISTED = 5
_MOST_GOLD_WORDS = 8


class PreferenceReader:
    """A layout that remembers the rows that it could not take as they are.

    With `strict`, each record that it gives has a better and a worse answer to learn from.
    """

    def __init__(self, strict: bool = False) -> None:
        self._strict = strict
        self._remarks: dict[tuple[str, str], dict[str, None]] = {}
        """The places, by source and remark."""
        self._rated: dict[str, tuple[Row, Preference, list[Answer], list[float]]] = {}
        """By their prompt, the rows that each rate one answer."""

    def __call__(self, fields: Fields, number: int) -> list[Preference]:
        try:
            records = _read(fields, number)
        except dialogues.DivergedError:
            self._note(fields.row, "dropped_diverged")
            return []
        first = records[0]
        check_prompt(fields, first.prompt)
        if self._strict and not first.gold and first.task != "qa" and fields.optional_text("gold"):
            self._note(fields.row, "gold_as_reference")
        if len(first.answers) == 1:
            score, key = rankings.own_score(fields), json.dumps(first.prompt)
            _, _, answers, scores = self._rated.setdefault(key, (fields.row, first, [], []))
            answers += first.answers
            scores.append(score)
            return []
        if len(records) > 1:
            self._note(fields.row, "split_into_pairs")
        return self._usable(fields.row, records)

    def rest(self) -> Iterator[Preference]:
        rated, self._rated = self._rated, {}
        for row, record, answers, scores in rated.values():
            if len(answers) == 1:
                self._note(row, "dropped_alone")
                continue
            pairs = zip(answers, rankings.ranks_of(scores), strict=True)
            ranked = tuple(replace(answer, rank=rank) for answer, rank in pairs)
            yield from self._usable(row, [replace(record, answers=ranked)])

    def _usable(self, row: Row, records: list[Preference]) -> list[Preference]:
        if not self._strict:
            return records
        usable = [own for own in map(_without_faults, records) if own.pairs]
        if not usable:
            self._note(row, _why_unusable(records))
        elif len(records) == 1 and usable != records:
            self._note(row, "lost_answers")
        return usable

    def counts(self, path: str) -> dict[str, int]:
        return {name: len(own) for (source, name), own in self._remarks.items() if source == path}

    def warn(self) -> None:
        for (source, name), places in self._remarks.items():
            listed = ", ".join([*places][:_MOST_LISTED]) + ", ..." * (len(places) > _MOST_LISTED)
            remark(f"{source}: {len(places)} of its rows {_REMARKS[name]} ({listed}).")

    def _note(self, row: Row, name: str) -> None:
        source = row.origin.source.path
        place = row.place.removeprefix(source).lstrip(",/ ").replace(", ", " ")
        self._remarks.setdefault((source, name), {})[place] = None


def _without_faults(record: Preference) -> Preference:
    ranks = Counter(text for text, _ in {(a.text, a.rank) for a in record.answers})
    return replace(
        record, answers=tuple(a for a in record.answers if a.text and ranks[a.text] == 1)
    )


def _why_unusable(records: list[Preference]) -> str:
    if not (pairs := [pair for record in records for pair in record.pairs]):
        return "dropped_tied"
    return "dropped_same_text" if all(a.text and b.text for a, b in pairs) else "dropped_empty"


def _read(fields: Fields, number: int) -> list[Preference]:
    id_, columns = row_id(fields, number), fields.columns
    reference = fields.optional_text("reference")
    if comparisons.is_qa_feedback(fields):
        question, groups = comparisons.read_qa_feedback(fields)
        # Its gold is a paragraph, which no grader can match.
        shared = (None, reference or fields.optional_text("gold"), "qa", columns)
        ids = [f"{id_}.{n + 1}" for n in range(len(groups))] if len(groups) > 1 else [id_]
        return [
            Preference(own, (_user(question),), tuple(answers), *shared)
            for own, answers in zip(ids, groups, strict=True)
        ]
    gold, solution = gold_and_solution(fields)
    if gold and _is_prose(gold):
        gold, solution = None, solution or gold
    prompt, answers, task = _layout(fields)
    prompt = [
        *map(
            unmarked,
            without_tool_turns(
                fields, "question" if fields.column("question") else "messages", prompt
            ),
        )
    ]
    task = task or ("reasoning" if gold else "dialogue" if len(prompt) > 2 else None)
    return [
        Preference(id_, tuple(prompt), tuple(answers), gold, reference or solution, task, columns)
    ]


def _is_prose(gold: str) -> bool:
    return len(re.findall(r"(?<!\S)[^\W\d_]{2,}", gold)) > _MOST_GOLD_WORDS


def _layout(fields: Fields) -> tuple[list[Message], list[Answer], str | None]:
    if fields.column("chosen"):
        shared, answers = dialogues.read_sides(fields)
        if not shared and not any(map(fields.column, _PROMPT_FIELDS)):
            opening, rests = dialogues.common_opening(answers)
            if opening:
                return [_user(opening)], rests, None
        if not shared:
            return _prompt(fields), answers, None
        if shared[0]["role"] == "assistant":  # Both go on from a prompt of their own column.
            shared = [*_prompt(fields), *shared]
        elif isinstance(fields.peek("question"), list):  # It may add a system turn.
            given = _prompt(fields)
            shared = given if given[-len(shared) :] == shared else shared
        task = "dialogue" if dialogues.is_transcript(fields.value("chosen")) else None
        return dialogues.whole_prompt(fields, "chosen", shared), answers, task
    if fields.column("summaries"):
        request, answers = comparisons.read_summaries(fields)
        return [_user(request)], answers, "summary"
    if comparisons.is_webgpt(fields):
        question, answers = comparisons.read_webgpt(fields)
        return [_user(question)], answers, "qa"
    answers = _answers(fields)
    return _prompt(fields), answers, None


def _answers(fields: Fields) -> list[Answer]:
    for field in ("answers", "samples"):
        if fields.column(field):
            return rankings.read_listed(fields, field)
    if fields.column("first"):
        return _labelled(fields)
    if answers := rankings.read_columns(fields.row.values):
        return answers
    if fields.column("response") and any(map(fields.column, rankings.OWN_GRADES)):
        return [
            Answer(without_tool_turns(fields, "response", read_reply(fields))[-1]["content"], 0)
        ]
    raise InputError(
        f"{fields.row.place}: no pair among the columns {excerpt(list(fields.row.values), 200)}. "
        "Give `chosen` and `rejected`; or `output_1`, `output_2` and `label`; or `answers`; "
        "or a `response` with its `score`."
    )


def _prompt(fields: Fields) -> list[Message]:
    if dialogues.is_transcript(fields.peek("question")):
        return dialogues.read_transcript_prompt(fields, "question")
    if fields.column("question") or fields.column("instruction"):
        return read_prompt(fields)
    if isinstance(decoded(fields.value("messages")), list):
        return complete_turns(fields, "messages", read_turns(fields, "messages"), "user")
    if fields.column("input"):
        return [_user(fields.text("input"))]
    raise fields.missing("question")


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _labelled(fields: Fields) -> list[Answer]:
    label = fields.text("label")
    if not (ranks := _RANKS.get(label.lower().removesuffix(".0"))):
        raise fields.error("label", f"{excerpt(label)} names no output. Write 1, 2 or tie.")
    if not fields.column("second"):
        raise fields.missing("second")
    texts = (fields.optional_text(field) or "" for field in ("first", "second"))
    return [*map(Answer, texts, ranks)]
