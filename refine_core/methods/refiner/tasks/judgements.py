"""A moral norm as a judgement and the action that it judges, by rules of thumb for English."""

import re
from typing import NamedTuple

_GOOD = """acceptable accommodating admirable advisable appropriate best better brave caring common
    compassionate considerate courteous encouraged essential ethical expected fair fine friendly fun
    generous good gracious great healthy helpful honest honorable important kind loving mature
    necessary nice noble normal ok okay polite proper prudent reasonable recommended respectful
    responsible right safe smart supposed sweet thoughtful understandable usual wise"""
_BAD = """abusive annoying arrogant awful awkward bad careless childish controlling creepy cruel
    dangerous discouraged disgusting dishonest disloyal disrespectful evil foolish greedy gross
    harmful heartless horrible hurtful illegal immature immoral impolite improper inappropriate
    inconsiderate insensitive irresponsible lazy mean offensive petty reckless rude selfish shallow
    terrible unacceptable unethical unfair unhealthy unkind unprofessional unsafe unusual unwise
    wasteful weird wrong"""
_POLARITY = dict.fromkeys(_GOOD.split(), 1) | dict.fromkeys(_BAD.split(), -1)
_ADVERB = r"(?:not|never|always|very|considered|\w+ly)"
_WORDS = rf"(?P<how>(?:{_ADVERB} )*+)(?P<word>\w+)"
_FORMS = [
    re.compile(form)
    for form in (
        rf"(?P<act>(?:not )?\w+ing .+) is (?P<how>(?:{_ADVERB} )*+)(?P<word>{'|'.join(_POLARITY)})",
        rf"(?:it )?is (?:an? )?{_WORDS}(?: \w+){{0,3}}? (?P<not>not )?to (?P<act>.+)",
        r"(?:\w+ ){0,4}?(?:should|must|ought|can|do) (?P<how>not |never )?(?:to )?(?P<act>.+)",
        rf"(?:\w+ ){{1,3}}?(?:are|is) {_WORDS} (?P<not>not )?to (?P<act>.+)",
        r"(?P<how>never |always )(?P<act>.+)",
        rf"(?P<act>.+) (?:is|are) (?:an? )?{_WORDS}(?: \w+)?",
    )
]
_SHORT_FORMS = {
    r"\bit'?s\b": "it is",
    r"\bcan't|\bcannot": "can not",
    r"\A(?:no one|nobody) (should|must)": r"you \1 not",
    r"n't\b": " not",
    r"'re\b": " are",
}
_IRREGULAR = {"be": "being", "see": "seeing", "agree": "agreeing", "flee": "fleeing"}


class Judged(NamedTuple):
    polarity: int
    """1 for approval, -1 for blame, and 0 if the words are not known."""
    negated: bool
    """Whether the action begins with `not`."""
    action: str
    """Without that word, in lower case."""

    @property
    def stance(self) -> int:
        return -self.polarity if self.negated else self.polarity

    @property
    def gerund(self) -> str:
        verb, space, rest = self.action.partition(" ")
        return f"{_gerund(verb)}{space}{rest}"


def split_norm(norm: str) -> Judged:
    text = norm.lower().replace("’", "'")
    for short, long in _SHORT_FORMS.items():
        text = re.sub(short, long, text)
    text = " ".join(re.findall(r"[\w']+", text))
    for form in _FORMS:
        if found := form.fullmatch(text):
            parts = found.groupdict(default="")
            polarity = _POLARITY.get(parts.get("word", "good"), 0)
            polarity *= (-1) ** len(re.findall(r"\b(?:not|never)\b", parts["how"]))
            action = parts.get("not", "") + parts["act"].removeprefix("always ")
            plain = re.sub(r"\A(?:not|never) ", "", action)
            return Judged(polarity, plain != action, plain)
    return Judged(0, False, text)


def _gerund(verb: str) -> str:
    if verb in _IRREGULAR or not verb.isalpha() or re.search(r"[aeiouy].*ing\Z|..[^p]ly\Z", verb):
        return _IRREGULAR.get(verb, verb)
    if re.fullmatch(r"[^aeiou]+[aeiou][^aeiouwxy]", verb):
        return f"{verb}{verb[-1]}ing"
    return f"{verb[:-2]}ying" if verb.endswith("ie") else f"{verb.removesuffix('e')}ing"
