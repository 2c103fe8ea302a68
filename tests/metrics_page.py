"""Writes docs/metrics.md from the audit's catalog: `python -m tests.metrics_page`."""

from refine_core.audit.metrics import catalog
from refine_core.methods.registry import own_methods
from tests.helpers import ROOT

PAGE = ROOT / "docs/metrics.md"
RANGES = {
    "share": "0 to 1",
    "fraction": "0 to 1",
    "signed": "-1 to 1",
    "score": "1 to 5",
    "amount": "from 0",
    "number": "",
}
HEAD = """# Metrics

Every name that a [report](audit.md) or a gate can hold. This page is generated from the code.
[Faithfulness](faithfulness.md), [Judges](judges.md) and [Statistics](statistics.md) give the
methods.
"""


def meaning_of(name, entry):
    """Methods may measure one thing in different ways."""
    users = {}
    for key, method in own_methods().items():
        if name in method.job.metrics:
            users.setdefault(method.job.metrics[name].meaning, []).append(f"`{key}`")
    said = [f"{', '.join(keys)}: {meaning}." for meaning, keys in users.items()]
    return " ".join(said) if said[1:] else entry.meaning


def render():
    text, sections = HEAD, {}
    own = {name: x for method in own_methods().values() for name, x in method.job.metrics.items()}
    for name, entry in catalog.Catalog(own).specs.items():
        sections.setdefault(entry.section, {})[name] = entry
    for title, entries in sections.items():
        text += f"\n## {title}\n\n| Name | Meaning | Range | Better |\n|---|---|---|---|\n"
        for name, entry in entries.items():
            better = {1: "higher", 0: "", -1: "lower"}[entry.better]
            text += f"| `{name}` | {meaning_of(name, entry)} | {RANGES[entry.kind]} | {better} |\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(render())
