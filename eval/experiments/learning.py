"""What a job's model has gained over its baseline, for each seed, and what the gain is made of.

    python -m eval.experiments.learning jobs/laptop/grpo.yaml --output runs/learning --seed 1

It can be stopped and run again. The three parts of the gain go by what the baseline did:

- form: it was cut off or gave no readable answer, and the trained model is right.
- mended: it finished with a wrong answer, and the trained model is right.
- broken: it was right, and the trained model is not.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import Annotated

import typer

from eval.experiments.commands import fork, refine
from refine_core import InputError, RefineError, load_job
from refine_core.audit.compare import Side, compare
from refine_core.audit.report.tables import cell
from refine_core.audit.scored import Scored, by_problem
from refine_core.cli.rows import print_rows
from refine_core.runs.record import RunRecord
from refine_core.storage.workspace import Workspace

PARTS = ("form", "mended", "broken")


def main(
    job_file: str,
    output: Annotated[str, typer.Option(help="A folder or s3://BUCKET/PATH.")],
    seeds: Annotated[
        list[int] | None, typer.Option("--seed", help="Once for each run; else the job's.")
    ] = None,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="For all runs.")] = None,
    baseline: Annotated[str, typer.Option(help="One of the job's audit.baselines.")] = "base",
    generous: Annotated[
        int, typer.Option(min=2, help="Times audit.max_tokens, for the baseline's second audit.")
    ] = 4,
) -> None:
    job = load_job(job_file, overrides or [])
    audit = job.model_dump()["audit"]
    if baseline not in audit["baselines"]:
        raise InputError(
            f"{job_file} does not audit {baseline!r}. Give one of its audit.baselines as "
            f"--baseline, or add --set 'audit.baselines=[{baseline}]'."
        )
    limit, columns = generous * audit["max_tokens"], {}
    for seed in seeds or [job.seed]:
        run = f"{output.rstrip('/')}/seed-{seed}"
        command = ["run", job_file, *(f"--set={key}" for key in overrides or [])]
        refine(*(command := [*command, f"--set=seed={seed}"]), "--output", run)
        stages = RunRecord.read(Workspace.at(run)).stages
        trained, before = Side.read(run), Side.read(f"{run}/audit/{baseline}")
        unhurried = before
        if any(row.response.truncated for row in before.rows):  # Else more room changes nothing.
            again = f"{run}-{baseline}-{limit}-tokens"
            fork(run, again, [name for name in stages if name != "audit"])
            own = [f"--set=audit.max_tokens={limit}", f"--set=audit.baselines=[{baseline}]"]
            refine(*command, *own, "--output", again)
            unhurried = Side.read(f"{again}/audit/{baseline}")
        columns[f"seed {seed}"] = {
            "minutes in stages": f"{sum(stage.seconds for stage in stages.values()) / 60:.1f}",
            "problems": str(trained.report.problems),
            f"accuracy of {baseline}": cell(before.report.metrics["accuracy"]),
            "accuracy after training": cell(trained.report.metrics["accuracy"]),
            "gain": _gain(before, trained),
            **{f"  {name}": f"{x:+z.3f}" for name, x in parts(before.rows, trained.rows).items()},
            f"gain if {baseline} has {limit} tokens": _gain(unhurried, trained),
            "share of the commonest answer": f"{_commonest_share(trained.rows):.3f}",
            "unscored responses": str(sum(r.correct is None for r in before.rows + trained.rows)),
        }
    names = next(iter(columns.values()))
    rows = ([name, *(column[name] for column in columns.values())] for name in names)
    print_rows([[job.name, *columns], *rows])


def parts(before: Sequence[Scored], after: Sequence[Scored]) -> dict[str, float]:
    """Split the gain in accuracy. Each of a problem's samples meets each of the other model's.

    A problem that either model has no verdict on is left out, so only then do the parts not add up
    to the difference of the two accuracies.
    """
    old, new = (by_problem([r for r in rows if r.correct is not None]) for rows in (before, after))
    shared, found = [key for key in old if key in new], dict.fromkeys(PARTS, 0.0)
    for key in shared:
        weight = 1 / (len(shared) * len(old[key]) * len(new[key]))
        for a, b in product(old[key], new[key]):
            is_unread = a.response.truncated or a.grade.extracted is None
            part = "broken" if a.correct else "form" if is_unread else "mended"
            found[part] += weight * (bool(b.correct) - bool(a.correct))
    return found


def _gain(before: Side, after: Side) -> str:
    return cell(compare(before, after, [], None, None).report.metrics["accuracy"])


def _commonest_share(rows: Sequence[Scored]) -> float:
    """It is near 1 for a model that has collapsed to one answer."""
    counts = Counter(row.grade.extracted for row in rows if row.grade.extracted is not None)
    return max(counts.values(), default=0) / len(rows)


if __name__ == "__main__":
    try:
        typer.run(main)
    except RefineError as error:
        raise SystemExit(f"Error: {error}") from None
