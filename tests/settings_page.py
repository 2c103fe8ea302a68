"""Writes docs/settings.md from the job classes: `python -m tests.settings_page`."""

import json
from typing import Literal, get_args, get_origin

from refine_core.audit.settings import Audit
from refine_core.config import job as config
from refine_core.config import training
from refine_core.config.distill import Distill
from refine_core.config.dpo import Dpo
from refine_core.config.reward_model import RewardTraining
from refine_core.config.tools import ToolUse
from refine_core.judges.settings import JudgeSettings
from refine_core.methods.crystal import settings as crystal
from refine_core.methods.distill.settings import DistillJob
from refine_core.methods.hindsight import settings as hindsight
from refine_core.methods.pipeline.entries import Entry, PipelineData
from refine_core.methods.pipeline.settings import PipelineJob
from refine_core.methods.plain.rewarded import WarmUp
from refine_core.methods.plain.sft import ToolSft
from refine_core.methods.refine import settings as refine
from refine_core.methods.refiner import settings as refiner
from refine_core.methods.reward_model.settings import PairAudit
from refine_core.rollouts.reward_specs import RewardSpec
from refine_core.stages.builders import Rewarded
from tests.helpers import ROOT

PAGE = ROOT / "docs/settings.md"
SECTIONS = [
    ("Every job", config.Job, None),
    ("`data`", config.Data, None),
    ("A source in `data.train` or `data.eval`", config.Source, None),
    ("`checkpoint`", config.Checkpoint, None),
    ("`resources`", config.Resources, None),
    ("`audit`", Audit, ToolUse),
    ("`judge`, beside the keys that it shares with `teacher`", JudgeSettings, config.Endpoint),
    ("`sft`", training.Sft, None),
    (
        "`grpo` and `ppo`, beside the keys of `sft` up to `eval_samples`",
        training.Online,
        training.Training,
    ),
    ("`grpo` adds", training.Grpo, training.Online),
    ("`ppo` adds", training.Ppo, training.Online),
    ("`lora`, in any training stage", training.Lora, None),
    ("`method: grpo` and `method: ppo` add to their section", Rewarded, ToolUse),
    ("Tools, in the section of `method: sft`, `grpo` or `ppo`, and in `audit`", ToolUse, None),
    ("`method: grpo` and `method: ppo` may start with an `sft`, which adds", WarmUp, ToolSft),
    ("An entry of `rewards`", RewardSpec, None),
    ("`dpo`, beside the keys of `sft` up to `eval_samples`", Dpo, training.Training),
    ("`reward_model`, beside the same keys", RewardTraining, training.Training),
    ("`method: reward_model` changes in `audit`", PairAudit, Audit),
    ("`method: distill` adds", DistillJob, config.Job),
    ("`distill`, beside the keys that it shares with `grpo`", Distill, training.Online),
    ("A pipeline adds", PipelineJob, config.Job),
    ("A pipeline changes in `data`", PipelineData, config.Data),
    ("An entry of `stages`, beside the keys of its method", Entry, None),
    ("`method: refine` adds", refine.RefineJob, config.Job),
    ("`method: refine`: `teacher`", config.Endpoint, None),
    ("`method: refine`: `traces`", refine.Traces, None),
    ("`method: refine` changes in `sft`", refine.TraceSft, training.Sft),
    ("`method: refine`: `warmup` is as `sft`, with", refine.Warmup, refine.TraceSft),
    ("`method: refine` changes in `grpo`", refine.TraceGrpo, training.Grpo),
    ("`method: refiner` adds, beside a `teacher` and `ppo`", refiner.RefinerJob, config.Job),
    ("`method: refiner`: `generator` is as `teacher`, with", refiner.Frozen, config.Endpoint),
    ("`method: refiner`: `critic_data`", refiner.CriticData, None),
    (
        "`method: refiner`: each training stage is as `sft` up to `eval_samples`, with",
        refiner.Supervised,
        training.Training,
    ),
    ("`method: refiner`: `warmup` adds", refiner.Warmup, refiner.Supervised),
    ("`method: refiner`: `critic` adds", refiner.Critic, refiner.Supervised),
    ("`method: refiner`: `loop` adds", refiner.Loop, refiner.Supervised),
    ("`method: refiner` changes in `audit`", refiner.RepairAudit, Audit),
    ("`method: crystal` adds, beside a `teacher`", crystal.CrystalJob, config.Job),
    ("`method: crystal`: `knowledge`", crystal.Knowledge, None),
    ("An entry of `knowledge.examples`", crystal.Example, None),
    (
        "`method: crystal`: `direct` is as `sft` up to `eval_samples`, with",
        crystal.Direct,
        training.Training,
    ),
    ("`method: crystal`: `imitation` is as `direct`, with", crystal.Imitation, crystal.Direct),
    ("`method: crystal` changes in `ppo`", crystal.Feedback, training.Ppo),
    ("`method: crystal` changes in `audit`", crystal.ChoiceAudit, Audit),
    (
        "`method: hindsight`: `hindsight` is as `sft` up to `eval_samples`, with",
        hindsight.Hindsight,
        training.Training,
    ),
    ("`hindsight.general_text`", hindsight.GeneralText, None),
    ("`method: hindsight`: `feedback`", hindsight.Feedback, None),
    ("An entry of `feedback.own`", hindsight.Phrases, None),
    ("`method: hindsight` changes in `audit`", hindsight.PreferenceAudit, Audit),
]


def row(name, field):
    shown = (
        json.dumps(field.default, default=lambda spec: spec.function)
        if not field.is_required()
        else None
    )
    kinds = [field.annotation, *get_args(field.annotation)]
    values = [v for kind in kinds if get_origin(kind) is Literal for v in get_args(kind)]
    choices = f" One of {', '.join(f'`{v}`' for v in values)}." if len(values) > 1 else ""
    return f"| `{name}` | {f'`{shown}`' if shown else 'required'} | {field.description}{choices} |"


def render():
    text = "# Settings\n\nEvery key of a job file. This page is generated from the job classes.\n"
    for title, section, parent in SECTIONS:
        known = (
            {row(*item) for item in parent.model_fields.items() if item[1].description}
            if parent
            else set()
        )
        rows = [row(*item) for item in section.model_fields.items() if item[1].description]
        text += f"\n## {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n"
        text += "".join(f"{line}\n" for line in rows if line not in known)
    return text


if __name__ == "__main__":
    PAGE.write_text(render())
