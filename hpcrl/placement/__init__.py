"""Where each role runs: the Plan, and the transform that makes it."""

from hpcrl.placement.plan import MAIN_GROUP, Group, Node, Plan, Slot, Unit
from hpcrl.placement.transform import hosts_wanted, transform

__all__ = ["MAIN_GROUP", "Group", "Node", "Plan", "Slot", "Unit", "hosts_wanted", "transform"]
