"""DPO on a hindsight job's pairs, with the same steps and the same audit.

    python -m eval.experiments.hindsight_dpo JOB --output runs/dpo [--learning-rate 1e-6]

It trains in one process, and has no general text.
"""

from dataclasses import replace
from typing import Annotated

import typer

from refine_core import RefineError, load_job
from refine_core.config.dpo import Dpo
from refine_core.config.training import Training
from refine_core.context import Context
from refine_core.generation.loading import load_chat
from refine_core.methods.hindsight import method
from refine_core.methods.hindsight.settings import HindsightJob
from refine_core.methods.hindsight.template import set_marker
from refine_core.methods.hindsight.training import divide
from refine_core.models.loading import ModelSpec
from refine_core.stages.dpo import train_dpo
from refine_core.stages.pairs import load_pairs
from refine_core.storage.store import files_in
from refine_core.storage.workspace import Workspace

_STAGE = "hindsight"
"""Its audit looks for the model there."""


def main(
    job_file: str,
    output: Annotated[str, typer.Option(help="A folder or s3://BUCKET/PATH.")],
    learning_rate: Annotated[float | None, typer.Option(help="A tenth of the job's.")] = None,
    beta: float = 0.1,
) -> None:
    job = load_job(job_file, ["hindsight.objective=sft", "hindsight.loss_on=all"])
    assert isinstance(job, HindsightJob)
    workspace = Workspace.for_output(output)
    with workspace.owned():
        if not workspace.store.list(f"{_STAGE}/model"):
            training = Context(job, workspace, _STAGE)
            _train(training, learning_rate or job.hindsight.learning_rate / 10, beta)
            workspace.push([*files_in(training.folder / "model")])
        named = job.model_copy(update={"name": f"{job.name} with DPO"})
        context = Context(named, workspace, "audit")
        context.folder.mkdir(exist_ok=True)
        method.audit(context)
        workspace.push([*files_in(context.folder)])


def _train(context: Context[HindsightJob], learning_rate: float, beta: float) -> None:
    job, how = context.job, context.job.hindsight
    spec = ModelSpec.of(job, job.model)
    set_marker(chat := load_chat(spec), None)
    context.folder.mkdir(exist_ok=True)
    (template := context.folder / "template.jinja").write_text(chat.template, "utf-8")
    examples, _, _ = divide(job, spec, chat, load_pairs(job)[0].train)
    records = [
        replace(own.source, prompt=tuple(each.turns), answers=(own.ranks[0][0], own.ranks[-1][0]))
        for each in examples
        for own in [each.comparison]
    ]
    micro_batch = how.micro_batch(1, _STAGE)
    while how.batch_size % micro_batch:  # The job's own passes also hold general text.
        micro_batch -= 1
    shared = how.model_dump(include={*Training.model_fields, "max_length"})
    shared |= {"learning_rate": learning_rate, "beta": beta, "eval_size": 0}
    settings = Dpo.model_validate(shared | {"per_device_train_batch_size": micro_batch})
    train_dpo(context, replace(spec, chat_template=str(template)), records, settings)


if __name__ == "__main__":
    try:
        typer.run(main)
    except RefineError as error:
        raise SystemExit(f"Error: {error}") from None
