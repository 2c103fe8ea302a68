"""A math answer against its gold, as far as that takes no algebra."""

import re
from dataclasses import dataclass, field

from refine_core.data.math.boxes import boxes
from refine_core.grading import cues, labels
from refine_core.grading.math import choices, literal, notation
from refine_core.grading.math.extract import extract_answer
from refine_core.grading.math.golds import Gold, read_gold, split_list
from refine_core.grading.math.pool import Outcome
from refine_core.grading.math.prose import Parts, Prose
from refine_core.grading.reply import LONGEST_ANSWER, Reply, marks

Pair = tuple[str, str]
_LABELLED_PARTS = re.compile(
    r"\(a\).*\(b\)|\(i\).*\(ii\)|\brespectively\b|\bin that order", re.DOTALL
)


@dataclass(frozen=True)
class Claim:
    """The answer is right if `holds`, and if algebra finds each open pair equal."""

    answer: str | None
    holds: Outcome = False
    open_pairs: list[Pair] = field(default_factory=list)


def read_claim(reply: Reply, gold_text: str, question: str) -> Claim:
    gold, options = read_gold(gold_text), choices.find_options(question)
    if letters := choices.gold_letters(gold.text, options):
        return _of_options(reply, letters, options, question)
    prose = Prose(gold, question if question.isascii() else notation.usual(question))
    if gold.is_words and not boxes(reply.whole):
        return Claim(*labels.judge_label(reply, gold_text, question))
    parts = extract_answer(reply, prose)
    return _claim(parts, _pairs(gold, parts, question, reply))


def _pairs(gold: Gold, parts: Parts, question: str, reply: Reply) -> list[Pair]:
    """Several answers to a question that has one must all be it."""
    if gold.parts == 1:
        return [(gold.text, part) for part in parts]
    golds, answers = split_list(gold.text), [each for part in parts for each in split_list(part)]
    is_ordered = _LABELLED_PARTS.search(question) or _LABELLED_PARTS.search(reply.whole[-500:])
    (values, units), (given, its_units) = (
        zip(*map(literal.value_and_unit, each or [""]), strict=True) for each in (golds, answers)
    )
    if len(golds) == len(answers) and (is_ordered or len({*units, *its_units} - {""}) > 1):
        return [*zip(golds, answers, strict=True)]
    return [(", ".join(values), ", ".join(given))]


def _claim(parts: Parts, pairs: list[Pair]) -> Claim:
    found = [literal.compare(*pair) for pair in pairs] if parts else [False]
    open_pairs = [pair for pair, is_equal in zip(pairs, found, strict=False) if is_equal is None]
    holds = False not in found
    return Claim(", ".join(parts) or None, holds, open_pairs if holds else [])


def _of_options(reply: Reply, gold: str, options: choices.Options, question: str) -> Claim:
    """The answer may give letters, or an option's text."""
    if (letters := _letters(reply, options)) is not None:
        return Claim(", ".join(letters) or None, choices.are_same(gold, letters, question))
    option = options.get(gold, "")
    if re.search(r"\d", option):
        parts = extract_answer(reply, Prose(read_gold(option), question))
    else:
        parts = [*filter(None, [labels.label_answer(reply.text, option or gold, question)])]
    if len(parts) == 1 and (letters := choices.named_letters(parts[0], options)):
        return Claim(", ".join(letters), choices.are_same(gold, letters, question))
    if not re.search(r"\d", option):
        return Claim(", ".join(parts) or None)
    return _claim(parts, [(option, part) for part in parts])


def _letters(reply: Reply, options: choices.Options) -> str | None:
    said = cues.after_retractions(notation.usual(reply.text[-5 * LONGEST_ANSWER :]))
    said = re.sub(r"(?<!\w)\([a-e]\)", lambda letter: letter[0].upper(), said) if options else said
    boxed = boxes(said)
    for mark in marks(said[boxed[-1].end :] if boxed else said):
        if mark.sign.endswith("A:") and not re.match(r"\(?[A-Z]\b", mark.span):
            continue  # It discusses option A.
        span, *following = cues.sentences(f"{mark.span}\n{mark.rest}") or [""]
        letters = choices.named_letters(span, options)
        if letters is None or cues.OFFERS_ANOTHER.search(span):
            letters = choices.chosen_letters(span, options, is_marked=True)
        if letters and following and cues.OPENS_ANOTHER.match(following[0]):
            return "" if choices.chosen_letters(following[0], options, True) else letters
        if letters is not None or (span and not boxed and mark.sign[-1] in ":>"):
            return letters
    if boxed or (reply.reasoning and not said.strip()):
        parts = extract_answer(reply, Prose(read_gold("A"), ""))
        named = [choices.named_letters(part, options) for part in parts]
        if None in named:
            return None
        if len(boxed) > 1 and cues.OFFERS_ANOTHER.search(said, boxed[-2].end, boxed[-1].end):
            return ""
        return "".join(dict.fromkeys(filter(None, named)))
    is_short = len(said) < LONGEST_ANSWER and "\n" not in said.strip()
    is_plain = is_short and not cues.OFFERS_ANOTHER.search(said)
    named_alone = choices.named_letters(said.strip(), options) if is_plain else None
    return choices.chosen_letters(said, options, False) if named_alone is None else named_alone
