"""The rules on the series of real pods. tests/charts has each rule's cases."""

import pytest

from tests.cluster.tools import SFT, ask_prometheus, eventually, status_with
from tests.helpers import refine, sets

pytestmark = pytest.mark.cluster


def test_a_failed_gate_fires_its_own_alert_until_the_job_is_cancelled(platform, values):
    url = platform.url("prometheus", 9090)

    def found(query, label):
        return {each["metric"][label] for each in ask_prometheus(url, "query", query=query)}

    settings = sets("sft.max_steps=2", "audit.baselines=[]", "audit.gates=accuracy>=0.9")
    flags = ["--name=alerted", "--launcher=job", "--no-check-data"]
    refine("submit", SFT, *flags, *settings, *values())
    status_with("alerted", "Failed", "accuracy>=0.9")
    firing = 'ALERTS{run="alerted", alertstate="firing"}'
    assert eventually(lambda: found(firing, "alertname")) == {"RefineGateFailed"}
    assert found("max_over_time(up[1h]) == 1", "component") >= {"job", "controller", "minio"}
    assert found("platform:refine_store_free:ratio > 0 <= 1", "namespace") == {platform.namespace}
    refine("cancel", "alerted")
    eventually(lambda: not found(firing, "alertname"))
