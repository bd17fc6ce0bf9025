"""This module holds `Keys`, which reads a DI-engine config and records how each key was treated."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from hpcrl.config.changes import flat
from hpcrl.core.errors import InputError

Fate = Literal["used", "no effect", "unsupported"]

# Maps a reason for having no effect to patterns of dotted keys. It applies to keys that nothing has marked.
_OWN_ENV_KEY = "; to pass it to the env, use --set env.kwargs.NAME=VALUE"
_WITHOUT_EFFECT = {
    "hpcrl has its own implementations": (r".*import_names",),
    "`name` and --run-dir name a run": (r"env\.exp_name",),
    "hpcrl has one runtime": (r"create\.(learner|commander|comm_\w+|collector|replay_buffer)\..*",),
    "envs step in their collector, unless collector.workers is set": (
        r"create\.env_manager\..*",
        r"env\.manager\..*",
    ),
    "collectors deliver unrolls, and not tasks": (r"env\.(collector|evaluator)_(episode_num|batch_size)",),
    "the evaluator and collector.envs set the number of envs": (
        r"env\.evaluator_env_num",
        r"policy\.(collect|eval)\.(collector_)?env_num",
    ),
    "`hpcrl eval --video` films a run": (r"env\.(replay_path|save_replay\w*)", r".*\.render\..*"),
    "the env's spaces say that": (
        r"policy\.model\.(obs_shape|action_shape)",
        r"policy\.(model\.)?action_space",
        r"policy\.continuous",
    ),
    "it follows from the algorithm": (r"policy\.on_policy",),
    "learner.ranks_per_node sets the GPUs, and gradients are always averaged": (r"policy\.multi_gpu",),
    "`hpcrl eval RUN` finds the weights": (r"policy\.(learn\.learner\.)?load_path",),
    "a run always continues from its own checkpoint": (r".*\.resume_training",),
    "logs and checkpoints go by time": (r".*\.hook\.(log_show|save_ckpt).*", r".*print_freq"),
    "weights go out with each iteration": (r".*(send_policy_freq|update_policy_second|policy_update_freq)",),
    "there are no tasks, and evaluations go by env steps": (
        r".*\.commander\.(\w+_task_space|eval_interval)",
    ),
    "data travels over sockets": (r".*(compressor|enable_track_used_data|path_data|path_policy)",),
    "the launcher places and watches the roles": (r"system\.(communication_mode|coordinator\..*)",),
    "DI-engine does not read it for this algorithm either": (
        r"policy\.(collect\.|learn\.)?(discount_factor|gae_lambda|nstep|unroll_len|update_per_collect)",
        r"policy\.learn\.(reparameterization|value_network|target_theta|target_update_freq)",
    ),
    "each algorithm stores what it needs": (
        r"policy\.collect\.(collector_logit|traj_len_inf|collector\.get_train_sample)",
    ),
    "`hpcrl record` writes datasets": (r"policy\.collect\.(save_path|state_dict_path|data_type|model_path)",),
}


class Finding(NamedTuple):
    """A finding says whether one DI-engine key was used, has no effect or is unsupported, and why."""

    key: str
    fate: Fate
    why: str


class Translation(NamedTuple):
    """A translation is a native config, as a dict, with the findings on the original's keys."""

    config: dict[str, Any]
    findings: list[Finding]


class Keys:
    """This class gives access to a DI-engine config by dotted keys, and records which keys were used."""

    def __init__(self, tree: Mapping[str, Any]) -> None:
        self._values = {str(key): value for key, value in flat(tree).items()}
        self._fates: dict[str, tuple[Fate, str]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def named(self, pattern: str) -> list[str]:
        """Returns the keys that match the regular expression in full."""
        return [key for key in self._values if re.fullmatch(pattern, key)]

    def peek(self, key: str, default: Any = None) -> Any:
        """Returns the key's value without marking the key as used."""
        return self._values.get(key, default)

    def use(self, key: str, default: Any = None, note: str = "") -> Any:
        """Marks the key as used and returns its value, or `default` if it is missing or None.

        Raises InputError if `default` is a number, a sequence or a string and the value is of another kind.
        """
        self._fates[key] = "used", note
        value = self._values.get(key)
        if value is None:
            return default
        kinds = [(int, float), (list, tuple), (str,)]
        if any(isinstance(default, kind) and not isinstance(value, kind) for kind in kinds):
            raise InputError(
                f"{key} is {value!r:.60}, but must be of the same kind as its default, {default!r}."
            )
        return value

    def count(self, key: str, default: int | None, note: str = "") -> int:
        """Works like `use` for a whole number of 1 or more. The key is required if `default` is None."""
        value = self.use(key, default, note)
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not 1 <= value < 2**62
            or value % 1
        ):
            raise InputError(f"{key} is {value!r:.60}, but must be a whole number of 1 or more.")
        return int(value)

    def ignore(self, pattern: str, why: str) -> None:
        """Marks the keys that match the regular expression as having no effect."""
        self._fates |= dict.fromkeys(self.named(pattern), ("no effect", why))

    def only(self, key: str, supported: Any, instead: str) -> None:
        """Marks the key as used if it equals `supported`, and as unsupported if it has another value.

        `instead` tells the user what hpcrl does in that case.
        """
        if key in self:
            self._fates[key] = ("used", "") if self._values[key] == supported else ("unsupported", instead)

    def findings(self) -> list[Finding]:
        """Returns a finding for every key. An unmarked key is unsupported unless in `_WITHOUT_EFFECT`."""
        found = []
        for key in self._values:
            whys = (why for why, patterns in _WITHOUT_EFFECT.items() if re.fullmatch("|".join(patterns), key))
            usual: tuple[Fate, str] = (
                ("no effect", why)
                if (why := next(whys, None))
                else ("unsupported", "hpcrl has nothing like it" + _OWN_ENV_KEY * key.startswith("env."))
            )
            found.append(Finding(key, *self._fates.get(key, usual)))
        return found
