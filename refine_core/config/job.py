"""The settings that every job shares. Nothing here imports torch."""

import codecs
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    JsonValue,
    model_validator,
)
from pydantic_core import core_schema

from refine_core.config.environment import API_KEY
from refine_core.config.sections import Settings as Settings
from refine_core.errors import InputError, excerpt, suggest

Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]
CODE, MODEL = "names a user's code", "names a model"
"""In a field's annotation, these have its files sent to a cluster."""
Precision = Literal["auto", "bf16", "fp32"]
Engine = Literal["auto", "vllm", "transformers"]
SCORERS = ("auto", "math", "exact", "label", "json", "code")
GYM = "reasoning-gym:"
Tracker = Literal["tensorboard", "wandb", "mlflow"]


@dataclass(frozen=True)
class OneOrMore:
    """Lets a list be written as its only item; with `key`, a section as that key's bare value."""

    key: str | None = None

    def _expand(self, value: Any) -> Any:
        is_one = isinstance(value, str) or (self.key and not isinstance(value, list | tuple))
        items = [value] if is_one else value
        return [{self.key: x} if isinstance(x, str) else x for x in items] if self.key else items

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return core_schema.no_info_before_validator_function(self._expand, handler(source))

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        whole = handler(schema)
        item = {"anyOf": [{"type": "string"}, whole["items"]]} if self.key else whole["items"]
        return {"anyOf": [item, whole | {"items": item}]}


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
        codecs.getincrementaldecoder(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is no text encoding. Use a name such as cp1252.") from None
    return name


def check_scorer(name: str) -> str:
    if name not in SCORERS and ":" not in name:
        raise InputError(
            f"There is no scorer {excerpt(name)}. {suggest(name, SCORERS)} "
            "For your own, write file.py:name or module:name."
        )
    return name


ScorerName = Annotated[str, AfterValidator(check_scorer), CODE]


class Source(Settings):
    path: Text = Field(
        description="A file, a folder, s3://BUCKET/KEY, hf://NAME[:CONFIG[:SPLIT]], builtin:NAME "
        "or reasoning-gym:TASK."
    )
    name: Text | None = Field(default=None, description="What the audit calls this source.")
    weight: float = Field(
        default=1.0, gt=0, le=1000, description="Times that each training row is used."
    )
    columns: dict[str, str] = Field(default={}, description="The column that holds each field.")
    ignore_columns: Annotated[list[Text], OneOrMore()] = Field(
        default=[], description="Columns, or keys of a turn, that are no part of a record."
    )
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = Field(
        default=None, description="Of a text file, such as cp1250; else it is detected."
    )
    decimal: Literal["point", "comma"] | None = Field(
        default=None, description="The gold answers' decimal mark, which settles what 1,250 is."
    )
    sheet: Text | None = Field(default=None, description="The sheet of a workbook, by name.")
    skip_bad_rows: bool = Field(
        default=False, description="Count bad rows, and go on without them."
    )
    options: dict[str, JsonValue] = Field(
        default={}, description="Of a reasoning-gym task, such as {max_terms: 2}."
    )

    @model_validator(mode="after")
    def _refuse_options_of_a_file(self) -> Self:
        if self.options and not self.path.startswith(GYM):
            raise ValueError(f"`options` are for a path {GYM}TASK. Remove them.")
        if self.path.startswith(GYM) and ":" in self.path.removeprefix(GYM):
            raise ValueError(f"write a task's options as {{path: {GYM}TASK, options: {{KEY: 2}}}}.")
        return self


Sources = Annotated[list[Source], OneOrMore("path"), Field(min_length=1)]


class Data(Settings):
    train: Sources = Field(description="What to train on.")
    eval: Sources | None = Field(
        default=None, description="What to audit on; else a tenth of `train`."
    )
    max_train: Count | None = Field(default=None, description="Row limit, by a seeded sample.")
    max_eval: Count | None = Field(default=None, description="Row limit, by a seeded sample.")

    is_audited: ClassVar[bool] = True
    """Else only preferences are set aside."""

    @model_validator(mode="after")
    def _refuse_eval_weights(self) -> Self:
        if any(source.weight != 1 for source in self.eval or []):
            raise ValueError("an audit counts each problem once. Remove `weight` from data.eval.")
        return self


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.username or parts.password or parts.query:
        raise ValueError(
            "the address holds a password or a query, which would be stored with the run. "
            "Put the key in the environment variable that api_key_env names."
        )
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{url!r} is not an HTTP address. Write it as http://HOST:PORT/v1.")
    return url


Url = Annotated[str, AfterValidator(_check_url)]


class Endpoint(Settings):
    """A model that answers: served at `url`, or else loaded in this process."""

    model: Text = Field(description="The served model's name; without `url`, any local model.")
    url: Url | None = Field(
        default=None, description="An OpenAI-compatible server, as http://HOST:PORT/v1."
    )
    api_key_env: Text | None = Field(
        default=API_KEY, description="The variable that holds this server's key; null for none."
    )
    concurrency: Count = Field(
        default=16, description="Requests in flight, or a local model's batch."
    )
    timeout: float = Field(default=1800, gt=0, description="Seconds to wait for one reply.")
    retries: int = Field(
        default=5, ge=0, description="Further tries of a request after a passing fault."
    )
    thinking_switch: bool = Field(
        default=True, description="Send `enable_thinking`. Turn off for servers that refuse it."
    )


class Checkpoint(Settings):
    every_steps: Count = Field(default=50, description="Steps between checkpoints.")
    keep: Count = Field(
        default=2,
        description="Checkpoints to keep in each stage. Once done, only 1 unless this is over 2.",
    )
    grace_seconds: float = Field(
        default=100, gt=0, le=86_400, description="Time to save after SIGTERM."
    )


class Resources(Settings):
    nodes: Count = Field(default=1, description="Machines to ask of a cluster.")
    gpus_per_node: int = Field(default=0, ge=0, description="GPUs to ask for on each.")
    gpu_memory_gb: float | None = Field(
        default=None, gt=0, description="Of each GPU, for `refine check`; else 80 is assumed."
    )


class Job(Settings):
    """A loaded job file. Each method adds the sections of its own stages."""

    name: Text = Field(description="The run's name.")
    method: Text = Field(description="The training method.")
    model: Text = Field(
        description="A hub name, a folder, s3://BUCKET/PATH, tiny:causal or tiny:seq2seq."
    )
    output: Text | None = Field(
        default=None, description="A folder or s3://BUCKET/PATH; runs/NAME by default."
    )
    seed: int = Field(
        default=0, ge=0, lt=2**32, description="Seeds every sample, shuffle and split."
    )
    data: Data
    scorer: ScorerName = Field(
        default="auto",
        description="Judges answers: `auto`, `math`, `exact`, `label`, `json`, `code` or "
        "file.py:name.",
    )
    chat_template: Text | None = Field(
        default=None, description="`chatml`, or a Jinja file, in place of the model's own template."
    )
    precision: Precision = Field(
        default="auto", description="`auto` is bf16 where the hardware has it."
    )
    engine: Engine = Field(
        default="auto", description="What samples. `auto` is vLLM on a GPU, if it is installed."
    )
    trust_remote_code: bool = Field(default=False, description="Run code that ships with a model.")
    deepspeed: Text | None = Field(
        default=None,
        description="`zero1`, `zero2` or `zero3`, each also with `_offload`, or a JSON file.",
    )
    fsdp: bool = Field(
        default=False, description="Split weights, gradients and the optimiser with FSDP2."
    )
    report_to: Annotated[list[Tracker], OneOrMore()] = Field(
        default=[], description="Where metrics also go, any of: tensorboard, wandb, mlflow."
    )
    checkpoint: Checkpoint = Checkpoint()
    resources: Resources = Resources()

    def given_models(self) -> dict[str, str]:
        """The models that it starts from and no stage makes, by the name that an audit uses."""
        return {"base": self.model}

    def template_of(self, model: str) -> str | None:
        """A stage's export carries its template, so only a given model needs one."""
        return self.chat_template if model == self.model else None

    @model_validator(mode="after")
    def _refuse_two_backends(self) -> Self:
        if self.fsdp and self.deepspeed:
            raise ValueError(
                "fsdp and deepspeed both split the model over the ranks. Set fsdp to false, or "
                "deepspeed to null."
            )
        return self
