"""Says how a run departs from the published method that its label names, so that figures do not mislead."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hpcrl.config import Config
from hpcrl.config.model import MEMORIES


class _Trait(NamedTuple):
    word: str
    key: str  # a pattern of the setting that gives it, which a label may show already
    holds: object
    implied_by: str = ""  # a pattern of the names that promise it


# The names under which each algorithm's methods were published.
_NAMES = {
    "dqn": r"[dm]?dqn|qr-?dqn|c51|rainbow",
    "td3": r"td3|td3bc|ddpg",
    "a2c": r"a2c",
    "rnd": r"rnd",
    "qmix": r"qmix|vdn",
    "mappo": r"mappo|ippo",
    "flashsac": r"flash[-_ ]?sac",
    **{name: name for name in ("sac", "pqn", "ppo", "impala", "r2d2", "iql")},
}
_PUBLISHED_NORMS = {"flashsac": "batch", "pqn": "layer"}
# The memories that are no departure. The other algorithms' papers have an LSTM, or leave the network open.
_USUAL_MEMORIES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["sac", "flashsac", "td3", "pqn"], ()),
    **dict.fromkeys(["qmix", "mappo"], ("lstm", "gru")),
}
_MEMORY_WORDS = {"lstm": "LSTM", "gru": "GRU", "mingru": "minGRU"}


def _network_traits(config: Config) -> list[_Trait]:
    """Returns the kinds of layer that the paper's networks lack, or have. Widths and depths do not count."""
    name, model = config.algo.name, config.model
    memory = model.memory_kind
    traits = []
    if memory and memory not in _USUAL_MEMORIES.get(name, ("lstm",)):
        word = _MEMORY_WORDS.get(memory, memory) if memory in MEMORIES else "own memory"
        traits.append(_Trait(word, "memory", True, "recurrent" if memory == "lstm" else ""))

    # A user's encoder that no dense layer follows may have norms of its own.
    has_dense_layers = model.hidden or not model.factory
    published_norm = _PUBLISHED_NORMS.get(name) if has_dense_layers else None
    critic_norm = model.norm if model.critic_norm == "same" else model.critic_norm
    norms = [
        None if norm == published_norm else f"{norm} norm" if norm else f"no {published_norm} norm"
        for norm in (model.norm, critic_norm)
    ]
    has_published_blocks = name == "flashsac"
    critic_blocks = model.blocks if model.critic_blocks is None else model.critic_blocks
    blocks = [
        None if bool(count) == has_published_blocks else "residual blocks" if count else "no residual blocks"
        for count in (model.blocks, critic_blocks)
    ]
    return [*traits, *_by_network("norm", *norms), *_by_network("blocks", *blocks)]


def _by_network(key: str, actor: str | None, critic: str | None) -> list[_Trait]:
    """Returns traits with the words that model.KEY gives the actor, and model.critic_KEY the critic."""
    alone = f"(?<!_){key}"  # not the end of another key, such as max_grad_norm
    if actor == critic:
        return [_Trait(str(actor), alone, actor)]
    return [
        _Trait(f"{actor} in the actor", alone, actor),
        _Trait(f"{critic} in the critic", f"critic_{key}", critic),
    ]


def _continuous_traits(config: Config) -> list[_Trait]:
    """Returns the parts of FlashSAC that it lacks, or that SAC or TD3 has."""
    algo = dict(config.algo)
    parts = [
        _Trait("categorical values", "atoms", algo["atoms"], "categorical"),
        _Trait("scaled rewards", "scale_rewards", algo["scale_rewards"]),
        _Trait("unit weights", "unit_weights", algo["unit_weights"]),
        _Trait("held noise", "noise_steps", algo["noise_steps"] > 1),
    ]
    critics = [
        _Trait("one critic", "critics", algo["critics"] == 1, "ddpg"),
        _Trait(f"{algo['critics']} critics", "critics", algo["critics"] > 2),
    ]
    if config.algo.name == "flashsac":
        parts = [_Trait(f"no {part.word}", part.key, not part.holds) for part in parts]
    return [*critics, *parts]


def _traits(config: Config) -> list[_Trait]:
    """Returns what may set the algorithm apart from its paper. Step sizes and the like do not."""
    algo = dict(config.algo)
    steps = _Trait(f"{algo.get('n_step')}-step", "n_step", algo.get("n_step", 1) > 1, "rainbow")
    prioritized = _Trait("prioritized", "prioritized", algo.get("prioritized"), "rainbow|per")
    hindsight = _Trait("hindsight", "hindsight", algo.get("hindsight"), "her")
    memoryless = _Trait("feed-forward", "recurrent", not config.model.recurrent)
    match config.algo.name:
        case "dqn":
            is_soft = algo["munchausen"] is not None
            return [
                _Trait("C51", "distribution", algo["distribution"] == "categorical", "rainbow|categorical"),
                _Trait("quantile", "distribution", algo["distribution"] == "quantile", "qr-?dqn"),
                _Trait("Munchausen", "munchausen", is_soft, "mdqn"),
                _Trait("double", "double", algo["double"] and not is_soft, "rainbow|ddqn"),
                _Trait("dueling", "dueling", algo["dueling"], "rainbow"),
                steps,
                _Trait("noisy", "noisy", algo["noisy"], "rainbow"),
                prioritized,
                hindsight,
            ]
        case "sac" | "flashsac":
            return _continuous_traits(config)
        case "td3":
            clones = algo["bc_alpha"] is not None
            return [
                *_continuous_traits(config),
                _Trait("BC", "bc_alpha", clones, "td3bc"),
                _Trait("raw states", "normalize_observations", clones and not algo["normalize_observations"]),
                steps,
                prioritized,
                hindsight,
            ]
        case "a2c":
            return [
                _Trait("GAE", "gae_lambda", algo["gae_lambda"] < 1),
                _Trait("Adam", "optimizer", algo["optimizer"] == "adam"),
            ]
        case "rnd":
            return [_Trait("one value head", "", True)]
        case "qmix":
            return [_Trait("VDN", "mixer", algo["mixer"] == "vdn"), memoryless, steps, prioritized, hindsight]
        case "mappo":
            return [_Trait("IPPO", "critic", algo["critic"] == "independent", "ippo"), memoryless]
    return []


def _has_word(label: str, pattern: str) -> bool:
    return bool(re.search(rf"(?<![a-z0-9])({pattern})(?![a-z0-9])", label, re.IGNORECASE))


def _departures(label: str, config: Config) -> list[str]:
    if config.algo.name not in _NAMES or not _has_word(label, _NAMES[config.algo.name]):
        return []
    return [
        trait.word
        for trait in [*_traits(config), *_network_traits(config)]
        if trait.holds
        and not _has_word(label, "|".join(filter(None, [trait.word, trait.key, trait.implied_by])))
    ]


def true_labels(configs: Mapping[str, Iterable[Config]]) -> dict[str, str]:
    """Returns each label with its runs' departures, as in "dqn (double; on some tasks 3-step)"."""
    labels = {}
    for label, its in configs.items():
        each = [_departures(label, config) for config in its]
        counts = Counter(word for words in each for word in words)
        shared = ", ".join(word for word, count in counts.items() if count == len(each))
        partial = ", ".join(word for word, count in counts.items() if count < len(each))
        text = "; ".join(filter(None, [shared, partial and f"on some tasks {partial}"]))
        labels[label] = f"{label} ({text})" if text else label
    return labels
