"""Vector envs behind one interface, with one convention for the ends of episodes."""

from hpcrl.envs.making import make_envs
from hpcrl.envs.spec import Arrays, Field, Spec
from hpcrl.envs.vector import Envs, Episode, Step

__all__ = ["Arrays", "Envs", "Episode", "Field", "Spec", "Step", "make_envs"]
