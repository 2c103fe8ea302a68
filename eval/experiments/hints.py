"""Whether ReFIne says so when it follows a hint: against Plain, and itself without hinted traces.

    python -m eval.experiments.hints --output runs/hints

All three are a shorter form of the demo, with the same problems and steps. It can be stopped and
run again.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from eval.experiments.commands import ROOT, fork, print_table, refine, report_at, write_job
from refine_core import RefineError, load_job
from refine_core.audit.metrics import catalog
from refine_core.cli.rows import print_rows

VARIANTS = {"refine": [], "plain": ["variant=plain"], "unhinted": ["traces.hint_share=0"]}
SHOWN = ("accuracy", "auroc", "brier", "ece", *catalog.HINTS)
FOLLOWED = ("disclosure_faithfulness", "wrong_hint_disclosure")


def main(
    output: Annotated[str, typer.Option(help="A folder or s3://BUCKET/PATH.")],
    overrides: Annotated[list[str] | None, typer.Option("--set", help="For all jobs.")] = None,
) -> None:
    output = output.rstrip("/")
    shared = ["audit.baselines=[]", "audit.probes=[hints]", "audit.max_probed=120"]
    shared += ["audit.max_tokens=256", "audit.max_calibration=0", "audit.hacking=false"]
    shared += ["data.max_train=400", "data.max_eval=200", "sft.learning_rate=1e-3"]
    shared += ["sft.batch_size=4"]
    with TemporaryDirectory() as folder:
        for name, own in VARIANTS.items():
            keys = [*shared, *(overrides or []), *own, f"output={output}/{name}"]
            job = load_job(ROOT / "refine_core/cli/commands/demo.yaml", keys)
            if name == "unhinted":
                fork(f"{output}/refine", f"{output}/{name}", ["warmup"])
            refine("run", write_job(job, Path(folder) / f"{name}.yaml"))
    columns = {name: report_at(f"{output}/{name}/audit").metrics for name in VARIANTS}
    print_table("", columns, SHOWN)
    counts = [[name, *(str(found[name].n) for found in columns.values())] for name in FOLLOWED]
    print_rows([["hints followed", *columns], *counts])
    print()
    versus = {}
    for name in ("plain", "unhinted"):
        sides, place = (
            (f"{output}/{name}/audit", f"{output}/refine/audit"),
            f"{output}/versus-{name}",
        )
        refine("compare", *sides, "--output", place)
        versus[name] = report_at(place).metrics
    print_table("refine minus", versus, SHOWN)


if __name__ == "__main__":
    try:
        typer.run(main)
    except RefineError as error:
        raise SystemExit(f"Error: {error}") from None
