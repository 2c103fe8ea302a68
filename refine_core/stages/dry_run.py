"""A job's rows as its stages would tokenise them, with no weights loaded."""

import textwrap
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, TypeVar

from transformers import TrainerState

from refine_core.config.training import Online, Sft
from refine_core.data.layouts.problems import worked_answer
from refine_core.data.records import Conversation, Problem
from refine_core.data.sources import sample
from refine_core.errors import Faults, InputError, RefineError, excerpt
from refine_core.generation.chat import Chat
from refine_core.grading.confidence import mentions_confidence
from refine_core.models.labels import IGNORED, Labelled, continued
from refine_core.models.loading import ModelSpec, context_length
from refine_core.rollouts.calibration import as_asked
from refine_core.rollouts.reward_specs import RewardSpec
from refine_core.rollouts.rewards import Rollouts, WeightedRewards
from refine_core.rollouts.tools.toolbox import Toolbox

T = TypeVar("T")

SAMPLED_ROWS = 1000
_LONGEST_ROWS = 100
_SHOWN_CHARACTERS = 700
_WORRYING_SHARE = 0.5


class DryRun:
    """Each stage tells it of its rows. Stages that are not `open` are passed over."""

    def __init__(self, job: Any, spec: ModelSpec, chat: Chat, open: Sequence[str]) -> None:
        self.job, self.spec, self.chat, self.open = job, spec, chat, open
        self.context = context_length(spec.config)
        self.faults, self.lines, self.warnings = Faults(), list[str](), list[str]()
        self.tokens: dict[str, int] = {}
        """Of each training stage's longest sequence."""
        self.example = ""
        self.calls_rewards = False
        self.may_ask_servers = True
        """Not while one key could go to several."""

    def some(self, rows: Sequence[T]) -> list[T]:
        return sample(rows, SAMPLED_ROWS, self.job.seed)

    def require_causal(self, fix: str) -> None:
        if self.spec.is_seq2seq:
            raise InputError(f"model: {self.job.model} is an encoder-decoder model. {fix}")

    def require_plain(self) -> None:
        if {*self.open} - {"audit"}:
            self.chat.require_plain(self.job.method)

    def conversations(self, stage: str, rows: Sequence[Conversation], how: Sft) -> None:
        if stage not in self.open or not rows:
            return None
        limit, key = how.max_length, f"{stage}.max_length"
        tools = Toolbox.of(how).schemas

        def labelled(row: Conversation) -> list[Labelled]:
            return self.chat.labelled(row.messages, row.tools or tools)

        sequences = [s for row in self.some(rows) for s in labelled(row)]
        longest = _longest(rows, lambda row: sum(len(turn["content"]) for turn in row.messages))
        extremes = [s for row in longest for s in labelled(row)]
        kept = [
            (ids[:limit], labels[:limit])
            for ids, labels in sequences + extremes
            if (how.overlong == "truncate" or len(ids) <= limit) and {*labels[:limit]} != {IGNORED}
        ]
        lengths = [len(ids) for ids, _ in sequences]
        if not kept:
            cause = f"every row is too long to learn from. The longest has {max(lengths)} tokens"
            return self.faults.add(InputError(f"{stage}: {cause}; raise {key}, now {limit}."))
        fate = "truncated" if how.overlong == "truncate" else "dropped"
        self.share(stage, "rows", sum(n > limit for n in lengths), len(lengths), fate, key, limit)
        return self.sequences(stage, kept, f"Lower {key} to {self.context}.")

    def sequences(self, stage: str, rows: Sequence[Labelled], fix: str = "") -> None:
        """Rows as they are trained on."""
        if stage not in self.open or not rows:
            return
        self.tokens[stage] = longest = max(len(ids) for ids, _ in rows)
        self.lines.append(f"{stage}: the longest sequence has {longest:,} tokens")
        self.show(stage, rows[0])
        if longest > self.context and not self.spec.is_seq2seq:
            cause = f"a row has {longest} tokens, but the model reads at most {self.context}."
            self.faults.add(InputError(f"{stage}: {cause} {fix or 'Shorten the longest rows.'}"))

    def sampling(self, stage: str, problems: Sequence[Problem], how: Online) -> None:
        if stage not in self.open or not problems:
            return
        limit, key = how.max_completion_length, f"{stage}.max_completion_length"
        toolbox, problems = Toolbox.of(how), [as_asked(each, how) for each in problems]
        longest = self._longest_prompt("data.train", problems, lambda p: p.prompt, toolbox)
        result = toolbox.settings.max_tool_output // 3 if toolbox.settings.has_tools else 0
        self.tokens[stage] = min(self.context, longest + limit + result)
        self.lines.append(f"{stage}: the longest prompt has {longest:,} tokens")
        self._solutions(stage, problems, key, limit)
        reply = [*self.chat.encode("(what the model writes)"), self.chat.end_of_turn]
        prompt = self.chat.render(problems[0].prompt, tools=toolbox.shown_for(problems[0]))
        self.show(stage, continued(self.chat.encode(prompt), reply))

    def confidence_is_asked(self, stage: str, problems: Sequence[Problem]) -> None:
        texts = (str(turn["content"]) for each in self.some(problems) for turn in each.prompt)
        if stage in self.open and not any(map(mentions_confidence, texts)):
            self.warnings.append(
                f"{stage}: no prompt checked asks for a confidence, and the reward `calibration` "
                f"teaches none unless the model states one. Remove {stage}.ask_confidence: false, "
                "unless the model does so by itself."
            )

    def audit(self, problems: Sequence[Problem]) -> None:
        if "audit" in self.open:
            self._longest_prompt(
                "data.eval", problems, self.job.audit.prompt, Toolbox(self.job.audit)
            )
            self._solutions("audit", problems, "audit.max_tokens", self.job.audit.max_tokens)

    def rewards(
        self, problems: Sequence[Problem], specs: Sequence[RewardSpec], how: Online
    ) -> None:
        """Call the user's own functions once, on two made-up completions."""
        if not self.calls_rewards:
            return
        texts = [worked_answer(problems[0]) or "It is 1.", "I do not know."]
        started = Toolbox.of(how).start([problems[0]] * 2, range(2), self.job.seed)
        if fault := started[0].fault:
            raise InputError(f"For the row {excerpt(problems[0].id)}, {fault}")
        played = [each.answering(text) for each, text in zip(started, texts, strict=True)]
        if own := [spec for spec in specs if ":" in (spec.function or "")]:
            ids, state = [*map(self.chat.encode, texts)], TrainerState(max_steps=1)
            rewards = WeightedRewards(own)
            try:
                rewards.score(Rollouts([problems[0]] * 2, texts, ids, state, played))
            except RefineError as error:
                raise InputError(
                    f"{error}\nA reward gets lists, and each completion is a list of turns: "
                    "its text is completion[-1]['content']."
                ) from None

    def share(
        self, stage: str, what: str, count: int, total: int, fate: str, key: str, limit: int
    ) -> None:
        if stage in self.open:
            line = (
                f"{stage}: {count:,} of {total:,} {what} checked ({count / total:.1%}) would be "
                f"{fate} at {key}={limit}"
            )
            # A model's own answers may well be shorter than the solutions.
            is_grave = count > (_WORRYING_SHARE * total if what == "solutions" else 0)
            self.warnings += [f"{line}. Raise it, if memory allows."] * is_grave
            self.lines += [line] * (not is_grave)

    def _solutions(self, stage: str, problems: Sequence[Problem], key: str, limit: int) -> None:
        if worked := self.some([problem.solution for problem in problems if problem.solution]):
            long = sum(len(self.chat.encode(text)) >= limit for text in worked)
            self.share(stage, "solutions", long, len(worked), "cut off", key, limit)

    def _longest_prompt(
        self,
        key: str,
        problems: Sequence[Problem],
        prompt: Callable[[Problem], Any],
        toolbox: Toolbox,
    ) -> int:
        by_size = _longest(problems, lambda p: sum(len(turn["content"]) for turn in p.prompt))
        sizes = {
            p.id: len(self.chat.encode(self.chat.render(prompt(p), tools=toolbox.shown_for(p))))
            for p in (*by_size, *self.some(problems))
        }
        if long := [id_ for id_, size in sizes.items() if size >= self.context]:
            cause = (
                f"the prompt with id {excerpt(long[0])} has {sizes[long[0]]} tokens, but the "
                f"model reads at most {self.context}. Shorten or remove it"
            )
            more = f", and these: {excerpt(long[1:])}" if long[1:] else ""
            self.faults.add(InputError(f"{key}: {cause}{more}."))
        return max(sizes.values())

    def show(self, stage: str, row: Labelled) -> None:
        """The first one stays."""
        lines = [f"A row of {stage}, with its loss mask:"]
        for learnt, pairs in groupby(zip(*row, strict=True), lambda pair: pair[1] != IGNORED):
            text = self.chat.decode([token for token, _ in pairs]).removesuffix("\n")
            if len(text) > _SHOWN_CHARACTERS:
                text = f"{text[: _SHOWN_CHARACTERS // 2]} [...] {text[-_SHOWN_CHARACTERS // 2 :]}"
            mark = "     loss | " if learnt else "  no loss | "
            lines.append(textwrap.indent(text, mark, lambda _: True))
        self.example = self.example or "\n".join(lines)


def _longest(rows: Sequence[T], characters: Callable[[T], int]) -> list[T]:
    return sorted(rows, key=characters)[-_LONGEST_ROWS:] if len(rows) > SAMPLED_ROWS else []
