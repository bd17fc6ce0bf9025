"""Names the arrays in each kind of dataset. hpcrl's own episodes have Minari's layout."""

import re
from typing import NamedTuple

from hpcrl.offline.arrays import ArrayFile
from hpcrl.spaces import trees
from hpcrl.spaces.actions import ActionPart
from hpcrl.spaces.fields import Field
from hpcrl.spaces.spec import MASK, Spec

FORMAT = 1  # in the root's attribute `hpcrl_format`
WEIGHTS = "weights"  # an optional array with each step's weight in the loss

# The names that libraries give to flags, by what they mean.
TERMINATIONS = ("terminations", "terminals", "terminated")
TRUNCATIONS = ("truncations", "timeouts", "truncated")
DONES = ("dones", "episode_terminals")  # the episode ends in either way
STARTS = "episode_starts"

_FLAT = "{name}"
_D3RLPY = "{name}_{number}"


class Layout(NamedTuple):
    """Where a file keeps its arrays."""

    template: str  # for the path of an episode's array
    observations: str = "observations"
    flags: tuple[str, ...] = ()  # those that the file has
    next_observations: str = "next_observations"  # which the file may lack

    @property
    def is_flat(self) -> bool:
        """Returns whether all episodes share their arrays."""
        return self.template == _FLAT

    @property
    def hides_time_outs(self) -> bool:
        """Returns whether the flags leave a time-out out, or do not tell it from a termination."""
        if self.among(TRUNCATIONS):
            return False
        return (
            not self.among(TERMINATIONS)
            if self.among(DONES)
            else self.is_flat and bool(self.among(TERMINATIONS))
        )

    def path(self, name: str, number: str) -> str:
        if self.template == _D3RLPY and "/_index_" in name:
            return name.replace("/_index_", f"_{number}_")
        return self.template.format(name=name, number=number)

    def of_field(self, field: Field) -> str:
        """Returns the name of an observation field's array."""
        return f"infos/{MASK}" if field.path is None else _within(self.observations, field.path)

    def next_of(self, name: str) -> str:
        """Returns the name that the next observations of a field's array have, if the file holds them."""
        root, slash, within = name.partition("/")
        return f"next_{name}" if root == "infos" else self.next_observations + slash + within

    def among(self, names: tuple[str, ...]) -> list[str]:
        """Returns those of some flags that the file has."""
        return [name for name in names if name in self.flags]


MINARI = Layout("episode_{number}/{name}")


def of_action(part: ActionPart) -> str:
    """Returns the name of an action part's array."""
    return _within("actions", part.path)


def _within(root: str, path: trees.Path) -> str:
    names = [key if isinstance(key, str) and key.strip("./") else f"_index_{key}" for key in path]
    return "/".join([root, *names])


def detected(file: ArrayFile, spec: Spec) -> tuple[Layout, list[str]]:
    """Returns a file's layout, and the numbers in its episodes' names. A flat file has one empty number."""
    layout, numbers, top = Layout(_FLAT), [""], file.names()
    for template, prefix, names in (
        ("data/demo_{number}/{name}", "demo_", file.names("data")),
        (MINARI.template, "episode_", top),
        (_D3RLPY, "actions_", top if "num_episodes" in top else []),
    ):
        if found := [name.removeprefix(prefix) for name in names if re.fullmatch(rf"{prefix}[0-9]+", name)]:
            layout, numbers = Layout(template), sorted(found, key=int)
            break

    def has(name: str) -> bool:
        path = layout.path(name, numbers[0])
        return file.get(path) is not None or bool(file.names(path))

    observations = "obs" if has("obs") and not has("observations") else "observations"
    entries = file.names(layout.path(observations, numbers[0]))
    if len(entries) == 1 and list(spec.inputs) == ["observation"]:  # robomimic's are always a dict
        observations += f"/{entries[0]}"
    flags = tuple(filter(has, (*TERMINATIONS, *TRUNCATIONS, *DONES, STARTS)))
    next_observations = next(filter(has, ("next_observations", "next_obs")), MINARI.next_observations)
    return Layout(layout.template, observations, flags, next_observations), numbers
