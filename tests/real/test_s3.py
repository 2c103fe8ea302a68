import gzip
import io
import json
import random
import re
import subprocess
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from minio import MinioAdmin
from minio.credentials import StaticProvider

from refine_core import InputError, RefineError, TransientError
from refine_core.config.job import Source
from refine_core.data.locations import rows_at
from refine_core.models import tiny
from refine_core.storage.files import sha256, write_text
from refine_core.storage.lease import Lease, check_owner
from refine_core.storage.mirror import in_threads, local_path
from refine_core.storage.s3 import S3Store
from refine_core.storage.store import FolderStore
from refine_core.storage.transfer import push
from tests.helpers import ROOT, call, jsonl, refine, sets
from tests.real.minio import KEY, SECRET, MinioServer
from tests.scripted_server import reply

pytestmark = pytest.mark.real
ODD = "a b+c%20ü?#&=.txt"


@pytest.fixture(params=["folder", "s3"])
def store(request, bucket, tmp_path):
    return (
        FolderStore(tmp_path / "s") if request.param == "folder" else S3Store(bucket.uri("a run"))
    )


def test_both_stores_behave_alike(store, tmp_path):
    for key in ("sft/x", f"sft/deep/{ODD}", "sft2/y", "sft.json"):
        store.write(key, key.encode())
    assert {key: entry.size for key, entry in store.list("sft").items()} == {
        "sft/x": 5,
        f"sft/deep/{ODD}": 10 + len(ODD),
    }
    assert (list(store.list("sft.json")), store.list("sf"), store.read("sf")) == (
        ["sft.json"],
        {},
        None,
    )
    assert store.download(f"sft/deep/{ODD}", tmp_path / "new/copy").size == 10 + len(ODD)
    assert (tmp_path / "new/copy").read_text() == f"sft/deep/{ODD}"
    assert store.download("absent", tmp_path / "absent") is None
    store.delete("sft")
    store.delete("absent")
    assert sorted(store.list("")) == ["sft.json", "sft2/y"]


def test_a_listing_and_a_deletion_of_several_pages(bucket):
    in_threads(lambda i: bucket.write(f"many/{i} +", b""), range(1050), 8)
    assert bucket.list("many").keys() == {f"many/{i} +" for i in range(1050)}
    bucket.delete("many")
    assert bucket.list("") == {}


def test_a_large_file_goes_in_parts_and_is_never_whole_in_memory(bucket, tmp_path):
    with (tmp_path / "big").open("wb") as file:
        for number in range(400):
            file.write(bytes([number % 251]) * 2**20)
    tracemalloc.start()
    entry = bucket.upload(tmp_path / "big", "big")
    assert bucket.download("big", tmp_path / "copy") == entry
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    bucket.delete("big")
    assert entry.version.endswith("-25")
    assert sha256(tmp_path / "copy") == sha256(tmp_path / "big")
    assert peak < 120 * 2**20


def test_tls_with_a_private_authority_in_another_region(tmp_path, monkeypatch):
    (certs := tmp_path / "certs").mkdir()
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout private.key"
    command += " -out public.crt -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=certs, check=True, capture_output=True)
    with MinioServer(tmp_path, "https", MINIO_SITE_REGION="eu-west-3") as server:
        with pytest.raises(InputError, match=r"not trusted.*AWS_CA_BUNDLE"):
            server.bucket(monkeypatch)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certs / "public.crt"))
        monkeypatch.setenv("AWS_REGION", "eu-west-3")
        uri = server.bucket(monkeypatch).uri()
        S3Store(uri).write("a", b"secure")
        monkeypatch.delenv("AWS_REGION")
        assert S3Store(uri).read("a") == b"secure"
        monkeypatch.setenv("AWS_REGION", "us-west-1")
        with pytest.raises(InputError, match="Set AWS_REGION"):
            S3Store(uri).read("a")
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url.replace("https", "http"))
        with pytest.raises(InputError, match="Check the scheme"):
            S3Store(uri).read("a")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("AWS_SECRET_ACCESS_KEY", f"{SECRET}!", "SignatureDoesNotMatch.*AWS_SECRET_ACCESS_KEY"),
        ("AWS_ACCESS_KEY_ID", "stranger", "InvalidAccessKeyId.*AWS_ACCESS_KEY_ID"),
        ("AWS_SESSION_TOKEN", "one\ntwo", "holds a line break"),
        ("AWS_SESSION_TOKEN", "stale", "AWS_SESSION_TOKEN"),
        ("AWS_SECRET_ACCESS_KEY", "", "AWS_ACCESS_KEY_ID is set, but AWS_SECRET_ACCESS_KEY is not"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:{port}", "Write the address as"),
        ("AWS_ENDPOINT_URL", f"http://{KEY}:{SECRET}@127.0.0.1:{{port}}", "no password"),
        ("AWS_ENDPOINT_URL", "https://127.0.0.1:{port}", "does not speak TLS"),
        ("AWS_CA_BUNDLE", "absent.pem", "not a file"),
        ("REFINE_STORE_RETRY_SECONDS", "5 min", "number of seconds"),
    ],
)
def test_a_wrong_setting_is_named(bucket, minio, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value.format(port=minio.url.rpartition(":")[2]))
    with pytest.raises(InputError, match=message) as raised:
        S3Store(bucket.uri()).read("a")
    assert SECRET not in str(raised.value)


def test_a_missing_bucket_ends_the_run_before_any_stage(bucket):
    done = refine("run", "jobs/smoke/sft.yaml", "--output", "s3://absent/a", code=2)
    assert "has no bucket 'absent'. Create it" in done.stderr


def test_a_credentials_file_is_read_again_when_it_changes(bucket, tmp_path, monkeypatch):
    def rotate(secret):
        write_text(path, f"[team]\naws_access_key_id={KEY}\naws_secret_access_key={secret}\n")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_PROFILE", "team")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path := tmp_path / "credentials"))
    rotate("expired-secret")
    store = S3Store(bucket.uri())
    with pytest.raises(InputError, match="SignatureDoesNotMatch"):
        store.write("a", b"1")
    rotate(SECRET)
    store.write("a", b"2")
    assert bucket.read("a") == b"2"


def test_retries_end(tmp_path, monkeypatch):
    with MinioServer(tmp_path) as server:
        store = server.bucket(monkeypatch)
    monkeypatch.setenv("REFINE_STORE_RETRY_SECONDS", "1")
    with pytest.raises(TransientError, match=r"gave no answer .*Connection refused"):
        store.read("a")


def test_an_input_is_downloaded_once_and_again_when_it_changes(bucket):
    bucket.write("model/a", b"1")
    bucket.write("model/b", b"2")
    folder = local_path(bucket.uri("model/"))
    first = (folder / "a").stat().st_ino
    bucket.delete("model/b")
    bucket.write("model/c", b"3")
    assert sorted(path.name for path in local_path(bucket.uri("model")).iterdir()) == ["a", "c"]
    assert (folder / "a").stat().st_ino == first
    bucket.write("model/a", b"9")
    (folder / "c").write_text("edited")
    local_path(bucket.uri("model"))
    assert [(folder / name).read_text() for name in "ac"] == ["9", "3"]


def test_rows_on_s3_are_named_by_their_address(bucket):
    content = gzip.compress(b'{"a": 1}\n[')
    client, headers = bucket.connection.client, {"Content-Encoding": "gzip"}
    client.put_object(
        bucket.bucket, "d.jsonl.gz", io.BytesIO(content), len(content), metadata=headers
    )
    with pytest.raises(InputError, match=f"{bucket.uri()}/d.jsonl.gz, line 2"):
        [*rows_at(Source(path=bucket.uri("d.jsonl.gz")), None, 0, None)]
    assert local_path(bucket.uri("d.jsonl.gz")).read_bytes() == content
    with pytest.raises(InputError, match="There is no s3://"):
        rows_at(Source(path=bucket.uri("d.jsonl")), None, 0, None)


def test_push_and_pull_a_folder(bucket, tmp_path):
    files = {".hidden": b"", f"deep/{ODD}": random.Random(0).randbytes(99), "linked": b"far"}
    for name, content in files.items():
        FolderStore(tmp_path / "up").write(name, content)
    (tmp_path / "up/linked").rename(tmp_path / "blob")
    (tmp_path / "up/linked").symlink_to(tmp_path / "blob")
    uri, down = bucket.uri("set"), FolderStore(tmp_path / "down")
    assert refine("data", "push", tmp_path / "up", uri).stdout == f"{uri}\n"
    assert "0 files (0.0 MB); 3 were there" in refine("data", "push", tmp_path / "up", uri).stderr
    down.write("mine", b"kept")
    down.write("linked", b"own")
    assert "--overwrite" in refine("data", "pull", uri, down.uri(), code=2).stderr
    assert len(down.list("")) == 2
    refine("data", "pull", uri, down.uri(), "--overwrite")
    assert {name: down.read(name) for name in down.list("")} == files | {"mine": b"kept"}


def test_push_and_pull_a_file(bucket, tmp_path):
    write_text(file := tmp_path / "a.csv", "one")
    refine("data", "push", file, bucket.uri("in/"))
    refine("data", "push", file, bucket.uri("b.csv"))
    assert sorted(bucket.list("")) == ["b.csv", "in/a.csv"]
    assert "is a folder" in refine("data", "push", file, bucket.uri("in"), code=2).stderr
    file.write_text("two")
    assert "other content" in refine("data", "push", file, bucket.uri("b.csv"), code=2).stderr
    refine("data", "pull", bucket.uri("b.csv"), tmp_path)
    assert (tmp_path / "b.csv").read_text() == "one"
    assert "There is no" in refine("data", "pull", bucket.uri("b"), tmp_path, code=2).stderr


def test_an_audit_from_s3_to_s3(bucket, tmp_path, server):
    rows = jsonl(tmp_path / "r.jsonl", [{"question": "2 + 2?", "gold": 4, "response": "4"}])
    bucket.upload(rows, "r.jsonl")
    done = refine("audit", "--responses", bucket.uri("r.jsonl"), "--output", bucket.uri("out"))
    assert f"Report: {bucket.uri('out/report.html')}" in done.stderr
    assert json.loads(bucket.read("out/report.json"))["metrics"]["accuracy"]["value"] == 1
    again = ("--responses", bucket.uri("out/responses.jsonl"), "--output", bucket.uri("out"))
    assert "would overwrite its input" in refine("audit", *again, code=2).stderr
    server.script = lambda _: reply("\\boxed{3}")
    judge = ("--judge=j", "--judge-endpoint", server.url, "--judge-cache", bucket.uri("cache"))
    for _ in range(2):
        refine("compare", *[bucket.uri("out")] * 2, *judge, "--output", bucket.uri("audit"))
        assert len(server.requests) == 1
    assert json.loads(bucket.read("audit/report.json"))["metrics"]["accuracy"]["value"] == 0


def die(lease):
    lease._ended.set()


def test_a_live_owner_is_not_replaced_and_a_dead_one_is_fenced_off(bucket, tmp_path, capsys):
    first = Lease(bucket, tmp_path / "a")
    with pytest.raises(InputError, match="Another run, on"):
        Lease(bucket, tmp_path / "b")
    check_owner(bucket, first.claim)
    die(first)
    second = Lease(bucket, tmp_path / "b")
    first.release()  # It was only asleep.
    with pytest.raises(RefineError, match="taken over"):
        check_owner(bucket, first.claim)
    check_owner(bucket, second.claim)
    second.release()
    capsys.readouterr()
    die(Lease(bucket, tmp_path / "c"))
    Lease(bucket, tmp_path / "c").release()
    assert "Waiting" not in capsys.readouterr().err


def test_a_successor_waits_for_an_owner_that_is_stopping(bucket, tmp_path):
    first = Lease(bucket, tmp_path / "a")
    first.announce_stop()
    with ThreadPoolExecutor() as threads:
        successor = threads.submit(Lease, bucket, tmp_path / "b")
        with pytest.raises(TimeoutError):
            successor.result(timeout=3)
        first.release()
        successor.result().release()


def test_of_many_that_start_at_once_one_owns_the_run(bucket, tmp_path):
    def claim(number):
        try:
            return Lease(bucket, tmp_path / str(number))
        except InputError:
            return None

    winners = [*filter(None, in_threads(claim, range(6), 6))]
    assert len(winners) == 1
    check_owner(bucket, winners[0].claim)
    winners[0].release()


@pytest.mark.parametrize("method", ["fput_object", "put_object"])
def test_an_upload_that_the_server_did_not_complete_is_made_again(
    bucket, tmp_path, monkeypatch, method
):
    """minio's client returns such a result for an error that comes with status 200."""
    upload, answers = getattr(bucket.connection.client, method), [SimpleNamespace(etag=None)]
    monkeypatch.setattr(
        bucket.connection.client,
        method,
        lambda *arguments, **options: answers.pop() if answers else upload(*arguments, **options),
    )
    write_text(tmp_path / "a", "whole")
    bucket.write("a", b"whole") if method == "put_object" else bucket.upload(tmp_path / "a", "a")
    assert bucket.read("a") == b"whole"


def test_check_finds_a_key_that_may_only_read(bucket, minio, monkeypatch):
    command = ["check", ROOT / "jobs/smoke/sft.yaml", "--output", bucket.uri("run")]
    call(*command)
    assert bucket.list("") == {}
    admin = MinioAdmin(
        endpoint=minio.url.removeprefix("http://"),
        credentials=StaticProvider(KEY, SECRET),
        secure=False,
    )
    rights = ["s3:GetObject", "s3:ListBucket", "s3:GetBucketLocation"]
    allowed = {"Effect": "Allow", "Action": rights, "Resource": ["arn:aws:s3:::*"]}
    admin.policy_add("reads", policy={"Version": "2012-10-17", "Statement": [allowed]})
    admin.user_add("reader", SECRET)
    admin.policy_set("reads", user="reader")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
    assert re.search(
        r"run/\.check-.*AccessDenied.*may list, read, write", call(*command, code=2).stderr
    )


def test_a_folder_on_s3_and_a_model_there_that_trains_elsewhere(bucket, tmp_path, scratch):
    tiny.causal().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    push(str(tmp_path / "model"), bucket.uri("model"), overwrite=False)
    bucket.write("rows/train.csv", b"question,answer\na,1\nb,2")
    own = [f"model={bucket.uri('model')}", f"data.train={bucket.uri('rows')}", "resources.nodes=2"]
    said = call("check", ROOT / "jobs/smoke/sft.yaml", "--output", tmp_path, *sets(*own)).stderr
    assert "data.train: 2 rows" in said
    assert "     loss | " in said
    assert [*scratch.rglob("*.safetensors")] == []
