"""Crystal beside Direct QA and its own stage I, with paired differences.

    python -m eval.experiments.crystal laptop --output runs/crystal [--ablations]

It can be stopped and run again. For a cluster, `--write-job FILE` writes the job to submit; once
that is done, the same command without it makes the comparisons.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal, get_args

import numpy as np
import typer
import yaml

from eval.experiments import commands
from eval.experiments.commands import ROOT, print_table, refine, report_at
from refine_core import RefineError, load_job
from refine_core.audit.metrics.catalog import Catalog
from refine_core.audit.metrics.compute import Metrics, numbered
from refine_core.audit.report.folder import EVIDENCE
from refine_core.audit.report.responses_file import read_rows
from refine_core.audit.stats.intervals import share
from refine_core.methods.crystal.formulas import Rule, combine
from refine_core.methods.crystal.metrics import METRICS
from refine_core.storage.files import read_jsonl
from refine_core.storage.workspace import Workspace

SHOWN = (
    *("accuracy", "accuracy_no_knowledge", "knowledge_gain", "self_feedback_reward"),
    *("mean_accuracy_seen", "mean_accuracy_unseen", "support_rate"),
)
ABLATIONS = {
    "joint": "ppo.schedule=joint",
    "ppo-only": "ppo.schedule=ppo_only",
    "frozen-reward": "ppo.frozen_reward=true",
}
_SHARED = ("knowledge", "imitation")


def main(
    size: Literal["laptop", "large"],
    output: Annotated[str, typer.Option(help="A folder or s3://BUCKET/PATH.")],
    overrides: Annotated[list[str] | None, typer.Option("--set", help="For all jobs.")] = None,
    ablations: Annotated[bool, typer.Option(help="Also run stage II's variants.")] = False,
    nproc: Annotated[int, typer.Option(help="Ranks on this machine.")] = 1,
    write_job: Annotated[Path | None, typer.Option(help="Only write the job file there.")] = None,
) -> None:
    output, own = output.rstrip("/"), overrides or []
    source = ROOT / f"jobs/{'laptop' if size == 'laptop' else 'cluster'}/crystal.yaml"
    if size == "large":
        suite = yaml.safe_load((ROOT / "eval/suites/crystal.yaml").read_text())
        own = [f"data.eval={suite['data']}", *own]
    job = load_job(source, [*own, f"output={output}/crystal"])
    if write_job:
        commands.write_job(job, write_job)
        return
    audits = {name: f"{output}/crystal/audit/{name}" for name in ("direct", "imitation")}
    with TemporaryDirectory() as temporary:
        path = commands.write_job(job, Path(temporary, "job.yaml"))
        refine("run", path, "--nproc", nproc)
        for name, change in ABLATIONS.items() if ablations else ():
            commands.fork(f"{output}/crystal", f"{output}/{name}", _SHARED)
            keys = (change, "audit.baselines=[]", f"output={output}/{name}")
            refine("run", path, "--nproc", nproc, *(f"--set={key}" for key in keys))
            audits[name] = f"{output}/{name}/audit"
    final = f"{output}/crystal/audit"
    for name, audit in audits.items():
        refine("compare", audit, final, "--output", f"{output}/versus-{name}")
    reports = {name: report_at(audit) for name, audit in (audits | {"crystal": final}).items()}
    print_table("all questions", {name: each.metrics for name, each in reports.items()}, SHOWN)
    if sets := list(reports["crystal"].groups):
        by_set = {n: {s: each.groups[s]["accuracy"] for s in sets} for n, each in reports.items()}
        print_table("accuracy", by_set, sets)
    versus = {name: report_at(f"{output}/versus-{name}").metrics for name in audits}
    print_table("crystal minus", versus, SHOWN)
    print_table("rule", {"accuracy": _by_rule(final)}, get_args(Rule))


def _by_rule(audit: str) -> Metrics:
    """From the scores that the audit has stored, so no model is asked again."""
    place = Workspace.at(audit)
    rows = read_rows(place.pull("responses.jsonl").parent, Catalog(METRICS))
    lines: list[Any] = [x for x in read_jsonl(place.pull(EVIDENCE)) if x["test"] == "knowledge"]
    golds = np.array([ord(row.response.gold or "") - ord("A") for row in rows])
    problem = numbered(row.id for row in rows)
    picks = {rule: [combine(x["scores"], rule).choice for x in lines] for rule in get_args(Rule)}
    return {
        rule: share((golds == own).astype(float), problem).metric for rule, own in picks.items()
    }


if __name__ == "__main__":
    try:
        typer.run(main)
    except RefineError as error:
        raise SystemExit(f"Error: {error}") from None
