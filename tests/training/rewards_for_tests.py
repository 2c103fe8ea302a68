"""Reward functions, as a user would write them."""


def digits(completions, **kwargs):
    texts = [completion[0]["content"] for completion in completions]
    return [sum(c in "0123456789" for c in text) / max(1, len(text)) for text in texts]


def constant(completions, **kwargs):
    return [1.0] * len(completions)


async def level(completions, level, log_metric, **kwargs):
    log_metric("seen", len(completions))
    return [value or None for value in level]


def too_few(completions, **kwargs):
    return [1.0]


def failing(completions, **kwargs):
    return [1 / 0]


def no_kwargs(completions):
    return []
