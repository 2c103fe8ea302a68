"""The settings that every job shares. Nothing here imports torch."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from refine_core.environment import API_KEY
from refine_core.errors import InputError, excerpt, suggest

Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]
CODE, MODEL = "names a user's code", "names a model"
"""In a field's annotation, these have its files sent to a cluster."""
Precision = Literal["auto", "bf16", "fp32"]
Engine = Literal["auto", "vllm", "transformers"]


class Settings(BaseModel):
    """A section of a job: closed to unknown keys, and fixed once loaded."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        unknown = [str(key) for key in values if key not in cls.model_fields]
        if unknown:
            faults = (f"unknown key {key!r}. {suggest(key, cls.model_fields)}" for key in unknown)
            raise ValueError(" ".join(faults))
        for key, value in values.items():
            # Pydantic would take YAML's `yes` and `on` as the number 1.
            if isinstance(value, bool) and cls.model_fields[key].annotation is not bool:
                raise ValueError(f"{key} is not a switch, but is {value}. Give it a value.")
        return values

    @classmethod
    def parse(cls, values: Any, origin: str) -> Self:
        """Validate `values`, and report each fault with its key and where it came from."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = [f"{origin}: {_describe(dict(fault))}" for fault in error.errors()]
            raise InputError("\n".join(faults)) from None


def _describe(fault: dict[str, Any]) -> str:
    key = ".".join(str(part) for part in fault["loc"])
    if fault["type"] == "value_error":
        cause = str(fault["ctx"]["error"])
    elif fault["type"] == "missing":
        cause = "this key is required. Add it."
    elif fault["type"] == "model_type":
        cause = f"expected a section of keys and values, but got {excerpt(fault['input'])}."
    else:
        cause = f"{fault['msg']}, but got {excerpt(fault['input'])}."
    return f"{key}: {cause}" if key else cause


def listed(key: str) -> BeforeValidator:
    """Let a list of sections be written as one item, and an item as the bare value of `key`."""

    def expand(value: Any) -> Any:
        items = value if isinstance(value, list | tuple) else [value]
        return [{key: item} if isinstance(item, str) else item for item in items]

    return BeforeValidator(expand)


class Source(Settings):
    path: Text = Field(
        description="A file, s3://BUCKET/KEY, hf://NAME[:CONFIG[:SPLIT]], or builtin:NAME."
    )
    name: Text | None = Field(default=None, description="What the audit calls this source.")
    weight: float = Field(
        default=1.0, gt=0, le=1000, description="Times that each training row is used."
    )
    columns: dict[str, str] = Field(default={}, description="The column that holds each field.")


Sources = Annotated[list[Source], listed("path"), Field(min_length=1)]


class Data(Settings):
    train: Sources = Field(description="What to train on.")
    eval: Sources | None = Field(
        default=None, description="What to audit on; else a tenth of `train`."
    )
    max_train: Count | None = Field(default=None, description="Row limit, by a seeded sample.")
    max_eval: Count | None = Field(default=None, description="Row limit, by a seeded sample.")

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
    api_key_env: Text = Field(default=API_KEY, description="The variable that holds the key.")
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
    keep: Count = Field(default=2, description="Checkpoints to keep in each stage.")
    grace_seconds: float = Field(
        default=100, gt=0, le=86_400, description="Time to save after SIGTERM."
    )


class Resources(Settings):
    nodes: Count = Field(default=1, description="Machines to ask of a cluster.")
    gpus_per_node: int = Field(default=0, ge=0, description="GPUs to ask for on each.")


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
    checkpoint: Checkpoint = Checkpoint()
    resources: Resources = Resources()
