"""The settings of episodes with tools, which the stages that train and the audit share."""

from typing import Annotated

from pydantic import AfterValidator, Field

from refine_core.config.job import CODE, Count, OneOrMore, Settings
from refine_core.errors import excerpt, suggest

BUILT_IN_TOOLS = ("python",)
_OWN = "write file.py:name or module:name."


def _check_tool(spec: str) -> str:
    if ":" not in spec and spec not in BUILT_IN_TOOLS:
        known = suggest(spec, BUILT_IN_TOOLS)
        raise ValueError(f"there is no built-in tool {excerpt(spec)}. {known} For your own, {_OWN}")
    return spec


def _check_environment(spec: str) -> str:
    if ":" not in spec:
        raise ValueError(f"{excerpt(spec)} names no class. To name one, {_OWN}")
    return spec


class ToolUse(Settings):
    tools: Annotated[list[Annotated[str, AfterValidator(_check_tool)]], OneOrMore(), CODE] = Field(
        default=[], description="Functions that the model may call: `python`, or file.py:name."
    )
    environment: Annotated[Annotated[str, AfterValidator(_check_environment)] | None, CODE] = Field(
        default=None, description="A class with `reset`, as file.py:name. Its methods are tools."
    )
    max_turns: Count = Field(default=8, description="The model's turns in an episode with tools.")
    tool_timeout: float = Field(
        default=30, gt=0, le=86_400, description="Seconds for one call of your tools."
    )
    max_tool_output: int = Field(
        default=2000, ge=100, description="Characters of a tool's result that the model reads."
    )

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def needs_sandbox(self) -> bool:
        return "python" in self.tools
