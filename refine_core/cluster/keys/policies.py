"""What each of the store's keys may do, and which outputs a job may have a key for."""

import re
from typing import Any

from refine_core.errors import InputError
from refine_core.storage.store import is_plain_path

Policy = dict[str, Any]

_ALL = "arn:aws:s3:::*"
_READ = ["s3:GetBucketLocation", "s3:ListBucket", "s3:GetObject"]
_WRITE = [
    "s3:PutObject",
    "s3:DeleteObject",
    "s3:AbortMultipartUpload",
    "s3:ListMultipartUploadParts",
]


def reader() -> Policy:
    return _policy()


def person() -> Policy:
    buckets = ["s3:ListAllMyBuckets", "s3:CreateBucket", "s3:ListBucketMultipartUploads"]
    return _policy({"Effect": "Allow", "Action": [*_WRITE, *buckets], "Resource": [_ALL]})


def job(output: str) -> Policy:
    below = f"arn:aws:s3:::{output.removeprefix('s3://')}/*"
    return _policy({"Effect": "Allow", "Action": _WRITE, "Resource": [below]})


def _policy(*more: Policy) -> Policy:
    read = {"Effect": "Allow", "Action": _READ, "Resource": [_ALL]}
    # Unless it is denied, every user may change its own secret and make further keys.
    no_admin = {"Effect": "Deny", "Action": ["admin:*"]}
    return {"Version": "2012-10-17", "Statement": [read, no_admin, *more]}


def is_below(inner: str, outer: str) -> bool:
    return inner.startswith(f"{outer}/")


def check_output(output: str, runs: str, uploads: str) -> None:
    """Raise unless a key for all that is below `output` would reach one run only."""
    path = output.removeprefix("s3://").partition("/")[2]
    if wildcard := re.search(r"[*?]|\$\{", output):
        raise InputError(f"the store would take its `{wildcard[0]}` for a pattern")
    if not path:
        raise InputError("it is a whole bucket")
    if not is_plain_path(path):
        raise InputError("it has `//`, `.` or `..` in its path")
    if output == runs or is_below(runs, output):
        raise InputError(f"it holds all runs, which are in {runs}")
    is_upload = is_below(output, uploads) and not (
        is_below(output, runs) and len(runs) >= len(uploads)
    )
    if output == uploads or is_below(uploads, output) or is_upload:
        raise InputError(f"it overlaps the uploads, which are in {uploads}")
