"""TRL's DPO on a hindsight job's pairs, with the same steps and the same audit.

    python -m eval.experiments.dpo JOB --output runs/dpo [--learning-rate 1e-6]

It trains in one process, has no general text, and starts over if it is stopped before its export.
"""

from tempfile import TemporaryDirectory
from typing import Annotated, Any

import torch
import typer
from datasets import Dataset
from peft import LoraConfig, PeftModel
from trl import DPOConfig, DPOTrainer

from refine_core import RefineError, load_job
from refine_core.context import Context
from refine_core.generation.loading import load_chat
from refine_core.methods.hindsight import method, rows
from refine_core.methods.hindsight.settings import HindsightJob
from refine_core.methods.hindsight.template import set_marker
from refine_core.methods.hindsight.training import divide
from refine_core.models.loading import ModelSpec, device, load_model
from refine_core.storage.files import new_folder
from refine_core.storage.store import files_in
from refine_core.storage.workspace import Workspace

_MODEL = "hindsight/model"
_SHARED = {"lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm"}


def main(
    job_file: str,
    output: Annotated[str, typer.Option(help="A folder or s3://BUCKET/PATH.")],
    learning_rate: Annotated[float | None, typer.Option(help="A tenth of the job's.")] = None,
    beta: float = 0.1,
) -> None:
    job = load_job(job_file, ["hindsight.objective=sft", "hindsight.loss_on=all"])
    assert isinstance(job, HindsightJob)
    workspace = Workspace.for_output(output)
    if not workspace.store.list(_MODEL):
        _train(job, workspace, learning_rate or job.hindsight.learning_rate / 10, beta)
        workspace.push([*files_in(workspace.folder / _MODEL)])
    context = Context(job.model_copy(update={"name": f"{job.name} with DPO"}), workspace, "audit")
    context.folder.mkdir(exist_ok=True)
    method.audit(context)
    workspace.push([*files_in(context.folder)])


def _train(job: HindsightJob, workspace: Workspace, learning_rate: float, beta: float) -> None:
    how, spec = job.hindsight, ModelSpec.of(job, job.model)
    set_marker(chat := load_chat(spec), None)
    examples, _, _ = divide(job, spec, chat, rows.load(job)[0].train)
    # TRL lets the tokenizer add its start token, which the template has written already.
    added = chat.decode(chat.opening())
    pairs = [
        {"prompt": each.prompt.removeprefix(added)}
        | {
            side: tied[0].text + chat.decode([chat.end_of_turn])
            for side, tied in (
                ("chosen", each.comparison.ranks[0]),
                ("rejected", each.comparison.ranks[-1]),
            )
        }
        for each in examples
    ]
    # TRL appends this token to an answer that does not end in it.
    chat.tokenizer.eos_token = chat.decode([chat.end_of_turn])
    micro_batch = how.micro_batch(1, "hindsight")
    while how.batch_size % micro_batch:  # The job's own passes also hold general text.
        micro_batch -= 1
    lora = LoraConfig(task_type="CAUSAL_LM", **how.lora.model_dump()) if how.lora else None
    with TemporaryDirectory() as temporary:
        arguments = DPOConfig(
            temporary,
            **how.model_dump(include=_SHARED),
            learning_rate=learning_rate,
            beta=beta,
            max_steps=how.steps_for(len(pairs), how.batch_size),
            max_length=how.max_length,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=how.batch_size // micro_batch,
            gradient_checkpointing=how.gradient_checkpointing,
            seed=job.seed,
            bf16=spec.bf16,
            use_cpu=device().type == "cpu",
            save_strategy="no",
            report_to="none",
        )
        trainer = DPOTrainer(
            load_model(spec, chat, torch.float32),
            None if how.lora else load_model(spec, chat, torch.float32),
            args=arguments,
            train_dataset=Dataset.from_list(pairs),
            processing_class=chat.tokenizer,
            peft_config=lora,
        )
        trainer.train()
    model: Any = trainer.model
    with new_folder(workspace.folder / _MODEL) as draft:
        (model.merge_and_unload() if isinstance(model, PeftModel) else model).save_pretrained(draft)
        chat.tokenizer.save_pretrained(draft)


if __name__ == "__main__":
    try:
        typer.run(main)
    except RefineError as error:
        raise SystemExit(f"Error: {error}") from None
