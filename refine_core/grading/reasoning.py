"""Telling a model's reasoning from its reply, in the formats that models write."""

import re

_OPENS = (
    r"<(?:thinking|thought|reasoning|scratchpad|seed:think|start_working_out)>|\[THINK\]|◁think▷"
    r"|<\|(?:begin_of_thought|START_THINKING)\|>|<\|channel>thought"
    r"|<\|channel\|>(?:analysis|commentary)[^<]{0,80}<\|message\|>"
)
_CLOSES = (
    r"</(?:thinking|thought|reasoning|scratchpad|seed:think)>|<end_working_out>|\[/THINK\]|◁/think▷"
    r"|<\|(?:end_of_thought|END_THINKING)\|>|<channel\|>"
    r"|<\|channel\|>final(?: ?<\|constrain\|>\w+)?<\|message\|>"
)
_CONTROLS = r"<\|start\|>assistant|<[|｜][\w▁]{1,30}[|｜]>|</s>|<end_of_turn>|</?SOLUTION>"
_TOKEN = re.compile(f"{_OPENS}|{_CLOSES}|{_CONTROLS}")
# gpt-oss's channels once a server has dropped the special tokens; Ollama; Granite.
_IN_WORDS = (
    (re.compile(r"analysis(?=[A-Z])"), "assistantfinal"),
    (re.compile(r"Thinking\.\.\.\n"), "...done thinking."),
    (re.compile("Here is my thought process:"), "Here is my response:"),
)


def with_think_tags(text: str) -> str:
    """Write any format's reasoning as a think block, and remove other control tokens."""
    for opening, closing in _IN_WORDS:
        if opened := opening.match(text):
            text = "<think>" + text[opened.end() :].replace(closing, "</think>")
    return _TOKEN.sub(_as_think_tag, text)


def _as_think_tag(token: re.Match[str]) -> str:
    return (
        "<think>" if re.match(_OPENS, token[0]) else "</think>" * bool(re.match(_CLOSES, token[0]))
    )


def after_reasoning(text: str) -> str:
    """Return what an ordinary response says outside its reasoning."""
    text = with_think_tags(text)
    after = text.rpartition("</think>")[2].partition("<think>")[0]
    before, opened, _ = text.partition("<think>")
    return before if opened and not after.strip() else after
