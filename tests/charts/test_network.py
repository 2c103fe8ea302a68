"""The network policies allow each connection that the platform needs, and no other."""

from itertools import product

import pytest
import yaml

from tests.kube import (
    JOB_CHART,
    LAUNCHERS,
    PLATFORM_CHART,
    helm,
    one,
    pod_templates,
    render,
    unseen,
)
from tests.policies import EVERY_PORT, Host, open_ports

HERE = "team"
JOB = yaml.safe_dump({"method": "sft", "model": "tiny:causal", "resources": {"nodes": 2}})
MODELS = {"teacher": {"model": "a/b"}, "careful": {"model": "s3://runs/x", "abstain": True}}
CLIENTS = ("modelClients", "storeClients", "grafanaClients", "monitors")
PEERS = {
    key: [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": key.lower()}}}]
    for key in CLIENTS
}
DNS = {("UDP", 53), ("TCP", 53)}

# Who calls which part of the same platform, and on which port.
NEEDED = {
    ("job", "minio"): 9000,
    ("server", "minio"): 9000,
    ("test", "minio"): 9000,
    ("job", "server"): 8000,
    ("test", "server"): 8000,
    ("prometheus", "server"): 8000,
    ("prometheus", "job"): 9400,
    ("prometheus", "minio"): 9400,
    ("prometheus", "controller"): 9400,
    ("controller", "job"): 9400,
    ("grafana", "prometheus"): 9090,
    ("test", "prometheus"): 9090,
    ("test", "grafana"): 3000,
}
ADMITTED = {
    ("storeClients", "minio"): 9000,
    ("modelClients", "server"): 8000,
    ("grafanaClients", "grafana"): 3000,
    ("monitors", "server"): 8000,
    ("monitors", "job"): 9400,
    ("monitors", "minio"): 9400,
    ("monitors", "controller"): 9400,
    ("monitors", "prometheus"): 9090,
}


def policies_in(objects):
    return [
        each | {"metadata": each["metadata"] | {"namespace": HERE}}
        for each in objects
        if each["kind"] == "NetworkPolicy"
    ]


def hosts_in(objects):
    return [Host(HERE, each["metadata"]["labels"]) for each in pod_templates(objects)]


def parts_in(objects):
    return {host.labels["app.kubernetes.io/component"]: host for host in hosts_in(objects)}


def tcp(port):
    return {("TCP", port)} if port else set()


@pytest.fixture(scope="module")
def jobs():
    """Two under each launcher, and one of a second platform."""
    made = [
        ("refine", render(JOB_CHART, f"{launcher}-{number}", job=JOB, launcher=launcher))
        for launcher, number in product(LAUNCHERS, (1, 2))
    ]
    return [*made, ("second", render(JOB_CHART, job=JOB, platform="second"))]


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"networkPolicy": PEERS},
        {"minio": {"enabled": False}, "store": {"endpoint": "http://s3", "secret": "s"}},
    ],
    ids=["default", "peers", "outside store"],
)
def test_each_needed_connection_is_allowed_and_no_other(jobs, values):
    platforms = {
        "refine": render(PLATFORM_CHART, "refine", models=MODELS, **values),
        "second": render(PLATFORM_CHART, "second", models=MODELS),
    }
    policies = policies_in([o for _, objects in [*platforms.items(), *jobs] for o in objects])
    ours = [
        (platform, "server" if part in MODELS else part, None, host)
        for platform, objects in platforms.items()
        for part, host in parts_in(objects).items()
    ]
    for number, (platform, objects) in enumerate(jobs):
        ours += [(platform, "job", number, host) for host in hosts_in(objects)]
    assert {role for _, role, _, _ in ours} >= {role for pair in NEEDED for role in pair}
    others = [("stranger", Host(HERE, {"app": "shop"})), ("outside", Host(None, {}))]
    others += [("double", Host("elsewhere", host.labels)) for *_, host in ours]
    others += [(key, Host(key.lower(), {})) for key in CLIENTS]
    callers = ours + [(None, role, None, host) for role, host in others]

    wrong = []
    for (own, caller, job, source), (platform, called, of, target) in product(callers, ours):
        expected = tcp(own == platform and NEEDED.get((caller, called)))
        if job is not None and job == of:
            expected = EVERY_PORT
        elif platform == "refine" and "networkPolicy" in values and caller in CLIENTS:
            expected = tcp(ADMITTED.get((caller, called)))
        if (found := open_ports(policies, source, target)) != expected:
            wrong.append(f"{caller} of {own} to {called} of {platform}: {found}")
    for (_, caller, _, source), (called, target) in product(ours, others):
        expected = DNS if (caller, called) == ("grafana", "outside") else EVERY_PORT
        if (found := open_ports(policies, source, target)) != expected:
            wrong.append(f"{caller} to {called}: {found}")
    assert sorted(set(wrong)) == []


def test_a_jobs_pods_are_closed_before_its_policy_is_there(jobs):
    policies = policies_in(render(PLATFORM_CHART, "refine"))
    for _, objects in jobs[:-1]:
        for pod in hosts_in(objects):
            assert open_ports(policies, Host(HERE, {}), pod) == set()


def test_a_jobs_policy_has_its_name_and_is_left_by_helm(jobs):
    for _, objects in jobs:
        about = one(objects, "NetworkPolicy")["metadata"]
        assert about["name"] == one(objects, "ConfigMap")["metadata"]["name"]
        assert about["annotations"] == {"helm.sh/resource-policy": "keep"}


def test_a_job_without_a_policy_is_not_cut_off():
    platform = render(PLATFORM_CHART, "refine", models=MODELS)
    policies, parts = policies_in(platform), parts_in(platform)
    released = {"app.kubernetes.io/name": "refine-job", "app.kubernetes.io/instance": "old"}
    released |= {"refine/workload": "old-1a2b3c", "refine/platform": "refine"}
    off = render(JOB_CHART, job=JOB, networkPolicy={"enabled": False})
    assert policies_in(off) == []
    for pod in (Host(HERE, released), *hosts_in(off)):
        assert open_ports(policies, pod, pod) == EVERY_PORT
        assert open_ports(policies, pod, parts["minio"]) == tcp(9000)
        assert open_ports(policies, pod, parts["teacher"]) == tcp(8000)


def test_a_rollout_server_of_ones_own_may_call_the_job_back():
    """It fetches the weights from a port that the first rank picks."""
    own = {"vllm_mode": "server", "vllm_server_base_url": "http://mine:8000"}
    values = {"job": yaml.safe_dump({"method": "grpo", "grpo": own}), "gpusPerNode": 1}
    said = helm("template", "x", JOB_CHART, unseen("x", values), ok=False)
    assert "Set networkPolicy.peers" in said
    peers = [{"podSelector": {"matchLabels": {"app": "mine"}}}]
    objects = render(JOB_CHART, networkPolicy={"peers": peers}, **values)
    policies, [pod] = policies_in(objects + render(PLATFORM_CHART, "refine")), hosts_in(objects)
    assert open_ports(policies, Host(HERE, {"app": "mine"}), pod) == EVERY_PORT
    assert open_ports(policies, Host(HERE, {"app": "shop"}), pod) == set()


def test_a_platform_without_policies_still_watches_its_jobs(jobs):
    platform = render(PLATFORM_CHART, "refine", networkPolicy={"enabled": False})
    assert policies_in(platform) == []
    policies, [pod] = policies_in(jobs[0][1]), hosts_in(jobs[0][1])
    found = {part: open_ports(policies, host, pod) for part, host in parts_in(platform).items()}
    assert {part: ports for part, ports in found.items() if ports} == dict.fromkeys(
        ("controller", "prometheus"), tcp(9400)
    )


def test_grafana_reaches_a_prometheus_outside_the_cluster():
    own = {"prometheus": {"enabled": False}, "grafana": {"prometheusUrl": "https://p.example"}}
    objects = render(PLATFORM_CHART, networkPolicy=PEERS, **own)
    grafana = parts_in(objects)["grafana"]
    assert open_ports(policies_in(objects), grafana, Host(None, {})) == EVERY_PORT


@pytest.mark.parametrize(
    "values",
    [
        {"monitoring": {"podMonitor": {"enabled": True}}},
        {"prometheus": {"enabled": False}, "grafana": {"prometheusUrl": "http://p"}},
        {"grafana": {"enabled": False}, "monitoring": {"dashboards": {"enabled": True}}},
    ],
)
def test_ones_own_monitoring_is_not_shut_out_silently(values):
    assert "Set networkPolicy.monitors" in helm("template", "x", PLATFORM_CHART, values, ok=False)
    for policy in (PEERS, {"enabled": False}):
        assert render(PLATFORM_CHART, networkPolicy=policy, **values)


def test_the_api_server_accepts_the_policies(accept, jobs):
    peers = PEERS | {"storeClients": [{"ipBlock": {"cidr": "192.0.2.0/24"}}]}
    objects = render(PLATFORM_CHART, "refine", models=MODELS, networkPolicy=peers)
    objects += [each for _, made in jobs for each in made]
    policies = [each for each in objects if each["kind"] == "NetworkPolicy"]
    assert accept(policies).count("created") == len(policies) > len(jobs)
    misspelt = one(policies, "NetworkPolicy", "refine-minio")
    misspelt["spec"]["ingress"][0]["form"] = []
    assert "unknown field" in accept([misspelt], ok=False)
