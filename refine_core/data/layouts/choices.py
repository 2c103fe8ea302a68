"""A row's choices, in the layouts of UnifiedQA, OpenBookQA, ARC, CommonsenseQA, MMLU and GPQA."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from refine_core.data.columns.fields import Fields, is_blank
from refine_core.data.formats.tables import UNIFIEDQA
from refine_core.data.layouts.conversations import decoded
from refine_core.errors import InputError, excerpt

_WRONG_CHOICE = re.compile(r"incorrect answer \d", re.IGNORECASE)
_CHOICE_COLUMN = re.compile(r"(?:(?:choice|option|answer)[ _]?)?([a-p])", re.IGNORECASE)


@dataclass(frozen=True)
class Options:
    question: str
    texts: list[str]
    gold: int | None
    passage: str = ""


def _is_nested(fields: Fields) -> bool:
    """Whether the question is an object that holds its choices, as in AI2's files."""
    value = fields.peek("question")
    return isinstance(value, dict) and "stem" in value


def own_stem(fields: Fields) -> str | None:
    """The question, if the row holds it as only multiple-choice layouts do."""
    if _is_nested(fields):
        if not isinstance(stem := fields.value("question")["stem"], str) or not stem.strip():
            raise fields.error("question", f"expected text as its stem, got {excerpt(stem)}.")
        return stem
    is_apart = fields.column("choices") and not fields.column("question")
    return fields.optional_text("stem") if is_apart else None


def read_options(
    fields: Fields, question: str, gold: str | None, expected: bool = False
) -> Options | None:
    """Return None for a row without choices. Where they are `expected`, it looks in more places."""
    given = decoded(fields.value("choices"), "[{")
    if _is_nested(fields):
        given = fields.value("question").get("choices") or []
    elif is_blank(given):
        if fields.column("right_choice") and _wrong_choices(fields):
            return _shuffled(fields, question)
        if fields.row.origin.is_unifiedqa or (expected and UNIFIEDQA.search(question)):
            return _unified(fields, question, gold)
        # Columns a and b may be operands, so elsewhere it takes a letter as the gold.
        is_letter = gold is not None and len(gold) == 1 and "A" <= gold <= "P"
        if not ((expected or is_letter) and (given := _in_columns(fields))):
            return None
    texts, labels = _texts_and_labels(fields, given)
    index = None if gold is None else _gold_index(fields, gold, texts, labels)
    return Options(
        question.strip(), [str(text).strip() for text in texts], index, read_passage(fields)
    )


def read_passage(fields: Fields) -> str:
    parts = fields.peek("passage")
    if isinstance(parts, list) and all(isinstance(part, str) for part in parts):
        return "\n".join(fields.value("passage")).strip()
    if isinstance(parts, dict | list) and not (
        fields.column("choices") or fields.is_chosen("passage")
    ):
        return ""  # Left unread, so that it is refused as a column that may be ignored.
    return fields.optional_text("passage") or ""


def read_knowledge(fields: Fields) -> tuple[str, ...]:
    """One statement, or a list. QASC has a second fact beside its first."""
    if is_blank(value := decoded(fields.value("knowledge"))):
        return ()
    statements = value if isinstance(value, list) else [value]
    if fields.column("knowledge") == "fact1" and not is_blank(fields.row.values.get("fact2")):
        statements = [*statements, fields.row.values["fact2"]]
    if not all(isinstance(statement, str) for statement in statements):
        raise fields.error("knowledge", f"expected text or a list of texts, got {excerpt(value)}.")
    return tuple(" ".join(statement.split()) for statement in statements if statement.strip())


def split_choices(text: str, lower: bool) -> list[str]:
    """Split what follows `(A)`, or return nothing unless it holds two choices or more.

    The markers are sought in the letters' order, so a choice may itself hold an earlier one.
    """
    texts = []
    for letter in ascii_uppercase[1:]:
        before, marker, after = text.partition(f"({letter.lower() if lower else letter})")
        if not marker:
            break
        texts.append(before.strip())
        text = after
    return [*texts, text.strip()] if texts and all([*texts, text.strip()]) else []


def _texts_and_labels(fields: Fields, given: Any) -> tuple[list[Any], list[str] | None]:
    """From a list of texts or of objects, an object of lists, or an object from label to text."""
    texts, labels = given, None
    if isinstance(given, dict) and "text" not in given:
        # A fixed schema gives every row the last letters too.
        labels = [label for label in given if given[label] is not None]
        if all(len(label) == 1 for label in labels):
            labels.sort()
        texts = [given[label] for label in labels]
    elif isinstance(given, dict):
        texts, labels = given.get("text"), given.get("label")
    elif isinstance(given, list) and given and all(isinstance(item, dict) for item in given):
        texts, labels = ([item.get(key) for item in given] for key in ("text", "label"))
        labels = labels if any(label is not None for label in labels) else None
    field = "question" if _is_nested(fields) else "choices"
    if not (
        isinstance(texts, list)
        and 2 <= len(texts) <= len(ascii_uppercase)
        and all(isinstance(text, str | int | float) for text in texts)
    ):
        raise fields.error(field, f"expected a list of 2 to 26 texts, got {excerpt(given)}.")
    if any(map(is_blank, texts)):
        raise fields.error(field, "a choice is empty. Fill it in, or remove it.")
    if labels is None:
        return texts, None
    names = [str(label).strip() for label in labels] if isinstance(labels, list) else []
    if not len(names) == len(set(names)) == len(texts):
        raise fields.error(field, f"the labels are {excerpt(labels)}. Give each choice its own.")
    return texts, names


def _gold_index(fields: Fields, gold: str, choices: Sequence[Any], labels: list[str] | None) -> int:
    """A label, a choice's text, or an index from 0, unless two of these disagree."""
    texts = [str(choice).strip() for choice in choices]
    names = labels or list(ascii_uppercase[: len(texts)])
    # Files with `cands` always give the text.
    only_text = fields.column("choices") == "cands" and gold in texts
    if gold in names and not only_text:
        if not labels and gold in texts and texts[names.index(gold)] != gold:
            raise fields.error(
                "gold", f"{gold} is one choice's letter and another's text. Give its index from 0."
            )
        return names.index(gold)
    # A typed number beside choices that are text is an index, as in MMLU.
    only_index = type(fields.value("gold")) is int and all(isinstance(c, str) for c in choices)
    readings = {texts.index(gold)} if gold in texts and not only_index else set()
    if re.fullmatch("[0-9]{1,2}", gold) and int(gold) < len(texts) and not (labels or only_text):
        readings.add(int(gold))
    if not readings and labels and gold.swapcase() in labels:
        return labels.index(gold.swapcase())
    if len(readings) == 1:
        return readings.pop()
    raise fields.error(
        "gold", f"{excerpt(gold)} does not name one choice. Give one of {', '.join(names)}."
    )


def _unified(fields: Fields, text: str, gold: str | None) -> Options:
    opening = UNIFIEDQA.search(text)
    rest, _, passage = text[opening.end() if opening else 0 :].partition("\\n")
    if not opening or not (texts := split_choices(rest, lower=opening[0].endswith("a)"))):
        raise fields.error("question", r"it needs two choices or more, as in `\n (A) one (B) two`.")
    question, folded = text[: opening.start()].strip(), [choice.casefold() for choice in texts]
    if gold is None or gold in texts:
        return Options(question, texts, texts.index(gold) if gold else None, passage.strip())
    if folded.count(gold.casefold()) != 1:
        raise fields.error(
            "gold", f"{excerpt(gold)} is none of the choices {excerpt(texts, 200)}. Copy its text."
        )
    return Options(question, texts, folded.index(gold.casefold()), passage.strip())


def _in_columns(fields: Fields) -> list[Any]:
    """Columns A, B and so on. A row with fewer choices leaves the last ones empty."""
    cells: dict[str, Any] = {}
    taken = {fields.column(field) for field in ("id", "question", "gold", "knowledge", "passage")}
    for name, value in fields.row.values.items():
        if name not in taken and (match := _CHOICE_COLUMN.fullmatch(name.strip())):
            if match[1].upper() in cells:
                raise fields.row.error(
                    name, f"another column is choice {match[1]} too. Rename one."
                )
            cells[match[1].upper()] = value
    if "A" not in cells:
        return []
    if missing := [a for a in ascii_uppercase if a < max(cells) and a not in cells]:
        raise InputError(
            f"{fields.row.place}: there is a column for choice {max(cells)}, but none for "
            f"{missing[0]}. Name them in order, and give other columns a longer name."
        )
    texts = [cells[letter] for letter in sorted(cells)]
    while texts and is_blank(texts[-1]):
        texts.pop()
    return texts


def _shuffled(fields: Fields, question: str) -> Options:
    """GPQA's layout. The order follows from the question, so that every audit asks alike."""
    texts = [fields.text("right_choice"), *_wrong_choices(fields)]
    order = random.Random(question).sample(range(len(texts)), len(texts))
    return Options(question, [texts[i] for i in order], order.index(0))


def _wrong_choices(fields: Fields) -> list[str]:
    values = fields.row.values
    names = [name for name in values if _WRONG_CHOICE.fullmatch(name.strip())]
    for name in names:
        if is_blank(values[name]):
            raise fields.row.error(name, "is empty. Fill it in, or remove the row.")
    return [str(values[name]).strip() for name in sorted(names)]
