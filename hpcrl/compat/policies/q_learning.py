"""This module holds the translation of DI-engine's Q-learning policies."""

from typing import NamedTuple

from hpcrl.compat.keys import Keys
from hpcrl.compat.policies.shared import Policy, Section, Setting, encoder_keys, head_widths, replay_keys


class _Defaults(NamedTuple):
    """The defaults in which DI-engine's Q-learning policies differ. These are DQN's."""

    discount: float = 0.97
    n_step: int = 1
    batch: int = 64
    n_sample: int = 8
    updates: int = 3
    size: int = 10_000
    prioritized: bool = False
    dueling: bool = True
    epsilon: tuple[float, float, int] = (0.95, 0.1, 10_000)  # its start, its end and its steps


_RAINBOW = _Defaults(
    0.99, 3, batch=32, updates=1, size=100_000, prioritized=True, epsilon=(0.05, 0.05, 100_000)
)


def _q_learning(keys: Keys, defaults: _Defaults) -> Section:
    """Returns the `algo` keys that DQN and R2D2 share."""
    buffer, prioritized, (start, end, steps) = (
        "policy.other.replay_buffer.",
        defaults.prioritized,
        defaults.epsilon,
    )
    is_weighted = keys.use("policy.priority_IS_weight", prioritized)
    return {
        "loss": "squared",
        "dueling": keys.use("policy.model.dueling", defaults.dueling),
        "epsilon": {
            "schedule": "linear" if keys.use("policy.other.eps.type", "exp") == "linear" else "exponential",
            "start": keys.use("policy.other.eps.start", start),
            "end": keys.use("policy.other.eps.end", end),
            "steps": keys.count("policy.other.eps.decay", steps),
        },
        "prioritized": keys.use("policy.priority", prioritized)
        and keys.peek("create.replay_buffer.type", "advanced") == "advanced",
        "priority_alpha": 2
        * keys.use(f"{buffer}alpha", 0.6, "doubled, as DI-engine's priorities are squared errors"),
        "priority_beta": keys.use(f"{buffer}beta", 0.4) * is_weighted,
        "priority_beta_updates": keys.use(f"{buffer}anneal_step", 100_000) * is_weighted,
    }


def dqn(keys: Keys, setting: Setting) -> Policy:
    keys.only("policy.noisy_net", False, "exploration is epsilon-greedy; see algo.noisy")
    policy = _dqn(keys, setting, _Defaults())
    if not keys.named(r"policy\.other\.her\..*"):
        return policy
    strategy = keys.use("policy.other.her.her_strategy", "future")
    if strategy not in ("future", "final"):
        keys.only("policy.other.her.her_strategy", "future", "goals come from later in the episode")
    keys.ignore(r"policy\.other\.her\.(episode_size|sample_per_episode)", "steps are drawn one by one")
    steps = keys.count("env.n_bits", 50)
    # DI-engine relabels every step, and its replay's size counts episodes.
    hindsight = {
        "hindsight": "final" if strategy == "final" else "future",
        "hindsight_share": 1.0,
        "hindsight_steps": steps if "env.n_bits" in keys else None,
        "replay_capacity": policy.algo["replay_capacity"] * steps,
    }
    return policy.having(hindsight)


def c51(keys: Keys, setting: Setting) -> Policy:
    return _dqn(keys, setting, _Defaults(dueling=False)).having(_categorical(keys))


def rainbow(keys: Keys, setting: Setting) -> Policy:
    policy = _dqn(keys, setting, _RAINBOW)
    return policy.having(_categorical(keys) | {"noisy": True})


def qrdqn(keys: Keys, setting: Setting) -> Policy:
    keys.only("policy.learn.kappa", 1, "the Huber loss turns linear at 1")
    atoms = keys.count("policy.model.num_quantiles", 32)
    policy = _dqn(keys, setting, _Defaults(dueling=False))
    return policy.having({"distribution": "quantile", "atoms": atoms, "priority_alpha": _plain_alpha(keys)})


def mdqn(keys: Keys, setting: Setting) -> Policy:
    munchausen = {
        "munchausen": keys.use("policy.m_alpha", 0.9),
        "munchausen_temperature": keys.use("policy.entropy_tau", 0.03),
        "n_step": 1,
    }
    policy = _dqn(keys, setting, _Defaults(n_sample=4))
    keys.only("policy.nstep", 1, "Munchausen DQN learns from single steps")
    return policy.having(munchausen)


def _plain_alpha(keys: Keys) -> float:
    """Returns the priorities' exponent where they are the loss in both systems, as with distributions."""
    return keys.use("policy.other.replay_buffer.alpha", 0.6)


def _categorical(keys: Keys) -> Section:
    return {
        "distribution": "categorical",
        "clip_returns": True,  # DI-engine's own configs rely on it
        "atoms": keys.count("policy.model.n_atom", 51),
        "min_value": keys.use("policy.model.v_min", -10),
        "max_value": keys.use("policy.model.v_max", 10),
        "priority_alpha": _plain_alpha(keys),
    }


def _dqn(keys: Keys, setting: Setting, defaults: _Defaults) -> Policy:
    algo = {
        "name": "dqn",
        "learning_rate": keys.use("policy.learn.learning_rate", 1e-3),
        "discount": keys.use("policy.discount_factor", defaults.discount),
        "n_step": keys.count("policy.nstep", defaults.n_step),
        "target_every_updates": keys.count("policy.learn.target_update_freq", 100),
        **replay_keys(
            keys,
            setting,
            batch=defaults.batch,
            n_sample=defaults.n_sample,
            updates=defaults.updates,
            size=defaults.size,
        ),
        **_q_learning(keys, defaults),
    }
    model = encoder_keys(keys, setting)
    return Policy(
        algo, model | {"head_hidden": head_widths(keys, "", model["hidden"][-1])}, algo["steps_per_update"]
    )


def r2d2(keys: Keys, setting: Setting) -> Policy:
    burn_in, n_step = int(keys.use("policy.burnin_step", 20)), keys.count("policy.nstep", 5)
    learned = keys.count("policy.learn_unroll_len", 80)
    keys.only("policy.model.res_link", False, "there is no connection around the LSTM")
    keys.only("policy.model.lstm_type", "pytorch", "the LSTM is a plain one")
    replay = replay_keys(
        keys, setting, batch=64, n_sample=32, updates=1, size=10_000, length=burn_in + learned
    )
    algo = {
        "name": "r2d2",
        "learning_rate": keys.use("policy.learn.learning_rate", 1e-4),
        "discount": keys.use("policy.discount_factor", 0.997),
        "n_step": n_step,
        "burn_in_steps": burn_in,
        "unroll_steps": max(1, learned - n_step),
        "rescale_values": keys.use("policy.learn.value_rescale", True),
        "target_every_updates": 1,
        "target_step": keys.use("policy.learn.target_update_theta", 0.001),
        **replay,
        **_q_learning(keys, _Defaults(prioritized=True, epsilon=(0.95, 0.05, 10_000))),
    }
    model = encoder_keys(keys, setting)
    width = keys.count("policy.model.head_hidden_size", model["hidden"][-1])
    return Policy(
        algo,
        model | {"lstm_size": width, "head_hidden": head_widths(keys, "", width)},
        replay["steps_per_update"],
    )
