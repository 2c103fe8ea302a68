"""Which rows a calibrator may be fitted on."""

from collections.abc import Sequence
from itertools import compress

from refine_core.audit.abstaining.calibrator import FEWEST_ROWS
from refine_core.audit.settings import Audit
from refine_core.data.columns.code_tests import CODE_SCORER
from refine_core.data.overlap import Asked, seen_in_training
from refine_core.data.records import Problem
from refine_core.data.remarks import remark
from refine_core.data.sources import SOURCE_COLUMN, prompt_of
from refine_core.errors import InputError
from refine_core.user_code.functions import is_own

_FEWEST_WANTED, _MOST_WANTED = 32, 500


def wanted(settings: Audit, audited: int) -> int:
    if settings.max_calibration is not None:
        return settings.max_calibration
    return min(max(audited, _FEWEST_WANTED), _MOST_WANTED)


def unseen(
    rows: Sequence[Problem],
    audited: Sequence[Problem],
    trained: Sequence[Asked],
    scorer: str,
    is_given: bool,
) -> list[Problem]:
    """The different rows that neither the audit nor training has, and that the scorer can judge.

    If the user named them, it is said how many are left out, and too few are refused.
    """
    distinct = [*{prompt_of(row): row for row in rows}.values()]
    seen = seen_in_training(distinct, [*audited, *trained]) if distinct else []
    new = [*compress(distinct, (not each for each in seen))]
    usable = _judged_like(new, audited, scorer)
    causes = {
        "repeat": len(rows) - len(distinct),
        "are in the audit or in training": len(distinct) - len(new),
        "lack a gold or a column that the audited ones have": len(new) - len(usable),
    }
    why = ", ".join(f"{count} {cause}" for cause, count in causes.items() if count)
    if is_given and len(usable) < FEWEST_ROWS:
        raise InputError(
            f"The calibration data has {len(usable)} rows to fit on{f', as {why}' * bool(why)}. "
            f"Give at least {FEWEST_ROWS} that neither training nor the audit has."
        )
    if is_given and why:
        remark(f"Of the {len(rows)} rows of the calibration data, these are left out: {why}.")
    return usable


def _judged_like(rows: list[Problem], audited: Sequence[Problem], scorer: str) -> list[Problem]:
    """Training rows may be of another task, on which a user's scorer would fail."""
    if not (is_own(scorer) or scorer == CODE_SCORER):
        has_gold = any(row.gold is not None for row in audited)
        return [row for row in rows if has_gold and row.gold is not None]
    columns = set.intersection(*({*row.columns} for row in audited)) - {"id", SOURCE_COLUMN}
    needs_gold = all(row.gold is not None for row in audited)
    return [x for x in rows if columns <= {*x.columns} and not (needs_gold and x.gold is None)]
