"""The mathematics, as pure functions. Losses are per sample; the caller takes the mean."""

import numpy as np
import torch
from torch import Tensor


def generalized_advantages(
    *,
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    cut: np.ndarray,
    discount: float,
    trace_decay: float,
) -> np.ndarray:
    """GAE (Schulman et al., 2016) over [unrolls, steps].

    `next_value` is that of the observation a step led to. `cut` marks steps that the next column does
    not continue. A cut that is no termination, such as a time limit, still bootstraps.
    """
    advantage = reward + discount * ~terminated * next_value - value
    carry = discount * trace_decay * ~(cut | terminated)
    for t in reversed(range(reward.shape[1] - 1)):
        advantage[:, t] += carry[:, t] * advantage[:, t + 1]
    return advantage.astype(np.float32)


def clipped_surrogate(*, log_prob: Tensor, acting_log_prob: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """PPO's policy loss (Schulman et al., 2017), [N]."""
    ratio = (log_prob - acting_log_prob).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def q_learning_error(
    *, q: Tensor, action: Tensor, reward: Tensor, discount: Tensor, next_q: Tensor, next_selector: Tensor
) -> Tensor:
    """The TD error [N] of q [N, actions].

    `next_selector` picks the next action and `next_q` values it: the online and the target network for
    double Q-learning (van Hasselt et al., 2016), or the target network twice.
    """
    bootstrap = next_q.gather(1, next_selector.argmax(1, keepdim=True)).squeeze(1)
    return (reward + discount * bootstrap).detach() - q.gather(1, action[:, None]).squeeze(1)


def huber(error: Tensor) -> Tensor:
    """Half the square within [-1, 1], and linear outside."""
    return torch.nn.functional.huber_loss(error, torch.zeros_like(error), reduction="none")
