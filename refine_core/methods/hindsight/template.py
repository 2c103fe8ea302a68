"""The marker as part of a chat template, which any server then adds by itself."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from refine_core.inference.chat import Chat
from refine_core.methods.hindsight.chains import lead

# The empty text keeps Jinja from trimming the spaces that a template may end in.
_ADDITION = "{{ '' }}{# The hindsight marker. #}"


def is_marked(chat: Chat) -> bool:
    return _ADDITION in chat.tokenizer.get_chat_template()


def set_marker(chat: Chat, marker: str | None) -> None:
    """Replace the marker that the template has, if any. It never stands in a think block."""
    chat.tokenizer.chat_template = chat.tokenizer.get_chat_template().partition(_ADDITION)[0]
    chat.drop_think_prefill()
    if marker is not None:
        text = json.dumps(lead(marker), ensure_ascii=False)
        chat.tokenizer.chat_template = (
            chat.tokenizer.chat_template.removesuffix("\n")
            + f"{_ADDITION}{{% if add_generation_prompt %}}{{{{ {text} }}}}{{% endif %}}"
        )


@contextmanager
def marking(chat: Chat, marker: str | None) -> Iterator[None]:
    before = chat.tokenizer.chat_template
    set_marker(chat, marker)
    try:
        yield
    finally:
        chat.tokenizer.chat_template = before
