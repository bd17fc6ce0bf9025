"""A label that names a published method also names what sets the run apart from it."""

import pytest

from hpcrl.config.loading import load
from hpcrl.results.variants import true_labels

PLAIN = dict(double=False, dueling=False, n_step=1)


def config(name, model=None, **algo):
    return load(dict(env=dict(id="CartPole-v1"), model=model or {}, algo=dict(name=name) | algo))


@pytest.mark.parametrize(
    ("label", "settings", "added"),
    [
        ("dqn", config("dqn"), " (double, dueling, 3-step)"),
        ("dqn", config("dqn", **PLAIN), ""),
        ("dqn, n_step = 5", config("dqn", n_step=5), " (double, dueling)"),
        ("pong-C51", config("dqn", distribution="categorical", double=False), " (dueling, 3-step)"),
        ("rainbow", config("dqn", distribution="categorical", noisy=True, prioritized=True), ""),
        ("ours", config("dqn"), ""),
        ("td3", config("td3", bc_alpha=2.5), " (BC)"),
        ("td3_bc", config("td3", bc_alpha=2.5, normalize_observations=False), " (raw states)"),
        ("qmix", config("qmix"), " (feed-forward, 3-step)"),
        ("qmix", config("qmix", dict(recurrent=True), n_step=1), ""),
        ("mappo", config("mappo", critic="independent"), " (IPPO, feed-forward)"),
        ("rnd", config("rnd"), " (one value head)"),
        ("a2c", config("a2c"), " (GAE, Adam)"),
        ("ppo", config("ppo"), ""),
    ],
)
def test_labels(label, settings, added):
    assert true_labels({label: [settings]}) == {label: label + added}


def test_a_method_that_is_tuned_for_each_task_says_what_only_some_have():
    labels = true_labels({"dqn": [config("dqn"), config("dqn", n_step=1)]})
    assert labels["dqn"] == "dqn (double, dueling; on some tasks 3-step)"
