"""Finding the tokens that state a confidence, among the ids as they were sampled.

Where a reply could go either way, both ways must be in the span or both outside it. Else the choice
between them would follow the gap between two unrelated advantages. So a plain line's label is
outside, like the end token that could take its place, and whatever follows the label is inside.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from refine_core.grading import trace
from refine_core.grading.confidence import confidence_place
from refine_core.grading.reasoning import after_reasoning, with_think_tags
from refine_core.rollouts.episode import Episode

Decode = Callable[[Sequence[int]], str]
_OPENING, _CLOSING = "<self_assessment>", "</self_assessment>"


def confidence_tokens(episode: Episode, decode: Decode) -> range:
    """Places among all of the model's own tokens. Only its last turn can have any."""
    mask = episode.loss_mask
    given = max((place + 1 for place, is_own in enumerate(mask) if not is_own), default=0)
    ids, earlier = episode.token_ids[given:], sum(mask[:given])
    written, text = decode(ids), episode.text
    place = _assessment(written) if trace.is_trace(text) else _statement(written, text)
    if not place:
        return range(0)

    def tokens_for(characters: int) -> int:
        """Comparing text, and not its length, waits for a character that takes several tokens."""
        wanted = written[:characters]
        return bisect_left(range(len(ids)), True, key=lambda n: decode(ids[:n]).startswith(wanted))

    first = tokens_for(place.start)
    first -= len(decode(ids[:first])) > place.start
    return range(earlier + first, earlier + tokens_for(place.stop))


def _assessment(written: str) -> range:
    """All of the block, since its words settle the score before the number is written."""
    if (body := trace.find_blocks(written).get("self_assessment")) is not None:
        start = written.rfind(_OPENING + body + _CLOSING) + len(_OPENING)
        return range(start, start + len(body + _CLOSING))
    before, opened, _ = written.rpartition(_OPENING)
    return range(len(before + opened), len(written)) if opened else range(0)


def _statement(written: str, text: str) -> range:
    """The grader reads `text`, which has other marks for reasoning than the model has `written`."""
    text, reply = with_think_tags(text), after_reasoning(text)
    if not (found := confidence_place(reply)):
        return range(0)
    whole, offset = found.whole, found.value - found.whole.start
    statement = reply[whole.start : whole.stop]
    closed = text.rfind(f"</think>{reply}")
    later = text[whole.stop + (0 if closed < 0 else closed + len("</think>")) :]
    start = len(written)
    for _ in range(later.count(statement) + 1):
        if (start := written.rfind(statement, 0, start)) < 0:
            return range(0)
    return range(start + offset, start + len(statement) if found.is_readable else len(written))
