"""Wrong numbers that look like the right ones."""

import random
import re

NUMBER = re.compile(r"(?<![\w.])(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?!\d)")


def altered(number: str, rng: random.Random) -> str:
    """Change one of the first two significant digits, so that no rounding hides the change."""
    digits = [place for place, sign in enumerate(number) if sign.isdecimal()]
    first = next((i for i, place in enumerate(digits) if int(number[place])), len(digits) - 1)
    place = rng.choice(digits[first : first + 2])
    others = [d for d in range(place == digits[first], 10) if d != int(number[place])]
    return f"{number[:place]}{rng.choice(others)}{number[place + 1 :]}"
