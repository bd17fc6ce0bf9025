"""Pommerman: what an agent foresees, and that the adapter plays the same game as the package's team env."""

import importlib.util
import random
import sys
import types

import numpy as np
import pytest

from harness import ROOT
from hpcrl import InputError
from hpcrl.config.loading import load
from hpcrl.games import pommerman
from hpcrl.games.pommerman import Teams
from hpcrl.games.pommerman_sight import Bomb, Scene, Sight, cell
from hpcrl.league.opponents import set_eval_opponent
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout.actors import script_actor

needs_pommerman = pytest.mark.skipif(not importlib.util.find_spec("pommerman"), reason="no registry has it")
ACTIONS = np.array(["stop", "up", "down", "left", "right", "bomb"])


def sight(picture, strength=2):
    """A is the agent, E an enemy, # a rigid wall, w wood, + a power-up, * a new flame, and a digit a fuse."""
    marks = {cell(r, c): mark for r, row in enumerate(picture.split()) for c, mark in enumerate(row)}

    def cells(kinds):
        return sum(place for place, mark in marks.items() if mark in kinds)

    bombs = [Bomb(int(mark), place, strength) for place, mark in marks.items() if mark.isdigit()]
    floor, agents = sum(marks) - cells("#"), [cells("A"), cells("E"), 0, 0]
    scene = Scene(floor, cells("w"), cells("+"), [cells("*")] * 2, bombs, agents)
    return Sight(scene, 0, cells("A"), strength, has_ammo=True)


@pytest.mark.parametrize(
    ("picture", "strength", "allowed"),
    [
        ("wA..", 2, "stop right bomb"),
        ("wA.w", 2, "stop right"),  # nowhere to hide from its own bomb
        ("*A..", 2, "stop right bomb"),
        ("1A..", 2, "right"),
        ("1wA.", 4, "stop right"),  # wood stops a blast
        ("1w2A...", 3, "right"),
        ("2A.. #.##", 3, "stop down right"),  # its own bomb would be set off too soon
        ("19A. ##.#", 2, "down right"),  # the first bomb sets off the second
        ("29A..", 3, "right"),
        ("1w9A.", 4, "stop up down left right bomb"),  # there is no way out
    ],
)
def test_the_mask_leaves_the_moves_that_an_agent_can_survive(picture, strength, allowed):
    assert " ".join(ACTIONS[sight(picture, strength).safe_actions()]) == allowed


def test_the_features_show_the_ways_to_things_and_what_a_bomb_would_do():
    features = sight("EA..w #.### #..+#").features()
    # By stop, up, down, left and right: the ways to a power-up, to wood, and twice to the enemy.
    assert features[-30:-10].reshape(4, 5).argmax(1).tolist() == [2, 4, 3, 3]
    assert features[-10:-6].tolist() == pytest.approx([1 / 4, 1 / 3, 1, 1])
    # A bomb is safe, also in a crowd. It hits no wood, but the enemy, which only it would trap.
    assert features[-6:].tolist() == [1, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("key", ["mask_suicide", "sudden_death"])
def test_a_switch_must_be_true_or_false(key):
    with pytest.raises(InputError, match=f"{key} is 'no'"):
        Teams(**{key: "no"})


def test_a_script_that_hides_the_package_is_named(monkeypatch, tmp_path):
    (tmp_path / "pommerman.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, pommerman._ALIAS, raising=False)
    with pytest.raises(InputError, match=r"pommerman\.py hides the pommerman package"):
        Teams()


@needs_pommerman
def test_the_configs_eval_opponent_is_the_bot():
    config = load(ROOT / "configs/pommerman_self_play.py")
    envs, by_hand = make_run_envs(config, 1), Teams()
    set_eval_opponent(envs, config, script_actor("test_pommerman:stop", envs.spec, ""), ROOT)
    envs.reset([0])
    by_hand.reset(0)
    theirs = [seat for seat in range(4) if (seat - envs.matches.seat[0]) % 2]
    for _ in range(20):
        envs.step(np.array([0]))
        by_hand.play(dict.fromkeys(range(4), 0) | {seat: by_hand.bot_move("simple", seat) for seat in theirs})
        assert np.array_equal(envs.games.games[0]._board, by_hand._board)


def stop(observation):
    return 0


def bots_moves(game):
    return {seat: game.bot_move("simple", seat) for seat in game.to_move}


@needs_pommerman
@pytest.mark.parametrize(("seed", "max_steps"), [(0, 800), (1, 800), (2, 40)])
def test_bots_play_the_same_match_as_in_the_packages_team_env(monkeypatch, seed, max_steps):
    game = Teams(max_steps)
    game.reset(seed)
    for unused in f"{pommerman._ALIAS}.graphics", "ruamel", "ruamel.yaml":
        monkeypatch.setitem(sys.modules, unused, types.ModuleType(unused))
    settings = pommerman._rules("configs").team_competition_env()
    assert settings["env_kwargs"]["max_steps"] == Teams()._max_steps
    env = settings["env"](**settings["env_kwargs"] | {"max_steps": max_steps})
    bots, dice = pommerman._simple_agents(), random.Random(f"bots {seed}")
    agents = [bots.SimpleAgent() for _ in range(4)]
    for seat, agent in enumerate(agents):
        agent.init_agent(seat, settings["game_type"])
    env.set_agents(agents)
    env.set_init_game_state(None)
    game._utility.random = pommerman._SetRandom(seed)
    seen, is_done = env.reset(), False
    while not is_done:
        for seat in game.to_move:
            planes, board = game.observe(seat)[0]["board"], seen[seat]["board"]
            assert np.array_equal(planes[..., :9] > 0, board[..., None] == np.arange(9))
            assert np.array_equal(planes[..., 12], 25 * seen[seat]["bomb_life"])
        bots.random = dice
        actions, moves = env.act(seen), bots_moves(game)
        assert moves == {seat: actions[seat] for seat in range(4) if agents[seat].is_alive}
        seen, rewards, is_done, _ = env.step(actions)
        game.play(moves)
    assert game.to_move == []
    assert game.returns[:, 0].tolist() == ([0] * 4 if rewards == [-1] * 4 else rewards)


@needs_pommerman
@pytest.mark.parametrize("observation", ["board", "centred", "features"])
def test_what_lies_in_the_fog_changes_no_observation(observation):
    game, seen = Teams(observation=observation, mask_suicide=True), []
    for hidden in False, True:
        game.reset(0)
        game._board[1, 2:7] = 0
        if hidden:  # a bomb five cells away, whose blast reaches well into the view
            game._bombs.append(pommerman._rules("characters").Bomb(game._agents[3], (1, 6), 2, 4))
            game._board[6, 1] = 6
        game.play(dict.fromkeys(range(4), 0))
        seen.append(game.observe(0)[0])
    np.testing.assert_equal(*seen)


@needs_pommerman
def test_an_agent_that_keeps_to_the_mask_survives_its_own_bombs():
    game, rng, laid = Teams(300, observation="features", mask_suicide=True), np.random.default_rng(0), 0
    game.reset(0)
    for seat in 1, 2, 3:  # out of the way, as the mask does not foresee being blocked
        game._board[game._agents[seat].position] = 1
        game._agents[seat].is_alive = False
    game._agents[0].ammo, game._agents[0].blast_strength, game.to_move = 4, 3, [0]
    while game.to_move:
        move = rng.choice(np.flatnonzero(game.observe(0)[0]["action_mask"]))
        game.play({0: move})
        laid += move == 5
    assert (game._agents[0].is_alive, game._steps, laid > 20) == (True, 300, True)


@needs_pommerman
@pytest.mark.parametrize(
    ("sudden_death", "bombers", "result", "left"),
    [
        (False, [1], [0, 0, 0, 0], [0, 2, 3]),
        (False, [1, 3], [1, -1, 1, -1], []),
        (False, [0, 1, 2, 3], [0, 0, 0, 0], []),
        (True, [1], [1, -1, 1, -1], []),
        (True, [0, 1], [0, 0, 0, 0], []),
    ],
)
def test_deaths_decide_a_match(sudden_death, bombers, result, left):
    game = Teams(sudden_death=sudden_death)
    game.reset(0)
    for _ in range(10):
        game.play({seat: 5 * (seat in bombers) for seat in game.to_move})
    dead = [seat in bombers for seat in range(4)]
    kills = [dead[seat - 1] + dead[seat - 3] for seat in range(4)]
    assert (game.returns.T.tolist(), game.to_move) == ([result, [0] * 4, kills, dead], left)


@needs_pommerman
def test_a_seed_fixes_the_bots_moves_whatever_else_is_played():
    games, played = [Teams(30), Teams(30)], [[], []]
    games[0].reset(7)
    games[0].play(bots_moves(games[0]))
    for game in games:
        game.reset(3)
    while games[0].to_move:
        for game, moves in zip(games, played, strict=True):
            moves.append(bots_moves(game))
            game.play(moves[-1])
    assert played[0] == played[1]
