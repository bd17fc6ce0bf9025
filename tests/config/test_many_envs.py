"""The defaults of algorithms with a replay follow the number of envs, and a run keeps those it began with."""

import pytest

from hpcrl.config.loading import load
from hpcrl.platforms.slurm.resources import of_main_job
from hpcrl.platforms.slurm.sbatch_options import parse_megabytes
from hpcrl.store.continuation import continuing
from hpcrl.store.identity import DEFAULTS, Identity, SlurmOptions

KEYS = ("steps_per_update", "batch_size", "warmup_steps", "replay_capacity", "target_step")


def config_of(name, envs, ranks=1, **algo):
    learner = dict(envs=envs, ranks_per_node=ranks)
    return load(dict(env=dict(factory="toy_tensors:Aim"), algo=dict(name=name, **algo), learner=learner))


def values(config):
    return tuple(getattr(config.algo, key) for key in KEYS)


@pytest.mark.parametrize(
    ("name", "envs", "ranks", "expected"),
    [
        ("sac", 64, 1, (8, 512, 2_048, 1_000_000, 0.005)),
        ("sac", 1024, 1, (512, 2_048, 32_768, 1_024_000, 0.01)),
        ("td3", 256, 4, (512, 2_048, 32_768, 1_024_000, 0.01)),
        ("sac", 16_384, 1, (8_192, 4_096, 524_288, 10_000_000, 0.01)),
        ("dqn", 1024, 1, (512, 1_024, 32_768, 1_024_000, 1)),
        ("r2d2", 64, 1, (16, 32, 2_048, 100_000, 1)),
        ("r2d2", 1024, 1, (512, 256, 32_768, 1_024_000, 1)),
    ],
)
def test_the_defaults_follow_the_envs_of_all_ranks(name, envs, ranks, expected):
    assert values(config_of(name, envs, ranks)) == expected


@pytest.mark.parametrize("name", ["sac", "td3", "dqn", "r2d2"])
def test_few_envs_have_the_usual_defaults(name):
    assert values(config_of(name, 63)) == values(config_of(name, 0))


def test_exploration_lasts_beyond_the_warm_up_and_an_iteration_earns_the_allowed_updates():
    config = config_of("dqn", 1024, epsilon=dict(end=0.2))
    assert (config.algo.epsilon.steps, config.algo.epsilon.end) == (512_000, 0.2)
    assert config.algo.target_every_updates == 50
    assert config.cadence.iteration_steps == 64 * 512


@pytest.mark.parametrize(("env_steps", "expected"), [(100_000, 25_000), (1e6, 131_072), (2_000, 1_000)])
def test_the_warm_up_leaves_a_short_run_steps_to_learn_in(env_steps, expected):
    data = dict(env=dict(factory="toy_tensors:Aim"), algo=dict(name="sac"), learner=dict(envs=4096))
    config = load(data, {"stop.env_steps": env_steps})
    assert config.algo.warmup_steps == expected
    longer = load(data, {"stop.env_steps": 10**7})
    identity = Identity(id="a", launch=None, defaults=DEFAULTS)
    assert continuing(longer, config, identity).algo.warmup_steps == expected


def test_given_values_win_and_frequent_updates_keep_small_batches():
    config = config_of("sac", 1024, steps_per_update=1, replay_capacity=5_000)
    assert values(config) == (1, 256, 32_768, 5_000, 0.005)
    assert config_of("sac", 1024, batch_size=100).algo.batch_size == 100


@pytest.mark.parametrize("name", ["sac", "dqn", "r2d2"])
@pytest.mark.parametrize(("before", "after"), [(1024, 4096), (8, 1024), (0, 1024), (1024, 8)])
def test_a_run_keeps_its_defaults_when_its_config_is_started_on_other_envs(name, before, after):
    old = load(config_of(name, before).model_dump())
    identity = Identity(id="a", launch=None, defaults=DEFAULTS)
    assert continuing(config_of(name, after), old, identity).algo.model_dump() == old.algo.model_dump()
    larger = continuing(config_of(name, after, replay_capacity=4_096_000), old, identity)
    assert larger.algo.model_dump() == old.algo.model_dump() | {"replay_capacity": 4_096_000}


@pytest.mark.parametrize(("gpus", "megabytes"), [(0, 1_300), (1, 0)])
def test_a_job_asks_for_the_replays_memory_unless_that_is_on_a_gpu(gpus, megabytes):
    config = load(config_of("sac", 1024).model_dump(), {"learner.gpus_per_rank": gpus})
    without, with_replay = (
        parse_megabytes(of_main_job(config, SlurmOptions(replay_bytes=size), None)["mem"])
        for size in (0, 1_000 << 20)
    )
    assert with_replay - without == megabytes
