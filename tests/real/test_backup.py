"""The commands of docs/backup.md, from one MinIO to another."""

import re
from functools import partial

import pytest

from eval.machines import Machines, results
from refine_core.storage.s3 import S3Store
from tests import forking
from tests.helpers import call, sets
from tests.real.minio import MinioServer
from tests.real.test_resume import has_checkpoint

pytestmark = pytest.mark.real
JOB = ["jobs/smoke/sft.yaml", "--stage=sft", *sets("sft.max_steps=30", "checkpoint.every_steps=4")]


def test_a_run_that_is_restored_into_an_empty_store_resumes(bucket, tmp_path, monkeypatch):
    backup, old = tmp_path / "backup", S3Store(bucket.uri("run"))
    with Machines(tmp_path, warm=forking.shared()) as machines:
        machines.start(*JOB, "--output", old.uri())
        assert machines.until(partial(has_checkpoint, old, "sft", 8)), machines.log()
        machines.kill()
        assert machines.wait() == [-9]
        call("data", "pull", bucket.uri(), backup)
        assert machines.run(*JOB, "--output", old.uri()) == [0], machines.log()
        assert "with other content" in call("data", "pull", bucket.uri(), backup, code=2).stderr
        expected = results(old)
        machines.wipe()
        with MinioServer(tmp_path / "new") as server:
            empty = server.bucket(monkeypatch)
            call("data", "push", backup, empty.uri())
            assert machines.run(*JOB, "--output", empty.uri("run")) == [0], machines.log()
            assert int(re.search(r"resuming after step (\d+)", machines.log())[1]) >= 8
            assert results(S3Store(empty.uri("run"))) == expected
    assert "sft/model/model.safetensors" in expected
