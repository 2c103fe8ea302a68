from refine_core.cluster import selftest
from refine_core.config.ranks import reserve_port


def test_every_part_is_tried_and_a_fault_fails_the_test(server, capsys):
    absent = f"http://127.0.0.1:{reserve_port()}"
    parts = {"stores": ["s3://runs"], "models": {server.url: "m"}, "prometheus": absent}
    assert selftest.main(parts) == 1
    store, model, prometheus = capsys.readouterr().out.splitlines()
    assert store.startswith("FAILED  s3://runs: There are no S3 credentials")
    assert model == f"FAILED  {server.url}: it answers without a key."
    assert prometheus.startswith(f"FAILED  {absent}")
