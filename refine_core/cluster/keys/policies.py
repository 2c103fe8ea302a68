"""What each of the store's keys may do, and which outputs a job may have a key for."""

import re
from typing import Any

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


def are_nested(one: str, other: str) -> bool:
    return _is_below(one, other) or _is_below(other, one)


def fault_of(output: str, runs: str, uploads: str) -> str | None:
    """Why no job may have a key for all that is below `output`, whatever the store holds."""
    path = output.removeprefix("s3://").partition("/")[2]
    if wildcard := re.search(r"[*?]|\$\{", output):
        return f"the store would take its `{wildcard[0]}` for a pattern"
    if not path:
        return "it is a whole bucket"
    if not is_plain_path(path):
        return "it has `//`, `.` or `..` in its path"
    if output == runs or _is_below(runs, output):
        return f"it holds all runs, which are in {runs}"
    # Where the runs are kept among the uploads, each output is too.
    is_upload = _is_below(output, uploads) and not _is_below(f"{runs}/", uploads)
    if output == uploads or _is_below(uploads, output) or is_upload:
        return f"it overlaps the uploads, which are in {uploads}"
    return None


def _is_below(inner: str, outer: str) -> bool:
    return inner.startswith(f"{outer}/")
