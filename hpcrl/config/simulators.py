"""Lists the simulators whose tasks `env.id="SUITE/TASK"` names, with what planning must know of each."""

from typing import NamedTuple


class Suite(NamedTuple):
    """A simulator. Its adapter is a module of `hpcrl.envs.simulators` with a function `make(task, ...)`."""

    adapter: str
    is_tensor_env: bool = True
    needs_gpu: bool = False
    allows_one_env: bool = False  # in each process


SUITES = {
    "EnvPool": Suite("envpool", is_tensor_env=False),
    "gymnax": Suite("gymnax"),
    "IsaacLab": Suite("isaac_lab", needs_gpu=True, allows_one_env=True),
    "JaxMARL": Suite("jaxmarl"),
    "ManiSkill": Suite("mani_skill"),
    "mjlab": Suite("mjlab"),
    "pgx": Suite("pgx"),
    "Playground": Suite("playground"),
}


def suite_of(env_id: str | None) -> Suite | None:
    name, slash, _ = (env_id or "").partition("/")
    return SUITES.get(name) if slash else None


def needs_gpu(env_id: str | None, declared: object) -> bool:
    """Returns whether an env runs only on a GPU. `declared` is its env.needs_gpu, checked or not."""
    suite = suite_of(env_id)
    return bool(suite and suite.needs_gpu) if declared is None else declared is True
