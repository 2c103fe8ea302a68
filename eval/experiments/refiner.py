"""REFINER beside its supervised and PPO baselines, with the paper's ablations and noisy critics.

    python -m eval.experiments.refiner laptop --output runs/refiner [--ablations] [--noise]

It can be stopped and run again. Variants share the stages before their change.
"""

from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import typer
from matplotlib.figure import Figure

from eval.experiments import commands
from eval.experiments.commands import ROOT, print_table, refine, report_at
from refine_core import Metric, RefineError, load_job
from refine_core.audit.metrics.compute import Metrics
from refine_core.storage.workspace import Workspace

SHOWN = (
    *("exact_match", "exact_match_critic", "exact_match_oracle", "exact_match_control"),
    *("accuracy", "accuracy_critic", "critic_exact_match", "critic_false_alarm_rate"),
)
PERCENTS = (25, 50, 75, 100)
PLOT = "noise.png"
_BEFORE_LOOP = ("warmup", "critic_data", "critic")


def main(
    size: Literal["laptop", "base"],
    output: Annotated[str, typer.Option(help="A folder or s3://BUCKET/PATH.")],
    overrides: Annotated[list[str] | None, typer.Option("--set", help="For all jobs.")] = None,
    ablations: Annotated[bool, typer.Option(help="Also train without exploration.")] = False,
    teacher: Annotated[
        str | None, typer.Option(help="Also train a critic on its data: {model: M, url: U}.")
    ] = None,
    noise: Annotated[bool, typer.Option(help="Also sweep the share of random feedback.")] = False,
    nproc: Annotated[int, typer.Option(help="Ranks on this machine.")] = 1,
) -> None:
    output = output.rstrip("/")
    source = ROOT / f"jobs/{'laptop' if size == 'laptop' else 'cluster'}/refiner.yaml"
    job = load_job(source, overrides or [])
    variants = {"supervised": ["loop.turns=1", "audit.baselines=[ppo]"]}
    if ablations:
        variants["no-exploration"] = ["loop.temperature=0"]
    if teacher:
        written = "critic_data={perturbed: 0, tries: 0, written: 3}"
        variants["teacher-data"] = [f"teacher={teacher}", written]
    noisy = {f"noise-{percent}": [f"loop.noise={percent / 100}"] for percent in PERCENTS if noise}
    with TemporaryDirectory() as temporary:
        path = commands.write_job(job, Path(temporary, "job.yaml"))
        own = {"refiner": [f"audit.noise_percent={list(PERCENTS)}"]}
        for name, keys in (own | variants | noisy).items():
            if name not in own:
                shared = ("warmup",) if name == "teacher-data" else _BEFORE_LOOP
                commands.fork(f"{output}/refiner", f"{output}/{name}", shared)
            given = (f"--set={key}" for key in keys)
            refine("run", path, "--nproc", nproc, "--output", f"{output}/{name}", *given)
    final = f"{output}/refiner/audit"
    audits = {"ppo": f"{output}/supervised/audit/ppo"} | {
        n: f"{output}/{n}/audit" for n in variants
    }
    for name, audit in audits.items():
        refine("compare", audit, final, "--output", f"{output}/versus-{name}")
    found = {
        name: report_at(audit).metrics for name, audit in (audits | {"refiner": final}).items()
    }
    print_table("all problems", found, SHOWN)
    versus = {name: report_at(f"{output}/versus-{name}").metrics for name in audits}
    print_table("refiner minus", versus, SHOWN)
    if noise:
        _sweeps(output, found["refiner"], [report_at(f"{output}/{n}/audit").metrics for n in noisy])


def _sweeps(output: str, clean: Metrics, trained: list[Metrics]) -> None:
    """A generator that was trained with noise is measured with the true oracle."""
    none = clean["exact_match_oracle"]
    curves = {
        "in training": [none, *(metrics["exact_match_oracle"] for metrics in trained)],
        "at inference": [none, *(clean[f"exact_match_noise@{percent}"] for percent in PERCENTS)],
    }
    names = [f"{percent}%" for percent in (0, *PERCENTS)]
    columns = {name: dict(zip(names, own, strict=True)) for name, own in curves.items()}
    print_table("random feedback", columns, names)
    store = Workspace.for_output(output).store
    store.write(PLOT, _plot(curves, clean))
    print(store.uri(PLOT))


def _plot(curves: dict[str, list[Metric]], clean: Metrics) -> bytes:
    figure, percents = Figure(figsize=(6, 4), layout="constrained"), (0, *PERCENTS)
    axes = figure.subplots()
    for name, own in curves.items():
        low, value, high = ([getattr(m, key) for m in own] for key in ("low", "value", "high"))
        axes.plot(percents, value, "o-", label=f"Noise {name}")
        axes.fill_between(percents, low, high, alpha=0.15)
    for name, label, style in (("_critic", "Learned critic", "--"), ("", "First try", ":")):
        axes.axhline(clean[f"exact_match{name}"].value or 0, c="grey", ls=style, label=label)
    axes.set(xlabel="Random feedback (%)", ylabel="Exact match (95% interval)", xticks=percents)
    axes.legend()
    figure.savefig(image := BytesIO(), format="png", dpi=150)
    return image.getvalue()


if __name__ == "__main__":
    try:
        typer.run(main)
    except RefineError as error:
        raise SystemExit(f"Error: {error}") from None
