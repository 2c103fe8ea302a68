"""The issuer, with the chart's settings and Role, between a real API server and a real MinIO."""

import base64
import json
import shutil

import pytest
from minio import MinioAdmin
from minio.credentials import StaticProvider
from minio.error import MinioAdminException, S3Error

from refine_core.cluster import selftest
from refine_core.cluster.connection import Cluster, ForbiddenError
from refine_core.cluster.keys.__main__ import volume_metrics
from refine_core.cluster.keys.issuer import Issuer, Settings
from refine_core.cluster.keys.namespace import Namespace
from refine_core.cluster.keys.policies import fault_of
from refine_core.cluster.keys.users import Users
from refine_core.config.ranks import reserve_port
from refine_core.errors import InputError
from refine_core.storage.credentials import KEY, REFUSAL, SECRET
from refine_core.storage.s3 import S3Store
from tests import kube
from tests.charts.tools import acting_as, issuer_settings
from tests.helpers import call
from tests.kube import JOB_CHART, PLATFORM_CHART, get, helm, kubectl
from tests.real.minio import KEY as ROOT_USER
from tests.real.minio import SECRET as ROOT_PASSWORD
from tests.real.minio import MinioServer

pytestmark = pytest.mark.real
OUTSIDE = {"minio": {"enabled": False}}
BUCKETS = {"runs": "s3://mine/runs", "uploads": "s3://mine/in"}
ROLE = {"annotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::111122223333:role/a"}}


class Site:
    """A platform whose pods are played by this process."""

    def __init__(self, folder, store):
        self.folder, self.store = folder, store

    def install(self, **values):
        helm("upgrade", "refine", PLATFORM_CHART, values, "--install")
        assert self.start().step()
        return self

    def start(self, **cluster):
        settings = issuer_settings(get("deployments")["items"])
        address = self.store.url.removeprefix("http://")
        users = Users(address, self.folder) if settings.pop("has_store") else None
        with acting_as("refine-issuer", self.folder, **cluster):
            self.cluster = Cluster(None)
        self.namespace = Namespace(self.cluster, "refine")
        self.issuer = Issuer(Settings(**settings), self.namespace, users)
        return self.issuer

    def submit(self, name, **values):
        """Return the job's keys."""
        self.objects = kube.render(JOB_CHART, name, job="method: sft", launcher="job", **values)
        kubectl("create", "-f", "-", objects=[kube.one(self.objects, "ConfigMap")])
        self.issuer.step()
        [pod] = kube.pod_templates(self.objects)
        self.secret = pod["spec"]["containers"][0]["envFrom"][1]["secretRef"]["name"]
        return secret(self.secret)

    def open(self, keys, address="s3://runs"):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (keys | {"AWS_ENDPOINT_URL": self.store.url}).items():
                patch.setenv(name, value)
            return S3Store(address)

    def works(self, keys):
        try:
            self.open(keys).list("")
        except InputError:
            return False
        return True


def secret(name):
    return {k: base64.b64decode(v).decode() for k, v in get("secret", name)["data"].items()}


def put_secret(name, **values):
    body = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": values}
    kubectl("apply", "-f", "-", objects=[body])


def cancel(name):
    kubectl("delete", "configmap", "-l", f"app.kubernetes.io/instance={name}")


@pytest.fixture
def site(namespace, tmp_path):
    for bucket in ("runs", "data"):
        (tmp_path / "data" / bucket).mkdir(parents=True)
    (tmp_path / "user").write_text(ROOT_USER)
    (tmp_path / "password").write_text(ROOT_PASSWORD)
    with MinioServer(tmp_path) as store:
        store.wait_for_users()
        yield Site(tmp_path, store)


def test_each_key_can_do_its_own_work_and_no_more(site, tmp_path):
    site.install()
    keys = [secret("refine-store"), secret("refine-store-read")]
    keys += [site.submit("a"), site.submit("local", output="/mnt/run", **on_a_volume())]
    person, server, job, local = map(site.open, keys)
    for key in ("ab/run.json", "b/run.json"):
        person.write(key, b"theirs")
    site.open(keys[0], "s3://data").write("uploads/rows", b"rows")
    (large := tmp_path / "large").write_bytes(bytes(17 * 2**20))  # In two parts.
    job.upload(large, "a/sft/é model")
    assert [*server.list("a")] == ["a/sft/é model"]
    job.delete("a")
    assert person.list("a") == {}
    for store, key in [(job, "ab/run.json"), (server, "b/run.json"), (local, "b/run.json")]:
        with pytest.raises(InputError, match="AccessDenied"):
            store.write(key, b"mine")
        with pytest.raises(InputError, match="AccessDenied"):
            store.upload(large, key)
        with pytest.raises(InputError, match="AccessDenied"):
            store.delete(key)
        assert store.read(key) == b"theirs"
    uploads = site.open(keys[2], "s3://data/uploads")
    assert uploads.read("rows") == b"rows"
    with pytest.raises(InputError, match="AccessDenied"):
        uploads.write("rows", b"")
    for each in keys:
        with pytest.raises(S3Error, match="AccessDenied"):
            site.open(each).connection.client.delete_bucket_policy("runs")
        key, address = StaticProvider(each[KEY], each[SECRET]), f"127.0.0.1:{site.store.port}"
        admin = MinioAdmin(endpoint=address, credentials=key, secure=False)
        for attempt in (admin.policy_list, admin.add_service_account):
            with pytest.raises(MinioAdminException, match="AccessDenied"):
                attempt()
        with pytest.raises(MinioAdminException, match="AccessDenied"):
            admin.user_add(each[KEY], "a-new-secret")
    assert keys[2]["REFINE_API_KEY"] == secret("refine-api-key")["REFINE_API_KEY"]
    assert keys[2]["REFINE_JOIN_TOKEN"] not in (keys[2][SECRET], keys[3]["REFINE_JOIN_TOKEN"])


def on_a_volume():
    claim = {"name": "mine", "persistentVolumeClaim": {"claimName": "mine"}}
    return {"volumes": [claim], "volumeMounts": [{"name": "mine", "mountPath": "/mnt"}]}


def test_an_output_that_overlaps_another_run_ends_the_job_with_the_cause(site, monkeypatch):
    site.install().open(secret("refine-store")).write("team/old/run.json", b"{}")
    site.submit("live", output="s3://runs/group/live")
    for name, output, cause in [
        ("whole", "s3://runs/", "it is a whole bucket"),
        ("around", "s3://runs/team", "the run at s3://runs/team/old."),
        ("within", "s3://runs/team/old/sft", "the run at s3://runs/team/old."),
        ("above", "s3://runs/group", "the run at s3://runs/group/live."),
        ("below", "s3://runs/group/live/x", "the run at s3://runs/group/live."),
    ]:
        keys = site.submit(name, output=output)
        assert KEY not in keys
        assert cause in keys[REFUSAL]
    for name, output in [("again", "team/old"), ("beside", "team/older"), ("short", "tea")]:
        assert KEY in site.submit(name, output=f"s3://runs/{output}")
    monkeypatch.setenv("AWS_ENDPOINT_URL", site.store.url)
    monkeypatch.setenv(REFUSAL, keys[REFUSAL])
    said = call("run", kube.ROOT / "jobs/smoke/sft.yaml", "--output", "s3://runs/x", code=2).stderr
    assert "gave this job no key" in said
    assert site.works(secret("refine-store"))  # As with a job's own `storeSecret`.


@pytest.mark.parametrize(
    ("output", "uploads", "cause"),
    [
        ("s3://b", "s3://b/in", "whole bucket"),
        ("s3://b/team", "s3://c/in", "all runs"),
        ("s3://b/team/runs", "s3://c/in", "all runs"),
        ("s3://c/in", "s3://c/in/x", "uploads"),
        ("s3://c/in", "s3://c/in", "uploads"),
        ("s3://c/in/x", "s3://c/in", "uploads"),
        ("s3://b/team/runs/in/x", "s3://b/team/runs/in", "uploads"),
        ("s3://b/a*", "s3://c/in", "`*`"),
        ("s3://b/a?", "s3://c/in", "`?`"),
        ("s3://b/${aws:username}", "s3://c/in", "`${`"),
        ("s3://b/a/..", "s3://c/in", "`..`"),
        ("s3://b/team/runs/a", "s3://b", None),
        ("s3://b/team/runs/a", "s3://b/team/runs", None),
        ("s3://b/team/run", "s3://c/in", None),
        ("s3://c/inner/a $5", "s3://c/in", None),
    ],
)
def test_outputs_that_no_job_may_have(output, uploads, cause):
    fault = fault_of(output, "s3://b/team/runs", uploads)
    assert cause in fault if cause else fault is None


def test_a_cancelled_job_keeps_its_key_until_its_pods_have_ended(site):
    keys = site.install().submit("a")
    pod = kube.as_pod(kube.pod_templates(site.objects)[0], "saving")
    kubectl("create", "-f", "-", objects=[pod])
    kubectl("delete", "secret", site.secret)
    site.issuer.step()
    assert secret(site.secret) == keys
    cancel("a")
    site.start().step()
    site.open(keys).write("a/checkpoint", b"saved")
    ended = json.dumps({"status": {"phase": "Failed"}})
    kubectl("patch", "pod", "saving", "--subresource=status", "-p", ended)
    site.issuer.step()
    assert not site.works(keys)
    assert site.submit("a") == keys
    assert site.open(keys).read("a/checkpoint") == b"saved"
    [config] = get("configmaps", "-l", "app.kubernetes.io/instance=a")["items"]
    [owner] = get("secret", site.secret)["metadata"]["ownerReferences"]
    assert owner["uid"] == config["metadata"]["uid"]


def test_a_change_of_the_jobs_ends_the_issuers_pause(site, monkeypatch):
    site.install().submit("a")
    cancel("a")
    monkeypatch.setattr("refine_core.cluster.keys.namespace.time", None)  # It sleeps after a fault.
    site.namespace.wait(10**6)
    assert site.namespace.jobs() == []
    site.namespace.wait(1)


def test_secrets_are_kept_and_copies_follow_their_sources(site):
    put_secret("refine-store", **{KEY: "released", SECRET: "released-secret\n"})
    put_secret("refine-api-key", REFINE_API_KEY="first")
    site.install(hubTokenSecret="hub")
    released = secret("refine-store")
    assert site.works(released)
    assert released[KEY] == "released"
    assert "The Secret hub does not exist" in site.submit("a")[REFUSAL]
    put_secret("hub", HF_TOKEN="token", OTHER="not for jobs")
    site.issuer.step()
    keys, made = secret(site.secret), get("secrets", "-l", "refine/platform")
    assert sorted(keys) == [KEY, SECRET, "HF_TOKEN", "REFINE_API_KEY", "REFINE_JOIN_TOKEN"]
    assert len(made["items"]) == 4
    assert site.start().step()
    assert get("secrets", "-l", "refine/platform") == made
    kubectl("delete", "secret", "hub", "refine-store")
    site.issuer.refresh()
    site.issuer.step()
    assert secret(site.secret) == keys
    assert site.works(secret("refine-store"))
    assert not site.works(released)
    put_secret("hub", HF_TOKEN="newer")
    put_secret("refine-api-key", REFINE_API_KEY="second")
    site.issuer.refresh()
    site.issuer.step()
    assert secret(site.secret) == keys | {"HF_TOKEN": "newer", "REFINE_API_KEY": "second"}


def test_the_store_restarts_with_a_new_root_key_while_the_api_server_is_away(site, tmp_path):
    def start_without_a_cluster():
        return site.start(server=f"https://127.0.0.1:{reserve_port()}")

    helm("install", "refine", PLATFORM_CHART, {})
    assert not start_without_a_cluster().step()
    keys = site.install().submit("a")
    site.store.stop()
    assert not site.start().step()
    (tmp_path / "user").write_text("another")
    (tmp_path / "password").write_text("another-secret")
    new = {"MINIO_ROOT_USER": "another", "MINIO_ROOT_PASSWORD": "another-secret"}
    with MinioServer(tmp_path, **new) as site.store:
        assert kube.until(start_without_a_cluster().step)
        site.open(keys).write("a/more", b"")
        assert not site.works({KEY: ROOT_USER, SECRET: ROOT_PASSWORD})


def test_with_an_outside_store_jobs_get_its_key_or_none(site):
    put_secret("aws", **(aws := {KEY: "a", SECRET: "b", "AWS_SESSION_TOKEN": "c"}))
    values = OUTSIDE | {"store": BUCKETS | {"secret": "aws"}}
    assert aws.items() < site.install(**values).submit("a").items()
    put_secret("aws", **(aws := aws | {SECRET: "newer"}))
    site.issuer.refresh()
    site.issuer.step()
    assert aws.items() < secret(site.secret).items()
    site.install(**values, serviceAccounts={"job": ROLE})
    assert sorted(secret(site.secret)) == ["REFINE_API_KEY", "REFINE_JOIN_TOKEN"]


def test_the_issuer_can_read_no_other_secret(site):
    put_secret("theirs", password="private")
    cluster = site.install().cluster
    for method, arguments in [
        (cluster.core.list_namespaced_secret, {}),
        (cluster.core.read_namespaced_secret, {"name": "theirs"}),
        (cluster.core.patch_namespaced_secret, {"name": "theirs", "body": {}}),
    ]:
        with pytest.raises(ForbiddenError):
            cluster.call(method, **arguments)


@pytest.mark.parametrize(("name", "verdict"), [("store-read", "ok  "), ("store", "FAILED")])
def test_helm_test_sees_whether_the_servers_key_can_write(site, monkeypatch, capsys, name, verdict):
    site.install()
    monkeypatch.setenv("AWS_ENDPOINT_URL", site.store.url)
    for prefix, source in (("", "refine-store"), ("READER_", f"refine-{name}")):
        for key, value in secret(source).items():
            monkeypatch.setenv(prefix + key, value)
    selftest.main({"stores": [], "models": {}, "reader": "s3://runs"})
    assert capsys.readouterr().out.startswith(verdict)
    assert S3Store("s3://runs").list("") == {}


def test_the_volumes_size_is_exported(tmp_path):
    value = volume_metrics(tmp_path).get_sample_value
    assert value("refine_store_size_bytes") == shutil.disk_usage(tmp_path).total
    assert 0 < value("refine_store_free_bytes") < value("refine_store_size_bytes")
