"""Says what a config means for a run that exists, which keeps some settings unless the config gives them."""

from pydantic import BaseModel

from hpcrl.config import Config
from hpcrl.config.algo_base import ReplayConfig
from hpcrl.config.changes import flat, keeping_returns
from hpcrl.config.loading import load
from hpcrl.config.many_envs import SCALED_KEYS
from hpcrl.config.validation import as_written
from hpcrl.store.identity import Identity
from hpcrl.store.migrations import CHANGED_DEFAULTS, with_first_defaults
from hpcrl.store.untyped_runs import with_stored_values

KEPT_KEYS = frozenset(
    {*CHANGED_DEFAULTS, *SCALED_KEYS, "algo.hindsight_steps", "env.return_weights", "model.images"}
)


def continuing(config: Config, old: Config, identity: Identity) -> Config:
    """Returns the config with what the run, whose own is `old`, keeps of `KEPT_KEYS` and of its types."""
    scaled = _scaled_as_before(config, old)
    config = with_first_defaults(config, old, identity)
    if "images" not in config.model.model_fields_set:  # a run keeps the rules that it began with
        config = load(as_written(config), {"model.images": old.model.images})
    if kept := scaled | keeping_returns(old, config):
        config = load(as_written(config), kept)
    return config if identity.keeps_types else with_stored_values(config, old.model_dump())


def _scaled_as_before(config: Config, old: Config) -> dict[str, object]:
    """Returns the run's values of the keys that the config leaves to the number of envs, which may differ.

    A user's class gets its own back when it is asked for its defaults.
    """
    has_envs = config.learner.envs or old.learner.envs
    if not (has_envs and isinstance(config.algo, ReplayConfig) and config.algo.name == old.algo.name):
        return {}
    stored = flat(old.model_dump())
    return {key: stored[key] for key in SCALED_KEYS if key in stored and not _is_given(config, key)}


def _is_given(section: BaseModel, key: str) -> bool:
    name, _, rest = key.partition(".")
    return _is_given(getattr(section, name), rest) if rest else name in section.model_fields_set
