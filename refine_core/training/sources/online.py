"""What the batch sources that sample share: the collector, the checks on rewards, evaluation."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from transformers import TrainerState

from refine_core.config.training import Online
from refine_core.data.records import Problem
from refine_core.errors import TransientError
from refine_core.generation.decoding import room
from refine_core.generation.generator import Sampling
from refine_core.rollouts.calibration import STATED_RATIO, as_asked
from refine_core.rollouts.collector import EVALUATION, Collected, RolloutCollector
from refine_core.rollouts.engines import open_engine
from refine_core.rollouts.overlong import penalized
from refine_core.rollouts.reward_watch import RewardWatch
from refine_core.rollouts.rewards import Reward, Rollouts
from refine_core.rollouts.tools.toolbox import Toolbox
from refine_core.training.evaluation import Evaluation
from refine_core.training.logs.history import lines_in
from refine_core.training.setup import Setup
from refine_core.training.sources.base import BatchSource, R
from refine_core.training.sources.signal_watch import SignalWatch

logger = logging.getLogger(__name__)

_CLIPPED_SHARE = 0.5
_STATE = "rollouts.json"


class OnlineSource(BatchSource[R]):
    """Make it once the setup has its model."""

    def __init__(
        self,
        setup: Setup,
        how: Online,
        problems: Sequence[Problem],
        held: Sequence[Problem],
        reward: Reward,
        min_tokens: int = 0,
        reward_runs_policy: bool = False,
    ) -> None:
        self.setup, self.problems, self.held = setup, problems, held
        stage, chat, seed = setup.context.stage, setup.chat, setup.context.job.seed
        toolbox = Toolbox.of(how, setup.rank_group.raise_if_stopping)
        use, asked = toolbox.settings, partial(as_asked, how=how)
        # It fails now, and not hours in, if a prompt leaves no room for an answer.
        every = map(asked, (*problems, *held))
        prompts = (chat.render(p.prompt, tools=toolbox.shown_for(p)) for p in every)
        longest = max(len(chat.encode(prompt)) for prompt in prompts)
        # A character of a result is seldom more than a token. One more result is `reset`'s.
        results = use.max_turns * use.max_tool_output if use.has_tools else 0
        longest += min(how.max_completion_length + results, room(setup.model.config, longest))
        engine = open_engine(setup.backend, chat, how, stage, longest, setup.drafts)
        sampling = Sampling(
            how.max_completion_length, how.temperature, seed=seed, min_tokens=min_tokens
        )
        paid = penalized(reward, how)
        self.collector = RolloutCollector(
            setup.backend, engine, sampling, paid, toolbox, asked, reward_runs_policy
        )
        self._reward_watch = RewardWatch(setup.context, chat, setup.rank_group, reward, problems)
        self._warnings, self._tokens_seen = Counter[str](), 0
        self.signal_watch = SignalWatch(stage, how)

    def state(self, step: int) -> TrainerState:
        """The rewards' `trainer_state`. All of a stage's steps are one epoch."""
        ranks = self.setup.context.ranks
        return TrainerState(
            epoch=step / self.steps,
            global_step=step,
            max_steps=self.steps,
            num_train_epochs=1,
            num_input_tokens_seen=self._tokens_seen,
            is_local_process_zero=ranks.local == 0,
            is_world_process_zero=ranks.leads,
        )

    def sample(self, problems: Sequence[Problem], step: int) -> Collected:
        return self.collector.collect(problems, step + 1, self.state(step))

    def collect(self, problems: Sequence[Problem], step: int) -> Collected:
        """Sample and score a step's trajectories, and warn of what keeps them from teaching."""
        collected, state = self.sample(problems, step), self.state(step)
        every = collected.trajectories
        self._watch_faults([each.fault for each in every])
        given = Rollouts.of([each for each in collected.episodes if not each.fault], state)
        self._reward_watch.observe(given, [each.rewards for each in every])
        self._tokens_seen += sum(len(each.token_ids) for each in every)
        if (clipped := sum(each.is_truncated for each in every) / len(every)) >= _CLIPPED_SHARE:
            key = f"{self.setup.context.stage}.max_completion_length"
            self.warn(
                "clipped",
                f"{clipped:.0%} of the completions were cut off. "
                f"Raise {key}, now {self.collector.sampling.max_tokens}.",
            )
        if unscored := sum(each.reward is None and not each.fault for each in every):
            self.warn("unscored", f"{unscored} completions are unscored, and get no advantage.")
        if collected.logged.get(STATED_RATIO) == 0:
            self.warn(
                "unstated",
                "no completion of a step stated a confidence, so it taught no calibration. Ask "
                "for one in the prompts, or first run SFT on replies that state one.",
            )
        return collected

    def sample_held_out(self, step: int) -> Collected:
        return self.collector.collect(self.held, EVALUATION, self.state(step))

    def evaluate(self, step: int) -> Evaluation:
        collected = self.sample_held_out(step)
        shown = [
            {"id": each.problem.id, "question": each.problem.question, "gold": each.problem.gold}
            | {"response": each.text, "reward": each.reward}
            | ({"turns": each.turns} if self.collector.toolbox.settings.has_tools else {})
            for each in collected.trajectories[: self.setup.settings.eval_samples]
        ]
        return Evaluation(collected.means(), shown)

    def _watch_faults(self, faults: Sequence[str | None]) -> None:
        """An outage must not use up the steps."""
        if not (found := [*filter(None, faults)]):
            return
        if len(found) == len(faults):
            raise TransientError(
                f"{self.setup.context.stage}: no episode of a step could be scored, as "
                f"{found[0]}\nMend that, then run again to resume."
            )
        self.warn("fault", f"{len(found)} episodes are unscored, as {found[0]}")

    def warn(self, kind: str, message: str) -> None:
        """Repeat a warning ever more rarely."""
        self._warnings[kind] += 1
        if self._warnings[kind] in (1, 10, 100, 1000):
            logger.warning(f"{self.setup.context.stage}: {message}")

    def finish(self) -> None:
        self._reward_watch.finish()
        self.signal_watch.finish()

    def close(self) -> None:
        """Give up the episodes that are still open."""
        self.collector.toolbox.caller.close()

    def save(self, folder: Path) -> None:
        if self.setup.context.ranks.leads:
            (folder / _STATE).write_text(json.dumps({"num_input_tokens_seen": self._tokens_seen}))
            self.signal_watch.save(folder)

    def load(self, folder: Path) -> None:
        self._reward_watch.resume(lines_in(folder))
        self.signal_watch.load(folder)
        # Format 1 has the count in the state of transformers' trainer.
        path = folder / _STATE if (folder / _STATE).exists() else folder / "trainer_state.json"
        self._tokens_seen = json.loads(path.read_bytes())["num_input_tokens_seen"]
