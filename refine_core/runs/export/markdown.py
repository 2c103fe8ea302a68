"""Users' text on a public page: it stays text, and loses addresses, keys and private paths."""

import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from refine_core.config.environment import secrets

HIDDEN = "(hidden)"
_PRIVATE = re.compile(
    r"\b(?!s3:|hf:)[a-zA-Z][\w+.-]*://[^\s'\"]*[\w/=]"
    r"|\b(\d{1,3}(\.\d{1,3}){3}|localhost)\b(:\d+)?"
    r"|\b[a-zA-Z][\w-]*(\.[a-zA-Z][\w-]*)+(?<!\.py):\d{2,5}\b"
    r"|\b(hf_|sk-|Bearer )[\w-]{16,}"
)
_FOLDERS = re.compile(r"(s3:/|hf://|(?<![\w./<])(?<!hf:)(~\w*|\.\.?)?)(/[^\s/'\"]+)*/(?=[^\s/'\"])")
_MARKUP = re.compile(r"[\\`*\[\]<&|~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=>#]|(?<=www)\.")


class Markdown:
    """`job` tells of further private words: its servers, its folders and its keys."""

    def __init__(self, job: dict[str, Any]) -> None:
        texts = [*_texts(job)]
        self._secrets = secrets([text for key, text in texts if key == "api_key_env"]).values()
        hosts = {urlsplit(text).hostname for key, text in texts if key.endswith("url")}
        # A bare word, such as `judge`, is a server's name only beside a port.
        ends = {host: r"(:\d+)?\b" if "." in host else r":\d+" for host in hosts if host}
        self._hosts = [rf"\b{re.escape(host)}{end}" for host, end in ends.items()]
        paths = (text.rstrip("/") for _, text in texts if text.startswith(("/", "~", "s3://")))
        folders = {path.rpartition("/")[0] + "/" for path in paths if " " in path}
        self._folders = sorted(folders - {"/"}, key=len, reverse=True)

    def public(self, text: str) -> str:
        """On one line. Of a path, the last part is kept."""
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        for folder in self._folders:  # Nothing else shows where one with a space ends.
            text = re.sub(rf"(?<![\w/]){re.escape(folder)}", "/", text)
        text = _FOLDERS.sub("", _PRIVATE.sub(HIDDEN, text))
        for host in self._hosts:
            text = re.sub(host, HIDDEN, text, flags=re.IGNORECASE)
        return " ".join("".join(c if c.isprintable() else " " for c in text).split())

    def text(self, text: str) -> str:
        escaped = _MARKUP.sub(r"\\\g<0>", self.public(text))
        return re.sub(r"^(\d+)([.)] )", r"\1\\\2", escaped)

    def code(self, text: str) -> str:
        """As code if it is a plain name or a gate, which no renderer can take for anything else."""
        shown = self.public(text)
        is_plain = re.fullmatch(r"[\w@./:+-]+( ?[<>]=? ?[\d.eE+-]+)?", shown)
        return f"`{shown}`" if is_plain else self.text(text)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Of cells that are Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def bullets(items: Sequence[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Every text in a job, with its nearest key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for own, item in value.items() if isinstance(value, dict) else ((key, x) for x in value):
            yield from _texts(item, own)
