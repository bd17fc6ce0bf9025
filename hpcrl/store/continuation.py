"""Says what a config means for a run that exists, which keeps some settings unless the config gives them."""

from hpcrl.config import Config
from hpcrl.config.changes import keeping_returns
from hpcrl.config.loading import load
from hpcrl.config.validation import as_written
from hpcrl.store.identity import Identity
from hpcrl.store.migrations import CHANGED_DEFAULTS, with_first_defaults
from hpcrl.store.untyped_runs import with_stored_values

KEPT_KEYS = frozenset({*CHANGED_DEFAULTS, "algo.hindsight_steps", "env.return_weights", "model.images"})


def continuing(config: Config, old: Config, identity: Identity) -> Config:
    """Returns the config with what the run, whose own is `old`, keeps of `KEPT_KEYS` and of its types."""
    config = with_first_defaults(config, old, identity)
    if "images" not in config.model.model_fields_set:  # a run keeps the rules that it began with
        config = load(as_written(config), {"model.images": old.model.images})
    if kept := keeping_returns(old, config):
        config = load(as_written(config), kept)
    return config if identity.keeps_types else with_stored_values(config, old.model_dump())
