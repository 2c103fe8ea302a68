"""The answer that sentences give, where no box holds it.

An answer is a list of parts. It is empty if the reply names a value but does not stand by it, and
None if the reply names none.
"""

import re
from dataclasses import dataclass

from refine_core.grading import cues
from refine_core.grading.math import literal, units
from refine_core.grading.math.golds import Gold
from refine_core.grading.math.mentions import Mention, mentions
from refine_core.grading.reply import LONGEST_ANSWER

Parts = list[str]

_ALTERNATIVE = re.compile(
    rf"(?i)[^.;]{{0,40}}?\b(?:or|otherwise|{cues.HEDGES}|(?:could|might|may) (?:also )?be)"
    rf"(?:,? (?:{cues.HEDGES}|even|else|rather|it is|equivalently))*,? "
)
_APPROXIMATION = re.compile(r"(?i)[^.;]{0,20}?\b(?:about|approximately|roughly|around) ")
_CHANGE = re.compile(
    r"(?i)\b(?:(?:in|de)creas|ris|rose|gr[eo]w|went|goes|drop|fell|chang|r[eo][du])"
)
_CIRCUMSTANCE = re.compile(
    r"(?i)\b(?:in|from|out of|after|across|among|over|during|within)(?: the)? $"
)
_GOES_ON = re.compile(r"(?i)\b(?:is|are|means|equals|makes|gives|leaves|leaving|so|but|round\w*)\b")
_MAIN_CLAUSE = re.compile(r"(?i), (?:and )?(?:so|we|he|she|it|they|there|you|the)\b")
_DISPLAY = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$", re.DOTALL)
_LAYOUT = re.compile(r"\\(?:begin|end)\{(?:align|equation|gather)\w*\*?\}|&(?= ?=)")
_RESTATES = re.compile(r"[ ,(]*(?:or|i\.e\.|that is|which is)?,? ?")
_ASKED_UNIT = re.compile(r"(?i)\bhow many (?:more |fewer |total )?((?:square |cubic )?[a-z]+)")
_ASIDE = re.compile(
    r"(?<![-+*/=×÷^ ]) \((?:[^()]*[^\W\d_]{2}[^()]*|[-+*/×÷=$x\d. ]*\d[-+*/×÷=$x\d. ]*)\)"
    r"(?! ?[-+*/=×÷^])"
)
_BOLD = re.compile(r"(?<!\d)\*\*(.+?)\*\*")
_EMPHASIS = re.compile(r"(?<![\w)])\*+(?=\S)|(?<=\S)\*+(?![\w(*])(?! [\d$(])|`")
_CALCULATOR_NOTE = re.compile("<<[^<>]*>>")
_ITEM = re.compile(r"^(?:[-*•>]|#+|\d+[.)]|\(?[a-z]\)) +")
_MOST_OFFERING_WORDS = 7
_MOST_SENTENCES = _MOST_MENTIONS = 30


@dataclass(frozen=True)
class Prose:
    gold: Gold
    question: str

    def answer(self, text: str) -> Parts | None:
        """That of the last sentence which gives one, and is no remark."""
        text = _DISPLAY.sub(_on_one_line, text[-2 * LONGEST_ANSWER :])
        said = cues.sentences(text)[-_MOST_SENTENCES:]
        denied: list[str] = []
        if len(said) > 1 and cues.is_only_explained(said):
            return self.in_sentence(said[0], denied)
        for place in reversed(range(len(said))):
            if cues.is_remark(said[place], self.question, is_first=not place):
                continue
            if (parts := self.in_sentence(said[place], denied)) is not None:
                is_listed = place and all(map(cues.BARE.fullmatch, said[place - 1 : place + 1]))
                if self.gold.parts == 1 and (
                    is_listed or (place and cues.OPENS_ANOTHER.match(said[place]))
                ):
                    parts = (self.in_sentence(said[place - 1], []) or []) + parts
                if self.gold.parts > len(parts) == 1:
                    parts = self._listed(said[:place]) + parts
                return [] if any(part in denied for part in parts) else parts
        return [] if denied else None

    def in_sentence(
        self, sentence: str, denied: list[str], is_marked: bool = False
    ) -> Parts | None:
        """Values that the sentence denies are added to `denied`."""
        sentence, bold = _ITEM.sub("", sentence[-LONGEST_ANSWER:]), []
        sentence = self._main_clause(_CALCULATOR_NOTE.sub("", sentence))
        if "*" in sentence or "`" in sentence:
            bold = [text for text in _BOLD.findall(sentence) if re.search(r"\d", text)]
            sentence = _EMPHASIS.sub("", sentence)
        found = []
        for each in filter(self._is_value, mentions(sentence)[-_MOST_MENTIONS:]):
            if cues.is_denied(sentence[: each.start], sentence[each.end :], self.question):
                denied.append(self._written(each))
            else:
                found.append(each)
        if not found:
            return None
        if not (found := self._in_asked_unit(sentence, found)):
            return []
        chosen = self._chosen(sentence, found, bold, is_marked) if len(found) > 1 else slice(0, 1)
        first, last = found[chosen.start], found[chosen.stop - 1]
        before = "" if "=" in first.value else sentence[: first.start]
        if cues.is_bounded(before, sentence[last.end :], self.question):
            return []
        if len(found[chosen]) == 2 and sentence[first.end : last.start] in (" to ", " through "):
            return [f"{first.value} to {self._written(last)}"]
        return [*map(self._written, found[chosen])]

    def alternatives(self, after: str) -> Parts:
        """What the text after an answer offers in its place."""
        said = cues.sentences(after[:200].lstrip("$*.) \n"))
        if not (said and cues.OPENS_ANOTHER.match(said[0])) or _APPROXIMATION.match(said[0]):
            return []
        if len(said[0].split()) > _MOST_OFFERING_WORDS or cues.COURTESY.match(said[0]):
            return []
        return self.in_sentence(said[0], []) or []

    def _main_clause(self, sentence: str) -> str:
        """Without a reason or an aside that comes after a value."""
        if not (digit := re.search(r"\d", sentence)):
            return sentence
        head, rest = sentence[: digit.start()], sentence[digit.start() :]
        if "(" in rest:
            rest = _ASIDE.sub(lambda m: m[0] if cues.OFFERS_ANOTHER.search(m[0]) else "", rest)
        if not (reason := cues.REASON.search(rest)):
            return head + rest
        said, why = rest[: reason.start()], rest[reason.end() :]
        if cues.OFFERS_ANOTHER.search(why) and re.search("though|whereas", reason[0]):
            return head + rest
        if main := _MAIN_CLAUSE.search(why):
            return head + said + why[main.start() :]
        last = mentions(head + said)[-1:]
        goes_on = reason[0].endswith("which") and re.search(
            r"=|round|means|leaves|gives|makes|wrong|incorrect", why
        )
        is_premise = (
            last and self._is_given(last[0]) and reason[0].endswith("which") and "," in reason[0]
        )
        return head + (rest if goes_on or is_premise else said)

    def _in_asked_unit(self, sentence: str, found: list[Mention]) -> list[Mention]:
        """A gold of 90 to "How many minutes?" is not met by 90 hours."""
        named = found[-1].unit or re.fullmatch(r"\d+ [a-z ]+\d+ [a-z]+", found[-1].value)
        asked = _ASKED_UNIT.findall(self.question) if named and not self.gold.has_unit else []
        if not (asked and (wanted := units.measure(asked[-1]))):
            return found

        def name(mention: Mention) -> str | None:
            known = units.measure(mention.unit or mention.value.rpartition(" ")[2])
            return None if not known else known.name if mention.unit else "several"

        if name(found[-1]) in (None, wanted.name):
            return found
        is_restated = len(found) > 1 and _RESTATES.fullmatch(
            sentence, found[-2].end, found[-1].start
        )
        return found[:-1] if is_restated and name(found[-2]) in (None, wanted.name) else []

    def _is_value(self, mention: Mention) -> bool:
        if re.search(r"\d|[π√∞]|\\(?:pi|infty)", mention.value):
            return True
        bare = literal.tidy(mention.value)
        return not self.gold.is_number and bool(re.search(r"\w", bare)) and bare not in "aAI"

    def _chosen(
        self, sentence: str, found: list[Mention], bold: list[str], is_marked: bool
    ) -> slice:
        """The mention that answers, with those that are listed beside it."""
        place = len(found) - 1
        stressed = [n for n, each in enumerate(found) if bold and each.value in bold[0]]
        results = [n for n, each in enumerate(found) if re.search(r"=\W*\d", each.value)]
        if len(bold) == 1 and stressed:
            place = stressed[-1]
        elif results and not _GOES_ON.search(sentence, found[results[-1]].end, found[-1].start):
            place = results[-1]
        elif is_marked and not found[0].start and "=" not in sentence:
            place = 0
        if not stressed:
            place = self._before_circumstances(sentence, found, place)
        start, stop = place, place + 1
        while start and _is_listed(sentence, found, start):
            start -= 1
        while stop < len(found) and _is_listed(sentence, found, stop):
            stop += 1
        return slice(start, stop)

    def _before_circumstances(self, sentence: str, found: list[Mention], place: int) -> int:
        """Numbers from the question yield to an earlier one of their clause that is new."""
        chosen = place
        while place and self._only_qualifies(sentence, *found[place - 1 : place + 1]):
            place -= 1
            purpose = re.search(r" to [a-z]+ ", sentence[found[place].end : found[place + 1].start])
            if not self._is_given(found[place]) or (purpose and self._is_given(found[chosen])):
                chosen = place
        return chosen

    def _only_qualifies(self, sentence: str, first: Mention, second: Mention) -> bool:
        """As the second does in `12 eggs in 3 rows`, `5 more than 7` and `1/3, or about 0.3`."""
        gap = sentence[first.end : second.start]
        if _APPROXIMATION.fullmatch(gap) and re.search(r"\bor\b|\(", gap):
            return not self.gold.is_number or "/" in self.gold.text
        if re.search(r"[,;:]|\b(?:and|so|is|are)\b", gap) or "=" in second.value:
            return False
        if "=" in first.value:
            return False
        return self._is_given(second) or bool(_CIRCUMSTANCE.search(gap))

    def _is_given(self, mention: Mention) -> bool:
        number = re.escape(literal.tidy(mention.value))
        return re.search(rf"(?<![\d.]){number}(?![.,]?\d)", self.question) is not None

    def _listed(self, earlier: list[str]) -> Parts:
        """The parts that stand one to a line."""
        lines = earlier[1 - self.gold.parts :]
        return [part for line in lines for part in self.in_sentence(line, []) or []]

    def _written(self, mention: Mention) -> str:
        if mention.value.isdecimal() and not self.gold.has_unit:
            return mention.value
        value = re.sub(
            r"(?s)^(?:\$\$?|\\[(\[])(.+?)(?:\$\$?|\\[)\]])$", r"\1", mention.value
        ).strip()
        value = result_of(re.sub(r"^[-–] (?=[$\d])", "", value), self.gold)
        if (
            scale := literal.plain(value).rpartition(" ")[2].rstrip("s")
        ) in units.SCALES and re.search(rf"(?i)\b(?:how many|in) {scale}", self.question):
            value = literal.plain(value).rpartition(" ")[0]
        if not self.gold.has_unit:
            return re.sub(r"\\?[$€£¥₹₩]", "", value)
        return f"{value} {mention.unit}".strip()


def result_of(formula: str, gold: Gold) -> str:
    """What a calculation comes to. An equation that is still to be solved stays whole."""
    if gold.is_equation or gold.parts > 1:
        return formula
    *sides, result = re.split(r"[-=]>|→|(?<![!<>])=", formula)
    if len(sides) == 1 and re.search(r"[\d)] ?(?![gkm])[a-z]\b|\b[a-z] ?[-+^*/]", sides[0]):
        is_product = re.search(r"\d x \$?\d", sides[0])
        result = result if is_product or "\\text" in sides[0] else formula
    exact, *rounded = re.split(r"≈|\\approx", result)
    is_wanted = re.search(r"\d", exact) and not literal.is_plain_number(gold.text)
    return (rounded[-1] if rounded and not is_wanted else exact).strip() or formula


def _is_listed(sentence: str, found: list[Mention], place: int) -> bool:
    """Whether a mention is one of a list, a range or a choice with the one before it."""
    first, second = found[place - 1 : place + 1]
    gap = sentence[first.end : second.start]
    if _APPROXIMATION.fullmatch(gap):
        return False
    if _ALTERNATIVE.fullmatch(gap):
        return True
    if gap in (" to ", " through "):
        return not (first.unit or _CHANGE.search(sentence[: first.start]))
    if first.unit != second.unit and first.unit:
        return False
    is_inner = place + 1 < len(found) and _is_listed(sentence, found, place + 1)
    is_sum = "=" in second.value and not re.match(r"\W*[a-z] ?=", second.value)
    if gap in (", ", "; ", " ", ","):
        return not is_sum and (is_inner or not re.search(r"\w", sentence[second.end :]))
    return gap in (" and ", ", and ") and not is_sum


def _on_one_line(display: re.Match[str]) -> str:
    """Of several aligned lines, the last."""
    lines = _LAYOUT.sub("", display[0][2:-2])
    last = (
        lines.strip().removesuffix("\\\\").rpartition("\\\\")[2]
        if lines != display[0][2:-2]
        else lines
    )
    return f"\\[{' '.join(last.split())}\\]"
