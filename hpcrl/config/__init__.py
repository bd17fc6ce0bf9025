"""The typed config, and how a user's file becomes one."""

from hpcrl.config.algos import AlgoConfig, DQNConfig, PPOConfig
from hpcrl.config.schema import Config, EnvConfig, ModelConfig

__all__ = ["AlgoConfig", "Config", "DQNConfig", "EnvConfig", "ModelConfig", "PPOConfig"]
