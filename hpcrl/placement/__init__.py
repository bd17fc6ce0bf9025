"""Holds the `Plan`, which says where each role runs, and the transform that makes one from a config."""

from hpcrl.config.schema import MAIN_GROUP
from hpcrl.placement.plan import WHOLE, Group, Node, Plan, Share, Slot, Unit
from hpcrl.placement.transform import gpus_wanted, hosts_wanted, transform

__all__ = [
    "MAIN_GROUP",
    "WHOLE",
    "Group",
    "Node",
    "Plan",
    "Share",
    "Slot",
    "Unit",
    "gpus_wanted",
    "hosts_wanted",
    "transform",
]
