"""Reaching an S3 server: its settings, bounded retries, and what its errors mean."""

import logging
import os
import time
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import urlsplit

import urllib3
from minio import Minio
from minio.error import InvalidResponseError, S3Error, ServerError

from refine_core.config.environment import STORE_PATIENCE, seconds
from refine_core.errors import InputError, RefineError, TransientError
from refine_core.retries import retry
from refine_core.storage import credentials
from refine_core.storage.pool import TRANSIENT_STATUS, pool
from refine_core.telemetry.progress import duration

logger = logging.getLogger(__name__)

T = TypeVar("T")

_AWS = "https://s3.amazonaws.com"
# A store that has never answered is more likely mistyped than restarting.
_FIRST_PATIENCE = 10.0
_TRANSIENT_CODES = ("RequestTimeout", "NoSuchUpload", "IncompleteBody", "InternalError", "SlowDown")
_KEY_CODES = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId")
_REGION_CODES = ("AuthorizationHeaderMalformed", "PermanentRedirect", "InvalidRegion")
_FULL_CODES = ("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded")
_FAULTS = (S3Error, ServerError, InvalidResponseError, urllib3.exceptions.HTTPError)
# These retries save a large upload from starting over for one lost part.
_RETRIES = urllib3.Retry(
    total=2,
    redirect=False,
    backoff_factor=0.1,
    allowed_methods=None,
    status_forcelist=TRANSIENT_STATUS,
    raise_on_status=False,
    respect_retry_after_header=False,
)


def endpoint() -> str:
    url = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or _AWS
    return url.strip().rstrip("/")


class Connection:
    def __init__(self) -> None:
        self.url = endpoint()
        self._answered = self._down = self._cancelled = False
        try:
            parts = urlsplit(self.url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError
            self.client = Minio(
                self.url.partition("://")[2],
                secure=parts.scheme == "https",
                region=credentials.region(),
                credentials=credentials.provider(),
                http_client=pool(self.url, _RETRIES),
            )
        except InputError:
            raise
        except ValueError:  # Not quoted, since it may hold a password.
            raise InputError(
                "AWS_ENDPOINT_URL or AWS_REGION is not valid. Write the address as "
                "http://HOST:PORT or https://HOST, with no path and no password."
            ) from None

    def stop_retrying(self) -> None:
        """For the last writes of a run that is ending anyway."""
        self._cancelled = True

    def call(self, uri: str, request: Callable[[], T]) -> T:
        """Repeat a request on `uri` after transient faults, until the patience runs out.

        minio's own retries cannot do this. They are counted and not timed, see only the status and
        not the error's code, and end once a download has begun.
        """
        patience = seconds(STORE_PATIENCE, None if self._answered else _FIRST_PATIENCE)
        faults: list[float] = []

        def attempt() -> T:
            try:
                return request()
            except _FAULTS as error:
                if permanent := self._permanent(error, uri):
                    raise permanent from None
                faults.append(time.monotonic())
                raise

        def report(_: object) -> None:
            if not self._down:
                logger.warning(f"{self.url} does not answer. Trying for {duration(patience)}.")
            self._down = True

        try:
            result = retry(
                attempt, _FAULTS, patience, on_first=report, is_cancelled=lambda: self._cancelled
            )
        except _FAULTS as error:
            raise TransientError(
                f"The store at {self.url} gave no answer for {duration(faults[-1] - faults[0])} on "
                f"{uri} ({_cause(error)}). Check AWS_ENDPOINT_URL and that it is up, "
                "then run again."
            ) from None
        if self._down:
            logger.info(f"{self.url} answers again.")
        self._answered, self._down = True, False
        return result

    def _permanent(self, error: Exception, uri: str) -> RefineError | None:
        """Explain a fault that waiting will not mend."""
        if isinstance(error, S3Error):
            return self._refusal(error, uri)
        if isinstance(error, ServerError | InvalidResponseError):
            # minio 7.2 keeps the status of a reply that is not XML only in a private member.
            status = error.status_code if isinstance(error, ServerError) else error._code
            if status in TRANSIENT_STATUS:
                return None
            return InputError(
                f"{self.url} did not answer as an S3 server (HTTP {status}). Check the scheme and "
                "port in AWS_ENDPOINT_URL: MinIO's console has another port than its API."
            )
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return InputError(
                f"The certificate of {self.url} is not trusted ({_cause(error)}). "
                "Set AWS_CA_BUNDLE to the file of the authority that signed it, or on a cluster "
                "the platform's value `authorities`."
            )
        if "WRONG_VERSION_NUMBER" in str(error):
            return InputError(f"{self.url} does not speak TLS. Use http:// in AWS_ENDPOINT_URL.")
        return None

    def _refusal(self, error: S3Error, uri: str) -> RefineError | None:
        if error.code in _FULL_CODES:
            return RefineError(f"The store has no room for {uri}. Free some, then run again.")
        if error.code in _TRANSIENT_CODES or error.response.status in TRANSIENT_STATUS:
            return None
        if error.code == "ExpiredToken":
            return TransientError("AWS_SESSION_TOKEN has expired. Renew it, then run again.")
        if error.code == "NoSuchBucket":
            return InputError(
                f"{self.url} has no bucket {uri.split('/')[2]!r}. Create it, or correct {uri}."
            )
        if error.code in _KEY_CODES:
            fix = "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN."
        elif error.code in _REGION_CODES:
            fix = "Set AWS_REGION to the bucket's region."
        else:
            fix = "Check the address, and that the key may list, read, write and delete there."
        said = (error.message or "").rstrip(".")
        return InputError(f"{self.url} refused {uri} ({error.code}: {said}). {fix}")


def is_configured() -> bool:
    """Whether this machine says anything of where `s3://` leads."""
    return endpoint() != _AWS or credentials.has_key()


def _cause(error: BaseException) -> str:
    if isinstance(error, S3Error):
        return str(error.code)
    while deeper := getattr(error, "__cause__", None):
        error = deeper
    return str(error)[:200]
