"""A job's tools and environment, by TRL's contract, and what the model is told of each call."""

import asyncio
import inspect
import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

from refine_core.config.sections import Settings
from refine_core.config.tools import ToolUse
from refine_core.data.records import ENVIRONMENT_ROW, Message, Problem
from refine_core.errors import InputError, TransientError, excerpt, suggest
from refine_core.generation.tool_calls import Schema
from refine_core.rollouts.episode import Episode
from refine_core.rollouts.tools.calling import (
    Call,
    Caller,
    Outcome,
    Then,
    ToolTimeout,
    gather,
    seeded,
)
from refine_core.rollouts.tools.outages import is_outage
from refine_core.sandbox.run import require_sandbox, run_python
from refine_core.telemetry import life
from refine_core.user_code.functions import code_digest, is_own, load_named, located, name_of

_NO_TOOLS = ("reset", "get_reward")


class ToolError(Exception):
    """Its message is all that the model reads."""


async def python(code: str) -> str:
    """Run a Python program, and return what it prints. Nothing is kept between calls.

    Args:
        code: The whole program. It has the standard library, and no network.
    """
    result = await asyncio.to_thread(run_python, str(code))
    if result.error:
        raise ToolError(f"{result.error}\n{result.output}".strip())
    return result.output


def check_tools(settings: ToolUse, key: str) -> str:
    """Load `tools` or `environment`, and return the hashes of their files."""
    if key == "environment":
        load_named(str(settings.environment), key)
        return code_digest([str(settings.environment)])
    _ = [*map(_load_tool, settings.tools)]
    return code_digest(settings.tools)


def _load_tool(spec: str) -> Callable[..., Any]:
    tool: Callable[..., Any] = load_named(spec, "tool") if is_own(spec) else python
    return tool


class Toolbox:
    """As in TRL, environments are made once and reset often, one for each running episode."""

    def __init__(self, settings: ToolUse, check_stop: Callable[[], None] = lambda: None) -> None:
        self.settings, self.caller = settings, Caller(settings.tool_timeout, check_stop)
        self._functions = [*map(_load_tool, settings.tools)]
        self.environments = [self._new_environment()] if settings.environment else []
        self._pools = {0: self.environments}
        kind = type(self.environments[0]) if self.environments else object
        self._methods = [
            name
            for name, _ in inspect.getmembers(kind, inspect.isfunction)
            if name not in _NO_TOOLS and not name.startswith("_")
        ]
        self.reward_name = kind.__name__ if hasattr(kind, "get_reward") else None
        """What the environment's own reward is logged as, if it has one."""
        named = zip(self._functions, settings.tools, strict=True)
        self._names = [getattr(f, "__name__", name_of(spec)) for f, spec in named] + self._methods
        if twice := [name for name in self._names if self._names.count(name) > 1]:
            raise InputError(f"The job has two tools named {twice[0]!r}. Rename one.")

    @classmethod
    def of(cls, settings: Settings, check_stop: Callable[[], None] = lambda: None) -> Self:
        """It is empty for a section that takes no tools."""
        return cls(settings if isinstance(settings, ToolUse) else ToolUse(), check_stop)

    @cached_property
    def schemas(self) -> list[Schema]:
        if not self._names:
            return []
        from transformers.utils.chat_template_utils import get_json_schema

        found = []
        for name, tool in self._tools_of(next(iter(self.environments), None)).items():
            try:
                found.append(get_json_schema(tool))
                # The API has no such key, so a served model would get another prompt than it knows.
                found[-1]["function"].pop("return", None)
            except Exception as error:  # The library has no common base class for its errors.
                raise InputError(
                    f"The tool {name} cannot be described to the model: {error}\n"
                    "Give each argument a type, and a line under `Args:` in its docstring. Start "
                    "the name of an environment's method with _ if it is no tool."
                ) from None
        return found

    def shown_for(self, problem: Problem) -> list[Schema]:
        """Without tools of the job's, a row's own are shown. Their calls are read, and not run."""
        return self.schemas if self.settings.has_tools else problem.tools

    def start(
        self, problems: Sequence[Problem], numbers: Sequence[int], seed: int
    ) -> list[Episode]:
        return self.caller.wait_for(partial(self.reset, problems, numbers, seed, 0))

    def reset(
        self,
        problems: Sequence[Problem],
        numbers: Sequence[int],
        seed: int,
        pool: int,
        then: Then[list[Episode]],
    ) -> None:
        """The episodes of one problem get the same random numbers, and so the same task.

        They take over the environments of the last episodes that were started in that `pool`.
        """
        episodes = [
            Episode(p, n, self.shown_for(p)) for p, n in zip(problems, numbers, strict=True)
        ]
        if not self.settings.environment:
            return then(episodes)
        environments = self._pools.setdefault(pool, [])
        environments += [self._new_environment() for _ in episodes[len(environments) :]]
        calls = []
        for episode, environment in zip(episodes, environments, strict=False):
            episode.environment, problem = environment, episode.problem
            reset = partial(environment.reset, **_row_for(environment.reset, problem))
            calls.append(Call("reset", partial(seeded, f"{seed}/{problem.id}", reset)))

        def note(outcomes: list[Outcome]) -> None:
            for episode, outcome in zip(episodes, outcomes, strict=True):
                if self._went_well(episode, outcome, "reset") and outcome.value is not None:
                    question = episode.problem.question + _text_of(outcome.value)
                    episode.problem = replace(episode.problem, question=question)
                if not (episode.fault or episode.problem.question or episode.problem.context):
                    row = excerpt(episode.problem.id)
                    episode.fault = f"the row {row} has no prompt, and `reset` returned none"
            then(episodes)

        return self.caller.start_all(calls, note)

    def answer(self, episode: Episode, seed: int, then: Then[list[Message]]) -> None:
        """Start the calls of its last turn, which run in their order. `then` gets the results."""
        results: list[Message] = []

        def go_on() -> None:
            if (place := len(results)) == len(episode.calls) or episode.fault:
                return then(results)
            call = self._prepare(episode, episode.calls[place], f"{seed}/{episode.number}/{place}")
            return self.caller.start(call, partial(note, call.name))

        def note(name: str, outcome: Outcome) -> None:
            results.append(self._result(episode, name, outcome))
            go_on()

        go_on()

    def answer_calls(self, episodes: Sequence[Episode], seed: int) -> list[list[Message]]:
        """Wait for the results of each one's last turn."""
        starts = [partial(self.answer, episode, seed) for episode in episodes]
        return self.caller.wait_for(partial(gather, starts))

    def add_rewards(self, episodes: Sequence[Episode]) -> None:
        self.caller.wait_for(partial(self.ask_rewards, episodes))

    def ask_rewards(self, episodes: Sequence[Episode], then: Then[Sequence[Episode]]) -> None:
        playing = [each for each in episodes if self.reward_name and not each.fault]

        def note(outcomes: list[Outcome]) -> None:
            for episode, outcome in zip(playing, outcomes, strict=True):
                if self._went_well(episode, outcome, "get_reward") and outcome.value is not None:
                    episode.earned = self._reward_in(outcome.value)
            then(episodes)

        self.caller.start_all([Call("get_reward", e.environment.get_reward) for e in playing], note)

    def _reward_in(self, value: Any) -> float | None:
        try:
            reward = float(value)
        except (TypeError, ValueError):
            raise InputError(
                f"{self.reward_name}.get_reward returned {excerpt(value)}. "
                "Return one number, or None."
            ) from None
        return reward if math.isfinite(reward) else None

    def _new_environment(self) -> Any:
        factory = load_named(spec := str(self.settings.environment), "environment")
        try:
            environment = factory()
        except Exception as error:
            kind = TransientError if is_outage(error) else InputError
            raise kind(f"Cannot make the environment {spec}: {located(error)}") from None
        life.mark()
        if not callable(getattr(environment, "reset", None)):
            raise InputError(f"The environment {spec} needs a method `reset(self, **row)`. Add it.")
        return environment

    def _tools_of(self, environment: Any) -> dict[str, Callable[..., Any]]:
        methods = [getattr(environment, name) for name in self._methods]
        return dict(zip(self._names, [*self._functions, *methods], strict=True))

    def _prepare(self, episode: Episode, call: Message | None, seed: str) -> Call:
        tools = self._tools_of(episode.environment)
        if call is None:
            return Call("unknown", partial(_refuse, "the call cannot be read. Write it again."))
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if name not in tools:
            known = suggest(name[:100], tools)
            return Call("unknown", partial(_refuse, f"there is no tool {excerpt(name)}. {known}"))
        if tools[name] is python:
            require_sandbox()  # Its lack is no error for the model to read.
        # A tool may change what it is given, and the episode keeps what the model wrote.
        run = partial(tools[name], **deepcopy(arguments))
        return Call(name, partial(seeded, seed, run), is_limited=tools[name] is not python)

    def _result(self, episode: Episode, name: str, outcome: Outcome) -> Message:
        error, most = outcome.error, self.settings.max_tool_output
        if error and is_outage(error):
            episode.fault = f"the tool {name} could not do its work: {_said(error)}"
        text = f"Error: {_said(error)}" if error else _text_of(outcome.value)
        if is_flood := len(text) > most:
            said = f"\n[Error: the output is too long. {len(text) - most:,} characters are cut.]\n"
            text = text[: most // 2] + said + text[len(text) - (most - most // 2) :]
        episode.tool_calls += 1
        episode.tool_errors += bool(error or is_flood)
        episode.tool_seconds += outcome.seconds
        return {"role": "tool", "name": name, "content": text.encode(errors="replace").decode()}

    def _went_well(self, episode: Episode, outcome: Outcome, method: str) -> bool:
        episode.tool_seconds += outcome.seconds
        if error := outcome.error:
            cause = _said(error) if isinstance(error, ToolTimeout) else located(error)
            episode.fault = f"the environment's {method} failed: {cause}"
        return not error


def _refuse(cause: str) -> None:
    raise ToolError(cause)


def _row_for(reset: Callable[..., Any], problem: Problem) -> dict[str, Any]:
    row = {"prompt": problem.prompt} | deepcopy({**problem.columns})
    row.pop(ENVIRONMENT_ROW, None)
    parameters = inspect.signature(reset).parameters
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in row.items() if takes_all or name in parameters}


def _text_of(value: Any) -> str:
    """TRL also takes a list of content blocks."""
    is_list = isinstance(value, list) and value and all(isinstance(x, dict) for x in value)
    kinds = {str(block.get("type")) for block in value} if is_list else set()
    if "image" in kinds and any("image" in block for block in value):
        raise InputError("A tool or `reset` returned an image. Refine trains on text alone.")
    if kinds == {"text"}:
        return "".join(str(block.get("text", "")) for block in value)
    try:
        return str(value)
    except Exception as error:  # As for a number of a million digits.
        return f"Error: {_said(error)}"


def _said(error: BaseException) -> str:
    is_ours = isinstance(error, ToolError | ToolTimeout)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"
