"""QA-Feedback's human rankings, split once for all experiments on them."""

import json
import os
from pathlib import Path

from refine_core.errors import InputError

_TRAINING_QUESTIONS = 200


def write_split(folder: Path) -> tuple[Path, Path]:
    """The first 200 questions to train on, and the rest to audit.

    The passages are left out of the prompts, since they are two thirds of all tokens.
    """
    source = Path(os.environ.get("REFINE_DATA_DIR", ""), "qa_feedback/dev.jsonl")
    if not source.is_file():
        raise InputError("Set REFINE_DATA_DIR to a folder that has qa_feedback/dev.jsonl.")
    with source.open(encoding="utf-8") as file:
        lines = [json.dumps(json.loads(line) | {"passages": []}) + "\n" for line in file]
    folder.mkdir(parents=True, exist_ok=True)
    (train := folder / "train.jsonl").write_text("".join(lines[:_TRAINING_QUESTIONS]))
    (audited := folder / "eval.jsonl").write_text("".join(lines[_TRAINING_QUESTIONS:]))
    return train, audited
