"""Enforces one namespace's NetworkPolicies with nftables, where the cluster's CNI does not.

It is our own reading of the policies, and no test of any CNI. It shows that nothing which the
platform needs is missing from them. Only packets to that namespace's pods are judged, and each
one is, so a deleted policy also cuts the connections that it allowed.
"""

import json
import secrets
import shutil
import subprocess
import threading
from contextlib import ExitStack, contextmanager

from tests import kube
from tests.policies import EVERY_PORT, Host, open_ports

# Without a version, a watch fails on an etcd that cannot tell the API server its progress.
_WATCH = "watch=1&resourceVersion=0&timeoutSeconds=86400"


@contextmanager
def enforced(namespace):
    """Gives a function that says whether an address is guarded yet."""
    assert has_private_network()
    table = f"ip refine_{secrets.token_hex(4)}"
    paths = {
        "pods": "/api/v1/pods",
        "policies": f"/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies",
    }
    known, lock, ending = {kind: {} for kind in paths}, threading.Lock(), threading.Event()
    faults, written = [], [""]

    def write():
        rules = _rules(namespace, [*known["pods"].values()], [*known["policies"].values()])
        if rules != written[0]:
            chain = f"chain policies {{ type filter hook forward priority -1;\n{rules}\n}}"
            script = f"add table {table}\ndelete table {table}\ntable {table} {{\n{chain}\n}}\n"
            kube.run("nft", "-f", "-", input=script)  # One transaction.
            written[0] = rules

    def follow(kind, events):
        try:
            for event in map(json.loads, events):
                assert event["type"] != "ERROR", event
                with lock:
                    known[kind][uid := event["object"]["metadata"]["uid"]] = event["object"]
                    if event["type"] == "DELETED":
                        del known[kind][uid]
                    write()
            assert ending.is_set(), f"the watch of {kind} ended"
        except Exception as error:
            if not ending.is_set():
                faults.append(error)

    def guards(address):
        assert not faults, faults
        return f"ip daddr {address} drop" in written[0]

    with ExitStack() as stack:
        write()
        stack.callback(kube.run, "nft", "delete", "table", *table.split())
        for kind, path in paths.items():
            watch = [
                kube.program("kubectl"),
                "get",
                "--raw",
                f"{path}?{_WATCH}",
            ]
            process = stack.enter_context(subprocess.Popen(watch, stdout=subprocess.PIPE))
            (thread := threading.Thread(target=follow, args=(kind, process.stdout))).start()
            stack.callback(thread.join)
            stack.callback(process.kill)
        stack.callback(ending.set)
        yield guards
    assert not faults, faults


def _rules(namespace, pods, policies):
    """A new pod's packets are dropped until its address is known, and TCP then sends them again."""
    hosts = [
        Host(pod["metadata"]["namespace"], pod["metadata"].get("labels", {}), address)
        for pod in pods
        if (address := pod["status"].get("podIP"))
        and pod["status"]["phase"] in ("Pending", "Running")
        and not pod["spec"].get("hostNetwork")
    ]
    rules = ["ct direction reply accept"]
    for target in (host for host in hosts if host.namespace == namespace):
        if open_ports(policies, Host(None, {}), target) == EVERY_PORT:
            continue
        for source in hosts:
            between = f"ip saddr {source.address} ip daddr {target.address}"
            if (ports := open_ports(policies, source, target)) == EVERY_PORT:
                rules.append(f"{between} accept")
            else:
                rules += [f"{between} {kind.lower()} dport {n} accept" for kind, n in sorted(ports)]
        rules.append(f"ip daddr {target.address} drop")
    return "\n".join(rules)


def has_private_network():
    """Whether these tests run in the closed network of a one-node cluster.

    The firewall of a real machine is never changed.
    """
    if not shutil.which("ip"):
        return False
    nodes = kube.get("nodes")["items"]
    addresses = {each["address"] for node in nodes for each in node["status"]["addresses"]}
    routes = json.loads(kube.run("ip", "-json", "route"))
    is_on_node = any(route.get("prefsrc") in addresses for route in routes)
    return len(nodes) == 1 and is_on_node and all(route["dst"] != "default" for route in routes)
