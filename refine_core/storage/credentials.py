"""Where the key for a store comes from."""

import configparser
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import urllib3
from minio.credentials import (
    AWSConfigProvider,
    Credentials,
    Provider,
    StaticProvider,
    WebIdentityProvider,
)
from minio.error import ServerError

from refine_core.errors import InputError
from refine_core.storage.pool import TRANSIENT_STATUS, pool

KEY, SECRET = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
REFUSAL = "REFINE_STORE_REFUSAL"
"""Why a platform gave a job no key. It stands in the place of one."""

_TOKEN_FILE = "AWS_WEB_IDENTITY_TOKEN_FILE"
_PASSING_CODES = ("Throttling", "IDPCommunicationError", "ExpiredTokenException")


def region() -> str | None:
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")


def has_web_identity() -> bool:
    return bool(os.environ.get(_TOKEN_FILE))


def has_key() -> bool:
    if any(os.environ.get(name) for name in (KEY, SECRET)):
        return True
    with suppress(InputError):
        return bool(_CredentialsFile().retrieve())
    return False


def provider() -> Provider:
    """The environment, a file or a web identity, and never a cloud's metadata address.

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
    if key:
        return StaticProvider(key, secret, token or None)
    file = _CredentialsFile()
    try:
        file.retrieve()
    except InputError:
        if has_web_identity():
            return _web_identity()
        raise
    return file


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


def sts_endpoint() -> str:
    """Never the store's own address unless it is named, since the token is as good as a key."""
    own = region() or "us-east-1"
    usual = f"https://sts.{own}.amazonaws.com{'.cn' if own.startswith('cn-') else ''}"
    return (os.environ.get("AWS_ENDPOINT_URL_STS") or usual).strip().rstrip("/")


def _web_identity() -> Provider:
    """minio's `IamAwsProvider` would do this too, but falls back on the metadata address."""
    file, url = Path(os.environ[_TOKEN_FILE]), sts_endpoint()

    def token() -> dict[str, str]:
        try:
            return {"access_token": file.read_text(errors="replace").strip()}
        except OSError as error:
            raise InputError(
                f"{_TOKEN_FILE} names {file}, which cannot be read ({error.strerror}). "
                "Correct or unset it."
            ) from None

    token()
    return WebIdentityProvider(
        jwt_provider_func=token,
        sts_endpoint=url,
        role_arn=os.environ.get("AWS_ROLE_ARN"),
        role_session_name=os.environ.get("AWS_ROLE_SESSION_NAME"),
        http_client=cast("urllib3.PoolManager", _TokenService(url)),
    )


class _TokenService:
    """minio's own error drops the service's reason, and quotes the address with the token in it."""

    def __init__(self, url: str) -> None:
        # urllib3 would log that address with each retry.
        self._url, self._pool = url, pool(url, retries=False)

    def urlopen(self, method: str, url: str, **options: Any) -> urllib3.BaseHTTPResponse:
        try:
            reply = self._pool.urlopen(method, url, **options)
        except urllib3.exceptions.HTTPError as error:
            cause = str(error).replace(url.partition("?")[2], "")
            raise ServerError(f"{self._url} gave no key: {cause}", 503) from None
        text = reply.data.decode(errors="replace")
        if reply.status == 200 and "<Credentials>" in text:
            return reply
        said = ": ".join(re.findall("<(?:Code|Message)>([^<]*)", text)) or f"HTTP {reply.status}"
        if reply.status in TRANSIENT_STATUS or said.startswith(_PASSING_CODES):
            raise ServerError(f"{self._url} gave no key: {said}", 503)
        raise InputError(
            f"{self._url} gave no key for the token in {_TOKEN_FILE} ({said}). Check AWS_ROLE_ARN, "
            "and that the role trusts this service account."
        )
