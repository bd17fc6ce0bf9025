"""Vector envs behind one interface, with one convention for the ends of episodes."""

from hpcrl.envs.actions import Actions
from hpcrl.envs.base import Envs, Episode, Step
from hpcrl.envs.making import make_envs
from hpcrl.envs.spec import MASK, Arrays, Field, Spec

__all__ = ["MASK", "Actions", "Arrays", "Envs", "Episode", "Field", "Spec", "Step", "make_envs"]
