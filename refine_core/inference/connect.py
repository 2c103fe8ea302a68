"""Opening the Generator that settings describe."""

from refine_core.config import Endpoint, Precision
from refine_core.inference.generator import Generator
from refine_core.storage.journal import UNKEPT, Journal


def connect(
    endpoint: Endpoint,
    precision: Precision = "auto",
    trust_remote_code: bool = False,
    journal: Journal = UNKEPT,
) -> Generator:
    """Only a local model imports torch."""
    if endpoint.url:
        from refine_core.inference.endpoint import EndpointGenerator

        return EndpointGenerator(endpoint, journal)
    from refine_core.inference.local import LocalGenerator
    from refine_core.inference.models import ModelSpec

    spec = ModelSpec(endpoint.model, precision=precision, trust_remote_code=trust_remote_code)
    return LocalGenerator.load(spec, endpoint.concurrency, journal)
