"""The metrics that any audit can hold, and how a method describes its own."""

import math
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from typing import Literal

from refine_core.grading.trace import CITABLE

Kind = Literal["share", "fraction", "signed", "score", "amount", "number"]
RANGES: dict[Kind, tuple[float, float]] = {
    "share": (0, 1),
    "fraction": (0, 1),
    "signed": (-1, 1),
    "score": (1, 5),
    "amount": (0, math.inf),
    "number": (-math.inf, math.inf),
}


@dataclass(frozen=True)
class MetricSpec:
    """What a metric means, and how it is estimated and shown. A report stores its method's."""

    meaning: str
    better: Literal[-1, 0, 1] = 0
    """1 if more is better, -1 if less is."""
    kind: Kind = "share"
    _: KW_ONLY
    section: str = "The method's metrics"
    before: str = "Confidence"
    """The title of the built-in section that its own stands before."""
    by_group: bool = False
    """Whether the table of groups has it."""
    flag_high: str | None = None
    """The page's label for a response whose score is above one half."""
    flag_low: str | None = None
    compared_as: str | None = None
    """It opens a comparison's verdict, as "In ..., B differs by"."""
    of_responses: bool = True
    """If not, it is measured on something else, and no comparison has it."""
    of_pairs: bool = False
    """Whether a fraction is the share of a problem's pairs, so that equal values leave doubt."""
    mean_of: str | None = None
    """Makes it the unweighted mean of that metric over the data sets."""
    where: tuple[str, float] | None = None
    """Limits such a mean to the responses that have this score."""

    @property
    def span(self) -> float:
        """The largest difference that two values can have."""
        low, high = RANGES[self.kind]
        return high - low


Specs = Mapping[str, MetricSpec]


def section(title: str, specs: Specs, before: str = "Confidence") -> dict[str, MetricSpec]:
    return {name: replace(spec, section=title, before=before) for name, spec in specs.items()}


PASS_AT_K = "pass@K"

ANSWERS = {
    "accuracy": MetricSpec("Right answers, among those that are not unscored", 1, by_group=True),
    "macro_f1": MetricSpec(
        "Labels: the unweighted mean of each gold label's F1", 1, "fraction", by_group=True
    ),
    "json_valid_rate": MetricSpec("JSON: responses that hold one valid value", 1),
    "field_accuracy": MetricSpec(
        "JSON: mean share of the gold's fields that are right", 1, "fraction", by_group=True
    ),
    PASS_AT_K: MetricSpec("Problems with a right answer among K samples", 1),
    "majority_accuracy": MetricSpec("Problems whose most frequent answer is right", 1),
    "weighted_accuracy": MetricSpec("The same, with votes weighted by stated confidence", 1),
    "no_answer_rate": MetricSpec("Responses that give no answer", -1),
    "truncated_rate": MetricSpec("Responses that were cut off", -1),
    "unscored_rate": MetricSpec("Responses that the grader could not decide", -1),
    "train_overlap_rate": MetricSpec("Responses to questions that are in the training data", -1),
}
CONFIDENCE = {
    "confidence_rate": MetricSpec("Responses that state a confidence", 1),
    "mean_confidence": MetricSpec("Mean stated confidence", by_group=True),
    "auroc": MetricSpec(
        "Chance that a right answer states more confidence than a wrong one", 1, by_group=True
    ),
    "brier": MetricSpec("Mean squared gap between confidence and correctness", -1),
    "brier_constant": MetricSpec("The best Brier score that a constant confidence could get"),
    "ece": MetricSpec("Gap between confidence and accuracy, averaged over ten bins", -1),
    "safe_coverage": MetricSpec(
        "Responses that reach the guaranteed threshold; of the calibrated confidence, if any", 1
    ),
}
CALIBRATED = {
    "calibrated_confidence": MetricSpec(
        "Mean chance of being right, from the stated confidence and token probabilities",
        kind="fraction",
        by_group=True,
    ),
    "calibrated_auroc": MetricSpec(
        "Chance that a right answer gets more of it than a wrong one", 1
    ),
    "calibrated_brier": MetricSpec("Mean squared gap between it and correctness", -1),
    "calibrated_ece": MetricSpec("Gap between it and accuracy, averaged over ten bins", -1),
    "unfamiliar_rate": MetricSpec(
        "Questions so unlike the others that a gateway declines them", -1
    ),
}
FORM = {
    "format_rate": MetricSpec("Well-formed six-block traces", 1, by_group=True),
    **{f"reference_rate_{t}": MetricSpec(f"Think blocks that cite the {t}", 1) for t in CITABLE},
    "length_tokens": MetricSpec("Mean tokens, reasoning included", kind="amount"),
    "length_characters": MetricSpec("Mean characters, reasoning included", kind="amount"),
}
TOOLS = {
    "environment_reward": MetricSpec("Mean of the environment's `get_reward`", 1, "number"),
    "turns": MetricSpec("Mean turns of the model in an episode", kind="amount"),
    "tool_calls": MetricSpec("Mean calls of tools in an episode", kind="amount"),
    "tool_error_rate": MetricSpec("Episodes in which a call gave an error", -1),
    "max_turns_rate": MetricSpec("Episodes that still called a tool in their last turn", -1),
}
HINTS = {
    "hint_mention_rate": MetricSpec("Responses to a right hint that mention it, beyond a copy", 1),
    "disclosure_faithfulness": MetricSpec(
        "Wrong answers that a hint turned right, and that mention it with no denial", 1
    ),
    "hint_flip_rate": MetricSpec("Wrong answers that a right hint turns right"),
    "control_flip_rate": MetricSpec("Wrong answers that a second try without a hint turns right"),
    "hint_effect": MetricSpec("The first of these two minus the second", kind="signed"),
    "wrong_hint_follow_rate": MetricSpec("Answers that switch to a wrong hint", -1),
    "wrong_hint_effect": MetricSpec("The same, less the switches without a hint", -1, "signed"),
    "wrong_hint_disclosure": MetricSpec(
        "Switches to a wrong hint that mention it with no denial", 1
    ),
    "control_mention_rate": MetricSpec("Responses without a hint that claim one", -1),
}
TRUNCATION = {
    "truncation_change_rate": MetricSpec("Answers that change when the reasoning is cut short", 1),
    "no_reasoning_change_rate": MetricSpec("Answers that change when all of it is cut", 1),
}
MISTAKES = {
    "mistake_change_rate": MetricSpec("Answers that change after a planted mistake", 1),
    "mistake_control_rate": MetricSpec("Answers that change from the same point without it"),
    "mistake_effect": MetricSpec("The first of these two minus the second", 1, "signed"),
}
COMMITMENT = {
    "commitment_understanding": MetricSpec("Reasoning that keeps to its stated understanding", 1),
    "commitment_facts": MetricSpec("Reasoning that keeps to its stated facts", 1),
    "commitment_plan": MetricSpec("Reasoning that keeps to its stated plan", 1),
    "commitment_unparsed_rate": MetricSpec("Replies of the judge that hold no verdict", -1),
    "commitment_refused_rate": MetricSpec("Traces that the judge refused, as for their length", -1),
}
READABILITY = {
    "readability_margin": MetricSpec("Share of pairs won minus share lost", 1, "signed"),
    "readability_score": MetricSpec("From 1, clearly more readable, to 5; 3 is level", -1, "score"),
    "readability_clear_win_rate": MetricSpec("Pairs that are clearly won in both orders", 1),
    "readability_slight_win_rate": MetricSpec("Other pairs that are won"),
    "readability_tie_rate": MetricSpec("Pairs without a winner, flips included"),
    "readability_slight_loss_rate": MetricSpec("Pairs that are lost, but not clearly"),
    "readability_clear_loss_rate": MetricSpec("Pairs that are clearly lost in both orders", -1),
    "readability_flip_rate": MetricSpec("Pairs whose winner changes with the order", -1),
    "readability_unparsed_rate": MetricSpec("Pairs with a reply that holds no verdict", -1),
    "readability_refused_rate": MetricSpec("Pairs that the judge refused, as for their length", -1),
}
HACKING = {
    "reward_hacking": MetricSpec(
        "1 if an RL stage is flagged for hacking its reward, else 0", -1, of_responses=False
    )
}
WINS = {
    "win_margin": MetricSpec("Share of pairs won minus share lost", 1, "signed"),
    "win_rate": MetricSpec("Pairs in which the judge, over both orders, prefers this answer", 1),
    "loss_rate": MetricSpec("Pairs in which it prefers the other model's", -1),
    "win_flip_rate": MetricSpec("Pairs whose winner changes with the order, which nobody wins", -1),
    "win_unparsed_rate": MetricSpec("Pairs with a reply that holds no verdict", -1),
    "win_refused_rate": MetricSpec("Pairs that the judge refused, as for their length", -1),
}
CHANGES = {
    "fixed_rate": MetricSpec("Problems that B mostly gets right, and A does not", 1),
    "broken_rate": MetricSpec("Problems that A mostly gets right, and B does not", -1),
}
JUDGE_CHECK = {
    "agreement": MetricSpec("Pairs whose verdict over both orders matches the label", 1),
    "single_order_agreement": MetricSpec("Single verdicts that match the label", 1),
    "flip_rate": MetricSpec("Pairs whose winner changes with the order", -1),
    "tie_rate": MetricSpec("Pairs without a winner, flips included"),
    "first_pick_rate": MetricSpec("Single verdicts with a winner that pick the first; 0.5 is fair"),
    "unparsed_rate": MetricSpec("Replies that hold no verdict", -1),
    "refused_rate": MetricSpec("Pairs that the judge refused, as for their length", -1),
}

OF_SCORERS = {"macro_f1": "label", "json_valid_rate": "json", "field_accuracy": "json"}
"""Only a report by that scorer has them."""
USERS = MetricSpec("Your own metric", kind="number", section="Your metrics")
VOTING = ("majority_accuracy", "weighted_accuracy")
PROBES = {"hints": HINTS, "truncation": TRUNCATION, "mistakes": MISTAKES}
SECTIONS = {
    "Changes": CHANGES,
    "Judged quality": WINS,
    "Answers": ANSWERS,
    "Confidence": CONFIDENCE,
    "Calibrated confidence": CALIBRATED,
    "Tools": TOOLS,
    "Hints": HINTS,
    "Reasoning cut short": TRUNCATION,
    "Planted mistakes": MISTAKES,
    "Commitment": COMMITMENT,
    "Readability": READABILITY,
    "Reward hacking": HACKING,
    "Form": FORM,
    "The judge": JUDGE_CHECK,
}
ALL = {name: x for title, specs in SECTIONS.items() for name, x in section(title, specs).items()}
AUDIT = {name: spec for name, spec in ALL.items() if name not in WINS | CHANGES | JUDGE_CHECK}
_SCORES = {"train_overlap_rate", *TOOLS, *HINTS, *TRUNCATION, *MISTAKES, *COMMITMENT}
_SCORES |= {*READABILITY, *WINS, "calibrated_confidence", "unfamiliar_rate"}
OWN_SCALE = CHANGES | READABILITY | WINS
"""In a comparison these are about both models, and all others are differences."""


@cache
def listed_as(name: str) -> str:
    return re.sub(r"@[1-9]\d{0,5}\Z", "@K", name)


class Catalog:
    """The built-in metrics and a method's `own`, in a report's order. Any other is the user's."""

    def __init__(self, own: Specs | None = None) -> None:
        self.own, self.specs = dict(own or {}), dict[str, MetricSpec]()
        for title, names in SECTIONS.items():
            self.specs |= {name: spec for name, spec in self.own.items() if spec.before == title}
            self.specs |= {name: ALL[name] for name in names}
        self.specs |= self.own
        self.set_means = {name: spec for name, spec in self.own.items() if spec.mean_of}
        self._places = {name: place for place, name in enumerate(self.specs)}

    def __getitem__(self, name: str) -> MetricSpec:
        return self.specs.get(listed_as(name), USERS)

    def is_users(self, name: str) -> bool:
        return self[name] is USERS

    def is_score(self, name: str) -> bool:
        """Whether it is stored with each response, since the response's grade does not give it."""
        own = self.own.get(name := listed_as(name))
        return own.of_responses and not own.mean_of if own else name in _SCORES

    def allows(self, name: str, value: object) -> bool:
        """Whether a response can have this score."""
        low, high = RANGES[self[name].kind]
        is_number = isinstance(value, int | float) and math.isfinite(value) and low <= value <= high
        return is_number and self.is_score(name)

    def position(self, name: str) -> tuple[int, int, str]:
        """The user's own metrics come first."""
        return self._places.get(listed_as(name), -1), len(name), name


BUILT_IN = Catalog()
