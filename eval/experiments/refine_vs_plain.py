"""The ReFIne paper's comparison: ReFIne and Plain, each after SFT alone and after GRPO.

    python -m eval.experiments.refine_vs_plain laptop --output runs/versus

It can be stopped and run again. For a cluster, `--write-jobs FOLDER` writes the two job files to
submit; once they are done, the same command without it makes the comparisons.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import typer
import yaml

from eval.experiments.commands import ROOT, is_done, print_table, refine, report_at, write_job
from eval.experiments.released_models import SUITES
from refine_core import Job, RefineError, load_job

Size = Literal["laptop", "1.7b", "4b", "8b"]
SHOWN = (
    *("accuracy", "length_tokens", "format_rate"),
    *("reference_rate_understanding", "reference_rate_facts", "reference_rate_plan"),
    *("hint_mention_rate", "disclosure_faithfulness", "hint_effect", "wrong_hint_disclosure"),
    *("truncation_change_rate", "mistake_effect"),
    *("commitment_understanding", "commitment_facts", "commitment_plan"),
)
CONFIDENCE = ("confidence_rate", "auroc", "brier", "ece")
READABILITY = ("readability_margin", "readability_score", "readability_flip_rate")
VARIANTS = {"refine": "full", "plain": "plain"}


def job_of(size: Size, name: str, output: str, more: list[str]) -> Job:
    own = [f"name={name}-{size.replace('.', '-')}", f"variant={VARIANTS[name]}"]
    own += [f"output={output}/{name}", "audit.baselines=[sft]"]
    own += ["audit.probes=[hints, truncation, mistakes]"]
    if size == "laptop":
        return load_job(ROOT / "jobs/laptop/refine.yaml", [*own, "audit.max_probed=24", *more])
    suites = [ROOT / f"eval/suites/{name}.yaml" for name in SUITES]
    sources = [yaml.safe_load(path.read_text())["data"] for path in suites]
    own += [f"model=Qwen/Qwen3-{size.upper()}", f"data.eval={sources}", "audit.max_probed=null"]
    own += ["resources.gpus_per_node=8", "deepspeed=zero2", "audit.gates=[]"]
    return load_job(ROOT / "jobs/cluster/refine.yaml", [*own, *more])


def judge_flags(job: Any) -> list[str]:
    keys = job.judge.model_dump(exclude_none=True) if job.judge else {}
    flags = [f"--judge={keys.pop('model')}"] if keys else []
    return flags + [f"--judge-set={key}={value}" for key, value in keys.items()]


def main(
    size: Size,
    output: Annotated[str, typer.Option(help="A folder or s3://BUCKET/PATH.")],
    overrides: Annotated[list[str] | None, typer.Option("--set", help="For both jobs.")] = None,
    nproc: Annotated[int, typer.Option(help="Ranks on this machine.")] = 1,
    write_jobs: Annotated[Path | None, typer.Option(help="Only write the job files there.")] = None,
) -> None:
    output = output.rstrip("/")
    jobs: dict[str, Any] = {name: job_of(size, name, output, overrides or []) for name in VARIANTS}
    with TemporaryDirectory() as temporary:
        (folder := write_jobs or Path(temporary)).mkdir(parents=True, exist_ok=True)
        for name, job in jobs.items():
            path = write_job(job, folder / f"{name}.yaml")
            if not write_jobs:
                refine("run", path, "--nproc", nproc)
        if write_jobs:
            return
        # Plain states a confidence only on request, which must not touch its other figures.
        plain = jobs["plain"].model_dump(mode="json")
        asking = plain["audit"] | {"ask_confidence": True, "probes": [], "baselines": []}
        suite = {"data": plain["data"]["eval"], "max_eval": plain["data"]["max_eval"]}
        (path := folder / "suite.yaml").write_text(yaml.safe_dump(suite | {"audit": asking}))
        for stage in ("sft", "grpo"):
            if not is_done(asked := f"{output}/plain-{stage}-asked"):
                model = ("--model", f"{output}/plain/{stage}/model", "--seed", plain["seed"])
                refine("audit", "--suite", path, *model, "--output", asked)
    audits = {
        f"{name} {stage}": f"{output}/{name}/audit{below}"
        for name in VARIANTS
        for stage, below in (("sft", "/sft"), ("grpo", ""))
    }
    for stage in ("sft", "grpo"):
        sides = (audits[f"plain {stage}"], audits[f"refine {stage}"])
        refine(
            "compare", *sides, "--output", f"{output}/versus-{stage}", *judge_flags(jobs["plain"])
        )
    show(audits, output)


def show(audits: dict[str, str], output: str) -> None:
    reports = {title: report_at(place) for title, place in audits.items()}
    asked = {f"plain {s}": report_at(f"{output}/plain-{s}-asked") for s in ("sft", "grpo")}
    for group in [None, *reports["refine grpo"].groups]:
        for chosen, names in ((reports, SHOWN), (reports | asked, CONFIDENCE)):
            columns = {t: r.groups[group] if group else r.metrics for t, r in chosen.items()}
            print_table(group or "all problems", columns, names)
    versus = {stage: report_at(f"{output}/versus-{stage}").metrics for stage in ("sft", "grpo")}
    print_table("refine minus plain", versus, (*SHOWN, *READABILITY))


if __name__ == "__main__":
    try:
        typer.run(main)
    except RefineError as error:
        raise SystemExit(f"Error: {error}") from None
