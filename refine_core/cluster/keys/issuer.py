"""One pass of the issuer. Each job's keys derive from one seed, so it stores nothing of its own."""

import hmac
import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from refine_core.cluster.connection import Object
from refine_core.cluster.keys import policies
from refine_core.cluster.keys.namespace import Namespace, Values
from refine_core.cluster.keys.users import OWN, User, Users
from refine_core.config.environment import API_KEY
from refine_core.errors import InputError
from refine_core.storage.credentials import KEY, REFUSAL, SECRET
from refine_core.storage.mirror import is_s3

logger = logging.getLogger(__name__)

_JOB, _PEOPLE, _SERVERS = f"{OWN}job-", f"{OWN}people", f"{OWN}servers"
_OUTPUT = "refine/output"


@dataclass(frozen=True)
class Settings:
    platform: str
    runs: str
    uploads: str
    generated: dict[str, list[str]]
    """The Secrets to make if they are missing, with their keys."""
    seed: str
    """This and the rest are names of Secrets, and empty where there is none."""
    api_key: str
    hub_token: str
    store: str
    store_reader: str


class Issuer:
    def __init__(self, settings: Settings, namespace: Namespace, users: Users | None) -> None:
        """`users` is None for a store outside the cluster."""
        self._settings, self._namespace, self._users = settings, namespace, users
        self._sources: dict[str, Values | None] = {}
        self._written: dict[str, Values] = {}
        self._overlaps: dict[str, str | None] = {}
        """This and the above are by the uid of a job's ConfigMap."""
        self._faults: dict[str, str] = {}

    def refresh(self) -> None:
        """Read the platform's Secrets again in the next pass."""
        self._sources = {}

    def step(self) -> bool:
        """Bring all up to date, and say whether the platform's own keys work.

        Nothing is raised: the store is reachable only while this process lives.
        """
        works = False
        with self._logged("The platform's keys"):
            self._platform_keys()
            works = True
        with self._logged("The jobs' keys"):
            self._all_job_keys()
        if self._users and not works:
            # The API server may be away, or the store full. Its users are on its own disk.
            with self._logged("The store's users"):
                works = _PEOPLE in self._users.policies().values()
        return works

    def _platform_keys(self) -> None:
        for name, keys in self._settings.generated.items():
            if self._source(name) is None:
                values = {key: secrets.token_hex(10 if key == KEY else 20) for key in keys}
                self._namespace.create(name, values)
                self._sources[name] = values
                logger.info(f"Made the Secret {name}.")
        if users := self._users:
            people = self._user(self._settings.store, _PEOPLE, policies.person())
            servers = self._user(self._settings.store_reader, _SERVERS, policies.reader())
            if people.name == servers.name:
                raise InputError(f"store.secret and store.readSecret have the same {KEY}.")
            for user in (people, servers):
                users.put(user)
            for name, policy in list(users.policies().items()):
                if policy in (_PEOPLE, _SERVERS) and name not in (people.name, servers.name):
                    users.remove(name)

    def _user(self, secret: str, policy_name: str, policy: policies.Policy) -> User:
        values = self._required(secret, KEY, SECRET)
        return User(values[KEY].strip(), values[SECRET].strip(), policy_name, policy)

    def _all_job_keys(self) -> None:
        jobs = [job for job in self._namespace.jobs() if _OUTPUT in job.get("annotations", {})]
        # Kubernetes may delete the Secret of a job that took the name of a cancelled one.
        waiting = self._namespace.workloads("status.phase=Pending") if jobs else set()
        self._written = {job["uid"]: self._written.get(job["uid"], {}) for job in jobs}
        self._overlaps = {k: found for k, found in self._overlaps.items() if k in self._written}
        for job in jobs:
            with self._logged(f"The keys of {job['name']}"):
                values = self._job_keys(job, jobs)
                if values != self._written[job["uid"]] or job["name"] in waiting:
                    self._namespace.put(f"{job['name']}-job-keys", values, job)
                    self._written[job["uid"]] = values
        if users := self._users:
            known = {
                of.removeprefix(_JOB) for of in users.policies().values() if of.startswith(_JOB)
            }
            if gone := known - {job["name"] for job in jobs}:
                saving = self._namespace.workloads("status.phase!=Succeeded,status.phase!=Failed")
                for name in gone - saving:
                    users.remove(_JOB + name)
                    logger.info(f"Removed the key of {name}.")

    def _job_keys(self, job: Object, jobs: list[Object]) -> Values:
        settings, values = self._settings, {"REFINE_JOIN_TOKEN": self._derived("join", job)}
        try:
            for secret, key in ((settings.api_key, API_KEY), (settings.hub_token, "HF_TOKEN")):
                values |= {key: self._required(secret, key)[key]} if secret else {}
            return values | self._store_key(job, jobs)
        except _RefusedError as error:
            if (before := self._written[job["uid"]]) and REFUSAL not in before:
                return before  # A Secret that is being replaced must not end a running job.
            return values | {REFUSAL: f"The platform gave this job no key. {error}"}

    def _store_key(self, job: Object, jobs: list[Object]) -> Values:
        if not self._users:
            return self._required(self._settings.store) if self._settings.store else {}
        name, output = _JOB + job["name"], _output_of(job)
        if is_s3(output) and (fault := self._fault(self._users, job, jobs)):
            raise _RefusedError(
                f"It may not write to {output}: {fault}. Give it an output of its own, "
                f"such as {self._settings.runs}/NAME."
            )
        policy = policies.job(output) if is_s3(output) else policies.reader()
        self._users.put(user := User(name, self._derived("store", job), name, policy))
        return {KEY: user.name, SECRET: user.secret}

    def _fault(self, users: Users, job: Object, jobs: list[Object]) -> str | None:
        """Why a key for the job's output would reach more than its own run."""
        output, uid = _output_of(job), job["uid"]
        if fault := policies.fault_of(output, self._settings.runs, self._settings.uploads):
            return fault
        if _JOB + job["name"] in users.policies():  # It keeps its key, whatever came later.
            return None
        if uid not in self._overlaps:
            keyed = (_output_of(each) for each in jobs if _JOB + each["name"] in users.policies())
            nested = (other for other in keyed if policies.are_nested(output, other))
            self._overlaps[uid] = next(nested, None) or users.run_that_overlaps(output)
        return (run := self._overlaps[uid]) and f"it overlaps the run at {run}"

    def _derived(self, purpose: str, job: Object) -> str:
        seed = self._required(self._settings.seed, "seed")["seed"]
        message = "\n".join((purpose, job["name"], _output_of(job)))
        return hmac.new(seed.encode(), message.encode(), "sha256").hexdigest()[:40]

    def _source(self, name: str) -> Values | None:
        if self._sources.get(name) is None:
            self._sources[name] = self._namespace.read(name)
        return self._sources[name]

    def _required(self, name: str, *keys: str) -> Values:
        if (values := self._source(name)) is None:
            raise _RefusedError(f"The Secret {name} does not exist. Create it.")
        if missing := [key for key in keys if key not in values]:
            raise _RefusedError(f"The Secret {name} has no {missing[0]}. Add it.")
        return values

    @contextmanager
    def _logged(self, subject: str) -> Iterator[None]:
        """Log a fault once, and go on. The next pass tries again."""
        try:
            yield
        except Exception as error:
            if self._faults.get(subject) != type(error).__name__:
                logger.warning(f"{subject} are not up to date: {error}")
            self._faults[subject] = type(error).__name__
        else:
            if self._faults.pop(subject, None):
                logger.info(f"{subject} are up to date.")


class _RefusedError(InputError):
    """What waiting will not mend, so that a job should end with it."""


def _output_of(job: Object) -> str:
    return str(job["annotations"][_OUTPUT]).rstrip("/")
