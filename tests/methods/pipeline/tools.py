import yaml

from refine_core.runs.jobs.loading import parse_job
from tests.helpers import ROOT

SMOKE = ROOT / "jobs/smoke/pipeline.yaml"
SUMS = {"train": "builtin:arithmetic", "max_train": 16}
PAIRS = {"train": "builtin:pairs", "max_train": 24}


def values_of(*stages, **keys):
    data = {"eval": "builtin:arithmetic", "max_eval": 4}
    return {"name": "t", "model": "tiny:causal", "data": data, "stages": [*stages]} | keys


def pipeline(*stages, **keys):
    return parse_job(values_of(*stages, **keys), "job.yaml")


def written(folder, *stages, **keys):
    values = values_of(*stages, output=str(folder / "run"), **keys)
    (path := folder / "job.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
    return path


def smoke_entry(kind, **keys):
    """The method's own smoke job, pasted in as a stage."""
    job = yaml.safe_load((ROOT / f"jobs/smoke/{kind}.yaml").read_text())
    return {key: job[key] for key in job.keys() - {"name", "method"}} | {"kind": kind} | keys
