"""The Store on an S3 bucket, be it MinIO's or AWS's."""

import hashlib
import io
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TypeVar

from minio.deleteobjects import DeleteObject
from minio.error import S3Error, ServerError
from minio.helpers import ObjectWriteResult
from urllib3 import BaseHTTPResponse

from refine_core.errors import InputError
from refine_core.storage.connection import Connection
from refine_core.storage.files import new_file, sha256
from refine_core.storage.store import Entry, is_plain_path, is_utf8, join
from refine_core.telemetry import life

T = TypeVar("T")

# An upload holds four parts in memory, and S3 allows it 10,000.
_PART_BYTES = 16 * 2**20
_MOST_PARTS = 10_000
_LOCATION = re.compile(r"s3://([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(?:/(.*?))?/*", re.DOTALL)


class _UploadMarks:
    """minio's `progress`, which it tells of each part that it takes up."""

    def set_meta(self, object_name: str, total_length: int) -> None:
        pass

    def update(self, length: int) -> None:
        life.mark()


class S3Store:
    def __init__(self, location: str) -> None:
        match = _LOCATION.fullmatch(location)
        self.bucket, self.root = (match[1], match[2] or "") if match else ("", "")
        if not match or re.search(r"\.\.|\.-|-\.", self.bucket) or not is_plain_path(self.root):
            raise InputError(
                f"{location} is not an S3 address. Write s3://BUCKET/PATH, with a bucket of 3 to "
                "63 small letters, digits or hyphens, and no `//`, `.` or `..` in the path."
            )
        if not is_utf8(location):
            raise InputError(f"{location!r} is not an S3 address: it must be UTF-8 text.")
        self.connection = Connection()
        self._client = self.connection.client

    def uri(self, key: str = "") -> str:
        return f"s3://{join(self.bucket, self.root, key)}"

    def read(self, key: str) -> bytes | None:
        return self._get(key, lambda response: response.read())

    def write(self, key: str, content: bytes) -> None:
        put, name = self._client.put_object, join(self.root, key)
        self._put(key, lambda: put(self.bucket, name, io.BytesIO(content), len(content)))

    def upload(self, path: Path, key: str) -> Entry:
        put, name, size = self._client.fput_object, join(self.root, key), path.stat().st_size
        part = max(_PART_BYTES, math.ceil(size / _MOST_PARTS))
        kind = "text/html" if path.suffix == ".html" else "application/octet-stream"
        send = partial(put, self.bucket, name, str(path), kind, part_size=part)
        return Entry(size, self._put(key, lambda: send(progress=_UploadMarks())))

    def download(self, key: str, path: Path) -> Entry | None:
        """minio's `fget_object` would unpack gzip, skip the fsync, and delete the old file first.

        It also takes the ETag from an earlier request, when the object may have been another.
        """

        def save(response: BaseHTTPResponse) -> Entry:
            with new_file(path) as file:
                file.writelines(_chunks(response))
                return Entry(file.tell(), response.headers.get("ETag", "").strip('"'))

        return self._get(key, save)

    def holds(self, key: str, entry: Entry, path: Path) -> bool:
        """Compare by content. An ETag is no hash of it once the object is in parts or encrypted."""

        def digest(response: BaseHTTPResponse) -> str:
            total = hashlib.sha256()
            for chunk in _chunks(response):
                total.update(chunk)
            return total.hexdigest()

        return path.stat().st_size == entry.size and self._get(key, digest) == sha256(path)

    def list(self, key: str) -> dict[str, Entry]:
        name = join(self.root, key)

        def below() -> dict[str, Entry]:
            objects = self._client.list_objects(self.bucket, name and f"{name}/", recursive=True)
            # Consoles mark a folder with an empty object whose name ends in a slash.
            files = (each for each in objects if not each.is_dir)
            start = len(self.root) + 1 if self.root else 0
            return {str(f.object_name)[start:]: Entry(f.size or 0, f.etag or "") for f in files}

        def itself() -> dict[str, Entry]:
            # Of all names with this start, the name itself is listed first.
            first = next(self._client.list_objects(self.bucket, name), None)
            if first is None or first.object_name != name:
                return {}
            return {key: Entry(first.size or 0, first.etag or "")}

        return self._call(key, lambda: below() or (itself() if name else {}))

    def delete(self, key: str) -> None:
        objects = [DeleteObject(join(self.root, found)) for found in self.list(key)]
        refused = self._call(key, lambda: [*self._client.remove_objects(self.bucket, objects)])
        if refused:
            raise InputError(
                f"Cannot delete s3://{self.bucket}/{refused[0].name} ({refused[0].code}). "
                "Check that the key may delete there, then run again."
            )

    def _put(self, key: str, send: Callable[[], ObjectWriteResult]) -> str:
        """Return the ETag. AWS may fail to join the parts after status 200, which minio misses."""

        def request() -> str:
            if not (etag := send().etag):
                raise ServerError("the upload was not completed", 500)
            return etag

        return self._call(key, request)

    def _get(self, key: str, use: Callable[[BaseHTTPResponse], T]) -> T | None:
        def request() -> T | None:
            try:
                response = self._client.get_object(self.bucket, join(self.root, key))
            except S3Error as error:
                if error.code == "NoSuchKey":
                    return None
                raise
            with closing(response):
                return use(response)

        return self._call(key, request)

    def _call(self, key: str, request: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return request()
            except Exception:  # Only now, or a rank that polls the store would seem alive.
                retrying.enter_context(life.own_limit())
                raise

        with ExitStack() as retrying:
            return self.connection.call(self.uri(key), attempt)


def _chunks(response: BaseHTTPResponse) -> Iterator[bytes]:
    """As stored: urllib3 would unpack an object whose Content-Encoding is gzip."""
    return response.stream(2**20, decode_content=False)
