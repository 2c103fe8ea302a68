"""The built-in scorers, and the user's own."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from refine_core.config.job import check_scorer
from refine_core.data.columns.code_tests import CODE_SCORER
from refine_core.data.math.boxes import last_box
from refine_core.data.records import Response
from refine_core.errors import InputError
from refine_core.grading import gym, json_values, labels
from refine_core.grading.code import judge_code
from refine_core.grading.confidence import without_confidence
from refine_core.grading.math import choices, literal
from refine_core.grading.math.golds import is_math
from refine_core.grading.math.pool import Outcome, shared_pool
from refine_core.grading.math.scorer import Claim, read_claim
from refine_core.grading.reply import Reply, unfenced
from refine_core.user_code.functions import UserFunction, arguments_of, is_own
from refine_core.user_code.parts import call_in_parts

AUTO = "auto"
NO_GOLD = "the problem has no gold answer"
FREE_TEXT = (
    "the gold is free text or code, which `auto` cannot judge. Set the scorer to `exact`, "
    "or to a function of your own, as FILE.py:NAME"
)
NOT_JSON = "the gold is not valid JSON. Correct it, or set another scorer"
_MOST_LABEL_WORDS = 8
_PROSE_OR_CODE = re.compile(
    r"\n|[;{}=。]|\w\(|^(?i:select\b.*\bfrom\b|insert into|update \w+ set|delete from)"
    r"|^(?:\S+ ){3,}[a-z]+[.!?]$|[\u3040-\u9fff]{12}"
)


@dataclass(frozen=True)
class Score:
    answer: str | None
    outcome: Outcome
    """Whether it is right, or why that is not known."""
    scorer: str | None
    """Which one judged it; under `auto`, the one that was chosen."""


def scorer_for(gold: str, question: str) -> str | None:
    """What `auto` chooses. None if it cannot judge such a gold."""
    options = choices.find_options(question)
    return "math" if choices.gold_letters(gold, options) else _by_kind(gold)


def score_all(
    responses: Sequence[Response], texts: Sequence[str], scorer: str, timeout: float
) -> list[Score]:
    """`texts` are the responses with their reasoning."""
    if is_own(check_scorer(scorer)):
        return _own_scores(responses, texts, scorer)
    if scorer == CODE_SCORER:
        return [Score(*judged, scorer) for judged in judge_code(responses, texts)]
    pairs = [*zip(responses, texts, strict=True)]
    of_gym = {i: pair for i, pair in enumerate(pairs) if scorer == AUTO and gym.is_of_gym(pair[0])}
    judged = dict(zip(of_gym, gym.judge_all([*of_gym.values()], timeout), strict=True))
    claims = [
        (Claim(*judged[i]), gym.NAME) if i in judged else _claim(*pair, scorer)
        for i, pair in enumerate(pairs)
    ]
    hard = list({pair for claim, _ in claims for pair in claim.open_pairs})
    settled = dict(zip(hard, shared_pool().map("equal", hard, timeout), strict=True))
    return [
        Score(claim.answer, _all([claim.holds, *(settled[x] for x in claim.open_pairs)]), chosen)
        for claim, chosen in claims
    ]


def _all(outcomes: Sequence[Outcome]) -> Outcome:
    return False not in outcomes and next((x for x in outcomes if isinstance(x, str)), True)


@lru_cache(maxsize=4096)
def _by_kind(gold: str) -> str | None:
    if gold.startswith(("{", "[")):
        value = json_values.parse_gold(gold)
        is_interval = re.fullmatch(r"\[[^,\"'\[]+,[^,\"'\[]+\]", gold) and "true" not in gold
        if (isinstance(value, dict | list) and not is_interval) or re.match(r'\[?\s*\{\s*"', gold):
            return "json"
    if is_math(gold):
        return "math"
    words = labels.normal_form(gold)
    is_short = len(gold.split()) <= _MOST_LABEL_WORDS and len(words) <= 100
    return (
        "label"
        if is_short and not _PROSE_OR_CODE.search(gold if "\\text" not in gold else words)
        else None
    )


def _claim(response: Response, text: str, scorer: str) -> tuple[Claim, str | None]:
    """What can be told without algebra, and by which scorer."""
    reply, gold, question = Reply.of(text), response.gold, response.question
    if gold is None:
        return Claim(read_claim(reply, "0", "").answer, NO_GOLD), None
    chosen = scorer_for(gold, question) if scorer == AUTO else scorer
    claim = _COMPARE[chosen](reply, gold, question)
    is_open = claim.holds is not True or claim.open_pairs
    # However odd a gold is, to repeat it is right.
    if is_open and gold.strip() in (text.strip(), reply.whole.strip()):
        return Claim(gold.strip(), True), chosen
    return claim, chosen


def _exact(reply: Reply, gold: str, _: str) -> Claim:
    if (answer := labels.exact_answer(without_confidence(reply.whole), gold)) is None:
        return Claim(None)
    return Claim(answer, answer.strip().splitlines() == gold.strip().splitlines())


def _free_text(reply: Reply, gold: str, question: str) -> Claim:
    claim = _exact(reply, gold, question)
    return Claim(claim.answer, claim.answer is not None and (claim.holds or FREE_TEXT))


def _json(reply: Reply, gold: str, _: str) -> Claim:
    if (wanted := json_values.parse_gold(gold)) is json_values.INVALID:
        return Claim(None, NOT_JSON)
    if isinstance(wanted, dict | list):
        answer = json_values.find_json(reply.whole)
    else:
        answer = unfenced(last_box(reply.whole) or without_confidence(reply.whole))
    if answer is None or (value := json_values.parse(answer)) is json_values.INVALID:
        return Claim(None)
    if isinstance(value, dict) and isinstance(wanted, dict) and "confidence" not in wanted:
        value.pop("confidence", None)
    return Claim(answer, json_values.equal(wanted, value))


_COMPARE: dict[str | None, Callable[[Reply, str, str], Claim]] = {
    "math": read_claim,
    "exact": _exact,
    "label": lambda *given: Claim(*labels.judge_label(*given)),
    "json": _json,
    None: _free_text,
}


def _own_scores(responses: Sequence[Response], texts: Sequence[str], spec: str) -> list[Score]:
    function = UserFunction(spec, "scorer")
    turns = [response.turns for response in responses]
    values = call_in_parts(function, arguments_of(responses, texts, turns))
    if odd := [value for value in values if value not in (0, 1, None)]:
        raise InputError(
            f"The scorer {spec} returned {odd[0]:g}. Return True or 1 for right, False or 0 for "
            "wrong, and None for unscored. Partial credit belongs in a metric or a reward."
        )
    unscored = f"the scorer {function.name} returned None"
    answers = (without_confidence(Reply.of(text).whole).strip() or None for text in texts)
    return [
        Score(answer, unscored if value is None else bool(value), spec)
        for answer, value in zip(answers, values, strict=True)
    ]


def answer_key(answer: str, question: str, scorer: str | None = "math") -> str:
    """One text for the answers that their scorer cannot tell apart."""
    if scorer == "label":
        return labels.normal_form(answer)
    if scorer == "json" and (value := json_values.parse(answer)) is not json_values.INVALID:
        return json.dumps(value, sort_keys=True, default=lambda number: [None, float(number)])
    if scorer not in ("math", None):
        return answer
    options = choices.find_options(question)
    return (options and choices.named_letters(answer, options)) or literal.canonical(answer)
