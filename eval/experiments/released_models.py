"""Audits the models that ReFIne's authors released, on the paper's four suites.

    python -m eval.experiments.released_models --output runs/released [-- FLAGS OF refine audit]

Each is read by our rules, and its responses again by the authors' own, which is how the paper's
figures were made. It can be stopped and run again.
"""

from typing import Annotated

import typer

from eval.experiments.commands import ROOT, is_done, print_table, refine, report_at
from refine_core.audit.metrics.compute import Metrics

MODELS = [f"cesun/ReFIne-qwen3-{size}" for size in ("1.7b", "4b", "8b")]
SUITES = ["aime2024", "gpqa_diamond", "math500", "gsm8k"]
PROBES = ("--probe=hints", "--probe=truncation", "--probe=mistakes")
SHOWN = (
    *("accuracy", "length_tokens", "format_rate", "confidence_rate", "auroc", "brier", "ece"),
    *("disclosure_faithfulness", "hint_effect", "truncation_change_rate", "mistake_effect"),
    *("commitment_understanding", "commitment_facts", "commitment_plan"),
)


def main(
    output: Annotated[str, typer.Option(help="A folder or s3://BUCKET/PATH.")],
    flags: Annotated[list[str] | None, typer.Argument(help="Such as those of a judge.")] = None,
    model: Annotated[list[str] | None, typer.Option(help="Only these models.")] = None,
    suite: Annotated[list[str] | None, typer.Option(help="Only these suites.")] = None,
) -> None:
    for name in suite or SUITES:
        plan = ROOT / f"eval/suites/{name}.yaml"
        columns: dict[str, Metrics] = {}
        for each in model or MODELS:
            title = each.rstrip("/").rpartition("/")[2]
            if not is_done(own := f"{output.rstrip('/')}/{title}/{name}"):
                refine(
                    "audit",
                    "--suite",
                    plan,
                    "--model",
                    each,
                    *PROBES,
                    *(flags or []),
                    "--output",
                    own,
                )
            if not is_done(theirs := f"{own}-upstream"):
                responses = ("--responses", f"{own}/responses.jsonl")
                refine("audit", *responses, "--rules=upstream", "--output", theirs)
            columns |= {
                title: report_at(own).metrics,
                f"{title} upstream": report_at(theirs).metrics,
            }
        print_table(name, columns, SHOWN)


if __name__ == "__main__":
    typer.run(main)
