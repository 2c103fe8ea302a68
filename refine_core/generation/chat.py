"""Conversations as tokens, and sampled tokens as replies, in the form of a chat template.

A template renders only prompts here. A reply is appended in the template's `ReplyFormat`, because
many templates strip the reasoning from a finished turn, and some write `<think>` into the prompt.
"""

import json
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from refine_core.data.records import WEIGHT, Message
from refine_core.errors import InputError, excerpt
from refine_core.generation.reply_format import ANSWER, QUESTION, THINK_PREFILL, ReplyFormat
from refine_core.generation.tool_calls import Schema, with_call_ids
from refine_core.generation.tool_format import ToolFormat
from refine_core.models.labels import IGNORED

_CONTEXT_CHARACTERS = 64


class Chat:
    """Wraps a tokenizer that has a chat template.

    `stops` are the tokens at which the model's generation config stops, and `embeddings` is how
    many tokens the model has, which may be fewer than its tokenizer has.
    """

    def __init__(
        self, tokenizer: Any, stops: Collection[int] = (), embeddings: int | None = None
    ) -> None:
        self.tokenizer, self.embeddings = tokenizer, embeddings or len(tokenizer)
        self._stops = {*stops, tokenizer.eos_token_id}
        self._first_template = tokenizer.chat_template
        self.end_of_turn = self._find_end_of_turn()
        self.format = self._find_format()

    def render(
        self,
        messages: Sequence[Message],
        thinking: bool | None = None,
        tools: Sequence[Schema] = (),
    ) -> str:
        """Return the text after which the assistant answers, or goes on with a last turn."""
        if messages[-1]["role"] == "assistant":
            prompt = self.render(messages[:-1], thinking, tools)
            return self.format.begin(prompt, messages[-1]["content"])
        switch = {} if thinking is None else {"enable_thinking": thinking}
        return self._render(messages, True, tools, **switch)

    @cached_property
    def tool_format(self) -> ToolFormat:
        """Its first use teaches tools to a template that has none."""
        stops = {*self._stops, self.end_of_turn} - {None}
        return ToolFormat.of(self.tokenizer, stops, self._first_template)

    def encode(self, text: str) -> list[int]:
        return self._embedded(self._tokens(text))

    def opening(self) -> list[int]:
        """The start token, if the tokenizer puts one before a text."""
        start = self.tokenizer.bos_token_id
        return self._embedded([start] if self.tokenizer(".").input_ids[0] == start else [])

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are kept, since `</think>` is one in some vocabularies."""
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def reply(self, prompt: str, ids: Sequence[int]) -> str:
        """Decode a completion. Its reasoning is a think block, even if the prompt opened it."""
        return self.format.read(prompt, self.decode(ids))

    def labelled(
        self, messages: Sequence[Message], tools: Sequence[Schema] = ()
    ) -> list[tuple[list[int], list[int]]]:
        """Return token ids and labels that train each reply on the prompt it would really get.

        That is one sequence, unless the template rewrites earlier turns: then a reply whose
        prompt no longer continues the text so far starts a sequence of its own. A reply
        with a `weight` of 0 is only part of the later prompts.
        """
        sequences: list[tuple[list[int], list[int]]] = []
        so_far = ""
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or message.get(WEIGHT) == 0:
                continue
            prompt, end = self.render(messages[:index], tools=tools), self.end_of_turn
            if message.get("tool_calls"):
                prompt, reply, end = self._write_call(prompt, messages[: index + 1], tools)
            else:
                prompt, reply = self.format.write(prompt, message["content"])
            if not (sequences and prompt.startswith(so_far)):
                sequences.append(([], []))
                so_far = ""
            context = self._encode_after(so_far, prompt.removeprefix(so_far))
            target = [*self._encode_after(prompt, reply), end]
            ids, labels = sequences[-1]
            ids += context + target
            labels += [IGNORED] * len(context) + target
            so_far = prompt + reply + self.tokenizer.decode([end])
        return sequences

    def require_trainable(self) -> None:
        """Raise unless the model can write a whole reply, and stop after it."""
        ends = [self.end_of_turn, self.tokenizer.eos_token_id]
        self._embedded([token for token in ends if token is not None])
        inside = self.encode(self.format.opening + "".join(self.format.marks or ()))
        if stops := [token for token in inside if token in (*self._stops, self.end_of_turn)]:
            raise InputError(
                f"chat_template: it writes {excerpt(self.decode(stops[:1]))} within a reply, but "
                "the model stops at that token. Take it out of the model's eos_token_id, or set "
                "chat_template to `chatml`."
            )

    def require_plain(self, method: str) -> None:
        """For a method that puts its own tokens right after the prompt."""
        prompt, opening, closing = self.render([QUESTION]), self.format.opening, self.format.closing
        self.format.write(prompt, "A")  # It raises for a template that cannot be trained at all.
        # To SentencePiece, a text after a space is the same as that text alone.
        is_opened = opening and self._encode_after(prompt, f"{opening}A") != self.encode("A")
        if is_opened or closing.strip():
            form = excerpt(f"{opening}ANSWER{closing}")
            raise InputError(
                f"chat_template: it writes a reply as {form}, but `method: {method}` needs plain "
                "text after the prompt. Use another model, or set chat_template to `chatml`."
            )

    def drop_think_prefill(self) -> None:
        """Make the template leave the whole reply to the model, as a six-block trace needs."""
        for thinking in (None, True, False):
            prompt = self.render([QUESTION], thinking)
            found = THINK_PREFILL.search(prompt)
            if (prefill := found[0] if found else self.format.prefill) and prompt.endswith(prefill):
                self._replace_end("add_generation_prompt", prefill, "")

    def add_end_token(self) -> None:
        """Make the template end a last reply with the token that training ends it with.

        Sampling stops only at a token, so that takes the place of an ending in plain text.
        """
        if self.end_of_turn not in self._tokens(ending := self._ending()):
            is_finished = "not add_generation_prompt and messages[-1]['role'] == 'assistant'"
            self._replace_end(is_finished, ending, self.decode([self.end_of_turn]))

    @property
    def template(self) -> str:
        """The default one. A tokenizer may have others, as for tools, which stay as they are."""
        return str(self.tokenizer.get_chat_template())

    @template.setter
    def template(self, text: str) -> None:
        own = self.tokenizer.chat_template
        self.tokenizer.chat_template = own | {"default": text} if isinstance(own, dict) else text
        self.format = self._find_format()

    def _replace_end(self, condition: str, old: str, new: str) -> None:
        """The change is to the template itself, so an exported model has it in any server."""
        original, kept = self.template.removesuffix("\n"), f"whole_prompt[:{-len(old) or ''}]"
        old, new = (json.dumps(text, ensure_ascii=False) for text in (old, new))
        self.template = (
            f"{{% set whole_prompt %}}{{{{ '' }}}}{original}{{{{ '' }}}}{{% endset %}}"
            f"{{% if {condition} and whole_prompt.endswith({old}) %}}{{{{ {kept} + {new} }}}}"
            "{% else %}{{ whole_prompt }}{% endif %}"
        )

    def _write_call(
        self, prompt: str, messages: Sequence[Message], tools: Sequence[Schema]
    ) -> tuple[str, str, int]:
        """Return the prompt, the text of the last turn, which calls tools, and its end token."""
        whole = self._render(messages, False, tools)
        bare = THINK_PREFILL.sub("", prompt.removesuffix(self.format.prefill))
        if not whole.startswith(bare):
            raise InputError(
                "chat_template: it asks for a tool call with other text than it puts before a "
                "finished one, so calls cannot be trained. Set chat_template to `chatml`."
            )
        prompt = prompt if whole.startswith(prompt) else bare
        return prompt, *self.tool_format.split_call(whole.removeprefix(prompt))

    def _render(
        self, messages: Sequence[Message], prompts: bool, tools: Sequence[Schema], **options: Any
    ) -> str:
        turns = [*map(self.format.turn, messages)]
        if tools or any(turn.get("tool_calls") for turn in turns):
            _ = self.tool_format
            turns, options = with_call_ids(turns), options | {"tools": [*tools] or None}
        return self._apply(turns, prompts, **options)

    def _apply(self, turns: Sequence[Message], prompts: bool, **options: Any) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    list(turns), tokenize=False, add_generation_prompt=prompts, **options
                )
            )
        except (TemplateError, TypeError) as error:
            raise InputError(
                f"The chat template cannot render a conversation: {error}. "
                "Change the data's turns, or set chat_template."
            ) from None

    def _tokens(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def _embedded(self, ids: list[int]) -> list[int]:
        if (token := max(ids, default=0)) >= self.embeddings:
            raise InputError(
                f"model: its tokenizer has {excerpt(self.decode([token]))} as token {token}, but "
                f"the model has only {self.embeddings} embeddings. Call resize_token_embeddings "
                "and save the model again, or keep that token out of the template and the data."
            )
        return ids

    def _encode_after(self, before: str, text: str) -> list[int]:
        """SentencePiece would put a space before a text that is encoded alone."""
        before = before[-_CONTEXT_CHARACTERS:]
        start, whole = self._tokens(before), self._tokens(before + text)
        is_split = whole[: len(start)] == start
        return self._embedded(whole[len(start) :]) if is_split else self.encode(text)

    def _ending(self, *later: Message) -> str:
        """What the template writes after a reply."""
        return self._apply([QUESTION, ANSWER, *later], False).partition(ANSWER["content"])[2]

    def _find_end_of_turn(self) -> int:
        """The first token after a reply at which the model stops, or else that is special.

        Some templates have none, and their models stop at the token that opens the next turn.
        """
        after, added = self._tokens(self._ending()), self.tokenizer.added_tokens_decoder
        stops = [t for t in after or self._tokens(self._ending(QUESTION))[:1] if t in self._stops]
        special = [t for t in after if t in added and added[t].content.strip()]
        if (end := [*stops, *special, self.tokenizer.eos_token_id][0]) is None:
            raise InputError("The model's tokenizer has no end token. Use a language model.")
        return int(end)

    def _find_format(self) -> ReplyFormat:
        return ReplyFormat.of(self.template, self._apply, self.decode([self.end_of_turn]))


class Seq2SeqChat(Chat):
    """For an encoder-decoder model, whose encoder reads a prompt up to its last end token.

    Without a template, a prompt is the text of its turns. The decoder writes a reply by itself, so
    a template has no say in its form.
    """

    def add_end_token(self) -> None:
        """Every text of the encoder's has one."""

    @cached_property
    def tool_format(self) -> ToolFormat:
        raise InputError("model: an encoder-decoder model cannot call tools. Use a causal one.")

    def _apply(self, turns: Sequence[Message], prompts: bool, **options: Any) -> str:
        if self.tokenizer.chat_template:
            text = super()._apply(turns, prompts, **options)
        else:
            contents = (turn["content"].strip() for turn in turns)
            text = (self.tokenizer.bos_token or "") + "\n\n".join(contents)
        end: str = self.tokenizer.eos_token or ""
        return text.removesuffix(end) + end

    def _encode_after(self, before: str, text: str) -> list[int]:
        return self.encode(text)

    def _find_format(self) -> ReplyFormat:
        return ReplyFormat()
