import pytest

from refine_core import GateError, InputError, Metric
from refine_core.audit.gates import apply_gates, check_gates, enforce
from refine_core.audit.metrics import catalog
from tests.helpers import job_of

METRICS = {
    "accuracy": Metric(0.7, 0.6, 0.8, 100),
    "auroc": Metric(None, None, None, 0, "none is wrong"),
    "brier": Metric(0.1, None, None, 1, "an interval needs two problems"),
    "pass@4": Metric(0.9, 0.85, 0.95, 100),
}


@pytest.mark.parametrize(
    ("gate", "passed", "reason"),
    [
        ("accuracy>=0.6", True, "0.7 [0.6, 0.8]"),
        ("accuracy>0.6", False, "more problems are needed"),
        (" accuracy <= .8 ", True, ""),
        ("accuracy<=0.75", False, "more problems are needed"),
        ("accuracy<1e-1", False, ""),
        ("auroc<=1", False, "undefined, as none is wrong"),
        ("brier<=1", False, "has no interval"),
        ("pass@4>0.8", True, ""),
        ("pass@1>=0.6", True, ""),
        ("pass@3>0", False, "it has pass@4"),
    ],
)
def test_a_gate_passes_only_if_the_whole_interval_does(gate, passed, reason):
    check_gates([gate], catalog.AUDIT)
    [outcome] = apply_gates([gate], METRICS, {}.get)
    assert (outcome.passed, reason in outcome.reason) == (passed, True)
    if not passed:
        with pytest.raises(GateError):
            enforce([outcome])


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ("accuracy", "quote it"),
        ("accuracy=0.5", "not a gate"),
        ("accuracy>=nan", "not a gate"),
        ("accuracy>=60", "from 0 to 1"),
        ("pass@K>=0.5", "Did you mean 'pass@4'"),
        ("pass@0>=0.5", "names no metric"),
        ("loss<=1", "names no metric"),
    ],
)
def test_a_bad_gate_is_refused_when_the_job_loads(gate, message):
    with pytest.raises(InputError, match=f"audit.gates.*{message}"):
        job_of("refine", audit={"gates": [gate]})


def test_a_methods_own_metric_can_be_gated_and_a_hopeless_gate_is_told_early():
    gates = ["loss<=1", "mistake_effect>0", "pass@3>0", "pass@4>0", "commitment_plan>0"]
    warnings = job_of("sft", audit={"gates": gates, "samples": 4}).gates_in_vain()
    assert [warning.split()[2] for warning in warnings] == [gates[1], gates[2], gates[4]]
