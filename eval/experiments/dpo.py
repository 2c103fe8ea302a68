"""DPO on HH-RLHF's human preferences, audited on unseen dialogues beside the length baseline.

    REFINE_DATA_DIR=data python -m eval.experiments.dpo --output runs/dpo [--no-audit]

It can be stopped and run again.
"""

from pathlib import Path
from typing import Annotated

import typer

from eval.experiments.commands import ROOT, print_table, refine, report_at
from eval.experiments.preferences import write_dialogues
from refine_core import RefineError
from refine_core.stages.implicit_reward import METRICS

SETTINGS = (
    *("data.max_train=null", "data.max_eval=null", "dpo.loss_type=sigmoid", "dpo.max_length=512"),
    *("dpo.batch_size=16", "dpo.per_device_train_batch_size=16", "dpo.learning_rate=5e-4"),
    *("dpo.eval_steps=1000", "audit.max_tokens=1", "audit.baselines=[]"),
)
"""In place of the laptop job's. The model's own answers have no gold here, and so are cut short."""


def main(
    output: Annotated[Path, typer.Option(help="A folder.")],
    overrides: Annotated[list[str] | None, typer.Option("--set", help="For the job.")] = None,
    audit: Annotated[bool, typer.Option(help="Leave it out while you choose settings.")] = True,
) -> None:
    train, audited = write_dialogues(output / "data")
    given = [f"data.train={train}", f"data.eval={audited}", *SETTINGS, *(overrides or ())]
    flags = [f"--set={each}" for each in given] + ([] if audit else ["--stage=dpo"])
    refine("run", ROOT / "jobs/laptop/dpo.yaml", "--output", output / "run", *flags)
    if audit:
        report = report_at(f"{output}/run/audit")
        print_table("unseen dialogues", {"dpo": report.metrics}, [*METRICS])


if __name__ == "__main__":
    try:
        typer.run(main)
    except RefineError as error:
        raise SystemExit(f"Error: {error}") from None
