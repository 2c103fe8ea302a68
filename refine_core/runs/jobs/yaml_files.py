"""YAML as people write it, within the limits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from refine_core.config import limits
from refine_core.data.formats.readers import read_text
from refine_core.errors import InputError

_FIXES = {
    "'\\t'": "Indent with spaces, not tabs.",
    "is there twice": "Keep one.",
    "mapping values": "Check the indentation, and quote a value that holds `: `.",
    "could not find expected ':'": "Write `key: value`, with a space.",
    "another document": "Remove the `---`, or what follows it.",
    "undefined alias": "Quote a value that starts with `*`.",
    "unknown escape": "Use single quotes around a backslash.",
}


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is there twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _whole_number(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 would read 010 as 8, and 1:30 as 90."""
    text = str(loader.construct_scalar(node))
    is_odd = ":" in text or (text.isdecimal() and text.startswith("0") and len(text) > 1)
    return text if is_odd else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _whole_number)
# A date, as in `name: 2026-03-01`, stays text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: str(node.value))


def read_yaml(path: str | Path) -> Any:
    return parse_yaml(read_text(path), str(path))


def parse_yaml(text: str, origin: str) -> Any:
    try:
        _check_limits(text, origin)
        return yaml.load(text, _Loader)
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fixes = (fix for words, fix in _FIXES.items() if words in str(error.problem))
        fix = next(fixes, "Check the indentation, brackets and quotes, here and just above.")
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}. {fix}") from None
    except Exception as error:  # Its constructors raise what they meet, as for `!!bool a`.
        raise InputError(f"{origin}: not valid YAML: {error}") from None


def line_of(root: yaml.Node | None, key: Sequence[str | int]) -> int | None:
    """The line of a key, or of the nearest section above it that the file has."""
    line = None
    for part in key:
        if isinstance(root, yaml.MappingNode):
            if not (pair := next((p for p in root.value if p[0].value == str(part)), None)):
                break
            line, root = pair[0].start_mark.line + 1, pair[1]
        elif isinstance(root, yaml.SequenceNode) and part in range(len(root.value)):
            line = (root := root.value[part]).start_mark.line + 1
    return line


def _check_limits(text: str, origin: str) -> None:
    """Count all that the aliases stand for, without building it."""
    values = characters = 0
    anchors: dict[str | None, tuple[int, int, int]] = {}
    opened: list[tuple[str | None, int, int]] = []
    depths = [0]
    for event in yaml.parse(text, _Loader):
        assert event.start_mark
        place, more = f"{origin}, line {event.start_mark.line + 1}", (0, 0, 0)
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, characters))
            depths.append(0)
            more = (1, 0, 0)
        elif isinstance(event, yaml.CollectionEndEvent):
            name, values_before, characters_before = opened.pop()
            more = (0, 0, depths.pop() + 1)
            anchors[name] = (values - values_before, characters - characters_before, more[2])
        elif isinstance(event, yaml.ScalarEvent):
            more = anchors[event.anchor] = (1, len(event.value), 0)
        elif isinstance(event, yaml.AliasEvent):
            if any(name == event.anchor for name, *_ in opened):
                raise InputError(f"{place}: the alias *{event.anchor} holds itself. Remove it.")
            more = anchors.get(event.anchor, more)
        values, characters = values + more[0], characters + more[1]
        depths[-1] = max(depths[-1], more[2])
        if len(opened) + more[2] > limits.NESTING:
            raise InputError(f"{place}: {limits.TOO_DEEP}")
        if values > limits.YAML_VALUES or characters > limits.YAML_CHARACTERS:
            raise InputError(
                f"{place}: with its aliases written out, it is past the limit of "
                f"{limits.YAML_VALUES:,} values or {limits.YAML_CHARACTERS:,} characters. "
                "Use fewer aliases, and keep data in files of its own."
            )
