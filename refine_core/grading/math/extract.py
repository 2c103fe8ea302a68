"""Finding the answer that a response gives. The gold's value plays no part in it."""

import re
from itertools import pairwise

from refine_core.data.math.boxes import Box, boxes
from refine_core.grading import cues
from refine_core.grading.math import notation
from refine_core.grading.math.golds import has_words, split_list
from refine_core.grading.math.literal import plain, without_text_commands
from refine_core.grading.math.prose import Parts, Prose, result_of
from refine_core.grading.reply import Mark, Reply, marks

_DELIMITERS = re.compile(r"\\[()\[\]]|[$*]|\\q?quad")
_PART_LABEL = re.compile(r"\(?\b(?:[a-h]|[ivx]{1,3})\)|\b[A-Za-z] ?=")
_OFFERED_BEFORE = re.compile(r"(?<![\w.])(-?\d[\d.,/]*?),? or $")
_MOST_JOINING_WORDS = 5
_MOST_BOXES = 50


def extract_answer(reply: Reply, prose: Prose) -> Parts:
    """Boxes come first, then a marked answer, then what the last sentences say."""
    said = reply.text
    text = cues.after_retractions(notation.usual(said))
    if (found := _explicit(text, prose)) is not None:
        return _second_thought(text, prose) or found
    found = prose.answer(text)
    if found is None and (spelt := notation.in_digits(text[-200:])) != text[-200:]:
        found = prose.answer(spelt)
    if found == [] or not reply.reasoning or cues.GIVES_UP.search(text):
        return found or []
    thoughts = notation.usual(reply.reasoning)
    # A box in the reasoning stands unless the reply moves on to something else.
    if (boxed := _boxed(thoughts, prose)) and (
        not found or re.search(rf"(?<![\d.-]){re.escape(boxed[0])}(?![.,]?\d)", text)
    ):
        return boxed if not found or len(found) == 1 else found
    # In reasoning that was cut off, "the answer is" is only a thought.
    thoughts = thoughts if "</think>" in thoughts else thoughts.replace("nswer is", "")
    return found or _marked(thoughts.replace("</think>", "\n"), prose) or []


def _second_thought(text: str, prose: Prose) -> Parts | None:
    """A conclusion that follows "Wait", with no box or mark of its own."""
    _, waited, rest = text.rpartition("Wait")
    if not waited or boxes(rest) or next(marks(rest), None):
        return None
    conclusions = [said for said in cues.sentences(rest[-1000:]) if cues.CONCLUDES.match(said)]
    return prose.in_sentence(conclusions[-1], []) if conclusions else None


def _explicit(text: str, prose: Prose) -> Parts | None:
    if (boxed := _boxed(text, prose)) is None:
        return _marked(text, prose)
    # A later mark overrules the box only with a bare value. With words, it comments on the box.
    later = next(marks(text[boxes(text)[-1].end :]), None)
    if later and re.search(r"\d", later.span) and not has_words(later.span):
        return _in_mark(later, prose) if "approx" not in later.span else boxed
    return boxed


def _boxed(text: str, prose: Prose) -> Parts | None:
    if not (found := boxes(text)[-_MOST_BOXES:]):
        return None
    if len(found) == 1 and text.strip() == text[found[0].start : found[0].end]:
        return [found[0].content]
    standing = [box for box in found if not cues.is_denied(*_around(text, box))]
    if not standing or any(box.content == standing[-1].content for box in {*found} - {*standing}):
        return []
    run = [standing[-1]]
    for box, following in reversed([*pairwise(standing)]):
        is_wanted = len(run) < prose.gold.parts and len(split_list(run[-1].content)) == 1
        if not _joins(text[box.end : following.start], is_wanted):
            break
        run.insert(0, box)
    before, after = _around(text, run[0])[0], _around(text, run[-1])[1]
    if cues.is_bounded(before, after, prose.question):
        return []
    offered = _OFFERED_BEFORE.findall(before)
    # Beside a box, a fraction or a decimal is mostly the same value in another form.
    others = [x for x in (*offered, *prose.alternatives(after)) if x.lstrip("-").isdecimal()]
    is_whole = run[-1].content.lstrip("-").isdecimal()
    return [*dict.fromkeys([box.content for box in run] + others * is_whole)]


def _around(text: str, box: Box) -> tuple[str, str]:
    before, after = text[max(0, box.start - 100) : box.start], text[box.end : box.end + 200]
    return _DELIMITERS.sub("", before), _DELIMITERS.sub("", after)


def _joins(gap: str, lacks_parts: bool) -> bool:
    """Whether two answers with this between them are given together, or one after the other."""
    gap = _PART_LABEL.sub("", _DELIMITERS.sub("", without_text_commands(gap[:1000])))
    if cues.CORRECTS.search(gap):
        return False
    is_short = len(re.findall(r"[^\W\d_]+", gap)) <= _MOST_JOINING_WORDS
    last_words = " ".join(gap.split()[-2 * _MOST_JOINING_WORDS :])
    if lacks_parts or (cues.OFFERS_ANOTHER.search(last_words) and "=" not in gap):
        return True
    return is_short and not (re.search(r"[=+*×]|\bthen\b|total", gap) or cues.CONCLUDES.search(gap))


def _marked(text: str, prose: Prose) -> Parts | None:
    found = [*marks(text)]
    for place, mark in enumerate(found):
        if (parts := _in_mark(mark, prose)) is None:
            continue
        for later, earlier in pairwise(found[place:]):
            gap = text[earlier.start : later.start].rpartition(earlier.span or "\n")[2]
            if earlier.sign != later.sign or not _joins(gap.replace("</answer>", ""), False):
                break
            parts = (_in_mark(earlier, prose) or []) + parts if parts else parts
        return [*dict.fromkeys(parts)]
    return None


def _in_mark(mark: Mark, prose: Prose) -> Parts | None:
    """What it points to may be the bare answer, or a sentence around it."""
    said = cues.sentences(mark.span) if "\\[" not in mark.span and "$$" not in mark.span else []
    span = said[0] if said and mark.sign != "<answer>" else mark.span
    if len((head := cues.REASON.split(span)[0]).split()) == 1:
        span = head
    bare = span.strip("*_`\"' ").rstrip(".,").strip("*_`\"' ")
    denied: Parts = []
    if not re.search(r"\w|[π∞]", bare):
        return None
    if not (
        has_words(re.sub(r"\\text\w*\{[^{}]*\}", "", bare)) or re.search(r" or | \(.*\)$|\?$", bare)
    ):
        parts: Parts | None = [bare if "$" in bare or "\\" in bare else result_of(bare, prose.gold)]
    elif mark.sign == "<answer>" and len(said) > 1:
        parts = prose.answer(span)
    else:
        parts = prose.in_sentence(span, denied, is_marked=True)
    if span.endswith("?"):
        return None
    if parts:
        return parts + prose.alternatives(f"{mark.span.removeprefix(span)}\n{mark.rest}")
    if parts == [] or denied:
        return []
    # A mark may also start a heading or a remark, and then its words are no answer.
    if (spelt := notation.in_digits(bare)) != bare:
        return prose.in_sentence(spelt, [], is_marked=True)
    if mark.sign == "####":
        words_count = not mark.rest
    elif "is" in mark.sign.lower():
        words_count = re.fullmatch(r"[A-Z]\w*(?: \w+){0,2}|yes|no|true|false", bare) is not None
    else:
        words_count = not re.search(r"\d", mark.rest)
    return [plain(cues.REASON.split(bare)[0])] if words_count else None
