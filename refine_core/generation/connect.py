"""Opening the Generator that settings describe."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from refine_core.config.job import Endpoint
from refine_core.generation.generator import Generator
from refine_core.storage.journal import UNKEPT, Journal

if TYPE_CHECKING:
    from refine_core.generation.local import TokenGenerator
    from refine_core.models.loading import ModelSpec


@contextmanager
def connect(endpoint: Endpoint, journal: Journal = UNKEPT, **how: Any) -> Iterator[Generator]:
    """`how` are fields of a local model's `ModelSpec`. Only such a model imports torch."""
    if endpoint.url:
        from refine_core.generation.endpoint import EndpointGenerator

        yield EndpointGenerator(endpoint, journal)
        return
    from refine_core.models.loading import ModelSpec

    with open_model(ModelSpec(endpoint.model, **how), endpoint.concurrency, journal) as generator:
        yield generator


def open_model(spec: "ModelSpec", batch_size: int, journal: Journal) -> "closing[TokenGenerator]":
    from refine_core.generation.local import LocalGenerator
    from refine_core.generation.vllm import VllmGenerator

    if spec.on_vllm:
        return closing(VllmGenerator(spec, journal))
    return closing(LocalGenerator.load(spec, batch_size, journal))
