"""Holds the HDF5 names that the reader and the writer share. An episode's group has Minari's layout."""

from hpcrl.spaces import trees
from hpcrl.spaces.actions import ActionPart
from hpcrl.spaces.spec import MASK, Field

FORMAT = 1  # in the root's attribute `hpcrl_format`
WEIGHTS = "weights"  # an optional array with each step's weight in the loss


def _within(root: str, path: trees.Path) -> str:
    return "/".join([root, *(f"_index_{key}" if isinstance(key, int) else key for key in path)])


def of_field(field: Field) -> str:
    """Returns the path of an observation field's array within an episode's group."""
    return f"infos/{MASK}" if field.path is None else _within("observations", field.path)


def of_action(part: ActionPart) -> str:
    """Returns the path of an action part's array within an episode's group."""
    return _within("actions", part.path)
