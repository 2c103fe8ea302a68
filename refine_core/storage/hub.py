"""Downloads from the Hugging Face hub, whose outage is a passing fault and not a wrong name."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from refine_core.config.environment import STORE_PATIENCE, seconds
from refine_core.errors import TransientError, causes
from refine_core.retries import retry
from refine_core.telemetry import life
from refine_core.telemetry.progress import duration

logger = logging.getLogger(__name__)

T = TypeVar("T")

WEIGHTS = ("model.safetensors", "pytorch_model.bin")
"""In the order in which transformers looks for them. Each may have shards and an index."""
WEIGHTS_FOR_VLLM = ("consolidated.safetensors", *WEIGHTS)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_CONFIG = "config.json"
_INDEX = ".index.json"
_SMALL = re.compile(
    r"(generation_config|tokenizer(_config)?|special_tokens_map|added_tokens|vocab|tekken)\.json"
    r"|(vocab|merges)\.txt|[^/]+\.(model|tiktoken|jinja)|additional_chat_templates/.+\.jinja"
)
# These have no type of their own: a file that came short, and the errors of hf_xet.
_BROKEN_OFF = re.compile(
    "Consistency check failed|CAS (service|Client) [eE]rror|File reconstruction error"
)
_LASTING = re.compile("CERTIFICATE_VERIFY_FAILED|OfflineModeIsEnabled")
_PARALLEL_FILES = 8


def is_hub_name(name: str) -> bool:
    """Whether it has the form of one, and names no folder."""
    return bool(re.fullmatch(r"\w[\w.-]*(?:/\w[\w.-]*)?", name)) and not Path(name).is_dir()


def patiently(what: str, request: Callable[[], T]) -> T:
    """Repeat a request while the hub is away, if REFINE_STORE_RETRY_SECONDS is set."""
    patience = seconds(STORE_PATIENCE) if os.environ.get(STORE_PATIENCE) else 0

    def attempt() -> T:
        try:
            with limited_waits():
                return request()
        except Exception as error:  # The libraries have no common base class for their errors.
            life.mark()  # The wait for the hub has a limit of its own.
            raise_if_outage(what, error)
            raise

    def report(_: object) -> None:
        logger.warning(f"The hub does not give {what}. Trying for {duration(patience)}.")

    return retry(attempt, TransientError, patience, longest_pause=30, on_first=report)


def raise_if_outage(what: str, error: BaseException) -> None:
    from huggingface_hub import constants

    if not constants.is_offline_mode() and (fault := _network_fault(error)):
        cause = str(fault).strip().partition("\n")[0] or type(fault).__name__
        raise TransientError(
            f"Cannot download {what} from {constants.ENDPOINT}: {cause}\nRun again once the hub "
            "answers. If it never does, check the name, the network and the proxy."
        ) from None


@cache
def download_model(name: str, weights: Sequence[str] = ()) -> None:
    """Put a hub model's tokenizer and configs in the cache, and the first of `weights` that it has.

    Of an adapter, the weights always come too.
    transformers would take a file that it cannot reach for one that the model lacks, and vLLM
    downloads in another process. Any fault but an outage is left for them to explain.
    """
    from huggingface_hub import constants

    if constants.is_offline_mode() or Path(name).is_dir():
        return
    try:
        patiently(f"the model {name}", partial(_download_model, name, weights))
    except TransientError:
        raise
    except Exception as error:
        logger.debug(f"Cannot download {name} ahead: {error}")


def _download_model(name: str, weights: Sequence[str]) -> None:
    from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache

    def cached(file: str, commit: str | None = None) -> str | None:
        path = try_to_load_from_cache(name, file, revision=commit)
        return path if isinstance(path, str) else None

    try:
        about = model_info(name)
    except Exception:
        if cached(_CONFIG) and (not weights or _has_weights(weights, cached)):
            return
        if cached(ADAPTER_CONFIG) and _has_weights(ADAPTER_WEIGHTS, cached):
            return
        raise

    def download(file: str) -> str:
        return cached(file, about.sha) or hf_hub_download(name, file)

    listed = [each.rfilename for each in about.siblings or ()]
    with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
        [*pool.map(download, filter(_SMALL.fullmatch, listed))]
        is_adapter = ADAPTER_CONFIG in listed and {*_first_files(WEIGHTS)}.isdisjoint(listed)
        config, weights = (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if is_adapter else (_CONFIG, weights)
        download(config)  # Last, so that it stands for the others when the hub is away.
        if first := next((file for file in _first_files(weights) if file in listed), None):
            [*pool.map(download, _shards(download(first)))]


def _first_files(weights: Sequence[str]) -> Iterator[str]:
    return (file + ending for file in weights for ending in ("", _INDEX))


def _shards(path: str) -> set[str]:
    is_index = path.endswith(_INDEX)
    return set(json.loads(Path(path).read_bytes())["weight_map"].values()) if is_index else set()


def _has_weights(weights: Sequence[str], cached: Callable[[str], str | None]) -> bool:
    found = filter(None, map(cached, _first_files(weights)))
    return any(all(map(cached, _shards(path))) for path in found)


def _network_fault(error: BaseException) -> BaseException | None:
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # It is in __all__.

    chain = causes(error)
    if any(_LASTING.search(str(each)) for each in chain):
        return None
    for each in chain:
        if isinstance(response := getattr(each, "response", None), httpx.Response):
            is_passing = response.status_code in (408, 429) or response.status_code >= 500
            return each if is_passing else None
        if isinstance(each, httpx.ProxyError):  # Its text begins with the proxy's status.
            return each if str(each).startswith("5") else None
        kinds = (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError)
        if isinstance(each, (*kinds, ConnectionError)) or _BROKEN_OFF.search(str(each)):
            return each
    return None


@contextmanager
def limited_waits() -> Iterator[None]:
    """The hub's client has no time-out for its API, and so would wait for ever for a silent hub.

    A program that calls Refine shares that client, and its own uploads may take long.
    """
    from huggingface_hub import constants, get_session

    hooks = [] if constants.is_offline_mode() else get_session().event_hooks["request"]
    hooks.append(_set_timeout)
    try:
        yield
    finally:
        hooks.remove(_set_timeout)


def _set_timeout(request: Any) -> None:
    from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT

    limits = request.extensions["timeout"].items()
    request.extensions["timeout"] = {k: limit or 3 * HF_HUB_ETAG_TIMEOUT for k, limit in limits}
