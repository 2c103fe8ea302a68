"""An example of your own reward function, used by grpo.yaml."""


def brevity(completion_ids: list[list[int]], **kwargs: object) -> list[float]:
    """From 1 for the shortest answer down to 0 at 100 tokens."""
    return [max(0.0, 1 - len(ids) / 100) for ids in completion_ids]
