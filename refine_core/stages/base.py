"""A stage: one resumable step of a job."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Generic

from refine_core.config.training import Training
from refine_core.context import Context, J, Summary
from refine_core.data.records import Problem

if TYPE_CHECKING:
    from refine_core.data.sources import Splits
    from refine_core.models.loading import ModelSpec
    from refine_core.rollouts.rewards import Reward
    from refine_core.stages.calibration import CalibrationRows
    from refine_core.stages.dry_run import DryRun


@dataclass(frozen=True)
class Inputs:
    """What a stage reads from outside, found without loading a model."""

    hashes: dict[str, str] = field(default_factory=dict)
    """A hex digest by the job key that names the input, or a derived fact in words."""
    rows: dict[str, int] = field(default_factory=dict)
    graded: dict[str, Sequence[Problem]] = field(default_factory=dict)
    """By their key, the problems whose golds the grader will get."""
    learns_from_gold: bool = False
    splits: "Splits[Any] | None" = None
    """The job's `data`."""

    def __or__(self, other: "Inputs") -> "Inputs":
        return Inputs(
            self.hashes | other.hashes,
            self.rows | other.rows,
            self.graded | other.graded,
            self.learns_from_gold or other.learns_from_gold,
            self.splits or other.splits,
        )


@dataclass(frozen=True)
class Rl:
    """What the audit of reward hacking needs of a stage that learns from a reward."""

    start: str
    """The stage whose model it starts from, or `base`."""
    reward: "Reward | None" = None
    """Without one, its settings list the rewards."""


@dataclass(frozen=True)
class Stage(Generic[J]):
    """One step of a method, run in a process of its own on every rank, if it is `distributed`.

    `run` returns a summary, of which run.json gets the first rank's.
    It imports torch itself if it needs it.
    `reads` names the job keys and inputs that its result depends on, beyond those of the stages
    before it, the seed and, if it `uses_model`, the job's model, template and precision.
    """

    name: str
    run: Callable[[Context[J]], Summary]
    reads: tuple[str, ...]
    uses_model: bool = True
    distributed: bool = True
    _: KW_ONLY
    settings: Training | None = None
    """Of a stage that trains. The check tests them against the ranks and the memory."""
    inputs: Callable[[], Inputs] = Inputs
    """Loads and hashes its data without torch, and raises `InputError` for what would fail."""
    dry_run: Callable[["DryRun"], None] | None = None
    """Gives the check its rows. One that several stages share is called once."""
    by_content: tuple[str, ...] = ()
    """The keys in `reads` that name files which `inputs` hashes, so that these may move."""
    ignores: tuple[str, ...] = ()
    """The keys below `reads` that do not change its result."""
    rl: Rl | None = None
    calibration: "CalibrationRows | None" = None
    """Of an audit that calibrates."""


def is_own_audit(stage: str) -> bool:
    """Whether it audits one entry of a pipeline. No training builds on such a stage."""
    return stage.endswith(".audit")


def model_spec(context: Context[Any], stage: str) -> "ModelSpec":
    """How to load the model that a stage exported; for `base`, the job's own."""
    from refine_core.models.loading import ModelSpec

    return ModelSpec.of(context.job, context.model_of(stage), context.job.six_blocks)
