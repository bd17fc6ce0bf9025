"""The built-in algorithms' settings, apart from their code so that it needs no torch."""

from hpcrl.config.algo_base import AlgoConfig
from hpcrl.config.algos.continuous import IQLConfig, SACConfig, TD3Config
from hpcrl.config.algos.imitation import BCConfig
from hpcrl.config.algos.on_policy import A2CConfig, IMPALAConfig, PPOConfig, RNDConfig
from hpcrl.config.algos.q_learning import DQNConfig, EpsilonConfig, R2D2Config
from hpcrl.config.algos.teams import MAPPOConfig, QMIXConfig

__all__ = [
    "ALGO_CONFIGS",
    "A2CConfig",
    "BCConfig",
    "DQNConfig",
    "EpsilonConfig",
    "IMPALAConfig",
    "IQLConfig",
    "MAPPOConfig",
    "PPOConfig",
    "QMIXConfig",
    "R2D2Config",
    "RNDConfig",
    "SACConfig",
    "TD3Config",
]

# The names also locate the algorithms: "ppo" is the class `PPO` in hpcrl.algos.ppo.
ALGO_CONFIGS: dict[str, type[AlgoConfig]] = {
    "a2c": A2CConfig,
    "bc": BCConfig,
    "dqn": DQNConfig,
    "impala": IMPALAConfig,
    "iql": IQLConfig,
    "mappo": MAPPOConfig,
    "ppo": PPOConfig,
    "qmix": QMIXConfig,
    "r2d2": R2D2Config,
    "rnd": RNDConfig,
    "sac": SACConfig,
    "td3": TD3Config,
}
