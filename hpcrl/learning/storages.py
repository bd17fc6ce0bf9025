"""Chooses where a rank keeps its replay: on its device if it steps its own envs, and else on the host."""

import torch

from hpcrl.config import Config
from hpcrl.config.algos.transitions import with_hindsight
from hpcrl.envs import Envs
from hpcrl.envs.goals import GoalRules
from hpcrl.learning.device_hindsight import DeviceHindsight
from hpcrl.learning.device_storage import DeviceStorage
from hpcrl.learning.hindsight import Hindsight
from hpcrl.replay import HostStorage
from hpcrl.store.code import run_frozen_config


def make_storage(
    config: Config,
    slots: int,
    alpha: float,
    device: torch.device,
    envs: Envs | None,
    *,
    by_uses: bool,
) -> HostStorage | DeviceStorage:
    """Returns a storage for `slots` unrolls, which relabels goals if the config turns hindsight on."""
    steps, algo = config.cadence.unroll_steps, with_hindsight(config.algo)
    if algo:
        run_frozen_config()
    if envs is None:
        on_host = Hindsight(algo, GoalRules(config), config.seed) if algo else None
        return HostStorage(slots * steps, steps, alpha, on_host)
    on_device = (
        DeviceHindsight(algo, GoalRules(config, envs), envs.spec, config.seed, device) if algo else None
    )
    return DeviceStorage(slots * steps, steps, alpha, on_device, envs.spec, device, by_uses=by_uses)
