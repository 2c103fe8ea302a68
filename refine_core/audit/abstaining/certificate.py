"""calibration.json, in a model's folder: what its audit certified, and the rule that keeps it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from refine_core.audit.abstaining.calibrator import Calibrator, features, token_features
from refine_core.audit.abstaining.familiarity import Familiarity
from refine_core.data.records import Message
from refine_core.errors import InputError
from refine_core.generation.generator import Completion, Prompt, Sampling
from refine_core.grading.grader import Rules, confidence_in
from refine_core.models.names import CALIBRATION_FILE, folder_digest
from refine_core.storage.files import encode, json_digest

FORMAT_VERSION = 1
Reason = Literal["low_confidence", "unfamiliar_question"]
REDO = "run its job again with --redo audit:LABEL and a new label, which keeps the training"
_UNSURE = "I decline to answer, as I am not sure enough of my answer."
_UNFAMILIAR = "I decline to answer, as this is unlike the questions that I was tested on: {}."
_HOW_UNLIKE = {
    "system": "it lacks their system prompt, or has another",
    "turns": "it has more or fewer turns",
    "words": "too many of its words are new",
    "pairs": "it is worded otherwise",
    "longer": "it is longer",
    "shorter": "it is shorter",
}


@dataclass(frozen=True)
class Decision:
    confidence: float | None
    """The calibrated one. A question that was declined unasked has none."""
    reason: Reason | None = None
    message: str | None = None
    """What to say in place of the answer."""

    @property
    def abstained(self) -> bool:
        return self.reason is not None


@dataclass(frozen=True)
class Asking:
    """How the audit asked the model."""

    sampling: Sampling
    rules: Rules = "strict"
    system: str | None = None
    """The system prompt, if all audited problems had the same."""
    request: str | None = None
    """What the audit added to each question."""


@dataclass(frozen=True)
class Certificate:
    calibrator: Calibrator
    familiarity: Familiarity
    asking: Asking
    max_error: float
    threshold: float | None
    """None if the audit could certify none. `advice` then says what would give one."""
    coverage: float
    """The share of the audit's responses that would have been given."""
    unfamiliar_rate: float
    unfamiliar_bound: float
    """The upper end of that rate's interval."""
    precision: Literal["bf16", "fp32"]
    model_sha256: str | None
    advice: str | None = None
    format_version: int = FORMAT_VERSION

    def prompt(self, messages: Prompt) -> list[Message]:
        """A conversation that ends in the user's question, with what the audit added to its own."""
        *context, last = messages
        system, request = self.asking.system, self.asking.request
        if system is not None and all(turn["role"] != "system" for turn in context):
            context.insert(0, {"role": "system", "content": system})
        return [*context, last | {"content": "\n\n".join(filter(None, (last["content"], request)))}]

    def screen(self, prompt: Prompt) -> Decision | None:
        """Declines a prompt that is unlike the audited ones, before the model is asked."""
        if excess := self.familiarity.excess(prompt):
            return Decision(None, "unfamiliar_question", _UNFAMILIAR.format(_HOW_UNLIKE[excess]))
        return None

    def sampling(self, prompt: Prompt, choice: int = 0) -> Sampling:
        """A prompt has its own seed. Else asking until an answer comes would void the guarantee."""
        seed = int(json_digest([self.asking.sampling.seed, prompt, choice])[:8], 16)
        return replace(self.asking.sampling, seed=seed)

    def decide(self, completion: Completion) -> Decision:
        """The completion must have its `logprobs`."""
        assert completion.logprobs and self.threshold is not None
        stated = confidence_in(completion.whole, self.asking.rules)
        row = features(stated, completion.truncated, token_features(completion.logprobs))
        if (confidence := self.calibrator.confidence(row)) >= self.threshold:
            return Decision(confidence)
        return Decision(confidence, "low_confidence", _UNSURE)

    def encoded(self) -> bytes:
        values = TypeAdapter(Certificate).dump_python(self, mode="json")
        values["familiarity"]["known"].sort()
        return encode(json.dumps(values) + "\n")

    @staticmethod
    def read(model: Path) -> "Certificate | None":
        """The one in a model's folder, if it has one."""
        if not (path := model / CALIBRATION_FILE).exists():
            return None
        try:
            stored = json.loads(path.read_bytes())
            is_known = stored["format_version"] <= FORMAT_VERSION
            found = TypeAdapter(Certificate).validate_python(stored) if is_known else None
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Restore it, or {REDO}.") from None
        if not found:
            raise InputError(f"{path} was written by a newer Refine. Upgrade to open it.")
        if found.threshold is not None and found.model_sha256 != folder_digest(str(model)):
            raise InputError(
                f"The files in {model} have changed since its audit, so the guarantee in "
                f"{CALIBRATION_FILE} is not theirs. Restore them, delete it, or {REDO}."
            )
        return found
