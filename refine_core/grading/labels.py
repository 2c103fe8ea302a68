"""Answers in words: a label, a name, or a text that must be exact.

A reply gives one answer, whatever the gold is. So to list several labels earns nothing.
"""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache

from refine_core.data.math.boxes import boxes
from refine_core.grading import cues
from refine_core.grading.math.literal import without_text_commands
from refine_core.grading.math.notation import with_english_cues
from refine_core.grading.reply import LONGEST_ANSWER, Reply, marks, unfenced

_WRAPPING = " \t\n*_`\"'“”‘’«»「」"
_NAMES = "answer|label|class|classification|category|intent|sentiment|topic|prediction|verdict"
_KEYED = re.compile(rf"(?im)^[\W_]*(?:\w+ )?(?:{_NAMES}|output|result)[*_ ]*[:=][*_ ]*(\S.*)")
_TAGGED = re.compile(rf"<({_NAMES})>(.*?)</\1>", re.DOTALL)
_DECORATION = re.compile(
    r"^(?:[-•]|#+|\w+(?:ed|en) by) "
    r"|(?: \((?:0?\.\d+|\d+%)\)"
    r"| in \d{4}| ?[\u2600-\u27bf\U0001f300-\U0001faff\ufe0f]+)\.?$"
)
_COPULA = re.compile(
    r"(?i)(?: (?:is|are|was|were|seems|expresses)(?: to be)?| be| as"
    r"|(?:(?<=it)|(?<=that))['’]s|:):? "
)
_PREPOSITION = re.compile(r"(?i)(?:^| )(?:at|in|on|under|about|by|called|named|say|choose|pick) ")
_SUBJECT = re.compile(
    r"(?i)(?:the|this|that|these|it|its|he|she|they|there|my|our|your|I|we|an?)\b"
)
_DESCRIPTION = re.compile(r"(?i)(?:the|my|our) \w|(?:correct|right)\W*$")
_ADVERBS = re.compile(
    r"(?i)^(?:(?:clearly|definitely|probably|(?:most )?likely|indeed|therefore) )+"
)
_REMARK = re.compile(
    rf"{cues.REASON.pattern}|[,;] (?i:it|the|this|that|they|he|she|there|I|we|you)\b"
    r"|(?: [-–—] | ?\(|[—:] ?)(?=(?:\S+ ){2})"
)
_TRUTH = re.compile(r"(?i)[\W_]*(yes|no|true|false)[*_]*(?:[,.!:;]| [-–—])")
_TRUTH_ALONE = re.compile(r"(?i)\b(?:yes|no|true|false)(?=\W*$|[,.!])")
_EMPHASISED = re.compile(
    r"\*\*([^*\n]+)\*\*|`([^`\n]+)`|(?<=[si:] )[\"“]([^\"”\n]+)[\"”]|\b(\w+_\w+)\b"
)
_DOUBT = re.compile(
    rf"(?i){cues.NEGATOR}|\b(?:if|whether|than|nothing|none|hardly|wrong|incorrect|unlikely)\b"
)
_CONTRAST = re.compile(r"(?i)[,;]? (?:but|however,?|so) ")
_REJECTED = re.compile(r"(?i)(?:,| and|, and) not |,? (?:rather than|instead of) ")


@lru_cache(maxsize=4096)
def normal_form(label: str) -> str:
    """Case, styling, a first article and the kind of separator do not tell labels apart."""
    text = unicodedata.normalize("NFKC", without_text_commands(label).replace("\\_", "_"))
    text = text.strip(_WRAPPING).rstrip(".!。,").strip(_WRAPPING).casefold().replace("’", "'")
    text = re.sub(r"^\[(.+)\]$|^\((.+)\)$", r"\1\2", text)
    text = re.sub(r"(?<=[^\W_])(?:[\s_]+|-(?=[^\W_]))", " ", text)
    return re.sub(r"^(?:the|an?) (?=\S\S)", "", text) or label.strip()


def delimited(text: str) -> str | None:
    """The answer that a reply sets apart: in boxes, in a tag, in a code block or after a mark."""
    if found := boxes(text):
        return ", ".join(dict.fromkeys(box.content for box in found))
    if "```" in text and (code := unfenced(text)) != text.strip():
        return code
    if found_tags := _TAGGED.findall(text[-10 * LONGEST_ANSWER :]):
        return ", ".join(dict.fromkeys(body.strip() for _, body in found_tags))
    mark = next((mark for mark in marks(text) if mark.span), None)
    return mark.span if mark else None


def exact_answer(text: str, gold: str) -> str | None:
    whole = text.strip()
    return (whole if whole == gold.strip() else delimited(text) or whole) or None


def label_answer(text: str, gold: str, question: str) -> str | None:
    """The gold only tells how far to narrow the reply down, as it may hold `is` or a comma."""
    wanted, answer = normal_form(gold), text.strip()
    steps: list[Callable[[str], str]] = [
        _set_apart,
        lambda text: _stating(text, gold, question),
        _without_remark,
        lambda clause: _named(clause, gold),
        _without_decoration,
        _without_noun,
    ]
    for step in steps:
        if normal_form(answer) == wanted:
            break
        answer = step(answer).strip()
    return answer.strip(_WRAPPING).rstrip(".!。").strip(_WRAPPING) or None


def judge_label(reply: Reply, gold: str, question: str) -> tuple[str | None, bool]:
    answer = label_answer(reply.text, gold, question)
    return answer, answer is not None and normal_form(answer) == normal_form(gold)


def _set_apart(text: str) -> str:
    text = cues.after_retractions(with_english_cues(text[-5 * LONGEST_ANSWER :]))
    keyed = dict.fromkeys(_KEYED.findall(text))
    if (answer := delimited(text) or ", ".join(keyed)) and answer in text:
        before, _, following = text.rpartition(answer)
        following = following.lstrip("}$*")
        if cues.is_denied(re.sub(r"[$*]*\\boxed\{$", "", before), following):
            return f"not {answer}"
        if cues.OPENS_ANOTHER.match(following):
            return f"{answer} or {following}"
    return (answer or text)[-LONGEST_ANSWER:]


def _stating(text: str, gold: str, question: str) -> str:
    """The sentence that answers. Sentences that give several answers stay together."""
    said = [s for s in cues.sentences(text) if not cues.COURTESY.match(s)]
    if not said or any(map(cues.OPENS_ANOTHER.match, said[1:])):
        return " or ".join(said)
    if cues.CONCLUDES.match(said[-1]) or cues.CORRECTS.match(said[-1]):
        return said[-1]
    bare = [s for s in said if len(s.split()) <= len(normal_form(gold).split()) and s[-1] != ":"]
    if len({*map(normal_form, bare)}) > 1:
        return " or ".join(bare)
    if _TRUTH.match(said[0]) or (bare and bare[0] == said[0]):
        return said[0]
    asked = {*re.findall(r"\w{4,}", question.lower()), *_NAMES.split("|")}
    subjects = {s: re.findall(r"\w+", _COPULA.split(s)[0].lower()) for s in said}
    on_topic = [s for s in said if _COPULA.search(s) and asked.intersection(subjects[s])]
    return (bare or on_topic or said)[-1]


def _without_remark(sentence: str) -> str:
    if (truth := _TRUTH.match(sentence)) and not cues.OFFERS_ANOTHER.search(sentence):
        others = {word.lower() for word in _TRUTH_ALONE.findall(sentence, truth.end())}
        agreeing = {"yes", "true"} if truth[1].lower() in ("yes", "true") else {"no", "false"}
        return truth[1] if others <= agreeing else sentence
    *_, last = _CONTRAST.split(sentence)
    clause = last if _COPULA.search(last) or _TRUTH.fullmatch(last) else sentence
    clause = re.sub(r"(?i)^(?:so|therefore|thus|hence|overall),? ", "", clause)
    if (remark := _REMARK.search(clause)) and not cues.OFFERS_ANOTHER.search(clause, remark.end()):
        head = clause[: remark.start()]
        # "In short, it is X" only begins at the comma.
        is_opening = remark[0][0] in ",:" and re.match(
            r"(?i)\w+ing |based |in |after |given ", head
        )
        denies = remark[0][0] in ",;" and re.search(cues.NEGATOR, head)
        return clause[remark.start() + 1 :] if is_opening or denies else head
    return clause


def _named(clause: str, gold: str) -> str:
    head = _REJECTED.split(clause)[0]
    clause = clause if _COPULA.search(f"{head} ") and not _COPULA.search(head) else head
    # A label such as `not_spam` has a denial of its own.
    own = len(_DOUBT.findall(normal_form(gold)))
    doubted = len(_DOUBT.findall(_EMPHASISED.sub("", clause))) > own or clause.endswith("?")
    if doubted or re.search(r"(?i)\b(?:or|either)\b", clause):
        return clause
    if len(emphasised := _EMPHASISED.findall(clause)) == 1 and " and " not in clause:
        return "".join(emphasised[0])
    *subjects, predicate = _COPULA.split(clause)
    if len(subjects) == 1 and _DESCRIPTION.match(predicate) and not _SUBJECT.match(clause):
        return str(subjects[0])
    if not subjects and _SUBJECT.match(clause):
        return str(_PREPOSITION.split(clause, 1)[-1])
    return _ADVERBS.sub("", predicate)


def _without_decoration(phrase: str) -> str:
    """Such as a bullet, a preposition, a probability or an emoji."""
    phrase = _DECORATION.sub("", phrase)
    return phrase[opening.end() :] if (opening := _PREPOSITION.match(phrase)) else phrase


def _without_noun(phrase: str) -> str:
    """As in `a positive review`."""
    rest, _, noun = phrase.rstrip(".").rpartition(" ")
    is_generic = re.fullmatch(f"{_NAMES}|review|message|email|request|issue", noun)
    return rest if rest and is_generic else phrase
