"""Chooses the address that a role listens on, from this host's interfaces and from name lookups."""

import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Interface

import psutil

from hpcrl.core.errors import InputError
from hpcrl.placement import Plan

_VIRTUAL = ("docker", "virbr", "br-")


def listening_host(plan: Plan, interface: str | None) -> str:
    """Returns the IP address that a role of the plan should listen on. A local run uses loopback."""
    if plan.platform == "local":
        return "127.0.0.1"
    if plan.platform == "k8s":  # a pod has one network, and its peers' names may not resolve yet
        return own_address(None)
    return own_address(interface, [node.name for node in plan.nodes[:2]])


def own_address(interface: str | None, peers: Sequence[str] = ()) -> str:
    """Returns the IPv4 address at which the peers can most likely reach this host.

    `interface` names the network interface to use. With None, the best one is guessed.
    """
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    own = [
        (name, IPv4Interface(f"{entry.address}/{entry.netmask or 32}"))
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name in up
    ]
    if interface and interface not in dict(own):
        raise InputError(
            f"cluster.interface is {interface!r}, but {socket.gethostname()} has IPv4 addresses only on "
            f"{', '.join(dict(own))}. Name one of those."
        )
    theirs, named = [found for found in map(_resolve, peers) if found], _resolve(socket.gethostname())

    def merit(candidate: tuple[str, IPv4Interface]) -> tuple[bool, ...]:
        name, address = candidate
        return (
            name == interface,
            not address.is_loopback,
            # A login node's name is often on another network than the compute nodes.
            any(peer in address.network for peer in theirs),
            address.ip == named,
            not name.startswith(_VIRTUAL) and not address.is_link_local,
        )

    return str(max(own, key=merit)[1].ip)


def _resolve(host: str) -> IPv4Address | None:
    try:
        return IPv4Address(socket.gethostbyname(host))
    except OSError:
        return None
