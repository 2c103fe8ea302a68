"""The client of a vLLM server whose weights a run replaces, over NCCL or from disk."""

import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import requests
import torch
from safetensors.torch import save
from transformers import AutoConfig

from refine_core.config.job import Endpoint
from refine_core.config.ranks import reserve_port
from refine_core.errors import InputError, RefineError, TransientError, excerpt
from refine_core.generation.decoding import Sampled
from refine_core.generation.endpoint import Draw, EndpointGenerator
from refine_core.generation.vllm import Request
from refine_core.models.loading import device
from refine_core.models.quantization import bitsandbytes
from refine_core.rollouts.sync.weights import (
    Block,
    named_weights,
)
from refine_core.storage.files import remove
from refine_core.telemetry import life

logger = logging.getLogger(__name__)

# Each holds a socket, and a process may often have no more than 1,024 open files.
_MOST_REQUESTS = 512
_CONNECT_SECONDS, _ANSWER_SECONDS = 10, 1800
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")

Layout = list[tuple[str, str, list[int]]]
"""Each weight's name, dtype and shape, which a server must know before NCCL brings the first."""


class RolloutServer:
    """Each load gets a label that no other has, and the server repeats it in each reply.

    So a restart, or another run's weights, cannot pass for ours.
    """

    def __init__(self, url: str, scratch: Path, config: Any) -> None:
        """`config` is the policy's."""
        self._config = config
        self._url, self._folder = url.rstrip("/"), scratch.absolute() / "weights"
        self._label: str | None = None
        self.versions: dict[str, int] = {}
        """Of the weights that each label stands for."""
        self._model = "unknown"
        self._nccl: Any = None
        self._max_length = 0

    def check(self) -> tuple[bool, torch.dtype, bool, int]:
        """Wait for it. Return whether it has our last weights, its dtype, if NCCL is open, and
        how many tokens it reads."""
        self._endpoint().wait()
        if not (is_ours := self._call("GET", "weight_info")["weight_version"] == self._label):
            self._connect()
        return is_ours, self._dtype, bool(self._nccl), self._max_length

    def load(self, blocks: Iterator[Block], layout: Layout | None, version: int) -> None:
        """Over NCCL if given the `layout`, and else from disk. Open requests wait, and go on."""
        self._call("POST", "pause?mode=keep")
        self._call("POST", "update_weight_version", new_version="loading")
        if layout:
            with self._faults():
                self._nccl.update_named_params(layout, named_weights(blocks))
        else:
            self._load_from_disk(blocks)
        # The requests of a run that was stopped may still hold parts of the cache.
        if not self._call("POST", "reset_prefix_cache?reset_running_requests=true")["success"]:
            raise self._away("it kept the cache of its old weights.")
        self._label = uuid.uuid4().hex
        self.versions[self._label] = version
        self._call("POST", "update_weight_version", new_version=self._label)
        self._call("POST", "resume")

    def sample(self, asked: Sequence[Request]) -> Iterator[Sampled]:
        """With the weights that were loaded last."""
        last = [*self.versions][-1:]
        with self.sampling(len(asked)) as (threads, draw):
            yield from threads.imap(lambda request: draw(request, last)[0], asked)

    def sampling(self, rows: int) -> AbstractContextManager[tuple[ThreadPool, Draw]]:
        return self._endpoint(min(rows or 1, _MOST_REQUESTS)).sampling()

    def _connect(self) -> None:
        config = self._call("GET", "server_info?config_format=json")["vllm_config"]
        if config["model_config"]["logprobs_mode"] != "processed_logprobs":
            raise InputError(
                "The vLLM server reports other probabilities than it samples by. "
                "Start it with --logprobs-mode processed_logprobs."
            )
        served = self._call("GET", "v1/models")["data"][0]
        self._check_architecture(served["root"])
        self._model, self._max_length = served["id"], served["max_model_len"]
        self._dtype = getattr(torch, config["model_config"]["dtype"].removeprefix("torch."))
        if self._label:
            logger.warning(
                f"{self._url} restarted, or another run used it, so it gets the weights again."
            )
        if self._nccl:
            self._nccl.close_communicator()
            self._nccl = None
        backend = (config["weight_transfer_config"] or {}).get("backend")
        if backend == "nccl" and device().type == "cuda":
            bitsandbytes()  # TRL imports it here.
            from trl.generation.vllm_client import VLLMClient

            with self._faults():
                self._nccl = VLLMClient(self._url, group_port=reserve_port())
                self._nccl.init_communicator(device())
        logger.info(f"Weights reach {self._url} {'over NCCL' if self._nccl else 'from disk'}.")

    def _check_architecture(self, model: str) -> None:
        """A server outlives a stage, and would pass over the weights that it has no place for.

        It tells only its model's name, so this needs that model's config on this machine.
        """
        try:
            served = AutoConfig.from_pretrained(
                model, local_files_only=True, trust_remote_code=False
            )
        except (OSError, ValueError):
            return
        # Without its vision tower a model has another type, whose text config may not tell of ties.
        ties = ["tie_word_embeddings"] * (served.model_type == self._config.model_type)
        for name in [*_SIZES, *ties]:
            theirs, ours = (
                getattr(x.get_text_config(), name, None) for x in (served, self._config)
            )
            if theirs != ours:
                raise InputError(
                    f"The model on {self._url} has {name}={theirs}, and this stage's has {ours}, "
                    "so its weights do not fit. Start a server on the model that the stage starts "
                    "from, or set the stage's vllm_mode to colocate."
                )

    def _load_from_disk(self, blocks: Iterator[Block]) -> None:
        """In a folder with a new name, so that an older one on the server's machine is no match."""
        remove(self._folder)  # What a kill left.
        (folder := self._folder / uuid.uuid4().hex).mkdir(parents=True)
        try:
            for number, block in enumerate(blocks):
                content = save({name: weight.contiguous() for name, weight in block.items()})
                (folder / f"{number:06}.safetensors").write_bytes(content)
            where = {"weights_path": str(folder)}
            self._call("POST", "collective_rpc", method="reload_weights", kwargs=where)
        except ServerRefusedError as error:
            raise InputError(
                f"{error}\nIt must serve the job's model, and see {self._folder} under that path. "
                "Start it on this machine, share the folder, or send the weights from GPU to GPU "
                'with --weight-transfer-config \'{"backend": "nccl"}\'.'
            ) from None
        finally:
            remove(self._folder)

    def _endpoint(self, concurrency: int = 1) -> EndpointGenerator:
        # A rollout server has no key, and must not learn that of the judges.
        where = {"model": self._model, "url": f"{self._url}/v1", "api_key_env": None}
        return EndpointGenerator(Endpoint.model_validate(where | {"concurrency": concurrency}))

    def _call(self, verb: str, route: str, **body: Any) -> Any:
        """Never retried: a server that restarted meanwhile would take our label for its weights."""
        url, limits = f"{self._url}/{route}", (_CONNECT_SECONDS, _ANSWER_SECONDS)
        with self._faults(), life.own_limit(_ANSWER_SECONDS):
            reply = requests.request(verb, url, json=body or None, timeout=limits)
            if reply.ok:
                return reply.json()
            is_alive = requests.get(f"{self._url}/health", timeout=limits).status_code < 500
        if reply.status_code in (401, 403):
            raise InputError(
                f"The vLLM server at {self._url} asks for a key, and a rollout server is sent "
                "none. Start it with REFINE_API_KEY empty."
            )
        if reply.status_code in (404, 405):
            raise InputError(
                f"The server at {self._url} has no route to take weights by. Give its address "
                "without /v1, and start it on vLLM with VLLM_SERVER_DEV_MODE=1."
            )
        cause = f"HTTP {reply.status_code} for /{route}: {excerpt(reply.text, 400)}"
        if is_alive:
            raise ServerRefusedError(f"The vLLM server at {self._url} answered {cause}")
        raise self._away(cause)

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # Those of `requests` among them.
            raise self._away(str(error)) from None
        except Exception as error:
            if type(error) is not Exception:  # Which is how TRL reports the server's refusal.
                raise
            raise ServerRefusedError(
                f"The vLLM server at {self._url} did not take the weights: {error}\n"
                "Restart it on the job's model, then run again."
            ) from None

    def _away(self, cause: str) -> TransientError:
        """A server that is away may come back, so the run is to be restarted."""
        return TransientError(
            f"The vLLM server at {self._url} gave no answer: {cause}\n"
            "Check that it is up, then run again."
        )


class ServerRefusedError(RefineError):
    """The server is up, and a request failed in it."""
