"""Conversations as tokens, whatever the chat template does to `<think>`.

A template renders only prompts here. Replies are appended as they are, because many templates
strip the reasoning from a finished turn, and some write `<think>` into the prompt.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from refine_core.data.records import Message
from refine_core.errors import InputError

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
IGNORED = -100

_OPEN_THINK = re.compile(r"<think>\s*\Z")
_ANY_THINK = re.compile(r"<think>\s*(?:</think>\s*)?\Z")
_PROBE: list[Message] = [{"role": "user", "content": "Hello"}]
_MARKER = "REPLYGOESHERE"


class Chat:
    """Wraps a tokenizer that has a chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.end_of_turn = self._find_end_of_turn()

    def render(self, messages: Sequence[Message], thinking: bool | None = None) -> str:
        """Return the text after which the assistant answers, or goes on with a last turn."""
        if messages[-1]["role"] == "assistant":
            prompt, begun = self.render(messages[:-1], thinking), str(messages[-1]["content"])
            return (_ANY_THINK.sub("", prompt) if begun.startswith("<think>") else prompt) + begun
        switch = {} if thinking is None else {"enable_thinking": thinking}
        return self._apply(messages, add_generation_prompt=True, **switch)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def opening(self) -> list[int]:
        """The start token, if the tokenizer puts one before a text."""
        start = self.tokenizer.bos_token_id
        return [start] if self.tokenizer(".").input_ids[0] == start else []

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are kept, since `</think>` is one in some vocabularies."""
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def reply(self, prompt: str, ids: Sequence[int]) -> str:
        """Decode a completion, with the `<think>` that the prompt opened put back in front."""
        opened = _OPEN_THINK.search(prompt)
        return f"{opened[0] if opened else ''}{self.decode(ids)}"

    def labelled(self, messages: Sequence[Message]) -> list[tuple[list[int], list[int]]]:
        """Return token ids and labels that train each reply on the prompt it would really get.

        That is one sequence, unless the template rewrites earlier turns: then a reply whose
        prompt no longer continues the text so far starts a sequence of its own. A reply
        with a `weight` of 0 is only part of the later prompts.
        """
        sequences: list[tuple[list[int], list[int]]] = []
        so_far = ""
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            prompt, reply = _join(self.render(messages[:index]), message["content"])
            if not (sequences and prompt.startswith(so_far)):
                sequences.append(([], []))
                so_far = ""
            context = self.encode(prompt.removeprefix(so_far))
            target = [*self.encode(reply), self.end_of_turn]
            ids, labels = sequences[-1]
            ids += context + target
            labels += [IGNORED] * len(context) + target
            so_far = prompt + reply + self.tokenizer.decode([self.end_of_turn])
        return sequences

    def drop_think_prefill(self) -> None:
        """Make the template leave the whole reply to the model, as a six-block trace needs.

        The change is to the template itself, so an exported model has it in any server.
        """
        for thinking in (None, True, False):
            if prefill := _ANY_THINK.search(self.render(_PROBE, thinking)):
                original, text = self.template.removesuffix("\n"), json.dumps(prefill[0])
                self.template = (
                    f"{{% set whole_prompt %}}{{{{ '' }}}}{original}{{{{ '' }}}}{{% endset %}}"
                    f"{{% if add_generation_prompt and whole_prompt.endswith({text}) %}}"
                    f"{{{{ whole_prompt[:-{len(prefill[0])}] }}}}"
                    "{% else %}{{ whole_prompt }}{% endif %}"
                )

    @property
    def template(self) -> str:
        """The default one. A tokenizer may have others, as for tools, which stay as they are."""
        return str(self.tokenizer.get_chat_template())

    @template.setter
    def template(self, text: str) -> None:
        own = self.tokenizer.chat_template
        self.tokenizer.chat_template = own | {"default": text} if isinstance(own, dict) else text

    def _apply(self, messages: Sequence[Message], **options: bool) -> str:
        turns = [{"role": turn["role"], "content": turn["content"]} for turn in messages]
        try:
            return str(self.tokenizer.apply_chat_template(turns, tokenize=False, **options))
        except TemplateError as error:
            raise InputError(
                f"The chat template cannot render a conversation: {error}. "
                "Change the data's turns, or set chat_template."
            ) from None

    def _find_end_of_turn(self) -> int:
        """The special token that the template puts right after a reply, or else EOS."""
        finished = self._apply([*_PROBE, {"role": "assistant", "content": _MARKER}])
        after = self.encode(finished.partition(_MARKER)[2].lstrip())
        added = self.tokenizer.added_tokens_decoder
        if after and after[0] in added:
            return after[0]
        if self.tokenizer.eos_token_id is None:
            raise InputError("The model's tokenizer has no end token. Use a language model.")
        return int(self.tokenizer.eos_token_id)


class Seq2SeqChat(Chat):
    """For an encoder-decoder model, whose encoder reads a prompt up to its last end token.

    Without a template, a prompt is the text of its turns.
    """

    def _apply(self, messages: Sequence[Message], **options: bool) -> str:
        if self.tokenizer.chat_template:
            text = super()._apply(messages, **options)
        else:
            turns = (message["content"].strip() for message in messages)
            text = (self.tokenizer.bos_token or "") + "\n\n".join(turns)
        end: str = self.tokenizer.eos_token or ""
        return text.removesuffix(end) + end


def _join(prompt: str, reply: str) -> tuple[str, str]:
    """Fit a reply to its prompt, so that the two hold exactly one think block between them."""
    thinks = "</think>" in reply
    if _OPEN_THINK.search(prompt):
        if thinks:
            return prompt, reply.lstrip().removeprefix("<think>").lstrip("\n")
        return prompt, f"</think>\n\n{reply}"
    if thinks and "<think>" not in reply:
        reply = f"<think>\n{reply}"
    return _ANY_THINK.sub("", prompt) if thinks else prompt, reply
