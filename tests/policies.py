"""What NetworkPolicies allow, by the rules of Kubernetes' API reference.

A field that the charts do not use, such as a named port, is an error and is never skipped.
"""

from dataclasses import dataclass
from ipaddress import ip_address, ip_network

EVERY_PORT = "every port"


@dataclass(frozen=True)
class Host:
    """A pod, or without a namespace an address outside the cluster."""

    namespace: str | None
    labels: dict
    address: str = "192.0.2.1"


def open_ports(policies, source, target):
    """A set of pairs such as ("TCP", 80), or EVERY_PORT. Both ends must allow a connection."""
    leaving = _allowed(policies, "Egress", source, target)
    arriving = _allowed(policies, "Ingress", target, source)
    if EVERY_PORT in (leaving, arriving):
        return arriving if leaving == EVERY_PORT else leaving
    return leaving & arriving


def _allowed(policies, direction, own, other):
    specs = [
        policy["spec"]
        for policy in policies
        if policy["metadata"]["namespace"] == own.namespace
        and direction in policy["spec"]["policyTypes"]
        and _selects(policy["spec"]["podSelector"], own.labels)
    ]
    if not specs:
        return EVERY_PORT
    ports = set()
    for rule in (rule for spec in specs for rule in spec.get(direction.lower()) or ()):
        peers = rule.get("from" if direction == "Ingress" else "to")
        if not peers or any(_is_peer(peer, other, own.namespace) for peer in peers):
            if not rule.get("ports"):
                return EVERY_PORT
            ports |= {_port(**each) for each in rule["ports"]}
    return ports


def _port(port, protocol="TCP"):
    return protocol, int(port)


def _is_peer(peer, host, namespace):
    if block := peer.get("ipBlock"):
        networks = [block["cidr"], *block.get("except", ())]
        within, *excepted = (ip_address(host.address) in ip_network(each) for each in networks)
        return within and not any(excepted)
    name = "kubernetes.io/metadata.name"
    namespaces = peer.get("namespaceSelector", {"matchLabels": {name: namespace}})
    return (
        host.namespace is not None
        and _selects(namespaces, {name: host.namespace})
        and _selects(peer.get("podSelector", {}), host.labels)
    )


def _selects(selector, labels):
    def holds(key, operator, values=()):
        return {"In": labels.get(key) in values, "Exists": key in labels}[operator]

    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        holds(**each) for each in selector.get("matchExpressions", ())
    )
