"""The rows of a pipeline's audit, and those that its stages have trained on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from refine_core.config.job import Source
from refine_core.context import Context
from refine_core.data.inspection import kinds_of
from refine_core.data.layouts.environments import read_environment_row
from refine_core.data.layouts.preferences import PreferenceReader
from refine_core.data.layouts.problems import read_conversation, read_problem, read_prompt_row
from refine_core.data.overlap import Asked, seen_in_training
from refine_core.data.parsing import Layout
from refine_core.data.records import Preference
from refine_core.data.remarks import remark
from refine_core.data.sources import Records, Splits, digest, load_all, load_eval
from refine_core.errors import InputError
from refine_core.grading.scorers import AUTO
from refine_core.methods.pipeline.links import Link
from refine_core.methods.pipeline.settings import PipelineJob
from refine_core.stages.calibration import Unseen
from refine_core.stages.data import JobData
from refine_core.stages.pairs import by_prompt, problem_of
from refine_core.storage import recorded

_LAYOUTS: dict[str, Callable[[], Layout[Any]]] = {
    "preferences": partial(PreferenceReader, strict=True),
    "problems": lambda: read_problem,
    "conversations": lambda: read_conversation,
    "prompts": lambda: read_prompt_row,
}


class PipelineRows:
    """Nothing is read before it is needed."""

    def __init__(self, job: PipelineJob, links: Sequence[Link]) -> None:
        self._job, self._links = job, links
        self.last = [link for link in links if link.is_policy][-1]
        self.data = JobData(self._load, self._read)
        """Its training rows are the last policy's."""
        self.unseen = Unseen(self._held_out, self._also_trained, self._spare)

    @property
    def digest(self) -> str:
        return digest(self._audited)

    @property
    def preferences(self) -> tuple[Splits[Preference], str] | None:
        """If the audit has such rows, also the model from which pairs were first learnt."""
        if not isinstance(self._audited[0], Preference):
            return None
        on_pairs = [x for x in self._links if Preference in map(type, x.splits.train[:1])]
        start = next((link.start for link in on_pairs if link.is_policy), "base")
        rows = [row for link in on_pairs for row in link.splits.train]
        return Splits(rows, self._audited), start

    def _load(self) -> Splits[Any]:
        """A prompt is asked once, however many rows compare answers to it."""
        rows: list[Any] = self._audited
        recorded.verify("data.eval", lambda: self.digest)
        asked = [*map(problem_of, by_prompt(rows))] if isinstance(rows[0], Preference) else rows
        return Splits(self.last.splits.train, asked, self._audited.skipped)

    @cached_property
    def _audited(self) -> Records[Any]:
        job = self._job
        if not job.data.eval:
            return Records(self._set_aside(), 0)
        layout: Any = self._layout(job.data.eval)
        rows: Records[Any] = load_eval(
            job.data.eval, layout, job.seed, job.data.max_eval, job.scorer
        )
        if isinstance(layout, PreferenceReader):
            layout.warn()
        return rows

    def _set_aside(self) -> list[Any]:
        """What the first stage to read data.train has set aside, and no other has trained on."""
        sharing = (x for x in self._links if not (x.entry.has_own_rows or x.job.data.eval))
        rows = next((link.splits.eval for link in sharing), [])
        seen = seen_in_training(rows, [*self.last.splits.train, *self._also_trained()])
        if all(seen):
            raise InputError("No row is set aside that no stage trains on. Give data.eval.")
        if count := sum(seen):
            remark(f"{count} of the {len(rows)} rows set aside are trained on, so not audited.")
        return [row for row, is_seen in zip(rows, seen, strict=True) if not is_seen]

    def _layout(self, sources: Sequence[Source]) -> Layout[Any]:
        """That of the kind which `refine data inspect` names."""
        if self._job.audit.environment:
            return read_environment_row
        first, *others = (kinds_of(source, "eval") for source in sources)
        fitting = (kind for kind in first if all(kind in own for own in others))
        return _LAYOUTS[next((kind for kind in fitting if kind in _LAYOUTS), "prompts")]()

    def _read(self, sources: Sequence[Source], limit: int) -> Sequence[Any]:
        return load_all(sources, limit, self._layout(sources), self._job.seed, self._job.scorer)

    def _also_trained(self) -> list[Asked]:
        """All but the last policy's `data`, with the rows that those stages held out."""
        rows = [row for x in self._links if x is not self.last for row in x.splits.train]
        return rows + [row for link in self._links for row in link.also_trained]

    def warn(self) -> None:
        """Of what would mislead in the audit. It speaks of the last policy's rows itself."""
        asked, last = self.data.splits.eval, self.last
        for link in self._links:
            trained = [*link.also_trained, *([] if link is last else link.splits.train)]
            if seen := sum(seen_in_training(asked, trained)):
                remark(f"{link.name} trains on {seen} of the {len(asked)} rows of data.eval.")
        if last.entry.scorer and self._job.scorer == AUTO != last.entry.scorer:
            remark(
                f"{last.name} has a scorer of its own, but data.eval is judged by `{AUTO}`. "
                "If it suits those rows too, give it to the whole job."
            )

    def _held_out(self, context: Context[Any]) -> Sequence[Any]:
        last, own = self.last, self.last.inner["audit"].calibration
        with last.renamed():
            inner = replace(context, job=last.stand_in, names=last.names)
            return own.known.held_out(inner) if own else ()

    def _spare(self, count: int) -> Sequence[Any]:
        own = self.last.inner["audit"].calibration
        with self.last.renamed():
            return own.spare(count) if own else ()
