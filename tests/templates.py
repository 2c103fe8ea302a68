"""Chat templates in the manner of real families, and tiny models whose tokenizers fit them."""

import json
import re

from refine_core.models import tiny


def _template(user, assistant, prompt=""):
    """`user` and `assistant` are Jinja expressions of the turn `m`."""
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        f"{{{{ {assistant} }}}}{{% else %}}{{{{ {user} }}}}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {json.dumps(prompt)} }}}}{{% endif %}}"
    )


_INSTRUCTION = "'[INST]' + m.content + '[/INST]'"
_USER = "'<|user|>' + m.content"
TEMPLATES = {
    "channels": _template(
        "'<|start|>user<|message|>' + m.content + '<|end|>'",
        "('<|start|>assistant<|channel|>analysis<|message|>' + m.thinking + '<|end|>'"
        " if m.thinking and loop.last else '') + '<|start|>assistant<|channel|>final<|message|>'"
        " + m.content + ('<|return|>' if loop.last else '<|end|>')",
        "<|start|>assistant",
    ),
    "brackets": _template(
        _INSTRUCTION,
        "('[THINK]' + m.reasoning_content + '[/THINK]' if m.reasoning_content else '')"
        " + m.content + eos_token",
    ),
    "parts": _template(
        _INSTRUCTION,
        "(m.content if m.content is string"
        " else '[THINK]' + m.content[0].thinking + '[/THINK]' + m.content[1].text) + eos_token",
    ),
    "opened brackets": _template(
        _USER,
        "'<|bot|>[THINK]' + (m.reasoning or '') + '[/THINK]' + m.content + eos_token",
        "<|bot|>[THINK]",
    ),
    "tight think": _template(
        _USER,
        "'<|bot|><think>' + (m.reasoning_content or '') + '</think>' + m.content + eos_token",
        "<|bot|><think>",
    ),
    "spaces": _template(_INSTRUCTION, "' ' + m.content + ' ' + eos_token"),
    "two end tokens": _template(_USER, "'<|bot|>' + m.content + '<|done|><|return|>'", "<|bot|>"),
    "no end token": _template("'Q: ' + m.content + '\\n'", "'A:' + m.content + '\\n--\\n'", "A:"),
    "next turn ends": _template(_USER, "'<|bot|>' + m.content", "<|bot|>"),
}
UNTRAINABLE = {
    "escaped": _template(_USER, "'<|bot|>' + (m.content | tojson) + eos_token", "<|bot|>"),
    "two headers": _template(_USER, "'<|bot|>' + m.content + eos_token", "<|model|>"),
    "hidden marks": _template(_USER, "'<|bot|>' + m.content + eos_token", "<|bot|>[THINK]"),
    "early stop": _template(_USER, "'<|bot|>Hm<|return|>' + m.content + '<|return|>'", "<|bot|>"),
}


def model_folder(folder, template=tiny.CHATML, kind="causal", tied=None, beyond=None, **generation):
    """`beyond` has special tokens that only the tokenizer gets. The rest is generation config."""
    tokenizer, model = tiny.tokenizer(template if kind == "causal" else None), getattr(tiny, kind)()
    tokenizer.add_tokens(sorted({*re.findall(r"<\|\w+\|>|\[/?[A-Z]+\]", template)}), True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    if tied:
        model.config.tie_word_embeddings = True
        model.tie_weights()
    stop = next((t for t in ("<|return|>", "<|user|>") if t in template), tokenizer.eos_token)
    tokenizer.add_special_tokens(beyond or {})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    file = folder / "generation_config.json"
    ends = {"eos_token_id": tokenizer.convert_tokens_to_ids([stop])}
    kept = {k: v for k, v in json.loads(file.read_text()).items() if k != "_from_model_config"}
    file.write_text(json.dumps(kept | ends | generation))
    return str(folder)
