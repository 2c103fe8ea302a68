"""A Generator for OpenAI-compatible servers."""

import json
import logging
import os
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import TYPE_CHECKING, Any, TypeVar

import openai

from refine_core.config.environment import SERVER_PATIENCE, seconds
from refine_core.config.job import Endpoint
from refine_core.data.records import Message
from refine_core.errors import InputError, RefineError, TransientError, excerpt, suggest
from refine_core.generation.api_keys import KeyRefusedError, how_to_give_key, key_for
from refine_core.generation.generator import Completion, Prompt, Sampling, is_begun, split_reasoning
from refine_core.generation.tool_calls import Schema, call_of, with_call_ids
from refine_core.retries import retry
from refine_core.storage.journal import UNKEPT, Journal
from refine_core.telemetry import life, meter
from refine_core.telemetry.progress import Progress, duration

if TYPE_CHECKING:
    from refine_core.generation.decoding import Sampled
    from refine_core.generation.vllm import Request

logger = logging.getLogger(__name__)

_PASSING_STATUS = (408, 409, 429)
_LOADING_STATUS = (502, 503, 504)
_REFUSED_PROMPT_STATUS = (400, 413, 422)
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
_PROBE_SECONDS = 15
_ACCOUNT_HEADERS = ("OpenAI-Organization", "OpenAI-Project")
_ROUNDING = 1e-3

T = TypeVar("T")

Turn = tuple[Prompt, Sampling, int, Sequence[Schema]]
"""A conversation so far, how to go on, the episode's number, and its tools."""
Draw = Callable[["Request", Container[str]], tuple["Sampled", str]]
"""Every token must come from weights with one of the labels. It also gives the first token's."""


class EndpointGenerator:
    """Keeps at most `concurrency` requests in flight, which are all that a stop can lose.

    The client library retries connection errors, time-outs, 408, 409, 429 and 5xx with backoff,
    and waits as long as Retry-After asks, up to two minutes.
    """

    def __init__(self, endpoint: Endpoint, journal: Journal = UNKEPT) -> None:
        self._endpoint, self.journal, self._key = endpoint, journal, key_for(endpoint)

    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        title: str | None = None,
        logprobs: bool = False,
    ) -> list[Completion]:
        client = self._client(self._endpoint.timeout, self._endpoint.retries)
        results = self.journal.open([prompts, asdict(sampling), *["raw"] * logprobs], title)
        done = {index: Completion(**values) for index, values in results.rows.items()}
        waiting = [index for index in range(len(prompts)) if index not in done]
        if waiting and os.environ.get(SERVER_PATIENCE):
            self.wait()

        def complete(index: int) -> tuple[int, Completion]:
            completion = self._complete(client, prompts[index], sampling, index, (), logprobs)
            if not completion.refusal:
                results.add({index: asdict(completion)})
            return index, completion

        # Unlike an executor's, these threads do not keep a stopped process waiting for replies.
        threads = ThreadPool(self._endpoint.concurrency)
        with client, threads, Progress(title, len(prompts), len(done)) as progress:
            for index, completion in threads.imap_unordered(complete, waiting):
                done[index] = completion
                meter.add("tokens_total", completion.tokens or 0, "sampled")
                progress.advance()
        # Refusals are kept too, since later requests are built on who is left. If all were
        # refused, the server is at fault, and may be mended before the next run.
        if results.rows and (refused := [i for i in waiting if done[i].refusal]):
            results.add({index: asdict(done[index]) for index in refused})
        return [done[index] for index in range(len(prompts))]

    def take_turns(self, turns: Sequence[Turn]) -> list[Completion]:
        """One turn each of several episodes. The server shows the tools, and reads the calls."""
        if os.environ.get(SERVER_PATIENCE):
            self.wait()
        client = self._client(self._endpoint.timeout, self._endpoint.retries)
        with client, ThreadPool(self._endpoint.concurrency) as threads:
            completions = threads.starmap(partial(self._complete, client), turns, chunksize=1)
        meter.add("tokens_total", sum(each.tokens or 0 for each in completions), "sampled")
        return completions

    def wait(self) -> None:
        """For a server that is still loading."""
        with self._client(timeout=10, retries=0) as client:
            self._await_server(client)

    @contextmanager
    def sampling(self) -> Iterator[tuple[ThreadPool, Draw]]:
        """Token ids in, and ids with their log-probabilities out. Only vLLM's server does that."""

        def draw(request: "Request", labels: Container[str]) -> tuple["Sampled", str]:
            body = {"model": self._endpoint.model, "prompt": request.prompt, **request.sampling}
            body |= {"logprobs": 0, "return_token_ids": True, "return_weight_versions": True}
            try:
                with life.own_limit(self._endpoint.timeout):
                    reply: Any = client.post("/completions", body=body, cast_to=object)
            except openai.APIError as error:
                raise self._explain(error) from None
            [choice] = reply["choices"]
            used = [span["version"] for span in choice.get("weight_versions") or ()]
            if not used or not all(label in labels for label in used):
                raise TransientError(
                    f"{self._endpoint.url} sampled from other weights than it was sent: it "
                    "restarted, or another run uses it. Give each run its own, then run again."
                )
            meter.add("tokens_total", len(ids := choice["token_ids"]), "sampled")
            meter.made_progress()
            return request.sampled(ids, choice["logprobs"]["token_logprobs"]), used[0]

        client = self._client(self._endpoint.timeout, self._endpoint.retries)
        with client, ThreadPool(self._endpoint.concurrency) as threads:
            yield threads, draw

    def tokenize(self, conversations: Sequence[Prompt]) -> list[tuple[list[int], int]]:
        """Each one's ids in vLLM's chat template, with the most tokens that the server reads."""
        bodies = [
            {
                "messages": [*map(_for_server, with_call_ids(turns))],
                "add_generation_prompt": not is_begun(turns),
            }
            for turns in conversations
        ]
        return self._post(
            self._beside("tokenize"),
            bodies,
            lambda _, reply: ([*map(int, reply["tokens"])], int(reply["max_model_len"])),
        )

    def detokenize(self, ids: Sequence[int]) -> str:
        route = self._beside("detokenize")
        return self._post(route, [{"tokens": ids}], lambda _, reply: str(reply["prompt"]))[0]

    def prompt_logprobs(self, rows: Sequence[Sequence[int]]) -> list[list[float]]:
        """vLLM's log-probability of each token but a row's first, before any temperature."""

        def read(body: Any, reply: Any) -> list[float]:
            given = zip(body["prompt"][1:], reply["choices"][0]["prompt_logprobs"][1:], strict=True)
            return [float(own[str(token)]["logprob"]) for token, own in given]

        bodies = [{"prompt": ids, "max_tokens": 1, "prompt_logprobs": 0} for ids in rows]
        found = self._post("/completions", bodies, read)
        if not all(logprob < _ROUNDING for row in found for logprob in row):
            raise InputError(
                f"{self._endpoint.url} gave numbers that are no log-probabilities. "
                "Start it without --logprobs-mode."
            )
        return found

    def _beside(self, route: str) -> str:
        """vLLM's own routes are not under /v1."""
        return f"{str(self._endpoint.url).rstrip('/').removesuffix('/v1')}/{route}"

    def _post(
        self, route: str, bodies: Sequence[dict[str, Any]], read: Callable[[Any, Any], T]
    ) -> list[T]:
        """`read` gets a request with its reply."""

        def ask(body: dict[str, Any]) -> T:
            try:
                with life.own_limit(self._endpoint.timeout):
                    named = {"model": self._endpoint.model, **body}
                    return read(body, client.post(route, body=named, cast_to=object))
            except openai.APIError as error:
                raise self._explain(error) from None
            except (LookupError, TypeError, ValueError):
                name = route.rpartition("/")[2]
                raise InputError(
                    f"{self._endpoint.url} did not answer /{name} as vLLM does."
                ) from None

        client = self._client(self._endpoint.timeout, self._endpoint.retries)
        with client, ThreadPool(self._endpoint.concurrency) as threads:
            return [*threads.imap(ask, bodies)]

    def probe(self) -> None:
        """Raise unless the server has the model. Some list none, or not all, and so are asked."""
        url, model, served = self._endpoint.url, self._endpoint.model, list[str]()
        retries = min(1, self._endpoint.retries)
        with self._client(_PROBE_SECONDS, retries) as client:
            try:
                served = [each.id for each in client.models.list().data]
            except openai.APIConnectionError as error:
                raise self._explain(error) from None
            except (openai.APIError, AttributeError, TypeError, ValueError):
                pass
        if model in served:
            return
        with self._client(min(self._endpoint.timeout, 10 * _PROBE_SECONDS), retries) as client:
            try:
                self._complete(client, [{"role": "user", "content": "Hello"}], Sampling(1), 0)
            except InputError as error:
                if not served or isinstance(error, KeyRefusedError):
                    raise
                cause = f"{url} does not serve {model!r}."
                raise InputError(f"{cause} {suggest(model, map(str, served[:20]))}") from None

    def _client(self, timeout: float, retries: int) -> openai.OpenAI:
        """The library would send any server what its own variables hold, so each is overridden."""
        lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
        ambient = [line.partition(":")[0].strip() for line in lines if ":" in line]
        headers: dict[str, Any] = dict.fromkeys([*ambient, *_ACCOUNT_HEADERS], openai.omit)
        key = self._key or "none"
        return openai.OpenAI(
            base_url=self._endpoint.url,
            api_key=key,
            default_headers=headers | {"Authorization": f"Bearer {key}"},
            timeout=openai.Timeout(timeout, connect=10),
            max_retries=retries,
        )

    @life.own_limit()
    def _await_server(self, client: openai.OpenAI) -> None:
        """Any answer of its own will do: the first real request explains a wrong key or name."""
        patience, url = seconds(SERVER_PATIENCE), self._endpoint.url

        def ask() -> None:
            try:
                client.get("/models", cast_to=str)
            except openai.APIError as error:
                if getattr(error, "status_code", 503) in _LOADING_STATUS:
                    raise self._explain(error) from None

        waiting = f"Waiting up to {duration(patience)} for {url} to answer."
        retry(ask, TransientError, patience, on_first=lambda _: logger.info(waiting))

    def _complete(
        self,
        client: openai.OpenAI,
        prompt: Prompt,
        sampling: Sampling,
        index: int,
        tools: Sequence[Schema] = (),
        logprobs: bool = False,
    ) -> Completion:
        options: dict[str, Any] = {
            "messages": [*map(_for_server, with_call_ids(prompt))],
            "tools": [*tools] or None,
            "max_tokens": sampling.max_tokens,
            # With one seed for all, the samples of a problem would be copies of each other.
            "seed": (sampling.seed * 1_000_003 + index) % 2**31,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "logprobs": logprobs or None,
        }
        if sampling.thinking is not None and self._endpoint.thinking_switch:
            options["extra_body"] = {"chat_template_kwargs": {"enable_thinking": sampling.thinking}}
        if is_begun(prompt):
            options["extra_body"] = options.get("extra_body", {}) | _CONTINUE
        options = {name: value for name, value in options.items() if value is not None}
        try:
            with life.own_limit(self._endpoint.timeout):
                reply = client.chat.completions.create(model=self._endpoint.model, **options)
            choice = reply.choices[0]
            content = choice.message.content or ""
            text, reasoning = split_reasoning(content)
            given: Any = choice.message.tool_calls or ()
            calls = [call_of(call.function.name, call.function.arguments) for call in given]
            tokens = (logprobs and choice.logprobs and choice.logprobs.content) or ()
            drawn = [(str(each.token), float(each.logprob)) for each in tokens]
        except openai.APIError as error:
            if sampling.skip_refused and getattr(error, "status_code", 0) in _REFUSED_PROMPT_STATUS:
                return Completion("", refusal=str(self._explain(error)))
            raise self._explain(error) from None
        except (AttributeError, IndexError, TypeError, ValueError):
            raise InputError(
                f"{self._endpoint.url} did not answer with a chat completion. "
                "Check the address; it usually ends in /v1."
            ) from None
        extra = choice.message.model_extra or {}
        apart = extra.get("reasoning") or extra.get("reasoning_content")
        if is_begun(prompt):
            text, apart, reasoning = "</think>".join(filter(None, (apart, content))), None, None
        return Completion(
            text,
            apart or reasoning,
            reply.usage.completion_tokens if reply.usage else None,
            truncated=choice.finish_reason == "length",
            tool_calls=calls or None,
            logprobs=drawn or None,
        )

    def _explain(self, error: openai.APIError) -> RefineError:
        endpoint = self._endpoint
        said = excerpt(error.message.replace(self._key, "***") if self._key else error.message, 400)
        status = error.status_code if isinstance(error, openai.APIStatusError) else None
        if status in (401, 403):
            return KeyRefusedError(
                f"{endpoint.url} refused the key (HTTP {status}). {how_to_give_key(endpoint)}"
            )
        if status and status < 500 and status not in _PASSING_STATUS:
            return InputError(
                f"{endpoint.url} refused a request for {endpoint.model!r}: {said}. Check the "
                "address, the model's name, and that the token limit fits its context."
            )
        return TransientError(
            f"{endpoint.url} gave no answer: {said}. Check that the server is up, then run again."
        )


def _for_server(turn: Message) -> Message:
    """The API takes a call's arguments as text."""
    calls = [
        call | call_of(call["function"]["name"], json.dumps(call["function"]["arguments"]))
        for call in turn.get("tool_calls", ())
    ]
    return turn | {"tool_calls": calls} if calls else turn
