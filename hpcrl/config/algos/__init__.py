"""The built-in algorithms' settings, apart from their code so that it needs no torch."""

from hpcrl.config.algo_base import AlgoConfig
from hpcrl.config.algos.continuous import FlashSACConfig, IQLConfig, SACConfig, TD3Config
from hpcrl.config.algos.imitation import BCConfig
from hpcrl.config.algos.on_policy import A2CConfig, IMPALAConfig, PPOConfig, RNDConfig
from hpcrl.config.algos.q_learning import DQNConfig, EpsilonConfig, PQNConfig, R2D2Config
from hpcrl.config.algos.teams import MAPPOConfig, QMIXConfig, TeamBCConfig

__all__ = [
    "ALGO_CONFIGS",
    "A2CConfig",
    "BCConfig",
    "DQNConfig",
    "EpsilonConfig",
    "FlashSACConfig",
    "IMPALAConfig",
    "IQLConfig",
    "MAPPOConfig",
    "PPOConfig",
    "PQNConfig",
    "QMIXConfig",
    "R2D2Config",
    "RNDConfig",
    "SACConfig",
    "TD3Config",
    "TeamBCConfig",
]

# The names also locate the algorithms: "team_bc" is the class TeamBC in hpcrl.algos.team_bc.
ALGO_CONFIGS: dict[str, type[AlgoConfig]] = {
    "a2c": A2CConfig,
    "bc": BCConfig,
    "dqn": DQNConfig,
    "flashsac": FlashSACConfig,
    "impala": IMPALAConfig,
    "iql": IQLConfig,
    "mappo": MAPPOConfig,
    "ppo": PPOConfig,
    "pqn": PQNConfig,
    "qmix": QMIXConfig,
    "r2d2": R2D2Config,
    "rnd": RNDConfig,
    "sac": SACConfig,
    "td3": TD3Config,
    "team_bc": TeamBCConfig,
}
