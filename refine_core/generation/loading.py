"""Loading a model's tokenizer and chat template."""

from typing import Any

from transformers import AutoTokenizer

from refine_core.data.formats.readers import read_text
from refine_core.errors import InputError
from refine_core.generation.chat import Chat, Seq2SeqChat
from refine_core.models import tiny
from refine_core.models.loading import ModelSpec, end_tokens, generation_config_of, loading
from refine_core.models.names import CHATML, TINY, TINY_SEQ2SEQ


def load_chat(spec: ModelSpec) -> Chat:
    tokenizer: Any
    with loading(spec) as location:
        if spec.name in TINY:
            tokenizer = tiny.tokenizer(None if spec.name == TINY_SEQ2SEQ else CHATML)
        else:
            tokenizer = AutoTokenizer.from_pretrained(
                location, trust_remote_code=spec.trust_remote_code
            )
    if spec.chat_template == "chatml":
        tokenizer.chat_template = CHATML
    elif spec.chat_template:
        tokenizer.chat_template = read_text(spec.chat_template)
    if not (spec.is_seq2seq or tokenizer.chat_template):
        raise InputError(
            f"{spec.name} has no chat template. Use its instruction-tuned version, "
            "or train it in a job that sets `chat_template: chatml`."
        )
    embeddings, stops = len(tokenizer), []
    if spec.name not in TINY:
        embeddings = getattr(spec.config.get_text_config(), "vocab_size", None) or embeddings
        stops = end_tokens(generation_config_of(spec))
    # A trainer would pad with it, and write it into a config with which the model does not load.
    if tokenizer.pad_token is None or tokenizer.pad_token_id >= embeddings:
        tokenizer.pad_token = tokenizer.eos_token
    chat = (Seq2SeqChat if spec.is_seq2seq else Chat)(tokenizer, stops, embeddings)
    if spec.six_blocks:
        chat.drop_think_prefill()
    return chat
