import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from refine_core import InputError
from refine_core.generation.chat import Chat
from refine_core.generation.loading import load_chat
from refine_core.grading.trace import read_structure
from refine_core.methods.hindsight.template import set_marker
from refine_core.models import tiny
from refine_core.models.loading import ModelSpec
from refine_core.rollouts.rewards import think_format
from tests.generation.test_chat import QUESTION, decoded
from tests.helpers import exchange, template, trace
from tests.templates import TEMPLATES, UNTRAINABLE

REASONED = "<think>\nHm.\n</think>\n\n4"
FAMILIES = ["gptoss", "mistral_medium_3_5", "gemma4_v5", "glm4moe", "glm5_3", "inkling", "laguna"]
FAMILIES += ["muse_glimmer", "nemotron_3_nano", "deepseekv4_1_flash", "lfm2_2_5"]


def chat_of(name):
    text = (TEMPLATES | UNTRAINABLE).get(name) or Path(template(name)).read_text()
    tokenizer = tiny.tokenizer(text)
    tokenizer.bos_token = "<|im_start|>"
    tokenizer.add_tokens(sorted({*re.findall(r"<[|｜][\w▁]+[|｜]>|<turn\|>", text)}), True)
    stops = ["<|return|>", "<|content_model_end_sampling|>"] + ["<|user|>"] * ("glm" in name)
    return Chat(tokenizer, tokenizer.convert_tokens_to_ids(stops))


def written(chat, reply):
    """What a model that has learnt this reply samples, without its end token."""
    [(_, labels)] = decoded(chat, exchange("Sum?", reply).messages)
    return chat.encode(labels)[:-1]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_real_familys_reasoning_is_trained_as_its_template_writes_it(name):
    chat = chat_of(name)
    chat.add_end_token()
    turn = {"role": "assistant", "content": "4", "reasoning_content": "Hm.", "thinking": "Hm."}
    own = chat.tokenizer.apply_chat_template([*QUESTION, turn], tokenize=False)
    [(text, _)] = decoded(chat, exchange("Sum?", REASONED).messages)
    assert text == own.rstrip()


@pytest.mark.parametrize("name", [*TEMPLATES, *(name for name in FAMILIES if name != "laguna")])
def test_what_is_learnt_is_read_back_as_the_data_had_it(name):
    chat = chat_of(name)
    prompt = chat.render(QUESTION)
    assert chat.reply(prompt, written(chat, "4")) == "4"
    ids = written(chat, REASONED)
    assert chat.reply(prompt, ids) == REASONED
    assert think_format(chat.reply(prompt, ids)) == 1
    cut = chat.encode(chat.decode(ids).partition("m.")[0])
    assert chat.reply(prompt, cut) == "<think>\nH"


@pytest.mark.parametrize("name", ["gptoss", "mistral_medium_3_5", "glm4_7", "gemma4_v10"])
def test_a_six_block_trace_is_an_answer_in_any_format(name):
    chat = chat_of(name)
    chat.drop_think_prefill()
    assert (reply := chat.reply(chat.render(QUESTION), written(chat, trace()))) == trace()
    assert read_structure(reply).well_formed


def test_data_in_the_models_own_marks_is_not_marked_twice():
    chat = chat_of("channels")
    for reply in ("4", REASONED):
        assert written(chat, chat.decode(written(chat, reply))) == written(chat, reply)
    [(text, _)] = decoded(chat_of("hidden marks"), exchange("Sum?", "Hm.[/THINK]4").messages)
    assert text.endswith("[THINK]Hm.[/THINK]4<|im_end|>")


def test_a_think_block_is_refused_where_the_models_own_marks_are_unknown():
    chat = chat_of("gemma4")
    assert written(chat, "4") == chat.encode("4")
    with pytest.raises(InputError, match="marks of its own for reasoning"):
        written(chat, REASONED)


def test_an_earlier_turns_reasoning_is_left_to_the_template():
    messages = [*exchange("Sum?", REASONED).messages, *QUESTION]
    assert "[THINK]Hm.[/THINK]4" in chat_of("brackets").render(messages)
    assert "Hm." not in chat_of("channels").render(messages)


def test_a_begun_reply_is_continued_in_the_models_own_form():
    chat = chat_of("channels")
    whole = chat.render(QUESTION) + chat.decode(written(chat, REASONED))
    assert chat.render([*QUESTION, {"role": "assistant", "content": REASONED}]) == whole
    begun = chat.render([*QUESTION, {"role": "assistant", "content": "<think>\nH"}])
    assert "<think>\nH" + chat.format.read_rest(whole.removeprefix(begun)) == REASONED


@pytest.mark.parametrize("name", ["channels", "spaces", "two end tokens"])
def test_a_method_with_tokens_of_its_own_needs_plain_replies(name):
    with pytest.raises(InputError, match=r"writes a reply as .*ANSWER.*`method: crystal`"):
        chat_of(name).require_plain("crystal")


@pytest.mark.parametrize(("name", "first"), [("mistral", "▁"), ("phi4_mini", "a")])
def test_sentencepiece_puts_a_space_before_a_reply_only_if_the_template_does(name, first):
    symbols = ["▁", *map(chr, range(33, 127)), "\n"]
    inner = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges=[]))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.decoder = decoders.Metaspace(prepend_scheme="first")
    text = Path(template(name)).read_text()
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=text, **ends)
    tokenizer.add_tokens(["<|end|>"], True)
    chat = Chat(tokenizer, tokenizer.convert_tokens_to_ids(["<|end|>"]))
    chat.require_plain("crystal")
    messages = exchange("q", "a").messages + exchange("r", "a").messages
    [(ids, labels)] = chat.labelled(messages)
    assert ids == tokenizer.apply_chat_template([*messages]).input_ids[: len(ids)]
    assert symbols[next(label for label in labels if label >= 0)] == first


def test_an_ending_in_plain_text_changes_only_the_last_finished_reply():
    chat, messages = chat_of("no end token"), [*exchange("q", "a").messages, *QUESTION]
    set_marker(chat, "An earlier run's marker:")
    for _ in range(2):
        chat.add_end_token()
    set_marker(chat, None)
    assert chat.render(messages) == "Q: q\nA:a\n--\nQ: Sum?\nA:"
    assert chat.tokenizer.apply_chat_template(messages[:2], tokenize=False) == "Q: q\nA:a<|im_end|>"


def test_a_template_that_cannot_be_trained_can_still_be_audited(tmp_path):
    (tmp_path / "t.jinja").write_text(UNTRAINABLE["two headers"])
    chat = load_chat(ModelSpec("tiny:causal", str(tmp_path / "t.jinja")))
    assert chat.reply(chat.render(QUESTION), chat.encode("4")) == "4"
