"""What the SMAX recipe's configs share: the battle, the network, the scripted army and PPO's settings."""

from typing import Any

import numpy as np

from hpcrl.league import League, Matchmaker, Player, Review

_MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])  # north, east, south and west
_FIRST_ATTACK = 5  # after those, and the order to stop

env = dict(
    id="JaxMARL/SMAX",
    kwargs=dict(scenario="3m", observation="entities"),
    entities=dict(allies="allies_in_sight", enemies="enemies_in_sight"),
    action_parts=dict(action=dict(points_at="enemies", plain_options=_FIRST_ATTACK)),
)
model = dict(memory="gru", lstm_size=64, hidden=[64], shared=True, attention=dict(width=32, layers=0))
algo = dict(
    name="mappo",
    teacher="runs/smax-clone",
    teacher_weight=0.002,
    value_warmup_steps=8192,
    reward_weights=[1.0, 0.5],  # the result, and the damage done
    learning_rate=1.5e-3,
    entropy_weight=0.01,
    unroll_steps=16,
    batch_steps=512 * 16,
    minibatch_size=1024,
    epochs=2,
)


def army(units: dict[str, dict[str, np.ndarray]]) -> dict[str, int]:
    """Each unit shoots the nearest enemy in range, or walks to the nearest in sight, or to the centre."""
    return {name: _order(seen) for name, seen in units.items()}


def _order(seen: dict[str, np.ndarray]) -> int:
    offsets = seen["enemies"][:, 1:3]
    distances = np.where(seen["enemies_in_sight"], np.linalg.norm(offsets, axis=1), np.inf)
    nearest = int(distances.argmin())
    if seen["action_mask"][_FIRST_ATTACK + nearest]:
        return _FIRST_ATTACK + nearest
    heading = offsets[nearest] if seen["enemies_in_sight"].any() else 0.5 - seen["own"][1:3]
    return int((_MOVES @ heading).argmax())


class OnlyTheTarget(Matchmaker):
    """Trains one player against the fixed opponent `target` alone, to find its weaknesses."""

    def opponents(self, league: League, player: Player) -> dict[str, float]:
        return {"target": 1.0}

    def review(self, league: League, player: Player, rng: Any) -> Review:
        return Review(freeze=False)
