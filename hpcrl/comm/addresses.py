"""Chooses the address that a role listens on, from this host's interfaces and from name lookups."""

import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Interface, IPv6Address, IPv6Interface, ip_address, ip_interface

import psutil

from hpcrl.core.errors import InputError
from hpcrl.placement import Plan

_VIRTUAL = ("docker", "virbr", "br-")
_Interface = IPv4Interface | IPv6Interface


def listening_host(plan: Plan, interface: str | None) -> str:
    """Returns the IP address that a role of the plan should listen on. A local run uses loopback."""
    if plan.platform == "local":
        return "127.0.0.1"
    if plan.platform == "k8s":  # a pod has one network, and its peers' names may not resolve yet
        return own_address(None)
    return own_address(interface, [node.name for node in plan.nodes[:2]])


def own_address(interface: str | None, peers: Sequence[str] = ()) -> str:
    """Returns the IP address at which the peers can most likely reach this host. IPv4 is preferred.

    `interface` names the network interface to use. With None, the best one is guessed.
    """
    own = _interfaces()
    if interface and interface not in dict(own):
        raise InputError(
            f"cluster.interface is {interface!r}, but {socket.gethostname()} has IP addresses only on "
            f"{', '.join(dict(own))}. Name one of those."
        )
    theirs, named = [found for peer in peers for found in _resolve(peer)], _resolve(socket.gethostname())
    # At Jülich only InfiniBand joins a machine's cells, and a node's name there is its own with an "i".
    has_infiniband = any(name.startswith("ib") for name, _ in own)
    across_cells = _resolve(f"{socket.gethostname().partition('.')[0]}i") if has_infiniband else set()
    has_ipv4 = any(one.version == 4 and _is_physical(name, one) for name, one in own)

    def merit(candidate: tuple[str, _Interface]) -> tuple[bool, ...]:
        name, address = candidate
        return (
            name == interface,
            not address.is_loopback,
            address.version == 4 or not has_ipv4,
            address.ip in across_cells,
            # A login node's name is often on another network than the compute nodes.
            any(peer in address.network for peer in theirs),
            address.ip in named,
            _is_physical(name, address),
            address.version == 4,
        )

    return str(max(own, key=merit)[1].ip)


def _is_physical(name: str, address: _Interface) -> bool:
    return not (name.startswith(_VIRTUAL) or address.is_link_local or address.is_loopback)


def _interfaces() -> list[tuple[str, _Interface]]:
    """Returns the addresses of the interfaces that are up. Link-local IPv6 needs a scope, and is left out."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = []
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries if name in up else ():
            if entry.family in (socket.AF_INET, socket.AF_INET6) and not entry.address.startswith("fe80:"):
                prefix = f"/{int(ip_address(entry.netmask)).bit_count()}" if entry.netmask else ""
                found.append((name, ip_interface(entry.address + prefix)))
    return found


def _resolve(host: str) -> set[IPv4Address | IPv6Address]:
    try:
        return {ip_address(found[4][0]) for found in socket.getaddrinfo(host, None)}
    except OSError:
        return set()
