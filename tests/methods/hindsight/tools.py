from refine_core.context import Context
from refine_core.data.records import Answer, Preference
from refine_core.generation.chat import Chat
from refine_core.methods.hindsight.method import HINDSIGHT
from refine_core.models import tiny
from refine_core.storage.workspace import Workspace
from tests.helpers import job_of, jsonl

PAIRS = {"train": "builtin:pairs", "eval": "builtin:pairs", "max_train": 30, "max_eval": 4}


def ranked(*ranks, prompt="Q: hi", id=0):
    answers = (Answer("ABCDEFGH"[place], rank) for place, rank in enumerate(ranks))
    return Preference(id, ({"role": "user", "content": prompt},), tuple(answers))


def job(**keys):
    base = {"data": PAIRS, "precision": "fp32", "audit": {"max_tokens": 6, "temperature": 0}}
    return job_of("hindsight", **base | keys)


def chat():
    return Chat(tiny.tokenizer())


def general_text(folder, **keys):
    rows = [{"text": f"Text {n} goes on" + " and on" * n} for n in range(30)]
    return {"data": str(jsonl(folder / "text.jsonl", rows)), "max_length": 24, **keys}


def run_stage(folder, name, own):
    (folder / name).mkdir(parents=True, exist_ok=True)
    stage = next(stage for stage in HINDSIGHT.stages(own) if stage.name == name)
    return stage.run(Context(own, Workspace.at(folder), name))


def train(folder, keys=None, **settings):
    usual = {"batch_size": 4, "max_steps": 2, "learning_rate": 3e-3, "eval_samples": 0}
    return run_stage(folder, "hindsight", job(hindsight=usual | settings, **keys or {}))
