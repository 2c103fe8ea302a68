"""Multiple choice: the options of a question, and which ones a text names."""

import re
from functools import lru_cache
from itertools import pairwise
from string import ascii_uppercase

from refine_core.grading import cues
from refine_core.grading.math import literal, notation
from refine_core.grading.reply import LONGEST_ANSWER

Options = dict[str, str]

_LISTINGS = [
    [re.compile(pattern.format(letter)) for letter in ascii_uppercase]
    for pattern in (r"\({}\)", r"(?<![^\s]){}\)", r"(?m)^[ \t]*{}[.:,]", r"(?<![^\s:?]){}[.:] ")
]
_NAMED = re.compile(
    r"(?:(?i:option|choice) )?[(\[]? ?([A-Za-z]) ?(?:[)\].:]\**|(?=[,(–—]|- )|$) ?(.*)", re.DOTALL
)
_LIST = re.compile(r"(?:[\s,;&+()\[\]{}*'\"\\]|\band\b|(?i:options?|choices?|both)|[A-Z])+")
_LETTER = re.compile(
    r"(?<![\w'’\\^°-])(?P<set_off>[(\[]|\*\*|(?i:option|choice) (?:is )?\(?)?(?P<letter>[A-Z])"
    r"(?![\w'’]|-\w)[)\]*]*"
)
_CHOOSES = re.compile(
    r"(?i)(?:\b(?:is|are|be|choose|pick|select|go with|say|so|thus|therefore|hence|leaves|leaving)"
    r"|['’]s|:)[ ,]*(?:option |choice )?$"
)
_IS_RIGHT = re.compile(
    r"(?i) ?(?:[^.,]{0,40}? )?(?:is|are|seems|must be|would be) (?:\w+ly )?(?:the |my )?"
    r"(?:only |most )?(?:right|correct|best|answer|true|one\b)"
)
_JOINS = re.compile(rf"(?i)[^.;]{{0,30}}?(?:[,/&]|\b(?:and|or|{cues.HEDGES}))(?: also)? *")
_ASKS_FOR_ORDER = re.compile(r"(?i)\b(?:order|arrange|rank|sequence|sort)")


@lru_cache(maxsize=64)
def find_options(question: str) -> Options:
    """Return the options that the question lists as `(A) ...`, `A) ...` or `A. ...`."""
    if not question.isascii():
        question = re.sub(r"(?<=[A-Z])[．、]", ". ", question)
        question = notation.half_width(question)
    if "\\text" in question and "(A)" in question:
        question = re.sub(r"\\q?quad|\\ |\$", " ", literal.without_text_commands(question))
    if "(c)" in question and "(A)" not in question:  # Two are more often a question's parts.
        question = re.sub(r"(?<!\w)\([a-e]\)", lambda letter: letter[0].upper(), question)
    for listing in _LISTINGS if "A" in question and "B" in question else ():
        marks, position = [], 0
        for pattern in listing:
            if not (mark := pattern.search(question, position)):
                break
            marks.append(mark)
            position = mark.end()
        if len(marks) >= 2:
            ends = [mark.start() for mark in marks[1:]] + [len(question)]
            return {
                letter: question[mark.end() : end].strip().partition("\n")[0].strip(" ,;")
                for letter, mark, end in zip(ascii_uppercase, marks, ends, strict=False)
            }
    return {}


def gold_letters(gold: str, options: Options) -> str | None:
    """Return the letters of the right options, or None if this is not multiple choice."""
    if options:
        return named_letters(gold, options)
    letter = None if gold.isdecimal() else re.fullmatch(r"\(? ?([A-J]) ?\)?", literal.plain(gold))
    return letter[1] if letter else None


def are_same(gold: str, letters: str, question: str) -> bool:
    is_ordered = _ASKS_FOR_ORDER.search(question) and "all that apply" not in question
    return gold == letters if is_ordered else sorted(gold) == sorted(letters)


def named_letters(answer: str, options: Options) -> str | None:
    """Return the options that a bare answer names, by their letters or by one's text.

    It is empty if the answer gives one option's letter with another's text.
    """
    if len(answer) > LONGEST_ANSWER:
        return None
    text, known = literal.plain(answer), options or ascii_uppercase
    named = _NAMED.fullmatch(text)
    letter = named[1].upper() if named and named[1].upper() in known else None
    if named and letter and not named[2]:
        return letter
    # An option's own text, such as `a - b` or `AC`, may look like letters.
    if by_text := _with_text(answer, options):
        return by_text
    if _LIST.fullmatch(text):
        letters = re.findall("[A-Z]", re.sub(r"(?i)options?|choices?|both", "", text))
        return "".join(dict.fromkeys(letters)) if all(x in known for x in letters) else None
    if not (named and letter) or re.search(
        r"\([A-Z]\)|^\W*(?:or|and)? ?[A-Z]\b(?! [a-z])", named[2]
    ):
        return None
    return letter if _with_text(named[2], options) in (None, letter) else ""


def chosen_letters(text: str, options: Options, is_marked: bool) -> str | None:
    """The options that sentences choose. It is empty if they only deny some, or offer several."""
    said = cues.sentences(text)[-30:]
    mentioned, denies = "", False
    for place in reversed(range(len(said))):
        chosen, others, denied = _in_sentence(said[place], options, is_marked)
        if chosen is not None and not said[place].endswith("?"):
            return "" if place and cues.OPENS_ANOTHER.match(said[place]) else chosen
        mentioned, denies = mentioned + others, denies or denied
    return mentioned[0] if len({*mentioned}) == 1 else "" if mentioned or denies else None


def _in_sentence(sentence: str, options: Options, is_marked: bool) -> tuple[str | None, str, bool]:
    """The letters that it chooses, those that it only mentions, and whether it denies any."""
    sentence = sentence[-LONGEST_ANSWER:]
    found = [each for each in _LETTER.finditer(sentence) if _is_option(each, options)][-30:]
    kept = [m for m in found if not _is_denied(sentence[: m.start()], sentence[m.end() :])]
    for place, mention in reversed([*enumerate(kept)]):
        before, after = sentence[: mention.start()], sentence[mention.end() :]
        is_reason = cues.REASON.search(before) and place
        is_said = _CHOOSES.search(
            (before + (mention["set_off"] or "")).rstrip("*([")
        ) or _IS_RIGHT.match(after)
        if (is_said or (is_marked and not place)) and not is_reason:
            return _with_neighbours(sentence, kept, place), "", False
    set_off = (m for m in kept if m["set_off"] or (not m.start() and m.string[1:2] in ".)"))
    return None, "".join(m["letter"] for m in set_off), len(kept) < len(found)


def _with_neighbours(sentence: str, found: list[re.Match[str]], place: int) -> str:
    gaps = [sentence[a.end() : b.start()] for a, b in pairwise(found)]
    start = stop = place
    while start and _JOINS.fullmatch(gaps[start - 1]) and not cues.CORRECTS.search(gaps[start - 1]):
        start -= 1
    while stop < len(gaps) and _JOINS.fullmatch(gaps[stop]):
        stop += 1
    if any(cues.OFFERS_ANOTHER.search(gap) or "/" in gap for gap in gaps[start:stop]):
        return ""
    return "".join(dict.fromkeys(each["letter"] for each in found[start : stop + 1]))


def _is_denied(before: str, after: str) -> bool:
    dismissed = re.match(rf"(?i) ?(?:is|does|would|can|are|do)? ?{cues.NEGATOR}\b", after)
    return bool(dismissed) or cues.is_denied(before.rstrip("*("), after, "not")


def _is_option(mention: re.Match[str], options: Options) -> bool:
    """`A` and `I` are also words."""
    after = mention.string[mention.end() :]
    is_word = re.match(r" (?!(?:is|and|or|because|since|seems|must be|would be)\b)['a-z]", after)
    if mention.string[: mention.end()].endswith("N/A"):
        return False
    if mention["letter"] in "AI" and is_word and not mention["set_off"]:
        return False
    return mention["letter"] in (options or ascii_uppercase[:10])


def _with_text(answer: str, options: Options) -> str | None:
    matching = [
        name
        for name, text in options.items()
        if literal.compare(text, answer) or _words(text) == _words(answer)
    ]
    return matching[0] if len(matching) == 1 else None


def _words(text: str) -> str:
    return re.sub(r"^(?:the|an?) (?=\w\w)", "", literal.plain(text).lower())
