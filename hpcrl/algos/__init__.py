"""Exports the names needed to write an algorithm. The loss functions are in `hpcrl.algos.losses`."""

from hpcrl.algos.base import Algorithm, Decision, Metrics
from hpcrl.algos.batches import Minibatch, Samples, Sequences
from hpcrl.algos.built_in import LossBatch
from hpcrl.algos.trainer import Batch, Draw, Trainer
from hpcrl.config import ModelConfig
from hpcrl.config.algo_base import OnPolicyConfig, ReplayConfig
from hpcrl.envs import Spec
from hpcrl.models import ActorCritic, Critics, DistributionalQNetwork, Memory, Network, QNetwork, Tensors
from hpcrl.models.distributions import squashed_gaussian
from hpcrl.models.networks import masked
from hpcrl.models.noisy import make_noisy, set_noise
from hpcrl.models.normalizer import Normalizer
from hpcrl.replay import Unrolls
from hpcrl.rollout.actors import Acting

__all__ = [
    "Acting",
    "ActorCritic",
    "Algorithm",
    "Batch",
    "Critics",
    "Decision",
    "DistributionalQNetwork",
    "Draw",
    "LossBatch",
    "Memory",
    "Metrics",
    "Minibatch",
    "ModelConfig",
    "Network",
    "Normalizer",
    "OnPolicyConfig",
    "QNetwork",
    "ReplayConfig",
    "Samples",
    "Sequences",
    "Spec",
    "Tensors",
    "Trainer",
    "Unrolls",
    "make_noisy",
    "masked",
    "set_noise",
    "squashed_gaussian",
]
