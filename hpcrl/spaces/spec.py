"""Defines `Spec`, which describes an env's observations, actions and rewards, and checks what it gives."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from msgspec import Struct
from msgspec.structs import replace

from hpcrl.core.errors import InputError, RunError, SpaceError
from hpcrl.spaces import trees
from hpcrl.spaces.actions import Actions
from hpcrl.spaces.entities import EntitySet, of_sequence, of_tables
from hpcrl.spaces.fields import Field
from hpcrl.spaces.links import linked, require_few_outputs
from hpcrl.spaces.masks import MASK, allowed_options, flat_masks
from hpcrl.spaces.structure import MAX_SLOTS, UNSTRUCTURED, Structure

Arrays = dict[str, np.ndarray]  # a tree of arrays, flattened to names


class AgentGroup(Struct, frozen=True):
    """Those agents of a team that have the same spaces. They share the weights of a network."""

    key: str  # of their fields in the team's observation
    agents: tuple[str, ...]
    spec: "Spec"  # of one agent

    def field_name(self, name: str) -> str:
        """Returns the team's name for one of an agent's fields."""
        return f"observation.{self.key}{name.removeprefix('observation')}"


class Spec(Struct, frozen=True):
    """A description of an env's observation fields, actions and rewards that can be sent and stored.

    Attributes:
        fields: The observation's fields, by the names that they have in `Tensors`.
        actions: The action space.
        reward_channels: The length of a vector reward, or 1.
    """

    fields: Mapping[str, Field]
    actions: Actions
    # Above 1, each observation is the latest `stack` frames along its first axis, oldest first.
    stack: int = 1
    reward_channels: int = 1
    critic_only: tuple[str, ...] = ()  # keys that the env keeps from the actor, as model.critic_only does
    groups: tuple[AgentGroup, ...] = ()  # only a team has any; see hpcrl.spaces.teams
    sets: tuple[EntitySet, ...] = ()

    @classmethod
    def of(
        cls,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        stack: int = 1,
        *,
        masked: bool = False,
        reward_channels: int = 1,
        structure: Structure = UNSTRUCTURED,
    ) -> "Spec":
        """Builds a spec from Gymnasium spaces. `masked` says that the env gives a separate action mask."""
        actions, sets, has_mask = Actions.of(action_space), [], False
        fields: dict[str, Field] = {}
        for path, space in trees.leaves(observation_space, "observation"):
            is_mask = path[:1] == (MASK,) and bool(actions.choices)
            has_mask |= is_mask
            found: dict[str, Field] = {}
            # The parts of a nested mask are inputs too, unless they may have a flag for each slot.
            if is_mask and (len(path) == 1 or structure.action_parts):
                fields[MASK] = Field((MASK,), (), "uint8")
            elif isinstance(space, spaces.Sequence):
                entities, found = of_sequence(path, space, structure.max_entities)
                sets.append(entities)
            elif not isinstance(space, spaces.Dict | spaces.Tuple):
                found = {trees.name_of("observation", path): _field(path, space, observation_space)}
            for name in found.keys() & fields.keys():
                raise InputError(f"Two of the env's fields are both called {name}. Rename one of their keys.")
            fields |= found
        if not fields.keys() - {MASK}:
            raise InputError(f"The env's observation is {observation_space}. Add a field to learn from.")
        spec = cls(fields, actions, stack, reward_channels, sets=tuple(sets))._declared(structure)
        if has_mask:
            _require_mask_space(spec.actions, trees.pick(observation_space, (MASK,)))
        if not ((masked or has_mask) and actions.choices):
            return spec
        mask = Field(fields[MASK].path if MASK in fields else None, (spec.actions.options,), "uint8")
        return replace(spec, fields={**spec.fields, MASK: mask})

    def _declared(self, structure: Structure) -> "Spec":
        """Returns the spec with the padded sets and the links that the config declares."""
        if not (structure.entities or structure.action_parts):
            return self
        fields = dict(self.fields)
        tables = of_tables(structure.entities, self.without_sets().inputs)
        fields |= {name: fields[name].basic() for table in tables for name in table.columns}
        sets = {found.present: found for found in (*self.sets, *tables)}
        actions = linked(self.actions, structure.action_parts, list(sets.values()))
        pointers = [(link, sets[link.present]) for link in actions.links if link.present]
        for link, found in pointers:
            if found.path is not None:  # a Sequence needs no more slots than the action can tell apart
                fields |= found.resized(fields, actions.choices[link.column] - link.plain_options)
                sets[found.present] = replace(found, limit="the size of the action that points at them")
        for link, found in pointers:
            if (options := actions.choices[link.column]) != link.plain_options + found.slots(fields):
                raise InputError(
                    f"In env.action_parts, a part with {options} options and plain_options="
                    f"{link.plain_options} points at {found.name}, which has {found.slots(fields)} slots. It "
                    "needs one option for each slot, after its plain ones."
                )
        for found in sets.values():
            if found.slots(fields) > MAX_SLOTS:
                raise InputError(
                    f"{found.name} has {found.slots(fields):,} slots, and the limit is {MAX_SLOTS:,}. Let "
                    "the env show fewer entities, such as the nearest ones."
                )
        require_few_outputs(actions)
        return replace(self, fields=fields, actions=actions, sets=tuple(sets.values()))

    def without_sets(self) -> "Spec":
        names = {name for found in self.sets for name in (*found.columns, found.present)}
        fields = {name: field for name, field in self.fields.items() if name not in names}
        return replace(self, fields=fields, sets=())

    def allowed(self, observation: Mapping[str, Any], library: Any = np) -> Any:
        """Returns the options that a batch allows, as `Actions.random` takes them. See `allowed_options`."""
        return allowed_options(self.actions, observation, library)

    def with_reward_channels(self, count: int) -> "Spec":
        return replace(self, reward_channels=count)

    def with_basic_images(self) -> "Spec":
        groups = tuple(replace(one, spec=one.spec.with_basic_images()) for one in self.groups)
        return replace(self, fields={name: one.basic() for name, one in self.fields.items()}, groups=groups)

    def for_actor(self, critic_only: Sequence[str]) -> "Spec":
        """Returns the spec without the fields that model.critic_only names, and those nested in them.

        In a team, the keys are those of the agents' own observations.
        """
        agents = [group.spec for group in self.groups] or [self]
        for key in critic_only:
            if not any(agent._named([key]) for agent in agents):
                known = dict.fromkeys(short for agent in agents for short in agent.input_keys)
                raise InputError(
                    f"model.critic_only names {key!r}, but the observation has only: "
                    f"{', '.join(known)}. It must be a Dict, with a key for the critic alone."
                )
        if not self.groups:
            return self._without(self._named([*critic_only, *self.critic_only]))
        groups, hidden = [], self._named(self.critic_only)
        for group in self.groups:
            seen = group.spec._without(group.spec._named([*critic_only, *group.spec.critic_only]))
            groups.append(replace(group, spec=seen))
            hidden |= set(map(group.field_name, group.spec.inputs.keys() - seen.inputs.keys()))
        return replace(self._without(hidden), groups=tuple(groups))

    def _named(self, keys: Sequence[str]) -> set[str]:
        """Returns the names of the inputs that lie within any of the dotted keys."""
        names = zip(self.inputs, self.input_keys, strict=True)
        return {name for name, short in names if is_within(name, *keys) or is_within(short, *keys)}

    def _without(self, hidden: set[str]) -> "Spec":
        sets = []
        for entities in self.sets:
            columns = tuple(name for name in entities.columns if name not in hidden)
            if columns and entities.present in hidden:
                raise InputError(
                    f"model.critic_only hides {entities.present}, without which the actor cannot read "
                    f"{entities.name}. Hide both or neither."
                )
            if columns:
                sets.append(replace(entities, columns=columns))
            else:
                hidden.add(entities.present)
        if hidden == self.inputs.keys():
            raise InputError("model.critic_only leaves the actor nothing to see. Take a key out of it.")
        fields = {name: one for name, one in self.fields.items() if name not in hidden}
        return replace(self, fields=fields, critic_only=(), sets=tuple(sets))

    @property
    def inputs(self) -> dict[str, Field]:
        """Returns the fields that networks read, which are all but the action mask."""
        return {name: field for name, field in self.fields.items() if name != MASK}

    @property
    def input_keys(self) -> list[str]:
        """Returns the dotted key of each input within the observation, as a config names it."""
        return [name.removeprefix("observation.") for name in self.inputs]

    @property
    def agents(self) -> list[str]:
        """Returns the names of a team's agents, in the order of its agent axis."""
        return [name for group in self.groups for name in group.agents]

    @property
    def frame_bytes(self) -> int:
        """Returns the uncompressed size of what one step adds to an unroll's observations."""
        return sum(field.bytes for field in self.fields.values())

    @property
    def has_outside_mask(self) -> bool:
        """Returns whether the env gives an action mask that is not part of its observation."""
        return MASK in self.fields and not any(
            one.path and one.path[0] == MASK for one in self.fields.values()
        )

    def suits(self, other: "Spec") -> bool:
        """Returns whether a network built for this spec also fits the other's observations and actions."""
        ours, theirs = (
            [
                (name, field.shape, field.dtype, field.categories, field.start, field.pixel_max)
                for name, field in spec.inputs.items()
            ]
            for spec in (self, other)
        )
        is_alike = self._set_fields() == other._set_fields() and self.actions.links == other.actions.links
        return ours == theirs and is_alike and self.actions.matches(other.actions)

    def _set_fields(self) -> list[list[str]]:
        own = [
            [name for name in (*found.columns, found.present) if name in self.fields] for found in self.sets
        ]
        return [*filter(None, own), *(names for group in self.groups for names in group.spec._set_fields())]

    def images_hint(self, other: "Spec") -> str:
        """Returns a sentence on how to make the other spec suit this one, if model.images can do that."""
        is_basic = self == self.with_basic_images()
        fits = self.with_basic_images().suits(other.with_basic_images()) and is_basic
        return ' Those weights need model.images="basic".' if fits else ""

    def __str__(self) -> str:
        fields = ", ".join(
            f"{name} {field.dtype} {field.shape}"
            + (f" with pixels up to {field.scale:g}" if field.is_image else "")
            for name, field in self.fields.items()
        )
        agents = f"; agents: {', '.join(self.agents)}" if self.groups else ""
        hidden = f"; hidden from the actor: {', '.join(self.critic_only)}" if self.critic_only else ""
        sets = f"; sets: {', '.join(found.name for found in self.sets)}" if self.sets else ""
        links = f", of which {len(self.actions.links)} in env.action_parts" if self.actions.links else ""
        return f"{fields}{sets}; actions: {self.actions}{links}{agents or hidden}"

    def tree(self, leaves: Mapping[str, Any]) -> Any:
        """Nests the named fields in dicts and tuples as the env's own observation does."""
        return trees.nest(
            (field.path, leaves[name]) for name, field in self.fields.items() if field.path is not None
        )

    def member(self, leaves: Arrays) -> Any:
        """Returns one observation as the env gave it. Unlike `tree`, it takes the padding off Sequences."""
        paths = {name: field.path for name, field in self.fields.items()}
        leaves = dict(leaves)
        for found in self.sets:
            if found.path is not None:
                paths |= dict.fromkeys(found.columns) | {found.present: found.path}
                leaves[found.present] = found.unpadded(self.fields, leaves)
        return trees.nest((path, leaves[name]) for name, path in paths.items() if path is not None)

    def observation_space(self) -> spaces.Space:
        found = [(field.path, field.space()) for field in self.fields.values() if field.path is not None]
        return trees.nest(found, spaces.Dict, spaces.Tuple)

    def require_expected(self, masks: Iterable[Any], giver: str = "The env") -> None:
        """Raises SpaceError if a step gave a separate mask, and the spec has no place for it."""
        if MASK not in self.fields and self.actions.choices and any(mask is not None for mask in masks):
            raise SpaceError(
                f"{giver} gave an {MASK}, but there was none at the env's first reset, so the policy takes "
                "none. Set env.masks=True to obey masks at the steps that give one, or env.masks=False to "
                "ignore them."
            )

    def batch(self, observations: Sequence[Any], masks: Sequence[Any] = ()) -> Arrays:
        """Copies several envs' observations, and any separate action masks, into one checked batch."""
        return self._gathered(
            lambda path: [trees.pick(one, path) for one in observations] if path else observations,
            masks,
            observations[0],
        )

    def from_vector(self, tree: Any, masks: Sequence[Any] = ()) -> Arrays:
        """Copies a vector env's batched observation, and any separate action masks, into a checked batch."""
        if self.actions.links and isinstance(tree, Mapping) and isinstance(tree.get(MASK), Mapping | tuple):
            tree = {**tree, MASK: _rows(tree[MASK])}
        return self._gathered(lambda path: trees.pick(tree, path), masks, tree)

    def _gathered(self, values_at: Callable[[trees.Path], Any], masks: Sequence[Any], example: Any) -> Arrays:
        batch: Arrays = {}
        padded: Arrays = {}
        for found in self.sets:
            try:
                padded |= {} if found.path is None else found.padded(self.fields, values_at(found.path))
            except (LookupError, TypeError, ValueError):
                raise self.mismatch(found.columns[0], example) from None
        for name, field in self.fields.items():
            try:
                if name in padded:
                    batch[name] = self.checked(name, padded[name])
                elif field.path is not None:
                    batch[name] = self.checked(name, values_at(field.path))
                elif self.has_outside_mask:
                    example = masks[0]
                    batch[name] = self.checked(name, masks)
                else:
                    batch[name] = self.checked(name, self._nested_masks(values_at))
            except (LookupError, TypeError, ValueError, OverflowError):
                raise self.mismatch(name, example) from None
        return batch

    def _nested_masks(self, values_at: Callable[[trees.Path], Any]) -> list[Any]:
        """Returns each env's mask from the fields that are its parts."""
        paths = [field.path for field in self.fields.values() if field.path and field.path[0] == MASK]
        rows = zip(*map(values_at, paths), strict=True)
        return [trees.nest(zip(paths, row, strict=True))[MASK] for row in rows]

    def mismatch(self, name: str, given: Any) -> SpaceError:
        """Returns the error for an env that gave a value which does not suit that field."""
        field = self.fields[name]
        wanted = f"{name} of {field.dtype} with shape {field.shape}"
        if name == MASK:
            wanted = f"action of {self.actions}, whose {MASK} has one element for each option"
            if self.actions.is_dependent:
                wanted += ", or for each option after each series of earlier choices"
        return SpaceError(
            f"The env's spaces declare an {wanted}, but it gave "
            f"{' '.join(repr(given).split()):.200}. Correct one of them."
        )

    def checked(self, name: str, values: Any) -> np.ndarray:
        """Returns a copy of one field's values in its type, after checking their shape and their categories.

        An action mask is converted to zeros and ones. The bounds of a Box are not checked.
        """
        if name == MASK:
            return flat_masks(self.actions, values)
        field = self.fields[name]
        array = np.array(values, np.float32 if field.dtype == "float32" else None)
        if array.dtype != field.dtype:
            given, array = array, array.astype(field.dtype)
            # Only pixels from 0 to 255 may lose a fraction. Nothing may wrap around.
            slack = 1 if field.is_image and given.max(initial=0) > 1 else 1e-6
            if len(lost := given[~(np.abs(given.astype(float) - array) < slack)]):
                raise SpaceError(
                    f"The env gave an {name} of {lost[0]}, which the type {field.dtype} of its space cannot "
                    "hold. Correct one of them."
                )
        if array.shape[1:] != field.shape:
            raise SpaceError(
                f"The env gave an {name} of shape {array.shape[1:]}, but its spaces say {field.shape}. "
                "Correct one of them."
            )
        if field.dtype == "float32":
            require_finite(name, array)
        elif field.categories:
            last = field.start + field.categories - 1
            if len(outside := array[(array < field.start) | (array > last)]):
                raise SpaceError(
                    f"The env gave an {name} of {outside[0]}, but its space has {field.start} to {last}. "
                    "Correct one of them."
                )
        return array

    def rewards(self, rewards: Any) -> np.ndarray:
        """Returns the rewards as float64 [envs, channels], after checking their size and finiteness."""
        try:
            array = scalars(rewards, np.float64, self.reward_channels)
        except (TypeError, ValueError):
            raise SpaceError(
                f"The env gave the reward {rewards[0]!r:.100}, where {self.reward_channels} number(s) were "
                "expected. An env with a vector reward declares its shape in `reward_space`, a Box."
            ) from None
        if not np.isfinite(array).all():
            if any(one is None for one in rewards):  # NumPy reads None as NaN
                raise SpaceError("The env gave the reward None. Make its step() return a number.")
            require_finite("reward", array)
        return array


def _field(path: trees.Path, space: spaces.Space, whole: spaces.Space) -> Field:
    """Returns the field for one leaf. If it is refused, the error shows a wrapper that would leave it out."""
    try:
        return Field.of(path, space)
    except InputError as error:
        kept = [key for key in whole if key != path[0]] if isinstance(whole, spaces.Dict) else []
        wrapper = {"name": "gymnasium.wrappers:FilterObservation", "kwargs": {"filter_keys": kept}}
        can_filter = kept and all(isinstance(key, str) for key in kept)
        raise InputError(f"{error} This one leaves it out: {wrapper}" if can_filter else str(error)) from None


def _rows(tree: Any) -> list[Any]:
    """Splits nested batches into each env's own tree."""
    if isinstance(tree, Mapping):
        return [dict(zip(tree, row, strict=True)) for row in _rows(tuple(tree.values()))]
    return list(zip(*map(_rows, tree), strict=True)) if isinstance(tree, tuple) else list(tree)


def is_within(key: str, *outer_keys: str) -> bool:
    """Returns whether a dotted key is one of `outer_keys`, or is nested in one."""
    return any(f"{key}.".startswith(f"{outer}.") for outer in outer_keys)


def concatenated(parts: Sequence[Arrays]) -> Arrays:
    """Joins batches that have the same names along their first axis."""
    return {name: np.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}


def reward_channels(env: Any) -> int:
    space = getattr(getattr(env, "unwrapped", env), "reward_space", None)
    return math.prod(space.shape) if isinstance(space, spaces.Box) else 1


def require_finite(name: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        value = values[~np.isfinite(values)][0]
        raise RunError(
            f"The env gave a non-finite {name} ({value}). Correct the env, or clip it in a wrapper."
        )


def scalars(values: Any, dtype: type, count: int = 1) -> np.ndarray:
    """Returns [envs, count] from each env's number or numbers, whose types may differ from env to env."""
    try:
        return np.array(values, dtype).reshape(len(values), count)
    except ValueError:  # such as a float beside an array of one element
        return np.array([np.asarray(one, dtype).reshape(count) for one in values])


def _require_mask_space(actions: Actions, space: Any) -> None:
    """Raises SpaceError unless the members of an observation's mask space are masks for the actions."""
    leaves = list(trees.leaves(space, MASK))
    try:
        highest = [(path, np.full(leaf.shape, _highest(leaf))) for path, leaf in leaves]
        # Flags for the bits of a MultiBinary action would be misread as Gymnasium's 0, 1 and 2.
        if not flat_masks(actions, [trees.nest(highest)]).all():
            raise ValueError
    except (LookupError, TypeError, ValueError):
        raise SpaceError(
            f"The env's {MASK} is {space}, but its actions are {actions}. It must have one element for each "
            "option, or a form that the action space's sample(mask=...) takes."
        ) from None


def _highest(space: Any) -> int:
    """Returns 2 if a leaf of a mask can hold that, and otherwise 1."""
    top = space.nvec - 1 if isinstance(space, spaces.MultiDiscrete) else getattr(space, "high", 1)
    return 2 if np.max(top) >= 2 else 1
