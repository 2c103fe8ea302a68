import pytest

from refine_core import InputError
from refine_core.generation.generator import split_reasoning
from refine_core.generation.loading import load_chat
from refine_core.grading.trace import read_structure
from refine_core.models.labels import IGNORED
from refine_core.models.loading import ModelSpec
from refine_core.rollouts.rewards import think_format
from tests.helpers import exchange, template, trace

PREFILLING = ["deepseek_r1_distill", "qwen3_thinking_2507", "qwen3_5_think"]
TEMPLATES = [*PREFILLING, "qwen3", "qwen3_5_nothink", "smollm2"]
QUESTION = [{"role": "user", "content": "Sum?"}]


def chat_with(name, six_blocks=False):
    return load_chat(ModelSpec("tiny:causal", template(name), six_blocks=six_blocks))


def decoded(chat, messages):
    return [
        (chat.tokenizer.decode(ids), chat.tokenizer.decode([t for t in labels if t != IGNORED]))
        for ids, labels in chat.labelled(messages)
    ]


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("opening", ["<think>\n", ""])
def test_reasoning_is_learned_and_renders_with_one_think_block(name, opening):
    [(text, labels)] = decoded(chat_with(name), exchange("Sum?", f"{opening}hm</think>4").messages)
    assert (text.count("<think>"), text.count("</think>")) == (1, 1)
    assert labels.replace("\n", "").endswith("hm</think>4<|im_end|>")
    assert "Sum?" not in labels


@pytest.mark.parametrize("name", PREFILLING)
def test_a_reply_with_only_the_closing_tag_earns_the_format_reward(name):
    chat = chat_with(name)
    assert think_format(chat.reply(chat.render(QUESTION), chat.encode("hm</think>4"))) == 1
    assert think_format(chat.reply(chat.render(QUESTION), chat.encode("hm 4"))) == 0


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_six_block_trace_is_learned_whole_and_the_export_prompts_for_it(name, tmp_path):
    chat = chat_with(name, six_blocks=True)
    prompt = chat.render(QUESTION)
    assert "<think>" not in prompt
    assert chat_with(name).render(QUESTION).startswith(prompt)
    assert decoded(chat, exchange("Sum?", trace()).messages) == [
        (f"{prompt}{trace()}<|im_end|>", f"{trace()}<|im_end|>")
    ]
    assert read_structure(chat.reply(prompt, chat.encode(trace()))).well_formed
    chat.tokenizer.save_pretrained(tmp_path)
    exported = type(chat.tokenizer).from_pretrained(tmp_path)
    assert (
        exported.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True) == prompt
    )


def test_turns_share_a_sequence_unless_the_template_rewrites_history():
    replies = ["<think>\na\n</think>\n\n1", "<think>\nb\n</think>\n\n2"]
    messages = exchange("q", replies[0]).messages + exchange("r", replies[1]).messages
    ended = [f"{reply}<|im_end|>" for reply in replies]
    assert [labels for _, labels in decoded(chat_with("smollm2"), messages)] == ["".join(ended)]
    assert [labels for _, labels in decoded(chat_with("qwen3"), messages)] == ended


@pytest.mark.parametrize(
    ("model", "name", "learnt"),
    [
        ("tiny:causal", "smollm2", ["2<|im_end|>4<|im_end|>"]),
        ("tiny:causal", "qwen3_5_nothink", ["2<|im_end|>", "4<|im_end|>"]),
        ("tiny:seq2seq", None, ["2<|im_end|>", "4<|im_end|>"]),
    ],
)
def test_a_reply_of_weight_zero_is_context_only(model, name, learnt):
    messages = [turn for reply in "1234" for turn in exchange("q", reply).messages]
    for index in (1, 5):
        messages[index] |= {"weight": 0}
    chat = load_chat(ModelSpec(model, name and template(name)))
    sequences = decoded(chat, messages)
    assert [labels for _, labels in sequences] == learnt
    assert sequences[-1][0] == f"{chat.render(messages[:-1])}4<|im_end|>"


def test_a_template_is_not_shown_a_weight():
    chat = load_chat(ModelSpec("tiny:causal"))
    chat.template = "{{ messages[1].keys() | list if messages[1:] }}" + chat.template
    unlearnt = {"role": "assistant", "content": "1", "weight": 0}
    assert chat.render([*QUESTION, unlearnt, *QUESTION]).startswith("['role', 'content']<")


def test_a_broken_template_is_bad_input(tmp_path):
    (tmp_path / "t.jinja").write_text("{% if %}")
    with pytest.raises(InputError, match="chat template cannot render"):
        load_chat(ModelSpec("tiny:causal", str(tmp_path / "t.jinja")))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\nhm\n</think>\n\n4", ("4", "hm")),
        ("hm</think>4", ("4", "hm")),
        ("<think>hm", ("<think>hm", None)),
        (trace(), (trace(), None)),
    ],
)
def test_reasoning_is_returned_apart(text, expected):
    assert split_reasoning(text) == expected


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("begun", ["<think>\nhm", "<think>\nhm\n</think>\n\nIt is "])
def test_a_begun_reply_ends_the_prompt_with_its_own_think_block_only(name, begun):
    text = chat_with(name).render([*QUESTION, {"role": "assistant", "content": begun}])
    assert (text.endswith(begun), text.count("<think>")) == (True, 1)
