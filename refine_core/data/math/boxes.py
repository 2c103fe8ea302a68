r"""Finding `\boxed{...}`, in solutions and in responses."""

import re
from typing import NamedTuple

_TOKEN = re.compile(r"(?P<box>(?:\\?boxed|\\fbox)\s*\{)|\\[{}]|[{}]")
_BARE = re.compile(r"\\boxed +([^\s{$][^\s$]*)")
_VISIBLE = re.compile(r"\S")


class Box(NamedTuple):
    content: str
    start: int
    end: int


def boxes(text: str) -> list[Box]:
    """Those that close and are not empty, in order. Of nested ones, the inner."""
    if "box" not in text:
        return []
    opened: list[re.Match[str]] = []
    found: list[Box] = []
    for token in _TOKEN.finditer(text):
        if token["box"] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened and (box := opened.pop())["box"]:
            is_inner = not found or box.start() > found[-1].start
            if is_inner and _VISIBLE.search(text, box.end(), token.start()):
                found.append(Box(text[box.end() : token.start()].strip(), box.start(), token.end()))
    bare = _BARE.finditer(text, found[-1].end if found else 0)
    return found + [Box(each[1], *each.span()) for each in bare]


def last_box(text: str) -> str | None:
    found = boxes(text)
    return found[-1].content if found else None
