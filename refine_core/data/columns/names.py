"""The names that a record's fields go by in people's files."""

import re
from functools import lru_cache

# For each field, groups of column names. An earlier group wins; two names of one group must agree.
NAMES: dict[str, tuple[tuple[str, ...], ...]] = {
    "id": (("id",),),
    "question": (("question", "problem"), ("prompt",)),
    "stem": (("question_stem", "query"),),
    "gold": (
        ("gold", "answer", "ground_truth", "final_answer", "gold_answer", "expected_answer"),
        ("gtruth_answer", "answerkey", "correct_answer"),
    ),
    "solution": (("solution",),),
    "choices": (("choices", "options"), ("cands",)),
    "passage": (("passage", "context"),),
    "knowledge": (("knowledge", "knowledges"), ("facts",), ("fact1",)),
    "right_choice": (("correct_answer",),),
    "response": (("response",), ("completion", "output"), ("message_content",)),
    "samples": (("responses", "completions", "generations"), ("code",)),
    "reasoning": (("reasoning", "reasoning_content"), ("message_thinking",)),
    "tokens": (("tokens",),),
    "truncated": (("truncated",),),
    "confidence": (("confidence",),),
    "messages": (("messages", "conversations"),),
    "system": (("system", "system_prompt", "system_message", "system_instruction"),),
    "tools": (("tools",), ("functions",)),
    "instruction": (("instruction",),),
    "input": (("input",),),
    "history": (("history",),),
    "answers": (("answers",),),
    "chosen": (("chosen",),),
    "rejected": (("rejected",),),
    "first": (("output_1",),),
    "second": (("output_2",),),
    "label": (("label", "kto_tag"),),
    "chosen_feedback": (("chosen_feedback",),),
    "rejected_feedback": (("rejected_feedback",),),
    "scores": (("scores", "rewards", "ratings"),),
    "score": (("score", "rating", "reward"),),
    "rank": (("rank",),),
    "step_labels": (("labels",),),
    "ranks": (("ranks",),),
    "reference": (("reference",),),
    "summaries": (("summaries",),),
    "info": (("info",),),
    "choice": (("choice",),),
    "votes": (("preference",),),
    "passages": (("passages",),),
    "text": (("text",),),
    "steps": (("steps",), ("explanations",)),
    "equation": (("equation",),),
    "numbers": (("numbers",),),
    "body": (("body",),),
    "last_sentence": (("ques",),),
    "rules": (("rules",),),
    "fact": (("fact",),),
    "conclusion": (("consequents",),),
    "story": (("actor_input",),),
    "story_end": (("actor_output",),),
    "situation": (("situation",),),
    "intention": (("intention",),),
    "immoral_action": (("immoral_action",),),
    "norm": (("norm",),),
    "moral_action": (("moral_action",),),
}
FIELD_OF = {name: field for field, groups in reversed(NAMES.items()) for g in groups for name in g}
KNOWN = frozenset(FIELD_OF)
RESPONSE_COLUMNS = frozenset(
    name
    for field in (
        *("id", "question", "stem", "gold", "choices", "passage", "body", "instruction"),
        *("response", "samples", "reasoning", "tokens", "truncated", "confidence"),
        *("messages", "system", "history"),
    )
    for name in NAMES[field][0]
)
"""Those that change what a row of responses is read as."""


@lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """`Final Answer` is `final_answer`. Exports also leave invisible marks in a header."""
    return "_".join(re.split(r"[\s_-]+", re.sub("[\ufeff\u200b]", "", column).strip().casefold()))
