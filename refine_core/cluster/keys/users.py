"""The store's users, managed with the root key that lies in the store's own pod."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import urllib3
from minio import Minio, MinioAdmin
from minio.credentials import Credentials, Provider

from refine_core.cluster.keys.policies import Policy
from refine_core.runs.record import FILE as RECORD

OWN = "refine-"
"""The start of the names of the issuer's policies. Users with other policies are left alone."""


@dataclass(frozen=True)
class User:
    name: str
    secret: str = field(repr=False)
    policy_name: str
    policy: Policy


class _RootKey(Provider):
    """Read for each request, since the store makes a new one whenever it starts."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def retrieve(self) -> Credentials:
        user, password = ((self._folder / name).read_text() for name in ("user", "password"))
        return Credentials(user, password)


class Users:
    def __init__(self, address: str, root_key: Path) -> None:
        key, pool = _RootKey(root_key), urllib3.PoolManager(timeout=30, retries=False)
        self._admin = MinioAdmin(endpoint=address, credentials=key, secure=False, http_client=pool)
        self._client = Minio(address, credentials=key, secure=False, http_client=pool)
        self._put: dict[str, User] = {}
        self._policies: dict[str, str] | None = None

    def policies(self) -> dict[str, str]:
        """The name of each user's policy, for the users that the issuer made."""
        if self._policies is None:
            found = json.loads(self._admin.user_list()).items()
            names = {name: user.get("policyName", "") for name, user in found}
            self._policies = {name: of for name, of in names.items() if of.startswith(OWN)}
        return self._policies

    def put(self, user: User) -> None:
        if self._put.get(user.name) != user:
            self._admin.policy_add(user.policy_name, policy=user.policy)
            self._admin.user_add(user.name, user.secret)
            self._admin.policy_set(user.policy_name, user=user.name)
            self.policies()[user.name], self._put[user.name] = user.policy_name, user

    def remove(self, name: str) -> None:
        policy, self._policies = self.policies()[name], None
        self._put.pop(name, None)
        self._admin.user_remove(name)
        if policy not in self.policies().values():
            self._admin.policy_remove(policy)

    def run_that_overlaps(self, output: str) -> str | None:
        """A stored run that holds `output`, or lies below it."""
        bucket, _, path = output.removeprefix("s3://").partition("/")
        if not self._client.bucket_exists(bucket):
            return None
        parts = path.split("/")
        for folder in ("/".join(parts[:end]) for end in range(1, len(parts))):
            record = f"{folder}/{RECORD}"
            if any(o.object_name == record for o in self._client.list_objects(bucket, record)):
                return f"s3://{bucket}/{folder}"
        for found in self._client.list_objects(bucket, f"{path}/", recursive=True):
            folder, _, name = str(found.object_name).rpartition("/")
            if name == RECORD and folder != path:
                return f"s3://{bucket}/{folder}"
        return None
