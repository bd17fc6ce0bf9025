"""Games that a rank steps, tensor games, and the layers over all games."""

import contextlib
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hpcrl as library
import toy_games
from builders import device_source
from harness import ROOT, configured, serial
from hpcrl import InputError
from hpcrl.checks.env import try_env
from hpcrl.comm.messages import Weights
from hpcrl.games.lineup import Contestant
from hpcrl.learning.factory import make_algorithm
from hpcrl.learning.network_actor import NetworkActor
from hpcrl.results.matches import play_matches
from hpcrl.roles.envs import make_run_envs
from hpcrl.rollout.actors import Acting, RandomActor, initial_state, next_state, script_actor
from hpcrl.rollout.episodes import play_episodes
from hpcrl.store.rundir import RunDir

ENVS = 6
ON_POLICY = dict(name="ppo", unroll_steps=3, batch_steps=2 * 3 * ENVS, minibatch_size=3 * ENVS)
WITH_REPLAY = dict(name="dqn", unroll_steps=2, n_step=3, warmup_steps=0, steps_per_update=ENVS)
MEMORY = dict(hidden=[4], memory="gru", lstm_size=4, memory_inputs=["action", "reward"])


def ticks(kind="Ticks", algo=ON_POLICY, model=None, **kwargs):
    base = dict(env=dict(factory=f"toy_games:{kind}", kwargs=kwargs), algo=algo, league={})
    return configured(base, model=model or dict(hidden=[4]), learner=dict(envs=ENVS))


def playing(config, own_share, script="toy_games:always_zero"):
    """A rank's source that plays itself in that share of its steps, its envs, and its algorithm."""
    source, algorithm = device_source(config)
    envs, policy = source._stepping.envs, source._actors.policy
    other = Contestant("other", script_actor(script, envs.spec, ""), 1 - own_share)
    envs.set_players(policy, [Contestant("main", policy, own_share), other])
    source.request(Weights(0, b""), 0)
    return source, envs, algorithm


def played_in(envs):
    games = envs.parts or envs.games.games
    return {place: action for game in games for place, action in game.played.items()}


def turns(match, seat, game):
    times = range(toy_games.length(match) + 1)
    return [time for time in times if seat in toy_games.movers(match, time, game["seats"], game["in_turns"])]


def assert_true_steps(unrolls, played, game, *, is_tensor_game):
    """Each step must be what a naive reading of the game's rules gives. Returns their places."""
    shape = len(unrolls), unrolls.length, 3
    seen, after = (
        unrolls.observations.every(after=after)["observation"].view(shape).int().tolist()
        for after in (False, True)
    )
    for row, step in np.ndindex(shape[:2]):
        match, seat, time = seen[row][step]
        own, end = turns(match, seat, game), toy_games.length(match)
        following = min([later for later in own if later > time] + [end])
        is_first, is_last = time == own[0], following == end
        is_hidden = (
            is_last and is_tensor_game and game["in_turns"] and not (toy_games.is_cut(match) and end in own)
        )
        is_left_out = is_tensor_game and not game["in_turns"] and end not in own
        truncated = is_last and toy_games.is_cut(match) and not is_left_out
        found = {name: values[row, step].item() for name, values in unrolls.steps.items()}
        assert found["action"] == played[match, seat, time]
        assert found["reward"] == (seat + 1) * (following - time * (not is_first))
        assert (found["terminated"], found["truncated"]) == (is_last and not truncated, truncated)
        assert after[row][step] == [match, seat, time if is_hidden else following]
        assert unrolls.first[row, step] == is_first
        if not is_first:
            assert unrolls.previous_action[row, step] == played[match, seat, own[own.index(time) - 1]]
        if step + 1 < unrolls.length and not is_last:
            assert seen[row][step + 1] == after[row][step]
    return [[tuple(place) for place in unroll] for unroll in seen]


@given(
    kind=st.sampled_from(["Ticks", "HostTicks"]),
    algo=st.sampled_from([ON_POLICY, WITH_REPLAY]),
    game=st.fixed_dictionaries(dict(seats=st.integers(2, 4), in_turns=st.booleans())),
    own_share=st.sampled_from([0.0, 0.5, 1.0]),
)
@settings(max_examples=16, derandomize=True)
def test_every_step_of_every_seat_is_true_and_comes_once(kind, algo, game, own_share):
    config = ticks(kind, algo, **game)
    source, envs, _ = playing(config, own_share)
    new_places = []
    for _ in range(4):
        unrolls, _ = source.take()
        assert len(unrolls) == config.cadence.unrolls
        places = assert_true_steps(unrolls, played_in(envs), game, is_tensor_game=kind == "Ticks")
        new_places += [place for unroll in places for place in unroll[: config.cadence.unroll_steps]]
    assert len(set(new_places)) == len(new_places)
    sides = Counter(match for match, _ in {(match, seat % 2) for match, seat, _ in new_places})
    assert (2 in sides.values()) == (own_share > 0)


def test_on_policy_steps_come_from_the_present_weights():
    source, _, algorithm = playing(ticks(), 1.0)
    for action in 0, 1, 2, 0:
        bias = next(
            parameter
            for name, parameter in algorithm.model.named_parameters()
            if len(parameter) == 3 and "bias" in name
        )
        bias.data = 100.0 * (torch.arange(3) == action)
        assert set(source.take()[0].steps["action"].flatten().tolist()) == {action}


def test_self_play_keeps_its_share_of_the_steps_though_its_matches_yield_twice():
    source = playing(ticks(seats=3), 0.25)[0]
    shares = []
    for _ in range(400):
        source._stepping._share_out_envs()
        shares.append(source._stepping._plays_itself.mean())
    assert np.mean(shares) == pytest.approx(0.25, abs=0.03)


def replayed(actor, match, seat, until, played, game):
    """The greedy actions of a seat's turns before a time, and its state then, from a plain loop."""
    state, chosen, own = initial_state(actor, 1), [], turns(match, seat, game)
    for time, following in zip(own, [*own[1:], toy_games.length(match)], strict=True):
        if time >= until:
            break
        decision, state = actor.act({"observation": np.float32([[match, seat, time]])}, state, Acting(None))
        reward = np.float32([(seat + 1) * (following - time * (time != own[0]))])
        chosen.append(int(decision["action"][0]))
        state = next_state(actor, state, np.array([played[match, seat, time]]), reward, np.array([False]))
    return chosen, state[0]


@pytest.mark.parametrize("kind", ["Ticks", "HostTicks"])
def test_the_learner_and_its_opponent_each_remember_their_own_seats(kind):
    game = dict(seats=3, in_turns=False)
    config = ticks(kind, model=MEMORY, **game)
    source, envs, algorithm = playing(config, 0)
    other = make_algorithm(config.model_copy(update={"seed": 1}), envs.spec)
    for parameter in other.model.parameters():  # so that its choices follow its memory
        parameter.data = torch.randn(
            parameter.shape, generator=torch.Generator().manual_seed(parameter.numel())
        )
    opponent, asked = NetworkActor(other, greedy=True), []
    decide = opponent._decide
    opponent._decide = lambda seen, state, acting: (
        asked.append((seen["observation"].clone(), state.clone())) or decide(seen, state, acting)
    )
    envs.set_players(source._actors.policy, [Contestant("other", opponent, 1.0)])
    batches = [source.take()[0] for _ in range(3)]
    del opponent._decide
    own = [
        (unrolls.observations.every()["observation"][:: unrolls.length], unrolls.origin["state"])
        for unrolls in batches
    ]
    for actor, records in (NetworkActor(algorithm, greedy=True), own), (opponent, asked):
        places, states = map(torch.cat, zip(*records, strict=True))
        assert states.any(1).sum() > 10
        for (match, seat, time), state in zip(places.int().tolist(), states, strict=True):
            np.testing.assert_allclose(
                state, replayed(actor, match, seat, time, played_in(envs), game)[1], atol=1e-4
            )


def test_a_ranks_statistics_are_those_of_the_scored_seat():
    config = configured(ticks().model_dump(), env=dict(log_episode=["time"]))
    source, envs, _ = playing(config, 0)
    envs.matches.fixed_seat = 1
    stats, game = source.take()[1], envs.parts[0]
    running = {
        match for match, row in zip(game.match, range(ENVS), strict=True) if row in source._stepping._row
    }
    finished = set(range(ENVS + 1, game.started + 1)) - running  # the first reset only gives the seed
    lengths = [toy_games.length(match) for match in finished]
    assert stats["return"] == (2 * sum(lengths), len(finished))
    assert stats["episode/time"] == (sum(lengths), np.count_nonzero(lengths))


@pytest.mark.parametrize("algo", ["ppo", "mappo"])
def test_workers_play_as_one_process_does(algo):
    config = configured(
        ticks("HostTicks", seats=4, in_turns=False).model_dump(exclude={"algo", "learner"}),
        algo=dict(name=algo),
    )
    results = []
    for workers in 0, 2:
        with contextlib.closing(make_run_envs(config, 5, workers=workers)) as envs:
            actor, rng = RandomActor(envs.spec), np.random.default_rng(0)
            envs.set_players(
                actor, [Contestant("bot", toy_games.always_two, 0.5), Contestant("same", actor, 0.5)]
            )
            seen = envs.reset(list(range(5)))
            steps = [
                envs.step(actor.act(seen, np.zeros((3, 0)), Acting(rng))[0]["action"], np.array(rows))
                for rows in [[0, 2, 3], [1, 3, 4]] * 6
            ]
            results.append(repr(steps))
    assert "Match(opponent='bot'" in results[0]
    assert results[0] == results[1]


def test_a_team_takes_either_side_and_a_games_bot_the_other():
    config = configured(
        ticks("HostTicks", seats=4, in_turns=False).model_dump(exclude={"algo", "learner"}),
        algo=dict(name="mappo"),
    )
    envs = make_run_envs(config, 1)
    assert envs.spec.agents == ["seat_0", "seat_2"]
    envs.set_players(RandomActor(envs.spec), [Contestant("bot", toy_games.always_two, 1.0)])
    envs.matches.fixed_seat = 1
    envs.reset([0])
    episodes = [episode for _ in range(20) for episode in envs.step(np.array([[0, 1]])).episodes]
    (game,) = envs.games.games.games
    assert {(seat, action) for (_, seat, _), action in game.played.items()} == {
        (0, 2),
        (2, 2),
        (1, 0),
        (3, 1),
    }
    lengths = [toy_games.length(match) for match in range(1, len(episodes) + 1)]
    # Its seats earn 2 and 4 for each tick, and the others 1 and 3.
    assert [(episode.score, episode.match.margin) for episode in episodes] == [
        (3 * n, n / 2) for n in lengths
    ]


def test_a_time_limit_truncates_at_the_seats_own_move():
    config = configured(ticks().model_dump(), env=dict(max_episode_steps=2))
    envs = make_run_envs(config, 8)
    episodes = play_episodes(
        RandomActor(envs.spec), envs, np.random.default_rng(0), episodes=32, max_steps=None
    )
    assert max(episode.steps for episode in episodes) == 2
    unrolls = playing(config, 1.0)[0].take()[0]
    ended = unrolls.steps["terminated"] | unrolls.steps["truncated"]
    assert (unrolls.first | ended).all()


def test_a_player_learns_seats_with_different_spaces():
    config = dict(
        env=dict(factory="toy_games:Unequal"),
        algo=dict(
            name="mappo", learning_rate=0.02, unroll_steps=4, batch_steps=256, minibatch_size=128, epochs=2
        ),
        model=dict(hidden=[8]),
        league=dict(period_steps=1024),
        learner=dict(envs=64),
        eval=dict(every_steps=None),
    )
    serial(config, stop=dict(periods=2))
    result = play_matches(RunDir.open("run"), "main", "random", 64, 0, greedy=True)
    assert result["returns"] == [1.0] * 64
    assert all(seat["matches"] > 10 for seat in result["seats"].values())
    assert library.load_policy("run")({"hider": 1}) == {"hider": 1}


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (dict(league=None), "add a league section"),
        (dict(env=dict(factory="toy_games:HostTicks"), league=None), "add a league section"),
        (dict(env=dict(factory="toy_games:Unequal", kwargs={})), 'Use algo.name="mappo"'),
    ],
)
def test_what_does_not_suit_a_game_in_a_rank(sections, message):
    with pytest.raises(InputError, match=message):
        try_env(configured(ticks().model_dump(), **sections), 1, forgiving=False)


def test_a_bot_of_another_game_is_refused():
    with pytest.raises(InputError, match="belongs to another game"):
        playing(ticks(), 0.5, "toy_games:always_two")


def test_the_manuals_nim_learns_to_leave_a_multiple_of_four():
    library.run(ROOT / "examples/nim_league.py", run_dir="run", serial=True, check=False)
    policy = library.load_policy("run")
    winning = [stones for stones in range(1, 16) if stones % 4]
    taken = [policy(dict(stones=stones, action_mask=np.arange(1, 4) <= stones)) for stones in winning]
    assert taken == [stones % 4 for stones in winning]
