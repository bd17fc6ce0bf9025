"""The built-in networks."""

from hpcrl.models.encoder import Tensors
from hpcrl.models.networks import ActorCritic, QNetwork
from hpcrl.models.state import load_arrays, to_arrays

__all__ = ["ActorCritic", "QNetwork", "Tensors", "load_arrays", "to_arrays"]
