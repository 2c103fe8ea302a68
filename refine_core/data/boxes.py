r"""Finding `\boxed{...}`, in solutions and in responses."""

import re

_TOKEN = re.compile(r"(?P<box>(?:boxed|\\fbox)\s*\{)|\\[{}]|[{}]")
_BARE = re.compile(r"\\boxed +([^\s{$][^\s$]*)")


def last_box(text: str) -> str | None:
    """Return the content of the last box that closes and is not empty."""
    starts: list[int | None] = []
    span: tuple[int, int] | None = None
    visible = re.compile(r"\S")
    for token in _TOKEN.finditer(text):
        if token["box"] or token[0] == "{":
            starts.append(token.end() if token["box"] else None)
        elif token[0] == "}" and starts and (start := starts.pop()) is not None:
            is_last = span is None or start > span[0]
            if is_last and visible.search(text, start, token.start()):
                span = (start, token.start())
    if bare := _BARE.findall(text, span[1] if span else 0):
        return str(bare[-1])
    return text[span[0] : span[1]].strip() if span else None
