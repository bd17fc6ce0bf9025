"""Defines the action distributions that a policy network's outputs describe.

The outputs are a logit for each discrete option, then a mean for each continuous dimension. A part that
depends on earlier ones has these for each of its contexts (see `Actions`), so one pass of a network gives the
whole distribution.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hpcrl.envs import Actions, Spec
from hpcrl.models.noise import gumbel_noise, normal_noise
from hpcrl.spaces.masks import where_used

FORBIDDEN = -1e9  # the logit of an option that cannot be taken; finite, so that 0 times it is 0
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def logit_table(outputs: Tensor, actions: Actions) -> Tensor:
    """Returns the logits as [N, rows, most options], padded with FORBIDDEN.

    There is a row for each discrete part, or for each context of one that depends on others.
    """
    counts, most = actions.choices, max(actions.choices)
    logits = outputs[:, : actions.options] if actions.numbers else outputs
    if min(counts) == most:
        return logits.unflatten(1, (-1, most))
    rows = [
        nn.functional.pad(part.unflatten(1, (-1, count)), (0, most - count), value=FORBIDDEN)
        for part, count in zip(logits.split(list(actions.widths), 1), counts, strict=True)
    ]
    return torch.cat(rows, 1)


def best_action(outputs: Tensor, actions: Actions) -> Tensor:
    """Returns the greedy actions. It uses only torch operations, so that it can be exported."""
    if actions.is_discrete:
        return outputs.argmax(1)
    if not actions.choices:
        return outputs
    choices = logit_table(outputs, actions).argmax(2)
    rows = torch.cat([choices, outputs[:, -actions.means :]], 1) if actions.numbers else choices
    return _in_turn(rows, outputs, actions)


def _in_turn(rows: Tensor, outputs: Tensor, actions: Actions) -> Tensor:
    """Returns the actions, given a value for each context of each part. An unused part is 0."""
    if not actions.is_dependent:
        return rows
    return _by_part(rows, _reach(outputs, actions, rows).to(rows.dtype), actions)


def _reach(outputs: Tensor, actions: Actions, rows: Tensor | None = None) -> Tensor:
    """Returns the chance that each context of each part comes about and uses the part, [N, contexts].

    That is by the outputs' own probabilities, or else 0 or 1, given the choice in each of the `rows`.
    """
    logits = logit_table(outputs, actions)
    if rows is None:
        chances = logits.softmax(2)
    else:
        options = torch.arange(logits.shape[2], device=logits.device)
        chances = (rows[:, : logits.shape[1], None] == options).float()
    discrete = list(actions.contexts[: len(actions.choices)])
    has_option = (logits.amax(2) > FORBIDDEN / 2).split(discrete, 1)
    by_part = chances.split(discrete, 1)
    reach = [torch.ones_like(outputs[:, :1])] * len(actions.contexts)
    for link in actions.links:
        if link.after is not None:
            earlier = reach[link.after][..., None] * by_part[link.after][..., : actions.choices[link.after]]
            own = where_used(earlier.flatten(1), link, actions, torch)
            reach[link.column] = own * has_option[link.column] if link.column < len(discrete) else own
    return torch.cat(reach, 1)


def _by_part(terms: Tensor, weights: Tensor, actions: Actions) -> Tensor:
    """Returns the weighted sums over each part's contexts, [N, K + D]."""
    return torch.stack([part.sum(1) for part in (terms * weights).split(list(actions.contexts), 1)], 1)


def _repeated(values: Tensor, counts: Sequence[int]) -> Tensor:
    """Repeats each entry of the last axis once for each of its contexts."""
    if max(counts) == 1:
        return values
    return torch.cat(
        [values[..., at, None].expand(*values.shape[:-1], count) for at, count in enumerate(counts)], -1
    )


def _sample_choices(logits: Tensor, rng: np.random.Generator) -> Tensor:
    """Samples along the last axis, by the Gumbel-max trick."""
    return (logits + gumbel_noise(rng, logits.shape, logits.device)).argmax(-1)


class Distribution(nn.Module):
    """A policy's distribution: categoricals and normals for discrete and continuous parts.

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
            mean, std = outputs[:, -actions.means :], self._of_means(self.log_std).exp()
            parts.append(mean + std * normal_noise(rng, mean.shape, mean.device))
        action = _in_turn(torch.cat(parts, 1), outputs, actions)
        return action, self(outputs, action)[0]

    def _of_means(self, log_std: Tensor) -> Tensor:
        """Returns a log standard deviation for each mean among the outputs."""
        return _repeated(log_std, self._actions.contexts[len(self._actions.choices) :])

    def _rows(self, action: Tensor) -> Tensor:
        """Returns each part's value once for each of its contexts."""
        return _repeated(action.reshape(len(action), -1), self._actions.contexts)

    def _total(self, terms: list[Tensor], outputs: Tensor, rows: Tensor | None = None) -> Tensor:
        """Adds up the terms of the discrete and of the continuous parts, [N, their contexts].

        Each counts as often as `_reach` says, so an entropy or a divergence is exact.
        """
        joined = terms[0] if len(terms) == 1 else torch.cat(terms, 1)
        if self._actions.is_dependent:
            joined = _by_part(joined, _reach(outputs, self._actions, rows), self._actions)
        return self._summed(joined)

    def forward(self, outputs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the actions' log-probabilities, [N], and the entropies, [N]."""
        actions, rows, log_probs, entropies = self._actions, self._rows(action), [], []
        if actions.choices:
            table = logit_table(outputs, actions).log_softmax(2)
            log_probs.append(table.gather(2, rows[:, : table.shape[1], None].long()).squeeze(2))
            entropies.append(-(table.exp() * table).sum(2))
        if means := actions.means:
            log_std = self._of_means(self.log_std)
            noise = (rows[:, -means:] - outputs[:, -means:]) * (-log_std).exp()
            log_probs.append(-0.5 * noise.square() - log_std - _LOG_SQRT_2PI)
            entropies.append((log_std + 0.5 + _LOG_SQRT_2PI).expand_as(noise))
        return self._total(log_probs, outputs, rows), self._total(entropies, outputs)

    def mismatch(self, outputs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the cloning loss, [N], and the fraction of discrete parts predicted correctly, [N].

        The loss is the discrete parts' cross-entropy plus the continuous parts' squared error. Each part is
        judged after the earlier choices of `action`, and not at all if they leave it unused.
        """
        actions, rows, losses, hits, graded = self._actions, self._rows(action), [], [], []
        if actions.choices:
            logits = logit_table(outputs, actions)
            chosen = rows[:, : logits.shape[1]].long()
            losses.append(-logits.log_softmax(2).gather(2, chosen[..., None]).squeeze(2))
            hits.append((logits.argmax(2) == chosen).float())
            graded.append(torch.ones_like(hits[0]))
        if means := actions.means:
            losses.append((outputs[:, -means:] - rows[:, -means:]).square())
            hits.append(torch.zeros_like(losses[-1]))
            graded.append(hits[-1])
        loss, correct, count = (self._total(terms, outputs, rows) for terms in (losses, hits, graded))
        return loss, correct / count.clamp(min=1)

    def divergence(self, outputs: Tensor, other: Tensor) -> Tensor:
        """Returns KL(outputs || other), [N]. Both sides use this module's standard deviations."""
        actions, terms = self._actions, []
        if actions.choices:
            ours, theirs = (logit_table(one, actions).log_softmax(2) for one in (outputs, other))
            terms.append((ours.exp() * (ours - theirs)).sum(2))
        if means := actions.means:
            distance = (outputs - other)[:, -means:] * (-self._of_means(self.log_std.detach())).exp()
            terms.append(0.5 * distance.square())
        return self._total(terms, outputs)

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
            mean, log_std = snapshot[:, actions.options : -numbers], self._of_means(self.log_std.detach())
            log_ratio = self._of_means(snapshot[:, -numbers:]) - log_std
            distance = (mean - outputs[:, -actions.means :]) * (-log_std).exp()
            parts.append(0.5 * (distance.square() + (2 * log_ratio).expm1()) - log_ratio)
        return self._total(parts, snapshot)

    def _summed(self, parts: Tensor) -> Tensor:
        """Adds up a number for each part of the action, [N, K + D]."""
        return parts.sum(1)


class TeamDistribution(Distribution):
    """The distribution of a team's joint action. What is [N] for one agent is here [N, agents]."""

    owners: Tensor  # [K + D, agents]: 1 where a part of the action is that agent's
    has_choices: Tensor  # [agents]: 1 for those whose action has a discrete part
    output_owners: Tensor  # [outputs]: the number of the agent that each output belongs to

    def __init__(self, spec: Spec, initial_std: float | None = None) -> None:
        super().__init__(spec.actions, initial_std)
        owners = torch.zeros(len(spec.actions.choices) + spec.actions.numbers, len(spec.agents))
        for part, columns in zip(spec.actions.parts, spec.actions.columns, strict=True):
            owners[columns, spec.agents.index(str(part.path[0]))] = 1
        self.register_buffer("owners", owners, persistent=False)
        choices = len(spec.actions.choices)
        self.register_buffer("has_choices", owners[:choices].sum(0).clamp(max=1), persistent=False)
        widths = torch.tensor([*spec.actions.widths, *spec.actions.contexts[choices:]])
        self.register_buffer("output_owners", owners.argmax(1).repeat_interleave(widths), persistent=False)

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
