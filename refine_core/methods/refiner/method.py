"""REFINER's stages: warm-up, critic data, critic, loop, (PPO,) audit."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from refine_core.audit.job import READS
from refine_core.config.training import Training
from refine_core.context import Context, Summary
from refine_core.data.records import Steps
from refine_core.data.remarks import remark
from refine_core.data.sources import Splits, hold_out, load_splits, sample
from refine_core.methods.base import Method
from refine_core.methods.refiner.ask import ask, greedy, open_generator
from refine_core.methods.refiner.audit import RoundsAuditor
from refine_core.methods.refiner.models import Models
from refine_core.methods.refiner.prompts import critic_input, user
from refine_core.methods.refiner.settings import RefinerJob
from refine_core.methods.refiner.tasks.verifier import Verifier
from refine_core.methods.refiner.training.critic_data import make_examples, read_examples
from refine_core.models.names import folder_digest
from refine_core.stages.audit import audit_inputs, report_models
from refine_core.stages.base import Inputs, Stage
from refine_core.stages.data import JobData
from refine_core.stages.sampling import check_local
from refine_core.storage import recorded
from refine_core.storage.mirror import is_s3
from refine_core.user_code.functions import code_digest

if TYPE_CHECKING:
    from refine_core.stages.dry_run import DryRun
    from refine_core.training.setup import Setup

_MOST_LISTED = 30


def _splits(job: RefinerJob, verifier: Verifier) -> Splits[Steps]:
    recorded.verify("task", lambda: code_digest([job.task]))
    return load_splits(job.data, verifier.read, job.seed, verifier.identity)


def _as_shown(verifier: Verifier, problems: Sequence[Steps]) -> list[Steps]:
    """Two problems that differ only in their numbers are one to the model."""
    return [replace(problem, question=verifier.show(problem.question)) for problem in problems]


def _inputs(job: RefinerJob) -> Inputs:
    data, hashes = JobData(partial(_splits, job, verifier := Verifier(job.task))), {}
    splits = data.splits
    if file := code_digest([job.task]):
        hashes["task"] = file
    if (start := job.critic.model) and start != "warmup" and not is_s3(start):
        hashes |= {"critic.model": files} if (files := folder_digest(start)) else {}
    check_local(job.generator, job.teacher)
    for key, problems in (("data.train", splits.train), ("data.eval", splits.eval)):
        verdicts = {str(p.id): verifier.is_right(p, p.steps) for p in problems}
        _warn_of(key, [i for i, x in verdicts.items() if x is False], "steps that miss their gold")
        if {*verdicts.values()} != {None}:
            _warn_of(key, [i for i, x in verdicts.items() if x is None], "a gold that is unscored")
    shown = Splits(_as_shown(verifier, splits.train), _as_shown(verifier, splits.eval))
    # The task's own grader has judged the golds above.
    return data.inputs() | Inputs(hashes) | audit_inputs(job, shown, uses_grader=False)


def _dry_run(job: RefinerJob, dry_run: "DryRun") -> None:
    """The critic and the loop read a try as well, for which the gold steps stand here."""
    from refine_core.generation.loading import load_chat
    from refine_core.models.labels import continued
    from refine_core.models.loading import ModelSpec

    dry_run.require_plain()
    own = job.critic.model
    if "critic" in dry_run.open and own and own != "warmup" and not is_s3(own):
        load_chat(ModelSpec.of(job, own)).require_plain(job.method)
    verifier, chat, limit = Verifier(job.task), dry_run.chat, job.audit.max_tokens
    problems = dry_run.some(_splits(job, verifier).train)
    targets = [[*chat.encode(problem.steps), chat.end_of_turn] for problem in problems]
    long = sum(len(ids) > limit for ids in targets)
    dry_run.share("audit", "steps", long, len(targets), "cut off", "audit.max_tokens", limit)
    prompts = [chat.encode(chat.render([user(verifier.show(p.question))])) for p in problems]
    dry_run.sequences("warmup", [*map(continued, prompts, targets)])
    longest = max(map(len, prompts)) + 2 * max(map(len, targets))
    dry_run.tokens |= dict.fromkeys(("critic", "loop", "ppo"), longest)


def _warn_of(key: str, ids: list[str], fault: str) -> None:
    if ids:
        listed = ", ".join(ids[:_MOST_LISTED]) + ", ..." * (len(ids) > _MOST_LISTED)
        remark(f"{key}: {len(ids)} rows have {fault}. Their ids: {listed}.")


def _given(job: RefinerJob) -> tuple[Verifier, list[Steps], list[Steps]]:
    """The problems to train on, and held-out ones that no stage trains on."""
    verifier = Verifier(job.task)
    train = _splits(job, verifier).train
    return verifier, *hold_out(train, job.held_out, job.seed, verifier.identity)


def _setup(context: Context[RefinerJob], model: str, how: Training) -> "Setup":
    from refine_core.models.loading import ModelSpec
    from refine_core.training.setup import Setup

    return Setup(context, ModelSpec.of(context.job, model), how)


def _warmup(context: Context[RefinerJob]) -> Summary:
    from refine_core.methods.refiner.training.supervised import train_pairs

    job, how = context.job, context.job.warmup
    verifier, train, held = _given(job)
    pairs = (
        [
            (verifier.show(problem.question), problem.steps)
            for problem in sample(own, most, job.seed)
        ]
        for own, most in ((train, math.ceil(how.share * len(train))), (held, how.eval_size))
    )
    return train_pairs(_setup(context, job.model, how), how, *pairs)


def _critic_data(context: Context[RefinerJob]) -> Summary:
    verifier, train, held = _given(job := context.job)
    # Another seed, or the sample would favour the problems that the warm-up knows by heart.
    chosen = sample(train, job.critic_data.max_problems, job.seed + 1)
    return make_examples(context, verifier, chosen, held)


def _critic(context: Context[RefinerJob]) -> Summary:
    from refine_core.methods.refiner.training.supervised import train_pairs

    job, how, examples = context.job, context.job.critic, read_examples(context)
    verifier, start = Verifier(job.task), how.model or job.model
    train, held = (
        [
            (critic_input(verifier, e.question, e.steps), e.feedback)
            for e in examples
            if e.held_out == aside
        ]
        for aside in (False, True)
    )
    setup = _setup(context, context.model_of(start) if start == "warmup" else start, how)
    return train_pairs(setup, how, train, sample(held, how.eval_size, job.seed))


def _loop(context: Context[RefinerJob]) -> Summary:
    from refine_core.methods.refiner.training.loop import train_loop

    verifier, train, held = _given(job := context.job)
    setup = _setup(context, context.model_of("warmup"), job.loop)
    return train_loop(setup, verifier, job.loop, train, sample(held, job.loop.eval_size, job.seed))


def _ppo(context: Context[RefinerJob]) -> Summary:
    from refine_core.methods.refiner.training.baseline import train_baseline

    verifier, train, held = _given(job := context.job)
    return train_baseline(context, verifier, train, sample(held, job.ppo.eval_size, job.seed))


def _audit(context: Context[RefinerJob]) -> Summary:
    job, verifier = context.job, Verifier(context.job.task)
    splits, models = _splits(job, verifier), Models(context, verifier)
    auditor, audited = RoundsAuditor(verifier, splits.eval, job.audit, job.seed), {}
    with models.critic(greedy(job)) as critic:
        for name in dict.fromkeys([*job.audit.baselines, "frozen" if job.generator else "loop"]):
            with open_generator(context, models, name) as write:
                audited[name] = auditor.audit_model(write, critic)
    asked, trained = (_as_shown(verifier, own) for own in (splits.eval, splits.train))
    return report_models(
        context, ["warmup", "critic", "loop"], audited, asked, replace(splits, train=trained)
    )


def _stages(job: RefinerJob) -> list[Stage[RefinerJob]]:
    """Only models on this machine can be shared among ranks."""
    first, frozen, made = ("data.train", "task", "held_out"), job.generator, job.critic_data
    is_served = bool(frozen and frozen.url)
    asked = [*([is_served] if made.tries else []), *([job.teacher.url] if job.teacher else [])]
    is_local = bool(asked) and not any(asked)
    reads = (*first, "critic_data", "teacher", "generator")
    stage = partial(Stage, dry_run=partial(_dry_run, job))
    stages = [
        stage(
            "critic_data",
            _critic_data,
            reads,
            not all(asked),
            is_local,
            inputs=partial(_inputs, job),
        ),
        stage("critic", _critic, ("critic",), settings=job.critic, by_content=("critic.model",)),
    ]
    if not frozen:
        stages.insert(0, stage("warmup", _warmup, (*first, "warmup"), settings=job.warmup))
        stages.append(stage("loop", _loop, ("loop",), settings=job.loop))
    if "ppo" in job.audit.baselines:
        stages.append(stage("ppo", _ppo, ("ppo",), settings=job.ppo))
    return [*stages, stage("audit", _audit, READS, distributed=not is_served)]


_STARTER = Path(__file__).with_name("refiner.yaml")
REFINER = Method(RefinerJob, _stages, _STARTER, ask, model_stage="loop", needs_own_audit=True)
