"""What the trained generator and the critic read. Markers are words, which every tokenizer has."""

from typing import NamedTuple

from refine_core.data.records import Message
from refine_core.methods.refiner.tasks.verifier import Verifier


class Request(NamedTuple):
    """For a first try or, with feedback, for a repair. Only the latest try is in it."""

    question: str
    previous: str = ""
    feedback: str = ""


def generator_input(verifier: Verifier, request: Request) -> str:
    repair = f" Previous Answer: {request.previous} Feedback: {request.feedback}"
    return verifier.show(request.question) + (repair if request.feedback else "")


def critic_input(verifier: Verifier, question: str, steps: str) -> str:
    return f"{verifier.show(question)} Check: {steps}"


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}
