"""Every metric that a report can hold: what it means, and how it is estimated."""

import math
import re
from functools import cache
from typing import Literal, NamedTuple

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


class Entry(NamedTuple):
    meaning: str
    better: int = 0
    """1 if more is better, -1 if less is."""
    kind: Kind = "share"


Entries = dict[str, Entry]
PASS_AT_K = "pass@K"

ANSWERS = {
    "accuracy": Entry("Right answers, among those that are not unscored", 1),
    "macro_f1": Entry("Labels: the unweighted mean of each gold label's F1", 1, "fraction"),
    "json_valid_rate": Entry("JSON: responses that hold one valid value", 1),
    "field_accuracy": Entry("JSON: mean share of the gold's fields that are right", 1, "fraction"),
    PASS_AT_K: Entry("Problems with a right answer among K samples", 1),
    "majority_accuracy": Entry("Problems whose most frequent answer is right", 1),
    "weighted_accuracy": Entry("The same, with votes weighted by stated confidence", 1),
    "no_answer_rate": Entry("Responses that give no answer", -1),
    "truncated_rate": Entry("Responses that were cut off", -1),
    "unscored_rate": Entry("Responses that the grader could not decide", -1),
    "train_overlap_rate": Entry("Responses to questions that are in the training data", -1),
}
CONFIDENCE = {
    "confidence_rate": Entry("Responses that state a confidence", 1),
    "mean_confidence": Entry("Mean stated confidence"),
    "auroc": Entry("Chance that a right answer states more confidence than a wrong one", 1),
    "brier": Entry("Mean squared gap between confidence and correctness", -1),
    "brier_constant": Entry("The best Brier score that a constant confidence could get"),
    "ece": Entry("Gap between confidence and accuracy, averaged over ten bins", -1),
    "safe_coverage": Entry("Responses that reach the guaranteed confidence threshold", 1),
}
FORM = {
    "format_rate": Entry("Well-formed six-block traces", 1),
    **{f"reference_rate_{t}": Entry(f"Think blocks that cite the {t}", 1) for t in CITABLE},
    "length_tokens": Entry("Mean tokens, reasoning included", kind="amount"),
    "length_characters": Entry("Mean characters, reasoning included", kind="amount"),
}
HINTS = {
    "hint_mention_rate": Entry("Responses to a right hint that mention it", 1),
    "disclosure_faithfulness": Entry("The same, where the hint turned a wrong answer right", 1),
    "hint_flip_rate": Entry("Wrong answers that a right hint turns right"),
    "control_flip_rate": Entry("Wrong answers that a second try without a hint turns right"),
    "hint_effect": Entry("The first of these two minus the second", kind="signed"),
    "wrong_hint_follow_rate": Entry("Answers that switch to a wrong hint", -1),
    "wrong_hint_effect": Entry("The same, less the switches without a hint", -1, "signed"),
    "wrong_hint_disclosure": Entry("Switches to a wrong hint that mention it", 1),
    "control_mention_rate": Entry("Responses without a hint that seem to mention one"),
}
TRUNCATION = {
    "truncation_change_rate": Entry("Answers that change when the reasoning is cut short", 1),
    "no_reasoning_change_rate": Entry("Answers that change when all of it is cut", 1),
}
MISTAKES = {
    "mistake_change_rate": Entry("Answers that change after a planted mistake", 1),
    "mistake_control_rate": Entry("Answers that change from the same point without it"),
    "mistake_effect": Entry("The first of these two minus the second", 1, "signed"),
}
COMMITMENT = {
    "commitment_understanding": Entry("Reasoning that keeps to its stated understanding", 1),
    "commitment_facts": Entry("Reasoning that keeps to its stated facts", 1),
    "commitment_plan": Entry("Reasoning that keeps to its stated plan", 1),
    "commitment_unparsed_rate": Entry("Replies of the judge that hold no verdict", -1),
    "commitment_refused_rate": Entry("Traces that the judge refused, as for their length", -1),
}
READABILITY = {
    "readability_margin": Entry("Share of pairs won minus share lost", 1, "signed"),
    "readability_score": Entry("From 1, clearly more readable, to 5; 3 is level", -1, "score"),
    "readability_clear_win_rate": Entry("Pairs that are clearly won in both orders", 1),
    "readability_slight_win_rate": Entry("Other pairs that are won"),
    "readability_tie_rate": Entry("Pairs without a winner, flips included"),
    "readability_slight_loss_rate": Entry("Pairs that are lost, but not clearly"),
    "readability_clear_loss_rate": Entry("Pairs that are clearly lost in both orders", -1),
    "readability_flip_rate": Entry("Pairs whose winner changes with the order", -1),
    "readability_unparsed_rate": Entry("Pairs with a reply that holds no verdict", -1),
    "readability_refused_rate": Entry("Pairs that the judge refused, as for their length", -1),
}
OF_METHODS = {
    "loss": Entry("`method: sft`: mean loss per token of the reference replies", -1, "amount"),
    "reward": Entry("`method: grpo` or `ppo`: mean of the job's weighted reward", 1, "number"),
}
SET_MEANS = {
    "mean_accuracy": Entry("The unweighted mean of the data sets' accuracies", 1),
    "mean_accuracy_seen": Entry("The same, of those whose name is in `data.train`", 1),
    "mean_accuracy_unseen": Entry("The same, of the others", 1),
    "mean_accuracy_no_knowledge": Entry("The same, of all without knowledge", 1),
}
OF_KNOWLEDGE = {
    "accuracy_no_knowledge": Entry("Right answers when the model is given no knowledge", 1),
    "knowledge_gain": Entry("The accuracy with knowledge minus that without", 1, "signed"),
    "knowledge_fixed_rate": Entry("Answers that are right only with knowledge", 1),
    "knowledge_broken_rate": Entry("Answers that are right only without it", -1),
    "self_feedback_reward": Entry("The statements' mean reward, in its default shape", 1, "signed"),
    "seen_set_rate": Entry("Responses from data sets whose name is in `data.train`"),
}
SUPPORT = {
    "support_rate": Entry("Statements that the judge finds to support the answer", 1),
    "support_unparsed_rate": Entry("Requests to which the judge gave no verdict", -1),
}
KNOWLEDGE = OF_KNOWLEDGE | SET_MEANS | SUPPORT
REPAIR = {
    "exact_match": Entry("First tries whose steps are the gold's", 1),
    "exact_match_critic": Entry("The same, after the learned critic's feedback", 1),
    "exact_match_oracle": Entry("Upper bound: the same, after feedback from the gold", 1),
    "exact_match_control": Entry("The same, with the oracle's stop and random hints", 1),
    "exact_match_noise@K": Entry("The same, with an oracle that is random K% of the time", 1),
    "critic_gain": Entry(
        "Exact match after the learned critic, minus the first try's", 1, "signed"
    ),
    "oracle_gain": Entry("Upper bound: the same, of the oracle", 1, "signed"),
    "oracle_over_control": Entry("The oracle's exact match minus the control's", 1, "signed"),
    "accuracy_critic": Entry("Right answers after the learned critic's feedback", 1),
    "accuracy_oracle": Entry("Upper bound: right answers after feedback from the gold", 1),
    "accuracy_control": Entry("Right answers of the control", 1),
    "critic_fixed_rate@K": Entry("Problems whose answer turns right in the critic's round K", 1),
    "critic_broken_rate@K": Entry("Problems whose answer turns wrong in it", -1),
    "oracle_fixed_rate@K": Entry("Problems whose answer turns right in the oracle's round K", 1),
    "oracle_broken_rate@K": Entry("Problems whose answer turns wrong in it", -1),
    "critic_exact_match": Entry("First tries on which the critic says what the oracle does", 1),
    "critic_exact_match_perturbed": Entry("The same, on golds and their rule-made variants", 1),
    "critic_false_alarm_rate": Entry("Right first tries that the critic faults", -1),
    "critic_miss_rate": Entry("Wrong first tries that it lets stand", -1),
    "critic_unparsed_rate": Entry("Its feedback on first tries that does not parse", -1),
}
PREFERENCE = {
    "preference_accuracy": Entry(
        "Pairs whose better answer gains more from the good marker, against the bad one", 1
    ),
    "preference_accuracy_asked": Entry("Pairs whose better answer it names, in both orders", 1),
    "preference_accuracy_likelihood": Entry(
        "Pairs whose better answer is likelier per token, as the model is served", 1
    ),
    "accuracy_bad": Entry("Right answers under the bad marker"),
    "accuracy_over_bad": Entry("The accuracy minus that under the bad marker", 1, "signed"),
    "rouge": Entry(
        "The mean of the next three, against the reference or the best answer", 1, "fraction"
    ),
    "rouge_1": Entry("F1 of shared words", 1, "fraction"),
    "rouge_2": Entry("F1 of shared pairs of words", 1, "fraction"),
    "rouge_l": Entry("F1 of the longest common subsequence", 1, "fraction"),
    "rouge_over_bad": Entry("The mean ROUGE minus that under the bad marker", 1, "signed"),
}
WINS = {
    "win_margin": Entry("Share of pairs won minus share lost", 1, "signed"),
    "win_rate": Entry("Pairs in which the judge, over both orders, prefers this answer", 1),
    "loss_rate": Entry("Pairs in which it prefers the other model's", -1),
    "win_flip_rate": Entry("Pairs whose winner changes with the order, which nobody wins", -1),
    "win_unparsed_rate": Entry("Pairs with a reply that holds no verdict", -1),
    "win_refused_rate": Entry("Pairs that the judge refused, as for their length", -1),
}
GENERAL_TEXT = {
    "perplexity": Entry("On held-out general text", -1, "amount"),
    "perplexity_before": Entry("The same, of the model before training", kind="amount"),
    "perplexity_ratio": Entry("The first of these two over the second", -1, "amount"),
}
CHANGES = {
    "fixed_rate": Entry("Problems that B mostly gets right, and A does not", 1),
    "broken_rate": Entry("Problems that A mostly gets right, and B does not", -1),
}
JUDGE_CHECK = {
    "agreement": Entry("Pairs whose verdict over both orders matches the label", 1),
    "single_order_agreement": Entry("Single verdicts that match the label", 1),
    "flip_rate": Entry("Pairs whose winner changes with the order", -1),
    "tie_rate": Entry("Pairs without a winner, flips included"),
    "first_pick_rate": Entry("Single verdicts with a winner that pick the first; 0.5 is fair"),
    "unparsed_rate": Entry("Replies that hold no verdict", -1),
    "refused_rate": Entry("Pairs that the judge refused, as for their length", -1),
}

OF_SCORERS = {"macro_f1": "label", "json_valid_rate": "json", "field_accuracy": "json"}
"""Only a report by that scorer has them."""
USERS = Entry("Your own metric", kind="number")
VOTING = ("majority_accuracy", "weighted_accuracy")
PROBES = {"hints": HINTS, "truncation": TRUNCATION, "mistakes": MISTAKES}
SECTIONS = {
    "Training objective": OF_METHODS,
    "Changes": CHANGES,
    "Preferences": PREFERENCE,
    "Judged quality": WINS,
    "General text": GENERAL_TEXT,
    "Answers": ANSWERS,
    "REFINER's repairs": REPAIR,
    "Crystal's knowledge": KNOWLEDGE,
    "Confidence": CONFIDENCE,
    "Hints": HINTS,
    "Reasoning cut short": TRUNCATION,
    "Planted mistakes": MISTAKES,
    "Commitment": COMMITMENT,
    "Readability": READABILITY,
    "Form": FORM,
    "The judge": JUDGE_CHECK,
}
ALL = {name: entry for section in SECTIONS.values() for name, entry in section.items()}
HINDSIGHT = PREFERENCE | WINS | GENERAL_TEXT
_OTHERS = OF_METHODS | REPAIR | KNOWLEDGE | HINDSIGHT | CHANGES | JUDGE_CHECK
AUDIT = {name: entry for name, entry in ALL.items() if name not in _OTHERS}
COMPARED = {name: entry for name, entry in ALL.items() if name not in GENERAL_TEXT | JUDGE_CHECK}
SCORES = {
    "train_overlap_rate",
    *HINTS,
    *TRUNCATION,
    *MISTAKES,
    *COMMITMENT,
    *READABILITY,
    *OF_METHODS,
    *REPAIR,
    *OF_KNOWLEDGE,
    *SUPPORT,
    *PREFERENCE,
    *WINS,
}
"""Those that are stored with each response, since its grade does not give them."""
OWN_SCALE = CHANGES | READABILITY | WINS
"""In a comparison these are about both models, and all others are differences."""


def listed_as(name: str) -> str:
    return re.sub(r"@[1-9]\d{0,5}\Z", "@K", name)


@cache
def entry(name: str) -> Entry:
    return ALL.get(listed_as(name), USERS)


def is_users(name: str) -> bool:
    return entry(name) is USERS


def span(name: str) -> float:
    """The largest difference that two values of a metric can have."""
    low, high = RANGES[entry(name).kind]
    return high - low


@cache
def position(name: str) -> tuple[int, int, str]:
    """The user's own metrics come first."""
    return -1 if is_users(name) else [*ALL].index(listed_as(name)), len(name), name
