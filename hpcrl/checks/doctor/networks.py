"""Finds the network that joins the nodes of the doctor's job, and checks that they share its folder."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from hpcrl.checks.doctor.findings import SHARE_A_FOLDER, Report
from hpcrl.checks.doctor.steps import Steps
from hpcrl.platforms.site_profile import Profile

_FABRICS = ("ib", "hsn")  # how the names of InfiniBand's and Slingshot's interfaces begin
_MOST_TRIALS = 5


def candidates(profile: Profile, nodes: Sequence[dict[str, str]]) -> list[str | None]:
    """Returns the interfaces to try, in order. None is hpcrl's guess. `nodes` map interfaces to addresses."""
    # An address that two nodes both have, as that of a container bridge, does not lead to the other node.
    common = sorted(
        name for name in nodes[0] if len({node[name] for node in nodes if name in node}) == len(nodes)
    )
    # The fabric joins all nodes, even where two neighbours also share a slower network. But it may not
    # reach the collectors' partition.
    fabrics = [name for name in common if name.startswith(_FABRICS) and not profile.collector_partition]
    chosen = [profile.cluster.interface] if profile.cluster.interface else []
    return list(itertools.islice(dict.fromkeys([*chosen, *fabrics[:1], None, *common]), _MOST_TRIALS))


def check_network(report: Report, steps: Steps, profile: Profile, folder: Path) -> str | None:
    """Returns the interface over which the nodes reach each other, or None if hpcrl's guess is to be used."""
    nodes, trouble = steps.probe("none", "interfaces")
    if trouble:
        report.add("Python", False, trouble, "Correct the profile's setup, wrapper or python.")
        return None
    ports = "{}-{}".format(*profile.cluster.port_range) if profile.cluster.port_range else "auto"
    failures: list[str] = []
    shared = f"{folder.parent}, from {' and '.join(steps.hosts)}"
    for interface in candidates(profile, [node["addresses"] for node in nodes]):
        trial = os.urandom(4).hex()
        answers, trouble = steps.probe("none", "network", folder, trial, interface or "", ports, *steps.hosts)
        if not trouble and not all(one["shared"] for one in answers):
            report.add("shared folder", False, shared, SHARE_A_FOLDER)
            return None
        between = ("between " if len(nodes) > 1 else "at ") + " and ".join(
            sorted(one["address"] for one in answers)
        )
        if not trouble and all(one["reached"] for one in answers):
            report.add("shared folder", True, shared, "")
            report.add(
                "ports",
                True,
                "\n".join([between + (f", on {interface}" if interface else ""), *failures]),
                "",
            )
            if interface or profile.cluster.interface:
                report.set("cluster", "interface", value=interface)
            return interface
        failures.append(f"{interface or 'the usual network'}: {trouble or f'nothing passes {between}'}")
    report.add(
        "ports",
        False,
        "\n".join(failures),
        "Ask your site which ports are open between nodes, and put them in the profile's [cluster] section, "
        "as port_range.",
    )
    return None
