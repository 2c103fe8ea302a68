"""Trusting a private certificate authority beside the public ones."""

import os
import ssl
import tempfile
from pathlib import Path

import certifi

from refine_core.errors import InputError

EXTRA = "REFINE_EXTRA_CA_FILE"


def trust_extra_authorities() -> None:
    """Each library takes one file in place of its own list, so this writes one that has both.

    The file outlives the process, which may become a model server by `exec`.
    """
    if not (extra := os.environ.pop(EXTRA, "")):
        return
    try:
        ssl.create_default_context(cafile=extra)
    except OSError as error:
        raise InputError(
            f"{EXTRA} names {extra}, which holds no certificates in PEM ({error.strerror}). "
            "Correct it, or on a cluster the platform's value `authorities`."
        ) from None
    public = filter(None, (certifi.where(), ssl.get_default_verify_paths().cafile))
    with tempfile.NamedTemporaryFile(prefix="authorities-", suffix=".pem", delete=False) as bundle:
        bundle.write(b"\n".join(Path(file).read_bytes() for file in (*public, extra)))
    os.environ.update(dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"), bundle.name))
