"""Stores a run of each method in a new format: `python -m tests.promises.stored`.

Each is stopped by SIGTERM in its last training stage. `after/` has what a copy went on to log,
and `finished/` one whole run. An archive is never made again: it stands for users' stored runs.
"""

import shutil
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

import yaml

from refine_core.data.synthetic import arithmetic, flaws, stories
from refine_core.models import tiny
from refine_core.runs.record import FORMAT_VERSION
from tests.helpers import REFINE, ROOT, jsonl, refine

LAST = {"sft": "sft", "grpo": "grpo", "ppo": "ppo", "refine": "grpo"}
LAST |= {"refiner": "loop", "crystal": "ppo", "hindsight": "hindsight"}
_ROWS = {"refiner": stories.step_problems, "crystal": arithmetic.choice_problems}
_ROWS |= {"hindsight": flaws.pair_problems}
_SMALLER = {
    "causal": {"hidden_size": 8, "head_dim": 2, "intermediate_size": 8, "num_hidden_layers": 1},
    "seq2seq": {"d_model": 8, "d_kv": 2, "d_ff": 8, "num_layers": 1, "num_decoder_layers": 1},
}


def _store(folder, method):
    job = yaml.safe_load((ROOT / f"jobs/smoke/{method}.yaml").read_text())
    kind, stage = job["model"].removeprefix("tiny:"), LAST[method]
    (config := (model := getattr(tiny, kind)()).config).update(_SMALLER[kind])
    if not (folder / kind).exists():
        type(model)(config).save_pretrained(folder / kind)
        tiny.tokenizer(tiny.CHATML if kind == "causal" else None).save_pretrained(folder / kind)
    jsonl(folder / f"{method}.jsonl", _ROWS.get(method, arithmetic.word_problems)("train", 40, 0))
    job |= {"model": kind, "output": method, "precision": "fp32"}
    job |= {"data": {"train": f"{method}.jsonl"}, "checkpoint": {"every_steps": 2, "keep": 1}}
    job[stage] |= {"max_steps": 24}
    (folder / f"{method}.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    with subprocess.Popen([*REFINE, "run", f"{method}.yaml"], cwd=folder) as runner:
        while runner.poll() is None and not any(folder.glob(f"{method}/{stage}/*/*/manifest.json")):
            time.sleep(0.002)
        runner.terminate()
    assert runner.returncode == 143
    shutil.copytree(
        folder / method, copy := folder / ("finished" if method == "refine" else "copy")
    )
    refine("run", f"{method}.yaml", "--output", copy.name, cwd=folder)
    shutil.copy(copy / stage / "metrics.jsonl", folder / "after" / f"{method}.jsonl")
    shutil.rmtree(folder / "copy", ignore_errors=True)


if __name__ == "__main__":
    target = Path(__file__).with_name(f"format-{FORMAT_VERSION}.tar.xz")
    with tarfile.open(target, "x:xz") as archive, tempfile.TemporaryDirectory() as name:
        Path(name, "after").mkdir()
        for each in LAST:
            _store(Path(name), each)
        archive.add(name, ".")
