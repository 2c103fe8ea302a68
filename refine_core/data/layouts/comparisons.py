"""Three public layouts whose prompt must be put together: summaries, WebGPT and QA-Feedback."""

import zlib
from itertools import count, takewhile
from typing import Any

from refine_core.data.columns.fields import Fields, is_whole_text
from refine_core.data.layouts.conversations import decoded
from refine_core.data.layouts.rankings import is_number, ranks_of, read_votes
from refine_core.data.records import Answer
from refine_core.errors import excerpt

_REQUESTS = (
    "Summarise this in a few sentences.",
    "Give the gist of the text below.",
    "What does the following come down to? Be brief.",
    "Write a short version of this for someone in a hurry.",
)


def read_summaries(fields: Fields) -> tuple[str, list[Answer]]:
    """A text always gets the same request, so that its comparisons share one prompt."""
    info, summaries = fields.value("info"), decoded(fields.value("summaries"))
    post = _inside(info, "post") or _inside(info, "article")
    if not post:
        raise fields.error("info", f"expected an object with a `post`, got {excerpt(info)}.")
    texts = [_inside(x, "text") for x in summaries] if isinstance(summaries, list) else []
    if len(texts) != 2 or None in texts:
        cause = f"expected two objects with `text`, got {excerpt(summaries)}."
        raise fields.error("summaries", cause)
    if (choice := fields.text("choice").removesuffix(".0")) not in ("0", "1"):
        raise fields.error("choice", f"{excerpt(choice)} names no summary. Write 0 or 1.")
    request = _REQUESTS[zlib.crc32(post.encode()) % len(_REQUESTS)]
    answers = [Answer(text or "", int(str(i) != choice)) for i, text in enumerate(texts)]
    return "\n\n".join(filter(None, [request, _inside(info, "title"), post])), answers


def is_webgpt(fields: Fields) -> bool:
    return "answer_0" in fields.row.values


def read_webgpt(fields: Fields) -> tuple[str, list[Answer]]:
    row = fields.row
    question = _inside(fields.value("question"), "full_text") or fields.text("question")
    texts, scores = (
        [row.values.get(f"{name}_{i}") for i in (0, 1)] for name in ("answer", "score")
    )
    for i in (0, 1):
        if not is_whole_text(texts[i]):
            raise row.error(f"answer_{i}", f"expected text, got {excerpt(texts[i])}.")
        if not is_number(scores[i]):
            raise row.error(f"score_{i}", f"expected a number, got {excerpt(scores[i])}.")
    ranks = ranks_of([float(score or 0) for score in scores])
    return question, [
        Answer(str(texts[i]).strip(), ranks[i], sources=_quotes(fields, f"quotes_{i}"))
        for i in (0, 1)
    ]


def _quotes(fields: Fields, column: str) -> str:
    """They come as a list of objects, or as an object of lists."""
    given = quotes = fields.row.values.get(column) or []
    if isinstance(quotes, dict):
        titles, extracts = quotes.get("title"), quotes.get("extract")
        if isinstance(titles, list) and isinstance(extracts, list) and len(titles) == len(extracts):
            quotes = [{"title": t, "extract": e} for t, e in zip(titles, extracts, strict=True)]
    parts = [(_inside(quote, "title"), _inside(quote, "extract")) for quote in _listed(quotes)]
    if any(None in part for part in parts):
        cause = f"expected a `title` and an `extract` for each quote, got {excerpt(given)}."
        raise fields.row.error(column, cause)
    return "\n".join(f"[{n}] {title}: {text}" for n, (title, text) in enumerate(parts, start=1))


def is_qa_feedback(fields: Fields) -> bool:
    return "prediction 1" in fields.row.values


def read_qa_feedback(fields: Fields) -> tuple[str, list[list[Answer]]]:
    row = fields.row
    columns = [*takewhile(row.values.__contains__, (f"prediction {n}" for n in count(1)))]
    for column in columns:
        if not is_whole_text(row.values[column]):
            raise row.error(column, f"expected text, got {excerpt(row.values[column])}.")
    passages = [_listed(each) for each in _listed(decoded(fields.value("passages")) or [])]
    if not all(is_whole_text(part) for passage in passages for part in passage):
        raise fields.error("passages", "expected lists of a title and its sentences.")
    shown = [f"{title}: {' '.join(rest)}" for title, *rest in filter(None, passages)]
    question = "\n\n".join([*shown, fields.text("question")])
    return question, read_votes(fields, [row.values[column].strip() for column in columns])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _inside(value: Any, key: str) -> str | None:
    text = value.get(key) if isinstance(value, dict) else None
    return str(text).strip() if is_whole_text(text) else None
