"""Examples of your own reward functions, used by grpo.yaml and ppo.yaml."""


def brevity(completion_ids: list[list[int]], **kwargs: object) -> list[float]:
    """From 1 for the shortest answer down to 0 at 100 tokens."""
    return [max(0.0, 1 - len(ids) / 100) for ids in completion_ids]


def bare_letter(completions: list[list[dict[str, str]]], **kwargs: object) -> list[float]:
    """1 for a reply that is one capital letter and nothing else."""
    return [float(turns[0]["content"].strip() in tuple("ABCDEFGH")) for turns in completions]
