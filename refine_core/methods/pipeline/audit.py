"""A pipeline's last stage: each policy is asked the same questions, as a plain model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from refine_core.audit.run import ModelAudit
from refine_core.context import Context, Summary
from refine_core.data.records import Conversation
from refine_core.methods.pipeline.data import PipelineRows
from refine_core.methods.pipeline.links import Link, with_stage_models
from refine_core.methods.pipeline.settings import PipelineJob
from refine_core.stages import implicit_reward, objectives
from refine_core.stages.audit import Measure, audit_stage
from refine_core.stages.base import Inputs, Stage
from refine_core.stages.hacking import rewards_of

if TYPE_CHECKING:
    from refine_core.generation.local import TokenGenerator


def final_audit(
    job: PipelineJob, links: Sequence[Link], before: Sequence[Stage[Any]]
) -> Stage[Any]:
    rows = PipelineRows(job, links)

    def run(context: Context[PipelineJob]) -> Summary:
        """It is built anew, with the reward models and the judge that stages have made."""
        context = replace(context, job=with_stage_models(job, context.model_of))
        pairs = rows.preferences
        on_pairs = pairs and implicit_reward.measure_pairs(context, *pairs, rows.last.name)
        return _stage(context.job, rows, before, on_pairs).run(context)

    def inputs() -> Inputs:
        """Each entry records its own training rows."""
        found = checked.inputs()
        rows.warn()
        hashes = found.hashes | {"data.eval": rows.digest}
        del hashes["data.train"]
        return replace(found, hashes=hashes, rows={x: found.rows[x] for x in hashes})

    checked = _stage(job.stand_in(links), rows, before, None)
    return replace(checked, run=run, inputs=inputs)


def _stage(
    job: PipelineJob, rows: PipelineRows, before: Sequence[Stage[Any]], on_pairs: Measure | None
) -> Stage[Any]:
    reward = next((reward for _, reward in rewards_of(job, before)[::-1]), None)

    def measure(context: Context[Any], generator: "TokenGenerator", audited: ModelAudit) -> None:
        asked, found = rows.data.splits.eval, audited.found
        found.explain(objectives.LOSS, "data.eval has no conversations")
        found.explain(implicit_reward.METRICS, "data.eval has no preferences")
        found.explain(objectives.REWARD, "no stage learns from a reward")
        if isinstance(asked[0], Conversation):
            objectives.add_loss(asked, job.audit, None, generator, audited)
        if on_pairs:
            on_pairs(context, generator, audited)
        if reward:  # It comes last, as it closes the generator.
            objectives.add_reward(reward, asked, context, generator, audited)

    last = rows.last.name
    trained = [*(stage.name for stage in before if stage.settings and stage.name != last), last]
    live = reward.live if reward else None
    return audit_stage(
        job, rows.data, trained, measure=measure, live_rewards=live, unseen=rows.unseen
    )
