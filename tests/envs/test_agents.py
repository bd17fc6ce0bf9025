"""Teams whose agents wait, leave and end in different ways."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from pettingzoo import ParallelEnv

from hpcrl import InputError
from hpcrl.config import EnvConfig
from hpcrl.games.host import HostGames
from hpcrl.games.match_env import MatchEnv
from hpcrl.games.teams import TeamGames
from hpcrl.games.tuples import TupleGame
from hpcrl.games.zoo import ParallelGame
from hpcrl.spaces.teams import ACTIVE

SEEN, OPTIONS = spaces.Box(0, 99, (1,)), spaces.Discrete(2)


def agent(ends, how="terminated", joins=0, waits=(), masked=(), success=None):
    """An agent's script. It observes the time, is paid it, and may take only option 1 when it is masked."""
    return dict(ends=ends, how=how, joins=joins, waits=waits, masked=masked, success=success)


def told(script, time):
    info = {"action_mask": np.int8([0, 1])} if time in script["masked"] else {}
    is_scored = time == script["ends"] and script["success"] is not None
    return info | ({"is_success": script["success"]} if is_scored else {})


def flag(script, time, name):
    return time >= script["ends"] and script["how"] in (name, "both")


class Parallel(ParallelEnv):
    def __init__(self, scripts):
        self.scripts, self.possible_agents = scripts, list(range(len(scripts)))

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return OPTIONS

    def reset(self, seed=None, options=None):
        self.time = 0
        return self._tell()

    def _tell(self):
        here = {i: one for i, one in enumerate(self.scripts) if one["joins"] <= self.time <= one["ends"]}
        self.agents = [i for i, script in here.items() if self.time < script["ends"]]
        self.shown = [
            i for i, one in here.items() if self.time not in one["waits"] or self.time == one["ends"]
        ]
        infos = {i: info for i in self.shown if (info := told(here[i], self.time))}
        return {i: np.float32([self.time]) for i in self.shown}, infos

    def step(self, actions):
        live = self.agents
        assert sorted(actions) == [i for i in live if i in self.shown]
        self.time += 1
        observations, infos = self._tell()
        terminated, truncated = (
            {i: flag(self.scripts[i], self.time, name) for i in live} for name in ("terminated", "truncated")
        )
        return observations, dict.fromkeys(live, self.time), terminated, truncated, infos


class Tuples(gymnasium.Env):
    def __init__(self, scripts):
        self.scripts = scripts
        self.observation_space = spaces.Tuple([SEEN] * len(scripts))
        self.action_space = spaces.Tuple([OPTIONS] * len(scripts))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._tell()

    def _tell(self):
        infos = [told(script, self.time) for script in self.scripts]
        lists = {key: [info.get(key) for info in infos] for key in ("action_mask", "is_success")}
        return (np.float32([self.time]),) * len(infos), lists

    def step(self, actions):
        assert actions in self.action_space
        for action, script in zip(actions, self.scripts, strict=True):
            assert action == 1 or self.time not in script["masked"]
        self.time += 1
        rewards = [self.time * (self.time <= script["ends"]) for script in self.scripts]
        terminated, truncated = (
            [flag(script, self.time, name) for script in self.scripts] for name in ("terminated", "truncated")
        )
        observations, info = self._tell()
        return observations, rewards, terminated, truncated, info


def team(env, masks=True):
    game = (ParallelGame if isinstance(env, ParallelEnv) else TupleGame)(env, masks)
    config = EnvConfig(id="scripted")
    return MatchEnv(TeamGames(HostGames([game], config), [range(len(game.seats))], 32), [[0]], config)


def play(envs, observation):
    """Returns what the team saw at each step of an episode, and the last step's result."""
    rows = []
    while len(rows) < 20:
        times = observation["observation.agents_0"][0, :, 0]
        rows.append([one.tolist() for one in (observation[ACTIVE][0], times, observation["action_mask"][0])])
        result = envs.step(np.ones((1, len(times)), int))
        if result.episodes:
            return rows, result
        observation = result.observation
    raise AssertionError("the episode never ends")


@st.composite
def scripts(draw, in_tuples):
    found, times = [], st.sets(st.integers(0, 7))
    for _ in range(draw(st.integers(2, 4))):
        # An episode is over once no agent is left, so each joins by the time that the others have ended.
        joins = 0 if in_tuples or not found else draw(st.integers(0, max(one["ends"] for one in found)))
        ends = joins + draw(st.integers(1, 4))
        acts_at = draw(st.integers(joins, ends - 1))
        waits = () if in_tuples else draw(times) - {acts_at}
        how = draw(st.sampled_from(["terminated", "truncated", "both"]))
        found.append(agent(ends, how, joins, waits, draw(times), draw(st.booleans())))
    return found


@pytest.mark.parametrize("kind", [Parallel, Tuples])
@given(data=st.data())
@settings(max_examples=100, derandomize=True)
def test_a_team_sees_what_a_naive_reading_of_its_agents_scripts_gives(kind, data):
    drawn = data.draw(scripts(kind is Tuples))
    length, expected = max(one["ends"] for one in drawn), []
    for time in range(length):
        active = [one["joins"] <= time < one["ends"] and time not in one["waits"] for one in drawn]
        masks = [[not (acts and time in one["masked"]), 1] for acts, one in zip(active, drawn, strict=True)]
        if any(active):
            expected.append([active, [time * acts for acts in active], np.ravel(masks).tolist()])
    score = np.mean([sum(range(one["joins"] + 1, one["ends"] + 1)) for one in drawn])
    cut = [one["ends"] == length and one["how"] == "truncated" for one in drawn]

    envs = team(kind(drawn))
    observation = envs.reset([0])
    for _ in range(2):  # nothing of the first episode may reach the second
        rows, last = play(envs, observation)
        (episode,), observation = last.episodes, last.observation
        assert rows == expected
        assert (episode.score, episode.steps) == (pytest.approx(score), len(expected))
        assert episode.numbers == {"is_success": pytest.approx(np.mean([one["success"] for one in drawn]))}
        assert (last.truncated[0], last.terminated[0]) == (any(cut), not any(cut))
        if any(cut):
            assert last.final[ACTIVE][0].tolist() == cut
            assert last.final["observation.agents_0"][0, :, 0].tolist() == [length * one for one in cut]


@pytest.mark.parametrize(
    ("drawn", "rate"),
    [
        ([agent(1, success=True), agent(2), agent(3, success=True), agent(3)], 0.5),
        ([agent(3, success=True), agent(3)], 0.5),
        ([agent(1), agent(3, success=True), agent(3, success=True)], 1),
    ],
    ids=["some arrive early", "one arrives at the end", "the survivors are told of the team's win"],
)
def test_success_that_is_given_only_where_it_is_true(drawn, rate):
    envs = team(Parallel(drawn))
    assert play(envs, envs.reset([0]))[1].episodes[0].numbers == {"is_success": rate}


def test_the_success_of_a_whole_tuple_is_that_of_its_last_step():
    class Shared(Tuples):
        def _tell(self):
            return super()._tell()[0], {"is_success": self.time == 3}

    envs = team(Shared([agent(1), agent(3)]))
    assert play(envs, envs.reset([0]))[1].episodes[0].numbers == {"is_success": 1}


def test_a_tuples_masks_may_come_from_a_method():
    env = Tuples([agent(1), agent(1)])
    env.action_masks = lambda: np.array([[0, 1], [1, 0]])
    assert team(env, masks=None).reset([0])["action_mask"].tolist() == [[0, 1, 1, 0]]


class Blinking(Tuples):
    def step(self, actions):
        observations, rewards, _, truncated, info = super().step(actions)
        return observations, rewards, [self.time == one["ends"] for one in self.scripts], truncated, info


class Unlisted(Parallel):
    def __init__(self):
        self.scripts = [agent(1)]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Unlisted(), "has no possible_agents"),
        (Blinking([agent(1), agent(3)]), "flag of agent_0 is false again"),
        (Parallel([agent(10**6, waits=range(1, 10**6))]), r"no observation for 10,000 steps, though \[0\]"),
    ],
)
def test_what_cannot_be_read_is_refused(env, message):
    with pytest.raises(InputError, match=message):
        play(envs := team(env), envs.reset([0]))


def seat_of_a_league(masks, drawn):
    config = EnvConfig(id="scripted")
    envs = MatchEnv(HostGames([ParallelGame(Parallel(drawn), masks)], config), [[0], [1]], config)
    envs.matches.fixed_seat = 0
    return envs, lambda: envs.step(np.ones(1, int))


def test_a_leagues_seat_waits_its_turn_and_has_a_mask_only_where_it_is_given():
    envs, step = seat_of_a_league(True, [agent(4, waits={1}, masked={2}), agent(4)])
    seen = [envs.reset([0]), step().observation, step().observation]
    assert [one["observation"].item() for one in seen] == [0, 2, 3]
    assert [one["action_mask"][0].tolist() for one in seen] == [[1, 1], [0, 1], [1, 1]]
    assert step().episodes[0].score == 10


def test_a_leagues_late_mask_is_refused_or_ignored_on_request():
    drawn = [agent(4), agent(4, masked={1})]
    envs, step = seat_of_a_league(False, drawn)
    envs.reset([0])
    assert [len(step().episodes) for _ in range(4)] == [0, 0, 0, 1]
    envs, step = seat_of_a_league(None, drawn)
    envs.reset([0])
    step()
    with pytest.raises(InputError, match=r"env\.masks=True"):
        step()
