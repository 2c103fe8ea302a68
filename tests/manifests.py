"""jobs/manifests/ is rendered from the chart. Write it with `python -m tests.manifests`."""

from tests.helpers import ROOT
from tests.kube import JOB_CHART, helm, unseen

FOLDER = ROOT / "jobs/manifests"
_HEAD = """\
# {source} as a PyTorchJob, rendered from charts/refine-job. It needs the platform, as the
# release `refine`. Put your registry before the image's name, and `kubectl apply -f` this file.
"""


def rendered():
    files = {}
    for source in [*sorted(ROOT.glob("jobs/cluster/*.yaml")), ROOT / "jobs/smoke/refine.yaml"]:
        name = f"{source.parent.name}-{source.stem}".replace("_", "-")
        values = {"job": source.read_text(), "nodes": 2 if source.parent.name == "smoke" else None}
        # Helm's versions differ in the blank lines between documents.
        parts = helm("template", name, JOB_CHART, unseen(name, values)).split("---\n")[1:]
        text = "---\n".join(part.partition("\n")[2].rstrip() + "\n" for part in parts)
        files[FOLDER / f"{name}.yaml"] = _HEAD.format(source=source.relative_to(ROOT)) + text
    return files


if __name__ == "__main__":
    for path, text in rendered().items():
        path.write_text(text)
