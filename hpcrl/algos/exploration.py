"""Epsilon-greedy exploration, for DQN, R2D2 and QMIX."""

import torch
from torch import Tensor

from hpcrl.algos import Acting, Algorithm, Tensors
from hpcrl.models import to_device
from hpcrl.models.distributions import best_action


def epsilon_greedy(algorithm: Algorithm, q: Tensor, observation: Tensors, acting: Acting) -> Tensor:
    """Returns the best actions by `q`, or with the chance algo.epsilon random ones that the mask allows."""
    best = best_action(q, algorithm.spec.actions)
    epsilon = algorithm.config.epsilon.at(acting.env_steps, acting.rung)
    # Each agent of a team explores on its own. With the envs' axis last, the draws line up with the epsilons.
    is_random = (acting.rng.random(best.shape[::-1]) < epsilon).T
    random = algorithm.random_actions(observation, acting.rng)
    return torch.where(to_device(is_random, q.device), to_device(random, q.device), best)
