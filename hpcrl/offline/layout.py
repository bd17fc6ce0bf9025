"""The names that the reader and the writer agree on. An episode's group is laid out as Minari's is."""

from hpcrl.spaces import trees
from hpcrl.spaces.actions import ActionPart
from hpcrl.spaces.spec import MASK, Field

FORMAT = 1  # in the root's attribute `hpcrl_format`
WEIGHTS = "weights"


def _within(root: str, path: trees.Path) -> str:
    return "/".join([root, *(f"_index_{key}" if isinstance(key, int) else key for key in path)])


def of_field(field: Field) -> str:
    return f"infos/{MASK}" if field.path is None else _within("observations", field.path)


def of_action(part: ActionPart) -> str:
    return _within("actions", part.path)
