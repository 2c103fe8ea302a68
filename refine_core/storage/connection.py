"""Reaching an S3 server: its settings, bounded retries, and what its errors mean."""

import configparser
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar
from urllib.parse import urlsplit

import certifi
import urllib3
from minio import Minio
from minio.credentials import AWSConfigProvider, Credentials, Provider, StaticProvider
from minio.error import InvalidResponseError, S3Error, ServerError

from refine_core.config.environment import STORE_PATIENCE, seconds
from refine_core.errors import InputError, RefineError, TransientError
from refine_core.retries import retry
from refine_core.telemetry.progress import duration

logger = logging.getLogger(__name__)

T = TypeVar("T")

KEY, SECRET = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
REFUSAL = "REFINE_STORE_REFUSAL"
"""Why a platform gave a job no key. It stands in the place of one."""

_AWS = "https://s3.amazonaws.com"
# A store that has never answered is more likely mistyped than restarting.
_FIRST_PATIENCE = 10.0
_TRANSIENT_STATUS = (408, 429, 500, 502, 503, 504)
_TRANSIENT_CODES = ("RequestTimeout", "NoSuchUpload", "IncompleteBody", "InternalError", "SlowDown")
_KEY_CODES = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId")
_REGION_CODES = ("AuthorizationHeaderMalformed", "PermanentRedirect", "InvalidRegion")
_FULL_CODES = ("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded")
_FAULTS = (S3Error, ServerError, InvalidResponseError, urllib3.exceptions.HTTPError)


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
                region=os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"),
                credentials=_credentials(),
                http_client=_pool(),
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
            if status in _TRANSIENT_STATUS:
                return None
            return InputError(
                f"{self.url} did not answer as an S3 server (HTTP {status}). Check the scheme and "
                "port in AWS_ENDPOINT_URL: MinIO's console has another port than its API."
            )
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return InputError(
                f"The certificate of {self.url} is not trusted ({_cause(error)}). "
                "Set AWS_CA_BUNDLE to the file of the authority that signed it."
            )
        if "WRONG_VERSION_NUMBER" in str(error):
            return InputError(f"{self.url} does not speak TLS. Use http:// in AWS_ENDPOINT_URL.")
        return None

    def _refusal(self, error: S3Error, uri: str) -> RefineError | None:
        if error.code in _FULL_CODES:
            return RefineError(f"The store has no room for {uri}. Free some, then run again.")
        if error.code in _TRANSIENT_CODES or error.response.status in _TRANSIENT_STATUS:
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


class _CredentialsFile(AWSConfigProvider):
    """minio reads it for each request, so a key that is rotated during a run takes effect.

    Its `ChainedProvider` would keep the first key for ever.
    """

    def __init__(self) -> None:
        usual = os.path.expanduser("~/.aws/credentials")  # noqa: PTH111
        file = os.environ.get("AWS_SHARED_CREDENTIALS_FILE") or usual
        profile = os.environ.get("AWS_PROFILE") or "default"
        super().__init__(file, profile)
        self._place = f"[{profile}] in {file}"
        self._last: Credentials | None = None

    def retrieve(self) -> Credentials:
        with suppress(ValueError, configparser.Error):  # It may be in the middle of a rewrite.
            self._last = super().retrieve()
        if self._last is None:
            raise InputError(
                "There are no S3 credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                f"put them under {self._place}."
            )
        return self._last


def is_configured() -> bool:
    """Whether this machine says anything of where `s3://` leads."""
    if any(os.environ.get(name) for name in (KEY, SECRET)):
        return True
    with suppress(InputError):
        return endpoint() != _AWS or bool(_CredentialsFile().retrieve())
    return False


def _credentials() -> Provider:
    """The environment or a file, and never a cloud's metadata address.

    `EnvAWSProvider` would sign with the line break that often ends a Secret's value.
    """
    names = (KEY, SECRET, "AWS_SESSION_TOKEN")
    key, secret, token = (os.environ.get(name, "").strip() for name in names)
    if bool(key) != bool(secret):
        raise InputError(f"{names[not key]} is set, but {names[bool(key)]} is not. Set both.")
    for name, value in zip(names, (key, secret, token), strict=True):
        if not (value.isascii() and value.isprintable()):
            raise InputError(f"{name} holds a line break or a letter beyond ASCII. Copy it again.")
    if not key and (refusal := os.environ.get(REFUSAL)):
        raise InputError(refusal)
    provider = StaticProvider(key, secret, token or None) if key else _CredentialsFile()
    provider.retrieve()
    return provider


def _pool() -> urllib3.PoolManager:
    name = "AWS_CA_BUNDLE" if os.environ.get("AWS_CA_BUNDLE") else "SSL_CERT_FILE"
    authorities = os.environ.get(name) or certifi.where()
    if not os.path.isfile(authorities):  # noqa: PTH113
        raise InputError(f"{name} names {authorities}, which is not a file. Correct or unset it.")
    # These retries save a large upload from starting over for one lost part.
    retries = urllib3.Retry(
        total=2,
        redirect=False,
        backoff_factor=0.1,
        allowed_methods=None,
        status_forcelist=_TRANSIENT_STATUS,
        raise_on_status=False,
        respect_retry_after_header=False,
    )
    timeout = urllib3.Timeout(connect=10, read=60)
    return urllib3.PoolManager(maxsize=32, ca_certs=authorities, retries=retries, timeout=timeout)


def _cause(error: BaseException) -> str:
    if isinstance(error, S3Error):
        return str(error.code)
    while deeper := getattr(error, "__cause__", None):
        error = deeper
    return str(error)[:200]
