"""`refine data push` and `pull`."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from refine_core.cli.options import Namespace, PlatformName
from refine_core.errors import InputError, RefineError

if TYPE_CHECKING:
    from refine_core.storage.transfer import Transfer

logger = logging.getLogger(__name__)

Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace files that are there with other content.")
]


def push(
    source: Annotated[str, typer.Argument(metavar="PATH", help="A file or a folder.")],
    target: Annotated[str, typer.Argument(metavar="URI", help="s3://BUCKET/PATH")],
    overwrite: Overwrite = False,
    namespace: Namespace = None,
    platform: PlatformName = None,
) -> None:
    """Upload a file, or a folder's contents. A file keeps its name if URI ends in a slash."""
    from refine_core.storage import transfer

    with _store(namespace, platform):
        _report(transfer.push(source, target, overwrite))


def pull(
    source: Annotated[str, typer.Argument(metavar="URI", help="s3://BUCKET/PATH")],
    target: Annotated[str, typer.Argument(metavar="PATH", help="Where it goes.")],
    overwrite: Overwrite = False,
    namespace: Namespace = None,
    platform: PlatformName = None,
) -> None:
    """Download a file, or a folder's contents. A file keeps its name if PATH is a folder."""
    from refine_core.storage import transfer

    with _store(namespace, platform):
        _report(transfer.pull(source, target, overwrite))


@contextmanager
def _store(namespace: str | None, name: str | None) -> Iterator[None]:
    """The platform's store is meant if one is named, or if this machine knows of no other."""
    from refine_core.cluster.connection import Cluster
    from refine_core.cluster.platform import DEFAULT, Platform
    from refine_core.storage.connection import is_configured
    from refine_core.storage.credentials import has_web_identity

    with ExitStack() as stack:
        if namespace or name or not is_configured():
            try:
                platform = Platform(cluster := Cluster(namespace), name or DEFAULT)
            except RefineError as error:
                if namespace or name:
                    raise
                if not has_web_identity():
                    raise InputError(
                        "There are no S3 credentials. Set AWS_ACCESS_KEY_ID and "
                        f"AWS_SECRET_ACCESS_KEY.\nNor is there a cluster's store to use: {error}"
                    ) from None
            else:
                where = f"{platform.name} in {cluster.namespace}"
                logger.info(f"Using the store of the platform {where}.")
                stack.enter_context(platform.store())
        yield


def _report(done: "Transfer") -> None:
    same = f"; {done.unchanged} were there already" if done.unchanged else ""
    logger.info(
        f"Copied {done.copied} file{'s' * (done.copied != 1)} ({done.size / 1e6:,.1f} MB){same}."
    )
    print(done.target)
