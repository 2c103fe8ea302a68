"""One turn of a conversation: its role, its content in any form, and its loss mark."""

from collections.abc import Callable
from typing import Any

from refine_core.data.columns.fields import Fields, is_empty, is_whole_text
from refine_core.data.records import WEIGHT, Message
from refine_core.errors import InputError, excerpt

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}
CALL_ROLES = ("function_call", "tool_call")
RESULT_ROLES = ("tool", "function", "observation", "tool_response", "ipython")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TOOL_KEYS = ("tool_calls", "function_call", "function_calls", "tools", "functions")
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos", "attachments")
_LOSS_KEYS = (
    *("weight", "loss", "loss_mask", "loss_scale", "loss_weight", "step_loss_mask"),
    *("train", "trainable", "training", "train_detail", "train_details", "learn"),
    *("masked", "mask"),
)
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal")
_THINKING_PARTS = ("thinking", "reasoning")
_PART_KEYS = ("text", "value", "content", "thinking", "reasoning", "refusal")


def turn_role(turn: Any) -> str | None:
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    return _ROLES.get(role.lower(), role.lower()) if isinstance(role, str) else None


def read_turn(
    fields: Fields, field: str, turn: Any, number: int, may_be_empty: bool = False
) -> Message:
    """A reply that must carry no loss gets a `weight` of 0. No other turn has that key."""

    def fault(cause: str) -> InputError:
        return fields.error(field, f"turn {number} {cause}")

    if not isinstance(turn, dict):
        raise fault("must be an object with `role` and `content`.")
    role, given = turn_role(turn), turn.get("content", turn.get("value"))
    if role in (*CALL_ROLES, *RESULT_ROLES):
        raise fault("is a tool's call or result, which this layout cannot hold. Remove the row.")
    if role not in _ROLES:
        named = excerpt(turn.get("role", turn.get("from")))
        raise fault(f"has the role {named}. Use system, user, assistant or tool.")
    extras = {key: x for key, x in fields.without_ignored(turn).items() if not is_empty(x)}
    for keys, what in ((_TOOL_KEYS, "has tools or calls"), (_MEDIA_KEYS, "is more than text")):
        if key := next(filter(extras.__contains__, keys), None):
            raise fault(
                f"{what} in {key!r}, which cannot be trained on here. {fields.how_to_ignore(key)}"
            )
    try:
        content, reasoning = text_and_reasoning(given)
    except ValueError as error:
        raise fault(str(error)) from None
    if not (content.strip() or role == "system" or may_be_empty):
        raise fault(f"needs text as content, got {excerpt(given)}.")
    if role == "assistant" and (reasoning := reasoning or reasoning_of(extras)):
        content = with_reasoning(content, reasoning)
    if not is_whole_text(content):
        raise fault("holds half of a Unicode character. Remove it.")
    message: Message = {"role": role, "content": content}
    if role == "assistant" and (mark := _no_loss_mark(fields, extras, fault)):
        message[WEIGHT], fields.used[WEIGHT] = 0, mark
    return message


def _no_loss_mark(fields: Fields, turn: Message, fault: Callable[[str], InputError]) -> str | None:
    """The key that takes the loss from a reply, if one does."""
    found = "label" if turn.get("label") is False else None
    parts = turn["content"] if isinstance(turn.get("content"), list) else []
    for own in (turn, *(fields.without_ignored(part) for part in parts if isinstance(part, dict))):
        for key in (key for key in _LOSS_KEYS if not is_empty(own.get(key))):
            flag = _FLAGS.get(str(own[key]).strip().lower())
            is_off = flag is (key == "masked")
            # Tools read `mask` in opposite ways.
            if flag is None or key == "mask" or (is_off and own is not turn):
                raise fault(
                    f"has {excerpt(own[key])} as a {key!r}. A reply is learnt whole or not at all: "
                    f"give its turn a `weight` of 1 or 0. {fields.how_to_ignore(key)}"
                )
            found = key if is_off else found
    return found


def text_and_reasoning(content: Any) -> tuple[str, str]:
    """Of a text, or of a list of parts. A `ValueError` goes on from `turn 2`."""
    if isinstance(content, str):
        return content, ""
    if not isinstance(content, list):
        raise ValueError(f"needs text as content, got {excerpt(content)}.")
    texts, thoughts = list[str](), list[str]()
    for part in content:
        own = part if isinstance(part, dict) else {"text": part}
        inner = next((own[key] for key in _PART_KEYS if own.get(key) is not None), None)
        is_text = own.get("type") in (*_TEXT_PARTS, *_THINKING_PARTS)
        if not is_text or inner is None or not all(is_empty(own.get(key)) for key in _MEDIA_KEYS):
            raise ValueError(f"has a part that is not text: {excerpt(part)}. Remove the row.")
        is_thought = own.get("type") in _THINKING_PARTS or own.get("thought") is True
        if not own.get("redacted"):  # Its text is a provider's cipher.
            (thoughts if is_thought else texts).append(text_and_reasoning(inner)[0])
    return "".join(texts), "\n\n".join(filter(None, thoughts))


def reasoning_of(turn: dict[str, Any]) -> str:
    return next((x for key in _REASONING_KEYS if isinstance(x := turn.get(key), str) and x), "")


def with_reasoning(reply: str, reasoning: str) -> str:
    return f"<think>\n{reasoning.strip()}\n</think>\n\n{reply}"
