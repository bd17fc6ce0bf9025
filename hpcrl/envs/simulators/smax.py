"""Adapts SMAX, JaxMARL's small battles in the manner of StarCraft II."""

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from hpcrl.core.errors import InputError
from hpcrl.envs.simulators.jax_bridge import jax, jnp, unbounded_space
from hpcrl.spaces.spec import MASK

TASKS = ("HeuristicEnemySMAX", "SMAX")


class _Battle:
    """A SMAX env as a `JaxGame`. A unit moves while it lives, and `success` says that its army has won.

    Against the scripted enemy, the reward is JaxMARL's own. Between two armies it has two channels: the
    result (1, 0 or -1), and the share of the other army's health that was taken.
    """

    def __init__(self, env: Any, *, has_two_armies: bool, as_entities: bool) -> None:
        self._env = env
        self._has_two_armies = has_two_armies
        self._as_entities = as_entities
        self._battle = env if has_two_armies else env._env  # which has the units of both armies
        self.seats = list(env.agents)
        self._is_ally = np.arange(env.num_allies + env.num_enemies) < env.num_allies
        self._army = (~self._is_ally[: len(self.seats)]).astype(int)  # of each seat
        if has_two_armies:
            self.teams = [self.seats[: env.num_allies], self.seats[env.num_allies :]]
            self.reward_space = spaces.Box(-1, 1, (2,))
        self.action_space = {agent: spaces.Discrete(int(env.action_space(agent).n)) for agent in self.seats}
        seen, _, extras = jax.eval_shape(lambda: self.observe(self.reset(jax.random.key(0))))
        self.observation_space = {agent: unbounded_space(seen[agent]) for agent in self.seats}
        self.state_space = unbounded_space(
            extras["state"][self.seats[0]] if has_two_armies else extras["state"]
        )

    def reset(self, key: Any) -> Any:
        return self._env.reset(key)[1]

    def _units(self, state: Any) -> Any:
        return state if self._has_two_armies else state.state

    def _stand(self, units: Any) -> Any:
        """Returns whether each of the two armies has a living unit."""
        return jnp.stack([units.unit_alive[self._is_ally].any(), units.unit_alive[~self._is_ally].any()])

    def observe(self, state: Any) -> tuple[Any, Any, Mapping[str, Any]]:
        units = self._units(state)
        views, masks = self._battle.get_obs(units), self._battle.get_avail_actions(units)
        seen = {
            agent: self._parts(views[agent], army) | {MASK: masks[agent].astype(bool)}
            for agent, army in zip(self.seats, self._army, strict=True)
        }
        stand = self._stand(units)
        to_move = units.unit_alive[: len(self.seats)] & stand.all()
        return seen, to_move, {"success": (stand & ~stand[::-1])[self._army], "state": self._world(units)}

    def _parts(self, view: Any, army: int) -> dict[str, Any]:
        """Splits JaxMARL's vector, which lists the unit's allies, its enemies and then itself."""
        if not self._as_entities:
            return {"observation": view}
        own_size, allies = len(self._env.own_features), int((self._is_ally != army).sum()) - 1
        others = view[:-own_size].reshape(-1, len(self._env.unit_features))
        in_sight = others[:, 0] > 0  # that is its health, and a unit out of sight is all zeros
        return {
            "own": view[-own_size:],
            "allies": others[:allies],
            "allies_in_sight": in_sight[:allies],
            "enemies": others[allies:],
            "enemies_in_sight": in_sight[allies:],
        }

    def _world(self, units: Any) -> Any:
        """Returns JaxMARL's world state. The second army gets it with its own units first."""
        world = self._battle.get_world_state(units)
        if not self._has_two_armies:
            return world
        turned = self._battle.get_world_state(
            jax.tree.map(lambda leaf: jnp.roll(leaf, -self._env.num_allies, 0) if leaf.ndim else leaf, units)
        )
        return {agent: turned if army else world for agent, army in zip(self.seats, self._army, strict=True)}

    def step(self, key: Any, state: Any, actions: Any) -> tuple[Any, Any, Any]:
        before = self._units(state)
        stop = self._env.num_movement_actions - 1  # the only action that a dead unit is allowed
        actions = {
            agent: jnp.where(before.unit_alive[seat], actions[agent], stop)
            for seat, agent in enumerate(self.seats)
        }
        _, state, rewards, dones, _ = self._env.step_env(key, state, actions)
        after = self._units(state)
        stand = self._stand(after)
        truncated = dones["__all__"] & stand.all()
        if not self._has_two_armies:
            return state, jnp.stack([rewards[agent] for agent in self.seats]), truncated
        lost = (before.unit_health - after.unit_health) / self._env.unit_type_health[after.unit_types]
        damage = jnp.stack([lost[~self._is_ally].mean(), lost[self._is_ally].mean()])
        result = stand.astype(jnp.float32) - stand[::-1]
        return state, jnp.stack([result, damage], 1)[self._army], truncated


def make(jaxmarl: Any, task: str, kwargs: Mapping[str, Any]) -> _Battle:
    """`kwargs` are those of JaxMARL's class, with `scenario` as a name, and `observation`."""
    options = dict(kwargs)
    if (observation := options.pop("observation", "vector")) not in ("vector", "entities"):
        raise InputError(f"env.kwargs.observation is {observation!r}. It must be 'vector' or 'entities'.")
    fixed = {"action_type": "discrete", "use_self_play_reward": False}
    fixed |= {"observation_type": "unit_list"} if observation == "entities" else {}
    for name, value in fixed.items():
        if options.get(name, value) != value:
            raise InputError(
                f"hpcrl plays this SMAX only with {name}={value!r}. Leave out env.kwargs.{name}."
            )
    if (scenario := options.get("scenario")) is not None:
        scenarios = importlib.import_module("jaxmarl.environments.smax.smax_env").MAP_NAME_TO_SCENARIO
        if str(scenario) not in scenarios:
            raise InputError(f"SMAX has no scenario {scenario!r}. It has: {', '.join(scenarios)}.")
        options["scenario"] = scenarios[scenario]
    for name, value in options.items():
        if name.startswith("unit_type_") and not isinstance(value[0], str):
            options[name] = jnp.asarray(value, jnp.float32)  # which JaxMARL indexes with traced numbers
    env = jaxmarl.make(task, **options)
    return _Battle(env, has_two_armies=task == "SMAX", as_entities=observation == "entities")
