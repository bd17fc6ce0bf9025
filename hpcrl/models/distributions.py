"""Defines the action distributions that a policy network's outputs describe.

The outputs are a logit for each discrete option, then a mean for each continuous dimension. The noise for
sampling comes from the caller's NumPy generator, so that it is the same on every device.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hpcrl.envs import Actions, Spec
from hpcrl.models.state import to_device

FORBIDDEN = -1e9  # the logit of an option that cannot be taken; finite, so that 0 times it is 0
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def logit_table(outputs: Tensor, actions: Actions) -> Tensor:
    """Returns the logits as [N, K, most options], with a row per discrete part, padded with FORBIDDEN."""
    counts, most = actions.choices, max(actions.choices)
    logits = outputs[:, : sum(counts)] if actions.numbers else outputs
    if min(counts) == most:
        return logits.unflatten(1, (len(counts), most))
    rows = [
        nn.functional.pad(row, (0, most - row.shape[1]), value=FORBIDDEN)
        for row in logits.split(list(counts), 1)
    ]
    return torch.stack(rows, 1)


def best_action(outputs: Tensor, actions: Actions) -> Tensor:
    """Returns the greedy actions. It uses only torch operations, so that it can be exported."""
    if actions.is_discrete:
        return outputs.argmax(1)
    if not actions.choices:
        return outputs
    choices = logit_table(outputs, actions).argmax(2)
    return torch.cat([choices, outputs[:, -actions.numbers :]], 1) if actions.numbers else choices


def normal_noise(rng: np.random.Generator, shape: Sequence[int], device: torch.device) -> Tensor:
    return to_device(rng.standard_normal(tuple(shape), np.float32), device)


def _sample_choices(logits: Tensor, rng: np.random.Generator) -> Tensor:
    """Samples along the last axis, by the Gumbel-max trick."""
    noise = rng.gumbel(size=tuple(logits.shape)).astype(np.float32)
    return (logits + to_device(noise, logits.device)).argmax(-1)


class Distribution(nn.Module):
    """A policy's distribution: independent categoricals and normals for discrete and continuous parts.

    The normals' standard deviations are learned, and do not depend on the observation.
    """

    def __init__(self, actions: Actions, initial_std: float | None = None) -> None:
        super().__init__()
        self._actions = actions
        if actions.numbers:
            self.log_std = nn.Parameter(torch.full((actions.numbers,), -0.5))
        if initial_std:
            self.set_std(initial_std)

    def set_std(self, std: float) -> None:
        if self._actions.numbers:
            nn.init.constant_(self.log_std, math.log(std))

    def sample(self, outputs: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Samples actions, and returns them with their log-probabilities, [N]."""
        actions = self._actions
        if actions.is_discrete:  # the commonest case, in the fewest operations
            choice = _sample_choices(outputs, rng)
            return choice, -nn.functional.cross_entropy(outputs, choice, reduction="none")
        parts = []
        if actions.choices:
            parts.append(_sample_choices(logit_table(outputs, actions), rng))
        if actions.numbers:
            mean = outputs[:, -actions.numbers :]
            parts.append(mean + self.log_std.exp() * normal_noise(rng, mean.shape, mean.device))
        action = torch.cat(parts, 1)
        return action, self(outputs, action)[0]

    def forward(self, outputs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the actions' log-probabilities, [N], and the entropies, [N]."""
        terms = [(log_prob.sum(1), entropy.sum(1)) for log_prob, entropy in self._parts(outputs, action)]
        return terms[0] if len(terms) == 1 else (terms[0][0] + terms[1][0], terms[0][1] + terms[1][1])

    def _parts(self, outputs: Tensor, action: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Returns the log-probabilities and entropies of the discrete and continuous parts, [N, K or D]."""
        actions, terms = self._actions, []
        action = action.reshape(len(action), -1)
        if actions.choices:
            log_probs = logit_table(outputs, actions).log_softmax(2)
            chosen = log_probs.gather(2, action[:, : len(actions.choices), None].long())
            terms.append((chosen.squeeze(2), -(log_probs.exp() * log_probs).sum(2)))
        if numbers := actions.numbers:
            noise = (action[:, -numbers:] - outputs[:, -numbers:]) * (-self.log_std).exp()
            log_prob = -0.5 * noise.square() - self.log_std - _LOG_SQRT_2PI
            terms.append((log_prob, (self.log_std + 0.5 + _LOG_SQRT_2PI).expand_as(log_prob)))
        return terms

    def mismatch(self, outputs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the cloning loss, [N], and the fraction of discrete parts predicted correctly, [N].

        The loss is the discrete parts' cross-entropy plus the continuous parts' squared error.
        """
        actions, action = self._actions, action.reshape(len(action), -1)
        loss = agreement = outputs.new_zeros(len(outputs))
        if actions.choices:
            logits, chosen = logit_table(outputs, actions), action[:, : len(actions.choices)].long()
            loss = -logits.log_softmax(2).gather(2, chosen[..., None]).sum((1, 2))
            agreement = (logits.argmax(2) == chosen).float().mean(1)
        if numbers := actions.numbers:
            loss = loss + (outputs[:, -numbers:] - action[:, -numbers:]).square().sum(1)
        return loss, agreement

    def divergence(self, outputs: Tensor, other: Tensor) -> Tensor:
        """Returns KL(outputs || other), [N]. Both sides use this module's standard deviations."""
        actions, total = self._actions, outputs.new_zeros(len(outputs))
        if actions.choices:
            ours, theirs = (logit_table(one, actions).log_softmax(2) for one in (outputs, other))
            total = total + (ours.exp() * (ours - theirs)).sum((1, 2))
        if numbers := actions.numbers:
            distance = (outputs - other)[:, -numbers:] * (-self.log_std.detach()).exp()
            total = total + 0.5 * distance.square().sum(1)
        return total

    @torch.no_grad()
    def snapshot(self, outputs: Tensor) -> Tensor:
        """Returns the outputs, [..., outputs], followed by the present log standard deviations."""
        if not self._actions.numbers:
            return outputs
        return torch.cat([outputs, self.log_std.expand(*outputs.shape[:-1], -1)], -1)

    def divergence_since(self, snapshot: Tensor, outputs: Tensor) -> Tensor:
        """Returns KL(snapshot || outputs), [N], without a gradient. Each side has its own deviations."""
        actions, outputs, parts = self._actions, outputs.detach(), []
        if actions.choices:
            before, now = (logit_table(side, actions).log_softmax(2) for side in (snapshot, outputs))
            parts.append((before.exp() * (before - now)).sum(2))
        if numbers := actions.numbers:
            mean, log_std = snapshot[:, -2 * numbers :].chunk(2, 1)
            log_ratio = log_std - self.log_std.detach()
            distance = (mean - outputs[:, -numbers:]) * (-self.log_std.detach()).exp()
            parts.append(0.5 * (distance.square() + (2 * log_ratio).expm1()) - log_ratio)
        return self._summed(torch.cat(parts, 1))

    def _summed(self, parts: Tensor) -> Tensor:
        """Adds up a number for each part of the action, [N, K + D]."""
        return parts.sum(1)


class TeamDistribution(Distribution):
    """The distribution of a team's joint action. Its log-probabilities and entropies are [N, agents]."""

    owners: Tensor  # [K + D, agents]: 1 where a part of the action is that agent's

    def __init__(self, spec: Spec, initial_std: float | None = None) -> None:
        super().__init__(spec.actions, initial_std)
        owners = torch.zeros(len(spec.actions.choices) + spec.actions.numbers, len(spec.agents))
        for part, columns in zip(spec.actions.parts, spec.actions.columns, strict=True):
            owners[columns, spec.agents.index(str(part.path[0]))] = 1
        self.register_buffer("owners", owners, persistent=False)

    def forward(self, outputs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_probs, entropies = zip(*self._parts(outputs, action), strict=True)
        return self._summed(torch.cat(log_probs, 1)), self._summed(torch.cat(entropies, 1))

    def _summed(self, parts: Tensor) -> Tensor:
        return (parts[..., None] * self.owners).sum(1)  # a product of matrices would be less exact on a GPU


def squashed_gaussian(outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a sample of a tanh-squashed normal, [N, D], and its log-density, [N].

    `outputs` holds D means, then D log standard deviations. `noise` is standard normal, [N, D].
    """
    mean, log_std = outputs.chunk(2, 1)
    log_std = log_std.clamp(-20, 2)
    raw = mean + log_std.exp() * noise
    # log(1 - tanh^2), without overflow.
    log_slope = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))
    return raw.tanh(), (-0.5 * noise.square() - log_std - _LOG_SQRT_2PI - log_slope).sum(1)
