"""The built-in networks."""

from hpcrl.models.encoder import Tensors
from hpcrl.models.networks import ActorCritic, QNetwork

__all__ = ["ActorCritic", "QNetwork", "Tensors"]
