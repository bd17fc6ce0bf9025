"""Says how a run departs from the published method that its label names, so that figures do not mislead."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hpcrl.config import Config


class _Trait(NamedTuple):
    word: str
    key: str  # the setting that gives it, which a label may show already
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
}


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
        case "td3":
            clones = algo["bc_alpha"] is not None
            return [
                _Trait("one critic", "critics", algo["critics"] == 1, "ddpg"),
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
            return [_Trait("VDN", "mixer", algo["mixer"] == "vdn"), memoryless, steps, prioritized]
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
        for trait in _traits(config)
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
