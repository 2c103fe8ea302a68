"""Bounds on what is read. They lie far above real use, and keep a wrong file from taking hours."""

from typing import Any

ROW_CHARACTERS = 16_000_000
NESTING = 64
YAML_CHARACTERS = 2_000_000
YAML_VALUES = 50_000
"""With each alias counted as all that it stands for."""
WORKBOOK_GROWTH = 200
"""How many times its own size a workbook may unpack to."""

TOO_LONG = f"a row may have at most {ROW_CHARACTERS:,} characters. Shorten or remove it."
TOO_DEEP = f"it is nested too deeply: the limit is {NESTING} levels. Flatten it."


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING + 1):
        if not (level := [each for each in level if isinstance(each, dict | list)]):
            return False
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
    return True
