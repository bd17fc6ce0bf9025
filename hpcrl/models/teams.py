"""Defines the networks of a team. Agents with equal spaces share weights, and are told their identity.

Like a single agent's, they take N observations and return outputs, [N, outputs], for the joint action.
"""

import contextlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hpcrl.config import ModelConfig
from hpcrl.envs import Spec
from hpcrl.models.distributions import TeamDistribution
from hpcrl.models.encoder import Encoder, Tensors, encoded, make_encoder
from hpcrl.models.linked_head import head_outputs, policy_head
from hpcrl.models.memory import Memory
from hpcrl.models.networks import Prediction, init_orthogonally, masked, observe_for_critic
from hpcrl.models.normalizer import Normalizer, SumOverRanks
from hpcrl.models.norms import held
from hpcrl.models.trunk import Trunk
from hpcrl.spaces.last_step import LastStep
from hpcrl.spaces.teams import ACTIVE, by_group, own_columns, state_spec

_HIDDEN = [64]  # after a user's encoder, so that an agent's identity can do more than shift its outputs


class TeamEncoder(nn.Module):
    """An encoder for each group. It returns each group's features, [N, agents, size].

    An agent's features end in its one-hot identity and its flag, and the rest are 0 unless it is active.
    """

    def __init__(self, spec: Spec, config: ModelConfig, *, normalize: bool) -> None:
        super().__init__()
        self._spec, self.agents = spec, [len(group.agents) for group in spec.groups]
        self._encoders = [make_encoder(group.spec, config, normalize=normalize) for group in spec.groups]
        self.groups = nn.ModuleList(self._encoders)
        self.sizes = [one.size + agents + 1 for one, agents in zip(self._encoders, self.agents, strict=True)]
        self.joined_size = int(np.dot(self.sizes, self.agents))

    def _parts(self, observation: Tensors) -> list[tuple[Encoder, Tensors, Tensor]]:
        """Returns each group's encoder, its fields, [N * agents, ...], and its flags, [N, agents]."""
        fields = [
            {name: one.flatten(0, 1) for name, one in group.items()}
            for group in by_group(self._spec, observation)
        ]
        return list(zip(self._encoders, fields, observation[ACTIVE].split(self.agents, 1), strict=True))

    def forward(self, observation: Tensors) -> list[Tensor]:
        return self.encode(observation)[0]

    def encode(self, observation: Tensors) -> tuple[list[Tensor], list[Tensors]]:
        """Also returns the embeddings of each group's sets, [N * agents, slots, width]."""
        groups, entities = [], []
        for encoder, fields, active in self._parts(observation):
            features, embeddings = encoded(encoder, fields)
            entities.append(embeddings)
            flag, agents = active[..., None], active.shape[1]
            identity = torch.eye(agents, device=active.device).expand(active.shape[0], -1, -1)
            groups.append(torch.cat([features.unflatten(0, (-1, agents)) * flag, identity, flag], 2))
        return groups, entities

    def describe(self) -> dict[str, str]:
        return {
            group.field_name(name): f"{how}, with weights for {', '.join(group.agents)}"
            for group, encoder in zip(self._spec.groups, self._encoders, strict=True)
            for name, how in encoder.describe().items()
        }

    def arrange(self, observation: Tensors) -> Tensors:
        return observation

    def observe(self, observation: Tensors, sum_over_ranks: SumOverRanks) -> None:
        """Adds the active agents' observations to the statistics. All ranks call it together."""
        for encoder, fields, active in self._parts(observation):
            encoder.observe(fields, sum_over_ranks, active.flatten())

    def trunks(self, config: ModelConfig, activation: str, for_critic: Sequence[int] = ()) -> list[Trunk]:
        """Returns a new trunk for each group's features. A CNN is followed by ReLUs.

        `for_critic` makes them a critic's, and has the number of each one's inputs.
        """
        trunks = []
        for index, (group, encoder) in enumerate(zip(self._spec.groups, self._encoders, strict=True)):
            inputs = (for_critic or self.sizes)[index]
            hidden, own = encoder.default_hidden or _HIDDEN, "relu" if encoder.is_learned else activation
            last_step = LastStep.of(self._spec, config.memory_inputs)
            if last_step and last_step.actions:  # an agent sees its own action, and the team's reward
                last_step = last_step._replace(actions=group.spec.actions)
            trunks.append(Trunk(inputs, hidden, own, config, last_step, of_critic=bool(for_critic)))
        return trunks


def _last_step_columns(spec: Spec, last_step: LastStep, agent: str) -> list[int]:
    """Returns the columns of the team's last step that make up one agent's."""
    columns = range(last_step.size)
    actions = columns[last_step.action_columns]
    own = [actions[column] for column in own_columns(spec, agent)]
    return [0, *own, *columns[last_step.reward_columns]]


def _by_agent(values: Tensor, steps: int) -> Tensor:
    """[B * T, agents, size] to [B * agents * T, size]."""
    return values.unflatten(0, (-1, steps)).transpose(1, 2).flatten(0, 2)


class TeamTrunk(nn.Module):
    """A trunk for each group. Its features and its recurrent state are those of all agents, joined."""

    def __init__(self, trunks: list[Trunk], spec: Spec, last_step: LastStep | None) -> None:
        super().__init__()
        agents = [len(group.agents) for group in spec.groups]
        self.last_step = last_step
        self._last_columns = [
            [column for agent in group.agents for column in _last_step_columns(spec, last_step, agent)]
            if last_step
            else []
            for group in spec.groups
        ]
        self.groups, self.trunks, self._agents = nn.ModuleList(trunks), trunks, agents
        self._sizes = [trunk.size * count for trunk, count in zip(trunks, agents, strict=True)]
        self._state_sizes = [trunk.state_size * count for trunk, count in zip(trunks, agents, strict=True)]
        self.size, self.state_size = sum(self._sizes), sum(self._state_sizes)

    def forward(self, groups: list[Tensor], memory: Memory | None = None) -> tuple[Tensor, Tensor | None]:
        if not self.state_size:
            joined = [trunk(one.flatten(0, 1))[0] for trunk, one in zip(self.trunks, groups, strict=True)]
            joined = [one.reshape(-1, size) for one, size in zip(joined, self._sizes, strict=True)]
            return torch.cat(joined, 1), None if memory is None else memory.state
        assert memory is not None, "a recurrent network needs the memory of its inputs"
        steps, features, states = 1 if memory.starts is None else memory.starts.shape[1], [], []
        states_before = memory.state.split(self._state_sizes, 1)
        for trunk, group, state, columns in zip(
            self.trunks, groups, states_before, self._last_columns, strict=True
        ):
            # Each of the B sequences becomes one for each agent: [B, T, agents] to [B, agents, T] and back.
            agents, last_step = group.shape[1], None
            starts = None if memory.starts is None else memory.starts.repeat_interleave(agents, 0)
            if memory.last_step is not None:
                last_step = torch.stack([memory.last_step[:, column] for column in columns], 1)
                last_step = _by_agent(last_step.unflatten(1, (agents, -1)), steps)
            own = Memory(state.reshape(-1, trunk.state_size), starts, memory.burn_in, last_step)
            rows, after = trunk(_by_agent(group, steps), own)
            features.append(rows.unflatten(0, (-1, agents, steps)).transpose(1, 2).flatten(0, 1).flatten(1))
            states.append(after.reshape(state.shape))
        return torch.cat(features, 1), torch.cat(states, 1)

    def split(self, features: Tensor) -> list[Tensor]:
        """Returns each group's part of the joined features, [N, agents, size]."""
        parts = features.split(self._sizes, 1)
        return [part.unflatten(1, (count, -1)) for part, count in zip(parts, self._agents, strict=True)]


class TeamNetwork(nn.Module):
    """A network in which each agent maps its own observation to its part of the masked outputs.

    It reads neither the global state nor the fields of model.critic_only.
    """

    def __init__(self, spec: Spec, config: ModelConfig, activation: str, *, normalize: bool = False) -> None:
        super().__init__()
        spec = spec.for_actor(config.critic_only)
        self._actions = spec.actions
        self._options = [group.spec.actions.options for group in spec.groups]
        self.encoder = TeamEncoder(spec, config, normalize=normalize)
        self.trunk = TeamTrunk(
            self.encoder.trunks(config, activation), spec, LastStep.of(spec, config.memory_inputs)
        )
        self.heads = nn.ModuleList(
            policy_head(trunk, group.spec, config)
            for trunk, group in zip(self.trunk.trunks, spec.groups, strict=True)
        )
        self.state_size = self.trunk.state_size

    def policy(self, observation: Tensors, memory: Memory | None = None) -> tuple[Tensor, Tensor | None]:
        groups, entities = self.encoder.encode(observation)
        features, state = self.trunk(groups, memory)
        return self._outputs(features, entities, observation), state

    def forward(self, observation: Tensors, memory: Memory | None = None) -> tuple:
        return self.policy(observation, memory)

    def _outputs(self, features: Tensor, entities: list[Tensors], observation: Tensors) -> Tensor:
        """Joins the heads' outputs as `Actions` orders them: all agents' options, and then their numbers."""
        each = [
            head_outputs(head, part.flatten(0, 1), embeddings).unflatten(0, (-1, part.shape[1]))
            for head, part, embeddings in zip(self.heads, self.trunk.split(features), entities, strict=True)
        ]
        options = [one[..., :count].flatten(1) for one, count in zip(each, self._options, strict=True)]
        numbers = [one[..., count:].flatten(1) for one, count in zip(each, self._options, strict=True)]
        return masked(torch.cat(options + numbers, 1), observation, self._actions)


def _has_privileged(spec: Spec, config: ModelConfig) -> bool:
    """Returns whether the agents observe anything that they may not act on."""
    return bool(config.critic_only) or any(group.spec.critic_only for group in spec.groups)


class StateEncoder(nn.Module):
    """An encoder of the env's global state and the active flags, or else of all agents' observations.

    With `always_agents`, it reads their observations even if there is a state.
    """

    def __init__(
        self, spec: Spec, config: ModelConfig, *, normalize: bool, always_agents: bool = False
    ) -> None:
        super().__init__()
        self.encoder: Encoder | TeamEncoder
        self.agents: TeamEncoder | None = None
        if state := state_spec(spec):  # model.factory is for an agent's observation
            self.encoder = make_encoder(
                state, config.model_copy(update={"factory": None}), normalize=normalize
            )
            self.size = self.encoder.size + len(spec.agents)
            if always_agents:
                self.agents = TeamEncoder(spec, config, normalize=normalize)
                self.size += self.agents.joined_size
        else:
            self.encoder = TeamEncoder(spec, config, normalize=normalize)
            self.size = self.encoder.joined_size

    def observe(self, observation: Tensors, sum_over_ranks: SumOverRanks) -> None:
        for encoder in filter(None, [self.encoder, self.agents]):
            encoder.observe(observation, sum_over_ranks)

    def forward(self, observation: Tensors) -> Tensor:
        parts = self.encoder(observation)
        if isinstance(parts, Tensor):
            parts = [parts, observation[ACTIVE], *(self.agents(observation) if self.agents else ())]
        return torch.cat([part.flatten(1) for part in parts], 1)


class TeamActorCritic(TeamNetwork):
    """A team's policy, and a critic that values the team's return once for each agent, [N, agents].

    The critic reads the agent's whole observation and the output of its memory, or with model.shared the
    policy's features alone. A `central` one adds the state.
    """

    def __init__(self, spec: Spec, config: ModelConfig, *, central: bool, normalize: bool) -> None:
        super().__init__(spec, config, "tanh", normalize=normalize)
        is_shared = bool(config.shared) and not _has_privileged(spec, config)
        self._values_features = is_shared or config.recurrent  # whether the critic reads the policy's
        self.critic_encoder = None if is_shared else TeamEncoder(spec, config, normalize=normalize)
        self.critic_state = StateEncoder(spec, config, normalize=normalize) if central else None
        own = self.critic_encoder.sizes if self.critic_encoder else [0] * len(spec.groups)
        of_state = self.critic_state.size if self.critic_state else 0
        inputs = [
            size + of_state + trunk.size * self._values_features
            for size, trunk in zip(own, self.trunk.trunks, strict=True)
        ]
        trunks = (self.critic_encoder or self.encoder).trunks(config, "tanh", inputs)
        self.critic = nn.ModuleList(nn.Sequential(*one.layers, *one.head(1, of_value=True)) for one in trunks)
        self.distribution = TeamDistribution(spec, config.initial_std)
        self.value_scale = Normalizer(len(spec.agents))
        init_orthogonally(
            self, config, self.heads, self.critic, [part for trunk in trunks for part in trunk.users_parts]
        )

    def observe(self, observation: Tensors, sum_over_ranks: SumOverRanks) -> None:
        """Adds a batch to the statistics that normalise observations. All ranks call it together."""
        self.encoder.observe(observation, sum_over_ranks)
        observe_for_critic(self, observation, sum_over_ranks)

    def forward(
        self, observation: Tensors, memory: Memory | None = None, hold_policy: bool = False
    ) -> Prediction:
        """Runs the policy and the critic. With `hold_policy`, only the critic changes."""
        with held(self.encoder, self.trunk, self.heads) if hold_policy else contextlib.nullcontext():
            groups, entities = self.encoder.encode(observation)
            features, state = self.trunk(groups, memory)
            outputs = self._outputs(features, entities, observation)
        sources = [self.critic_encoder(observation)] if self.critic_encoder else []  # each by group
        if self.critic_state:
            whole = self.critic_state(observation)[:, None]
            sources.append([whole.expand(-1, agents, -1) for agents in self.encoder.agents])
        if self._values_features:
            sources.append(self.trunk.split(features))
        values = [
            critic(torch.cat(inputs, 2).flatten(0, 1)).view(-1, agents)
            for critic, agents, *inputs in zip(self.critic, self.encoder.agents, *sources, strict=True)
        ]
        return Prediction(outputs, torch.cat(values, 1), state)


class Mixer(nn.Module):
    """QMIX's mixing network, whose weights come from the state and are never negative.

    If the agents' observations have privileged fields, it reads those observations too.
    """

    def __init__(
        self, spec: Spec, config: ModelConfig, width: int, hypernet_width: int, *, normalize: bool = False
    ) -> None:
        super().__init__()
        is_privileged = _has_privileged(spec, config)
        self.state = StateEncoder(spec, config, normalize=normalize, always_agents=is_privileged)
        self._shape = len(spec.agents), width

        def hypernet(outputs: int) -> nn.Module:
            first = nn.Linear(self.state.size, hypernet_width)
            return nn.Sequential(first, nn.ReLU(), nn.Linear(hypernet_width, outputs))

        self.first_weights, self.first_bias = (
            hypernet(len(spec.agents) * width),
            nn.Linear(self.state.size, width),
        )
        self.second_weights, self.second_bias = hypernet(width), hypernet(1)

    def forward(self, values: Tensor, observation: Tensors) -> Tensor:
        """Returns the team's values, [N], from the agents', [N, agents]."""
        state = self.state(observation)
        weights = self.first_weights(state).abs().unflatten(1, self._shape)
        hidden = nn.functional.elu((values[..., None] * weights).sum(1) + self.first_bias(state))
        return (hidden * self.second_weights(state).abs()).sum(1) + self.second_bias(state)[:, 0]
