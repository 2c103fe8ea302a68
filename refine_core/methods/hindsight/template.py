"""The marker as part of a chat template, which any server then adds by itself."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from refine_core.generation.chat import Chat
from refine_core.methods.hindsight.chains import lead

# The empty text keeps Jinja from trimming the spaces that a template may end in.
_ADDITION = "{{ '' }}{# The hindsight marker. #}"
_ADDED = re.compile(re.escape(_ADDITION) + r'.*?" }}{% endif %}')


def is_marked(chat: Chat) -> bool:
    return _ADDITION in chat.template


def set_marker(chat: Chat, marker: str | None) -> None:
    """Replace the marker that the template has, if any. It never stands in a think block."""
    chat.template = _ADDED.sub("", chat.template)
    chat.drop_think_prefill()
    if marker is not None:
        text = json.dumps(lead(marker), ensure_ascii=False)
        chat.template = (
            chat.template.removesuffix("\n")
            + f"{_ADDITION}{{% if add_generation_prompt %}}{{{{ {text} }}}}{{% endif %}}"
        )


def switch_off_thinking(chat: Chat) -> None:
    """Only some templates have the switch."""
    chat.template = "{% set enable_thinking = false %}{{ '' }}" + chat.template


@contextmanager
def marking(chat: Chat, marker: str | None) -> Iterator[None]:
    before = chat.template
    set_marker(chat, marker)
    try:
        yield
    finally:
        chat.template = before
