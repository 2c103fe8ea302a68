"""How a chat template writes tools, calls and results, and how a sampled call is read.

A template that knows no tools is given the Hermes form, which vLLM's `hermes` parser reads.
"""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any, Self

from jinja2 import TemplateError

from refine_core.data.layouts.turns import reasoning_of, with_reasoning
from refine_core.data.records import Message
from refine_core.errors import InputError
from refine_core.generation.reply_format import QUESTION, THINK_PREFILL
from refine_core.generation.tool_calls import Schema, UnreadableCallError, call_of, with_call_ids

_ARGUMENT, _RESULT, _PURPOSE = "ARGUMENTGOESHERE", "RESULTGOESHERE", "PURPOSEGOESHERE"
_PROBE: Schema = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": _PURPOSE,
        "parameters": {
            "type": "object",
            "properties": {"text": {"type": "string", "description": "Any."}},
            "required": ["text"],
        },
    },
}

# It turns tools, calls and results into the text of plain turns, for the template that follows it.
_AS_PLAIN_TURNS = r"""
{%- set plain = namespace(turns=[], results=[], tools=tools) -%}
{%- for turn in messages -%}
  {%- if turn['role'] == 'tool' -%}
    {%- set plain.results = plain.results
      + ['<tool_response>\n' ~ turn['content'] ~ '\n</tool_response>'] -%}
    {%- if loop.last or loop.nextitem['role'] != 'tool' -%}
      {%- set plain.turns = plain.turns
        + [{'role': 'user', 'content': plain.results | join('\n')}] -%}
      {%- set plain.results = [] -%}
    {%- endif -%}
  {%- elif turn['tool_calls'] or (plain.tools and loop.first) -%}
    {%- set text -%}
      {%- if plain.tools and loop.first -%}
        {{- 'You can call these tools:\n' -}}
        {%- for tool in plain.tools -%}
          {%- set own = tool['function'] or tool -%}
          {{- {'name': own['name'], 'description': own['description'] or '',
            'parameters': own['parameters'] or {} } | tojson ~ '\n' -}}
        {%- endfor -%}
        {{- 'Put a call, as JSON with "name" and "arguments", in <tool_call></tool_call>.\n\n' -}}
      {%- endif -%}
      {{- turn['content'] or '' -}}
      {%- for call in turn['tool_calls'] or [] -%}
        {{- '\n' if turn['content'] or not loop.first else '' -}}
        {%- set own = call['function'] or call -%}
        {{- '<tool_call>' ~ {'name': own['name'], 'arguments': own['arguments']} | tojson -}}
        {{- '</tool_call>' -}}
      {%- endfor -%}
    {%- endset -%}
    {%- set plain.turns = plain.turns + [{'role': turn['role'], 'content': text}] -%}
  {%- else -%}
    {%- set plain.turns = plain.turns + [turn] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = plain.turns -%}
{%- set tools = none -%}
{{- '' }}""".lstrip()


@dataclass(frozen=True)
class ToolFormat:
    tokenizer: Any
    stops: Collection[int]

    @classmethod
    def of(cls, tokenizer: Any, stops: Collection[int], first_template: Any) -> Self:
        """It adds to the tokenizer what that lacks, so an exported model has it in any server.

        `first_template` is the tokenizer's as it was loaded, by which TRL knows its family.
        """
        found = cls(tokenizer, stops)
        if not found._writes_tools():
            template = _AS_PLAIN_TURNS + tokenizer.get_chat_template()
            tokenizer.chat_template, tokenizer.response_template = template, None
        elif not found._reads_calls():
            from trl.chat_template_utils import add_response_schema

            with suppress(ValueError):
                known = add_response_schema(SimpleNamespace(chat_template=first_template))  # type: ignore[type-var]
                tokenizer.response_template = known.response_template
        if not found._reads_calls():
            tokenizer.response_template = found._hermes()
        if not (found._writes_tools() and found._reads_calls()):
            raise InputError(
                "chat_template: its tool calls cannot be read back, or do not end with a token at "
                "which the model stops. Give the tokenizer a `response_template`, and that token "
                "to the model's eos_token_id, or set chat_template to `chatml`."
            )
        return found

    def read(
        self, prompt: list[int], sampled: list[int], tools: Sequence[Schema]
    ) -> Message | None:
        """The turn, if it calls any tool."""
        # The parser would decode the whole episode, only to find where this turn begins.
        since = next((i for i in reversed(range(len(prompt))) if prompt[i] in self.stops), 0)
        try:
            parsed = self.tokenizer.parse_response(sampled, prefix=prompt[since:], tools=[*tools])
            given = [call["function"] for call in parsed.get("tool_calls") or ()]
            calls = [call_of(call["name"], call.get("arguments") or {}) for call in given]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise UnreadableCallError from None
        for own in (call["function"] for call in calls):
            if not (isinstance(own["name"], str) and isinstance(own["arguments"], dict)):
                raise UnreadableCallError
        if not calls:
            return None
        content = (parsed.get("content") or "").removesuffix(self._text(sampled[-1:])).strip()
        if reasoning := reasoning_of(parsed).strip():
            content = with_reasoning(content, reasoning)
        return {"role": "assistant", "content": content, "tool_calls": calls}

    def after_call(self, results: Sequence[Message]) -> list[int]:
        """The tokens between the end of a turn that calls and the model's next turn.

        They come from a made-up conversation, so the real one is never rendered again. A control
        token that a result spells out stays text.
        """
        turns = _exchange(results)
        ids = self._apply(turns, True, sanitize_control_tokens=True, return_dict=False)
        earlier = self._ends_before_call(tuple(result["name"] for result in results))
        return list(ids[self._ends_in(ids)[earlier] + 1 :])

    @cached_property
    def _ends_before_call(self) -> Callable[[tuple[str, ...]], int]:
        """By the names of the tools that a turn calls."""

        @lru_cache
        def count(names: tuple[str, ...]) -> int:
            before = self._render(_exchange([_result() | {"name": name} for name in names]), True)
            return len(self._ends_in(self._tokens(before.rpartition(_ARGUMENT)[0])))

        return count

    def split_call(self, written: str) -> tuple[str, int]:
        """A turn that calls, as the template wrote it: its text, and the token that ends it."""
        end = self._call_end()
        assert end is not None
        return written.partition(self._text([end]))[0], end

    def _call_end(self) -> int | None:
        text = self._render(_exchange([_result()]), True)
        between = self._tokens(text.partition(_ARGUMENT)[2].partition(_RESULT)[0])
        return next((token for token in between if token in self.stops), None)

    def _writes_tools(self) -> bool:
        try:
            text = self._render(_exchange([_result()]), True)
        except (TemplateError, TypeError):
            return False
        return all(mark in text for mark in (_PURPOSE, _ARGUMENT, _RESULT))

    def _reads_calls(self) -> bool:
        if not self.tokenizer.response_template or self._call_end() is None:
            return False
        question, call, _ = _exchange([_result()])
        prompt = THINK_PREFILL.sub("", self._render([question], True))
        whole = self._render([question, call], False)
        asked = prompt.rpartition(QUESTION["content"])[2]
        written = whole.rpartition(QUESTION["content"])[2].removeprefix(asked)
        text, end = self.split_call(written)
        with suppress(UnreadableCallError):
            turn = self.read(self._tokens(prompt), [*self._tokens(text), end], [_PROBE])
            return bool(turn and turn["tool_calls"] == [call_of("probe", {"text": _ARGUMENT})])
        return False

    def _hermes(self) -> dict[str, Any]:
        asked, asking = (
            self._render([QUESTION], prompts).rpartition(QUESTION["content"])[2]
            for prompts in (False, True)
        )
        ends = "|".join(re.escape(self._text([token])) for token in sorted(self.stops))
        call = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}
        return {
            "defaults": {"role": "assistant"},
            "start_anchor": THINK_PREFILL.sub("", asking.removeprefix(asked) or asking),
            "fields": {
                "reasoning_content": {"open": "<think>", "close": "</think>"},
                "tool_calls": call | {"transform": {"type": "function", "function": "{content}"}},
                "content": {"close_pattern": ends, "repeats": True, "join": "\n"},
            },
        }

    def _apply(self, turns: Sequence[Message], prompts: bool, **options: Any) -> Any:
        return self.tokenizer.apply_chat_template(
            with_call_ids(turns), tools=[_PROBE], add_generation_prompt=prompts, **options
        )

    def _render(self, turns: Sequence[Message], prompts: bool) -> str:
        return str(self._apply(turns, prompts, tokenize=False))

    def _ends_in(self, ids: Sequence[int]) -> list[int]:
        return [place for place, token in enumerate(ids) if token in self.stops]

    def _tokens(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def _text(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _result() -> Message:
    return {"role": "tool", "name": "probe", "content": _RESULT}


def _exchange(results: Sequence[Message]) -> list[Message]:
    calls = [call_of(result["name"], {"text": _ARGUMENT}) for result in results]
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
