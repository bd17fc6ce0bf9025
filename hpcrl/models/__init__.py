"""Exports the built-in networks."""

from hpcrl.models.encoder import Tensors
from hpcrl.models.layers import Memory
from hpcrl.models.networks import ActorCritic, Critics, DistributionalQNetwork, Network, QNetwork
from hpcrl.models.state import load_arrays, to_arrays

__all__ = [
    "ActorCritic",
    "Critics",
    "DistributionalQNetwork",
    "Memory",
    "Network",
    "QNetwork",
    "Tensors",
    "load_arrays",
    "to_arrays",
]
