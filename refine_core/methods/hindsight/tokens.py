"""Chains as tokens, and prompts that leave room for them."""

from collections.abc import Sequence

from refine_core.data.records import Message
from refine_core.generation.chat import Chat
from refine_core.methods.hindsight.chains import Chain
from refine_core.models.labels import IGNORED, Labelled

_GAP = " ... "
_LEAST_TOKENS = 16


def labelled(chat: Chat, prompt: str, chain: Chain) -> Labelled:
    """The rendered prompt and the first marker are tokenised as one, as a server would."""
    ids: list[int] = []
    labels: list[int] = []
    for lead, text, learnt in chain:
        given = chat.encode(lead if ids else prompt + lead)
        written = [*chat.encode(text), chat.end_of_turn]
        ids += given + written
        labels += [IGNORED] * len(given) + (written if learnt else [IGNORED] * len(written))
    return ids, labels


def shortened(chat: Chat, prompt: Sequence[Message], room: int) -> list[Message] | None:
    """Leave out the oldest exchanges, and then the middle of the last turn, until it fits.

    Return None if that would leave too little to answer.
    """
    turns, first = [*prompt], prompt[0]["role"] == "system"
    while (excess := len(chat.encode(chat.render(turns))) - room) > 0:
        if len(turns) - first > 1:
            del turns[first : first + 2]
            continue
        ids = chat.encode(turns[-1]["content"])
        # It is cut by characters, as a token may be part of one.
        text, kept = turns[-1]["content"], len(ids) - excess - len(chat.encode(_GAP))
        half = min(len(text) * kept // len(ids or " "), len(text) - len(_GAP) - 1) // 2
        if kept < _LEAST_TOKENS or half < 1:
            return None
        turns[-1] = {"role": "user", "content": text[:half] + _GAP + text[-half:]}
    return turns
