"""Describes a team as one agent with an agent axis, and converts its members' observations to and fro.

A team's observation has each group's fields, [agents, ...], a flag for each agent that is active, and any
global state. Its action is a Dict of the agents' actions, and its mask is their masks joined.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from msgspec.structs import replace

from hpcrl.core.errors import SpaceError
from hpcrl.spaces.actions import Actions, Link
from hpcrl.spaces.fields import Field
from hpcrl.spaces.spec import MASK, AgentGroup, Arrays, Spec
from hpcrl.spaces.structure import MAX_ENTITIES, Structure

ACTIVE = "observation.active"  # [agents]: 1 for those that act on this observation, 0 for the absent or dead
STATE = "state"  # the key of the env's global state

Views = Mapping[str, tuple[Any, Any]]  # by active agent: its observation, and any separate action mask


def team_spec(
    specs: Mapping[str, Spec], state_space: spaces.Space | None, max_entities: int = MAX_ENTITIES
) -> Spec:
    """Returns the spec of a team, given that of each agent by name. Agents with equal specs form a group."""
    kinds = list(specs.values())
    groups = tuple(
        AgentGroup(f"agents_{number}", tuple(name for name in specs if specs[name] == kind), kind)
        for number, kind in enumerate(one for at, one in enumerate(kinds) if one not in kinds[:at])
    )
    if state_space is None:
        return joined_spec(groups, None)
    whole = spaces.Dict({STATE: state_space})
    return joined_spec(groups, Spec.of(whole, spaces.Discrete(1), structure=Structure(max_entities)))


def joined_spec(groups: tuple[AgentGroup, ...], state: Spec | None) -> Spec:
    """Returns the spec of a team, given its groups and the fields of any global state."""
    fields = {
        group.field_name(name): replace(
            field, path=(group.key, *(field.path or ())), shape=(len(group.agents), *field.shape)
        )
        for group in groups
        for name, field in group.spec.inputs.items()
    }
    fields[ACTIVE] = Field(("active",), (sum(len(group.agents) for group in groups),), "float32")
    if state is not None:
        fields |= state.fields
    actions = Actions(
        tuple(
            replace(part, path=(name, *part.path))
            for group in groups
            for name, part in itertools.product(group.agents, group.spec.actions.parts)
        )
    )
    actions = replace(actions, links=_joint_links(groups, len(actions.choices)))
    if any(MASK in group.spec.fields for group in groups):
        fields[MASK] = Field((MASK,), (actions.options,), "uint8")
    hidden, sets = ((), ()) if state is None else ((STATE,), state.sets)
    return Spec(fields, actions, 1, groups[0].spec.reward_channels, hidden, groups, sets)


def _joint_links(groups: Sequence[AgentGroup], choices: int) -> tuple[Link, ...]:
    """Returns the agents' links for the joint action, whose `choices` discrete columns come first."""
    links, first_choice, first_number = [], 0, choices
    for group in groups:
        own = group.spec.actions
        for agent in range(len(group.agents)):
            for link in own.links:
                start = first_choice if link.column < len(own.choices) else first_number - len(own.choices)
                after = None if link.after is None else first_choice + link.after
                present = link.present and group.field_name(link.present)
                links.append(
                    replace(link, column=start + link.column, after=after, present=present, agent=agent)
                )
            first_choice += len(own.choices)
            first_number += own.numbers
    return tuple(links)


def state_spec(spec: Spec) -> Spec | None:
    """Returns a team's spec with only the fields of the global state, or None if there is no such state."""
    fields = {name: one for name, one in spec.fields.items() if one.path and one.path[0] == STATE}
    return Spec(fields, spec.actions, sets=spec.sets) if fields else None


def by_group(spec: Spec, observation: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Splits N observations of a team, arrays or tensors, into each group's own fields, [N, agents, ...]."""
    groups, start = [], 0
    for group in spec.groups:
        groups.append({name: observation[group.field_name(name)] for name in group.spec.inputs})
        agents, options = len(group.agents), group.spec.actions.options
        if MASK in group.spec.fields:
            groups[-1][MASK] = observation[MASK][:, start : start + agents * options].reshape(
                -1, agents, options
            )
        start += agents * options
    return groups


def own_columns(spec: Spec, agent: str) -> list[int]:
    """Returns the columns of a team's action that are one agent's, in the order of that agent's own."""
    parts = zip(spec.actions.parts, spec.actions.columns, strict=True)
    return sorted(
        column for part, at in parts if str(part.path[0]) == agent for column in range(at.start, at.stop)
    )


def blank_observation(spec: Spec) -> Arrays:
    """Returns what agents that are not active see: zeros, as far as the bounds allow, and a full mask."""
    state = state_spec(spec)
    return {
        name: (np.ones(field.shape) if name == MASK else field.blank()).astype(field.dtype)
        for name, field in spec.fields.items()
        if not (state and name in state.fields)
    }


class Team:
    """The conversions between a team's arrays and its agents' own observations and actions."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._blank = blank_observation(spec)

    def batch(self, views: Sequence[Views]) -> Arrays:
        """Copies the active agents' observations in several envs into one checked batch, without a state."""
        batch = {name: blank[None].repeat(len(views), 0) for name, blank in self._blank.items()}
        batch[ACTIVE][:] = [[name in one for name in self._spec.agents] for one in views]
        for group, arrays in zip(self._spec.groups, by_group(self._spec, batch), strict=True):
            found = [
                (row, column, *one[name])
                for row, one in enumerate(views)
                for column, name in enumerate(group.agents)
                if name in one
            ]
            if found:
                rows, columns, observations, masks = zip(*found, strict=True)
                agents = (group.agents[column] for column in columns)
                for name, values in batch_agents(group.spec, agents, observations, masks).items():
                    arrays[name][rows, columns] = values  # a view of the batch
        return batch

    def views(self, batch: Arrays, row: int) -> Views:
        """Returns what `batch` was given for one env."""
        active, views = dict(zip(self._spec.agents, batch[ACTIVE][row], strict=True)), {}
        for group, arrays in zip(self._spec.groups, by_group(self._spec, batch), strict=True):
            for column, name in enumerate(group.agents):
                seen = {key: array[row, column] for key, array in arrays.items()}
                if active[name]:
                    views[name] = group.spec.member(seen), seen[MASK] if group.spec.has_outside_mask else None
        return views

    def completed(self, actions: Any, batch: Arrays, row: int) -> dict[str, Any]:
        """Returns the actions of one env's active agents, with a valid one for each other agent."""
        joint, given = self._spec.actions, {str(agent): action for agent, action in dict(actions).items()}
        (idle,) = joint.each(joint.joined(np.zeros((1, len(joint.choices))), np.zeros((1, joint.numbers))))
        return idle | {
            name: given[name] for name in itertools.compress(self._spec.agents, batch[ACTIVE][row])
        }


def batch_agents(
    spec: Spec, agents: Iterable[str], observations: Sequence[Any], masks: Sequence[Any]
) -> Arrays:
    """Batches the observations of agents that have one spec. An error names the agent."""
    try:
        spec.require_expected(masks)
        return spec.batch(observations, masks)
    except SpaceError:
        for agent, observation, mask in zip(agents, observations, masks, strict=True):
            spec.require_expected([mask], f"Agent {agent}")
            try:
                spec.batch([observation], [mask])
            except SpaceError as error:
                raise SpaceError(f"Agent {agent}: {error}") from None
        raise
