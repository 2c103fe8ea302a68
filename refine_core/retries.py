"""The one retry policy: pauses that double from 0.1 s, until the patience runs out."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import tenacity

T = TypeVar("T")


def retry(
    request: Callable[[], T],
    errors: type[Exception] | tuple[type[Exception], ...],
    patience: float,
    *,
    longest_pause: float = 5.0,
    on_first: Callable[[BaseException | None], None] = lambda _: None,
    is_cancelled: Callable[[], bool] = bool,
) -> T:
    """Repeat a request that raises one of `errors`, and in the end raise the last of them."""

    def before_sleep(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            on_first(state.outcome.exception())

    when = tenacity.retry_if_exception_type(errors)
    policy = _policy(patience, longest_pause, is_cancelled, retry=when, before_sleep=before_sleep)
    return policy(request)


def poll(check: Callable[[], T], patience: float = math.inf, longest_pause: float = 1.0) -> T:
    """Repeat a check until its result is true, and return the last result."""
    when = tenacity.retry_if_result(lambda found: not found)
    return _policy(patience, longest_pause, bool, retry=when)(check)


def _policy(
    patience: float, longest_pause: float, is_cancelled: Callable[[], bool], **options: Any
) -> tenacity.Retrying:
    """Patience counts from the first failure, since an upload may take longer than all of it."""
    backoff = tenacity.wait_exponential(multiplier=0.1, max=longest_pause)

    def restart_clock(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome_timestamp:
            state.start_time = state.outcome_timestamp

    def left(state: tenacity.RetryCallState) -> float:
        return patience - (state.seconds_since_start or 0)

    return tenacity.Retrying(
        after=restart_clock,
        wait=lambda state: min(backoff(state), left(state)),
        stop=lambda state: left(state) <= 0 or is_cancelled(),
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        **options,
    )
