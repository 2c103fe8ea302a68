"""Chain of Hindsight beside the paper's baselines, its first version, and DPO.

    python -m eval.experiments.hindsight laptop --output runs/hindsight [--versus sft]...

It can be stopped and run again. All get the same pairs for the same number of steps.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import typer

from eval.experiments import commands
from eval.experiments.commands import ROOT, print_table, refine, report_at
from refine_core import InputError, RefineError, load_job
from refine_core.errors import suggest
from refine_core.methods.hindsight.settings import HindsightJob

SHOWN = (
    *("preference_accuracy", "preference_accuracy_asked", "preference_accuracy_likelihood"),
    *("accuracy", "accuracy_over_bad", "rouge", "win_margin", "perplexity", "perplexity_ratio"),
)
VARIANTS = {
    "sft": ["hindsight.objective=sft"],
    "sft-both": ["hindsight.objective=sft_both"],
    "conditional-sft": ["hindsight.forms=[p, n]"],
    "unlikelihood": ["hindsight.objective=unlikelihood"],
    "no-masking": ["hindsight.min_masking=0", "hindsight.max_masking=0"],
    "no-general-text": ["hindsight.general_text.weight=0"],
    "first-version": [
        *("hindsight.min_masking=0.15", "hindsight.max_masking=0.15"),
        *("hindsight.forms=[p, np]", "hindsight.loss_on=last"),
    ],
    "dpo": [],
}


def main(
    size: Literal["laptop", "cluster"],
    output: Annotated[str, typer.Option(help="A folder or s3://BUCKET/PATH.")],
    overrides: Annotated[list[str] | None, typer.Option("--set", help="For all jobs.")] = None,
    versus: Annotated[
        list[str] | None, typer.Option(help=f"By default all of: {', '.join(VARIANTS)}.")
    ] = None,
    dpo_learning_rate: Annotated[float | None, typer.Option(help="A tenth of the job's.")] = None,
    nproc: Annotated[int, typer.Option(help="Ranks on this machine.")] = 1,
) -> None:
    output = output.rstrip("/")
    job = load_job(ROOT / f"jobs/{size}/hindsight.yaml", overrides or [])
    assert isinstance(job, HindsightJob)
    names = versus or [*VARIANTS]
    if unknown := [name for name in names if name not in VARIANTS]:
        raise InputError(f"There is no variant {unknown[0]!r}. {suggest(unknown[0], VARIANTS)}")
    if "no-general-text" in names and not job.hindsight.passages:
        print("The job has no general text, so no-general-text is left out.", file=sys.stderr)
        names = [name for name in names if name != "no-general-text"]
    with TemporaryDirectory() as temporary:
        path = commands.write_job(job, Path(temporary, "job.yaml"))
        refine("run", path, "--nproc", nproc, "--output", f"{output}/hindsight")
        # The base model is audited once, and the judge compares the others with the first run.
        path = commands.write_job(
            load_job(path, ["judge=null", "audit.baselines=[]", "audit.gates=[]"]), path
        )
        for name in names:
            if name != "dpo":
                given = (f"--set={key}" for key in VARIANTS[name])
                refine("run", path, "--nproc", nproc, "--output", f"{output}/{name}", *given)
            elif not commands.is_done(f"{output}/dpo/audit"):
                _dpo(path, f"{output}/dpo", dpo_learning_rate)
    audits = {name: f"{output}/{name}/audit" for name in ["hindsight", *names]}
    for name in names:
        sides = (audits[name], audits["hindsight"], *_judge_flags(job))
        refine("compare", *sides, "--output", f"{output}/versus-{name}")
    print_table("all pairs", {name: report_at(at).metrics for name, at in audits.items()}, SHOWN)
    differences = {name: report_at(f"{output}/versus-{name}").metrics for name in names}
    print_table("hindsight minus", differences, SHOWN)


def _dpo(job: Path, output: str, learning_rate: float | None) -> None:
    command = [sys.executable, "-m", "eval.experiments.hindsight_dpo", str(job)]
    command += [f"--output={output}"]
    command += [f"--learning-rate={learning_rate}"] if learning_rate else []
    if code := subprocess.run(command, stdout=sys.stderr, check=False).returncode:
        sys.exit(code)


def _judge_flags(job: HindsightJob) -> list[str]:
    if not job.judge:
        return []
    keys = job.judge.model_dump(exclude_unset=True, exclude_none=True, exclude={"model", "url"})
    flags = [f"--judge={job.judge.model}", *(f"--judge-set={k}={v}" for k, v in keys.items())]
    flags += [f"--judge-endpoint={job.judge.url}"] if job.judge.url else []
    return flags + ([f"--max-probed={job.audit.max_probed}"] if job.audit.max_probed else [])


if __name__ == "__main__":
    try:
        typer.run(main)
    except RefineError as error:
        raise SystemExit(f"Error: {error}") from None
